//! A key-value store with publish and subscribe, which speaks Redis's protocol.
//!
//! `cargo run --release --example redis [ADDR] [IO_THREADS]`, then `redis-cli set greeting hello`.

mod channels;
#[path = "../launch/mod.rs"]
mod launch;
mod resp;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, MutexGuard};

use millpond::{Builder, CloseReason, Conn, Error, Handler, Server};

use crate::channels::{Channels, Subscriptions};
use crate::resp::{Arguments, Commands, Reply};

fn main() -> io::Result<()> {
    launch::bind(settings(), "127.0.0.1:6379")?.run_handler(Store::default())
}

fn settings() -> Builder {
    Server::builder().framing(Commands)
}

#[derive(Default)]
struct Store {
    values: Mutex<Values>,
    channels: Channels,
}

type Values = HashMap<Box<[u8]>, Vec<u8>>;

impl Handler for Store {
    type Session = Subscriptions;

    fn frame(&self, conn: &mut Conn, mine: &mut Subscriptions, frame: &[u8]) -> Result<(), Error> {
        let mut all = Arguments::new(frame);
        let Some(name) = all.next() else { return Ok(()) };
        let mut buffer = [0; 16];
        let command = lowercase(name, &mut buffer);
        let mut rest = all.clone();
        match (command, [rest.next(), rest.next(), rest.next()]) {
            // Any web page can make a browser send an HTTP request here, with commands as its body.
            // Every request has a Host header before that. Redis has the same guard.
            (b"post" | b"host:", _) => Err("this looks like an HTTP request".into()),
            (b"subscribe", [Some(_), ..]) => {
                all.try_for_each(|channel| self.channels.subscribe(conn, mine, channel))
            }
            (b"unsubscribe", [Some(_), ..]) => {
                all.try_for_each(|channel| self.channels.unsubscribe(conn, mine, channel))
            }
            (b"unsubscribe", _) => self.channels.unsubscribe_all(conn, mine),
            (b"quit", _) => conn.status("OK").map(|()| conn.close()),
            (b"ping", [text, None, _]) if !mine.is_empty() => {
                conn.strings(&[b"pong", text.unwrap_or_default()])
            }
            _ if !mine.is_empty() => {
                conn.error("a subscriber can only SUBSCRIBE, UNSUBSCRIBE, PING and QUIT")
            }

            (b"get", [Some(key), None, _]) => conn.string(self.values().get(key).map(|v| &v[..])),
            (b"set", [Some(key), Some(value), None]) => {
                set(&mut self.values(), key, value);
                conn.status("OK")
            }
            (b"set", [.., Some(_)]) => conn.error("options of SET are not supported"),
            (b"incr", [Some(key), None, _]) => match increment(&mut self.values(), key) {
                Some(number) => conn.integer(number),
                None => conn.error("value is not an integer or out of range"),
            },
            (b"del", [Some(_), ..]) => {
                let mut values = self.values();
                conn.integer(all.filter_map(|key| values.remove(key)).count())
            }
            (b"publish", [Some(channel), Some(message), None]) => {
                self.channels.publish(conn, channel, message)
            }
            (b"ping", [None, ..]) => conn.status("PONG"),
            (b"ping" | b"echo", [text @ Some(_), None, _]) => conn.string(text),

            // redis-cli asks for help texts, and redis-benchmark how data is saved.
            (b"command", _) => conn.strings(&[]),
            (b"config", [Some(verb), Some(setting), None]) if verb.eq_ignore_ascii_case(b"get") => {
                match setting {
                    b"save" => conn.strings(&[setting, b""]),
                    b"appendonly" => conn.strings(&[setting, b"no"]),
                    _ => conn.strings(&[]),
                }
            }
            (b"get" | b"set" | b"incr" | b"del" | b"publish" | b"subscribe", _)
            | (b"ping" | b"echo" | b"config", _) => conn.error(format_args!(
                "wrong number of arguments for '{}' command",
                command.escape_ascii()
            )),
            _ => {
                let shown = name[..name.len().min(64)].escape_ascii();
                conn.error(format_args!("unknown command '{shown}'"))
            }
        }
    }

    fn error(&self, conn: &mut Conn, _: &mut Subscriptions, reason: CloseReason) {
        // The connection closes whether or not there is room for this.
        let _ = conn.error(format_args!("Protocol error: {reason}"));
    }

    fn close(&self, _: &mut Conn, mine: Subscriptions, _: CloseReason) {
        self.channels.forget(mine);
    }
}

impl Store {
    fn values(&self) -> MutexGuard<'_, Values> {
        self.values.lock().expect("no hook panics")
    }
}

/// Reuses the old value's memory, unless that would waste most of it.
fn set(values: &mut Values, key: &[u8], value: &[u8]) {
    match values.get_mut(key) {
        Some(old) if old.capacity() <= 2 * value.len() + 32 => value.clone_into(old),
        _ => _ = values.insert(key.into(), value.into()),
    }
}

fn increment(values: &mut Values, key: &[u8]) -> Option<i64> {
    let mut digits = itoa::Buffer::new();
    let old = values.get(key).map_or(Ok("0"), |value| std::str::from_utf8(value)).ok()?;
    // As in Redis, "+1" and "01" are text.
    let number = old.parse::<i64>().ok().filter(|&number| digits.format(number) == old)?;
    let number = number.checked_add(1)?;
    set(values, key, digits.format(number).as_bytes());
    Some(number)
}

/// A name that is too long for the buffer is no command's, and comes out empty.
fn lowercase<'b>(name: &[u8], buffer: &'b mut [u8]) -> &'b [u8] {
    let lower = buffer.get_mut(..name.len()).unwrap_or_default();
    lower.iter_mut().zip(name).for_each(|(to, from)| *to = from.to_ascii_lowercase());
    lower
}
