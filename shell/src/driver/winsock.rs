//! Winsock calls that socket2 lacks, for both of the drivers that run on Windows.

use std::io;
use std::os::windows::io::AsRawSocket;
use std::ptr::null_mut;

use millpond_core::io::Backlog;
use socket2::Socket;
use windows_sys::Win32::Networking::WinSock::{
    FIONREAD, POLLERR, POLLRDNORM, SIO_GET_EXTENSION_FUNCTION_POINTER, SIO_TCP_INFO,
    SO_EXCLUSIVEADDRUSE, SOCKET, SOL_SOCKET, TCP_INFO_v0, TCPSTATE_CLOSED, TCPSTATE_CLOSING,
    TCPSTATE_FIN_WAIT_1, TCPSTATE_FIN_WAIT_2, TCPSTATE_LAST_ACK, TCPSTATE_TIME_WAIT, WSAIoctl,
    WSAPOLLFD, WSAPoll, ioctlsocket, setsockopt,
};
use windows_sys::core::GUID;

/// Winsock buffers the whole of a send, however large, or else keeps it pending. Either way
/// nothing more is reported until the peer has read about as much.
const MAX_SEND: usize = 64 * 1024;

/// Keeps a slow reader's progress visible. Windows does not say how full a send buffer is, so
/// this compares what we wrote with what TCP has delivered.
#[derive(Default)]
pub(super) struct Gauge {
    written: u64,
}

impl Gauge {
    /// For a socket that has just become connected.
    pub fn new(socket: &Socket) -> Self {
        // Before Windows 10 1703, and under Wine, a finished send is the only sign of progress.
        if tcp_info(socket).is_err() {
            // The call fails only if the peer has gone, which the first receive will report.
            let _ = socket.set_send_buffer_size(MAX_SEND);
        }
        Self::default()
    }

    /// As much of `output` as one send should carry.
    pub fn ration<'a>(output: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = &'a [u8]> {
        output.scan(MAX_SEND, |room, part| {
            let part = &part[..part.len().min(*room)];
            *room -= part.len();
            (!part.is_empty()).then_some(part)
        })
    }

    pub fn count(&mut self, written: usize) {
        self.written += written as u64;
    }

    pub fn backlog(&self, socket: &Socket) -> Backlog {
        let mut unread = 0;
        // SAFETY: this request writes one `u32`, and leaves it alone if it fails.
        unsafe { ioctlsocket(raw(socket), FIONREAD, &mut unread) };
        let unacked = tcp_info(socket).map_or(0, |info| unacked(self.written, &info));
        Backlog { unacked, unread: unread as usize }
    }
}

/// Keeps every other socket off the address that this one is about to be bound to.
pub(crate) fn set_exclusive_address(socket: &Socket) -> io::Result<()> {
    set_option(socket, SO_EXCLUSIVEADDRUSE, &1u32.to_ne_bytes())
}

/// Checks a read's count. Wine 8 reads a reset as the end of the input, and only a poll tells
/// them apart.
pub(super) fn confirm_read(socket: &Socket, count: usize) -> io::Result<usize> {
    let reset = count == 0 && has_failed(socket);
    if reset { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(count) }
}

/// Polls the socket for an error, without waiting.
pub(super) fn has_failed(socket: &Socket) -> bool {
    let mut poll = WSAPOLLFD { fd: raw(socket), events: POLLRDNORM, revents: 0 };
    // SAFETY: it is given one entry, and does not wait.
    unsafe { WSAPoll(&mut poll, 1, 0) > 0 && poll.revents & POLLERR != 0 }
}

/// Sets an option at the socket level.
pub(super) fn set_option(socket: &Socket, name: i32, value: &[u8]) -> io::Result<()> {
    let pointer = if value.is_empty() { std::ptr::null() } else { value.as_ptr() };
    // SAFETY: it reads no more than the length given.
    check(unsafe { setsockopt(raw(socket), SOL_SOCKET, name, pointer, value.len() as i32) } == 0)
}

/// Asks the socket's provider something that it answers at once.
///
/// # Safety
/// `code` must take an `I`, and answer with a valid `O`.
pub(super) unsafe fn query<I, O: Default>(socket: &Socket, code: u32, input: I) -> io::Result<O> {
    let (mut output, mut size) = (O::default(), 0);
    // SAFETY: each pointer goes with its size, and without an `OVERLAPPED` none is kept.
    let status = unsafe {
        WSAIoctl(
            raw(socket),
            code,
            (&raw const input).cast(),
            size_of::<I>() as u32,
            (&raw mut output).cast(),
            size_of::<O>() as u32,
            &mut size,
            null_mut(),
            None,
        )
    };
    check(status == 0).map(|()| output)
}

pub(super) fn raw(socket: &Socket) -> SOCKET {
    socket.as_raw_socket() as SOCKET
}

/// The result of the call that was just made.
pub(super) fn check(succeeded: bool) -> io::Result<()> {
    if succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn tcp_info(socket: &Socket) -> io::Result<TCP_INFO_v0> {
    // SAFETY: it takes the number of the structure's version.
    unsafe { query(socket, SIO_TCP_INFO, 0u32) }
}

/// The counters only estimate progress. Whether everything has arrived is told by the state,
/// since our end of input is acknowledged last.
fn unacked(written: u64, info: &TCP_INFO_v0) -> usize {
    let undelivered = u64::from(info.BytesRetrans) + u64::from(info.BytesInFlight);
    let estimate = written.saturating_sub(info.BytesOut.saturating_sub(undelivered)) as usize;
    match info.State {
        TCPSTATE_FIN_WAIT_2 | TCPSTATE_TIME_WAIT | TCPSTATE_CLOSED => 0,
        TCPSTATE_FIN_WAIT_1 | TCPSTATE_CLOSING | TCPSTATE_LAST_ACK => estimate.max(1),
        _ => estimate,
    }
}

/// Looks up one of the functions that belong to a socket's provider.
///
/// # Safety
/// `F` must be the `LPFN_` type of the function that `name` identifies.
pub(super) unsafe fn extension<F: Default>(socket: &Socket, name: GUID) -> io::Result<F> {
    // SAFETY: the request takes a GUID, and answers with that function's address.
    unsafe { query(socket, SIO_GET_EXTENSION_FUNCTION_POINTER, name) }
}

#[cfg(test)]
mod tests {
    use windows_sys::Win32::Networking::WinSock::TCPSTATE_ESTABLISHED;

    use super::*;

    #[test]
    fn output_counts_as_unacknowledged_until_our_end_of_input_is() {
        let info = |state, out| TCP_INFO_v0 {
            State: state,
            BytesOut: out,
            BytesRetrans: 100,
            BytesInFlight: 400,
            ..TCP_INFO_v0::default()
        };
        assert_eq!(unacked(9_000, &info(TCPSTATE_ESTABLISHED, 2_500)), 7_000);
        assert_eq!(unacked(9_000, &info(TCPSTATE_ESTABLISHED, 20_000)), 0);
        assert_eq!(unacked(9_000, &info(TCPSTATE_FIN_WAIT_1, 9_500)), 1);
        assert_eq!(unacked(9_000, &info(TCPSTATE_FIN_WAIT_2, 9_000)), 0);
    }

    #[test]
    fn a_listeners_address_is_exclusive() {
        let server = crate::Server::builder().max_connections(1).bind("127.0.0.1:0").unwrap();
        let other = Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        other.set_reuse_address(true).unwrap();
        let error = other.bind(&server.local_addr().unwrap().into()).unwrap_err();
        assert!(matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::AddrInUse));
    }

    #[test]
    fn a_send_is_cut_at_its_ration() {
        let output = [&[0; 40_000][..]; 3].into_iter();
        assert!(Gauge::ration(output).map(<[_]>::len).eq([40_000, MAX_SEND - 40_000]));
    }
}
