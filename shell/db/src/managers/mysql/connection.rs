//! A connection and a transaction that note what their borrower does. That keeps statements within
//! their loan, and lets most resets take one round trip.

use std::ops::Deref;
use std::{fmt, mem};

use mysql::prelude::{AsStatement, Queryable};
use mysql::{
    Binary, ChangeUserOpts, Conn, LocalInfileHandler, Opts, Params, QueryResult, Result, Statement,
    Text, Transaction, TxOpts,
};

use super::session::{ResetKind, Session};
use super::statements::Statements;

/// Runs queries as the driver's [`Conn`] does, and dereferences to it for results such as
/// [`last_insert_id`](Conn::last_insert_id). Unlike a `Conn`, it refuses a [`Statement`] from
/// another loan, and its `Debug` output leaves the password out.
///
/// ```
/// use millpond_db::MySqlConnection;
/// use millpond_db::mysql::{self, prelude::Queryable};
///
/// fn players(connection: &mut MySqlConnection) -> mysql::Result<Vec<String>> {
///     connection.query("SELECT name FROM players")
/// }
/// ```
///
/// It does not pass for a `&mut Conn`, which would run any statement's id:
///
/// ```compile_fail,E0596
/// fn driver(connection: &mut millpond_db::MySqlConnection) -> &mut millpond_db::mysql::Conn {
///     connection
/// }
/// ```
pub struct MySqlConnection {
    driver: Conn,
    session: Session,
    loan: LoanRecord,
}

/// A transaction on a [`MySqlConnection`]. Dropping it rolls it back.
///
/// ```
/// use millpond_db::MySqlConnection;
/// use millpond_db::mysql::{self, TxOpts, prelude::Queryable};
///
/// fn give(db: &mut MySqlConnection, from: &str, to: &str) -> mysql::Result<()> {
///     let mut transaction = db.start_transaction(TxOpts::default())?;
///     let update = "UPDATE players SET score = score + ? WHERE name = ?";
///     transaction.exec_batch(update, [(-1, from), (1, to)])?;
///     transaction.commit()
/// }
/// ```
pub struct MySqlTransaction<'c> {
    driver: Transaction<'c>,
    loan: &'c mut LoanRecord,
}

/// What the borrower has done since the last reset.
struct LoanRecord {
    statements: Statements,
    needed_reset: ResetKind,
}

impl MySqlConnection {
    /// As [`Conn::start_transaction`].
    pub fn start_transaction(&mut self, opts: TxOpts) -> Result<MySqlTransaction<'_>> {
        Ok(MySqlTransaction { driver: self.driver.start_transaction(opts)?, loan: &mut self.loan })
    }

    /// As [`Conn::ping`].
    pub fn ping(&mut self) -> Result<()> {
        self.driver.ping()
    }

    /// As [`Conn::select_db`].
    pub fn select_db(&mut self, database: &str) -> Result<()> {
        self.unchecked().select_db(database)
    }

    /// As [`Conn::change_user`].
    pub fn change_user(&mut self, opts: ChangeUserOpts) -> Result<()> {
        self.loan.statements.clear();
        self.unchecked().change_user(opts)
    }

    /// As [`Conn::set_local_infile_handler`], until the loan ends.
    pub fn set_local_infile_handler(&mut self, handler: Option<LocalInfileHandler>) {
        self.driver.set_local_infile_handler(handler);
    }

    /// Makes the session like a fresh one, as the end of the loan does.
    pub fn reset(&mut self) -> Result<()> {
        self.loan.statements.clear();
        let kind = mem::replace(&mut self.loan.needed_reset, ResetKind::Login);
        self.session.reset(&mut self.driver, kind)?;
        self.loan.needed_reset = ResetKind::Session;
        Ok(())
    }

    /// The driver's connection, for code that takes nothing else. Given a [`Statement`] from
    /// another loan, it runs whatever SQL has that id here.
    pub fn unchecked(&mut self) -> &mut Conn {
        self.loan.needed_reset = ResetKind::Login;
        &mut self.driver
    }

    /// Also returns whether the server takes writes.
    pub(super) fn start(mut driver: Conn, opts: &Opts, init: &[String]) -> Result<(Self, bool)> {
        let (session, writable) = Session::start(&mut driver, opts, init)?;
        let statements = Statements::new(opts.get_stmt_cache_size());
        let loan = LoanRecord { statements, needed_reset: ResetKind::Session };
        Ok((Self { driver, session, loan }, writable))
    }

    /// Returns whether the server takes writes.
    pub(super) fn check(&mut self) -> Result<bool> {
        self.session.check(&mut self.driver)
    }
}

impl<'c> MySqlTransaction<'c> {
    /// As [`Transaction::commit`].
    pub fn commit(self) -> Result<()> {
        self.driver.commit()
    }

    /// As [`Transaction::rollback`].
    pub fn rollback(self) -> Result<()> {
        self.driver.rollback()
    }

    /// As [`Transaction::set_local_infile_handler`].
    pub fn set_local_infile_handler(&mut self, handler: Option<LocalInfileHandler>) {
        self.driver.set_local_infile_handler(handler);
    }

    /// The driver's transaction, with the risk of [`MySqlConnection::unchecked`].
    pub fn unchecked(&mut self) -> &mut Transaction<'c> {
        self.loan.needed_reset = ResetKind::Login;
        &mut self.driver
    }
}

impl LoanRecord {
    /// Only a single statement that reads or writes rows leaves the short reset enough. Neither
    /// such a statement nor any routine that it calls can leave another database current.
    fn note(&mut self, sql: &str) {
        const ROW_VERBS: [&str; 6] = ["SELECT", "INSERT", "UPDATE", "DELETE", "REPLACE", "WITH"];
        let sql = sql.trim_end().trim_end_matches(';');
        let verb = sql.split_ascii_whitespace().next().unwrap_or_default();
        if sql.contains(';') || !ROW_VERBS.iter().any(|known| verb.eq_ignore_ascii_case(known)) {
            self.needed_reset = ResetKind::Login;
        }
    }
}

/// Implements the driver's query trait for a type with the fields `driver` and `loan`.
macro_rules! impl_queryable {
    ($type:ty) => {
        impl Queryable for $type {
            fn query_iter<Q: AsRef<str>>(
                &mut self,
                sql: Q,
            ) -> Result<QueryResult<'_, '_, '_, Text>> {
                self.loan.note(sql.as_ref());
                self.driver.query_iter(sql)
            }

            fn prep<Q: AsRef<str>>(&mut self, sql: Q) -> Result<Statement> {
                self.loan.note(sql.as_ref());
                self.driver.prep(sql).inspect(|statement| self.loan.statements.insert(statement))
            }

            /// A statement from another loan is closed already, and its id may name one of ours.
            fn close(&mut self, statement: Statement) -> Result<()> {
                if self.loan.statements.remove(&statement) {
                    self.driver.close(statement)?;
                }
                Ok(())
            }

            fn exec_iter<S: AsStatement, P: Into<Params>>(
                &mut self,
                statement: S,
                params: P,
            ) -> Result<QueryResult<'_, '_, '_, Binary>> {
                let statement = statement.as_statement(self)?;
                self.loan.statements.verify(&statement)?;
                self.driver.exec_iter(&*statement, params)
            }

            fn exec_batch<S: AsStatement, P: Into<Params>, I: IntoIterator<Item = P>>(
                &mut self,
                statement: S,
                params: I,
            ) -> Result<()> {
                let statement = statement.as_statement(self)?;
                self.loan.statements.verify(&statement)?;
                self.driver.exec_batch(&*statement, params)
            }
        }
    };
}

impl_queryable!(MySqlConnection);
impl_queryable!(MySqlTransaction<'_>);

impl Deref for MySqlConnection {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        &self.driver
    }
}

impl<'c> Deref for MySqlTransaction<'c> {
    type Target = Transaction<'c>;

    fn deref(&self) -> &Transaction<'c> {
        &self.driver
    }
}

impl fmt::Debug for MySqlConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlConnection").field("id", &self.connection_id()).finish_non_exhaustive()
    }
}

impl fmt::Debug for MySqlTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlTransaction").finish_non_exhaustive()
    }
}
