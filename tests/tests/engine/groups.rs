//! Broadcasts, and the members that fall behind them.

use std::cell::Cell;

use millpond::testing::{self, TestServer};
use millpond::{Builder, CloseReason, Conn, ConnId, Error, Handler, LengthField, Opened, Server};

use crate::{KIB, line, ms, small};

const LIMIT: usize = 512 * KIB;

/// Broadcasts each frame, and each message's payload, to everybody.
#[derive(Default)]
struct Room {
    last_result: Cell<Option<Result<(), Error>>>,
}

impl Handler<Vec<u8>> for Room {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), _: &Opened) -> Result<(), Error> {
        conn.join(0)
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
        if frame == b"u8" {
            conn.set_framing(&LengthField::U8);
            return Ok(());
        }
        conn.broadcast(0, frame)
    }

    fn message(&self, conn: &mut Conn, (): &mut (), payload: Vec<u8>) -> Result<(), Error> {
        self.last_result.set(Some(conn.broadcast(0, &payload)));
        Ok(())
    }
}

/// A server whose members may fall half of a `flood` behind.
fn room() -> Builder<Vec<u8>> {
    small().lag_limit(LIMIT).messages()
}

/// Returns a sender of `flood`, and a member that has read none of it.
fn hold_up(server: &mut TestServer<Room, Vec<u8>>) -> (ConnId, ConnId) {
    let (sender, slow) = (server.connect(), server.connect());
    server.stop_reading_after(slow, 0);
    server.feed(sender, &flood());
    (sender, slow)
}

fn flood() -> Vec<u8> {
    line(KIB - 1).repeat(KIB)
}

#[test]
fn a_broadcast_that_one_member_cannot_take_reaches_none() {
    let room = Room::default();
    testing::run(small().messages(), &room, |server| {
        let (lines, bytes) = (server.connect(), server.connect());
        server.feed(bytes, b"u8\n");
        server.post(lines, vec![b'x'; 256]).unwrap();
        assert_eq!(room.last_result.get(), Some(Err(Error::TooLarge)));
        server.post(lines, b"hi".into()).unwrap();
        assert_eq!([server.output(lines), server.output(bytes)], [b"hi\n", b"\x02hi"]);
    });
}

#[test]
fn a_broadcast_that_cannot_be_paced_is_refused_for_all_only_well_past_the_limit() {
    let handler = Room::default();
    testing::run(room(), &handler, |server| {
        let (sender, slow) = hold_up(server);
        let mut accepted = 0;
        while server.post(sender, vec![b'x'; KIB - 1]).is_ok()
            && handler.last_result.get() == Some(Ok(()))
        {
            accepted += KIB;
        }
        assert_eq!((handler.last_result.get(), accepted), (Some(Err(Error::Full)), LIMIT / 2));
        server.resume_reading(slow);
        assert_eq!(
            [server.output(sender).len(), server.output(slow).len()],
            [flood().len() + accepted; 2]
        );
    });
}

#[test]
fn a_64_kib_frame_to_10_000_members_is_stored_once() {
    // The least that the default memory gives one I/O thread.
    let builder = Server::builder().memory(64 * KIB * KIB).messages();
    testing::run(builder, &Room::default(), |server| {
        let (members, frame) = ([(); 10_000].map(|()| server.connect()), line(64 * KIB));
        members.iter().for_each(|&member| server.stop_reading_after(member, 0));
        server.feed(members[0], &frame);
        assert!(server.stats().output.used <= 64 * KIB + 10_000 * 16 + 8 * KIB);
        for member in members {
            server.resume_reading(member);
            assert!(server.output(member) == frame);
        }
        assert_eq!(server.stats().output.used, 0);
    });
}

#[test]
fn a_burst_waits_two_seconds_for_a_member_at_the_limit_and_then_resets_it() {
    testing::run(room(), &Room::default(), |server| {
        let (sender, slow) = hold_up(server);
        server.advance(ms(1999));
        assert_eq!((server.close_reason(slow), server.stats().counters.frames), (None, 512));
        server.advance(ms(1));
        assert_eq!(server.close_reason(slow), Some(CloseReason::Lagging));
        assert!(server.output(sender) == flood());
    });
}

#[test]
fn a_stream_under_2_mb_a_second_is_never_delayed_by_a_member_that_reaches_the_limit() {
    testing::run(Server::builder().messages(), &Room::default(), |server| {
        let (sender, slow, batch) = (server.connect(), server.connect(), line(999).repeat(19));
        for _ in 0..1000 {
            server.stop_reading_after(slow, 10_000);
            server.feed(sender, &batch);
            assert!(server.output(sender) == batch);
            server.advance(ms(10));
        }
        assert_eq!(server.close_reason(slow), Some(CloseReason::Lagging));
        let read = server.output(slow).len();
        assert!((9_000_000..9_500_000).contains(&read), "it was not reset at 8 MiB behind: {read}");
    });
}

#[test]
fn a_member_that_reads_megabytes_a_second_paces_the_sender_and_misses_nothing() {
    testing::run(room(), &Room::default(), |server| {
        let (sender, reader, wire) = (server.connect(), server.connect(), flood().repeat(30));
        server.stop_reading_after(reader, 0);
        server.feed(sender, &wire);
        for _ in 0..wire.len().div_ceil(256 * KIB) {
            server.advance(ms(100));
            server.stop_reading_after(reader, 256 * KIB);
        }
        assert!(server.output(sender) == wire && server.output(reader) == wire);
    });
}

#[test]
fn a_member_under_the_limit_holds_nobody_up_and_is_not_lagging() {
    testing::run(room(), &Room::default(), |server| {
        let (sender, slow, wire) = (server.connect(), server.connect(), line(KIB - 1).repeat(511));
        server.stop_reading_after(slow, 0);
        server.feed(sender, &wire);
        assert!(server.output(sender) == wire);
        server.advance(ms(100_000));
        server.resume_reading(slow);
        assert!(server.output(slow) == wire);
    });
}

#[test]
fn no_member_is_lagging_while_all_are_behind() {
    testing::run(room(), &Room::default(), |server| {
        let members = [(); 3].map(|()| server.connect());
        members.iter().for_each(|&member| server.stop_reading_after(member, 0));
        server.feed(members[0], &flood());
        server.advance(ms(100_000));
        assert_eq!(server.stats().counters.frames, 512);
        for _ in 0..flood().len() / (64 * KIB) {
            members.iter().for_each(|&member| server.stop_reading_after(member, 64 * KIB));
        }
        assert!(members.iter().all(|&member| server.output(member) == flood()));
    });
}

#[test]
fn small_broadcasts_to_many_slow_members_are_stored_once() {
    testing::run(Server::builder().messages(), &Room::default(), |server| {
        let (sender, slow) = (server.connect(), [(); 200].map(|()| server.connect()));
        slow.iter().for_each(|&member| server.stop_reading_after(member, 0));
        (0..4096).for_each(|_| server.feed(sender, &line(63)));
        // The frames, and at most a page of segments for each member.
        assert!(server.stats().output.used <= 4096 * 64 + 202 * 4 * KIB);
    });
}

#[test]
fn a_member_that_reads_slowly_in_large_steps_is_not_waited_for() {
    testing::run(Server::builder().messages(), &Room::default(), |server| {
        // The stream is 1.1 MB/s, and the member reads 0.8.
        let (sender, slow, batch) = (server.connect(), server.connect(), line(999).repeat(143));
        for step in 0..400 {
            if step % 10 == 0 {
                server.stop_reading_after(slow, KIB * KIB);
            }
            server.feed(sender, &batch);
            assert!(server.output(sender) == batch, "the group was held up in step {step}");
            server.advance(ms(130));
        }
        assert_eq!(server.close_reason(slow), Some(CloseReason::Lagging));
    });
}

#[test]
fn slow_members_that_fill_the_memory_together_do_not_slow_their_groups() {
    /// Puts each two connections in a room of their own.
    struct Pairs;

    impl Handler for Pairs {
        type Session = ();

        fn open(&self, conn: &mut Conn, (): &mut (), _: &Opened) -> Result<(), Error> {
            conn.join(conn.id().slot() as u64 / 2)
        }

        fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
            let room = conn.id().slot() as u64 / 2;
            conn.broadcast(room, frame)
        }
    }

    testing::run(Server::builder().memory(64 * KIB * KIB), &Pairs, |server| {
        let (rooms, frame) = ([(); 8].map(|()| (server.connect(), server.connect())), line(16_000));
        for step in 0..1000 {
            for (publisher, slow) in rooms {
                server.stop_reading_after(slow, 1600);
                server.feed(publisher, &frame);
            }
            server.advance(ms(32));
            for (publisher, _) in rooms {
                assert!(server.output(publisher) == frame, "a room was held up in step {step}");
            }
        }
        let reset = |(_, slow)| server.close_reason(slow) == Some(CloseReason::Lagging);
        assert!(rooms.into_iter().all(reset));
    });
}
