//! When a command or message from another thread that was refused is worth another offer.

/// The runtime offers it again in each turn, so this only has to bring that turn about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refusal {
    None,
    /// For lack of memory, at a time when this many pages were free.
    ForMemory(usize),
    /// For lack of anything else.
    Other,
    /// Something has happened since, so a turn is due.
    Due {
        for_memory: bool,
    },
}

impl Refusal {
    pub fn is_for_memory(self) -> bool {
        matches!(self, Self::ForMemory(_) | Self::Due { for_memory: true })
    }

    #[inline]
    pub fn note_event(&mut self) {
        if *self != Self::None {
            *self = Self::Due { for_memory: self.is_for_memory() };
        }
    }

    #[inline]
    pub fn is_due(self, free_pages: usize) -> bool {
        match self {
            Self::None | Self::Other => false,
            Self::ForMemory(before) => free_pages > before,
            Self::Due { .. } => true,
        }
    }
}
