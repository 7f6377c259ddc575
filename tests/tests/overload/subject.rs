//! The server under test: millpond on one backend, or the control.

use std::net::SocketAddr;
use std::time::Duration;

use millpond::{Backend, Builder, Handler, Server};
use tokio::net::TcpStream;

use crate::control::Control;
use crate::harness::{MIB, Setup, TestServer, in_own_process};

/// Makes a test of each listed `async fn(Subject)` for each backend, and after `with_control:` for
/// tokio too.
macro_rules! cases {
    (with_control: $($(#[$attribute:meta])* $case:ident),* $(,)?) => {$(
        mod $case {
            cases!(@backends $(#[$attribute])* $case);
            cases!(@one $(#[$attribute])* $case, tokio, Tokio);
        }
    )*};
    (@backends $(#[$attribute:meta])* $case:ident) => {
        cases!(@one $(#[$attribute])* $case, mio, Millpond(millpond::Backend::Mio));
        cases!(
            @one #[cfg_attr(uring_denied, ignore = "needs io_uring", allow(unused_attributes))]
            $(#[$attribute])* $case, uring, Millpond(millpond::Backend::Uring)
        );
    };
    (@one $(#[$attribute:meta])* $case:ident, $name:ident, $($subject:tt)*) => {
        $(#[$attribute])*
        #[test]
        fn $name() {
            $crate::subject::run(super::$case($crate::subject::Subject::$($subject)*));
        }
    };
    ($($(#[$attribute:meta])* $case:ident),* $(,)?) => {$(
        mod $case {
            cases!(@backends $(#[$attribute])* $case);
        }
    )*};
}

/// Three quarters of the default budget. Below it, nobody may wait for memory.
pub const LINE_MIB: usize = 192;

#[derive(Clone, Copy)]
pub enum Subject {
    Millpond(Backend),
    Tokio,
}

pub enum Running<M = ()> {
    Millpond(TestServer<M>),
    Tokio(Control),
}

/// Runs a case's clients on one thread. Each case has a process, and so a descriptor limit, of its own.
pub fn run(case: impl Future<Output = ()>) {
    in_own_process(|| {
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(case);
    });
}

/// Prints a measurement under the test's name.
pub fn report(what: &str, figure: impl std::fmt::Display) {
    println!("figure: {}: {what} {figure}", std::thread::current().name().unwrap());
}

pub fn report_wait(worst: Duration) {
    report("worst wait", format_args!("{:.1} ms", worst.as_secs_f64() * 1e3));
}

/// Two I/O threads, and otherwise the defaults.
pub fn defaults() -> Builder {
    Server::builder().io_threads(2)
}

impl Subject {
    /// Starts millpond with `builder` and `handler`, or tokio with `control` for each client.
    pub fn start<M: Send + 'static, F: Future<Output = std::io::Result<()>> + Send + 'static>(
        self,
        builder: Builder<M>,
        handler: impl Handler<M, Session: Send> + Send + Sync + 'static,
        control: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Running<M> {
        match self {
            Self::Millpond(_) => Running::Millpond(self.serve(builder, |_| handler)),
            Self::Tokio => Running::Tokio(Control::start(control)),
        }
    }

    /// Starts millpond, in a case that has no control.
    pub fn serve<M: Send + 'static, H: Handler<M, Session: Send> + Send + Sync + 'static>(
        self,
        builder: Builder<M>,
        handler: impl FnOnce(&Server<M>) -> H,
    ) -> TestServer<M> {
        let Self::Millpond(backend) = self else { panic!("this case has no control") };
        let server = builder.backend(backend).bind("127.0.0.1:0").unwrap();
        let handler = handler(&server);
        Setup::new(backend, server.io_threads()).spawn(server, handler)
    }
}

impl<M> Running<M> {
    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Millpond(server) => server.address(),
            Self::Tokio(control) => control.address,
        }
    }

    /// Checks that millpond's buffers stayed under `mib` MiB, and that nobody waited for them. The
    /// control has no budget to check.
    #[track_caller]
    pub fn assert_no_memory_wait_and_peak_under(&self, mib: usize) {
        if let Some((waits, peak)) = self.memory_waits_and_peak() {
            assert!(waits == 0 && peak < mib * MIB, "{waits} waits, at {} MiB", peak / MIB);
        }
    }

    /// Checks that no client failed.
    #[track_caller]
    pub fn assert_unharmed(&self, results: &[std::io::Result<()>]) {
        if let Some((waits, peak)) = self.memory_waits_and_peak() {
            report("memory", format_args!("{} MiB at its peak, {waits} waits", peak / MIB));
        }
        let errors: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
        assert!(errors.is_empty(), "{} of {} failed: {}", errors.len(), results.len(), errors[0]);
    }

    fn memory_waits_and_peak(&self) -> Option<(u64, usize)> {
        let Self::Millpond(server) = self else { return None };
        let metrics = server.handle.metrics();
        Some((metrics.memory_waits, metrics.receive.peak + metrics.pages.peak))
    }
}
