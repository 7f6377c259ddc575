//! What one connection, or a handle, can and cannot do to another, on any thread.

use std::io::Write;

use millpond::{CloseReason, Conn, ConnId, Error, LengthField, Lines};

use super::Outcome;
use crate::harness::{Client, Setup, echo, eventually};

every_setup! {
    sender_is_refused_what_the_recipients_new_framing_cannot_carry,
    handle_is_refused_what_the_recipients_listener_cannot_carry,
    broadcast_that_no_framing_can_carry_is_refused,
    worker_is_refused_what_its_own_new_framing_cannot_carry,
    hook_resets_another_connection,
    handle_resets_a_connection,
    draft_holds_nothing_of_another_connection,
}

/// Changes to lines, resets a connection, or sends it two lines, and reports the result.
fn meddle(conn: &mut Conn, frame: &[u8]) -> Outcome {
    let other = || ConnId::from_bits(super::number_of(&frame[1..]));
    let result = match frame[0] {
        b'l' => {
            conn.set_framing(&Lines::LF);
            Ok(())
        }
        b'r' => conn.force_disconnect(other()),
        _ => conn.send_to(other(), b"two\nlines"),
    };
    conn.send_fmt(format_args!("{result:?}"))
}

fn order(client: &mut Client, verb: u8, other: ConnId) -> Vec<u8> {
    client.ask(&[&[verb][..], &other.to_bits().to_be_bytes()].concat())
}

fn sender_is_refused_what_the_recipients_new_framing_cannot_carry(setup: Setup) {
    for builder in [setup.builder(), setup.builder().workers(1)] {
        let server = setup.serve(builder, meddle);
        let (mut sender, _) = server.connect_with_id();
        let (mut binary, binary_id) = server.connect_with_id();
        let (mut text, text_id) = server.connect_with_id();
        text.send(b"l");
        text.assert_reads(b"Ok(())\n");
        assert!(order(&mut sender, b's', text_id).starts_with(b"Err(Unencodable"));
        assert!(matches!(server.handle.send(text_id, b"a\nb"), Err(Error::Unencodable(_))));
        assert_eq!(order(&mut sender, b's', binary_id), b"Ok(())");
        assert_eq!(binary.recv(), b"two\nlines");
        text.write_all(b"l\n").unwrap();
        text.assert_reads(b"Ok(())\n");
    }
}

fn handle_is_refused_what_the_recipients_listener_cannot_carry(setup: Setup) {
    let short = setup.listener("127.0.0.1:0").framing(LengthField::U8);
    let server = setup.bind(setup.builder().listen(short));
    let addresses: Vec<_> = server.local_addrs().flatten().collect();
    let server = setup.spawn(server, echo);
    let _short = Client::connect(setup, addresses[0]);
    let short_id = server.opens(1)[0];
    let mut long = Client::connect(setup, addresses[1]);
    assert_eq!(server.handle.send(short_id, &[7; 256]), Err(Error::TooLarge));
    server.handle.send(server.opens(2)[1], &[7; 256]).unwrap();
    assert_eq!(long.recv(), [7; 256]);
}

fn broadcast_that_no_framing_can_carry_is_refused(setup: Setup) {
    let text = setup.listener("127.0.0.1:0").framing(Lines::LF);
    let server = setup.serve(setup.builder().framing(LengthField::U8).listen(text), echo);
    assert!(matches!(server.handle.broadcast(1, &[b'\n'; 256]), Err(Error::Unencodable(_))));
    assert_eq!(server.handle.broadcast(1, &[b'\n'; 255]), Ok(()));
}

fn worker_is_refused_what_its_own_new_framing_cannot_carry(setup: Setup) {
    let switch = |conn: &mut Conn, _: &[u8]| {
        conn.set_framing(&LengthField::U8);
        let own = conn.id();
        let result = conn.send_to(own, &[0; 256]);
        conn.send_fmt(format_args!("{result:?}"))
    };
    let server = setup.serve(setup.builder().workers(1), switch);
    let mut client = server.connect();
    client.send(b"go");
    client.assert_reads(b"\x0dErr(TooLarge)");
}

fn hook_resets_another_connection(setup: Setup) {
    for builder in [setup.builder(), setup.builder().workers(1)] {
        let server = setup.serve(builder, meddle);
        let (mut sender, _) = server.connect_with_id();
        let (mut other, id) = server.connect_with_id();
        assert_eq!(order(&mut sender, b'r', id), b"Ok(())");
        other.assert_reset();
        assert_eq!(server.close_reason(id), CloseReason::Aborted);
        assert_eq!(order(&mut sender, b'r', id), b"Err(Closed)");
    }
}

fn handle_resets_a_connection(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let (mut client, id) = server.connect_with_id();
    server.handle.force_disconnect(id).unwrap();
    client.assert_reset();
    assert_eq!(server.close_reason(id), CloseReason::Aborted);
    eventually("it is gone", || server.handle.try_force_disconnect(id) == Err(Error::Closed));
}

fn draft_holds_nothing_of_another_connection(setup: Setup) {
    let careless = |conn: &mut Conn, frame: &[u8]| match frame {
        b"peek" => conn.send_with(6, |room| room.len()),
        _ => conn.send_parts(&[frame]),
    };
    let server = setup.serve(setup.builder().io_threads(1), careless);
    server.connect().assert_echoes(b"secret");
    assert_eq!(server.connect().ask(b"peek"), [0; 6]);
}
