//! The pool and the lobby against a real MariaDB. Each test starts a server of its own.
//!
//! ```text
//! cargo test -p millpond --features mysql --test mariadb -- --ignored
//! ```

/// Declares items that need the driver, so that the tests can be listed without building it.
macro_rules! with_driver {
    ($($item:item)*) => { $(#[cfg(feature = "mysql")] $item)* };
}

with_driver! {
    #[path = "../../examples/lobby/accounts.rs"]
    mod accounts;
    #[path = "../../examples/lobby/lobby.rs"]
    mod lobby;
    #[path = "../../examples/lobby/world.rs"]
    mod world;
    #[path = "../../db/tests/support/watch.rs"]
    mod watch;
    mod players;
    mod pool;
    mod relay;
    mod server;
}

macro_rules! tests {
    ($($module:ident::$name:ident,)*) => {$(
        #[test]
        #[ignore = "needs MariaDB and --features mysql"]
        fn $name() {
            #[cfg(feature = "mysql")]
            $module::$name();
            #[cfg(not(feature = "mysql"))]
            panic!("run this with --features mysql");
        }
    )*};
}

tests! {
    pool::checkout_fails_by_its_deadline_on_a_frozen_link_and_the_pool_recovers,
    pool::ten_waiters_that_each_cut_the_only_connection_are_all_served,
    pool::nothing_passes_to_the_next_borrower_even_after_a_panic,
    pool::another_login_or_a_first_database_does_not_pass_either,
    pool::default_role_is_restored,
    pool::loan_with_one_query_takes_two_round_trips,
    pool::session_is_kept_when_resets_are_off,
    pool::late_answer_never_reaches_the_next_borrower,
    pool::checkouts_work_after_the_database_times_a_connection_out,
    pool::checkouts_work_after_a_restart,
    pool::checkouts_follow_a_failover_while_the_old_primary_still_answers,
    pool::start_fails_with_the_servers_own_message,
    pool::password_is_in_no_error_log_or_debug_output,
    players::lobby_answers_each_command,
    players::lobby_closes_only_players_who_ignore_its_pings,
    players::lobby_gives_500_players_no_wrong_answer_through_a_database_restart,
}
