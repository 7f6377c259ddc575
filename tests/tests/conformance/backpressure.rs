//! Slow peers and scarce memory slow a connection down, and drop nothing.

use std::io::Write;
use std::thread;

use millpond::{Builder, CloseReason, Conn, Error, Handle, Handler};

use crate::harness::{KIB, MIB, Setup, echo, eventually, framed, millis, scaled};
use crate::obedient::{Obedient, filler};

every_setup! {
    frames_from_before_a_peers_close_arrive_after_the_resume,
    a_slow_reader_pauses_its_source_and_loses_nothing,
    two_hundred_senders_share_eight_receive_blocks,
    a_stream_survives_100_000_pauses,
    more_large_frames_than_the_memory_holds_all_finish,
}

fn frames_from_before_a_peers_close_arrive_after_the_resume(setup: Setup) {
    let server = setup.serve(setup.builder(), Obedient);
    let (mut client, id) = server.connect_with_id();
    client.write_all(&[framed(b"pause"), framed(b"with the pause")].concat()).unwrap();
    eventually("it is paused", || server.handle.metrics().pauses == 1);
    (0..100).for_each(|number| client.send(filler(number, 100)));
    client.half_close();
    client.assert_silent_for(millis(50));

    server.handle.post(id, ()).unwrap();
    assert_eq!(client.recv(), b"with the pause");
    (0..100).for_each(|number| assert_eq!(client.recv(), filler(number, 100)));
    client.assert_eof();
    assert_eq!(server.closes(1), [CloseReason::Eof]);
}

fn a_slow_reader_pauses_its_source_and_loses_nothing(setup: Setup) {
    const FRAMES: usize = scaled(2048, 512);
    let server = setup.serve(setup.builder().watermark(64 * KIB), echo);
    let mut client = server.connect_narrow();
    let mut writer = client.clone();
    thread::scope(|scope| {
        scope.spawn(move || (0..FRAMES).for_each(|number| writer.send(filler(number, 8 * KIB))));
        let mut handled = 0;
        eventually("the server stops reading", || {
            thread::sleep(millis(50));
            let before = std::mem::replace(&mut handled, server.handle.metrics().frames);
            handled > 0 && handled == before
        });
        assert!(handled < FRAMES as u64, "it read everything");
        (0..FRAMES).for_each(|number| assert!(client.recv() == filler(number, 8 * KIB)));
    });
    let peak = server.handle.metrics().output.peak;
    assert!((1..=128 * KIB).contains(&peak), "{peak} bytes were queued, far over the watermark");
}

/// So little memory that each I/O thread has eight receive blocks, of 2 KiB.
pub fn eight_blocks(setup: Setup) -> Builder {
    setup.builder().max_frame(KIB).memory(300 * KIB * setup.io_threads)
}

fn two_hundred_senders_share_eight_receive_blocks(setup: Setup) {
    let server = setup.serve(eight_blocks(setup), echo);
    let mut clients: Vec<_> = (0..200).map(|_| server.connect()).collect();
    let batch = |seed: usize| -> Vec<u8> {
        (seed..seed + 8).flat_map(|number| framed(filler(number, number * 37 % KIB))).collect()
    };
    for round in 0..scaled(3, 1) {
        (round..).zip(&mut clients).for_each(|(seed, one)| one.write_all(&batch(seed)).unwrap());
        (round..).zip(&mut clients).for_each(|(seed, one)| one.assert_reads(&batch(seed)));
    }
    assert_eq!(server.handle.metrics().receive.capacity, 8 * 2 * KIB * setup.io_threads);
    assert_eq!(server.closes(0), []);
}

fn a_stream_survives_100_000_pauses(setup: Setup) {
    const FRAMES: u32 = 100_000;

    /// Pauses at each frame. Some resumes come in a later turn, and the rest at once.
    struct Toggler(Handle);

    impl Handler for Toggler {
        type Session = u32;

        fn frame(&self, conn: &mut Conn, next: &mut u32, frame: &[u8]) -> Result<(), Error> {
            assert_eq!(frame[..4], next.to_be_bytes());
            *next += 1;
            conn.pause();
            if next.is_multiple_of(scaled(5, 500) as u32) {
                self.0.try_post(conn.id(), ()).map_err(|(error, ())| error)?;
            } else {
                conn.resume();
            }
            if *next == FRAMES { conn.send(b"all in order") } else { Ok(()) }
        }

        fn message(&self, conn: &mut Conn, _: &mut u32, (): ()) -> Result<(), Error> {
            conn.resume();
            Ok(())
        }
    }

    let server = setup.bind(setup.builder());
    let toggler = Toggler(server.handle());
    let server = setup.spawn(server, toggler);
    let mut client = server.connect();
    let frame = |number: u32| framed(&[&number.to_be_bytes(), filler(0, 33)].concat());
    client.write_all(&(0..FRAMES).map(frame).collect::<Vec<_>>().concat()).unwrap();
    assert_eq!(client.recv(), b"all in order");
    eventually("each pause is counted", || server.handle.metrics().pauses == u64::from(FRAMES));
}

fn more_large_frames_than_the_memory_holds_all_finish(setup: Setup) {
    let server = setup.serve(setup.builder().memory(8 * MIB * setup.io_threads), echo);
    // Every client is in the middle of its frame before any finishes.
    let crowd = setup.crowd(scaled(40, 6 * setup.io_threads));
    let halfway = std::sync::Barrier::new(crowd.size);
    thread::scope(|scope| {
        for number in 0..crowd.size {
            let (mut client, halfway) = (server.connect(), &halfway);
            scope.spawn(move || {
                let wire = framed(filler(number, MIB));
                halfway.wait();
                client.write_all(&wire[..64 * KIB]).unwrap();
                halfway.wait();
                client.write_all(&wire[64 * KIB..]).unwrap();
                client.assert_reads(&wire);
            });
        }
    });
    assert_eq!(server.closes(crowd.size), vec![CloseReason::Eof; crowd.size]);
    assert!(server.handle.metrics().memory_waits > 0, "the memory never ran out");
}
