//! A hand-written io_uring loop: multishot accept and receive, provided buffers, and one system
//! call for each turn.

use std::net::TcpListener;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::{BufRingEntry, Fd};
use io_uring::{IoUring, cqueue, opcode, squeue};
use socket2::SockRef;

use crate::{RECEIVE, echo_frames, reassemble};

const BUFFERS: usize = 64;
/// Keeps the buffers' starts out of one cache set.
const STRIDE: usize = RECEIVE + 64;
const ACCEPT: u64 = 0;
const RECV: u64 = 1;
const SEND: u64 = 2;

#[derive(Default)]
struct Client {
    leftover: Vec<u8>,
    /// With the kernel, from `sent` on.
    sending: Vec<u8>,
    sent: usize,
    queued: Vec<u8>,
    ended: bool,
}

#[repr(align(4096))]
struct Entries([BufRingEntry; BUFFERS]);

/// A multishot accept does not say who a client is. With `asks_address`, it is asked.
pub fn serve(listener: TcpListener, asks_address: bool) {
    let mut ring: IoUring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_cqsize(8192)
        .build(1024)
        .unwrap();
    // SAFETY: zero is valid for the entries, which are integers.
    let entries = Box::leak(Box::new(unsafe { std::mem::zeroed::<Entries>() })).0.as_mut_ptr();
    let memory = vec![0u8; BUFFERS * STRIDE].leak().as_mut_ptr();
    // SAFETY: the entries are page-aligned, and leaked.
    unsafe { ring.submitter().register_buf_ring_with_flags(entries as u64, BUFFERS as u16, 0, 0) }
        .unwrap();
    let mut tail = 0u16;
    // SAFETY: the entry at the tail is not the kernel's until the tail moves past it.
    let mut provide = |id: u16| unsafe {
        let entry = &mut *entries.add(usize::from(tail) % BUFFERS);
        entry.set_addr(memory.add(usize::from(id) * STRIDE) as u64);
        entry.set_len(RECEIVE as u32);
        entry.set_bid(id);
        tail = tail.wrapping_add(1);
        AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()).store(tail, Ordering::Release);
    };
    (0..BUFFERS as u16).for_each(&mut provide);

    let accept = opcode::AcceptMulti::new(Fd(listener.as_raw_fd())).build().user_data(ACCEPT);
    let recv =
        |fd: i32| opcode::RecvMulti::new(Fd(fd), 0).build().user_data((fd as u64) << 2 | RECV);
    let (mut clients, mut spare): (Vec<Client>, Vec<Vec<u8>>) = Default::default();
    push(&mut ring, &accept);
    loop {
        ring.submit_and_wait(1).unwrap();
        while let Some(done) = { ring.completion().next() } {
            let (kind, fd, result) =
                (done.user_data() & 3, (done.user_data() >> 2) as i32, done.result());
            let more = cqueue::more(done.flags());
            if kind == ACCEPT {
                clients.resize_with(clients.len().max(result as usize + 1), Client::default);
                if asks_address {
                    // SAFETY: the socket was just accepted, and is closed only below.
                    let socket = unsafe { BorrowedFd::borrow_raw(result) };
                    drop(std::hint::black_box(SockRef::from(&socket).peer_addr()));
                }
                push(&mut ring, &recv(result));
                if !more {
                    push(&mut ring, &accept);
                }
                continue;
            }
            let client = &mut clients[fd as usize];
            let was_sending = kind == RECV && !client.sending.is_empty();
            if kind == SEND {
                client.sent += usize::try_from(result).unwrap_or(client.sending.len());
                if client.sent >= client.sending.len() {
                    client.sending.clear();
                    spare.push(std::mem::take(&mut client.sending));
                }
            } else {
                if let Some(id) = cqueue::buffer_select(done.flags()) {
                    if client.queued.capacity() == 0 {
                        client.queued = spare.pop().unwrap_or_default();
                    }
                    // SAFETY: the kernel has filled this much, and has given the buffer back.
                    let fresh = unsafe {
                        std::slice::from_raw_parts(
                            memory.add(usize::from(id) * STRIDE),
                            result as usize,
                        )
                    };
                    reassemble(&mut client.leftover, fresh, &mut client.queued, echo_frames);
                    provide(id);
                }
                client.ended = result <= 0 && result != -libc::ENOBUFS;
                if !more && !client.ended {
                    push(&mut ring, &recv(fd));
                }
            }
            if client.sending.is_empty() && !client.queued.is_empty() {
                (client.sending, client.sent) = (std::mem::take(&mut client.queued), 0);
            }
            if !was_sending && !client.sending.is_empty() {
                let rest = &client.sending[client.sent..];
                let send = opcode::Send::new(Fd(fd), rest.as_ptr(), rest.len() as u32);
                push(&mut ring, &send.build().user_data((fd as u64) << 2 | SEND));
            } else if client.ended && client.sending.is_empty() {
                *client = Client::default();
                // SAFETY: the socket is ours, and no request is outstanding on it.
                unsafe { libc::close(fd) };
            }
        }
    }
}

fn push(ring: &mut IoUring, request: &squeue::Entry) {
    // SAFETY: a send's buffer is not touched until it completes, and the others point to nothing.
    while unsafe { ring.submission().push(request) }.is_err() {
        ring.submit().unwrap();
    }
}
