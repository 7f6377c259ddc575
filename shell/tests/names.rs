//! Connects by name. This program has a `getaddrinfo` of its own, so no lookup leaves it.
//!
//! The name `2-3.test` has the addresses 127.0.0.2 and 127.0.0.3. The lookup of a name that ends
//! in `.slow.test` waits for [`SLOW`].

#![cfg(target_os = "linux")]

use std::ffi::{CStr, c_char, c_int};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use millpond::{
    Backend, CloseReason, Conn, ConnId, Error, Handler, Opened, Origin, Running, Server,
};
use socket2::{Domain, Socket, Type};

const PATIENCE: Duration = Duration::from_secs(60);
const BACKENDS: [Backend; 2] = [Backend::Auto, Backend::Mio];

static SLOW: RwLock<()> = RwLock::new(());
static LOOKED_UP: Mutex<Vec<String>> = Mutex::new(Vec::new());

#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    name: *const c_char,
    _service: *const c_char,
    _hints: *const libc::addrinfo,
    list: *mut *mut libc::addrinfo,
) -> c_int {
    // SAFETY: the standard library passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    LOOKED_UP.lock().unwrap().push(name.to_string());
    if name.ends_with(".slow.test") {
        drop(SLOW.read());
    }
    let mut next = std::ptr::null_mut();
    for host in name.split('.').next().unwrap().rsplit('-').flat_map(str::parse) {
        let address = libc::sockaddr_in {
            sin_family: libc::AF_INET as _,
            sin_port: 0,
            sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes([127, 0, 0, host]) },
            sin_zero: [0; 8],
        };
        next = Box::into_raw(Box::new(libc::addrinfo {
            ai_flags: 0,
            ai_family: libc::AF_INET,
            ai_socktype: libc::SOCK_STREAM,
            ai_protocol: 0,
            ai_addrlen: size_of_val(&address) as _,
            ai_addr: Box::into_raw(Box::new(address)).cast(),
            ai_canonname: std::ptr::null_mut(),
            ai_next: next,
        }));
    }
    // SAFETY: the caller passes a place for the list.
    unsafe { list.write(next) };
    if next.is_null() { libc::EAI_NONAME } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn freeaddrinfo(mut list: *mut libc::addrinfo) {
    while !list.is_null() {
        // SAFETY: `getaddrinfo` above made both from boxes of these types.
        unsafe {
            let entry = Box::from_raw(list);
            drop(Box::from_raw(entry.ai_addr.cast::<libc::sockaddr_in>()));
            list = entry.ai_next;
        }
    }
}

/// Connects to the target in each line. Tells the client what the target says, or why it failed.
struct Relay;

impl Handler for Relay {
    type Session = Option<ConnId>;

    fn open(&self, _: &mut Conn, client: &mut Self::Session, opened: &Opened) -> Result<(), Error> {
        if let Origin::Outbound(tag) = opened.origin {
            *client = Some(ConnId::from_bits(tag));
        }
        Ok(())
    }

    fn frame(&self, conn: &mut Conn, client: &mut Self::Session, line: &[u8]) -> Result<(), Error> {
        let tag = conn.id().to_bits();
        match *client {
            Some(client) => conn.send_to(client, line),
            None => conn.connect(String::from_utf8_lossy(line), tag).map(drop),
        }
    }

    fn close(&self, conn: &mut Conn, client: Self::Session, reason: CloseReason) {
        if let (Some(client), CloseReason::ConnectFailed(why)) = (client, reason) {
            let _ = conn.send_to(client, format!("{why:?}").as_bytes());
        }
    }
}

struct Client {
    stream: BufReader<TcpStream>,
    _server: Running,
}

impl Client {
    fn new(backend: Backend, connect_timeout: Duration) -> Self {
        let builder = Server::builder().backend(backend).io_threads(1).max_connections(100);
        let server = builder
            .connect_timeout(connect_timeout)
            .shutdown_grace(Duration::ZERO)
            .bind("127.0.0.1:0")
            .unwrap();
        let stream = TcpStream::connect(server.local_addr().unwrap()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { stream: BufReader::new(stream), _server: server.spawn_handler(Relay).unwrap() }
    }

    fn connect(&mut self, name: &str, port: u16) {
        self.stream.get_mut().write_all(format!("{name}:{port}\n").as_bytes()).unwrap();
    }

    fn outcome(&mut self) -> String {
        (&mut self.stream).lines().next().unwrap().unwrap()
    }
}

/// One port on 127.0.0.2 to 127.0.0.4. Each address refuses connects at first.
struct Hosts {
    sockets: [Socket; 3],
    port: u16,
}

impl Hosts {
    fn new() -> Self {
        let bind = |host, port| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.bind(&SocketAddr::from(([127, 0, 0, host], port)).into()).ok().map(|()| socket)
        };
        let attempt = |_| {
            let first = bind(2, 0)?;
            let port = first.local_addr().unwrap().as_socket()?.port();
            Some(Self { sockets: [first, bind(3, port)?, bind(4, port)?], port })
        };
        (0..100).find_map(attempt).unwrap()
    }

    fn socket(&self, host: u8) -> &Socket {
        &self.sockets[usize::from(host) - 2]
    }

    /// Fills the backlog of `host`, whose further connects Linux then ignores.
    fn silence(&self, host: u8) {
        self.socket(host).listen(0).unwrap();
        TcpStream::connect((Ipv4Addr::new(127, 0, 0, host), self.port)).unwrap();
    }

    fn greet(&self, host: u8) {
        let (far, _) = self.socket(host).accept().unwrap();
        far.send(format!("from {host}\n").as_bytes()).unwrap();
    }

    /// How many connects to this port are waiting for an answer.
    fn unanswered(&self) -> usize {
        let syn_sent = format!(":{:04X} 02 ", self.port);
        std::fs::read_to_string("/proc/net/tcp").unwrap().matches(&syn_sent).count()
    }
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn silent_addresses_do_not_hide_a_working_one() {
    for backend in BACKENDS {
        let (mut client, hosts) = (Client::new(backend, PATIENCE), Hosts::new());
        hosts.silence(2);
        hosts.socket(4).listen(8).unwrap();
        for name in ["2-4.test", "3-2-3-2-4.test", "3-3-3-3-3-3-3-3-3-4.test"] {
            client.connect(name, hosts.port);
            hosts.greet(4);
            assert_eq!(client.outcome(), "from 4");
            eventually(|| hosts.unanswered() == 0);
        }
    }
}

#[test]
fn a_slow_first_address_still_wins_after_the_others_were_tried() {
    for backend in BACKENDS {
        let (mut client, hosts) = (Client::new(backend, PATIENCE), Hosts::new());
        hosts.silence(2);
        hosts.silence(4);
        client.connect("2-3-4.test", hosts.port);
        eventually(|| hosts.unanswered() >= 2);
        hosts.socket(2).accept().unwrap();
        hosts.greet(2);
        assert_eq!(client.outcome(), "from 2");
    }
}

#[test]
fn attempts_of_many_connects_hold_a_bounded_number_of_sockets() {
    const CONNECTS: usize = 60;
    let (mut client, hosts) = (Client::new(Backend::Auto, 10 * PATIENCE), Hosts::new());
    hosts.silence(2);
    hosts.silence(3);
    (0..CONNECTS).for_each(|_| client.connect("2-2-2-2-2-2-2-2-2-3.test", hosts.port));
    // Each has begun its last attempt. Without a bound, there would be 600 sockets.
    let last = format!("{:08X}:{:04X} 02 ", u32::from_ne_bytes([127, 0, 0, 3]), hosts.port);
    let table = || std::fs::read_to_string("/proc/net/tcp").unwrap();
    eventually(|| table().matches(&last).count() >= CONNECTS);
    eventually(|| hosts.unanswered() == CONNECTS + 256);
}

#[test]
fn a_connect_fails_once_every_address_has() {
    let (mut client, hosts) = (Client::new(Backend::Auto, PATIENCE), Hosts::new());
    client.connect("2-3-4.test", hosts.port);
    assert_eq!(client.outcome(), "Refused");
    client.connect("none.test", hosts.port);
    assert_eq!(client.outcome(), "Unresolved");
}

#[test]
fn a_connect_that_times_out_closes_all_its_attempts() {
    let (mut client, hosts) =
        (Client::new(Backend::Auto, Duration::from_millis(600)), Hosts::new());
    hosts.silence(2);
    hosts.silence(3);
    client.connect("2-3.test", hosts.port);
    assert_eq!(client.outcome(), "TimedOut");
    eventually(|| hosts.unanswered() == 0);
}

#[test]
fn names_whose_connects_gave_up_are_never_looked_up() {
    let lookups =
        |part| LOOKED_UP.lock().unwrap().iter().filter(|name| name.contains(part)).count();
    let (mut client, outage) =
        (Client::new(Backend::Auto, Duration::from_millis(100)), SLOW.write());
    let mut give_up = |names: std::ops::Range<u32>, zone| {
        names.clone().for_each(|number| client.connect(&format!("n{number}.{zone}"), 1));
        names.for_each(|_| assert_eq!(client.outcome(), "TimedOut"));
    };
    // These take every lookup thread, so the next ones have to queue.
    for round in 0..600 {
        if lookups(".slow.") < 64 {
            give_up(round * 64..(round + 1) * 64, "slow.test");
        }
    }
    give_up(0..50, "abandoned.test");
    drop(outage);
    // Lookups are running again once one has answered.
    let answered = (0..600).any(|_| {
        client.connect("none.test", 1);
        client.outcome() == "Unresolved"
    });
    assert!(answered);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(lookups(".abandoned."), 0);
}
