//! The signals that stop a server.

use std::io;

/// Calls `on_signal`, on another thread, for each SIGINT, SIGTERM and SIGHUP, or their equivalents
/// on Windows. SIGHUP stays ignored if it was, which is how `nohup` protects a program.
pub fn on_stop_signal(on_signal: impl FnMut() + Send + 'static) -> io::Result<()> {
    #[cfg(unix)]
    let was_ignored = ignore_hangup();
    ctrlc::set_handler(on_signal).map_err(io::Error::other)?;
    #[cfg(unix)]
    if was_ignored {
        ignore_hangup();
    }
    Ok(())
}

/// Says whether SIGHUP was ignored already.
#[cfg(unix)]
#[allow(unsafe_code)]
fn ignore_hangup() -> bool {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) == libc::SIG_IGN }
}
