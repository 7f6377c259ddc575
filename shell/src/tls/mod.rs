//! TLS for listeners, as a driver around another driver.
//!
//! `driver` passes plain connections through and gives each of the others a `link`, which turns
//! the engine's operations into operations on ciphertext. A `cipher` does the cryptography.

mod cipher;
mod config;
mod driver;
mod link;
mod pem;

pub use self::config::Tls;
pub(crate) use self::driver::Secured;
