//! The handler: one line in, one line back that starts with `ok` or `error`.
//!
//! Lines that start with `chat`, `world` or `ping` can arrive at any time.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use millpond::{Builder, CloseReason, Conn, Context, Error, Handler, Opened, Server};

use crate::accounts::Accounts;
use crate::world::{Groups, World};

const HELP: &str = "register NAME PASSWORD, login NAME PASSWORD, join ROOM, say TEXT, \
                    move north|south|east|west, dig, watch, unwatch, score, top, pong, quit";
const HEARTBEAT_TIMER: u64 = 0;
const MOST_MISSED_BEATS: u32 = 3;
const LONGEST_CHAT: usize = 400;

/// What all players share. Every I/O thread and worker sees this one value.
pub struct Lobby {
    accounts: Accounts,
    world: Mutex<World>,
    heartbeat: Duration,
}

/// What is kept for one connection. It needs no lock, even when a worker has it.
#[derive(Default)]
pub struct Player {
    name: Option<String>,
    room: Option<Groups>,
    missed_beats: u32,
}

/// What follows `ok`, or why the command was refused.
type Answer = Result<String, Box<dyn std::error::Error>>;

impl Lobby {
    /// A lobby that pings each player once per `heartbeat`.
    pub fn new(accounts: Accounts, heartbeat: Duration) -> Self {
        Self { accounts, world: Mutex::default(), heartbeat }
    }

    /// The settings that this handler needs. Lines are the default framing.
    pub fn server() -> Builder {
        // A hash takes 19 MiB, so the workers' limit is also a limit on memory.
        Server::builder().max_frame(4096).workers(2..=16).tick(Duration::from_millis(50))
    }

    fn answer(&self, conn: &mut Conn, player: &mut Player, line: &[u8]) -> Answer {
        // What one player types ends up in the others' terminals.
        let line = str::from_utf8(line).ok().filter(|line| !line.contains(char::is_control));
        let (command, rest) = first_word(line.ok_or("send plain UTF-8 text")?);
        match (command, &player.name) {
            ("help", _) => Ok(HELP.into()),
            ("pong", _) => Ok("pong".into()),
            ("top", _) => Ok(format!("top {}", self.accounts.top()?.join(" "))),
            ("register" | "login", Some(_)) => Err("you are logged in already".into()),
            ("register" | "login", None) => {
                let (name, password) = first_word(rest);
                check_name(name)?;
                if command == "register" {
                    self.accounts.register(name, password)?;
                } else {
                    self.accounts.log_in(name, password)?;
                }
                player.name = Some(name.into());
                Ok(format!("welcome {name}"))
            }
            (_, None) => Err("register or log in first, or try help".into()),
            ("score", Some(name)) => Ok(format!("score {}", self.accounts.score(name)?)),
            ("join", Some(name)) => {
                check_name(rest)?;
                let room = self.world().enter(conn.id(), name, rest)?;
                if let Some(old) = player.room.replace(room) {
                    conn.leave(old.chat)?;
                    conn.leave(old.watchers)?;
                }
                conn.join(room.chat)?;
                Ok(format!("joined {rest}"))
            }
            (_, Some(name)) => {
                let room = player.room.ok_or("join a room first, or try help")?;
                self.play(conn, name, room, (command, rest))
            }
        }
    }

    fn play(&self, conn: &mut Conn, name: &str, room: Groups, line: (&str, &str)) -> Answer {
        match line {
            ("say", text) if text.len() > LONGEST_CHAT => Err("that is too long".into()),
            ("say", text) => {
                // A group spans the I/O threads, so the room's players can be on any of them.
                conn.broadcast(room.chat, format!("chat {name} {text}").as_bytes())?;
                Ok("said".into())
            }
            ("move", direction) => Ok(format!("at {}", self.world().step(conn.id(), direction)?)),
            ("dig", _) => {
                // The lock is released before the query, so the game never waits for the database.
                self.world().dig(conn.id())?;
                Ok(format!("score {}", self.accounts.add_point(name)?))
            }
            ("watch", _) => Ok(conn.join(room.watchers).map(|()| "watching".into())?),
            ("unwatch", _) => Ok(conn.leave(room.watchers).map(|()| "not watching".into())?),
            _ => Err("unknown command, try help".into()),
        }
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().expect("the world's methods do not panic")
    }
}

impl Handler for Lobby {
    type Session = Player;

    fn open(&self, conn: &mut Conn, _: &mut Player, _: &Opened) -> Result<(), Error> {
        conn.set_timer(HEARTBEAT_TIMER, self.heartbeat)?;
        conn.send(b"ok hello, try help")
    }

    /// Commands that block go to a worker. A player's replies stay in order all the same.
    fn wants_worker(&self, _: &Player, line: &[u8]) -> bool {
        let command = str::from_utf8(line).map(|line| first_word(line).0);
        matches!(command, Ok("register" | "login" | "dig" | "score" | "top"))
    }

    fn frame(&self, conn: &mut Conn, player: &mut Player, line: &[u8]) -> Result<(), Error> {
        player.missed_beats = 0;
        if line == b"quit" {
            return goodbye(conn, b"ok bye");
        }
        match self.answer(conn, player, line) {
            Ok(answer) => conn.send_fmt(format_args!("ok {answer}")),
            Err(refusal) => conn.send_fmt(format_args!("error {refusal}")),
        }
    }

    /// The heartbeat. An idle timeout would not do: the world's updates count as traffic.
    fn timer(&self, conn: &mut Conn, player: &mut Player, _: u64) -> Result<(), Error> {
        if player.missed_beats == MOST_MISSED_BEATS {
            return goodbye(conn, b"error you did not answer the pings");
        }
        conn.set_timer(HEARTBEAT_TIMER, self.heartbeat)?;
        match conn.send(b"ping") {
            // With no room the ping is skipped, and no answer is owed.
            Err(Error::Full) => Ok(()),
            result => result.map(|()| player.missed_beats += 1),
        }
    }

    /// Runs once for the whole server. Each I/O thread then sends to its own share of a room.
    fn tick(&self, server: &mut Context) {
        for (room, view) in self.world().advance() {
            // This fails only if memory has run out. The next view replaces this one anyway.
            let _ = server.broadcast(room.watchers, view.as_bytes());
        }
    }

    fn close(&self, conn: &mut Conn, _: Player, _: CloseReason) {
        self.world().leave(conn.id());
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

fn check_name(name: &str) -> Result<(), &'static str> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if plain && (1..=16).contains(&name.len()) {
        return Ok(());
    }
    Err("a name is 1 to 16 letters and digits")
}

fn goodbye(conn: &mut Conn, last_line: &[u8]) -> Result<(), Error> {
    conn.send(last_line)?;
    conn.close();
    Ok(())
}
