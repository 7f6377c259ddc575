//! What only this driver does, seen through a port that records its completions.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Instant;

use millpond_core::io::Port;
use millpond_core::pool::{BlockPool, BlockRecord};

use super::*;
use crate::driver::Waker;

const CONN: ConnId = ConnId::new(0, 0, 1);
const BLOCK: usize = 4;
const BLOCKS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(60);

struct Recorder {
    blocks: BlockPool<'static>,
    taken: usize,
    done: Vec<Done<'static>>,
}

struct Rig {
    driver: Iocp<'static>,
    port: Recorder,
    waker: Waker,
    address: SocketAddr,
}

impl Port<'static> for Recorder {
    fn take_block(&mut self) -> Option<Block<'static>> {
        self.taken += 1;
        self.blocks.get()
    }

    fn put_block(&mut self, block: Block<'static>) {
        self.blocks.put(block);
    }

    fn output(&self, _: ConnId) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&[7; 8192][..])
    }

    fn complete(&mut self, done: Done<'static>) {
        self.done.push(done);
    }
}

// SAFETY: its output is a constant.
unsafe impl DriverPort<'static> for Recorder {
    fn receive_limit(&self, _: ConnId) -> usize {
        usize::MAX
    }

    fn complete_part(&mut self, _: ConnId, _: Block<'static>, _: usize) -> bool {
        unreachable!("no receive is a multishot one");
    }

    fn charge(&mut self, _: usize, _: usize) {
        unreachable!("a kernel's driver holds no bytes");
    }
}

impl Rig {
    fn listening() -> Self {
        let (port, waker) = CompletionPort::new().unwrap();
        let mut capacity = Capacity::minimal(1, BLOCK, BLOCK);
        capacity.receive.count = BLOCKS;
        let mut driver = Iocp::new(port, &capacity);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        driver.listen(listener.into(), false).unwrap();
        assert!(driver.accept(0).unwrap().is_none());

        let records = Box::leak(Box::new([const { BlockRecord::new() }; BLOCKS]));
        let blocks = BlockPool::new(vec![0; BLOCK * BLOCKS].leak(), BLOCK, records);
        Self { driver, port: Recorder { blocks, taken: 0, done: Vec::new() }, waker, address }
    }

    /// With a client attached as [`CONN`].
    fn connected() -> (Self, TcpStream) {
        let mut rig = Self::listening();
        let client = rig.connect();
        let (socket, _) = rig.accept();
        rig.driver.attach(CONN, socket, crate::driver::Source::default());
        (rig, client)
    }

    fn connect(&self) -> TcpStream {
        let client = TcpStream::connect(self.address).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client
    }

    fn accept(&mut self) -> (Socket, SockAddr) {
        self.turn_until(|rig| rig.driver.may_accept(0));
        self.driver.accept(0).unwrap().unwrap()
    }

    fn turn(&mut self, timeout: Duration) {
        self.driver.wait(Some(timeout), &mut self.port).unwrap();
        self.driver.reap(&mut self.port);
    }

    fn turn_until(&mut self, condition: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !condition(self) {
            assert!(start.elapsed() < PATIENCE);
            self.turn(Duration::from_millis(100));
        }
    }

    fn recv_into_block(&mut self, seq: u16) {
        let block = self.port.take_block();
        self.driver.recv(CONN, seq, block, &mut self.port);
    }

    /// The bytes of the next `count` receives, in the order of their numbers.
    fn received(&mut self, count: usize) -> Vec<Result<Vec<u8>, IoError>> {
        self.turn_until(|rig| rig.port.done.len() >= count);
        let receives = self.port.done.drain(..).map(|done| match done {
            Done::Recv { seq, block, result, .. } => {
                (seq, result.map(|count| block.unwrap()[..count].to_vec()))
            }
            other => panic!("{other:?}"),
        });
        let mut receives: Vec<_> = receives.collect();
        receives.sort_by_key(|&(seq, _)| seq as i16);
        receives.into_iter().map(|(_, result)| result).collect()
    }

    /// Sends until a send stays pending.
    fn fill_send_buffer(&mut self) {
        loop {
            self.driver.send(CONN, &mut self.port);
            self.turn(Duration::from_millis(200));
            match self.port.done.pop() {
                Some(done) => assert!(matches!(done, Done::Send { result: Ok(1..), .. })),
                None => return,
            }
        }
    }
}

fn assert_reset(mut client: TcpStream) {
    let end = io::copy(&mut client, &mut io::sink()).and_then(|_| confirm_read(&client.into(), 0));
    assert_eq!(end.map_err(failure), Err(IoError::Reset));
}

#[test]
fn an_idle_receive_takes_a_block_only_when_bytes_arrive() {
    let (mut rig, mut client) = Rig::connected();
    rig.driver.recv(CONN, 0, None, &mut rig.port);
    rig.turn(Duration::from_millis(50));
    assert_eq!((rig.port.taken, rig.port.done.len()), (0, 0));
    client.write_all(b"hi").unwrap();
    assert_eq!(rig.received(1), [Ok(b"hi".to_vec())]);

    rig.driver.recv(CONN, 1, None, &mut rig.port);
    drop(client);
    assert_eq!(rig.received(1), [Ok(Vec::new())]);
}

#[test]
fn outstanding_receives_are_filled_in_the_order_of_their_numbers() {
    let (mut rig, mut client) = Rig::connected();
    (0..Iocp::RECEIVE_DEPTH.into()).for_each(|seq| rig.recv_into_block(seq));
    client.write_all(b"aaaabbbbccccdddd").unwrap();
    assert_eq!(rig.received(4), [b"aaaa", b"bbbb", b"cccc", b"dddd"].map(|part| Ok(part.to_vec())));
}

#[test]
fn no_receive_ends_the_input_early_once_both_directions_are_shut() {
    for _ in 0..50 {
        let (mut rig, mut client) = Rig::connected();
        // The numbers wrap on the way.
        let numbers = (0..6).map(|number| (u16::MAX - 1).wrapping_add(number));
        numbers.clone().take(4).for_each(|seq| rig.recv_into_block(seq));
        rig.driver.shutdown_write(CONN, &mut rig.port);
        rig.port.done.clear();
        client.write_all(b"aaaabbbbccccddddee").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        numbers.skip(4).for_each(|seq| rig.recv_into_block(seq));
        let parts = ["aaaa", "bbbb", "cccc", "dddd", "ee", ""];
        assert_eq!(rig.received(6), parts.map(|part| Ok(part.into())));
    }
}

#[test]
fn a_packet_an_immediate_success_and_an_immediate_failure_each_complete_once() {
    let (mut rig, mut client) = Rig::connected();
    rig.recv_into_block(0);
    assert_eq!(rig.driver.queue.ended(), 0);
    client.write_all(b"lateready").unwrap();
    assert_eq!(rig.received(1), [Ok(b"late".to_vec())]);

    rig.recv_into_block(1);
    assert_eq!(rig.driver.queue.ended(), 1);
    assert_eq!(rig.received(1), [Ok(b"read".to_vec())]);

    rig.driver.shutdown_write(CONN, &mut rig.port);
    assert!(matches!(rig.port.done.pop(), Some(Done::ShutdownWrite { result: Ok(()), .. })));
    rig.driver.send(CONN, &mut rig.port);
    assert_eq!(rig.driver.queue.ended(), 1);
    rig.turn(PATIENCE);
    assert!(matches!(rig.port.done.pop(), Some(Done::Send { result: Err(_), .. })));

    rig.driver.stop_listening();
    rig.turn_until(|rig| rig.driver.queue.is_idle());
    rig.turn(Duration::from_millis(50));
    assert!(rig.port.done.is_empty());
}

#[test]
fn a_reset_is_never_reported_as_the_end_of_the_input() {
    for with_block in [false, true] {
        let (mut rig, client) = Rig::connected();
        let block = rig.port.take_block().filter(|_| with_block);
        rig.driver.recv(CONN, 0, block, &mut rig.port);
        socket::reset_on_close(&client.into());
        assert_eq!(rig.received(1), [Err(IoError::Reset)]);
    }
}

#[test]
fn a_cancel_ends_a_blocked_send_and_gives_every_block_back() {
    let (mut rig, _client) = Rig::connected();
    rig.fill_send_buffer();
    (0..2).for_each(|seq| rig.recv_into_block(seq));
    rig.driver.cancel(CONN, &mut rig.port);
    rig.turn_until(|rig| rig.port.done.len() == 3);
    let blocks = rig.port.done.iter().filter(|it| matches!(it, Done::Recv { block: Some(_), .. }));
    assert_eq!(blocks.count(), 2);
}

#[test]
fn dropping_the_driver_ends_its_requests_and_resets_its_peers() {
    let (mut rig, client) = Rig::connected();
    rig.fill_send_buffer();
    rig.recv_into_block(0);
    let address = rig.address;
    drop(rig);
    assert_reset(client);
    assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn the_accept_pool_is_refilled_until_every_client_is_in() {
    let mut rig = Rig::listening();
    let clients: Vec<_> = (0..3 * listener::POOL_SIZE).map(|_| rig.connect()).collect();
    let mut peers: Vec<_> = clients.iter().map(|_| rig.accept().1.as_socket().unwrap()).collect();
    let mut expected: Vec<_> = clients.iter().map(|client| client.local_addr().unwrap()).collect();
    peers.sort();
    expected.sort();
    assert_eq!(peers, expected);
    assert!(!rig.driver.may_accept(0));
}

#[test]
fn a_client_that_waits_in_the_pool_is_reset_by_a_stop() {
    let mut rig = Rig::listening();
    let client = rig.connect();
    rig.turn_until(|rig| rig.driver.may_accept(0));
    rig.driver.stop_listening();
    assert_reset(client);
}

#[test]
fn a_wake_up_ends_a_wait() {
    let (mut rig, start) = (Rig::listening(), Instant::now());
    (rig.waker)();
    rig.turn(2 * PATIENCE);
    assert!(start.elapsed() < PATIENCE);
}
