//! What `millpond serve` does with each connection.

use millpond::{CloseReason, Conn, Error, Handle, Handler, Opened, Origin};

use crate::metrics::{self, Request};

const EVERYONE: u64 = 0;

/// They are all one handler, because each type of handler gets its own copy of the event loops.
pub enum Program {
    Echo,
    Broadcast,
    Proxy {
        to: String,
    },
    /// Serves the metrics of another server.
    Metrics(Handle),
}

impl Handler for Program {
    type Session = Request;

    fn open(&self, conn: &mut Conn, _: &mut Request, opened: &Opened) -> Result<(), Error> {
        match (self, opened.origin) {
            (Self::Broadcast, _) => conn.join(EVERYONE),
            (Self::Proxy { to }, Origin::Listener(_)) => {
                let upstream = conn.connect(to, 0)?;
                conn.tie(upstream)
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn frame(&self, conn: &mut Conn, request: &mut Request, frame: &[u8]) -> Result<(), Error> {
        // An echo's frames take a few nanoseconds, so a table of jumps would show.
        if let Self::Echo = self { conn.send(frame) } else { self.any_frame(conn, request, frame) }
    }

    fn error(&self, conn: &mut Conn, _: &mut Request, _: CloseReason) {
        // A clean end would look like the end of the stream.
        if let Self::Proxy { .. } = self {
            conn.abort();
        }
    }
}

impl Program {
    #[inline(never)]
    fn any_frame(&self, conn: &mut Conn, request: &mut Request, frame: &[u8]) -> Result<(), Error> {
        match self {
            Self::Echo => conn.send(frame),
            Self::Broadcast => conn.broadcast(EVERYONE, frame),
            Self::Proxy { .. } => {
                let partner = conn.partner().ok_or(Error::Closed)?;
                conn.send_to(partner, frame)
            }
            Self::Metrics(watched) => metrics::on_line(watched, conn, request, frame),
        }
    }
}
