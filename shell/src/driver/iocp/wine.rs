//! Ways around two faults in Wine 8's overlapped sockets. On Windows none of this acts.
//!
//! A waiting request is woken to try its socket again in this process. Until the result is back,
//! `wineserver` skips it for a reset or a cancel, and after a reset it stops watching the socket.
//! A request that has to wait on would never end, so Wine is reminded of it.
//!
//! Once both directions are shut, `wineserver` wakes the first receive and ends the others with no
//! bytes, although bytes are left. After our shutdown, receives therefore go one by one.

use std::time::{Duration, Instant};

use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
use windows_sys::core::s;

use super::{Iocp, Request, Stream};
use crate::driver::DriverPort;
use crate::driver::winsock::has_failed;

const REMIND_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Wine<'m> {
    present: bool,
    reminder: Option<Instant>,
    /// Receives that wait for their turn.
    held: Vec<(ConnId, u16, Block<'m>)>,
}

/// How a connection's receives with blocks are posted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Posting {
    Together,
    /// Those from before the shutdown are still out. One that brings nothing is posted again.
    Draining,
    OneByOne,
}

impl<'m> Wine<'m> {
    pub fn new(capacity: &Capacity) -> Self {
        // SAFETY: both names end in a zero, and every process has that library loaded.
        let export =
            unsafe { GetProcAddress(GetModuleHandleA(s!("ntdll")), s!("wine_get_version")) };
        let present = export.is_some();
        // Only a stream's receives wait, and each of those has a receive block.
        let held = Vec::with_capacity(if present { capacity.receive.count + 1 } else { 0 });
        Self { present, reminder: None, held }
    }

    /// Something is outstanding that Wine may lose.
    pub fn remind_later(&mut self) {
        if self.present {
            self.reminder.get_or_insert_with(|| Instant::now() + REMIND_EVERY);
        }
    }

    pub fn on_shutdown(&self, stream: &mut Stream) {
        if self.present {
            stream.posting = Posting::Draining;
        }
    }

    /// Keeps a receive for [`Iocp::post_held`].
    pub fn hold(&mut self, conn: ConnId, seq: u16, block: Block<'m>) {
        self.held.push((conn, seq, block));
    }
}

impl<'m> Iocp<'m> {
    /// Reminds Wine if that is due, and shortens `timeout` to the next time.
    pub(super) fn remind_wine(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        if self.wine.reminder.take_if(|due| *due <= Instant::now()).is_some() {
            for request in self.queue.requests() {
                let (&Request::Recv { conn, .. } | &Request::Send(conn)) = request else {
                    continue;
                };
                let stream = self.streams.at(conn.slot());
                let Ok(joined) = &stream.socket else { continue };
                match request {
                    _ if stream.cancelled => joined.cancel(),
                    Request::Recv { into: None, .. } => continue,
                    // Any poll makes Wine pass on a reset that it has seen.
                    _ => _ = has_failed(&joined.socket),
                }
                self.wine.remind_later();
            }
        }
        let left = self.wine.reminder.map(|due| due.saturating_duration_since(Instant::now()));
        timeout.into_iter().chain(left).min()
    }

    /// Posts the connection's oldest held receive, once no other is out.
    pub(super) fn post_held(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        // On a cancelled connection each ends at once.
        while self.streams.at(conn.slot()).blocks_out == 0 {
            let held = self.wine.held.iter().enumerate().filter(|(_, held)| held.0 == conn);
            let oldest = held.min_by(|(_, a), (_, b)| (a.1.wrapping_sub(b.1) as i16).cmp(&0));
            let Some((index, _)) = oldest else { return };
            let (_, seq, block) = self.wine.held.swap_remove(index);
            self.streams.at(conn.slot()).posting = Posting::OneByOne;
            self.post_recv(conn, seq, Some(block), port);
        }
    }
}
