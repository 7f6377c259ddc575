//! What the drivers promise about their alarms.

use std::io;
use std::time::{Duration, Instant};

use millpond_core::io::{Done, Port};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// The port of a driver without connections.
struct NoConnections;

impl<'m> Port<'m> for NoConnections {
    fn take_block(&mut self) -> Option<Block<'m>> {
        None
    }

    fn put_block(&mut self, _: Block<'m>) {
        unreachable!("no block was taken");
    }

    fn output(&self, _: ConnId) -> impl Iterator<Item = &[u8]> {
        std::iter::empty()
    }

    fn complete(&mut self, done: Done<'m>) {
        unreachable!("no operation was started: {done:?}");
    }
}

// SAFETY: it has no output.
unsafe impl<'m> DriverPort<'m> for NoConnections {
    fn receive_limit(&self, _: ConnId) -> usize {
        usize::MAX
    }

    fn complete_part(&mut self, _: ConnId, _: Block<'m>, _: usize) -> bool {
        unreachable!("no receive is a multishot one");
    }

    fn charge(&mut self, _: usize, _: usize) {
        unreachable!("a kernel's driver holds no bytes");
    }
}

struct CheckAlarm;

impl<'m> WithDriver<'m> for CheckAlarm {
    fn run<D: Driver<'m>>(self, mut driver: D) -> io::Result<()> {
        // Says how long an alarm took to end a wait. The one that it replaces must not matter.
        let mut sleep = |delay| {
            let start = Instant::now();
            assert!(driver.set_alarm(2 * PATIENCE) && driver.set_alarm(delay));
            driver.wait(Some(PATIENCE), &mut NoConnections).unwrap();
            driver.reap(&mut NoConnections);
            let slept = start.elapsed();
            assert!((delay..PATIENCE).contains(&slept), "{slept:?} for {delay:?}");
            slept
        };
        sleep(Duration::ZERO);
        sleep(Duration::from_millis(30));
        // On a clock that ticks every 15.6 ms, no two alarms in a row are this quick.
        let start = Instant::now();
        while sleep(Duration::from_millis(1)) + sleep(Duration::from_millis(1))
            > Duration::from_millis(10)
        {
            assert!(start.elapsed() < PATIENCE, "the alarm is coarse");
        }
        Ok(())
    }
}

fn check_alarm(backend: Backend) {
    let (reactor, _waker) = Reactor::new(backend).unwrap();
    reactor.drive(&Capacity::minimal(1, 64, 64), CheckAlarm).unwrap();
}

#[test]
fn an_alarm_on_mio_is_precise_and_never_early() {
    check_alarm(Backend::Mio);
}

#[test]
#[cfg(windows)]
fn an_alarm_on_iocp_is_precise_and_never_early() {
    check_alarm(Backend::Iocp);
}
