//! The proxy and the HTTP and Redis examples, driven by clients that are not ours.
//!
//! `.ci/steps/80-interop` installs the clients, builds the programs and runs these tests.

#![cfg(target_os = "linux")]

mod http;
#[cfg(feature = "mysql")]
#[allow(dead_code)]
#[path = "../../db/tests/support/mysql_server.rs"]
mod mariadb;
mod programs;
mod proxy;
mod redis;
mod tls;
#[cfg(feature = "mysql")]
#[allow(dead_code)]
#[path = "../../db/tests/support/watch.rs"]
mod watch;
