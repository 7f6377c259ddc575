//! Reaching a server at any of its addresses. By itself the driver tries only the first.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use mysql::{Conn, Error, Opts, OptsBuilder, Result};

use crate::managers::race::{self, STAGGER};

pub(super) fn connect(opts: &Opts) -> Result<Conn> {
    if opts.get_socket().is_some() {
        return Conn::new(opts.clone());
    }
    let addresses = race::resolve(opts.get_ip_or_hostname().trim_matches(['[', ']']))?;
    let attempts = match addresses[..] {
        [_] => vec![OptsBuilder::from_opts(opts.clone())],
        _ if opts.get_ssl_opts().is_some() => by_name(opts, &addresses),
        _ => addresses.iter().map(|address| by_address(opts, address)).collect(),
    };
    let attempts = attempts.into_iter().map(|opts| move || Conn::new(opts)).collect();
    race::first_to_connect(attempts, |error| {
        !error.is_connectivity_error() || matches!(error, Error::CodecError(_))
    })
}

fn by_address(opts: &Opts, address: &IpAddr) -> OptsBuilder {
    OptsBuilder::from_opts(opts.clone()).ip_or_hostname(Some(address.to_string()))
}

/// For TLS the driver must be given the name, which it checks the certificate against. Given a
/// local address too, it tries all addresses of that family in turn. So each family gets one
/// attempt that waits for each address, and one that soon passes over those that are silent.
fn by_name(opts: &Opts, addresses: &[IpAddr]) -> Vec<OptsBuilder> {
    let mut families = [IpAddr::from(Ipv6Addr::UNSPECIFIED), IpAddr::from(Ipv4Addr::UNSPECIFIED)];
    families.sort_by_key(|local| addresses.first().map(IpAddr::is_ipv4) != Some(local.is_ipv4()));
    let locals = match opts.bind_address() {
        Some(&local) => vec![local],
        None => families.map(|local| (local, 0).into()).to_vec(),
    };
    let mut attempts = Vec::new();
    for (least, timeout) in [(1, opts.get_tcp_connect_timeout()), (2, Some(STAGGER))] {
        for &local in &locals {
            if addresses.iter().filter(|other| other.is_ipv4() == local.is_ipv4()).count() >= least
            {
                let attempt = OptsBuilder::from_opts(opts.clone()).bind_address(Some(local));
                attempts.push(attempt.tcp_connect_timeout(timeout));
            }
        }
    }
    attempts
}
