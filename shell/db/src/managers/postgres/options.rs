//! From a URL to one configuration of the driver for each address.

use std::error::Error as _;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use postgres::Config;
use postgres::config::{Host, LoadBalanceHosts, SslMode, SslNegotiation};

use super::tls::Tls;
use super::tls_options::{self, Mode, TLS_ONLY};
use crate::error::Error;
use crate::managers::race;
use crate::managers::url::{self, Url};

const SHAPE: &str = "must look like postgres://user:password@host:port/database";

pub(super) struct Options {
    /// All but the servers, which cannot be taken out of a [`Config`] again.
    config: Config,
    servers: Vec<Server>,
    tls: Option<Tls>,
}

#[derive(Clone, Debug)]
pub(super) struct Server {
    host: Host,
    /// The `hostaddr`, which saves resolving the host.
    address: Option<IpAddr>,
    port: u16,
}

impl Options {
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let mut url = Url::parse(url)?;
        url::refuse_pool_settings(&url)?;
        let (scheme, rest) = url.base().split_once("://").ok_or_else(|| url::fault(SHAPE))?;
        if !matches!(scheme, "postgres" | "postgresql") {
            return Err(url::fault(SHAPE));
        }
        let (login, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let (hosts, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if login.matches('@').count() > 1 {
            return Err(url::fault("needs each @ in its user or password percent-encoded"));
        }

        refuse_unknown(&url)?;
        let servers = take_servers(&mut url, hosts)?;
        let mode = tls_options::mode(&url)?;
        refuse_ineffective(&url, &servers, mode)?;
        let tls = Tls::from_url(&url, mode)?;
        for name in TLS_ONLY.into_iter().chain(["sslmode"]) {
            url.take(&[name])?;
        }
        let config = format!("postgres://{login}{path}?{}", url.query()).parse();
        Ok(Self { config: config.map_err(|_| url::fault(SHAPE))?, servers, tls })
    }

    pub fn tls(&self) -> Option<Tls> {
        self.tls.clone()
    }

    pub fn servers(&self) -> &[Server] {
        &self.servers
    }

    pub fn database(&self) -> Option<&str> {
        self.config.get_dbname()
    }

    pub fn balances_load(&self) -> bool {
        self.config.get_load_balance_hosts() == LoadBalanceHosts::Random
    }

    /// One configuration for each address of each server, in the order to try them. A name that
    /// does not resolve is an error only if no other does.
    pub fn resolve(&self, timeout: Duration) -> io::Result<Vec<Config>> {
        let mut base = self.config.clone();
        base.connect_timeout(*self.config.get_connect_timeout().unwrap_or(&timeout));
        let (mut configs, mut failure) = (Vec::new(), None);
        for server in &self.servers {
            match server.resolve(base.clone()) {
                Ok(more) => configs.extend(more),
                Err(error) => failure = Some(error),
            }
        }
        if self.balances_load() {
            fastrand::shuffle(&mut configs);
        }
        failure.filter(|_| configs.is_empty()).map_or(Ok(configs), Err)
    }
}

impl Server {
    fn resolve(&self, mut config: Config) -> io::Result<Vec<Config>> {
        config.port(self.port);
        match &self.host {
            Host::Tcp(name) => {
                // This mode has the driver hand its socket to the connector, with or without TLS.
                config
                    .host(name)
                    .ssl_mode(SslMode::Require)
                    .ssl_negotiation(SslNegotiation::Direct);
                let addresses =
                    self.address.map_or_else(|| race::resolve(name), |ip| Ok(vec![ip]))?;
                Ok(addresses.into_iter().map(|ip| config.clone().hostaddr(ip).clone()).collect())
            }
            #[cfg(unix)]
            Host::Unix(folder) => {
                Ok(vec![config.host_path(folder).ssl_mode(SslMode::Disable).clone()])
            }
        }
    }
}

/// Shows the driver each parameter alone, since its errors quote what may be part of a password.
fn refuse_unknown(url: &Url) -> Result<(), Error> {
    for parameter in url.parameters() {
        let is_ours = parameter.name() == "sslmode" || TLS_ONLY.contains(&parameter.name());
        if !is_ours
            && let Err(error) = format!("postgres://?{}", parameter.text()).parse::<Config>()
        {
            return Err(match error.source() {
                Some(why) if why.to_string().starts_with("unknown") => {
                    parameter.refuse_as_unknown()
                }
                _ => parameter.refuse_value(),
            });
        }
    }
    Ok(())
}

/// The servers that `hosts` lists, or the parameters `host`, `hostaddr` and `port`.
fn take_servers(url: &mut Url, hosts: &str) -> Result<Vec<Server>, Error> {
    let mut query = Vec::new();
    for name in ["host", "hostaddr", "port"] {
        match url.take(&[name])? {
            Some(parameter) if name != "hostaddr" && !hosts.is_empty() => {
                return Err(parameter.refuse("cannot be combined with a host before the path"));
            }
            // Among parameters, the driver does not split a list of hosts.
            Some(list) if name == "host" => query.push(list.text().replace(',', "&host=")),
            parameter => query.extend(parameter.map(|parameter| parameter.text().into())),
        }
    }
    let places = format!("postgres://{hosts}?{}", query.join("&")).parse::<Config>();
    let places = places.map_err(|_| url::fault("has a bad host or port"))?;
    let (hosts, addresses, ports) =
        (places.get_hosts(), places.get_hostaddrs(), places.get_ports());
    let count = hosts.len().max(addresses.len());
    if count == 0 {
        return Err(url::fault(SHAPE));
    }
    if [hosts.len(), addresses.len()].iter().any(|&len| len != 0 && len != count)
        || ports.len() > 1 && ports.len() != count
    {
        return Err(url::fault("has lists of different lengths as host, hostaddr and port"));
    }
    let server = |index: usize| {
        let address: Option<IpAddr> = addresses.get(index).copied();
        let named =
            hosts.get(index).filter(|host| address.is_none() || matches!(host, Host::Tcp(_)));
        let host = named.cloned().unwrap_or_else(|| Host::Tcp(addresses[index].to_string()));
        Server { host, address, port: *ports.get(index).or(ports.first()).unwrap_or(&5432) }
    };
    Ok((0..count).map(server).collect())
}

/// Refuses what the driver would take and then not act on.
fn refuse_ineffective(url: &Url, servers: &[Server], mode: Mode) -> Result<(), Error> {
    const NOT_ON_UNIX: &str = "has no effect on a Unix socket";
    let over_tcp = servers.iter().filter(|server| matches!(server.host, Host::Tcp(_))).count();
    if let Some(parameter) = tls_options::first_parameter(url)
        && mode >= Mode::Require
        && over_tcp < servers.len()
    {
        return Err(parameter.refuse(NOT_ON_UNIX));
    }
    let keepalive_is_off = url.get("keepalives").is_some_and(|given| given.value() == "0");
    for parameter in url.parameters() {
        let name = parameter.name();
        if over_tcp == 0 && (name.starts_with("keepalives") || name.starts_with("tcp_")) {
            return Err(parameter.refuse(NOT_ON_UNIX));
        } else if keepalive_is_off && name.starts_with("keepalives_") {
            return Err(parameter.refuse("has no effect with keepalives=0"));
        } else if name == "tcp_user_timeout" && !cfg!(target_os = "linux") {
            return Err(parameter.refuse("has an effect only on Linux"));
        }
    }
    Ok(())
}
