//! Calls that must work from any hook, however many are made, and that hold nobody up.

use std::time::{Duration, Instant};

use millpond::{Conn, Error, Handle, Handler};
use millpond_tests::overload::{Count, Redialing, ReframeIn, ReportsQueued};

use crate::client::{Link, connect, eventually, expect, listen, patiently, write};
use crate::subject::{Subject, defaults, report_wait};

cases! {
    #[ignore = "needs 6,000 descriptors"]
    a_hook_can_post_to_each_of_3000_connections,
    clients_are_served_while_a_close_hook_redials_a_socket_that_is_down,
    set_framing_takes_effect_at_once_from_any_hook,
    queued_means_the_same_on_a_worker,
}

/// Any line is posted to every connection, and answered with how many posts were accepted.
struct PostsToAll(Handle);

impl Handler for PostsToAll {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), _: &[u8]) -> Result<(), Error> {
        let accepted = self.0.connections().filter(|&to| self.0.try_post(to, ()).is_ok()).count();
        conn.send_fmt(format_args!("{accepted}"))
    }

    fn message(&self, conn: &mut Conn, (): &mut (), (): ()) -> Result<(), Error> {
        conn.send(b"posted")
    }
}

async fn a_hook_can_post_to_each_of_3000_connections(subject: Subject) {
    let server = subject.serve(defaults().io_threads(1), |server| PostsToAll(server.handle()));
    let mut clients = Vec::new();
    for _ in 0..3000 {
        clients.push(connect(server.address(), Link::Fast).await);
    }
    eventually("all are open", || server.handle.connection_count() == 3000).await;
    write(&mut clients[0], b"post\n").await.unwrap();
    expect(&mut clients[0], b"3000\n").await.unwrap();
    for mut client in clients {
        expect(&mut client, b"posted\n").await.unwrap();
    }
}

async fn clients_are_served_while_a_close_hook_redials_a_socket_that_is_down(subject: Subject) {
    let (target, failures) =
        (format!("unix:{}/down.sock", env!("CARGO_TARGET_TMPDIR")), Count::default());
    let redialing = Redialing { target, limit: 1_000_000, failures: failures.clone() };
    let server = subject.serve(defaults(), |_| redialing);
    // An outbound connection stays on its caller's thread, so this client shares that thread.
    let (mut client, mut worst) = (connect(server.address(), Link::Fast).await, Duration::ZERO);
    write(&mut client, b"dial\n").await.unwrap();
    for _ in 0..20 {
        let before = failures.get();
        eventually("it redials", || failures.get() > before).await;
        let start = Instant::now();
        write(&mut client, b"ping\n").await.unwrap();
        expect(&mut client, b"dialing\n").await.expect("no answer while it redialed");
        worst = worst.max(start.elapsed());
    }
    report_wait(worst);
}

async fn set_framing_takes_effect_at_once_from_any_hook(subject: Subject) {
    for hook in ReframeIn::ALL {
        for size in ReframeIn::SIZES {
            let (server, input) = (subject.serve(defaults(), |_| hook), ReframeIn::input(size));
            let mut client = connect(server.address(), Link::Fast).await;
            write(&mut client, &input).await.unwrap();
            if hook == ReframeIn::Message {
                let has_all = || server.handle.metrics().received_bytes == input.len() as u64;
                eventually("all the input has arrived", has_all).await;
                server.handle.post(server.opens(1)[0], ()).unwrap();
            }
            let echo = expect(&mut client, &input).await;
            echo.unwrap_or_else(|error| panic!("{size} bytes, from the {hook:?} hook: {error}"));
        }
    }
}

async fn queued_means_the_same_on_a_worker(subject: Subject) {
    for (place, builder) in [("inline", defaults()), ("on a worker", defaults().workers(1))] {
        let listener = listen(Link::Fast);
        let target = listener.local_addr().unwrap().to_string();
        let server = subject.serve(builder, |_| ReportsQueued(target));
        let mut client = connect(server.address(), Link::Fast).await;
        let (mut upstream, _) = patiently("the accept", listener.accept()).await.unwrap();
        write(&mut client, b"hello\n").await.unwrap();
        let replies = expect(&mut client, ReportsQueued::REPLIES).await;
        replies.unwrap_or_else(|error| panic!("{place}: {error}"));
        expect(&mut upstream, b"hello\n").await.unwrap();
    }
}
