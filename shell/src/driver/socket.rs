//! Calls on one socket that never block, which the drivers share.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::time::Duration;

use millpond_core::IoError;
#[cfg(unix)]
use millpond_core::io::Backlog;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

const MAX_SLICES: usize = 64;

#[cfg(target_os = "linux")]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: i32 = 0;

/// The longest keepalive period that Linux takes.
const MAX_KEEPALIVE_PERIOD: Duration = Duration::from_secs(32_767);
/// Windows always sends ten.
const KEEPALIVE_PROBES: u32 = if cfg!(windows) { 10 } else { 6 };

/// What every TCP connection gets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub nodelay: bool,
    /// About how long it takes to find a dead peer.
    pub keepalive: Option<Duration>,
}

impl Options {
    /// A socket for a connect to `to`.
    pub fn socket_for(&self, to: &SockAddr) -> io::Result<Socket> {
        let socket = Socket::new(to.domain(), Type::STREAM, None)?;
        if !to.is_unix() {
            self.apply(&socket)?;
        }
        Ok(socket)
    }

    pub fn apply(&self, socket: &Socket) -> io::Result<()> {
        socket.set_tcp_nodelay(self.nodelay)?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(super::unsent::USUAL)?;
        let Some((silence, interval)) = self.keepalive_periods() else {
            return socket.set_keepalive(false);
        };
        let keepalive = TcpKeepalive::new().with_time(silence).with_interval(interval);
        #[cfg(not(windows))]
        let keepalive = keepalive.with_retries(KEEPALIVE_PROBES);
        socket.set_tcp_keepalive(&keepalive)
    }

    /// Whether an accepted socket is known to have taken all of these from its listener.
    #[cfg(target_os = "linux")]
    pub fn are_inherited_by(&self, socket: &Socket) -> bool {
        let check = || {
            let periods = (socket.tcp_keepalive_time()?, socket.tcp_keepalive_interval()?);
            let periods = socket.keepalive()?.then_some(periods);
            io::Result::Ok(
                socket.tcp_nodelay()? == self.nodelay
                    && socket.tcp_notsent_lowat()? == super::unsent::USUAL
                    && periods == self.keepalive_periods()
                    && (periods.is_none() || socket.tcp_keepalive_retries()? == KEEPALIVE_PROBES),
            )
        };
        check().unwrap_or(false)
    }

    /// Other systems do not let us read every option back.
    #[cfg(not(target_os = "linux"))]
    pub fn are_inherited_by(&self, _: &Socket) -> bool {
        false
    }

    /// The silence before the first probe, which is half of the time, and the interval of the rest.
    fn keepalive_periods(&self) -> Option<(Duration, Duration)> {
        let whole_seconds = |period: Duration| {
            Duration::from_secs(period.as_secs().max(1)).min(MAX_KEEPALIVE_PERIOD)
        };
        let half = self.keepalive? / 2;
        Some((whole_seconds(half), whole_seconds(half / KEEPALIVE_PROBES)))
    }
}

/// Accepts a client as a non-blocking socket.
pub(super) fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    #[cfg(target_os = "linux")]
    return listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
    #[cfg(not(target_os = "linux"))]
    listener
        .accept()
        .and_then(|(socket, peer)| socket.set_nonblocking(true).map(|()| (socket, peer)))
}

/// Whether another client may be waiting. Linux builds a whole socket before it finds that there is
/// none to accept, which costs many times what asking does.
pub(super) fn may_have_client(listener: &Socket) -> bool {
    #[cfg(target_os = "linux")]
    {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
    #[cfg(not(target_os = "linux"))]
    {
        let _ = listener;
        true
    }
}

/// Starts a connect whose end makes the socket writable.
pub(crate) fn start_connect(socket: &Socket, to: &SockAddr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    match socket.connect(to) {
        #[cfg(unix)]
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        #[cfg(windows)]
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
        result => result,
    }
}

/// How a connect ended, or `None` if it has not.
pub(crate) fn connect_result(socket: &Socket) -> Option<io::Result<()>> {
    // The error comes last, or a reset in between would leave neither a peer nor a cause.
    let connected = socket.peer_addr().is_ok();
    #[cfg(windows)]
    let failed = super::winsock::has_failed(socket);
    match socket.take_error() {
        // Wine 8 keeps no error for a reset that follows the connect.
        #[cfg(windows)]
        Ok(None) if failed => Some(Err(ErrorKind::ConnectionReset.into())),
        Ok(None) => connected.then_some(Ok(())),
        Ok(Some(error)) | Err(error) => Some(Err(error)),
    }
}

/// Writes the first slices of `output`, as far as the socket takes them.
#[inline]
pub(super) fn send<'a>(
    socket: &Socket,
    mut output: impl Iterator<Item = &'a [u8]>,
) -> io::Result<usize> {
    let first = output.next().unwrap_or_default();
    let Some(second) = output.next() else { return socket.send_with_flags(first, SEND_FLAGS) };
    let (mut slices, parts) =
        ([IoSlice::new(&[]); MAX_SLICES], [first, second].into_iter().chain(output));
    let count =
        slices.iter_mut().zip(parts).map(|(slice, part)| *slice = IoSlice::new(part)).count();
    socket.send_vectored_with_flags(&slices[..count], SEND_FLAGS)
}

/// A call's result, or `None` if it would block.
#[inline]
pub(super) fn attempt(
    mut call: impl FnMut() -> io::Result<usize>,
) -> Option<Result<usize, IoError>> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            result => return Some(result.map_err(|error| classify(&error))),
        }
    }
}

pub(super) fn shutdown_write(socket: &Socket) -> Result<(), IoError> {
    socket.shutdown(Shutdown::Write).map_err(|error| classify(&error))
}

/// Makes closing the socket reset the connection.
pub(crate) fn reset_on_close(socket: &Socket) {
    // This fails only on a connection that is gone already.
    let _ = socket.set_linger(Some(Duration::ZERO));
}

#[cfg(unix)]
pub(super) fn backlog(socket: &Socket) -> Backlog {
    use std::os::fd::AsRawFd;

    let (fd, mut unacked, mut unread): (_, libc::c_int, libc::c_int) = (socket.as_raw_fd(), 0, 0);
    // SAFETY: each of these requests writes one `int`, and leaves it alone if it fails.
    unsafe {
        libc::ioctl(fd, libc::FIONREAD, &raw mut unread);
        #[cfg(target_os = "linux")]
        libc::ioctl(fd, libc::TIOCOUTQ, &raw mut unacked);
        #[cfg(target_os = "freebsd")]
        libc::ioctl(fd, libc::FIONWRITE, &raw mut unacked);
        #[cfg(target_vendor = "apple")]
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NWRITE, (&raw mut unacked).cast(), &mut 4);
    }
    Backlog { unacked: unacked.max(0) as usize, unread: unread.max(0) as usize }
}

pub(crate) fn classify(error: &io::Error) -> IoError {
    match error.kind() {
        ErrorKind::ConnectionReset
        | ErrorKind::ConnectionAborted
        | ErrorKind::BrokenPipe
        | ErrorKind::NotConnected => IoError::Reset,
        // A Unix socket whose file is missing.
        ErrorKind::ConnectionRefused | ErrorKind::NotFound => IoError::Refused,
        ErrorKind::TimedOut => IoError::TimedOut,
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => IoError::Unreachable,
        _ => IoError::Other(error.raw_os_error().unwrap_or(0)),
    }
}
