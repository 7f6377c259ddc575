//! Numbers a server's framings, so that any thread can check a payload against a connection's.

use std::sync::{Arc, OnceLock};

use millpond_core::Error;
use millpond_core::framing::{Framing, measure};

/// How many framings from `set_framing` get a number. Payloads for any more go unchecked.
const MAX_ADOPTED: usize = 64;
const UNNUMBERED: u32 = u32::MAX;

/// The listeners' framings, then those that connections have changed to.
pub(crate) struct Framings {
    listeners: Box<[Arc<dyn Framing>]>,
    /// Filled from the front.
    adopted: [OnceLock<&'static dyn Framing>; MAX_ADOPTED],
    max_wire: usize,
}

impl Framings {
    pub fn new(listeners: &[Arc<dyn Framing>], max_wire: usize) -> Self {
        Self {
            listeners: listeners.into(),
            adopted: [const { OnceLock::new() }; MAX_ADOPTED],
            max_wire,
        }
    }

    pub fn number(&self, framing: &dyn Framing) -> u32 {
        let position = self.all().position(|known| std::ptr::eq(known, framing));
        position.map_or(UNNUMBERED, |position| position as u32)
    }

    /// The framing's number, which it is given now if it has none.
    pub fn adopt(&self, framing: &'static dyn Framing) -> u32 {
        let holds_it = |place: &OnceLock<&'static dyn Framing>| {
            std::ptr::eq(*place.get_or_init(|| framing), framing)
        };
        let position = self.adopted.iter().position(holds_it);
        position.map_or(UNNUMBERED, |position| (self.listeners.len() + position) as u32)
    }

    /// Refuses a payload that the framing with this number cannot carry.
    pub fn check(&self, number: u32, payload: &[u8]) -> Result<(), Error> {
        self.all().nth(number as usize).map_or(Ok(()), |framing| self.carry(framing, payload))
    }

    /// Refuses a payload that no framing can carry, with the first listener's error.
    pub fn check_any(&self, payload: &[u8]) -> Result<(), Error> {
        self.check(0, payload).or_else(|error| {
            let may_be_more = self.adopted[MAX_ADOPTED - 1].get().is_some();
            let carried = self.all().skip(1).any(|framing| self.carry(framing, payload).is_ok());
            if carried || may_be_more { Ok(()) } else { Err(error) }
        })
    }

    fn carry(&self, framing: &dyn Framing, payload: &[u8]) -> Result<(), Error> {
        if measure(framing, payload)? > self.max_wire { Err(Error::TooLarge) } else { Ok(()) }
    }

    fn all(&self) -> impl Iterator<Item = &(dyn Framing + 'static)> {
        let adopted = self.adopted.iter().map_while(|place| place.get().copied());
        self.listeners.iter().map(|framing| &**framing).chain(adopted)
    }
}
