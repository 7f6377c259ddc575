//! Waiting for a condition, and reading the log.

use std::io;
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

/// Longer than anything takes, even on a loaded machine.
pub const AGES: Duration = Duration::from_secs(60);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < AGES, "the condition never held");
        std::thread::sleep(ms(2));
    }
}

/// What any thread has logged since the first call.
pub fn log() -> String {
    static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    static START: Once = Once::new();
    struct Writer;

    impl io::Write for Writer {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            TEXT.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    START.call_once(|| tracing_subscriber::fmt().with_writer(|| Writer).init());
    String::from_utf8_lossy(&TEXT.lock().unwrap()).into_owned()
}
