//! Connects that wait for room in a Unix listener's backlog.
//!
//! Linux fails such a connect with `EAGAIN`, and no event says when there is room. So the oldest
//! connect to each path is tried again on a timer, and the others follow when it gets through.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use millpond_core::{ConnId, IoError};
use socket2::{SockAddr, Socket};

use crate::driver::socket::{Options, classify, start_connect};

const RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct BacklogWaiters {
    options: Options,
    by_path: HashMap<String, VecDeque<ConnId>>,
    retry_at: Instant,
}

impl BacklogWaiters {
    pub fn new(options: Options) -> Self {
        Self { options, by_path: HashMap::new(), retry_at: Instant::now() }
    }

    pub fn add(&mut self, conn: ConnId, path: &str) {
        self.by_path.entry(path.into()).or_default().push_back(conn);
    }

    pub fn forget(&mut self, cancelled: &HashSet<ConnId>) {
        for waiters in self.by_path.values_mut() {
            waiters.retain(|conn| !cancelled.contains(conn));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        (!self.by_path.is_empty()).then_some(self.retry_at)
    }

    /// Tries again if that is due, and reports the connects that ended.
    pub fn poll(&mut self, ended: &mut impl FnMut((ConnId, Result<Socket, IoError>))) {
        if Instant::now() < self.retry_at {
            return;
        }
        self.by_path.retain(|path, waiters| {
            while let Some(&conn) = waiters.front() {
                match connect(path, &self.options) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                    result => ended((conn, result.map_err(|error| classify(&error)))),
                }
                waiters.pop_front();
            }
            false
        });
        self.retry_at = Instant::now() + RETRY_INTERVAL;
    }
}

/// A connect to a Unix socket ends at once, one way or the other.
fn connect(path: &str, options: &Options) -> io::Result<Socket> {
    let address = SockAddr::unix(path)?;
    let socket = options.socket_for(&address)?;
    start_connect(&socket, &address).map(|()| socket)
}
