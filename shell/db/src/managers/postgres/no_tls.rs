//! What stands for TLS in a build without it.

use std::io;

use postgres::Socket;

use super::link::Transport;
use super::tls_options::{Mode, first_parameter};
use crate::error::Error;
use crate::managers::url::{NEEDS_TLS_FEATURE, Url};

#[derive(Clone)]
pub(super) enum Tls {}

impl Tls {
    pub fn from_url(url: &Url, mode: Mode) -> Result<Option<Self>, Error> {
        let demand = first_parameter(url).filter(|_| mode >= Mode::Require);
        demand.map_or(Ok(None), |parameter| Err(parameter.refuse(NEEDS_TLS_FEATURE)))
    }

    pub async fn negotiate(self, _: Socket, _: &str) -> io::Result<Transport> {
        match self {}
    }
}
