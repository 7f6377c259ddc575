//! The faults that database pools are known for, each ruled out on every server.

use std::thread;
use std::time::{Duration, Instant};

use millpond_db::{Error, Guard, Pool};

use crate::database::{Database, Sql, SqlManager, single};
use crate::mysql_server::PASSWORD;
use crate::watch::{AGES, eventually, log, ms};

pub fn checkout_fails_by_its_deadline_on_a_frozen_link_and_the_pool_recovers<D: Database>() {
    let (_server, relay, manager) = D::behind_relay();
    // The driver would wait for an hour, so only the pool can end these waits.
    let manager = manager.with_timeout(Duration::from_secs(3600));
    let pool = Pool::builder(manager).size(2).timeout(ms(6000)).build().unwrap();
    relay.freeze();
    thread::sleep(ms(500));
    // Long enough to meet both a check and a connect that hang.
    for _ in 0..6 {
        let start = Instant::now();
        let error = pool.get_timeout(ms(600)).unwrap_err();
        assert!((ms(600)..ms(2600)).contains(&start.elapsed()), "{:?}", start.elapsed());
        assert!(error.to_string().contains("did not answer"), "{error}");
    }
    relay.admit_new_links();
    assert_eq!(pool.get_timeout(AGES).unwrap().value("SELECT 1"), "1");
}

pub fn reset_on_a_frozen_link_ends_by_the_managers_timeout<D: Database>() {
    let (_server, relay, manager) = D::behind_relay();
    let pool = single(manager.with_timeout(ms(2000))).build().unwrap();
    let db = pool.get().unwrap();
    relay.freeze();
    let start = Instant::now();
    drop(db);
    assert!(start.elapsed() < AGES / 4, "{:?}", start.elapsed());
    relay.admit_new_links();
    assert_eq!(pool.get().unwrap().value("SELECT 1"), "1");
    assert!(pool.stats().opened > 1);
}

pub fn ten_waiters_that_each_cut_the_only_connection_are_all_served<D: Database>() {
    let (_server, relay, manager) = D::behind_relay();
    let pool = single(manager).build().unwrap();
    let held = pool.get().unwrap();
    let break_one = || {
        let mut db = pool.get().unwrap();
        assert_eq!(db.value("SELECT 1"), "1");
        relay.cut();
        assert!(db.ask("SELECT 1").is_err());
    };
    thread::scope(|scope| {
        (0..10).for_each(|_| drop(scope.spawn(break_one)));
        eventually(|| pool.stats().waiting == 10);
        drop(held);
    });
    assert!(pool.stats().opened >= 10);
}

pub fn session_is_kept_when_resets_are_off<D: Database>() {
    let (_server, _relay, manager) = D::behind_relay();
    let pool = single(manager).reset(false).build().unwrap();
    pool.get().unwrap().ask("CREATE TEMPORARY TABLE kept AS SELECT 4 AS note").unwrap();
    assert_eq!(pool.get().unwrap().value("SELECT note FROM kept"), "4");
}

pub fn late_answer_never_reaches_the_next_borrower<D: Database>() {
    let (_server, relay, _) = D::behind_relay();
    for reset in [true, false] {
        let manager = D::Manager::from_url(&D::url(relay.address)).unwrap().with_timeout(ms(1500));
        let pool = single(manager).reset(reset).check_after(Duration::MAX).build().unwrap();
        let mut db = pool.get().unwrap();
        relay.freeze();
        // The answer is a bare OK, which looks just like the answer to a reset.
        assert!(db.ask("COMMIT").is_err());
        relay.thaw();
        drop(db);
        assert_eq!(pool.get().unwrap().value("SELECT 2"), "2");
    }
}

pub fn checkouts_work_after_the_database_times_a_connection_out<D: Database>() {
    let (server, _relay, manager) = D::behind_relay();
    let manager = manager.with_init(D::Manager::CLOSE_WHEN_IDLE_FOR_A_SECOND);
    let pool = Pool::builder(manager).timeout(AGES).build().unwrap();
    eventually(|| server.sessions() == 0);
    assert_eq!(pool.get().unwrap().value("SELECT 1"), "1");
}

pub fn checkouts_work_after_a_restart<D: Database>() {
    let (mut server, relay, manager) = D::behind_relay();
    let pool = Pool::builder(manager).size(4).timeout(AGES).build().unwrap();
    server.crash();
    eventually(|| matches!(pool.get_timeout(ms(50)), Err(Error::TimedOut { cause: Some(_), .. })));
    server.recover();
    relay.point_to(server.address());
    let mut all: Vec<_> = (0..4).map(|_| pool.get().unwrap()).collect();
    assert!(all.iter_mut().all(|db| db.value("SELECT 1") == "1"));
}

pub fn checkouts_follow_a_failover_while_the_old_primary_still_answers<D: Database>() {
    follow_failover(|old: &mut D| old.make_read_only());
}

/// Demotes a server, and has the address move a while later, as a name in DNS does.
pub fn follow_failover<D: Database>(demote: fn(&mut D)) {
    let ((mut old, relay, manager), new) = (D::behind_relay(), D::launch());
    let pool = Pool::builder(manager).timeout(AGES).build().unwrap();
    let port = || pool.get().unwrap().value(D::Manager::PORT);
    demote(&mut old);
    relay.point_to(old.address());
    thread::sleep(ms(500));
    assert_eq!(port(), old.address().port().to_string(), "reads go on meanwhile");
    relay.point_to(new.address());
    let new_port = new.address().port().to_string();
    eventually(|| port() == new_port);
    thread::sleep(ms(500));
    pool.get().unwrap().ask("CREATE TABLE written (note INT)").unwrap();
}

pub fn start_fails_with_the_servers_own_message<D: Database>() {
    let (_server, relay, manager) = D::behind_relay();
    let url = D::url(relay.address);
    let managers = [
        D::Manager::from_url(&url.replace(PASSWORD, "guess")).unwrap(),
        manager.with_init("SELECT 1").with_init("SELEKT"),
        D::Manager::from_url(&format!("{url}s")).unwrap(),
    ];
    for (manager, message) in managers.into_iter().zip(D::Manager::MESSAGES) {
        let error = single(manager).build().unwrap_err();
        assert!(matches!(error, Error::Connect(_)), "{error}");
        assert!(error.to_string().contains(message), "{error}");
    }
}

pub fn password_is_in_no_error_log_or_debug_output<D: Database>() {
    log();
    let (server, relay, manager) = D::behind_relay();
    let mut output = format!("{manager:?}");
    let builder = single(manager);
    output += &format!("{builder:?}");
    let pool = builder.build().unwrap();
    let db = pool.get().unwrap();
    output += &format!("{pool:?} {db:?} {:?}", *db);

    server.run(D::Manager::CHANGE_PASSWORD);
    let refusals = || log().matches(D::Manager::MESSAGES[0]).count();
    let before = refusals();
    Guard::discard(db);
    eventually(|| refusals() > before);
    let second = single(D::Manager::from_url(&D::url(relay.address)).unwrap()).build();
    for error in [pool.get_timeout(ms(10)).unwrap_err(), second.unwrap_err()] {
        output += &format!("{error} {error:?}");
    }
    output += &log();
    assert!(!output.contains(PASSWORD), "{output}");
}
