//! Looks up names for the connect thread, with the system's blocking resolver.
//!
//! Each name that is being looked up has a thread, so one slow name delays no other, and all who
//! want that name meanwhile share the answer. A lookup cannot be cancelled, so those threads are
//! not waited for when the server stops.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::thread;

use millpond_core::ConnId;

/// The most lookups, and so threads, at once. Other names wait in order.
const MAX_LOOKUPS: usize = 64;

/// A name and its addresses, of which it has none if the lookup failed.
type Resolved = (String, Vec<SocketAddr>);

pub(crate) struct Resolver {
    /// The connects that wait for each name which is queued or being looked up.
    waiters: HashMap<String, Vec<ConnId>>,
    queued: VecDeque<String>,
    running: usize,
    sender: mpsc::Sender<Resolved>,
    results: mpsc::Receiver<Resolved>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Resolver {
    /// `wake` is called, on any thread, when [`poll`](Self::poll) has something to report.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let ((sender, results), wake) = (mpsc::channel(), Arc::new(wake));
        Self { waiters: HashMap::new(), queued: VecDeque::new(), running: 0, sender, results, wake }
    }

    pub fn add(&mut self, conn: ConnId, name: &str) {
        let waiters = self.waiters.entry(name.into()).or_insert_with(|| {
            self.queued.push_back(name.into());
            Vec::new()
        });
        waiters.push(conn);
    }

    /// Drops connects that gave up, and the queued names that only they wanted.
    pub fn forget(&mut self, cancelled: &HashSet<ConnId>) {
        for waiters in self.waiters.values_mut() {
            waiters.retain(|conn| !cancelled.contains(conn));
        }
        self.queued.retain(|name| {
            let is_wanted = !self.waiters[name].is_empty();
            if !is_wanted {
                self.waiters.remove(name);
            }
            is_wanted
        });
    }

    /// Reports each connect whose lookup has ended, and starts the lookups that there is room for.
    pub fn poll(&mut self, mut resolved: impl FnMut(ConnId, &[SocketAddr])) {
        for (name, addresses) in self.results.try_iter() {
            self.running -= 1;
            let waiters = self.waiters.remove(&name).unwrap_or_default();
            waiters.into_iter().for_each(|conn| resolved(conn, &addresses));
        }
        while self.running < MAX_LOOKUPS
            && let Some(name) = self.queued.pop_front()
        {
            self.running += 1;
            self.look_up(name);
        }
    }

    fn look_up(&self, name: String) {
        let (sender, wake, wanted) = (self.sender.clone(), Arc::clone(&self.wake), name.clone());
        let report = move |addresses| {
            // Nobody listens once the server has stopped.
            let _ = sender.send((name, addresses));
            wake();
        };
        let report_failure = report.clone();
        let spawned = thread::Builder::new()
            .name("millpond-lookup".into())
            .spawn(move || report(wanted.to_socket_addrs().into_iter().flatten().collect()));
        if spawned.is_err() {
            report_failure(Vec::new());
        }
    }
}
