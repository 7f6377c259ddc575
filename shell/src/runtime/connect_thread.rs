//! The thread for connects that take more than one call: to a name, or to a Unix socket whose
//! backlog is full. I/O threads neither block nor allocate for those, and no driver knows of them.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use millpond_core::{ConnId, IoError};
use mio::{Events, Poll, Token, Waker};
use socket2::Socket;

use super::happy_eyeballs::Races;
use super::resolver::Resolver;
use super::unix_backlog::BacklogWaiters;
use crate::driver::socket::Options;
use crate::sync::lock;

/// A DNS name has at most 253 characters, and a port adds six.
const MAX_TARGET: usize = 260;
const WAKER: Token = Token(usize::MAX);

/// How a connect ended. Its connection may have given up meanwhile.
pub(crate) type Answer = (ConnId, Result<Socket, IoError>);

/// The queues between the I/O threads and the connect thread.
pub(crate) struct ConnectThread {
    pending: Mutex<Pending>,
    waker: Arc<Waker>,
    /// The answers for each I/O thread.
    answers: Box<[Mutex<Vec<Answer>>]>,
}

/// What the connect thread has yet to take. Each list has at most one entry for each slot, so neither grows.
struct Pending {
    requests: Vec<Request>,
    /// Connects that gave up after the thread had taken their requests.
    cancelled: Vec<ConnId>,
    finished: bool,
}

struct Request {
    conn: ConnId,
    target: [u8; MAX_TARGET],
    len: usize,
}

impl ConnectThread {
    /// `slots` has each I/O thread's number of connections. The poll is for [`run`](Self::run).
    pub fn new(slots: impl Iterator<Item = usize> + Clone) -> io::Result<(Self, Poll)> {
        let (poll, total) = (Poll::new()?, slots.clone().sum());
        let pending = Mutex::new(Pending {
            requests: Vec::with_capacity(total),
            cancelled: Vec::with_capacity(total),
            finished: false,
        });
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let answers = slots.map(|slots| Mutex::new(Vec::with_capacity(slots))).collect();
        Ok((Self { pending, waker, answers }, poll))
    }

    /// Starts a connect to `HOST:PORT` or `unix:PATH`.
    pub fn request(&self, conn: ConnId, text: &str) -> Result<(), IoError> {
        let (mut target, len) = ([0; MAX_TARGET], text.len());
        target.get_mut(..len).ok_or(IoError::Unresolved)?.copy_from_slice(text.as_bytes());
        self.post(|pending| pending.requests.push(Request { conn, target, len }));
        Ok(())
    }

    /// Forgets a connect, and closes its sockets.
    pub fn cancel(&self, conn: ConnId) {
        self.post(|pending| {
            match pending.requests.iter().rposition(|request| request.conn == conn) {
                Some(untaken) => _ = pending.requests.swap_remove(untaken),
                None => pending.cancelled.push(conn),
            }
        });
    }

    /// Swaps an I/O thread's answers for `empty`.
    pub fn take_answers(&self, shard: usize, empty: &mut Vec<Answer>) {
        mem::swap(empty, &mut lock(&self.answers[shard]));
    }

    /// Makes [`run`](Self::run) return.
    pub fn finish(&self) {
        self.post(|pending| pending.finished = true);
    }

    /// The thread's loop. It calls `notify` with the number of an I/O thread that has an answer.
    pub fn run(&self, mut poll: Poll, options: Options, notify: impl Fn(usize)) -> io::Result<()> {
        let waker = Arc::downgrade(&self.waker);
        let mut resolver = Resolver::new(move || _ = waker.upgrade().map(|waker| waker.wake()));
        let (mut races, mut backlogs) = (Races::new(options), BacklogWaiters::new(options));
        let mut events = Events::with_capacity(256);
        let mut answer = |(conn, result): Answer| {
            let shard = usize::from(conn.engine());
            lock(&self.answers[shard]).push((conn, result));
            notify(shard);
        };
        loop {
            let mut pending = lock(&self.pending);
            if pending.finished {
                return Ok(());
            }
            let cancelled: HashSet<_> = pending.cancelled.drain(..).collect();
            let requests: Vec<_> = pending.requests.drain(..).collect();
            drop(pending);

            if !cancelled.is_empty() {
                resolver.forget(&cancelled);
                races.forget(&cancelled);
                backlogs.forget(&cancelled);
            }
            for Request { conn, target, len } in requests {
                let target = String::from_utf8_lossy(&target[..len]);
                match target.strip_prefix("unix:") {
                    Some(path) => backlogs.add(conn, path),
                    None => resolver.add(conn, &target),
                }
            }
            resolver.poll(|conn, addresses| races.add(conn, addresses));
            races.poll(poll.registry(), &events, &mut answer);
            backlogs.poll(&mut answer);

            let deadline = races.next_deadline().into_iter().chain(backlogs.next_deadline()).min();
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            match poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == ErrorKind::Interrupted => events.clear(),
                result => result?,
            }
        }
    }

    fn post(&self, change: impl FnOnce(&mut Pending)) {
        let mut pending = lock(&self.pending);
        let was_empty = pending.requests.is_empty() && pending.cancelled.is_empty();
        change(&mut pending);
        drop(pending);
        if was_empty {
            // Waking fails only once the poll is gone, and then there is nothing to wake.
            let _ = self.waker.wake();
        }
    }
}
