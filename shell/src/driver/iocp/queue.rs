//! A completion port, and the fixed pool of `OVERLAPPED` records for the requests on it.
//!
//! A request can end in three ways: it succeeds at once, it fails at once, or a packet arrives.
//! All three put it in one list, and only [`Queue::pop`] frees its record.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;
use windows_sys::Win32::Foundation::{self as win, HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::Networking::WinSock as winsock;
use windows_sys::Win32::Storage::FileSystem::SetFileCompletionNotificationModes;
use windows_sys::Win32::System::IO::{
    CancelIoEx, CreateIoCompletionPort, GetQueuedCompletionStatusEx, OVERLAPPED, OVERLAPPED_ENTRY,
    PostQueuedCompletionStatus,
};
use windows_sys::Win32::System::WindowsProgramming::{
    FILE_SKIP_COMPLETION_PORT_ON_SUCCESS, FILE_SKIP_SET_EVENT_ON_HANDLE,
};

use crate::driver::Waker;
use crate::driver::alarm::Alarm;
use crate::driver::winsock::{check, raw};

const MAX_PACKETS: usize = 256;
/// `u32::MAX` milliseconds means no timeout.
const FOREVER: u32 = u32::MAX;

pub(crate) struct CompletionPort {
    handle: Arc<OwnedHandle>,
    alarm: Alarm,
}

/// A socket that has joined a port, which it can do only once.
pub(super) struct Joined {
    socket: Socket,
    /// A request that succeeds at once sends no packet.
    skips_port: bool,
}

/// Requests of type `R`, each with its record. The owner must cancel and [`pop`](Self::pop) them
/// all before it frees this, or anything else that they point to.
pub(super) struct Queue<R> {
    port: CompletionPort,
    /// The kernel writes to the records, so they are never borrowed mutably, or moved while one is pending.
    records: Vec<UnsafeCell<OVERLAPPED>>,
    requests: Vec<Option<R>>,
    free: Vec<u32>,
    /// Records that the kernel has finished with, each with a count or an error code.
    ended: VecDeque<(u32, Result<u32, i32>)>,
    packets: Box<[OVERLAPPED_ENTRY]>,
}

impl CompletionPort {
    pub fn new() -> io::Result<(Self, Waker)> {
        // SAFETY: with these arguments it only makes a new port, for one thread.
        let handle = unsafe { CreateIoCompletionPort(INVALID_HANDLE_VALUE, null_mut(), 0, 1) };
        check(!handle.is_null())?;
        // SAFETY: the handle is open, and nothing else has it.
        let handle = Arc::new(unsafe { OwnedHandle::from_raw_handle(handle) });
        let port = Arc::clone(&handle);
        let waker = move || {
            // SAFETY: the port is open, and a packet without a record is only a wake-up.
            unsafe { PostQueuedCompletionStatus(port.as_raw_handle(), 0, 0, null()) };
        };
        let alarm = Alarm::new(Box::new(waker.clone()))?;
        Ok((Self { handle, alarm }, Box::new(waker)))
    }
}

impl Joined {
    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Makes the socket's requests end soon. Closing it would not stop a send under Wine.
    pub fn cancel(&self) {
        // SAFETY: the socket is open. The call fails only if there is nothing to cancel.
        unsafe { CancelIoEx(raw(&self.socket) as HANDLE, null()) };
    }
}

impl<R> Queue<R> {
    pub fn new(port: CompletionPort, records: usize) -> Self {
        Self {
            port,
            records: Vec::with_capacity(records),
            requests: Vec::with_capacity(records),
            free: Vec::with_capacity(records),
            ended: VecDeque::with_capacity(records),
            packets: vec![OVERLAPPED_ENTRY::default(); MAX_PACKETS].into(),
        }
    }

    /// Makes the pool larger, before its first request.
    pub fn add_records(&mut self, more: usize) {
        assert!(self.records.is_empty(), "records cannot move once the kernel has seen them");
        let records = self.records.capacity() + more;
        self.records.reserve_exact(records);
        self.requests.reserve_exact(records);
        self.free.reserve_exact(records);
        self.ended.reserve_exact(records);
    }

    /// Has the socket's packets sent to this port. On failure the socket comes back.
    pub fn join(&self, socket: Socket) -> Result<Joined, (Socket, io::Error)> {
        let (handle, port) = (raw(&socket) as HANDLE, self.port.handle.as_raw_handle());
        // SAFETY: both handles are open. The key is unused, since a record names its request.
        if unsafe { CreateIoCompletionPort(handle, port, 0, 0) }.is_null() {
            return Err((socket, io::Error::last_os_error()));
        }
        let modes = (FILE_SKIP_COMPLETION_PORT_ON_SUCCESS | FILE_SKIP_SET_EVENT_ON_HANDLE) as u8;
        let skips_port = is_kernel_handle(&socket)
            // SAFETY: the socket is open.
            && unsafe { SetFileCompletionNotificationModes(handle, modes) } != 0;
        Ok(Joined { socket, skips_port })
    }

    /// Starts a request. `call` gets it where it will stay, its record, and a place for the count
    /// of an immediate success; it says whether the system call succeeded.
    ///
    /// # Safety
    /// `call` must make one overlapped call on `socket` with that record, as its last act. Memory
    /// that it hands to the kernel must stay valid until the request is popped.
    pub unsafe fn start(
        &mut self,
        socket: &Joined,
        request: R,
        call: impl FnOnce(&mut R, *mut OVERLAPPED, &mut u32) -> bool,
    ) {
        let index = self.free.pop().unwrap_or_else(|| self.first_use());
        let record = self.records[index as usize].get();
        // SAFETY: the record is free, so the kernel does not have it.
        unsafe { record.write(OVERLAPPED::default()) };
        let mut count = 0;
        let started =
            check(call(self.requests[index as usize].insert(request), record, &mut count));
        match started.map_err(|error| error.raw_os_error().unwrap_or_default()) {
            Ok(()) if !socket.skips_port => {}
            Err(winsock::WSA_IO_PENDING) => {}
            result => self.ended.push_back((index, result.map(|()| count))),
        }
    }

    /// Has a packet end a wait after `delay`, and says whether that worked.
    pub fn set_alarm(&self, delay: Duration) -> bool {
        self.port.alarm.set(delay)
    }

    /// Takes the packets that have come. It sleeps only if no request has ended.
    pub fn wait(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        while self.take_packets(timeout)? == MAX_PACKETS {
            timeout = Some(Duration::ZERO);
        }
        Ok(())
    }

    fn take_packets(&mut self, timeout: Option<Duration>) -> io::Result<usize> {
        // Rounding down would spin through a deadline's last millisecond.
        let round_up = |timeout: Duration| timeout.as_nanos().div_ceil(1_000_000);
        let millis = match timeout {
            _ if !self.ended.is_empty() => 0,
            Some(timeout) => round_up(timeout).min(u128::from(FOREVER - 1)) as u32,
            None => FOREVER,
        };
        let (port, packets, mut count) = (self.port.handle.as_raw_handle(), &mut self.packets, 0);
        // SAFETY: the port is open, and there is room for that many packets.
        let taken = unsafe {
            let room = packets.len() as u32;
            GetQueuedCompletionStatusEx(port, packets.as_mut_ptr(), room, &mut count, millis, 0)
        };
        match check(taken != 0) {
            Err(error) if error.raw_os_error() == Some(win::WAIT_TIMEOUT as i32) => return Ok(0),
            result => result?,
        }
        for packet in packets[..count as usize].iter().filter(|it| !it.lpOverlapped.is_null()) {
            let offset = packet.lpOverlapped.addr() - self.records.as_ptr().addr();
            let index = offset / size_of::<OVERLAPPED>();
            // SAFETY: its packet has come, so the kernel has finished with the record.
            let status = unsafe { (*self.records[index].get()).Internal } as win::NTSTATUS;
            // Even a mere warning, such as that the handle was closed, is a failure.
            let result = match status {
                0 => Ok(packet.dwNumberOfBytesTransferred),
                _ => Err(winsock_code(status)),
            };
            self.ended.push_back((index as u32, result));
        }
        Ok(count as usize)
    }

    /// The requests that are not yet popped.
    pub fn requests(&self) -> impl Iterator<Item = &R> {
        self.requests.iter().flatten()
    }

    /// How many requests have ended, and are not yet popped.
    pub fn ended(&self) -> usize {
        self.ended.len()
    }

    /// Whether every request has been popped.
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.records.len()
    }

    /// The request that ended first, and its result. A cancelled one was `Interrupted`.
    pub fn pop(&mut self) -> Option<(R, io::Result<usize>)> {
        let (index, result) = self.ended.pop_front()?;
        let request = self.requests[index as usize].take().expect("a request ends once");
        self.free.push(index);
        let result = result.map(|count| count as usize).map_err(|code| match code {
            // The standard library would call this a timeout.
            winsock::WSA_OPERATION_ABORTED => ErrorKind::Interrupted.into(),
            code => io::Error::from_raw_os_error(code),
        });
        Some((request, result))
    }

    /// Records come into use in order, so their memory does too.
    fn first_use(&mut self) -> u32 {
        assert!(self.records.len() < self.records.capacity(), "every request has a record");
        self.records.push(UnsafeCell::default());
        self.requests.push(None);
        self.records.len() as u32 - 1
    }
}

/// A layered provider with handles of its own sends packets whatever the notification mode.
fn is_kernel_handle(socket: &Socket) -> bool {
    use winsock::{SO_PROTOCOL_INFOW, SOL_SOCKET, WSAPROTOCOL_INFOW, XP1_IFS_HANDLES, getsockopt};

    let mut info = WSAPROTOCOL_INFOW::default();
    let (pointer, mut size) = ((&raw mut info).cast(), size_of::<WSAPROTOCOL_INFOW>() as i32);
    // SAFETY: it writes no more than that size, and leaves the flags clear if it fails.
    unsafe { getsockopt(raw(socket), SOL_SOCKET, SO_PROTOCOL_INFOW, pointer, &mut size) };
    info.dwServiceFlags1 & XP1_IFS_HANDLES != 0
}

/// The code that the same failure has when it happens at once.
fn winsock_code(status: win::NTSTATUS) -> i32 {
    // SAFETY: it only looks a number up.
    match unsafe { win::RtlNtStatusToDosError(status) } {
        win::ERROR_NETNAME_DELETED | win::ERROR_PIPE_NOT_CONNECTED => winsock::WSAECONNRESET,
        _ if status == win::STATUS_INVALID_CONNECTION => winsock::WSAENOTCONN,
        win::ERROR_CONNECTION_ABORTED => winsock::WSAECONNABORTED,
        win::ERROR_CONNECTION_REFUSED | win::ERROR_PORT_UNREACHABLE => winsock::WSAECONNREFUSED,
        win::ERROR_HOST_UNREACHABLE => winsock::WSAEHOSTUNREACH,
        win::ERROR_NETWORK_UNREACHABLE => winsock::WSAENETUNREACH,
        win::ERROR_SEM_TIMEOUT => winsock::WSAETIMEDOUT,
        code => code as i32,
    }
}
