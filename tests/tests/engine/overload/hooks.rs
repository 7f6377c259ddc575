//! Calls that must work from any hook, however many are made, and that hold nobody up.

use millpond::{Conn, Error, Handler, Server, testing};
use millpond_tests::overload::{Count, Redialing, ReframeIn, ReportsQueued, line, lines};

use crate::{KIB, ms};

/// Echoes lines, and sends each message as a line.
struct Forwarding;

impl Handler<usize> for Forwarding {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), line: &[u8]) -> Result<(), Error> {
        conn.send(line)
    }

    fn message(&self, conn: &mut Conn, (): &mut (), number: usize) -> Result<(), Error> {
        conn.send_fmt(format_args!("{number}"))
    }
}

/// The test server has no handle to post with from a hook. So the messages come from outside, to
/// clients whose unread replies add up to about half of the budget.
#[test]
fn a_message_can_be_posted_to_each_of_3000_connections() {
    testing::run(Server::builder().messages(), &Forwarding, |server| {
        let (clients, unread): (Vec<_>, _) =
            ((0..3000).map(|_| server.connect()).collect(), line(0, 40 * KIB));
        for (number, &client) in clients.iter().enumerate() {
            server.stop_reading_after(client, 0);
            server.feed(client, &unread);
            assert_eq!(server.post(client, number), Ok(()), "a post was refused");
        }
        for (number, client) in clients.into_iter().enumerate() {
            server.resume_reading(client);
            assert!(server.output(client) == [&unread, format!("{number}\n").as_bytes()].concat());
        }
    });
}

#[test]
fn clients_are_served_while_a_close_hook_redials_a_socket_that_is_down() {
    let (target, limit) = ("unix:down.sock", 20_000);
    let redialing = Redialing { target: target.into(), limit, failures: Count::default() };
    testing::run(Server::builder(), &redialing, |server| {
        let client = server.connect();
        server.refuse(target);
        // These take several turns to read, and none of those may last until the redialing ends.
        server.feed(client, &[b"dial\n", &lines(0, 16, 32 * KIB)[..]].concat());
        server.advance(ms(1000));
        assert_eq!(String::from_utf8(server.output(client)), Ok("dialing\n".repeat(16)));
        assert!(redialing.failures.get() > 1, "it never redialed");
    });
}

#[test]
fn set_framing_takes_effect_at_once_from_any_hook() {
    let is_late = |(hook, size): &(ReframeIn, usize)| {
        testing::run(Server::builder(), hook, |server| {
            let (client, input) = (server.connect(), ReframeIn::input(*size));
            server.feed(client, &input);
            match hook {
                ReframeIn::Timer => server.advance(ms(101)),
                ReframeIn::Message => server.post(client, ()).unwrap(),
                ReframeIn::Frame | ReframeIn::Sent => {}
            }
            server.output(client) != input
        })
    };
    let cases =
        ReframeIn::ALL.into_iter().flat_map(|hook| ReframeIn::SIZES.map(|size| (hook, size)));
    assert_eq!(cases.filter(is_late).collect::<Vec<_>>(), []);
}

/// The test server has no workers. `tests/overload` holds a worker to the same replies.
#[test]
fn queued_counts_only_a_connections_own_output() {
    testing::run(Server::builder(), &ReportsQueued("upstream:80".into()), |server| {
        let client = server.connect();
        let (upstream, _) = server.dialed()[0];
        server.answer(upstream, Ok(()));
        server.stop_reading_after(upstream, 0);
        for _ in 0..2 {
            server.feed(client, b"hello\n");
            assert_eq!(server.output(client), ReportsQueued::REPLIES);
        }
    });
}
