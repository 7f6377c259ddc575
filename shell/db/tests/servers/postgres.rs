//! What a loan starts with on PostgreSQL, and what is special to its driver.

use std::io::Write;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use millpond_db::Postgres;
use millpond_db::postgres::error::SqlState;
use millpond_db::postgres::fallible_iterator::FallibleIterator;
use millpond_db::postgres::types::Kind;
use millpond_db::postgres::{Client, NoTls};

use crate::certificates::Certificates;
use crate::connecting::tls_version;
use crate::database::{Database, Sql, single};
use crate::postgres_server::PostgreSql;
use crate::watch::{AGES, eventually, ms};

pub fn every_loan_has_the_settings_of_a_fresh_connection() {
    let server = PostgreSql::new();
    server.run(
        "CREATE ROLE player; GRANT player TO game; ALTER ROLE game SET role = player;
         ALTER ROLE game SET timezone = 'Asia/Kathmandu'; ALTER DATABASE game SET datestyle = German",
    );
    let url =
        PostgreSql::url(server.address()) + "?application_name=a%20b&options=-cwork_mem%3D7MB";
    let fresh = settings(&mut Client::connect(&url, NoTls).unwrap());
    let pool = single(Postgres::new(&url).unwrap()).build().unwrap();
    let mut changed = 0;
    for (name, value) in &fresh {
        let other = match (&**value, value.parse::<u64>()) {
            ("on", _) => "off".into(),
            ("off", _) => "on".into(),
            ("0", _) => "60000".into(),
            (_, Ok(number)) => (number + 1).to_string(),
            _ => "''".into(),
        };
        let set = format!("SET {name} = {other}");
        if pool.get().unwrap().batch_execute(&set).is_ok() {
            changed += 1;
            assert_eq!(settings(&mut pool.get().unwrap()), fresh, "{set}");
        }
    }
    assert!(changed > 100, "{changed}");
    assert_eq!(pool.stats().opened, 1);
    assert!(!server.log().contains("no transaction in progress"));
}

pub fn nothing_passes_to_the_next_borrower_even_after_a_panic() {
    let (server, _relay, manager) = PostgreSql::behind_relay();
    server.run(
        "CREATE ROLE boss; GRANT boss TO game; SET ROLE game; CREATE TABLE notes (note serial)",
    );
    let manager = manager.init("SET timezone = 'Asia/Tokyo';").init("SET my.own = 7 -- a comment");
    let pool = single(manager.init("PREPARE ours AS SELECT 8")).build().unwrap();
    let count = "SELECT count(*) FROM notes";
    // What a borrower does, a query that shows it, and what the next borrower must see.
    let cases = [
        ("BEGIN; INSERT INTO notes VALUES (1)", count, Some("0")),
        ("BEGIN; SELECT 1 / 0", count, Some("0")),
        ("CREATE TEMP TABLE notes AS SELECT 1", count, Some("0")),
        ("SET search_path = nowhere", count, Some("0")),
        ("SET ROLE boss", "SELECT current_user", Some("game")),
        ("SET timezone = 'UTC'", "SHOW timezone", Some("Asia/Tokyo")),
        ("SET my.own = 0", "SHOW my.own", Some("7")),
        ("SET client_encoding = LATIN1", "SHOW client_encoding", Some("UTF8")),
        ("SET default_transaction_read_only = on", "SHOW transaction_read_only", Some("off")),
        ("SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)", Some("f")),
        ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()", Some("0")),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", "SELECT count(*) FROM pg_cursors", Some("0")),
        ("PREPARE \"Theirs\" AS SELECT 1", "EXECUTE \"Theirs\"", None),
        ("DEALLOCATE ours", "EXECUTE ours", Some("8")),
        ("SELECT nextval('notes_note_seq')", "SELECT lastval()", None),
    ];
    for (mess, query, clean) in cases {
        for panics in [false, true] {
            let mut db = pool.get().unwrap();
            let id = db.value("SELECT pg_backend_pid()");
            let _ = db.ask(mess);
            assert_ne!(db.ask(query).ok().flatten().as_deref(), clean, "{mess}");
            let _ = db.ask(mess);
            let give_back = move || {
                let _db = db;
                assert!(!panics, "the borrower fails");
            };
            assert_eq!(thread::scope(|scope| scope.spawn(give_back).join()).is_err(), panics);
            let mut db = pool.get().unwrap();
            assert_eq!(db.value("SELECT pg_backend_pid()") != id, panics, "{mess}");
            assert_eq!(db.ask(query).ok().flatten().as_deref(), clean, "after {mess}");
        }
    }

    let random_after_seed = || {
        pool.get().unwrap().batch_execute("SELECT setseed(0); LISTEN news; NOTIFY news").unwrap();
        let mut db = pool.get().unwrap();
        assert!(db.notifications().is_empty());
        db.value("SELECT random()")
    };
    assert_ne!(random_after_seed(), random_after_seed());
}

pub fn statement_from_another_loan_is_an_error() {
    let (_server, _relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager).size(2).build().unwrap();
    let (mut first, second) = (pool.get().unwrap(), pool.get().unwrap());
    let foreign = first.prepare("SELECT 1").unwrap();
    assert_eq!(first.execute(&foreign, &[]).unwrap(), 1);
    drop(first);
    for mut db in [second, pool.get().unwrap()] {
        let _own = db.prepare("SELECT 2").unwrap();
        let error = db.execute(&foreign, &[]).unwrap_err();
        assert_eq!(error.code(), Some(&SqlState::INVALID_SQL_STATEMENT_NAME));
    }
}

pub fn own_types_work_on_every_loan_as_they_are_now() {
    let (server, _relay, manager) = PostgreSql::behind_relay();
    server.run("CREATE TYPE suit AS ENUM ('first'); CREATE TYPE card AS (suit suit)");
    let pool = single(manager).build().unwrap();
    for count in 1..4 {
        let statement = pool.get().unwrap().prepare("SELECT NULL::suit, NULL::card").unwrap();
        let kind = statement.columns()[0].type_().kind();
        assert!(matches!(kind, Kind::Enum(labels) if labels.len() == count), "{kind:?}");
        server.run(&format!("ALTER TYPE suit ADD VALUE '{count}'"));
    }
    assert_eq!(pool.stats().opened, 1);
}

pub fn loans_follow_a_change_of_the_roles_defaults_and_a_login_trigger() {
    let (server, _relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager).check_after(Duration::ZERO).build().unwrap();
    let ask = |sql| pool.get().unwrap().value(sql);
    server.run("ALTER ROLE game SET work_mem = '9MB'");
    (0..3).for_each(|_| assert_eq!(ask("SHOW work_mem"), "9MB"));
    assert_eq!(pool.stats().opened, 2);
    server.run(
        "CREATE FUNCTION greet() RETURNS event_trigger LANGUAGE plpgsql
             AS 'BEGIN SET my.greeting = hello; END';
         CREATE EVENT TRIGGER greet ON login EXECUTE FUNCTION greet()",
    );
    (0..3).for_each(|_| assert_eq!(ask("SHOW my.greeting"), "hello"));
}

pub fn reset_takes_one_round_trip() {
    let (_server, relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager).check_after(Duration::MAX).build().unwrap();
    let before = relay.requests();
    (0..10).for_each(|_| assert_eq!(pool.get().unwrap().value("SELECT 1"), "1"));
    assert_eq!(relay.requests() - before, 20);
}

pub fn timeout_counts_only_silence_while_an_answer_is_due() {
    let (_server, _relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager.timeout(ms(1500))).build().unwrap();
    let mut db = pool.get().unwrap();
    db.batch_execute("CREATE TEMP TABLE notes (note int); LISTEN news").unwrap();
    let mut copy = db.copy_in("COPY notes FROM STDIN").unwrap();
    thread::sleep(ms(2000));
    copy.write_all(b"1\n").unwrap();
    assert_eq!(copy.finish().unwrap(), 1);
    assert!(db.notifications().timeout_iter(ms(2000)).next().unwrap().is_none());
    // The statement of this query is closed by a request that is sent together with the next.
    assert_eq!(db.query("SELECT * FROM notes", &[]).unwrap().len(), 1);
    let error = db.ask("SELECT pg_sleep(30)").unwrap_err();
    assert!(error.contains("TimedOut"), "{error}");
    assert!(db.is_closed());
}

/// After a copy that fails at its start, the driver gives each answer to the wrong request.
pub fn connection_that_a_failed_copy_has_put_out_of_step_is_not_lent_again() {
    let (_server, _relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager).check_after(Duration::MAX).build().unwrap();
    for number in 0..20 {
        let mut db = pool.get().unwrap();
        let copy = db.prepare("COPY missing FROM STDIN").unwrap();
        assert!(db.copy_in(&copy).is_err());
        drop(db);
        assert_eq!(pool.get().unwrap().value(&format!("SELECT {number}")), number.to_string());
    }
}

pub fn running_query_can_be_cancelled() {
    let (_server, _relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager.timeout(AGES)).build().unwrap();
    let mut db = pool.get().unwrap();
    let cancel = db.canceller();
    thread::scope(|scope| {
        let query = scope.spawn(|| db.batch_execute("SELECT pg_sleep(50)"));
        eventually(|| query.is_finished() || cancel().map(|()| thread::sleep(ms(200))).is_err());
        assert_eq!(query.join().unwrap().unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    });
}

pub fn list_of_hosts_leads_to_the_one_that_takes_writes() {
    let (standby, primary) = (PostgreSql::new(), PostgreSql::new());
    standby.make_read_only();
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let places = [mute.local_addr().unwrap(), standby.address(), primary.address()];
    let [hosts, ports] =
        [places.map(|place| place.to_string()), places.map(|place| place.port().to_string())];
    for url in [
        PostgreSql::url(hosts.join(",")) + "?",
        PostgreSql::url("") + "?host=127.0.0.1,127.0.0.1,127.0.0.1&port=" + &ports.join(","),
    ] {
        let manager = Postgres::new(&(url + "&target_session_attrs=read-write")).unwrap();
        let pool = single(manager.timeout(10 * AGES)).build().unwrap();
        assert_eq!(pool.get().unwrap().value("SHOW port"), ports[2]);
    }
}

pub fn libpqs_other_parameters_of_tls_are_honoured() {
    let certificates = Certificates::new();
    let server = PostgreSql::launch_with_tls(&certificates);
    let (port, authority) = (server.address().port(), certificates.path("ca.pem"));
    for (host, query) in [
        ("127.0.0.1", String::new()),
        ("127.0.0.1", "sslnegotiation=direct".into()),
        ("127.0.0.1", "channel_binding=require".into()),
        ("127.0.0.1", format!("sslmode=verify-ca&sslrootcert={authority}")),
        ("db.test", format!("hostaddr=127.0.0.1&sslrootcert={authority}")),
    ] {
        let url = format!("{}?{query}", PostgreSql::url(format!("{host}:{port}")));
        assert_ne!(tls_version::<PostgreSql>(&url).unwrap(), "", "{query}");
    }
}

pub fn pool_can_be_dropped_inside_an_async_runtime() {
    let (server, _relay, manager) = PostgreSql::behind_relay();
    let pool = single(manager).build().unwrap();
    assert_eq!(server.sessions(), 1);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async { drop(pool) });
    eventually(|| server.sessions() == 0);
}

fn settings(db: &mut Client) -> Vec<(String, String)> {
    let query =
        "SELECT name, setting FROM pg_settings UNION SELECT 'role', current_user ORDER BY 1";
    db.query(query, &[]).unwrap().iter().map(|row| (row.get(0), row.get(1))).collect()
}
