//! Sizes, order, resets, clocks and statistics, while the database works.

use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use millpond_db::{Error, Guard, Pool};

use crate::fake::Fake;
use crate::patient;
use crate::watch::{AGES, eventually, log, ms};

#[test]
fn minimum_is_open_at_start_and_the_rest_only_on_demand() {
    let fake = Fake::default();
    let pool = patient(&fake).size(3..=5).build().unwrap();
    assert_eq!((pool.stats().idle, fake.database().opened), (3, 3));
    let held: Vec<_> = (0..5).map(|_| pool.get().unwrap()).collect();
    assert!(pool.get_timeout(ms(20)).is_err());
    assert_eq!((pool.stats().in_use, fake.database().opened), (5, 5));
    drop(held);
    assert_eq!((pool.stats().in_use, pool.stats().idle), (0, 5));
    drop(pool);
    assert_eq!(fake.database().open, 0);
}

#[test]
fn start_returns_as_soon_as_the_minimum_is_open() {
    let start = Instant::now();
    (0..50).for_each(|_| {
        assert_eq!(patient(&Fake::default()).size(6).build().unwrap().stats().idle, 6)
    });
    assert!(start.elapsed() < AGES);
}

#[test]
fn pool_works_from_a_static_and_a_guard_can_change_threads() {
    static POOL: LazyLock<Pool<Fake>> =
        LazyLock::new(|| patient(&Fake::default()).size(1).build().unwrap());
    let guard = POOL.get().unwrap();
    assert_eq!(thread::spawn(move || guard.number).join().unwrap(), 0);
    assert_eq!(POOL.get().unwrap().number, 0);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let builder = || patient(&Fake::default());
    let backwards = std::ops::RangeInclusive::new(3, 2);
    for builder in [
        builder().size(0),
        builder().size(backwards),
        builder().size(usize::MAX),
        builder().timeout(Duration::ZERO),
        builder().lifetime(Duration::ZERO),
    ] {
        assert!(matches!(builder.build(), Err(Error::Settings(_))));
    }
}

#[test]
fn every_duration_may_be_endless() {
    let never = Duration::MAX;
    let builder = patient(&Fake::default()).size(0..=2).timeout(never).lifetime(never);
    let pool = builder.idle_timeout(never).warn_after(never).build().unwrap();
    let (first, second) = (pool.get().unwrap(), pool.get_timeout(never).unwrap());
    assert_ne!(first.number, second.number);
}

#[test]
fn timeout_says_how_many_were_in_use_and_waiting_and_is_counted() {
    let pool = patient(&Fake::default()).size(2).build().unwrap();
    let held = [pool.get().unwrap(), pool.get().unwrap()];
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| drop(pool.get().unwrap()))));
        eventually(|| pool.stats().waiting == 3);
        let error = pool.get_timeout(ms(30)).unwrap_err();
        let stats = pool.stats();
        drop(held);
        assert!(error.to_string().ends_with("with 2 in use and 3 more waiting"), "{error}");
        assert!(matches!(error, Error::TimedOut { waited, cause: None, .. } if waited >= ms(30)));
        assert_eq!((stats.in_use, stats.idle, stats.waiting, stats.timeouts), (2, 0, 3, 1));
    });
    let stats = pool.stats();
    assert_eq!((stats.waiting, stats.waits, stats.timeouts), (0, 4, 1));
    assert!(stats.wait_time >= 4 * ms(30) && stats.longest_wait >= ms(30), "{stats:?}");
}

#[test]
fn waiters_of_a_millisecond_are_served_in_order_before_any_newcomer() {
    let pool = patient(&Fake::default()).size(1).build().unwrap();
    let (pool, order) = (&pool, &Mutex::new(Vec::new()));
    let take_turn = |number: usize| {
        let _guard = pool.get().unwrap();
        order.lock().unwrap().push(number);
    };
    let held = pool.get().unwrap();
    thread::scope(|scope| {
        for number in 0..8 {
            scope.spawn(move || take_turn(number));
            eventually(|| pool.stats().waiting == number + 1);
        }
        thread::sleep(ms(1));
        drop(held);
        take_turn(8);
    });
    assert_eq!(*order.lock().unwrap(), Vec::from_iter(0..=8));
}

#[test]
fn waiter_that_times_out_passes_its_turn_on() {
    let pool = patient(&Fake::default()).size(1).build().unwrap();
    let held = pool.get().unwrap();
    thread::scope(|scope| {
        let hasty = scope.spawn(|| pool.get_timeout(ms(200)).is_err());
        eventually(|| pool.stats().waiting == 1 || hasty.is_finished());
        let second = scope.spawn(|| pool.get().is_ok());
        assert!(hasty.join().unwrap());
        drop(held);
        assert!(second.join().unwrap());
    });
}

#[test]
fn many_threads_get_clean_connections_and_never_more_than_the_maximum() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1..=4).check_after(ms(1)).lifetime(ms(20)).build().unwrap();
    let borrow = || {
        for round in 0..1000 {
            let mut guard = pool.get().unwrap();
            assert!(!std::mem::replace(&mut guard.dirty, true));
            match round % 100 {
                0 => Guard::discard(guard),
                1..5 => thread::yield_now(),
                _ => {}
            }
        }
    };
    thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(borrow))));
    assert!(pool.stats().longest_wait < AGES, "a waiter was not woken");
    assert!(fake.database().most_open <= 4);
    assert_eq!((pool.stats().in_use, pool.stats().waiting), (0, 0));
}

#[test]
fn reset_can_be_turned_off() {
    for reset in [true, false] {
        let pool = patient(&Fake::default()).size(1).reset(reset).build().unwrap();
        pool.get().unwrap().dirty = true;
        assert_eq!(pool.get().unwrap().dirty, !reset);
    }
}

#[test]
fn connection_of_a_borrower_that_panicked_is_discarded() {
    let fake = Fake::default();
    let pool = patient(&fake).size(1).build().unwrap();
    let borrow = || {
        let _guard = pool.get().unwrap();
        panic!("the borrower fails");
    };
    assert!(thread::scope(|scope| scope.spawn(borrow).join()).is_err());
    assert_eq!(pool.get().unwrap().number, 1);
    assert_eq!(fake.database().open, 1);
}

#[test]
fn only_a_connection_that_has_aged_is_checked() {
    for (age, checks) in [(Duration::MAX, 0), (ms(5), 3), (Duration::ZERO, 3)] {
        let fake = Fake::default();
        let pool = patient(&fake).size(1).check_after(age).build().unwrap();
        for _ in 0..3 {
            thread::sleep(ms(10));
            assert_eq!(pool.get().unwrap().number, 0);
        }
        assert_eq!(fake.database().check.calls.len(), checks);
    }
}

#[test]
fn unused_connections_are_closed_down_to_the_minimum() {
    let fake = Fake::default();
    let pool = patient(&fake).size(2..=6).idle_timeout(ms(50)).build().unwrap();
    drop((0..6).map(|_| pool.get().unwrap()).collect::<Vec<_>>());
    eventually(|| fake.database().open == 2);
    thread::sleep(ms(300));
    assert_eq!((pool.stats().idle, pool.stats().opened), (2, 6));
}

#[test]
fn old_connections_are_replaced_at_different_ages_and_never_during_a_loan() {
    let fake = Fake::default();
    let pool = patient(&fake).size(40).lifetime(ms(3000)).build().unwrap();
    let held = pool.get().unwrap();
    eventually(|| fake.database().lives.len() >= 39 && pool.stats().idle == 39);
    let ages: Vec<_> = fake.database().lives.iter().map(|&(from, to)| to - from).collect();
    let (youngest, oldest) = (*ages.iter().min().unwrap(), *ages.iter().max().unwrap());
    assert!(youngest >= ms(2400) && youngest < ms(3000) && oldest - youngest > ms(100), "{ages:?}");

    thread::sleep(ms(600));
    let number = held.number;
    drop(held);
    let all: Vec<_> = (0..40).map(|_| pool.get().unwrap()).collect();
    assert!(all.iter().all(|guard| guard.number != number));
}

#[test]
fn long_loan_is_logged_once_with_its_caller() {
    log();
    let pool = patient(&Fake::default()).warn_after(ms(10)).build().unwrap();
    let (_guard, line) = (pool.get().unwrap(), line!());
    let caller = format!("{}:{line}:", file!());
    eventually(|| log().contains(&caller));
    thread::sleep(ms(300));
    assert_eq!(log().matches(&caller).count(), 1);
}
