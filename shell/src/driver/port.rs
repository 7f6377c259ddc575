//! What a driver on a kernel needs from the engine, or from a layer in between.

use millpond_core::io::Port;
use millpond_core::pool::Block;
use millpond_core::{ConnId, Engine, Handler};

/// A [`Port`] whose output may be handed to a kernel by its address.
///
/// # Safety
/// The bytes that [`Port::output`] gives for a connection with a send outstanding must stay valid,
/// at the same addresses and unchanged, until that send is given to [`Port::complete`] or the
/// driver is dropped. That must hold although the borrow has ended, through any call on the port,
/// and even if the port itself is moved or dropped first.
pub(crate) unsafe trait DriverPort<'m>: Port<'m> {
    /// See [`Engine::receive_limit`].
    fn receive_limit(&self, conn: ConnId) -> usize;

    /// See [`Engine::complete_part`].
    #[cfg_attr(not(uring), allow(dead_code))]
    fn complete_part(&mut self, conn: ConnId, block: Block<'m>, count: usize) -> bool;

    /// See [`Engine::charge`].
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    fn charge(&mut self, before: usize, after: usize);
}

// SAFETY: an engine's output is in pages and buffers that it borrows for `'m`, which every driver
// is bound by. Its send queues only ever append, count a reference on each page and buffer until
// the bytes are reported as written, and are discarded only when no send is outstanding. The
// simulator checks on every send that the bytes have neither moved nor changed.
unsafe impl<'m, H: Handler<M>, M> DriverPort<'m> for Engine<'m, H, M> {
    #[inline]
    fn receive_limit(&self, conn: ConnId) -> usize {
        Engine::receive_limit(self, conn)
    }

    #[inline]
    fn complete_part(&mut self, conn: ConnId, block: Block<'m>, count: usize) -> bool {
        Engine::complete_part(self, conn, block, count)
    }

    fn charge(&mut self, before: usize, after: usize) {
        Engine::charge(self, before, after);
    }
}
