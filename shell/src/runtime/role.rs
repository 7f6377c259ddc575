//! Which server's hooks the calling thread runs, so that a handle never makes it wait for itself.

use std::cell::Cell;

use super::shared::Shared;

thread_local! {
    /// The address of the server whose hooks this thread runs, and in which role.
    static CURRENT: Cell<Option<(usize, Role)>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    IoThread,
    Worker,
}

/// Marks the calling thread as one that runs this server's hooks.
pub(crate) fn enter<M>(shared: &Shared<M>, role: Role) {
    CURRENT.set(Some((std::ptr::from_ref(shared).addr(), role)));
}

/// Whether the calling thread runs this server's hooks.
pub(crate) fn runs_hooks_of<M>(shared: &Shared<M>) -> bool {
    CURRENT.get().is_some_and(|(server, _)| server == std::ptr::from_ref(shared).addr())
}

/// Whether the calling thread is an I/O thread of any server.
#[inline]
pub(crate) fn is_io_thread() -> bool {
    matches!(CURRENT.get(), Some((_, Role::IoThread)))
}
