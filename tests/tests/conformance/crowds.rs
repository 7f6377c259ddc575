//! No client, and no crowd of them, can starve the others.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use millpond::{Builder, Conn, Error, Handle, Handler};
use socket2::SockRef;

use crate::harness::{
    Client, FOREVER, KIB, MIB, PATIENCE, Setup, eventually, framed, millis, scaled,
};
use crate::obedient::{Obedient, filler};

every_setup! {
    thousands_that_stop_in_a_frame_do_not_delay_a_healthy_client,
    a_client_sending_flat_out_does_not_starve_a_quiet_one,
    a_loop_that_never_sleeps_still_serves_every_socket,
}

every_driver! {
    thousands_that_never_read_do_not_delay_a_healthy_client,
    a_full_table_leaves_clients_in_the_backlog_until_a_slot_is_free,
    #[cfg(target_os = "linux")]
    #[ignore = "needs 19,100 descriptors to itself"]
    nineteen_thousand_connections_are_served_at_once,
}

/// No deadline will come to a healthy client's aid.
fn without_deadlines(setup: Setup, crowd: usize) -> Builder {
    setup.builder().max_connections(crowd + 1).frame_timeout(FOREVER).write_timeout(FOREVER)
}

#[track_caller]
fn assert_served_promptly(client: &mut Client) {
    for number in 0..20 {
        let start = Instant::now();
        client.assert_echoes(filler(number, 100));
        assert!(start.elapsed() < Duration::from_secs(10), "an echo took {:?}", start.elapsed());
    }
}

fn thousands_that_never_read_do_not_delay_a_healthy_client(setup: Setup) {
    let crowd = setup.crowd(scaled(2000, 40 * setup.io_threads));
    // With small buffers in the kernel, the unread replies stay in the engine.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    SockRef::from(&listener).set_send_buffer_size(4 * KIB).unwrap();
    let memory = (64 * KIB * crowd.size).max(8 * MIB * setup.io_threads);
    let builder = without_deadlines(setup, crowd.size).max_frame(64 * KIB).memory(memory);
    let server = setup.spawn(builder.listen(listener.into()).build().unwrap(), Obedient);

    let mut deaf: Vec<_> = (0..crowd.size).map(|_| server.connect_narrow()).collect();
    let mut healthy = server.connect();
    deaf.iter_mut().for_each(|client| client.write_all(&framed(b"chunk").repeat(64)).unwrap());
    assert_served_promptly(&mut healthy);
    eventually("the output memory is mostly taken", || {
        let output = server.handle.metrics().output;
        output.peak > output.capacity / 2
    });
    assert_served_promptly(&mut healthy);
    deaf.into_iter().for_each(Client::reset);
    server.closes(crowd.size);
    eventually("the memory is free again", || server.handle.metrics().output.used == 0);
}

fn thousands_that_stop_in_a_frame_do_not_delay_a_healthy_client(setup: Setup) {
    let crowd = setup.crowd(scaled(2000, 50));
    let server = setup.serve(without_deadlines(setup, crowd.size), Obedient);
    let wire = framed(filler(0, MIB));
    let stall = |number: usize| {
        let mut client = server.connect();
        let sent = if number.is_multiple_of(5) { 20 * KIB } else { 1 + number * 7 % (4 * KIB) };
        client.write_all(&wire[..sent]).unwrap();
        client
    };
    let stalled: Vec<_> = (0..crowd.size).map(stall).collect();
    let mut healthy = server.connect();
    assert_served_promptly(&mut healthy);
    healthy.assert_echoes(filler(1, MIB));
    stalled.into_iter().for_each(Client::reset);
    server.closes(crowd.size);
}

fn a_client_sending_flat_out_does_not_starve_a_quiet_one(setup: Setup) {
    // Nothing is sent back, so backpressure does not slow the flood.
    let sink =
        |conn: &mut Conn, frame: &[u8]| if frame.is_empty() { Ok(()) } else { conn.send(frame) };
    let server = setup.serve(setup.builder().memory(16 * MIB * setup.io_threads), sink);
    let (done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for _ in 0..setup.io_threads {
            let (mut flood, done) = (server.connect(), &done);
            scope.spawn(move || {
                while !done.load(SeqCst) && start.elapsed() < PATIENCE {
                    flood.write_all(&[0; 64 * KIB]).unwrap();
                }
                flood.reset();
            });
        }
        eventually("the flood is on", || server.handle.metrics().frames > 50_000);
        assert_served_promptly(&mut server.connect());
        done.store(true, SeqCst);
    });
}

/// The kernel hands over ready sockets in batches, and a busy loop must keep asking for the rest.
fn a_loop_that_never_sleeps_still_serves_every_socket(setup: Setup) {
    struct Restless(Handle, Arc<Barrier>);

    impl Handler for Restless {
        type Session = ();

        fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
            if frame != b"hold, then spin" {
                return conn.send(frame);
            }
            self.1.wait();
            self.1.wait();
            self.message(conn, &mut (), ())
        }

        fn message(&self, conn: &mut Conn, (): &mut (), (): ()) -> Result<(), Error> {
            self.0.try_post(conn.id(), ()).map_err(|(error, ())| error)
        }
    }

    let (server, held) = (setup.bind(setup.builder()), Arc::new(Barrier::new(2)));
    let restless = Restless(server.handle(), Arc::clone(&held));
    let server = setup.spawn(server, restless);
    let mut clients: Vec<_> = (0..290).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| client.assert_echoes(b"ready"));
    let mut spinner = clients.pop().unwrap();
    spinner.send(b"hold, then spin");
    held.wait();
    clients.iter_mut().for_each(|client| client.send(b"all at once"));
    held.wait();
    clients.iter_mut().for_each(|client| assert_eq!(client.recv(), b"all at once"));
    spinner.reset();
}

fn a_full_table_leaves_clients_in_the_backlog_until_a_slot_is_free(setup: Setup) {
    let server = setup.serve(setup.builder().max_connections(4), Obedient);
    let mut clients: Vec<_> = (0..12).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| client.send(b"hello"));
    clients[..4].iter_mut().for_each(|client| assert_eq!(client.recv(), b"hello"));
    clients[4].assert_silent_for(millis(100));
    for opened in 4..12 {
        assert_eq!(server.opens(opened).len(), opened);
        clients.remove(0);
        assert_eq!(clients[3].recv(), b"hello");
        assert_eq!(clients[3].ask(b"count"), 4u32.to_be_bytes());
    }
}

/// The clients are in a second process, since each process has its own descriptor limit.
#[cfg(target_os = "linux")]
fn nineteen_thousand_connections_are_served_at_once(setup: Setup) {
    const CLIENTS: usize = 19_000;
    const ADDRESSES: &str = "MILLPOND_TEST_ADDRESSES";

    if let Ok(addresses) = std::env::var(ADDRESSES) {
        rlimit::increase_nofile_limit(CLIENTS as u64 + 100).unwrap();
        let addresses = addresses.split(' ').map(|address| address.parse().unwrap()).cycle();
        let mut clients: Vec<_> =
            addresses.take(CLIENTS).map(|address| Client::connect(setup, address)).collect();
        for len in [1, KIB, 100] {
            (0..).zip(&mut clients).for_each(|(at, client)| client.send(filler(at, len)));
            (0..).zip(&mut clients).for_each(|(at, one)| assert_eq!(one.recv(), filler(at, len)));
        }
        assert_eq!(clients[0].ask(b"count"), (CLIENTS as u32).to_be_bytes());
        return clients.into_iter().for_each(Client::reset);
    }

    let _turn = setup.crowd(CLIENTS);
    // Several ports, because finding a source port slows down once half of them are in use.
    let listeners = (0..4).map(|_| setup.listener("127.0.0.1:0"));
    let builder = listeners.fold(setup.builder().max_connections(CLIENTS), Builder::listen);
    let server = builder.build().unwrap();
    let addresses: Vec<_> = server.local_addrs().flatten().map(|at| at.to_string()).collect();
    let server = setup.spawn(server, Obedient);
    let clients = crate::harness::this_test().env(ADDRESSES, addresses.join(" ")).status();
    assert!(clients.unwrap().success());
    assert_eq!(server.closes(CLIENTS).len(), CLIENTS);
    eventually("every slot is free", || server.handle.metrics().slots.used == 0);
    assert_eq!(server.handle.metrics().frames, 3 * CLIENTS as u64 + 1);
}
