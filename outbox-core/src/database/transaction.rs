//! Transactions, as a pair of calls: begin, and then end with the result of the work.
//!
//! A function that takes an async closure would be shorter. But stable Rust cannot prove that such
//! a closure's future is `Send` when it borrows a trait object.

use std::time::Duration;

use super::{Driver, one, schema_name::adapt};
use crate::Error;

/// Drivers count only their own transactions. In one that the caller began with plain SQL, our
/// `BEGIN` would be ignored, and our `COMMIT` would commit the caller's work.
const REQUIRE_NEW: &str = "SELECT outbox.require_new_transaction()";

/// An open transaction or savepoint.
#[derive(Clone, Copy)]
#[must_use = "a transaction stays open until it is ended"]
pub struct Transaction {
    /// The depth to return to. `None` if the work has no transaction of its own to end.
    outer_depth: Option<usize>,
}

impl Transaction {
    /// Begins a READ COMMITTED transaction, or a savepoint if a transaction is open.
    ///
    /// The server ends the transaction if it idles for `idle_limit`, so a paused process cannot
    /// keep its locks.
    pub async fn begin(conn: &mut dyn Driver, idle_limit: Duration) -> Result<Self, Error> {
        Self::begin_with(conn, &Self::limit_idling(idle_limit)).await
    }

    /// Like [`begin`](Self::begin). A new transaction first runs `setup`, in the same round trip.
    pub async fn begin_with(conn: &mut dyn Driver, setup: &str) -> Result<Self, Error> {
        if conn.depth() > 0 {
            return Self::begin_as_user(conn).await;
        }
        conn.begin(Some(&format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; {setup}"
        )))
        .await?;
        Ok(Self {
            outer_depth: Some(0),
        })
    }

    /// Begins a transaction with the database's own defaults, or a savepoint if one is open.
    pub async fn begin_as_user(conn: &mut dyn Driver) -> Result<Self, Error> {
        let outer_depth = Some(conn.depth());
        conn.begin(None).await?;
        Ok(Self { outer_depth })
    }

    /// Like [`begin_as_user`](Self::begin_as_user), and fails in a transaction that the driver
    /// does not know of.
    pub async fn begin_checked(conn: &mut dyn Driver) -> Result<Self, Error> {
        if conn.depth() > 0 {
            return Self::begin_as_user(conn).await;
        }
        conn.begin(Some(&format!("BEGIN; {}", adapt(REQUIRE_NEW)?)))
            .await?;
        Ok(Self {
            outer_depth: Some(0),
        })
    }

    /// Works in the caller's transaction, with no savepoint, or else in a new one.
    pub async fn join_or_begin(conn: &mut dyn Driver) -> Result<Self, Error> {
        if conn.depth() > 0 {
            return Ok(Self { outer_depth: None });
        }
        let limit = Self::limit_idling(Duration::from_secs(5));
        Self::begin_with(conn, &format!("{limit}; {}", adapt(REQUIRE_NEW)?)).await
    }

    /// The statement that sets an idle limit.
    pub fn limit_idling(limit: Duration) -> String {
        format!(
            "SET LOCAL idle_in_transaction_session_timeout = {}",
            limit.as_millis()
        )
    }

    /// Commits if the work succeeded, and rolls back if it failed.
    pub async fn end<T, E: From<Error>>(
        self,
        conn: &mut dyn Driver,
        result: Result<T, E>,
    ) -> Result<T, E> {
        match result {
            Ok(_) => self.commit(conn).await?,
            Err(_) => self.roll_back(conn).await,
        }
        result
    }

    pub async fn commit(self, conn: &mut dyn Driver) -> Result<(), Error> {
        let Some(outer_depth) = self.outer_depth else {
            return Ok(());
        };
        if conn.depth() != outer_depth + 1 {
            // Committing would end only the inner one, and the work would seem saved when it is
            // not.
            self.roll_back(conn).await;
            return Err(Error::Invalid(
                "a nested transaction was left open, as when its future is dropped: let it finish"
                    .into(),
            ));
        }
        let committed = conn.commit().await;
        if committed.is_err() {
            self.roll_back(conn).await;
        }
        committed
    }

    /// Commits, and begins the next transaction with `setup`, in one round trip.
    /// Returns that one. A savepoint has no such next one.
    ///
    /// `last` is a statement that runs before the commit.
    pub async fn commit_and_chain(
        self,
        conn: &mut dyn Driver,
        last: Option<&str>,
        setup: &str,
    ) -> Result<Option<Self>, Error> {
        if self.outer_depth != Some(0) || conn.depth() != 1 {
            let ran = match last {
                Some(last) => conn.batch(last).await,
                None => Ok(()),
            };
            return self.end(conn, ran).await.map(|()| None);
        }
        let last = last.unwrap_or_default();
        match conn
            .batch(&format!("{last}; COMMIT AND CHAIN; {setup}"))
            .await
        {
            Ok(()) => Ok(Some(self)),
            Err(error) => {
                self.roll_back(conn).await;
                Err(error)
            }
        }
    }

    /// It also ends savepoints that a panic has left open. If it fails, the connection is
    /// discarded. A later transaction on it could be a mere savepoint, and would never commit.
    pub async fn roll_back(self, conn: &mut dyn Driver) {
        if let Some(outer) = self.outer_depth
            && conn.depth() > outer
            && conn.roll_back_to(outer).await.is_err()
        {
            conn.discard();
        }
    }
}

/// Runs single statements at READ COMMITTED, whatever the database's default.
///
/// Changing the session's default would leak to other clients of a pooler. So only a database
/// with another default pays for an explicit transaction.
#[derive(Clone, Copy)]
pub struct ReadCommitted {
    is_default: bool,
}

impl ReadCommitted {
    /// Asks the connection for its default.
    pub async fn new(conn: &mut dyn Driver) -> Result<Self, Error> {
        let ask = "SELECT current_setting('default_transaction_isolation') = 'read committed'";
        Ok(Self {
            is_default: one(conn, ask, &[]).await?,
        })
    }

    /// For statements that need not commit together.
    pub async fn begin(self, conn: &mut dyn Driver) -> Result<Transaction, Error> {
        if self.is_default {
            return Ok(Transaction { outer_depth: None });
        }
        Transaction::begin(conn, Duration::from_secs(1)).await
    }
}
