//! How many unsent bytes Linux takes from each socket.
//!
//! Without a limit it buffers megabytes for each client that does not read, and thousands of those
//! exhaust its memory. But a limit makes a large frame cost several sends and wake-ups. So a few
//! sockets whose peers have read large amounts get a higher one, until they close.

use socket2::Socket;

pub(super) const USUAL: u32 = 256 * 1024;
#[cfg(target_os = "linux")]
const RAISED: u32 = 2 * 1024 * 1024;
/// The most sockets of one I/O thread that have the higher limit.
const MAX_RAISED: u8 = 32;
/// This many sends of half the usual limit are more than the kernel holds for a peer.
const SENDS_TO_RAISE: u8 = 32;

/// The sockets of one thread that have the higher limit.
#[derive(Default)]
pub(super) struct Allowances {
    raised: u8,
}

/// One socket's large sends, up to [`SENDS_TO_RAISE`], when it gets the higher limit.
#[derive(Default)]
pub(super) struct Allowance(u8);

impl Allowances {
    /// Notes that the kernel took `sent` bytes in one call.
    #[inline]
    pub fn count(&mut self, own: &mut Allowance, socket: &Socket, sent: usize) {
        if sent >= USUAL as usize / 2 && own.0 < SENDS_TO_RAISE && self.raised < MAX_RAISED {
            own.0 += 1;
            if own.0 == SENDS_TO_RAISE {
                if raise(socket) { self.raised += 1 } else { own.0 = 0 }
            }
        }
    }

    /// Notes that a socket is closed.
    #[inline]
    pub fn give_back(&mut self, own: &mut Allowance) {
        self.raised -= u8::from(std::mem::take(&mut own.0) == SENDS_TO_RAISE);
    }
}

/// Raising fails on a Unix socket, which has no such limit.
#[cfg(target_os = "linux")]
fn raise(socket: &Socket) -> bool {
    socket.set_tcp_notsent_lowat(RAISED).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn raise(_: &Socket) -> bool {
    false
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    #[test]
    fn only_a_few_proven_readers_get_the_higher_limit_at_once() {
        let mut allowances = Allowances::default();
        let connect = |allowances: &mut Allowances, sends, size| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            let mut own = Allowance::default();
            (0..sends).for_each(|_| allowances.count(&mut own, &socket, size));
            (socket.tcp_notsent_lowat().unwrap() == RAISED, own)
        };
        assert!(!connect(&mut allowances, 1000, 4096).0);
        assert!(!connect(&mut allowances, 8, 200_000).0);
        let mut readers: Vec<_> =
            (0..40).map(|_| connect(&mut allowances, 1000, 200_000)).collect();
        assert_eq!(readers.iter().filter(|(raised, _)| *raised).count(), 32);

        allowances.give_back(&mut readers[39].1);
        assert!(!connect(&mut allowances, 1000, 200_000).0);
        allowances.give_back(&mut readers[0].1);
        assert!(connect(&mut allowances, 1000, 200_000).0);
    }
}
