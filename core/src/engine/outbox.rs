//! Commands for the server's other engines. They wait in pages, so only the budget limits them.

use crate::Error;
use crate::cluster::Command;
use crate::memory::{Budget, Chain, Pages};

/// The runtime is shown this much at a time, and senders are paced while there is more.
const BATCH: usize = 256 * 1024;

pub(super) struct Outbox(Chain);

impl Outbox {
    pub const EMPTY: Self = Self(Chain::EMPTY);

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn is_long(&self) -> bool {
        self.0.len() > BATCH
    }

    pub fn push(
        &mut self,
        command: &Command<'_>,
        pages: &mut Pages<'_>,
        budget: &Budget,
    ) -> Result<(), Error> {
        let (header, payload) = command.to_bytes();
        if !budget.can_forward(pages, header.len() + payload.len()) {
            return Err(Error::Full);
        }
        self.0.push(pages, &[&header, payload]);
        Ok(())
    }

    /// Copies the first bytes, which are at least one whole command, to `scratch`.
    pub fn peek<'s>(&self, pages: &Pages<'_>, scratch: &'s mut [u8]) -> &'s [u8] {
        let mut header = [0; Command::HEADER];
        self.0.peek(pages, &mut header);
        let len = Command::size(&header).max(BATCH).min(scratch.len());
        let len = self.0.peek(pages, &mut scratch[..len]);
        &scratch[..len]
    }

    pub fn consume(&mut self, count: usize, pages: &mut Pages<'_>) {
        self.0.consume(pages, count);
    }

    pub fn tally(&self, pages: &Pages<'_>, tally: &mut [u32]) {
        self.0.tally(pages, tally);
    }
}
