//! The lobby example, as its players see it.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use argon2::{Argon2, Params};
use millpond::Running;
use millpond::db::{MySql, Pool};

use crate::accounts::Accounts;
use crate::lobby::Lobby;
use crate::relay::Relay;
use crate::server::{MySqlServer, url};
use crate::watch::{AGES, eventually, ms};

const UNAVAILABLE: &str = "error try again later";
const PLAYERS: usize = 500;
const ROOMS: usize = 25;

pub fn lobby_answers_each_command<const IS_MARIADB: bool>() {
    let database = MySqlServer::<IS_MARIADB>::new();
    let (address, running) = start_lobby(database.address(), AGES, AGES);
    let (mut ann, mut bob) = (Client::new(address), Client::new(address));
    let sly = "register bob x'); DROP TABLE players; -- é";
    ann.expect(&[
        ("join hall", "error register or log in first, or try help"),
        ("login ann open sesame", "error wrong name or password"),
        ("register a'n open sesame", "error a name is 1 to 16 letters and digits"),
        ("register ann short", "error a password has at least 8 characters"),
        ("register ann open sesame", "ok welcome ann"),
        ("dig", "error join a room first, or try help"),
        ("join hall\r", "ok joined hall"),
        ("dig", "ok score 1"),
        ("move north", "ok at 0,0"),
        ("move east", "ok at 1,0"),
        ("dig", "ok score 2"),
        ("say \x1b[2J", "error send plain UTF-8 text"),
        ("dance", "error unknown command, try help"),
    ]);
    bob.expect(&[
        ("register ann something else", "error that name is taken"),
        ("login ann something else", "error wrong name or password"),
        (sly, "ok welcome bob"),
        ("join hall", "ok joined hall"),
        ("dig", "error there is nothing here"),
        ("top", "ok top ann:2 bob:0"),
        ("say hello, ann", "ok said"),
        ("watch", "ok watching"),
    ]);
    ann.wait_for(|ann| ann.chat == ["bob hello, ann"]);
    bob.wait_for(|bob| bob.view.len() == 2 && bob.view["ann"] == "1,0");
    assert!(ann.view.is_empty());
    assert_eq!(ann.ask("quit"), "ok bye");
    bob.wait_for(|bob| bob.view.len() == 1);
    let hash: String = database.value("SELECT password_hash FROM game.players LIMIT 1");
    assert!(hash.starts_with("$argon2id$"), "{hash}");

    drop((ann, bob, running));
    let (address, _running) = start_lobby(database.address(), AGES, AGES);
    Client::new(address)
        .expect(&[("login ann open sesame", "ok welcome ann"), ("score", "ok score 2")]);
}

pub fn lobby_closes_only_players_who_ignore_its_pings<const IS_MARIADB: bool>() {
    let database = MySqlServer::<IS_MARIADB>::new();
    let (address, _running) = start_lobby(database.address(), AGES, ms(500));
    let (silent, mut lively) = (Client::new(address), Client::new(address));
    for _ in 0..5 {
        assert_eq!(lively.receive(), None);
        assert_eq!(lively.ask("pong"), "ok pong");
    }
    let lines: Vec<_> = silent.stream.lines().map(Result::unwrap).collect();
    assert_eq!(lines, ["ping", "ping", "ping", "error you did not answer the pings"]);
}

/// Players register, play and log in again while the database is killed and started again. Any
/// request may be told to try again, but no other answer may differ from the truth.
pub fn lobby_gives_500_players_no_wrong_answer_through_a_database_restart<const IS_MARIADB: bool>() {
    let mut database = MySqlServer::<IS_MARIADB>::new();
    let relay = Relay::to(database.address());
    let (address, _running) = start_lobby(relay.address, ms(2000), AGES * 10);
    let progress = &Progress::default();
    let scores: Vec<u64> = thread::scope(|scope| {
        let play = |number| scope.spawn(move || play(number, address, progress));
        let players: Vec<_> = (0..PLAYERS).map(play).collect();
        eventually(|| progress.points.load(SeqCst) >= PLAYERS);
        database.kill();
        progress.crashes.store(1, SeqCst);
        eventually(|| progress.refusals.load(SeqCst) >= 20);
        database.start();
        relay.point_to(database.address());
        players.into_iter().map(|player| player.join().unwrap()).collect()
    });
    let stored: (usize, u64) = database.value("SELECT COUNT(*), SUM(score) FROM game.players");
    assert_eq!(stored, (PLAYERS, scores.iter().sum()));
}

#[derive(Default)]
struct Progress {
    joined: AtomicUsize,
    points: AtomicUsize,
    crashes: AtomicUsize,
    refusals: AtomicUsize,
}

/// Digs down a column of its own, and returns its final score.
fn play(number: usize, address: SocketAddr, progress: &Progress) -> u64 {
    let (name, room, column) = (format!("p{number}"), number % ROOMS, number / ROOMS);
    let (welcome, mut client) = (format!("ok welcome {name}"), Client::new(address));
    assert_eq!(client.insist(&format!("register {name} secret of {name}")), welcome);
    assert_eq!(client.ask(&format!("join r{room}")), format!("ok joined r{room}"));
    for x in 1..=column {
        assert_eq!(client.ask("move east"), format!("ok at {x},0"));
    }
    progress.joined.fetch_add(1, SeqCst);
    wait_until(|| progress.joined.load(SeqCst) == PLAYERS);
    assert_eq!(client.ask("watch"), "ok watching");

    // A dig that was refused may have counted, if the crash came between commit and answer.
    let (mut least, mut most) = (0, 0);
    for y in 1..=6 {
        // Nobody finishes before the crash.
        wait_until(|| y < 5 || progress.crashes.load(SeqCst) == 1);
        assert_eq!(client.ask("move south"), format!("ok at {column},{y}"));
        assert_eq!(client.ask(&format!("say {room} {y}")), "ok said");
        let answer = client.ask("dig");
        most += 1;
        if answer == UNAVAILABLE {
            progress.refusals.fetch_add(1, SeqCst);
        } else {
            let score = score_in(&answer);
            assert!((least + 1..=most).contains(&score), "{name}: {answer}, not {least}..{most}");
            (least, most) = (score, score);
            progress.points.fetch_add(1, SeqCst);
        }
        if y == 2 + number % 4 {
            let mut second = Client::new(address);
            let guess = second.insist(&format!("login {name} a guess"));
            assert_eq!(guess, "error wrong name or password");
            assert_eq!(second.insist(&format!("login {name} secret of {name}")), welcome);
        }
    }
    let score = score_in(&client.insist("score"));
    assert!((least..=most).contains(&score), "{name}: {score}, not {least}..={most}");

    // Each room-mate's every line arrived once and in order, and nobody else's did.
    let mates = || (room..PLAYERS).step_by(ROOMS);
    client.wait_for(|client| client.chat.len() == mates().count() * 6);
    for mate in mates() {
        let prefix = format!("p{mate} {room} ");
        let lines: Vec<_> =
            client.chat.iter().filter_map(|line| line.strip_prefix(&prefix)).collect();
        assert_eq!(lines, ["1", "2", "3", "4", "5", "6"]);
    }
    client.wait_for(|client| client.view.get(&name) == Some(&format!("{column},6")));
    let mates: BTreeSet<_> = mates().map(|mate| format!("p{mate}")).collect();
    assert_eq!(client.seen, mates);
    score
}

/// Polls slowly, since 500 threads do it.
fn wait_until(condition: impl Fn() -> bool) {
    eventually(|| {
        condition() || {
            thread::sleep(ms(100));
            false
        }
    });
}

fn score_in(answer: &str) -> u64 {
    answer.strip_prefix("ok score ").expect(answer).parse().unwrap()
}

/// The example as it is, but on three I/O threads and with the cheapest hash.
fn start_lobby(
    database: SocketAddr,
    timeout: Duration,
    heartbeat: Duration,
) -> (SocketAddr, Running) {
    let pool = Pool::builder(MySql::new(&url(database)).unwrap()).timeout(timeout).build().unwrap();
    let hasher = Argon2::from(Params::new(Params::MIN_M_COST, 1, 1, None).unwrap());
    let lobby = Lobby::new(Accounts::open(pool, hasher).unwrap(), heartbeat);
    let server = Lobby::server().io_threads(3).max_connections(2 * PLAYERS);
    let server = server.bind("127.0.0.1:0").unwrap();
    (server.local_addr().unwrap(), server.spawn_handler(lobby).unwrap())
}

struct Client {
    stream: BufReader<TcpStream>,
    chat: Vec<String>,
    tick: u64,
    /// Each player's cell in the latest view.
    view: HashMap<String, String>,
    /// Everyone who was in any view.
    seen: BTreeSet<String>,
    latest_view: String,
}

impl Client {
    fn new(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(AGES)).unwrap();
        let mut client = Self {
            stream: BufReader::new(stream),
            chat: Vec::new(),
            tick: 0,
            view: HashMap::new(),
            seen: BTreeSet::new(),
            latest_view: String::new(),
        };
        assert_eq!(client.receive().unwrap(), "ok hello, try help");
        client
    }

    fn ask(&mut self, line: &str) -> String {
        self.stream.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
        let mut answer = None;
        self.read_until(|_, line| {
            answer = line;
            answer.is_some()
        });
        answer.unwrap()
    }

    /// Asks until the database is there to answer.
    fn insist(&mut self, line: &str) -> String {
        (0..30).map(|_| self.ask(line)).find(|answer| answer != UNAVAILABLE).expect("an answer")
    }

    #[track_caller]
    fn expect(&mut self, dialogue: &[(&str, &str)]) {
        for (line, answer) in dialogue {
            assert_eq!(self.ask(line), *answer, "after {line}");
        }
    }

    fn wait_for(&mut self, condition: impl Fn(&Self) -> bool) {
        if !condition(self) {
            self.read_until(|client, answer| {
                assert_eq!(answer, None);
                condition(client)
            });
        }
    }

    /// Has a deadline of its own, since the world's views keep the socket's from running out.
    fn read_until(&mut self, mut done: impl FnMut(&Self, Option<String>) -> bool) {
        let start = std::time::Instant::now();
        while let answer = self.receive()
            && !done(self, answer)
        {
            assert!(start.elapsed() < AGES, "the awaited line never came");
        }
    }

    /// Reads a line, and returns it if it is an answer.
    fn receive(&mut self) -> Option<String> {
        let line = (&mut self.stream).lines().next().expect("the lobby closed on us").unwrap();
        match line.split_once(' ') {
            Some(("chat", text)) => self.chat.push(text.into()),
            Some(("world", view)) => self.watch(view),
            _ if line == "ping" => {}
            _ => return Some(line),
        }
        None
    }

    fn watch(&mut self, view: &str) {
        let (tick, players) = view.split_once(' ').unwrap();
        let tick = tick.parse().unwrap();
        assert!(std::mem::replace(&mut self.tick, tick) < tick, "time ran backwards");
        if players != self.latest_view {
            let players_at = players.split(' ').map(|player| player.split_once(':').unwrap());
            self.view = players_at.map(|(name, cell)| (name.into(), cell.into())).collect();
            self.seen.extend(self.view.keys().cloned());
            self.latest_view = players.into();
        }
    }
}
