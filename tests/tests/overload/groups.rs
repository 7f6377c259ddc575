//! No member slows its group, and no broadcast is refused while there is memory.

use std::time::{Duration, Instant};

use millpond_tests::overload::{Chat, Count, Rooms, line, lines};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::client::{Link, Pace, connect, eventually, expect, patiently, round_trip, steps, write};
use crate::control;
use crate::harness::{MIB, millis};
use crate::subject::{LINE_MIB, Running, Subject, defaults, report_wait};

cases! {
    with_control:
    #[ignore = "takes 6 s"]
    a_member_on_a_slow_link_does_not_hold_up_the_others,
    every_leaver_is_announced_while_a_member_is_behind,
    a_member_that_is_behind_is_still_heard,
}

cases! {
    #[ignore = "needs 6,000 descriptors"]
    a_tick_reaches_each_of_3000_rooms,
}

/// The server, and how many times it has heard `pong`.
fn chat_server(subject: Subject) -> (Running, Count) {
    let chat = Chat::default();
    let (pongs, control) = (chat.pongs.clone(), control::Chat::new(chat.pongs.clone()));
    (subject.start(defaults(), chat, move |stream| control.clone().serve(stream)), pongs)
}

async fn join(server: &Running, link: Link) -> TcpStream {
    let mut member = connect(server.address(), link).await;
    round_trip(&mut member, b"join\n").await.unwrap();
    member
}

async fn a_member_on_a_slow_link_does_not_hold_up_the_others(subject: Subject) {
    const SIZE: usize = 1000;
    let ((server, _), pace, stream) =
        (chat_server(subject), Pace::new(24_000), lines(0, 1200, SIZE));
    let (mut slow, mut others) = (join(&server, Link::Narrow).await, JoinSet::new());
    for _ in 0..4 {
        let (mut member, stream) = (join(&server, Link::Fast).await, stream.clone());
        others.spawn(async move {
            let mut arrivals = Vec::new();
            for line in stream.chunks(SIZE) {
                expect(&mut member, line).await.unwrap();
                arrivals.push(Instant::now());
            }
            // It stays, or the slow member would hear that it left.
            (arrivals, member)
        });
    }
    let mut sender = connect(server.address(), Link::Fast).await;
    let publish = async {
        let (mut steps, mut departures) = (steps(200), Vec::new());
        for line in stream.chunks(SIZE) {
            steps.tick().await;
            departures.push(Instant::now());
            write(&mut sender, line).await.unwrap();
        }
        let others = others.join_all().await;
        let waits = others.iter().flat_map(|(arrivals, _)| arrivals.iter().zip(&departures));
        report_wait(
            waits
                .map(|(&arrival, &departure)| arrival - departure)
                .fold(Duration::ZERO, Duration::max),
        );
        pace.lift_while_unfinished();
        others
    };
    // The others must have it all before the slow member has half, which is more than any buffer hides.
    let (first_half, second_half) = stream.split_at(stream.len() / 2);
    let fall_behind = async {
        pace.expect(&mut slow, first_half).await?;
        pace.expect(&mut slow, second_half).await
    };
    let (_others, result) = tokio::join!(publish, fall_behind);
    server.assert_unharmed(&[result]);
    server.assert_no_memory_wait_and_peak_under(LINE_MIB);
}

async fn every_leaver_is_announced_while_a_member_is_behind(subject: Subject) {
    let ((server, _), pace, backlog) = (chat_server(subject), Pace::new(24_000), line(0, MIB));
    let (mut slow, mut listener) =
        (join(&server, Link::Narrow).await, join(&server, Link::Fast).await);
    let mut sender = connect(server.address(), Link::Fast).await;
    let leave = async {
        write(&mut sender, &backlog).await.unwrap();
        expect(&mut listener, &backlog).await.unwrap();
        for _ in 0..10 {
            let mut leaver = join(&server, Link::Fast).await;
            leaver.shutdown().await.unwrap();
            patiently("the close", leaver.read_to_end(&mut Vec::new())).await.unwrap();
        }
        for heard in 0..10 {
            let result = expect(&mut listener, b"left\n").await;
            result.unwrap_or_else(|error| panic!("{heard} of 10 were heard: {error}"));
        }
        pace.lift_while_unfinished();
    };
    let all = [backlog.clone(), b"left\n".repeat(10)].concat();
    server.assert_unharmed(&[tokio::join!(leave, pace.expect(&mut slow, &all)).1]);
}

async fn a_member_that_is_behind_is_still_heard(subject: Subject) {
    let ((server, pongs), backlog) = (chat_server(subject), line(0, MIB));
    let mut member = join(&server, Link::Narrow).await;
    let mut sender = connect(server.address(), Link::Fast).await;
    write(&mut sender, &backlog).await.unwrap();
    // The first byte shows that the rest is queued. The member reads no more until it is heard.
    expect(&mut member, &backlog[..1]).await.unwrap();
    let start = Instant::now();
    write(&mut member, b"pong\n").await.unwrap();
    eventually("its answer is read", || pongs.get() == 1).await;
    report_wait(start.elapsed());
    server.assert_unharmed(&[expect(&mut member, &backlog[1..]).await]);
}

async fn a_tick_reaches_each_of_3000_rooms(subject: Subject) {
    let (rooms, mut members) = (Rooms::default(), JoinSet::new());
    let server = Running::Millpond(subject.serve(defaults().tick(millis(100)), |_| rooms.clone()));
    for room in 0..Rooms::COUNT {
        let mut member = connect(server.address(), Link::Fast).await;
        members.spawn(async move {
            round_trip(&mut member, format!("{room}\n").as_bytes()).await?;
            expect(&mut member, &Rooms::updates(room)).await
        });
    }
    eventually("the ticks have run", || rooms.ticks.get() == Rooms::TICKS).await;
    assert_eq!(rooms.refused.get(), 0, "broadcasts were refused in {} ticks", Rooms::TICKS);
    server.assert_unharmed(&members.join_all().await);
    server.assert_no_memory_wait_and_peak_under(LINE_MIB);
}
