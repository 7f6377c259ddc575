//! What `millpond serve` does with each connection.

use millpond::{CloseReason, Conn, Error, Handle, Handler, Opened, Origin};

use crate::metrics::{self, Request};

const EVERYONE: u64 = 0;

/// Every service is this one handler, because each type of handler gets its own copy of the event
/// loops.
pub struct Program {
    service: Service,
    on_end: Option<Box<dyn FnOnce() + Send + Sync>>,
}

pub enum Service {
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
        match (&self.service, opened.origin) {
            (Service::Broadcast, _) => conn.join(EVERYONE),
            (Service::Proxy { to }, Origin::Listener(_)) => {
                let upstream = conn.connect(to, 0)?;
                conn.tie(upstream)
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn frame(&self, conn: &mut Conn, request: &mut Request, frame: &[u8]) -> Result<(), Error> {
        // An echo's frames take a few nanoseconds, so a table of jumps would show.
        if let Service::Echo = self.service {
            conn.send(frame)
        } else {
            self.any_frame(conn, request, frame)
        }
    }

    fn error(&self, conn: &mut Conn, _: &mut Request, _: CloseReason) {
        // A clean end would look like the end of the stream.
        if let Service::Proxy { .. } = self.service {
            conn.abort();
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.on_end.take().into_iter().for_each(|on_end| on_end());
    }
}

impl Program {
    pub fn new(service: Service) -> Self {
        Self { service, on_end: None }
    }

    /// Calls `on_end` once the server has ended, for whatever reason.
    pub fn on_end(mut self, on_end: impl FnOnce() + Send + Sync + 'static) -> Self {
        self.on_end = Some(Box::new(on_end));
        self
    }

    #[inline(never)]
    fn any_frame(&self, conn: &mut Conn, request: &mut Request, frame: &[u8]) -> Result<(), Error> {
        match &self.service {
            Service::Echo => conn.send(frame),
            Service::Broadcast => conn.broadcast(EVERYONE, frame),
            Service::Proxy { .. } => {
                let partner = conn.partner().ok_or(Error::Closed)?;
                conn.send_to(partner, frame)
            }
            Service::Metrics(watched) => metrics::on_line(watched, conn, request, frame),
        }
    }
}
