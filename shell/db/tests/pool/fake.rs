//! A database in memory, whose calls can be counted and made to fail, hang or panic.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Instant;

use millpond_db::Manager;

#[derive(Clone, Default)]
pub struct Fake(Arc<(Mutex<Database>, Condvar)>);

#[derive(Default)]
pub struct Database {
    pub connect: Step,
    pub check: Step,
    pub reset: Step,
    pub close: Step,
    /// Connections with a lower number than this are dead.
    pub oldest_alive: usize,
    pub opened: usize,
    pub open: usize,
    pub most_open: usize,
    /// When each connection was opened and closed.
    pub lives: Vec<(Instant, Instant)>,
}

#[derive(Default)]
pub struct Step {
    pub mode: Mode,
    pub calls: Vec<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Works,
    Fails,
    Panics,
    /// Calls wait until the mode changes.
    Hangs,
    /// Calls never return, whatever the mode becomes.
    Vanishes,
}

pub struct Connection {
    pub number: usize,
    pub dirty: bool,
    opened_at: Instant,
    database: Fake,
}

impl Fake {
    pub fn database(&self) -> MutexGuard<'_, Database> {
        self.0.0.lock().unwrap()
    }

    pub fn set(&self, change: impl FnOnce(&mut Database)) {
        change(&mut self.database());
        self.0.1.notify_all();
    }

    pub fn kill_connections(&self) {
        self.set(|database| database.oldest_alive = database.opened);
    }

    fn call(&self, step: fn(&mut Database) -> &mut Step, number: usize) -> io::Result<()> {
        let mut database = self.database();
        step(&mut database).calls.push(Instant::now());
        let vanishes = step(&mut database).mode == Mode::Vanishes;
        let stuck = |database: &mut Database| vanishes || step(database).mode == Mode::Hangs;
        let mut database = self.0.1.wait_while(database, stuck).unwrap();
        let (mode, dead) = (step(&mut database).mode, number < database.oldest_alive);
        drop(database);
        match mode {
            Mode::Panics => panic!("the manager was told to panic"),
            Mode::Fails => Err(io::Error::other("the fake says no")),
            _ if dead => Err(io::Error::other("the connection is dead")),
            _ => Ok(()),
        }
    }
}

impl Manager for Fake {
    type Connection = Connection;
    type Error = io::Error;

    fn connect(&self) -> io::Result<Connection> {
        self.call(|database| &mut database.connect, usize::MAX)?;
        let mut database = self.database();
        let number = database.opened;
        database.opened += 1;
        database.open += 1;
        database.most_open = database.most_open.max(database.open);
        Ok(Connection { number, dirty: false, opened_at: Instant::now(), database: self.clone() })
    }

    fn check(&self, connection: &mut Connection) -> io::Result<()> {
        self.call(|database| &mut database.check, connection.number)
    }

    fn reset(&self, connection: &mut Connection) -> io::Result<()> {
        connection.dirty = false;
        self.call(|database| &mut database.reset, connection.number)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.database.call(|database| &mut database.close, self.number);
        self.database.set(|database| {
            database.open -= 1;
            database.lives.push((self.opened_at, Instant::now()));
        });
    }
}
