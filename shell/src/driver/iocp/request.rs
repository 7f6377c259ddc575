//! What each request on the completion port is for.

use millpond_core::ConnId;
use millpond_core::pool::Block;

use super::listener::Accept;

/// What an `OVERLAPPED` record stands for. It owns what the kernel is using.
pub(super) enum Request<'m> {
    /// Without a block, a receive of zero bytes.
    Recv {
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
    },
    Send(ConnId),
    Connect(ConnId),
    Accept(Accept),
}

impl From<Accept> for Request<'_> {
    fn from(accept: Accept) -> Self {
        Self::Accept(accept)
    }
}
