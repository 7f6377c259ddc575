//! Deadlines and healing, while the database fails, hangs or panics.

use std::thread;
use std::time::{Duration, Instant};

use millpond_db::{Error, Guard};

use crate::fake::{Fake, Mode};
use crate::patient;
use crate::watch::{AGES, eventually, ms};

/// A timeout that is long enough to start in, and short enough to wait out.
const BRIEF: Duration = ms(2000);

#[test]
fn start_fails_with_the_first_error_after_one_attempt() {
    for (mode, cause) in [(Mode::Fails, "the fake says no"), (Mode::Panics, "panicked")] {
        let fake = Fake::default();
        fake.set(|database| database.connect.mode = mode);
        let error = patient(&fake).size(8).build().unwrap_err();
        assert!(matches!(error, Error::Connect(_)) && error.to_string().contains(cause), "{error}");
        assert_eq!(fake.database().connect.calls.len(), 1);
    }
}

#[test]
fn start_fails_by_its_deadline_when_the_connect_hangs() {
    let fake = Fake::default();
    fake.set(|database| database.connect.mode = Mode::Hangs);
    let error = patient(&fake).timeout(ms(50)).build().unwrap_err();
    assert!(error.to_string().contains("did not answer"), "{error}");
    eventually(|| {
        fake.set(|database| database.connect.mode = Mode::Works);
        fake.database().lives.len() == 1
    });
}

#[test]
fn calls_that_never_return_cannot_outlast_a_deadline_or_keep_their_slots() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1).timeout(BRIEF).check_after(Duration::ZERO).build().unwrap();
    fake.set(|database| {
        (database.check.mode, database.connect.mode) = (Mode::Vanishes, Mode::Vanishes);
    });
    while fake.database().connect.calls.len() < 2 {
        let error = pool.get_timeout(ms(100)).unwrap_err();
        assert!(matches!(error, Error::TimedOut { in_use: 0, .. }));
    }
    let error = pool.get_timeout(ms(100)).unwrap_err();
    assert!(error.to_string().ends_with("the database did not answer"), "{error}");

    fake.set(|database| (database.check.mode, database.connect.mode) = (Mode::Works, Mode::Works));
    assert!(pool.get_timeout(AGES).unwrap().number > 0);
}

#[test]
fn one_check_that_hangs_has_all_the_others_checked_at_once() {
    let fake = Fake::default();
    let pool = patient(&fake).size(20).timeout(BRIEF).check_after(Duration::ZERO).build().unwrap();
    eventually(|| pool.stats().idle == 20);
    fake.set(|database| database.check.mode = Mode::Vanishes);
    // One after another, they would take 10 s.
    assert!(pool.get_timeout(ms(8000)).unwrap().number >= 20);
}

#[test]
fn connect_that_was_given_up_on_cannot_overfill_the_pool() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1).timeout(BRIEF).build().unwrap();
    fake.set(|database| database.connect.mode = Mode::Hangs);
    Guard::discard(pool.get().unwrap());
    eventually(|| fake.database().connect.calls.len() == 3);
    fake.set(|database| database.connect.mode = Mode::Works);
    eventually(|| fake.database().opened == 3 && fake.database().open == 1);
    assert!(pool.get().unwrap().number > 0);
}

#[test]
fn pool_serves_others_while_a_reset_a_close_and_a_connect_hang() {
    let fake = Fake::default();
    let pool = patient(&fake).size(3..=4).build().unwrap();
    let [resetting, closing] = [pool.get().unwrap(), pool.get().unwrap()];
    fake.set(|database| {
        let steps = [&mut database.reset, &mut database.close, &mut database.connect];
        steps.into_iter().for_each(|step| step.mode = Mode::Hangs);
    });
    thread::scope(|scope| {
        scope.spawn(|| drop(resetting));
        Guard::discard(closing);
        eventually(|| fake.database().reset.calls.len() == 1);
        eventually(|| fake.database().close.calls.len() == 1);
        let served = pool.get().unwrap();
        eventually(|| pool.get_timeout(ms(10)).is_err() && fake.database().connect.calls.len() > 3);
        assert_eq!(pool.stats().in_use, 2);
        fake.set(|database| {
            let steps = [&mut database.reset, &mut database.close, &mut database.connect];
            steps.into_iter().for_each(|step| step.mode = Mode::Works);
        });
        drop(served);
    });
}

#[test]
fn ten_waiters_that_each_break_the_only_connection_are_all_served() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1).build().unwrap();
    let held = pool.get().unwrap();
    let break_one = || {
        let guard = pool.get().unwrap();
        fake.kill_connections();
        guard.number
    };
    let mut numbers: Vec<_> = thread::scope(|scope| {
        let waiters: Vec<_> = (0..10).map(|_| scope.spawn(break_one)).collect();
        eventually(|| pool.stats().waiting == 10);
        Guard::discard(held);
        waiters.into_iter().map(|waiter| waiter.join().unwrap()).collect()
    });
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(1..=10));
}

#[test]
fn after_one_connection_breaks_no_other_dead_one_is_lent() {
    let fake = Fake::default();
    let pool = patient(&fake).size(8).build().unwrap();
    fake.kill_connections();
    assert!(pool.get().unwrap().number < 8);
    let all: Vec<_> = (0..8).map(|_| pool.get().unwrap()).collect();
    assert!(all.iter().all(|guard| guard.number >= 8));
}

#[test]
fn busy_pool_without_resets_still_finds_its_dead_connections() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1).reset(false).check_after(ms(200)).build().unwrap();
    fake.kill_connections();
    eventually(|| pool.get().unwrap().number == 1);
}

#[test]
fn panic_in_a_check_or_a_reset_costs_only_that_connection() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1).check_after(Duration::ZERO).build().unwrap();
    fake.set(|database| (database.check.mode, database.reset.mode) = (Mode::Panics, Mode::Panics));
    let first = pool.get().unwrap().number;
    assert!(0 < first && first < pool.get().unwrap().number);
}

#[test]
fn checks_that_always_fail_cause_no_storm_of_connects() {
    let fake = Fake::default();
    let pool = patient(&fake).size(8).check_after(Duration::ZERO).build().unwrap();
    fake.set(|database| database.check.mode = Mode::Fails);
    drop(pool.get().unwrap());
    thread::sleep(ms(500));
    assert!(pool.stats().opened <= 24, "{pool:?}");
}

#[test]
fn reconnection_backs_off_reports_its_cause_and_heals_unasked() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1..=8).build().unwrap();
    fake.set(|database| database.connect.mode = Mode::Fails);
    Guard::discard(pool.get().unwrap());
    eventually(|| fake.database().connect.calls.len() >= 3);
    let start = Instant::now();
    while fake.database().connect.calls.len() < 6 {
        let error = pool.get_timeout(ms(1)).unwrap_err();
        assert_eq!(std::error::Error::source(&error).unwrap().to_string(), "the fake says no");
        assert!(start.elapsed() < AGES);
    }
    let calls = fake.database().connect.calls[1..6].to_vec();
    for (pair, least) in calls.windows(2).zip([40, 80, 160, 320]) {
        assert!(pair[1] - pair[0] >= ms(least), "{calls:?}");
    }

    fake.set(|database| database.connect.mode = Mode::Works);
    eventually(|| pool.stats().idle == 1);
    let _all: Vec<_> = (0..8).map(|_| pool.get().unwrap()).collect();
    assert!(matches!(pool.get_timeout(ms(1)), Err(Error::TimedOut { cause: None, .. })));
}
