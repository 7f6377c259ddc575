//! A pool's settings, and their defaults.

use std::time::Duration;

use crate::error::Error;
use crate::size::Size;

/// The builder's method of the same name describes each field.
#[derive(Debug)]
pub(crate) struct Settings {
    pub size: Size,
    pub timeout: Duration,
    pub reset: bool,
    pub check_after: Duration,
    pub idle_timeout: Duration,
    pub lifetime: Duration,
    pub warn_after: Duration,
}

impl Settings {
    pub fn validate(&self) -> Result<(), Error> {
        let fix = if !self.size.is_valid() {
            "a pool must hold 1 to 4096 connections, with the minimum no larger than the maximum"
        } else if self.timeout.is_zero() || self.lifetime.is_zero() {
            "a pool's timeout and lifetime must be above zero; for no limit, use Duration::MAX"
        } else {
            return Ok(());
        };
        Err(Error::Settings(fix.into()))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            size: Size::from(2..=10),
            timeout: Duration::from_secs(5),
            reset: true,
            check_after: Duration::from_millis(500),
            idle_timeout: Duration::from_secs(10 * 60),
            lifetime: Duration::from_secs(30 * 60),
            warn_after: Duration::from_secs(10),
        }
    }
}
