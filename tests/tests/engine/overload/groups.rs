//! No member slows its group, and no broadcast is refused while there is memory.

use millpond::testing::{self, TestServer};
use millpond::{ConnId, Server};
use millpond_tests::overload::{Chat, Rooms, line, lines};

use super::paced::{Reader, STEPS_PER_SECOND, run_until};
use super::{
    LINE_MIB, MIB, assert_echoed_at_once, assert_no_memory_wait_and_peak_under, assert_open,
};
use crate::ms;

fn join(server: &mut TestServer<Chat>) -> ConnId {
    let member = server.connect();
    assert_echoed_at_once(server, member, b"join\n");
    member
}

/// Lets the member read on at its own pace, until it has everything.
fn catch_up(server: &mut TestServer<Chat>, mut slow: Reader) {
    run_until(server, 300, |server, _| {
        slow.step(server);
        assert_open(server, [slow.conn]);
        slow.is_finished()
    });
    assert_no_memory_wait_and_peak_under(server, LINE_MIB);
}

#[test]
fn a_member_on_a_slow_link_does_not_hold_up_the_others() {
    testing::run(Server::builder(), &Chat::default(), |server| {
        // 30 s of it leave the slow member 5 MiB behind, which is under the lag limit.
        let (sender, stream) = (server.connect(), lines(0, 6000, 1000));
        let [slow, others @ ..] = [(); 5].map(|()| join(server));
        let mut slow = Reader::new(server, slow, stream.clone(), 24_000, Reader::SMOOTH);
        let mut pieces = stream.chunks(200_000 / STEPS_PER_SECOND);
        run_until(server, 31, |server, step| {
            let Some(piece) = pieces.next() else { return true };
            server.feed(sender, piece);
            for member in others {
                assert!(server.output(member) == piece, "the others were held up at step {step}");
            }
            slow.step(server);
            false
        });
        catch_up(server, slow);
    });
}

#[test]
fn every_leaver_is_announced_while_a_member_is_behind() {
    testing::run(Server::builder(), &Chat::default(), |server| {
        let (sender, backlog, farewells) = (server.connect(), line(0, MIB), b"left\n".repeat(10));
        let [slow, listener, leavers @ ..] = [(); 12].map(|()| join(server));
        let all = [&backlog[..], &farewells].concat();
        let slow = Reader::new(server, slow, all, 24_000, Reader::SMOOTH);
        server.feed(sender, &backlog);
        assert!(server.output(listener) == backlog);
        leavers.into_iter().for_each(|leaver| server.end_input(leaver));
        assert_eq!(str::from_utf8(&server.output(listener)), str::from_utf8(&farewells));
        catch_up(server, slow);
    });
}

#[test]
fn a_member_that_is_behind_is_still_heard() {
    let chat = Chat::default();
    testing::run(Server::builder(), &chat, |server| {
        let (sender, member, backlog) = (server.connect(), join(server), line(0, MIB));
        let slow = Reader::new(server, member, backlog.clone(), 24_000, Reader::SMOOTH);
        server.feed(sender, &backlog);
        for heartbeat in 1..=3 {
            server.feed(member, b"pong\n");
            assert_eq!(chat.pongs.get(), heartbeat, "its answer was not read");
            server.advance(ms(5000));
        }
        catch_up(server, slow);
    });
}

#[test]
fn a_tick_reaches_each_of_3000_rooms() {
    let rooms = Rooms::default();
    testing::run(Server::builder().tick(ms(100)), &rooms, |server| {
        let members: Vec<_> = (0..Rooms::COUNT).map(|_| server.connect()).collect();
        for (room, &member) in members.iter().enumerate() {
            assert_echoed_at_once(server, member, format!("{room}\n").as_bytes());
        }
        server.advance(ms(100) * Rooms::TICKS as u32);
        assert_eq!((rooms.ticks.get(), rooms.refused.get()), (Rooms::TICKS, 0));
        for (room, member) in members.into_iter().enumerate() {
            assert!(server.output(member) == Rooms::updates(room), "room {room} missed an update");
        }
        assert_no_memory_wait_and_peak_under(server, LINE_MIB);
    });
}
