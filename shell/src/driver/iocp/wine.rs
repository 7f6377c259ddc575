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

use super::queue::Queue;
use super::request::Request;
use super::stream::{Posting, Stream};
use crate::driver::BySlot;
use crate::driver::winsock::has_failed;

const REMIND_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Wine<'m> {
    present: bool,
    reminder: Option<Instant>,
    /// Receives that wait for their turn.
    held: Vec<(ConnId, u16, Block<'m>)>,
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
            stream.set_posting(Posting::Draining);
        }
    }

    /// Keeps a receive for [`take_oldest`](Self::take_oldest).
    pub fn hold(&mut self, conn: ConnId, seq: u16, block: Block<'m>) {
        self.held.push((conn, seq, block));
    }

    /// Takes the connection's oldest held receive.
    pub fn take_oldest(&mut self, conn: ConnId) -> Option<(u16, Block<'m>)> {
        let held = self.held.iter().enumerate().filter(|(_, held)| held.0 == conn);
        let (index, _) = held.min_by(|(_, a), (_, b)| (a.1.wrapping_sub(b.1) as i16).cmp(&0))?;
        let (_, seq, block) = self.held.swap_remove(index);
        Some((seq, block))
    }

    /// Reminds Wine of the outstanding requests if that is due, and shortens `timeout` to the next time.
    pub fn remind(
        &mut self,
        queue: &Queue<Request<'m>>,
        streams: &mut BySlot<Stream>,
        timeout: Option<Duration>,
    ) -> Option<Duration> {
        if self.reminder.take_if(|due| *due <= Instant::now()).is_some() {
            for request in queue.requests() {
                let (&Request::Recv { conn, .. } | &Request::Send(conn)) = request else {
                    continue;
                };
                let stream = streams.at(conn.slot());
                let Some(joined) = stream.joined() else { continue };
                match request {
                    _ if stream.is_cancelled() => joined.cancel(),
                    Request::Recv { into: None, .. } => continue,
                    // Any poll makes Wine pass on a reset that it has seen.
                    _ => _ = has_failed(joined.socket()),
                }
                self.remind_later();
            }
        }
        let left = self.reminder.map(|due| due.saturating_duration_since(Instant::now()));
        timeout.into_iter().chain(left).min()
    }
}
