//! The operations that a driver has accepted for one connection and not yet completed.

use super::contract::{Done, Op, Port};
use crate::pool::Block;
use crate::{ConnId, IoError};

/// Waiting operations, for a driver that keeps one receive outstanding.
#[derive(Debug)]
pub(super) struct Pending<'m> {
    pub conn: ConnId,
    pub recv: Option<(u16, Option<Block<'m>>)>,
    pub send: bool,
    pub shutdown: bool,
}

impl<'m> Pending<'m> {
    pub const NONE: Self = Self { conn: ConnId::NONE, recv: None, send: false, shutdown: false };

    /// Keeps an operation that has to wait for the stream, and gives any other back.
    pub fn keep(&mut self, op: Op<'m>) -> Option<Op<'m>> {
        self.conn = op.conn();
        match op {
            Op::Recv { seq, into, .. } => {
                assert!(self.recv.is_none(), "this driver needs a receive_depth of 1");
                self.recv = Some((seq, into));
            }
            Op::Send(_) => self.send = true,
            Op::ShutdownWrite(_) => self.shutdown = true,
            _ => return Some(op),
        }
        None
    }

    /// Completes them all: the receive as the end of the input, the others as failures.
    pub fn end(&mut self, port: &mut impl Port<'m>) {
        let conn = self.conn;
        if core::mem::take(&mut self.send) {
            port.complete(Done::Send { conn, result: Err(IoError::Cancelled) });
        }
        if core::mem::take(&mut self.shutdown) {
            port.complete(Done::ShutdownWrite { conn, result: Err(IoError::Cancelled) });
        }
        if let Some((seq, block)) = self.recv.take() {
            port.complete(Done::Recv { conn, seq, block, result: Ok(0) });
        }
    }
}
