//! The statements that one loan has prepared.
//!
//! The driver sends only a statement's id, which names other SQL on another connection.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use mysql::{MySqlError, Result, ServerError, Statement};

pub(super) struct Statements {
    /// The one that was prepared last is at the back.
    open: VecDeque<Statement>,
    /// The size of the driver's cache. The driver closes what falls out, unless this is zero.
    cache_size: usize,
}

impl Statements {
    pub fn new(cache_size: usize) -> Self {
        Self { open: VecDeque::new(), cache_size }
    }

    pub fn insert(&mut self, statement: &Statement) {
        self.remove(statement);
        self.open.push_back(statement.clone());
        if self.cache_size > 0 && self.open.len() > self.cache_size {
            self.open.pop_front();
        }
    }

    /// Returns whether the statement was here.
    pub fn remove(&mut self, statement: &Statement) -> bool {
        self.position(statement).and_then(|position| self.open.remove(position)).is_some()
    }

    pub fn clear(&mut self) {
        self.open.clear();
    }

    /// Fails with the code that the server has for an unknown id, unless the statement is here.
    pub fn verify(&self, statement: &Statement) -> Result<()> {
        self.position(statement).map(drop).ok_or_else(|| {
            mysql::Error::MySqlError(MySqlError {
                state: "HY000".into(),
                code: ServerError::ER_UNKNOWN_STMT_HANDLER as u16,
                message: "the statement is closed or from another loan: prepare it again".into(),
            })
        })
    }

    fn position(&self, statement: &Statement) -> Option<usize> {
        self.open.iter().rposition(|open| is_same(open, statement))
    }
}

/// After a restart or a failover both ids can repeat, but only clones share their metadata.
fn is_same(a: &Statement, b: &Statement) -> bool {
    let numbers = |s: &Statement| (s.connection_id(), s.id(), s.num_params(), s.num_columns());
    numbers(a) == numbers(b)
        && (a.num_params() == 0 || ptr::eq(a.params(), b.params()))
        && (a.num_columns() == 0 || Arc::ptr_eq(&a.columns(), &b.columns()))
}
