//! How an idle server shows in the kernel's accounting.

use std::{fs, thread};

use crate::harness::{KIB, MIB, Setup, echo, eventually, millis};

every_driver! {
    an_idle_server_is_not_counted_as_iowait,
}

/// How many of the machine's threads are in iowait. An idle core's time is iowait while it has one.
fn threads_in_iowait() -> usize {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    stat.lines().find_map(|line| line.strip_prefix("procs_blocked ")).unwrap().parse().unwrap()
}

/// Linux before 6.15 counts every thread that sleeps in a ring with a request pending.
fn an_idle_server_is_not_counted_as_iowait(setup: Setup) {
    // The count includes other programs, so the server has enough threads to stand out.
    let (before, threads) = (threads_in_iowait(), 16 + setup.io_threads);
    let builder = setup.builder().io_threads(threads).max_frame(KIB).memory(128 * MIB);
    let server = setup.serve(builder, echo);
    let mut clients: Vec<_> = (0..threads).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| client.assert_echoes(b"then silence"));
    eventually("the idle threads are not in iowait", || {
        thread::sleep(millis(200));
        threads_in_iowait() < before + threads / 2
    });
    clients.iter_mut().for_each(|client| client.assert_echoes(b"awake again"));
}
