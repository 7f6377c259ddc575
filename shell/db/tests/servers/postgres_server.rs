//! A PostgreSQL server in a temporary folder, with a database `game` and its user.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use millpond_db::postgres::{self, Client, NoTls};
use tempfile::TempDir;

use crate::mysql_server::PASSWORD;
use crate::watch::eventually;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct PostgreSql {
    folder: TempDir,
    process: Option<Child>,
    port: u16,
}

impl PostgreSql {
    pub fn new() -> Self {
        let mut server = Self { folder: TempDir::new().unwrap(), process: None, port: 0 };
        if server.folder.path().metadata().unwrap().uid() == 0 {
            chown(server.folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut install = server.command("initdb");
        install.args(["--no-sync", "--no-locale", "--encoding=UTF8", "--username=postgres"]);
        install.args(["--auth-local=trust", "--auth-host=scram-sha-256"]);
        assert!(install.status().expect("initdb is on the PATH").success(), "{}", server.log());
        server.start();
        let mut admin = server.admin("postgres").unwrap();
        admin.batch_execute(&format!("CREATE USER game PASSWORD '{PASSWORD}'")).unwrap();
        admin.batch_execute("CREATE DATABASE game OWNER game").unwrap();
        server
    }

    /// Listens on a new port. The server cannot pick one, so this retries if another took ours.
    pub fn start(&mut self) {
        let mut tries = 0;
        eventually(|| {
            if self.process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some()) {
                tries += 1;
                assert!(tries <= 3, "{}", self.log());
                self.port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
                let mut server = self.command("postgres");
                server.args(["-F", "-h", "127.0.0.1", "-p", &self.port.to_string()]);
                self.process = Some(server.args(["-k", &self.path("")]).spawn().unwrap());
            }
            self.admin("postgres").is_ok()
        });
    }

    /// Stops the server as a crash would, but with its child processes.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let stop =
                self.command("pg_ctl").args(["kill", "QUIT", &process.id().to_string()]).status();
            if !stop.is_ok_and(|status| status.success()) {
                process.kill().unwrap();
            }
            process.wait().unwrap();
        }
    }

    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    /// The superuser's connection to `database`.
    pub fn admin(&self, database: &str) -> Result<Client, postgres::Error> {
        let mut config = Client::configure();
        config
            .host_path(self.path(""))
            .port(self.port)
            .user("postgres")
            .dbname(database)
            .connect(NoTls)
    }

    /// Writes a file that only the server's user can read, as it demands of a key.
    pub fn write(&self, name: &str, content: &[u8]) {
        let owner = self.folder.path().metadata().unwrap().uid();
        fs::write(self.path(name), content).unwrap();
        fs::set_permissions(self.path(name), std::os::unix::fs::PermissionsExt::from_mode(0o600))
            .unwrap();
        chown(self.path(name), Some(owner), None).unwrap();
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    fn command(&self, program: &str) -> Command {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let owner = self.folder.path().metadata().unwrap();
        let mut command = Command::new(program);
        command.uid(owner.uid()).gid(owner.gid()).current_dir(self.folder.path());
        command.env("PGDATA", self.path("data")).env_remove("LD_PRELOAD");
        command.stdout(log.try_clone().unwrap()).stderr(log);
        command
    }
}

impl Drop for PostgreSql {
    fn drop(&mut self) {
        self.kill();
    }
}
