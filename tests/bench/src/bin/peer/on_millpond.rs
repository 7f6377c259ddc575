//! Echo servers on each of the library's interfaces.

use std::net::SocketAddr;

use millpond::{Backend, Conn, Error, Handler, LengthField, Server};

/// Keeps a session, and sends from parts.
struct Counting;

impl Handler for Counting {
    type Session = u64;

    fn frame(&self, conn: &mut Conn, frames: &mut u64, frame: &[u8]) -> Result<(), Error> {
        *frames += 1;
        let (head, body) = frame.split_at(frame.len().min(4));
        conn.send_parts(&[head, body])
    }
}

pub fn serve(address: SocketAddr, interface: &str, backend: Backend) {
    let builder = Server::builder().backend(backend).framing(LengthField::U32_BE).io_threads(1);
    let server = builder.bind(address).unwrap();
    let handle = server.handle();
    let result = match interface {
        "closure" => server.run(|conn, frame| conn.send(frame)),
        "handler" => server.run_handler(Counting),
        // The whole way through the inbox, without the cost of waking another thread.
        "handle" => server.run(|conn, frame| handle.try_send(conn.id(), frame)),
        _ => panic!("millpond has no {interface}"),
    };
    result.unwrap();
}
