//! One interface to the three servers and their two managers, for the tests that they share.

use std::fmt::{Debug, Display};
use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use millpond_db::mysql::prelude::Queryable;
use millpond_db::postgres::SimpleQueryMessage;
use millpond_db::{
    Builder, Error, Manager, MySql, MySqlConnection, Pool, Postgres, PostgresConnection,
};

use crate::certificates::Certificates;
use crate::mysql_server::{MySqlServer, PASSWORD};
use crate::postgres_server::PostgreSql;
use crate::relay::Relay;
use crate::watch::{AGES, eventually};

pub trait Database: Sized {
    type Manager: SqlManager;

    fn launch() -> Self;
    fn launch_without_tls() -> Self {
        Self::launch()
    }
    /// A server that offers TLS, and checks a client's certificate if one is shown.
    fn launch_with_tls(certificates: &Certificates) -> Self;
    fn address(&self) -> SocketAddr;
    /// The URL that reaches the database `game` through the server's Unix socket.
    fn socket_url(&self) -> String;
    /// Runs SQL as the administrator.
    fn run(&self, sql: &str);
    /// How many connections the user `game` has.
    fn sessions(&self) -> i64;
    fn crash(&mut self);
    fn recover(&mut self);
    fn make_read_only(&self);
    fn require_client_certificate(&mut self);

    /// The URL of the database `game` at `place`, which is a host and a port.
    fn url(place: impl Display) -> String {
        format!("{}://game:{PASSWORD}@{place}/game", Self::Manager::SCHEME)
    }

    /// A server, a relay in front of it, and a manager that connects to the relay.
    fn behind_relay() -> (Self, Relay, Self::Manager) {
        let server = Self::launch();
        let relay = Relay::to(server.address());
        let manager = Self::Manager::from_url(&Self::url(relay.address)).unwrap();
        (server, relay, manager)
    }
}

pub trait SqlManager: Manager<Connection: Sql + Debug> + Debug + Sized {
    const SCHEME: &str;
    const PORT: &str;
    /// A query for the version of TLS, which is empty in plain text.
    const TLS_VERSION: &str;
    const CLOSE_WHEN_IDLE_FOR_A_SECOND: &str;
    const CHANGE_PASSWORD: &str;
    /// The server's words for a wrong password, for bad SQL and for the missing database `games`.
    const MESSAGES: [&str; 3];
    /// The URL's parameters for an authority, a client's certificate and its key.
    const TLS_FILES: [&str; 3];

    fn from_url(url: &str) -> Result<Self, Error>;
    fn with_init(self, sql: &str) -> Self;
    fn with_timeout(self, timeout: Duration) -> Self;
}

pub trait Sql {
    /// The last value of the first row, if the SQL gives one.
    fn ask(&mut self, sql: &str) -> Result<Option<String>, String>;

    #[track_caller]
    fn value(&mut self, sql: &str) -> String {
        self.ask(sql).unwrap().expect("a value")
    }
}

/// A pool of one connection, so that each loan gets what the last one left.
pub fn single<M: Manager>(manager: M) -> Builder<M> {
    Pool::builder(manager).size(1).timeout(AGES)
}

impl<const IS_MARIADB: bool> Database for MySqlServer<IS_MARIADB> {
    type Manager = MySql;

    fn launch() -> Self {
        Self::new()
    }

    /// MySQL makes itself a certificate unless told otherwise.
    fn launch_without_tls() -> Self {
        Self::with_options(if IS_MARIADB { &[] } else { &["--tls-version="] })
    }

    fn launch_with_tls(certificates: &Certificates) -> Self {
        let options = [("ca", "ca.pem"), ("cert", "server.pem"), ("key", "server.key")]
            .map(|(option, file)| format!("--ssl-{option}={}", certificates.path(file)));
        Self::with_options(&options.each_ref().map(String::as_str))
    }

    fn address(&self) -> SocketAddr {
        self.address()
    }

    fn socket_url(&self) -> String {
        format!("{}?socket={}", Self::url("localhost"), self.path("socket"))
    }

    fn run(&self, sql: &str) {
        self.run(sql);
    }

    fn sessions(&self) -> i64 {
        self.value("SELECT COUNT(*) FROM information_schema.processlist WHERE user = 'game'")
    }

    fn crash(&mut self) {
        self.kill();
    }

    fn recover(&mut self) {
        self.start();
    }

    fn make_read_only(&self) {
        self.run("SET GLOBAL read_only = ON");
    }

    fn require_client_certificate(&mut self) {
        Self::run(self, "ALTER USER game REQUIRE X509");
    }
}

impl Database for PostgreSql {
    type Manager = Postgres;

    fn launch() -> Self {
        Self::new()
    }

    fn launch_with_tls(certificates: &Certificates) -> Self {
        let mut server = Self::new();
        for (from, to) in
            [("ca.pem", "ca.pem"), ("server.pem", "server.crt"), ("server.key", "server.key")]
        {
            server.write(&format!("data/{to}"), &fs::read(certificates.path(from)).unwrap());
        }
        server.write("data/postgresql.auto.conf", b"ssl = on\nssl_ca_file = 'ca.pem'\n");
        server.kill();
        server.start();
        server
    }

    fn address(&self) -> SocketAddr {
        self.address()
    }

    fn socket_url(&self) -> String {
        format!("{}?host={}&port={}", Self::url(""), self.path(""), self.address().port())
    }

    fn run(&self, sql: &str) {
        self.admin("game").unwrap().batch_execute(sql).unwrap();
    }

    fn sessions(&self) -> i64 {
        let query = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'game'";
        self.admin("game").unwrap().query_one(query, &[]).unwrap().get(0)
    }

    fn crash(&mut self) {
        self.kill();
    }

    fn recover(&mut self) {
        self.start();
    }

    fn make_read_only(&self) {
        self.run("ALTER SYSTEM SET default_transaction_read_only = on");
        self.run("SELECT pg_reload_conf()");
        eventually(|| self.admin("game").unwrap().batch_execute("CREATE TEMP TABLE t ()").is_err());
    }

    fn require_client_certificate(&mut self) {
        let rules =
            b"local all all trust\nhostssl all all all scram-sha-256 clientcert=verify-ca\n";
        self.write("data/pg_hba.conf", rules);
        self.kill();
        self.start();
    }
}

impl SqlManager for MySql {
    const SCHEME: &str = "mysql";
    const PORT: &str = "SELECT @@port";
    const TLS_VERSION: &str = "SHOW SESSION STATUS LIKE 'Ssl_version'";
    const CLOSE_WHEN_IDLE_FOR_A_SECOND: &str = "SET wait_timeout = 1";
    const CHANGE_PASSWORD: &str = "ALTER USER game IDENTIFIED BY 'changed'";
    const MESSAGES: [&str; 3] =
        ["Access denied for user 'game'", "error in your SQL syntax", "to database 'games'"];
    const TLS_FILES: [&str; 3] = ["ssl-ca", "ssl-cert", "ssl-key"];

    fn from_url(url: &str) -> Result<Self, Error> {
        Self::new(url)
    }

    fn with_init(self, sql: &str) -> Self {
        self.init(sql)
    }

    fn with_timeout(self, timeout: Duration) -> Self {
        self.timeout(timeout)
    }
}

impl SqlManager for Postgres {
    const SCHEME: &str = "postgres";
    const PORT: &str = "SHOW port";
    const TLS_VERSION: &str =
        "SELECT coalesce(version, '') FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    const CLOSE_WHEN_IDLE_FOR_A_SECOND: &str = "SET idle_session_timeout = '1s'";
    const CHANGE_PASSWORD: &str = "ALTER USER game PASSWORD 'changed'";
    const MESSAGES: [&str; 3] =
        ["authentication failed for user \"game\"", "syntax error", "\"games\" does not exist"];
    const TLS_FILES: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];

    fn from_url(url: &str) -> Result<Self, Error> {
        Self::new(url)
    }

    fn with_init(self, sql: &str) -> Self {
        self.init(sql)
    }

    fn with_timeout(self, timeout: Duration) -> Self {
        self.timeout(timeout)
    }
}

impl Sql for MySqlConnection {
    fn ask(&mut self, sql: &str) -> Result<Option<String>, String> {
        let row = self.query_first(sql).map_err(|error| error.to_string())?;
        Ok(row.and_then(|row: millpond_db::mysql::Row| row.get(row.len() - 1)?))
    }
}

impl Sql for PostgresConnection {
    fn ask(&mut self, sql: &str) -> Result<Option<String>, String> {
        let answer = self.simple_query(sql).map_err(|error| format!("{error:?}"))?;
        Ok(answer.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(row.len() - 1).map(String::from),
            _ => None,
        }))
    }
}
