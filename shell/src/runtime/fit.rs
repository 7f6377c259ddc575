//! Fits a server to its host: the descriptors, the memory and the kernel interface that it has.

use std::io;
use std::sync::Arc;

use millpond_core::framing::Framing;
use tracing::Level;

use super::descriptors::Descriptors;
use super::host;
use super::settings::{ConnectionLimits, DEFAULT_MAX_CONNECTIONS, Settings};
use super::sizing::Plan;
use crate::driver::{Backend, Reactor, Waker};
use crate::log;

/// Settles the connection limit, and gets the descriptors for it. There is a framing for each
/// listener.
pub(crate) fn fit_descriptors(
    settings: &mut Settings,
    limits: ConnectionLimits,
    framings: &[Arc<dyn Framing>],
) -> io::Result<()> {
    limits.apply(settings, DEFAULT_MAX_CONNECTIONS);
    let (wanted, threads) =
        (settings.max_connections, Plan::new(settings, framings)?.shards().len());
    let descriptors = Descriptors::raise_for(wanted, threads, framings.len())?;
    let available = descriptors.max_connections();
    if limits.total.is_none() && available < wanted {
        // Nobody chose this limit, so some descriptors are left for the program's own files.
        let fitting = available - available / 16;
        limits.apply(settings, fitting);
        if fitting <= settings.reserve_outbound {
            return descriptors.reserve(wanted);
        }
        log::write(
            Level::INFO,
            None,
            format_args!("the connection limit is {fitting}, not {wanted}, to fit `ulimit -n`"),
        );
    }
    descriptors.reserve(settings.max_connections)
}

/// Plans the server. A default budget is cut to a quarter of `host_memory`, and the default number
/// of I/O threads to as many as that is enough for.
pub(crate) fn fit_memory(
    settings: &mut Settings,
    framings: &[Arc<dyn Framing>],
    host_memory: usize,
) -> io::Result<Plan> {
    let usual = Plan::new(settings, framings)?;
    if settings.memory.is_some() || usual.budget().buffers <= host_memory / 4 {
        return Ok(usual);
    }
    settings.memory = Some(host_memory / 4);
    let fewest_threads = settings.io_threads.unwrap_or(1);
    let mut threads = usual.shards().len();
    loop {
        match Plan::new(settings, framings) {
            Err(_) if threads > fewest_threads => threads -= 1,
            result => return result,
        }
        settings.io_threads = Some(threads);
    }
}

/// Refuses a plan whose memory could not be had when the server starts to run.
pub(crate) fn check_reservable(plan: &Plan, arena_bytes: usize) -> io::Result<()> {
    /// The connect thread, the workers' manager, and the thread that `spawn` starts.
    const OTHER_THREADS: usize = 3;
    let (budget, threads) = (plan.budget(), plan.shards().len());
    let parts = [budget.buffers, budget.tables, budget.workers, arena_bytes];
    let bytes = parts.into_iter().fold(0, usize::saturating_add);
    if host::can_reserve(bytes, threads, threads + OTHER_THREADS) {
        return Ok(());
    }
    let or_raise = host::mapping_limit().map_or("", |_| "raise `ulimit -v` and `-d`, or ");
    let largest = if budget.workers > budget.buffers {
        "the workers or the largest frame"
    } else {
        "the memory"
    };
    let message = format!("cannot reserve {budget}; {or_raise}lower {largest}");
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
}

pub(crate) fn choose_backend(
    wanted: Backend,
    threads: usize,
) -> io::Result<(Backend, Vec<(Reactor, Waker)>)> {
    let start = |backend| (0..threads).map(|_| Reactor::new(backend)).collect::<io::Result<_>>();
    let first = if wanted == Backend::Auto { Backend::NATIVE } else { wanted };
    match start(first) {
        Ok(reactors) => Ok((first, reactors)),
        Err(error) if first == Backend::Mio => Err(error),
        Err(error) if wanted == Backend::Auto => {
            log::write(
                Level::WARN,
                None,
                format_args!("using the mio backend, because {first} is not available: {error}"),
            );
            Ok((Backend::Mio, start(Backend::Mio)?))
        }
        Err(error) => {
            let message =
                format!("the {first} backend is not available: {error}; choose auto or mio");
            Err(io::Error::new(error.kind(), message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1024 * 1024;

    fn fit(io_threads: Option<usize>, host_memory: usize) -> io::Result<Plan> {
        fit_memory(&mut Settings { io_threads, ..Settings::default() }, &[], host_memory)
    }

    #[test]
    fn many_threads_in_a_small_container_share_a_quarter_of_it() {
        let plan = fit(Some(64), 4096 * MIB).unwrap();
        assert_eq!(plan.shards().len(), 64);
        assert!((512 * MIB..=1024 * MIB).contains(&plan.budget().buffers));
    }

    #[test]
    fn threads_give_way_to_a_small_host_only_if_they_were_not_set() {
        let fits = |threads, host| fit(Some(threads), host).is_ok();
        let smallest_host = (1..1024).map(|size| size * MIB).find(|&host| fits(1, host)).unwrap();
        assert!(!fits(2, smallest_host));
        assert_eq!(fit(None, smallest_host).unwrap().shards().len(), 1);
    }
}
