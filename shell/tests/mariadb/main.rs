//! The lobby against a real MariaDB and a real MySQL 8. Each test starts a server of its own.
//!
//! `.ci/steps/70-database` installs the servers and runs these tests.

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
    #[allow(dead_code)]
    #[path = "../../db/tests/support/relay.rs"]
    mod relay;
    #[allow(dead_code)]
    #[path = "../../db/tests/support/mysql_server.rs"]
    mod server;
    #[allow(dead_code)]
    #[path = "../../db/tests/support/watch.rs"]
    mod watch;
    mod players;
}

macro_rules! tests {
    ($($name:ident,)*) => {
        mod on_mariadb { $(tests!($name true);)* }
        mod on_mysql { $(tests!($name false);)* }
    };
    ($name:ident $is_mariadb:literal) => {
        #[test]
        #[ignore = "needs the database servers and --features mysql"]
        fn $name() {
            #[cfg(feature = "mysql")]
            crate::players::$name::<$is_mariadb>();
            #[cfg(not(feature = "mysql"))]
            panic!("run this with --features mysql");
        }
    };
}

tests! {
    lobby_answers_each_command,
    lobby_closes_only_players_who_ignore_its_pings,
    lobby_gives_500_players_no_wrong_answer_through_a_database_restart,
}
