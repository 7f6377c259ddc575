//! Each deadline comes when it should, and for no honest peer.

use millpond::{CloseReason, Conn, Error, Handler, IoError, handler_fn, testing};

use crate::{KIB, echo, line, ms, small};

const RESET: Option<Result<(), IoError>> = Some(Err(IoError::Reset));

#[test]
fn a_stalled_frame_is_reset_after_two_minutes() {
    testing::run(small(), &echo, |server| {
        let client = server.connect();
        server.advance(ms(100_000));
        server.feed(client, b"half a li");
        server.advance(ms(119_999));
        assert_eq!(server.close_reason(client), None);
        server.advance(ms(1));
        assert_eq!(server.close_reason(client), Some(CloseReason::StalledFrame));
        assert_eq!(server.ending(client), RESET);
    });
}

#[test]
fn a_trickle_is_not_progress_but_a_few_kib_are() {
    testing::run(small(), &echo, |server| {
        let (trickling, steady) = (server.connect(), server.connect());
        for _ in 0..10 {
            server.feed(trickling, b"x");
            server.feed(steady, &[b'x'; 4 * KIB]);
            server.advance(ms(100_000));
        }
        assert_eq!(server.close_reason(trickling), Some(CloseReason::StalledFrame));
        server.feed(steady, b"\n");
        assert_eq!(server.output(steady), line(40 * KIB));
    });
}

#[test]
fn a_finished_frame_is_progress_however_short() {
    testing::run(small(), &echo, |server| {
        let client = server.connect();
        for _ in 0..10 {
            server.feed(client, b"\nx");
            server.advance(ms(119_000));
        }
        assert_eq!(server.close_reason(client), None);
    });
}

#[test]
fn a_peer_that_stops_reading_is_reset_after_two_minutes() {
    testing::run(small(), &echo, |server| {
        let client = server.connect();
        server.stop_reading_after(client, 0);
        server.feed(client, b"unread\n");
        server.advance(ms(120_000));
        assert_eq!(server.close_reason(client), None);
        server.advance(ms(100));
        assert_eq!(server.close_reason(client), Some(CloseReason::StalledWrite));
        assert_eq!(server.ending(client), RESET);
    });
}

#[test]
fn a_slow_steady_reader_stays_and_a_trickling_one_goes() {
    testing::run(small(), &echo, |server| {
        let (trickling, steady) = (server.connect(), server.connect());
        for client in [trickling, steady] {
            server.stop_reading_after(client, 0);
            server.feed(client, &line(60 * KIB));
        }
        for _ in 0..400 {
            server.stop_reading_after(trickling, 1);
            server.stop_reading_after(steady, 200);
            server.advance(ms(1000));
        }
        assert_eq!(server.close_reason(trickling), Some(CloseReason::StalledWrite));
        assert_eq!((server.close_reason(steady), server.output(steady)), (None, line(60 * KIB)));
    });
}

#[test]
fn a_frame_that_waits_behind_unread_replies_is_not_stalled() {
    let builder = small().watermark(KIB).write_timeout(ms(1_000_000));
    testing::run(builder, &echo, |server| {
        let client = server.connect();
        server.stop_reading_after(client, 0);
        server.feed(client, &[&line(2 * KIB)[..], b"next"].concat());
        server.advance(ms(500_000));
        server.resume_reading(client);
        server.feed(client, b"\n");
        assert!(server.output(client).ends_with(b"\nnext\n"));
    });
}

#[test]
fn only_silence_in_both_directions_is_idle() {
    struct Pusher;

    impl Handler for Pusher {
        type Session = ();

        fn frame(&self, _: &mut Conn, (): &mut (), _: &[u8]) -> Result<(), Error> {
            Ok(())
        }

        fn message(&self, conn: &mut Conn, (): &mut (), (): ()) -> Result<(), Error> {
            conn.send(b"news")
        }
    }

    testing::run(small().idle_timeout(ms(1000)), &Pusher, |server| {
        let [quiet, talker, listener] = [(); 3].map(|()| server.connect());
        server.advance(ms(999));
        assert_eq!(server.close_reason(quiet), None);
        for _ in 0..5 {
            server.feed(talker, b"\n");
            server.post(listener, ()).unwrap();
            server.advance(ms(999));
        }
        let reasons = [quiet, talker, listener].map(|client| server.close_reason(client));
        assert_eq!(reasons, [Some(CloseReason::Idle), None, None]);
        assert_eq!(server.ending(quiet), Some(Ok(())));
    });
}

#[test]
fn a_close_lingers_for_5_seconds_however_much_the_peer_sends() {
    testing::run(small(), &handler_fn(|_, _| Err("no".into())), |server| {
        let client = server.connect();
        server.feed(client, b"\n");
        for _ in 0..5 {
            assert_eq!(server.stats().connections.used, 1);
            server.feed(client, &line(8 * KIB));
            server.advance(ms(1000));
        }
        assert_eq!((server.stats().connections.used, server.ending(client)), (0, Some(Ok(()))));
    });
}

#[test]
fn an_outbound_connection_fails_after_10_seconds() {
    testing::run(small(), &handler_fn(|conn, _| conn.connect("far:1", 0).map(drop)), |server| {
        let client = server.connect();
        server.feed(client, b"\n");
        server.advance(ms(9999));
        let [(outbound, "far:1")] = server.dialed()[..] else { panic!("nothing was dialed") };
        server.advance(ms(1));
        let timed_out = CloseReason::ConnectFailed(IoError::TimedOut);
        assert_eq!(server.close_reason(outbound), Some(timed_out));
    });
}

#[test]
fn a_stop_delivers_replies_until_the_grace_ends_and_then_resets() {
    testing::run(small(), &echo, |server| {
        let (late, never) = (server.connect(), server.connect());
        for client in [late, never] {
            server.stop_reading_after(client, 0);
            server.feed(client, b"last\n");
        }
        server.stop();
        server.advance(ms(9999));
        server.resume_reading(late);
        assert_eq!(server.ending(never), None);
        server.advance(ms(1));
        assert_eq!((server.output(late), server.ending(late)), (b"last\n".into(), Some(Ok(()))));
        assert_eq!(server.close_reason(late), Some(CloseReason::Shutdown));
        assert_eq!(server.close_reason(never), Some(CloseReason::GraceExpired));
        assert_eq!((server.ending(never), server.stats().connections.used), (RESET, 0));
    });
}
