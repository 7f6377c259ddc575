//! The process's limit on file descriptors.

use std::io;

/// Raises the soft limit on descriptors as far as the server needs.
#[cfg(unix)]
pub(super) fn reserve(connections: usize, threads: usize, listeners: usize) -> io::Result<()> {
    const FOR_THE_PROGRAM: usize = 32;
    // On io_uring each listener may hold a client that there is no slot for yet.
    let others = 3 * threads + 2 * listeners + FOR_THE_PROGRAM;
    let needed = (connections + others) as u64;
    // More than is needed, if it can be had, for the program's own files and other servers.
    let limit = rlimit::increase_nofile_limit(needed * 2 + 1024)?;
    if limit >= needed {
        // Each time that Linux doubles the table of a process with threads, the accept that needed
        // it waits for milliseconds. Using the last descriptor once makes it that large now.
        #[cfg(target_os = "linux")]
        let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), needed as i32 - 1);
        return Ok(());
    }
    let fitting = limit.saturating_sub(others as u64);
    let or_lower = if fitting > 0 {
        format!(", or lower the connection limit to {fitting}")
    } else {
        String::new()
    };
    Err(super::sizing::invalid(format!(
        "{connections} connections need {needed} file descriptors, but the limit is {limit}; raise it with `ulimit -n {needed}`{or_lower}"
    )))
}

/// Windows has no such limit.
#[cfg(not(unix))]
pub(super) fn reserve(_: usize, _: usize, _: usize) -> io::Result<()> {
    Ok(())
}
