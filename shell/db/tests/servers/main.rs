//! The managers against real servers: MariaDB, MySQL 8 and PostgreSQL. Each test starts its own.
//!
//! `.ci/steps/70-database` installs the servers and runs these tests.

#![cfg(unix)]

use std::cell::Cell;

/// Declares items that need the drivers, so that the tests can be listed without building those.
macro_rules! with_drivers {
    ($($item:item)*) => {
        $(#[cfg(all(feature = "mysql", feature = "postgres", feature = "tls"))] $item)*
    };
}

with_drivers! {
    mod certificates;
    mod connecting;
    mod database;
    mod faults;
    mod mysql;
    #[path = "../support/mysql_server.rs"]
    mod mysql_server;
    mod postgres;
    mod postgres_server;
    #[path = "../support/relay.rs"]
    mod relay;
    #[path = "../support/watch.rs"]
    mod watch;
}

thread_local! {
    /// The full name of the running test, by which it can run itself in another process.
    static TEST_NAME: Cell<&'static str> = const { Cell::new("") };
}

/// Makes a module of tests for each `group`, which passes its argument to each function.
macro_rules! tests {
    ($($group:ident $argument:tt),* => $functions:tt) => {
        $(mod $group { tests!(@group $group $argument $functions); })*
    };
    (@group $group:ident $argument:tt { $($module:ident::$name:ident,)* }) => {$(
        #[test]
        #[ignore = "needs the database servers and --all-features"]
        fn $name() {
            crate::TEST_NAME.set(concat!(stringify!($group), "::", stringify!($name)));
            #[cfg(all(feature = "mysql", feature = "postgres", feature = "tls"))]
            tests!(@call $module $name $argument);
            #[cfg(not(all(feature = "mysql", feature = "postgres", feature = "tls")))]
            panic!("run this with --all-features");
        }
    )*};
    (@call $module:ident $name:ident [$($argument:tt)*]) => {
        crate::$module::$name::<$($argument)*>()
    };
}

tests! {
    on_mariadb[crate::mysql_server::MariaDb],
    on_mysql[crate::mysql_server::MySql8],
    on_postgres[crate::postgres_server::PostgreSql] => {
        connecting::every_address_is_tried_and_no_silent_one_hides_a_working_one,
        connecting::unix_socket_is_reached_from_the_url,
        connecting::tls_works_from_the_url_and_checks_what_it_is_told_to,
        connecting::required_tls_never_falls_back_to_plain_text,
        faults::checkout_fails_by_its_deadline_on_a_frozen_link_and_the_pool_recovers,
        faults::reset_on_a_frozen_link_ends_by_the_managers_timeout,
        faults::ten_waiters_that_each_cut_the_only_connection_are_all_served,
        faults::session_is_kept_when_resets_are_off,
        faults::late_answer_never_reaches_the_next_borrower,
        faults::checkouts_work_after_the_database_times_a_connection_out,
        faults::checkouts_work_after_a_restart,
        faults::checkouts_follow_a_failover_while_the_old_primary_still_answers,
        faults::start_fails_with_the_servers_own_message,
        faults::password_is_in_no_error_log_or_debug_output,
    }
}

tests! {
    on_mariadb_sessions[true], on_mysql_sessions[false] => {
        mysql::every_loan_has_the_variables_of_a_fresh_connection,
        mysql::no_variable_that_a_borrower_can_set_reaches_the_next,
        mysql::loaded_text_is_stored_as_it_is_on_a_latin1_server,
        mysql::loans_follow_a_change_of_the_servers_defaults,
        mysql::statement_from_another_loan_is_an_error,
        mysql::statements_stay_good_within_their_loan_and_with_resets_off,
        mysql::nothing_passes_to_the_next_borrower_even_after_a_panic,
        mysql::another_login_or_a_first_database_does_not_pass_either,
        mysql::default_role_is_restored,
        mysql::reset_after_one_query_takes_one_round_trip_on_mariadb_and_two_on_mysql,
        mysql::writer_that_is_demoted_with_innodb_read_only_is_left,
    }
}

tests! {
    on_postgres_sessions[] => {
        postgres::every_loan_has_the_settings_of_a_fresh_connection,
        postgres::nothing_passes_to_the_next_borrower_even_after_a_panic,
        postgres::statement_from_another_loan_is_an_error,
        postgres::own_types_work_on_every_loan_as_they_are_now,
        postgres::loans_follow_a_change_of_the_roles_defaults_and_a_login_trigger,
        postgres::reset_takes_one_round_trip,
        postgres::timeout_counts_only_silence_while_an_answer_is_due,
        postgres::connection_that_a_failed_copy_has_put_out_of_step_is_not_lent_again,
        postgres::running_query_can_be_cancelled,
        postgres::list_of_hosts_leads_to_the_one_that_takes_writes,
        postgres::libpqs_other_parameters_of_tls_are_honoured,
        postgres::pool_can_be_dropped_inside_an_async_runtime,
    }
}
