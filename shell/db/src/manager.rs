//! What a pool needs to know about one kind of database.

use std::time::Duration;

/// Opens, checks and resets one kind of connection. The [crate](crate) has an example.
///
/// Each call may block, but must end by itself some time after the link dies: give the sockets
/// timeouts. A panic counts as an error. Errors are logged, so they must not hold a password.
pub trait Manager: Send + Sync + 'static {
    /// What the pool lends. Dropping it closes it.
    type Connection: Send + 'static;
    /// Why a call failed.
    type Error: std::error::Error + Send + Sync + 'static;

    /// Opens a connection. It runs on one of the pool's threads.
    fn connect(&self) -> Result<Self::Connection, Self::Error>;

    /// Finds out whether a connection still works. It runs on one of the pool's threads.
    fn check(&self, connection: &mut Self::Connection) -> Result<(), Self::Error>;

    /// Undoes whatever a borrower left behind. It runs on the thread that drops the [`Guard`](crate::Guard).
    fn reset(&self, connection: &mut Self::Connection) -> Result<(), Self::Error>;

    /// How soon a call on a connection can give up on its answer, if the connection is usable
    /// afterwards. The late answer would go to the next borrower, so the pool discards a
    /// connection that was lent for about this long.
    fn io_timeout(&self) -> Option<Duration> {
        None
    }
}
