//! The database pool's promises, over a fake database.

mod fake;
mod faults;
mod lending;
#[path = "../support/watch.rs"]
mod watch;

use millpond_db::{Builder, Pool};

/// A pool's builder in which no clock runs out unless the test sets it.
fn patient(database: &fake::Fake) -> Builder<fake::Fake> {
    Pool::builder(database.clone()).timeout(watch::AGES).check_after(std::time::Duration::MAX)
}
