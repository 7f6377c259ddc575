//! The work that a connection's next run has to do.

/// Something that is owed to a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pending {
    /// A run, because something has changed that may let a hook go on.
    Run,
    /// The open hook of an outbound connection.
    Open,
    Connected,
    Timer,
    Message,
    /// A close from another thread, behind the messages that it posted first.
    Close,
    /// The error hook for a job that failed, once its replies are queued.
    Error,
    /// The sent hook, with room for a largest frame, because a send was refused.
    Writable,
    /// A look at what it sent to others, before its next frame.
    Pacing,
    /// Leaving its groups and cancelling its timers.
    CleanUp,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PendingSet(u16);

impl PendingSet {
    pub const EMPTY: Self = Self(0);

    #[inline]
    pub fn has(self, item: Pending) -> bool {
        self.0 & 1 << item as u8 != 0
    }

    #[inline]
    pub fn has_any(self, items: &[Pending]) -> bool {
        self.0 & items.iter().fold(0, |mask, &item| mask | 1 << item as u8) != 0
    }

    #[inline]
    pub fn insert(&mut self, item: Pending) {
        self.0 |= 1 << item as u8;
    }

    /// Removes `item`, and says whether it was there.
    #[inline]
    pub fn take(&mut self, item: Pending) -> bool {
        let had = self.has(item);
        self.0 &= !(1 << item as u8);
        had
    }
}
