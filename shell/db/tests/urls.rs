//! Each parameter of a database URL is honoured, or refused by its name. No server is needed.

#![cfg(any(feature = "mysql", feature = "postgres"))]

use std::fmt::Debug;

use millpond_db::Error;

/// A file that can be read, and holds no certificate.
const FILE: &str = "Cargo.toml";

/// Asserts that the first parameter of each query is named as the fault.
#[track_caller]
fn assert_refused<M: Debug>(new: fn(&str) -> Result<M, Error>, base: &str, queries: &[&str]) {
    for query in queries {
        let name = query.split('=').next().unwrap();
        match new(&format!("{base}?{query}")) {
            Err(Error::Settings(fix)) => assert!(fix.contains(name), "{query}: {fix}"),
            other => panic!("{query}: {other:?}"),
        }
    }
}

fn assert_password_stays_hidden<M: Debug>(new: fn(&str) -> Result<M, Error>, scheme: &str) {
    for rest in [
        "game:1?swordfish@127.0.0.1/game",
        "game:1?swordfish=1@127.0.0.1/game",
        "game:1/swordfish@127.0.0.1/game",
        "game:1#swordfish@127.0.0.1/game",
        "game:swordfish",
        "127.0.0.1/game?password=a&swordfish",
        "127.0.0.1/game?password=a&swordfish=1",
        "127.0.0.1/game?password=a&swordfish=1&swordfish=2",
        "127.0.0.1/game?port=1;password=swordfish",
    ] {
        for url in [&format!("{scheme}://{rest}"), "swordfish:@127.0.0.1"] {
            let error = new(url).unwrap_err();
            assert!(!format!("{error} {error:?}").contains("swordfish"), "{url}: {error}");
        }
    }
}

#[cfg(feature = "mysql")]
mod mysql {
    use millpond_db::MySql;

    use super::*;

    const BASE: &str = "mysql://game@127.0.0.1/game";

    #[test]
    fn parameters_that_would_have_no_effect_are_refused_by_name() {
        assert_refused(
            MySql::new,
            BASE,
            &[
                "pool_max=50",
                "pool_min=1",
                "reset_connection=false",
                "check_health=false",
                "prefer_socket=true",
                "charset=latin1",
                "port=x",
                "port=1&port=2",
                "tcp_keepalive_probe_count=3",
                "tcp_connect_timeout_ms=5&socket=/run/s",
                "ssl-mode=REQUIRED&socket=/run/s",
                "ssl-mode=PREFERRED",
                "ssl-mode=VERIFY_CA",
                "ssl-ca=missing.pem",
                "cipher_suites=none",
                "danger_accept_invalid_certs=true&ssl-mode=VERIFY_IDENTITY",
                &format!("ssl-ca={FILE}&ssl-mode=DISABLED"),
                &format!("ssl-cert={FILE}"),
            ],
        );
        assert!(MySql::new(&format!("{BASE}/players")).is_err());
        MySql::new(&format!("{BASE}?prefer_socket=false&ssl-mode=DISABLED&compress=fast")).unwrap();
    }

    #[test]
    fn options_for_the_drivers_own_pool_are_refused_at_the_start() {
        let opts = millpond_db::mysql::Opts::from_url("mysql://host?socket=missing&pool_max=50");
        let error = millpond_db::Pool::new(MySql::from(opts.unwrap())).unwrap_err();
        assert!(error.to_string().contains("pool_max"), "{error}");
    }

    #[cfg(not(feature = "tls"))]
    #[test]
    fn tls_without_its_feature_names_the_feature() {
        use millpond_db::mysql::{OptsBuilder, SslOpts};

        let opts = OptsBuilder::new().socket(Some("missing")).ssl_opts(SslOpts::default());
        let start = millpond_db::Pool::new(MySql::from(millpond_db::mysql::Opts::from(opts)));
        let queries = ["ssl-mode=REQUIRED", "root_cert_path=a", "danger_accept_invalid_certs=true"];
        let errors = queries.map(|query| MySql::new(&format!("{BASE}?{query}")).unwrap_err());
        for error in errors.iter().chain([&start.unwrap_err()]) {
            assert!(error.to_string().contains("db-tls"), "{error}");
        }
    }

    #[test]
    fn no_error_quotes_a_password() {
        assert_password_stays_hidden(MySql::new, "mysql");
    }
}

#[cfg(feature = "postgres")]
mod postgres {
    use millpond_db::Postgres;

    use super::*;

    const BASE: &str = "postgres://game@127.0.0.1/game";

    #[test]
    fn parameters_that_would_have_no_effect_are_refused_by_name() {
        assert_refused(
            Postgres::new,
            BASE,
            &[
                "pool_max=50",
                "reset_connection=false",
                "client_encoding=latin1",
                "connect_timeout=soon",
                "user=a&user=b",
                "port=5433",
                "host=/run/postgresql",
                "hostaddr=127.0.0.1,127.0.0.2",
                "keepalives_idle=5&keepalives=0",
                "sslmode=allow",
                "sslmode=verify-ca",
                "sslnegotiation=sideways",
                "sslrootcert=missing.pem",
                &format!("sslrootcert={FILE}"),
                &format!("sslrootcert={FILE}&sslmode=prefer"),
                &format!("sslcert={FILE}"),
            ],
        );
        #[cfg(unix)]
        assert_refused(
            Postgres::new,
            "postgres://game@%2Frun/game",
            &["sslmode=require", "keepalives=1"],
        );
        Postgres::new(&format!("{BASE}?sslmode=prefer&application_name=lobby")).unwrap();
    }

    #[cfg(not(feature = "tls"))]
    #[test]
    fn tls_without_its_feature_names_the_feature() {
        for query in ["sslmode=require", "sslmode=verify-full", "sslrootcert=a"] {
            let error = Postgres::new(&format!("{BASE}?{query}")).unwrap_err();
            assert!(error.to_string().contains("db-tls"), "{error}");
        }
    }

    #[test]
    fn no_error_quotes_a_password() {
        assert_password_stays_hidden(Postgres::new, "postgres");
    }
}
