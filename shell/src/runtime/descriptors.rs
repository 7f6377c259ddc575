//! The process's limit on file descriptors.

use std::io;

use crate::error::invalid;

/// Descriptors that are left for the rest of the program, at the least.
const FOR_THE_PROGRAM: usize = 32;

/// The descriptors that the process may have, and how many of them are not for connections.
pub(crate) struct Descriptors {
    limit: usize,
    overhead: usize,
}

impl Descriptors {
    /// Raises the soft limit as far as such a server needs, or else as far as it goes.
    pub fn raise_for(connections: usize, threads: usize, listeners: usize) -> io::Result<Self> {
        // On io_uring each listener may hold a client that there is no slot for yet. The connect
        // thread has a poll and a waker.
        let overhead = 3 * threads + 2 * listeners + 2 + FOR_THE_PROGRAM;
        // More than is needed, if it can be had, for the program's own files and other servers.
        let wanted = 2 * (connections + overhead) + 1024;
        #[cfg(unix)]
        let limit = rlimit::increase_nofile_limit(wanted as u64)?.min(wanted as u64) as usize;
        // Windows has no such limit.
        #[cfg(not(unix))]
        let limit = wanted;
        Ok(Self { limit, overhead })
    }

    /// The most connections that there are descriptors for.
    pub fn max_connections(&self) -> usize {
        self.limit.saturating_sub(self.overhead)
    }

    /// Prepares for `connections`, or says what to change.
    pub fn reserve(&self, connections: usize) -> io::Result<()> {
        let (needed, limit) = (connections + self.overhead, self.limit);
        if needed <= limit {
            // Each time that Linux doubles the table of a process with threads, the accept that
            // needed it waits for milliseconds. Using the last descriptor makes it that large now.
            #[cfg(target_os = "linux")]
            let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), needed as i32 - 1);
            return Ok(());
        }
        let or_lower = match self.max_connections() {
            0 => String::new(),
            fitting => format!(", or lower the connection limit to {fitting}"),
        };
        Err(invalid(format!(
            "{connections} connections need {needed} file descriptors, but the limit is {limit}; raise it with `ulimit -n {needed}`{or_lower}"
        )))
    }
}
