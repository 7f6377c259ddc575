//! The snapshot counts what happened, on all threads together.

use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use millpond::{Conn, Context, Error, Handler};

use super::gate::Gate;
use super::{InGroup, pipeline};
use crate::harness::{Setup, eventually};

every_driver! {
    metrics_count_traffic_closes_and_pool_peaks,
    metrics_show_workers_and_their_queue_in_prometheus_format,
    a_panic_in_the_tick_is_counted,
}

fn metrics_count_traffic_closes_and_pool_peaks(setup: Setup) {
    let twice = |conn: &mut Conn, frame: &[u8]| {
        conn.pause();
        conn.resume();
        conn.send_parts(&[frame, frame])
    };
    let mut server = setup.serve(setup.builder(), InGroup(twice));
    let mut clients: Vec<_> = (0..4).map(|_| server.connect()).collect();
    for client in &mut clients {
        pipeline(client, [[0; 6]; 5]);
        (0..5).for_each(|_| assert_eq!(client.recv(), [0; 12]));
    }
    assert_eq!(server.handle.metrics().connections, 4);
    clients[0].write_all(&[0xFF; 4]).unwrap();
    clients[0].assert_eof();
    clients.truncate(2);
    server.closes(2);
    server.stop();

    let metrics = server.handle.metrics();
    assert_eq!((metrics.connections, metrics.opened), (0, 4));
    assert_eq!((metrics.frames, metrics.pauses), (20, 20));
    assert_eq!((metrics.received_bytes, metrics.sent_bytes), (20 * 10 + 4, 20 * 16));
    let closed: Vec<_> = metrics.closed().filter(|&(_, count)| count > 0).collect();
    assert_eq!(closed, [("eof", 2), ("shutdown", 1), ("frame_too_large", 1)]);
    assert_eq!((metrics.slots.used, metrics.slots.peak, metrics.slots.capacity), (0, 4, 300));
    assert_eq!((metrics.memberships.used, metrics.memberships.peak), (0, 4));
    assert!(metrics.output.used == 0 && metrics.output.peak > 0);
}

fn metrics_show_workers_and_their_queue_in_prometheus_format(setup: Setup) {
    let gate = Gate::default();
    let server = setup.serve(setup.builder().workers(2), gate.echo());
    let mut clients: Vec<_> = (0..7).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| client.send(b"wait"));
    gate.await_arrivals(2);
    eventually("the rest queue", || server.handle.metrics().workers.queued == 5);
    let text = server.handle.metrics().to_string();
    gate.open();

    for sample in ["connections 7", "workers 2", "workers_busy 2", "worker_queue_depth 5"] {
        assert!(text.contains(&format!("\nmillpond_{sample}\n")), "{sample} is not in {text}");
    }
    let (mut family, mut series) = ("", HashSet::new());
    for line in text.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["#", "HELP", ..] => {}
            ["#", "TYPE", name, "counter" | "gauge"] => family = name,
            [name, value] => {
                assert_eq!(name.split('{').next(), Some(family));
                let in_bytes = ["pages", "input", "output", "receive"]
                    .iter()
                    .any(|pool| name.contains(&format!("pool=\"{pool}\"")));
                assert_eq!(family.ends_with("_bytes"), in_bytes, "{line} is in the wrong unit");
                assert!(series.insert(name) && value.parse::<u64>().is_ok(), "{line}");
            }
            _ => panic!("{line}"),
        }
    }
}

fn a_panic_in_the_tick_is_counted(setup: Setup) {
    struct BrokenTick;

    impl Handler for BrokenTick {
        type Session = ();

        fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
            conn.send(frame)
        }

        fn tick(&self, _: &mut Context) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new(()));
        }
    }

    let server = setup.serve(setup.builder().tick(Duration::from_millis(10)), BrokenTick);
    eventually("two ticks have panicked", || server.handle.metrics().panics >= 2);
    assert!(!server.handle.metrics().to_string().contains("\nmillpond_panics_total 0\n"));
    let mut client = server.connect();
    client.send(b"alive");
    assert_eq!(client.recv(), b"alive");
}
