//! What a loan starts with on MariaDB and MySQL.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use millpond_db::mysql::consts::CapabilityFlags;
use millpond_db::mysql::prelude::{FromRow, Queryable};
use millpond_db::mysql::{self, ChangeUserOpts, Conn, Opts, OptsBuilder, TxOpts, params};
use millpond_db::{MySql, MySqlConnection, Pool};

use crate::database::{Database, single};
use crate::faults::follow_failover;
use crate::mysql_server::{MySqlServer, PASSWORD, url};
use crate::watch::{AGES, eventually, log, ms};

const LATIN1_SERVER: [&str; 2] = ["--character-set-server=latin1", "--secure-file-priv="];
/// SQL after which the reset is `COM_RESET_CONNECTION`, and SQL after which it is `COM_CHANGE_USER`.
const EACH_KIND_OF_RESET: [&str; 2] = ["SELECT 1", "DO 1"];

pub fn every_loan_has_the_variables_of_a_fresh_connection<const IS_MARIADB: bool>() {
    let server = MySqlServer::<IS_MARIADB>::with_options(&[
        LATIN1_SERVER[0],
        "--sql-mode=ANSI_QUOTES,NO_BACKSLASH_ESCAPES",
        "--default-time-zone=+05:45",
        "--transaction-isolation=READ-COMMITTED",
        "--autocommit=0",
        "--interactive-timeout=777",
    ]);
    log();
    server.run("CREATE USER boss; GRANT ALL ON *.* TO boss");
    server.run("CREATE USER capped WITH MAX_USER_CONNECTIONS 50; GRANT ALL ON game.* TO capped");
    if IS_MARIADB {
        server.run("ALTER USER game WITH MAX_STATEMENT_TIME 99.5");
    }
    let game = || OptsBuilder::from_opts(Opts::from_url(&url(server.address())).unwrap());
    let capabilities = CapabilityFlags::CLIENT_INTERACTIVE | CapabilityFlags::CLIENT_IGNORE_SPACE;
    let logins = [
        game(),
        game().db_name(None::<String>),
        game().additional_capabilities(capabilities),
        game().user(Some("boss")).pass(None::<String>),
        game().user(Some("capped")).pass(None::<String>),
        game().init(vec!["SET time_zone = '-02:00'", "USE other"]),
    ];
    for init_connect in [
        "",
        "SET sql_select_limit = 1, time_zone = ''+02:00'', @greeted = 2",
        "SET NAMES utf8mb4 COLLATE utf8mb4_bin; SET time_zone = ''+01:00'', @greeted = 1;",
        "SET autocommit = 1, sql_mode = ''TRADITIONAL'', character_set_results = NULL -- why",
    ] {
        server.run(&format!("SET GLOBAL init_connect = '{init_connect}'"));
        for (number, login) in logins.iter().enumerate() {
            let opts = Opts::from(login.clone().prefer_socket(false));
            let fresh = session(&mut Conn::new(opts.clone()).unwrap());
            let pool = single(MySql::from(opts)).check_after(Duration::ZERO).build().unwrap();
            assert_same(&session(&mut *pool.get().unwrap()), &fresh, "the first loan");
            // The first reset of each kind is measured, and the later ones repeat it.
            for sql in EACH_KIND_OF_RESET.repeat(3) {
                let case = format!("login {number}, {init_connect:?}, {sql}");
                pool.get().unwrap().query_drop(sql).unwrap();
                assert_same(&session(&mut *pool.get().unwrap()), &fresh, &case);
                assert_eq!(pool.stats().opened, 1, "{case}: {}", log());
            }
        }
    }
}

pub fn no_variable_that_a_borrower_can_set_reaches_the_next<const IS_MARIADB: bool>() {
    let server = MySqlServer::<IS_MARIADB>::new();
    server.run("GRANT ALL ON *.* TO game");
    let pool = single(MySql::new(&url(server.address())).unwrap()).build().unwrap();
    let fresh = session(&mut *pool.get().unwrap());
    let mut changed = 0;
    // MariaDB lists these among a session's variables, but they are those of its replication.
    let shared = ["max_relay_log_size", "sql_slave_skip_counter"];
    for (name, value) in fresh.iter().filter(|(name, _)| !shared.contains(&name.as_str())) {
        let other = match (&**value, value.parse::<u64>()) {
            ("ON", _) => "OFF".into(),
            ("OFF", _) => "ON".into(),
            (_, Ok(number)) => if number > 1 { number / 2 } else { number + 1 }.to_string(),
            _ => "''".into(),
        };
        let set = format!("SET SESSION {name} = {other}");
        if pool.get().unwrap().query_drop(&set).is_ok() {
            changed += 1;
            assert_same(&session(&mut *pool.get().unwrap()), &fresh, &set);
        }
    }
    assert!(changed > 100, "{changed}");
}

pub fn loaded_text_is_stored_as_it_is_on_a_latin1_server<const IS_MARIADB: bool>() {
    let server = MySqlServer::<IS_MARIADB>::with_options(&LATIN1_SERVER);
    server.run("CREATE TABLE game.words (word TEXT); GRANT FILE ON *.* TO game");
    fs::write(server.path("words"), "café\n").unwrap();
    let pool = single(MySql::new(&url(server.address())).unwrap()).build().unwrap();
    for sql in EACH_KIND_OF_RESET.repeat(2) {
        pool.get().unwrap().query_drop(sql).unwrap();
        let load = format!("LOAD DATA INFILE '{}' INTO TABLE words", server.path("words"));
        pool.get().unwrap().query_drop(load).unwrap();
    }
    let words: Vec<String> = pool.get().unwrap().query("SELECT word FROM words").unwrap();
    assert_eq!(words, ["café"; 4]);
}

pub fn loans_follow_a_change_of_the_servers_defaults<const IS_MARIADB: bool>() {
    let server = MySqlServer::<IS_MARIADB>::with_options(&LATIN1_SERVER);
    server.run("SET GLOBAL init_connect = 'CREATE TEMPORARY TABLE greeting SELECT 1'");
    let manager = MySql::new(&url(server.address())).unwrap();
    let pool = single(manager).check_after(Duration::ZERO).build().unwrap();
    let ask = |sql| value::<String>(&mut *pool.get().unwrap(), sql);
    server.run("SET GLOBAL time_zone = '+04:00'");
    (0..3).for_each(|_| assert_eq!(ask("SELECT * FROM greeting"), "1"));
    assert_eq!(ask("SELECT @@time_zone"), "+04:00");
    server.run("SET GLOBAL init_connect = 'SET @greeting = 2'");
    (0..3).for_each(|_| assert_eq!(ask("SELECT @greeting"), "2"));

    server.run("SET GLOBAL init_connect = ''");
    server.run("ALTER DATABASE game CHARACTER SET latin1");
    (0..3).for_each(|_| assert_eq!(ask("SELECT @@character_set_database"), "latin1"));
    server.run("ALTER DATABASE game CHARACTER SET utf8mb4");
    // On MySQL this takes effect with the next reset.
    drop(pool.get().unwrap());
    (0..3).for_each(|_| assert_eq!(ask("SELECT @@character_set_database"), "utf8mb4"));
}

pub fn statement_from_another_loan_is_an_error<const IS_MARIADB: bool>() {
    let (mut server, relay, manager) = MySqlServer::<IS_MARIADB>::behind_relay();
    server.run("CREATE TABLE game.notes (note INT); INSERT INTO game.notes VALUES (1)");
    let pool = Pool::builder(manager).size(2).timeout(AGES).build().unwrap();
    let (select, delete) =
        ("SELECT note FROM notes WHERE note = ?", "DELETE FROM notes WHERE note = ?");
    let (mut first, mut second) = (pool.get().unwrap(), pool.get().unwrap());
    let foreign = first.prep(select).unwrap();
    let misuse = |db: &mut MySqlConnection| {
        let own = db.prep(delete).unwrap();
        let mut results = vec![db.exec_drop(&foreign, (1,)), db.exec_batch(&foreign, [(1,)])];
        let mut transaction = db.start_transaction(TxOpts::default()).unwrap();
        results.push(transaction.exec_drop(&foreign, (1,)));
        transaction.exec_drop(&own, (2,)).unwrap();
        transaction.commit().unwrap();
        assert_eq!(value::<u8>(db, "SELECT COUNT(*) FROM notes"), 1);
        for result in results {
            assert!(matches!(result, Err(mysql::Error::MySqlError(error)) if error.code == 1243));
        }
        db.close(foreign.clone()).unwrap();
        db.exec_drop(&own, (2,)).unwrap();
    };
    misuse(&mut second);
    assert_eq!(first.exec_first(&foreign, (1,)).unwrap(), Some(1));
    drop(first);
    misuse(&mut pool.get().unwrap());
    drop(second);

    // A statement with neither parameters nor columns is known only by its ids.
    for sql in EACH_KIND_OF_RESET.repeat(2) {
        let _other = pool.get().unwrap();
        let mut db = pool.get().unwrap();
        let bare = db.prep("UPDATE notes SET note = note").unwrap();
        db.query_drop(sql).unwrap();
        drop(db);
        let mut db = pool.get().unwrap();
        db.prep("DELETE FROM notes").unwrap();
        assert!(db.exec_drop(&bare, ()).is_err());
    }

    // A server that has started again hands out the same ids for connections and statements.
    server.kill();
    server.start();
    relay.point_to(server.address());
    thread::sleep(ms(500));
    [pool.get().unwrap(), pool.get().unwrap()].iter_mut().for_each(|db| misuse(db));
}

pub fn statements_stay_good_within_their_loan_and_with_resets_off<const IS_MARIADB: bool>() {
    let server = MySqlServer::<IS_MARIADB>::new();
    for cache_size in [0, 3] {
        let url = format!("{}?stmt_cache_size={cache_size}", url(server.address()));
        let pool = single(MySql::new(&url).unwrap()).reset(false).build().unwrap();
        let named = pool.get().unwrap().prep("SELECT CONCAT(:a, :a)").unwrap();
        let bare = pool.get().unwrap().prep("DO 1").unwrap();
        let mut db = pool.get().unwrap();
        for number in 0..10 {
            assert_eq!(db.exec_first("SELECT ?", (number,)).unwrap(), Some(number));
            let sum = db.exec_first(&named, params! { "a" => number });
            assert_eq!(sum.unwrap(), Some(format!("{number}{number}")));
            db.exec_drop(&bare, ()).unwrap();
        }
    }
}

pub fn nothing_passes_to_the_next_borrower_even_after_a_panic<const IS_MARIADB: bool>() {
    let (server, _relay, manager) = MySqlServer::<IS_MARIADB>::behind_relay();
    server.run("CREATE TABLE game.notes (note INT) ENGINE InnoDB");
    server.run("CREATE TABLE game.locked (note INT)");
    server.run(
        "CREATE FUNCTION game.latin() RETURNS INT NO SQL
         BEGIN SET character_set_results = latin1; RETURN 1; END",
    );
    server.run("CREATE ROLE boss");
    server.run("GRANT boss TO game");
    let manager = manager.init("SET time_zone = '+03:00';").init("SET @ours = 7 -- a comment");
    let pool = single(manager.init("SET @also = 8")).build().unwrap();
    // What a borrower does, a query that shows it, and what the next borrower must see.
    let cases = [
        ("BEGIN; INSERT INTO notes VALUES (1)", "SELECT COUNT(*) FROM notes", "0"),
        ("SET autocommit = 0", "SELECT @@autocommit", "1"),
        ("SET @theirs = 1", "SELECT @theirs IS NULL", "1"),
        ("SET sql_select_limit = 1", "SELECT @@sql_select_limit > 1", "1"),
        ("DO GET_LOCK('door', 0)", "SELECT IS_FREE_LOCK('door')", "1"),
        ("LOCK TABLES locked WRITE", "SELECT COUNT(*) FROM notes", "0"),
        ("CREATE TEMPORARY TABLE notes SELECT 1 AS note", "SELECT COUNT(*) FROM notes", "0"),
        ("SET NAMES latin1", "SELECT @@character_set_client", "utf8mb4"),
        ("SET NAMES latin1", "SELECT @@character_set_results", "utf8mb4"),
        ("SELECT @theirs := 1", "SELECT @theirs IS NULL", "1"),
        ("SELECT @ours := 0", "SELECT @ours", "7"),
        ("SELECT GET_LOCK('door', 0)", "SELECT IS_FREE_LOCK('door')", "1"),
        ("SELECT LAST_INSERT_ID(5)", "SELECT LAST_INSERT_ID()", "0"),
        ("SELECT latin()", "SELECT @@character_set_results", "utf8mb4"),
        ("SELECT 1; USE other", "SELECT DATABASE()", "game"),
        ("/* SELECT */ use other", "SELECT DATABASE()", "game"),
        ("USE other", "SELECT DATABASE()", "game"),
        ("SET ROLE boss", "SELECT COALESCE(CURRENT_ROLE(), 'NONE')", "NONE"),
        ("DO LAST_INSERT_ID(5)", "SELECT LAST_INSERT_ID()", "0"),
        ("SET time_zone = '+09:00'", "SELECT @@time_zone", "+03:00"),
        ("SET @ours = 0, @also = 0", "SELECT @ours + @also", "15"),
    ];
    for (mess, query, clean) in cases {
        for panics in [false, true] {
            let mut db = pool.get().unwrap();
            let id = db.connection_id();
            db.query_drop(mess).unwrap();
            assert_ne!(db.query_first(query).ok().flatten(), Some(clean.to_string()), "{mess}");
            let give_back = move || {
                let _db = db;
                assert!(!panics, "the borrower fails");
            };
            assert_eq!(thread::scope(|scope| scope.spawn(give_back).join()).is_err(), panics);
            let mut db = pool.get().unwrap();
            assert_eq!(db.connection_id() != id, panics);
            // The server ends a closed session, and frees its locks, in its own time.
            let old =
                format!("SELECT COUNT(*) FROM information_schema.processlist WHERE id = {id}");
            eventually(|| !panics || server.value::<u8>(&old) == 0);
            assert_eq!(value::<String>(&mut *db, query), clean, "after {mess}");
        }
    }
}

pub fn another_login_or_a_first_database_does_not_pass_either<const IS_MARIADB: bool>() {
    let (server, relay, _) = MySqlServer::<IS_MARIADB>::behind_relay();
    server.run("CREATE USER guest IDENTIFIED BY 'guest'");
    server.run("GRANT ALL ON other.* TO guest");
    let no_database = format!("mysql://game:{PASSWORD}@{}", relay.address);
    let pool = single(MySql::new(&no_database).unwrap()).build().unwrap();
    let identity = || {
        let mut db = pool.get().unwrap();
        value::<(u32, String, Option<String>)>(
            &mut *db,
            "SELECT CONNECTION_ID(), CURRENT_USER(), DATABASE()",
        )
    };
    let before = identity();
    pool.get().unwrap().query_drop("USE other").unwrap();
    assert_eq!(identity(), before);
    pool.get().unwrap().select_db("other").unwrap();
    assert_eq!(identity(), before);
    let guest = ChangeUserOpts::new().with_user(Some("guest".into()));
    pool.get().unwrap().change_user(guest.with_pass(Some("guest".into()))).unwrap();
    assert_eq!(identity(), before);
}

pub fn default_role_is_restored<const IS_MARIADB: bool>() {
    let (server, _relay, manager) = MySqlServer::<IS_MARIADB>::behind_relay();
    server.run("CREATE ROLE `odd``name`");
    server.run("GRANT `odd``name` TO game");
    server.run(&format!(
        "SET DEFAULT ROLE `odd``name` {} game",
        if IS_MARIADB { "FOR" } else { "TO" }
    ));
    let pool = single(manager).build().unwrap();
    let role = || value::<String>(&mut *pool.get().unwrap(), "SELECT CURRENT_ROLE()");
    let fresh = role();
    assert!(fresh.contains("odd`"), "{fresh}");
    assert_eq!(role(), fresh);
    pool.get().unwrap().query_drop("SET ROLE NONE").unwrap();
    assert_eq!(role(), fresh);
    assert_eq!(pool.stats().opened, 1);
}

pub fn reset_after_one_query_takes_one_round_trip_on_mariadb_and_two_on_mysql<
    const IS_MARIADB: bool,
>() {
    let (server, relay, manager) = MySqlServer::<IS_MARIADB>::behind_relay();
    // Where the database's character set is not the server's, MariaDB needs the second too.
    let collation: String = server.value("SELECT @@collation_server");
    server.run(&format!("ALTER DATABASE game COLLATE {collation}"));
    let pool = single(manager).check_after(Duration::MAX).build().unwrap();
    drop(pool.get().unwrap());
    let before = relay.requests();
    (0..10).for_each(|_| assert_eq!(value::<u8>(&mut *pool.get().unwrap(), "select 1;"), 1));
    assert_eq!(relay.requests() - before, if IS_MARIADB { 20 } else { 30 });
}

/// Aurora demotes a writer by restarting it with this variable, and leaves `read_only` off.
pub fn writer_that_is_demoted_with_innodb_read_only_is_left<const IS_MARIADB: bool>() {
    follow_failover(|old: &mut MySqlServer<IS_MARIADB>| {
        old.restart_with("--innodb-read-only");
        assert!(["0", "OFF"].contains(&&*old.value::<String>("SELECT @@read_only")));
    });
}

/// All of a session's variables that do not change by themselves, and what else a login sets.
fn session(db: &mut impl Queryable) -> BTreeMap<String, String> {
    let rest = "SELECT CONCAT_WS(' ', @greeted, DATABASE(), CURRENT_USER(), CURRENT_ROLE(), \
        @@sql_select_limit) LIMIT 1";
    let rest = value(db, rest);
    db.query_drop("SET sql_select_limit = 10000").unwrap();
    let mut all: BTreeMap<String, String> =
        db.query("SHOW SESSION VARIABLES").unwrap().into_iter().collect();
    all.insert("the rest".into(), rest);
    for name in ["timestamp", "pseudo_thread_id", "rand_seed1", "rand_seed2", "statement_id"] {
        all.remove(name);
    }
    all
}

#[track_caller]
fn assert_same(now: &BTreeMap<String, String>, fresh: &BTreeMap<String, String>, case: &str) {
    let differences = fresh.iter().map(|(name, value)| (name, value, now.get(name)));
    let differences = Vec::from_iter(differences.filter(|&(_, fresh, now)| now != Some(fresh)));
    assert!(differences.is_empty(), "{case}: {differences:?}");
}

#[track_caller]
fn value<T: FromRow>(db: &mut impl Queryable, sql: &str) -> T {
    db.query_first(sql).unwrap().expect("a row")
}
