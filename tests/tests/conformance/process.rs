//! What a server does to its process, and what it survives there. Each test has its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use millpond::{Backend, CloseReason, Conn, Listener, Server};
use rlimit::Resource;
use socket2::SockRef;

use crate::backpressure::eight_blocks;
use crate::harness::{
    Client, FOREVER, KIB, MIB, PATIENCE, Setup, echo, eventually, framed, in_own_process, millis,
};
use crate::obedient::{Obedient, assert_downloads, filler};

every_setup! {
    an_idle_server_sleeps,
    peers_that_half_close_or_are_paused_cause_no_spin,
    paused_senders_cause_no_spin_and_do_not_pin_the_receive_blocks,
    signals_do_not_disturb_the_loop,
}

every_driver! {
    accepting_rests_at_the_descriptor_limit_and_resumes_by_itself,
    a_full_table_is_logged_and_causes_no_spin,
    accepted_sockets_have_the_options_that_were_set,
    clients_that_were_queued_on_an_open_listener_have_the_options_too,
    a_stopped_server_leaves_no_descriptor_or_thread,
    stop_now_ends_a_grace_that_has_begun_with_a_reset,
    a_server_never_interrupts_the_thread_that_built_it,
    memory_that_cannot_be_reserved_fails_the_spawn,
}

/// A file of each of this process's threads.
fn of_each_thread(file: &str) -> Vec<String> {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    threads.filter_map(|task| fs::read_to_string(task.unwrap().path().join(file)).ok()).collect()
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Waits for a spell in which the process uses under 2% of a core.
#[track_caller]
fn assert_comes_to_rest() {
    eventually("the server rests", || {
        let before = cpu_time();
        thread::sleep(millis(150));
        cpu_time() - before < millis(3)
    });
}

/// The lines that are logged from now on.
fn log() -> impl Iterator<Item = String> {
    let (writer, reader) = UnixStream::pair().unwrap();
    reader.set_read_timeout(Some(PATIENCE)).unwrap();
    tracing_subscriber::fmt().with_writer(Arc::new(writer)).init();
    BufReader::new(reader).lines().map(Result::unwrap)
}

fn an_idle_server_sleeps(setup: Setup) {
    in_own_process(|| {
        let server = setup.serve(setup.builder().workers(2), Obedient);
        let mut clients: Vec<_> = (0..20).map(|_| server.connect()).collect();
        clients.iter_mut().for_each(|client| client.assert_echoes(b"then silence"));
        // These count each time that a thread gives up its core.
        let activity = || {
            let threads = of_each_thread("comm").into_iter().zip(of_each_thread("status"));
            let ours = threads.filter(|(name, _)| name.starts_with("millpond"));
            let lines =
                ours.flat_map(|(_, status)| status.lines().map(String::from).collect::<Vec<_>>());
            lines.filter(|line| line.contains("ctxt_switches")).collect::<Vec<_>>()
        };
        assert!(activity().len() >= 2 * setup.io_threads);
        eventually("no thread wakes at all", || {
            let before = activity();
            assert_comes_to_rest();
            activity() == before
        });
    });
}

/// A socket whose peer has half-closed is always "ready" to io_uring, even for a blocked send.
fn peers_that_half_close_or_are_paused_cause_no_spin(setup: Setup) {
    in_own_process(|| {
        let server = setup.serve(setup.builder(), Obedient);
        let start = |request: &[u8]| {
            let mut client = server.connect_narrow();
            client.write_all(&[framed(b"hello"), framed(request)].concat()).unwrap();
            client.half_close();
            assert_eq!(client.recv(), b"hello");
            client
        };
        let [mut slow, deaf, mut paused] =
            ["download", "download", "pause"].map(|text| start(text.as_ref()));
        assert_comes_to_rest();
        assert_downloads(&mut slow, |number| {
            if number == 100 {
                assert_comes_to_rest();
            }
        });
        let names = of_each_thread("comm");
        assert!(!names.iter().any(|name| name.starts_with("iou-")), "kernel workers: {names:?}");
        assert_eq!(server.closes(1).len(), 1);
        deaf.reset();
        server.handle.post(server.opens(3)[2], ()).unwrap();
        paused.assert_eof();
    });
}

fn paused_senders_cause_no_spin_and_do_not_pin_the_receive_blocks(setup: Setup) {
    in_own_process(|| {
        let server = setup.serve(eight_blocks(setup), Obedient);
        let backlog = framed(filler(0, KIB)).repeat(4);
        let mut clients: Vec<_> = (0..200).map(|_| server.connect()).collect();
        let wire = [framed(b"pause"), backlog.clone()].concat();
        clients.iter_mut().for_each(|client| client.write_all(&wire).unwrap());
        eventually("all are paused", || server.handle.metrics().pauses == 200);
        assert_comes_to_rest();
        server.connect().assert_echoes(b"a healthy client");
        server.opens(200)[..200].iter().for_each(|&id| server.handle.post(id, ()).unwrap());
        clients.iter_mut().for_each(|client| client.assert_reads(&backlog));
    });
}

fn signals_do_not_disturb_the_loop(setup: Setup) {
    extern "C" fn ignore(_: libc::c_int) {}

    in_own_process(|| {
        // SAFETY: zero is a valid action, and without `SA_RESTART`. The handler does nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as extern "C" fn(_) as usize;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
        }
        let threads = Arc::new(Mutex::new(std::collections::HashSet::new()));
        let seen = Arc::clone(&threads);
        let server = setup.serve(setup.builder(), move |conn: &mut Conn, frame: &[u8]| {
            // SAFETY: it has no preconditions.
            seen.lock().unwrap().insert(unsafe { libc::pthread_self() } as usize);
            conn.send(frame)
        });
        let mut clients: Vec<_> = (0..setup.io_threads).map(|_| server.connect()).collect();
        for round in 0..200 {
            for client in &mut clients {
                client.send(filler(round, 20 * KIB));
            }
            for client in &mut clients {
                for &thread in threads.lock().unwrap().iter() {
                    // SAFETY: an I/O thread lives until the server stops.
                    assert_eq!(unsafe { libc::pthread_kill(thread as _, libc::SIGUSR1) }, 0);
                }
                assert!(client.recv() == filler(round, 20 * KIB));
            }
        }
        assert_eq!(threads.lock().unwrap().len(), setup.io_threads);
        assert_eq!(server.closes(0), []);
    });
}

fn accepting_rests_at_the_descriptor_limit_and_resumes_by_itself(setup: Setup) {
    in_own_process(|| {
        let (mut log, server) = (log(), setup.serve(setup.builder(), echo));
        // An accept in the ring goes by the limit of when it was submitted, after the last client.
        Resource::NOFILE.set(100, 100).unwrap();
        let (mut early, mut hoard) = (server.connect(), Vec::new());
        early.assert_echoes(b"before the limit");
        assert_comes_to_rest();
        let mut late = Client::connect_with(setup, server.address(), |_| {
            hoard.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
            Ok(())
        });
        late.send(b"from the backlog");
        assert!(log.any(|line| line.contains("cannot accept") && line.contains("open files")));
        assert_comes_to_rest();
        early.assert_echoes(b"at the limit");
        late.assert_silent_for(millis(1));
        drop(hoard);
        assert_eq!(late.recv(), b"from the backlog");
    });
}

fn a_full_table_is_logged_and_causes_no_spin(setup: Setup) {
    in_own_process(|| {
        let (mut log, server) = (log(), setup.serve(setup.builder().max_connections(3), echo));
        let _clients: Vec<_> = (0..6).map(|_| server.connect()).collect();
        assert!(log.any(|line| line.contains("WARN") && line.contains("connection limit")));
        assert_comes_to_rest();
        assert_eq!(server.opens(3).len(), 3);
    });
}

fn descriptors() -> Vec<i32> {
    let names = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.to_str().unwrap().parse().unwrap()).collect()
}

/// Checks the server's end of `client`. `keepalive` is the seconds that finding a dead peer takes.
#[track_caller]
fn assert_options(client: &mut Client, nodelay: bool, keepalive: Option<u64>) {
    client.assert_echoes(b"accepted");
    let ours = client.socket().local_addr().ok();
    let still_open = |fd: &i32| fs::read_link(format!("/proc/self/fd/{fd}")).is_ok();
    // SAFETY: each is open, and nothing in this process closes one meanwhile.
    let borrow = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
    let accepted =
        descriptors().into_iter().filter(still_open).map(borrow).find(|fd| {
            SockRef::from(fd).peer_addr().ok().and_then(|peer| peer.as_socket()) == ours
        });
    let socket = SockRef::from(accepted.as_ref().unwrap());
    let probing =
        socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
    let within = (socket.tcp_keepalive_time().unwrap() + probing).as_secs();
    assert_eq!(socket.keepalive().unwrap().then_some(within), keepalive);
    assert_eq!(socket.tcp_nodelay().unwrap(), nodelay);
    assert!(socket.nonblocking().unwrap());
}

/// Settings, each with the `nodelay` and `keepalive` that it should give.
fn socket_settings(setup: Setup) -> [(millpond::Builder, bool, Option<u64>); 3] {
    let changed = setup.builder().nodelay(false).keepalive(Some(Duration::from_secs(24)));
    [
        (setup.builder(), true, Some(120)),
        (changed, false, Some(24)),
        (setup.builder().keepalive(None), true, None),
    ]
}

fn accepted_sockets_have_the_options_that_were_set(setup: Setup) {
    in_own_process(|| {
        for (builder, nodelay, keepalive) in socket_settings(setup) {
            let server = setup.serve(builder, echo);
            for client in &mut [server.connect(), server.connect()] {
                assert_options(client, nodelay, keepalive);
            }
        }
    });
}

fn clients_that_were_queued_on_an_open_listener_have_the_options_too(setup: Setup) {
    in_own_process(|| {
        for (builder, nodelay, keepalive) in socket_settings(setup) {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            SockRef::from(&listener).set_keepalive(true).unwrap();
            let address = listener.local_addr().unwrap();
            let mut clients: Vec<_> = (0..3).map(|_| Client::connect(setup, address)).collect();
            let server =
                setup.spawn(builder.listen(Listener::from(listener)).build().unwrap(), echo);
            clients.extend([server.connect(), server.connect()]);
            clients.iter_mut().for_each(|client| assert_options(client, nodelay, keepalive));
        }
    });
}

fn a_stopped_server_leaves_no_descriptor_or_thread(setup: Setup) {
    in_own_process(|| {
        let before = descriptors().len();
        let mut server =
            setup.serve(setup.builder().shutdown_grace(millis(20)).workers(1), Obedient);
        let mut clients = ["download", "hello", "large"].map(|request| {
            let mut client = server.connect_narrow();
            client.send(request.as_ref());
            client
        });
        clients[1].recv();
        server.stop();
        assert!(server.closes(3).contains(&CloseReason::GraceExpired));
        drop((server, clients));
        assert_eq!(descriptors().len(), before);
        let ours = |name: &String| name.starts_with("millpond");
        eventually("its threads end", || !of_each_thread("comm").iter().any(ours));
    });
}

fn stop_now_ends_a_grace_that_has_begun_with_a_reset(setup: Setup) {
    let server = setup.bind(setup.builder().shutdown_grace(FOREVER).write_timeout(FOREVER));
    let address = server.local_addr().unwrap();
    let running = server.spawn_handler(Obedient).unwrap();
    let mut deaf = Client::connect_with(setup, address, |socket| socket.set_recv_buffer_size(8192));
    deaf.send(b"download");
    deaf.recv();
    let mut idle = Client::connect(setup, address);
    idle.assert_echoes(b"hello");
    running.handle().stop();
    idle.assert_eof();
    running.stop_now().unwrap();
    let end = deaf.read_to_end(&mut Vec::new());
    assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

/// When a ring is freed, the kernel interrupts each thread that made it or used it.
fn a_server_never_interrupts_the_thread_that_built_it(setup: Setup) {
    let (_writer, mut reader) = UnixStream::pair().unwrap();
    reader.set_read_timeout(Some(millis(100))).unwrap();
    setup.serve(setup.builder(), echo).stop();
    assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

fn memory_that_cannot_be_reserved_fails_the_spawn(setup: Setup) {
    in_own_process(|| {
        let server = setup.bind(setup.builder().max_frame(8 * MIB).memory(1200 * MIB));
        let statm = fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
        // SAFETY: it has no preconditions.
        let limit = pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64 + 500 * MIB as u64;
        Resource::AS.set(limit, limit).unwrap();
        let error = server.spawn(echo).unwrap_err();
        assert!(error.to_string().ends_with("lower the memory"), "{error}");
    });
}

#[test]
fn a_low_descriptor_limit_is_raised_or_refused_with_the_fix() {
    in_own_process(|| {
        Resource::NOFILE.set(64, 500).unwrap();
        let build =
            |limit| Server::builder().io_threads(3).max_connections(limit).bind("127.0.0.1:0");
        let message = build(1000).unwrap_err().to_string();
        assert!(message.contains("the limit is 500; raise it with `ulimit -n 10"), "{message}");
        let (_, fitting) = message.split_once("lower the connection limit to ").unwrap();
        Resource::NOFILE.set(64, 500).unwrap();
        build(fitting.parse().unwrap()).unwrap();
        assert_eq!(Resource::NOFILE.get_soft().unwrap(), 500);
    });
}

/// Makes one system call fail for this thread and those that it starts, as a container would.
fn deny(call: libc::c_long) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program and its steps outlive the call, which copies them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "32-bit targets have no io_uring driver")]
fn where_io_uring_is_denied_only_auto_falls_back_and_it_says_why() {
    let check = |call| {
        deny(call);
        let setup = Setup::new(Backend::Mio, 2);
        let server = setup.serve(setup.builder().backend(Backend::Auto), echo);
        server.connect().assert_echoes(b"served by mio");
        let error = setup.builder().backend(Backend::Uring).bind("127.0.0.1:0").unwrap_err();
        assert!(error.to_string().ends_with("choose auto or mio"), "{error}");
    };
    in_own_process(|| {
        let mut log = log();
        for call in
            [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register]
        {
            thread::spawn(move || check(call)).join().unwrap();
            assert!(log.any(|line| line.contains("using the mio backend, because uring is not")));
        }
    });
}
