//! Clients that send slowly, read slowly or are paused, beside one that does not.

use std::time::{Duration, Instant};

use millpond_tests::overload::{Pausing, line, lines};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::client::{Link, Pace, Signal, connect, expect, round_trip, steps, write};
use crate::control;
use crate::harness::{KIB, MIB, millis};
use crate::subject::{LINE_MIB, Running, Subject, defaults, report_wait};

cases! {
    with_control:
    uploads_that_pause_briefly_are_not_reset,
    a_large_frame_is_answered_while_slow_uploads_are_unfinished,
    #[ignore = "takes over 10 s"]
    pings_are_answered_beside_slow_readers_and_none_is_reset,
    #[ignore = "takes over two minutes"]
    a_lone_reader_on_a_slow_link_gets_all_of_its_echo,
    #[ignore = "takes over two minutes"]
    a_lone_reader_that_acknowledges_in_large_steps_gets_all_of_its_echo,
    #[ignore = "needs over 1,000 descriptors"]
    a_large_frame_is_answered_while_paused_clients_have_input_waiting,
}

fn echo_server(subject: Subject) -> Running {
    subject.start(defaults(), Pausing, |stream| control::echo(stream, Signal::default()))
}

async fn uploads_that_pause_briefly_are_not_reset(subject: Subject) {
    let (server, mut clients) = (echo_server(subject), JoinSet::new());
    for client in 0..60 {
        let mut stream = connect(server.address(), Link::slow(client)).await;
        clients.spawn(async move {
            let (line, pace) = (line(client, 300 * KIB), Pace::new(100_000));
            let (before, after) = line.split_at(5 * KIB * client);
            pace.write(&mut stream, before).await?;
            sleep(millis(700)).await;
            pace.write(&mut stream, after).await?;
            expect(&mut stream, &line).await
        });
    }
    server.assert_unharmed(&clients.join_all().await);
    server.assert_no_memory_wait_and_peak_under(LINE_MIB);
}

async fn a_large_frame_is_answered_while_slow_uploads_are_unfinished(subject: Subject) {
    let (server, pace, mut clients) = (echo_server(subject), Pace::new(12_000), JoinSet::new());
    for client in 0..34 {
        let (mut stream, pace) = (connect(server.address(), Link::Buffered).await, pace.clone());
        clients.spawn(async move {
            let line = line(client, MIB);
            let (start, rest) = line.split_at(160 * KIB);
            write(&mut stream, start).await?;
            pace.write(&mut stream, rest).await?;
            expect(&mut stream, &line).await
        });
    }
    sleep(millis(1000)).await;
    let mut other = connect(server.address(), Link::Fast).await;
    report_wait(round_trip(&mut other, &line(100, 200 * KIB)).await.expect("no answer"));
    pace.lift_while_unfinished();
    server.assert_unharmed(&clients.join_all().await);
    server.assert_no_memory_wait_and_peak_under(LINE_MIB);
}

/// These echoes add up to more than three quarters of the budget, so a reader may have to wait.
async fn pings_are_answered_beside_slow_readers_and_none_is_reset(subject: Subject) {
    let (server, pace, mut clients) = (echo_server(subject), Pace::new(20_000), JoinSet::new());
    let (mut pinger, mut arrivals) = (connect(server.address(), Link::Fast).await, steps(100));
    let (address, readers_pace, arrived) = (server.address(), pace.clone(), Signal::default());
    let arrive = async {
        // All at once, their uploads would fill the processor, and the pings would measure that.
        for client in 0..200 {
            arrivals.tick().await;
            let (mut stream, pace) =
                (connect(address, Link::slow(client)).await, readers_pace.clone());
            clients.spawn(async move {
                let line = line(client, MIB);
                write(&mut stream, &line).await?;
                pace.expect(&mut stream, &line).await
            });
        }
        arrived.raise();
    };
    let ping = async {
        let (mut worst, mut steps, mut last_arrival) = (Duration::ZERO, steps(50), Instant::now());
        while last_arrival.elapsed() < millis(6000) {
            steps.tick().await;
            worst = worst.max(round_trip(&mut pinger, &line(0, 63)).await.expect("no answer"));
            if !arrived.is_raised() {
                last_arrival = Instant::now();
            }
        }
        worst
    };
    report_wait(tokio::join!(arrive, ping).1);
    pace.lift_while_unfinished();
    server.assert_unharmed(&clients.join_all().await);
}

async fn a_lone_reader_on_a_slow_link_gets_all_of_its_echo(subject: Subject) {
    read_alone(subject, Link::Narrow).await;
}

async fn a_lone_reader_that_acknowledges_in_large_steps_gets_all_of_its_echo(subject: Subject) {
    read_alone(subject, Link::Buffered).await;
}

/// Reads at 2 kB/s for longer than the default write timeout, and then at full speed.
async fn read_alone(subject: Subject, link: Link) {
    let (server, pace, line) = (echo_server(subject), Pace::new(2000), line(0, MIB));
    let mut stream = connect(server.address(), link).await;
    write(&mut stream, &line).await.unwrap();
    let (start, mut read) = (Instant::now(), std::pin::pin!(pace.expect(&mut stream, &line)));
    tokio::select! {
        result = &mut read => panic!("it ended after {:?}: {result:?}", start.elapsed()),
        () = sleep(millis(130_000)) => pace.lift_while_unfinished(),
    }
    server.assert_unharmed(&[read.await]);
    server.assert_no_memory_wait_and_peak_under(LINE_MIB);
}

async fn a_large_frame_is_answered_while_paused_clients_have_input_waiting(subject: Subject) {
    let (resume, mut paused) = (Signal::default(), Vec::new());
    let signal = resume.clone();
    let control = move |stream| control::echo(stream, signal.clone());
    let server = subject.start(defaults().io_threads(1), Pausing, control);
    for client in 0..500 {
        let (mut stream, pipelined) =
            (connect(server.address(), Link::Fast).await, lines(client, 30, 1000));
        write(&mut stream, &[b"pause\n", &pipelined[..]].concat()).await.unwrap();
        paused.push((stream, pipelined));
    }
    sleep(millis(500)).await;
    let mut other = connect(server.address(), Link::Fast).await;
    report_wait(round_trip(&mut other, &line(0, 40_000)).await.expect("no answer"));

    for (stream, _) in &mut paused {
        expect(stream, b"pause\n").await.unwrap();
        assert!(stream.try_read(&mut [0]).is_err(), "a paused client was answered or closed");
    }
    match &server {
        Running::Millpond(server) => {
            server.handle.connections().for_each(|conn| server.handle.post(conn, ()).unwrap());
        }
        Running::Tokio(_) => resume.raise(),
    }
    let mut results = Vec::new();
    for (mut stream, pipelined) in paused {
        results.push(expect(&mut stream, &pipelined).await);
    }
    server.assert_unharmed(&results);
    server.assert_no_memory_wait_and_peak_under(LINE_MIB);
}
