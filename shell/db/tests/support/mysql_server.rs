//! A MariaDB or MySQL server in a temporary folder, with a database `game` and its user.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::OnceLock;

use millpond_db::mysql::prelude::{FromRow, Queryable};
use millpond_db::mysql::{self, Conn, OptsBuilder};
use tempfile::TempDir;

use crate::watch::eventually;

pub const PASSWORD: &str = "swordfish";

pub type MariaDb = MySqlServer<true>;
pub type MySql8 = MySqlServer<false>;

pub struct MySqlServer<const IS_MARIADB: bool> {
    folder: TempDir,
    process: Option<Child>,
    options: Vec<String>,
}

/// The URL of the database `game` at `address`.
pub fn url(address: SocketAddr) -> String {
    format!("mysql://game:{PASSWORD}@{address}/game")
}

impl<const IS_MARIADB: bool> MySqlServer<IS_MARIADB> {
    pub fn new() -> Self {
        Self::with_options(&[])
    }

    /// Starts the server with more options on its command line.
    pub fn with_options(options: &[&str]) -> Self {
        let mut server = Self::stopped();
        if IS_MARIADB {
            let options = ["--skip-test-db", "--auth-root-authentication-method=normal"];
            server.install("mariadb-install-db", &options);
        } else {
            let mut copy = Command::new("cp");
            assert!(
                copy.arg("-r")
                    .arg(Self::template())
                    .arg(server.path("data"))
                    .status()
                    .unwrap()
                    .success()
            );
        }
        server.options = options.iter().map(|&option| option.into()).collect();
        server.start();
        server.run("CREATE DATABASE game CHARACTER SET utf8mb4");
        server.run("CREATE DATABASE other");
        server.run(&format!("CREATE USER game IDENTIFIED BY '{PASSWORD}'"));
        server.run("GRANT ALL ON game.* TO game");
        server.run("GRANT ALL ON other.* TO game");
        server
    }

    /// Listens on a new port. The server cannot pick one, so this retries if another took ours.
    pub fn start(&mut self) {
        let mut tries = 0;
        eventually(|| {
            if self.process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some()) {
                tries += 1;
                assert!(tries <= 3, "{}", self.log());
                let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
                let mut server = self.command(if IS_MARIADB { "mariadbd" } else { "mysqld" });
                server.args(["--bind-address=127.0.0.1", &format!("--port={port}")]);
                server.arg(format!("--socket={}", self.path("socket"))).args(&self.options);
                self.process = Some(server.spawn().unwrap());
            }
            self.root().is_ok()
        });
    }

    /// Stops the server as a crash would.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Shuts the server down cleanly, and starts it with one more option.
    pub fn restart_with(&mut self, option: &str) {
        self.run("SHUTDOWN");
        eventually(|| self.process.as_mut().unwrap().try_wait().unwrap().is_some());
        self.options.push(option.into());
        self.start();
    }

    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.value::<u16>("SELECT @@port")).into()
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.root().unwrap().query_drop(sql).unwrap();
    }

    #[track_caller]
    pub fn value<T: FromRow>(&self, sql: &str) -> T {
        self.root().unwrap().query_first(sql).unwrap().unwrap()
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    fn stopped() -> Self {
        Self { folder: TempDir::new().unwrap(), process: None, options: Vec::new() }
    }

    /// An empty data folder. MySQL takes seconds to make one, so it is kept among cargo's files.
    fn template() -> &'static Path {
        static TEMPLATE: OnceLock<PathBuf> = OnceLock::new();
        TEMPLATE.get_or_init(|| {
            let output =
                Command::new("mysqld").arg("--version").output().expect("mysqld on the PATH");
            let text = String::from_utf8(output.stdout).unwrap();
            assert!(!text.contains("MariaDB"), "the first mysqld on the PATH must be MySQL's");
            let version = text.split_whitespace().skip_while(|&word| word != "Ver").nth(1).unwrap();
            let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
            let template = parent.join(format!("mysql-{version}"));
            if !template.exists() {
                let mut server = Self::stopped();
                server.folder = TempDir::new_in(parent).unwrap();
                server.install("mysqld", &["--initialize-insecure"]);
                // This fails only if another test program was quicker.
                let _ = fs::rename(server.path("data"), &template);
            }
            template
        })
    }

    fn install(&self, program: &str, options: &[&str]) {
        let status = self.command(program).args(options).status();
        assert!(status.expect("the server is on the PATH").success(), "{}", self.log());
    }

    fn root(&self) -> mysql::Result<Conn> {
        Conn::new(OptsBuilder::new().user(Some("root")).socket(Some(self.path("socket"))))
    }

    fn command(&self, program: &str) -> Command {
        let log = File::create(self.path("log")).unwrap();
        let mut command = Command::new(program);
        // A commit that has reached the kernel survives a killed process, and needs no fsync.
        command.args([
            "--no-defaults",
            "--skip-name-resolve",
            "--innodb-flush-log-at-trx-commit=2",
        ]);
        if IS_MARIADB {
            command.args(["--innodb-log-file-size=8M", "--debug-no-sync"]);
        } else {
            command.args(["--innodb-redo-log-capacity=8M", "--innodb-flush-method=nosync"]);
            command.args(["--skip-log-bin", "--loose-mysqlx=OFF", "--innodb-doublewrite=OFF"]);
        }
        command.arg(format!("--datadir={}", self.path("data")));
        command.arg(format!("--tmpdir={}", self.path("")));
        if self.folder.path().metadata().unwrap().uid() == 0 {
            command.arg("--user=root");
        }
        command.env_remove("LD_PRELOAD").stdout(log.try_clone().unwrap()).stderr(log);
        command
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }
}

impl<const IS_MARIADB: bool> Drop for MySqlServer<IS_MARIADB> {
    fn drop(&mut self) {
        self.kill();
    }
}
