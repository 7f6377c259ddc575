//! Clients on imitated links, paced in user space.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use millpond_tests::overload::Count;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, interval, sleep, timeout};

use crate::harness::{KIB, PATIENCE, millis};

const STEPS_PER_SECOND: usize = 20;

#[derive(Clone, Copy)]
pub enum Link {
    /// Loopback as it is.
    Fast,
    /// Ethernet's segments and a 4 KiB receive buffer. It acknowledges smoothly, as a slow link does.
    Narrow,
    /// Ethernet's segments and the default buffer. It acknowledges in large steps, as a slow
    /// program does.
    Buffered,
}

/// Something that happens once, and that tasks can wait for.
#[derive(Clone, Default)]
pub struct Signal(watch::Sender<bool>);

/// A rate that any number of clients each keep to, until the test has made its point.
#[derive(Clone)]
pub struct Pace {
    bytes_per_second: usize,
    lifted: Signal,
    finished: Count,
}

impl Link {
    /// The two slow links in turn.
    pub fn slow(client: usize) -> Self {
        [Self::Narrow, Self::Buffered][client % 2]
    }

    fn socket(self) -> TcpSocket {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_nodelay(true).unwrap();
        if let Self::Narrow | Self::Buffered = self {
            socket2::SockRef::from(&socket).set_tcp_mss(1448).unwrap();
        }
        if let Self::Narrow = self {
            socket.set_recv_buffer_size(4 * KIB as u32).unwrap();
        }
        socket
    }
}

impl Signal {
    pub fn raise(&self) {
        self.0.send_replace(true);
    }

    pub fn is_raised(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn wait(&self) {
        self.0.subscribe().wait_for(|&raised| raised).await.unwrap();
    }
}

impl Pace {
    pub fn new(bytes_per_second: usize) -> Self {
        Self { bytes_per_second, lifted: Signal::default(), finished: Count::default() }
    }

    /// Checks that no paced transfer has finished, and lets them all go at full speed.
    #[track_caller]
    pub fn lift_while_unfinished(&self) {
        assert_eq!(self.finished.get(), 0, "slow clients finished first");
        self.lifted.raise();
    }

    pub async fn write(&self, stream: &mut TcpStream, mut bytes: &[u8]) -> io::Result<()> {
        let mut steps = steps(STEPS_PER_SECOND);
        while !bytes.is_empty() {
            write(stream, self.next_piece(&mut steps, &mut bytes).await).await?;
        }
        self.finished.increment();
        Ok(())
    }

    /// Reads exactly `expected`.
    pub async fn expect(&self, stream: &mut TcpStream, mut expected: &[u8]) -> io::Result<()> {
        let mut steps = steps(STEPS_PER_SECOND);
        while !expected.is_empty() {
            expect(stream, self.next_piece(&mut steps, &mut expected).await).await?;
        }
        self.finished.increment();
        Ok(())
    }

    async fn next_piece<'a>(&self, steps: &mut Interval, rest: &mut &'a [u8]) -> &'a [u8] {
        let size = if self.lifted.is_raised() {
            64 * KIB
        } else {
            steps.tick().await;
            self.bytes_per_second / STEPS_PER_SECOND
        };
        rest.split_off(..size.min(rest.len())).unwrap()
    }
}

/// A clock that never catches up, so a busy machine can only make a client slower.
pub fn steps(per_second: usize) -> Interval {
    let mut steps = interval(Duration::from_secs(1) / per_second as u32);
    steps.set_missed_tick_behavior(MissedTickBehavior::Skip);
    steps
}

pub fn listen(link: Link) -> TcpListener {
    let socket = link.socket();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    socket.listen(4096).unwrap()
}

pub async fn connect(address: SocketAddr, link: Link) -> TcpStream {
    patiently("the connect", link.socket().connect(address)).await.unwrap()
}

pub async fn write(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    patiently("a write", stream.write_all(bytes)).await
}

/// Reads exactly `expected`.
pub async fn expect(stream: &mut TcpStream, expected: &[u8]) -> io::Result<()> {
    let mut got = vec![0; expected.len()];
    patiently("a read", stream.read_exact(&mut got)).await?;
    if got == expected {
        return Ok(());
    }
    let start = |bytes: &[u8]| bytes[..bytes.len().min(32)].escape_ascii().to_string();
    Err(io::Error::other(format!("got \"{}\" for \"{}\"", start(&got), start(expected))))
}

/// Has `bytes` echoed, and returns how long that took.
pub async fn round_trip(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<Duration> {
    let start = Instant::now();
    write(stream, bytes).await?;
    expect(stream, bytes).await?;
    Ok(start.elapsed())
}

pub async fn patiently<T>(what: &str, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::other(format!("{what} did not end in {PATIENCE:?}"));
    timeout(PATIENCE, work).await.map_err(late)?
}

/// Waits until `condition` holds, while the other clients go on.
pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        sleep(millis(5)).await;
    }
}
