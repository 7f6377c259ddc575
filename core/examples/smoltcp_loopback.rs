//! The memo handler on smoltcp, a TCP stack for firmware, with a client on its loopback device.
//!
//! On a board, give the interface your Ethernet device and your clock. `Server` stays as it is.

mod memo;

use std::task::Poll;

use millpond_core::io::{Backlog, Stream, StreamDriver, StreamSlot};
use millpond_core::{Capacity, Config, Engine, Instant, IoError, Opened, Storage, static_storage};
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Loopback, Medium};
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::time::{self, Duration};
use smoltcp::wire::{HardwareAddress, IpAddress, IpCidr};

use self::memo::{FRAMING, MAX_FRAME, Memo, Memos};

const CONNECTIONS: usize = 2;
const CAPACITY: Capacity = Capacity::minimal(CONNECTIONS, MAX_FRAME, MAX_FRAME + 2);
const ADDRESS: IpAddress = IpAddress::v4(127, 0, 0, 1);
const PORT: u16 = 7878;

/// smoltcp has no accept: a listening socket becomes the connection.
struct Server<'d> {
    engine: Engine<'static, Memos>,
    driver: StreamDriver<'d, 'static, Tcp>,
    /// The sockets that the engine does not have.
    spare: [Option<Tcp>; CONNECTIONS],
}

struct Tcp(SocketHandle);

impl Stream<SocketSet<'_>> for Tcp {
    fn read(&mut self, sockets: &mut SocketSet, into: &mut [u8]) -> Poll<Result<usize, IoError>> {
        match self.socket(sockets).recv_slice(into) {
            Ok(0) => Poll::Pending,
            Ok(count) => Poll::Ready(Ok(count)),
            Err(RecvError::Finished) => Poll::Ready(Ok(0)),
            Err(RecvError::InvalidState) => Poll::Ready(Err(IoError::Reset)),
        }
    }

    fn write(&mut self, sockets: &mut SocketSet, bytes: &[u8]) -> Poll<Result<usize, IoError>> {
        Poll::Ready(self.socket(sockets).send_slice(bytes).map_err(|_| IoError::Reset))
    }

    fn shutdown(&mut self, sockets: &mut SocketSet) -> Poll<Result<(), IoError>> {
        self.socket(sockets).close();
        Poll::Ready(Ok(()))
    }

    fn backlog(&mut self, sockets: &mut SocketSet) -> Backlog {
        let socket = self.socket(sockets);
        Backlog { unacked: socket.send_queue(), unread: socket.recv_queue() }
    }
}

impl Tcp {
    fn new(sockets: &mut SocketSet) -> Self {
        let buffer = || SocketBuffer::new(vec![0; 512]);
        Self(sockets.add(Socket::new(buffer(), buffer())))
    }

    fn socket<'a, 's>(&self, sockets: &'a mut SocketSet<'s>) -> &'a mut Socket<'s> {
        sockets.get_mut(self.0)
    }
}

impl Server<'_> {
    /// Call it after each poll of the interface.
    fn turn(&mut self, sockets: &mut SocketSet, now: Instant) {
        for spare in &mut self.spare {
            let Some(tcp) = spare.take() else { continue };
            let socket = tcp.socket(sockets);
            *spare = match socket.state() {
                State::Established | State::CloseWait => {
                    let peer = socket.remote_endpoint().map(|end| (end.addr, end.port).into());
                    let opened = Opened { peer, ..Opened::default() };
                    self.driver.open(&mut self.engine, now, tcp, &opened).err()
                }
                State::Closed | State::TimeWait => {
                    socket.listen(PORT).expect("the socket is closed");
                    socket.set_nagle_enabled(false);
                    // These free the socket of a peer that has vanished.
                    socket.set_keep_alive(Some(Duration::from_secs(30)));
                    socket.set_timeout(Some(Duration::from_secs(120)));
                    Some(tcp)
                }
                _ => Some(tcp),
            };
        }
        self.driver.turn(&mut self.engine, now, sockets, |sockets, tcp, reset| {
            let socket = tcp.socket(sockets);
            // In `FinWait2` the peer has all our output, and has not closed in time.
            if reset || socket.state() == State::FinWait2 {
                socket.abort();
            }
            *self.spare.iter_mut().find(|spare| spare.is_none()).expect("it had a place") =
                Some(tcp);
        });
    }
}

/// The server and its clients on one interface, in simulated time.
struct Network {
    device: Loopback,
    interface: Interface,
    sockets: SocketSet<'static>,
    server: Server<'static>,
    millis: u32,
    next_port: u16,
}

impl Network {
    fn new(storage: Storage<'static, Memo>) -> Self {
        let mut device = Loopback::new(Medium::Ip);
        let config = iface::Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut device, time::Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS, 8)]));
        let mut sockets = SocketSet::new(Vec::new());
        let server = Server {
            engine: Engine::new(&Memos, Config { watermark: 32, ..Config::new(&FRAMING) }, storage),
            driver: StreamDriver::new(Box::leak(Box::new(
                [const { StreamSlot::new() }; CONNECTIONS],
            ))),
            spare: [(); CONNECTIONS].map(|()| Some(Tcp::new(&mut sockets))),
        };
        Self { device, interface, sockets, server, millis: 0, next_port: 49152 }
    }

    fn step(&mut self) {
        self.millis += 1;
        assert!(self.millis < 600_000, "the conversation is stuck");
        let now = time::Instant::from_millis(self.millis);
        self.interface.poll(now, &mut self.device, &mut self.sockets);
        self.server.turn(&mut self.sockets, Instant::from_millis(self.millis.into()));
    }

    fn connect(&mut self) -> Tcp {
        // Long enough for a socket whose connection has ended to listen again.
        (0..50).for_each(|_| self.step());
        let client = Tcp::new(&mut self.sockets);
        self.next_port += 1;
        let socket = client.socket(&mut self.sockets);
        socket.connect(self.interface.context(), (ADDRESS, PORT), self.next_port).unwrap();
        while client.socket(&mut self.sockets).state() == State::SynSent {
            self.step();
        }
        client
    }

    /// Sends `request`, and returns all that arrives until the server closes.
    fn talk(&mut self, mut client: Tcp, request: &str) -> Result<String, IoError> {
        let (mut request, mut reply, mut chunk) = (request.as_bytes(), Vec::new(), [0; 100]);
        loop {
            self.step();
            if let Poll::Ready(count) = client.write(&mut self.sockets, request)? {
                request = &request[count..];
            }
            match client.read(&mut self.sockets, &mut chunk)? {
                Poll::Ready(0) => break,
                Poll::Ready(count) => reply.extend(&chunk[..count]),
                Poll::Pending => {}
            }
        }
        client.socket(&mut self.sockets).close();
        Ok(String::from_utf8_lossy(&reply).into())
    }
}

fn main() -> Result<(), IoError> {
    let mut network = Network::new(static_storage!(CAPACITY, Memo).expect("main runs once"));
    let client = network.connect();
    print!("{}", network.talk(client, "set milk\nget\nquit\n")?);
    Ok(())
}

#[test]
fn more_clients_than_sockets_are_served_in_turn_beside_a_quiet_one() {
    let mut network = Network::new(static_storage!(CAPACITY, Memo).unwrap());
    let quiet = network.connect();
    for number in 0..5 {
        let client = network.connect();
        let reply = network.talk(client, &format!("get\nset {number}\nget\nquit\n"));
        assert_eq!(reply, Ok(format!("ready\n\nok\n{number}\nbye\n")));
    }
    assert_eq!(network.talk(quiet, "get\nquit\n").unwrap(), "ready\n\nbye\n");
}

#[test]
fn far_more_than_the_windows_hold_arrives_in_order() {
    let mut network = Network::new(static_storage!(CAPACITY, Memo).unwrap());
    let lines = |prefix| (0..200).map(|n| format!("{prefix}{n:0251}\n")).collect::<String>();
    let client = network.connect();
    let reply = network.talk(client, &(lines("echo ") + "quit\n"));
    assert_eq!(reply, Ok(format!("ready\n{}bye\n", lines(""))));
}

#[test]
fn a_client_that_stalls_in_a_frame_is_reset_and_its_socket_reused() {
    let mut network = Network::new(static_storage!(CAPACITY, Memo).unwrap());
    for _ in 0..=CONNECTIONS {
        let client = network.connect();
        let start = network.millis;
        assert_eq!(network.talk(client, "set mi"), Err(IoError::Reset));
        assert!((120_000..121_000).contains(&(network.millis - start)));
    }
}
