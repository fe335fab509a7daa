//! A slot's connection, and its transaction.
//!
//! Taking a connection from the pool costs a round trip, and so does a `BEGIN`. So a busy slot
//! keeps its connection for a short turn, and each commit also begins the next transaction.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use outbox_core::{
    Error,
    database::{Driver, Transaction},
    inbox::{self, TransactionTag},
    simulation,
};

use super::activity::{Activity, Watched};
use crate::drivers::{self, ConnectionPool};

/// A paused process keeps a handler's locks no longer than this.
pub const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// A busy slot keeps its connection this long, then lets the rest of the service have a turn.
const TURN: Duration = Duration::from_millis(50);

pub struct Session<'a> {
    source: Source<'a>,
    /// The open transaction. Between messages, it is an empty one that the last commit began.
    transaction: Option<Transaction>,
    pub activity: Arc<Activity>,
    /// What each transaction runs first.
    setup: String,
}

enum Source<'a> {
    Pool {
        pool: &'a dyn ConnectionPool,
        activity: Arc<Activity>,
        /// Whether another message waits for this slot.
        has_more: &'a (dyn Fn() -> bool + Sync),
        /// The connection, and when its turn began.
        held: Option<(Watched, Instant)>,
    },
    /// The test kit's connection, on which each transaction is a savepoint.
    Lent(&'a mut dyn Driver),
}

impl<'a> Session<'a> {
    pub fn on_pool(
        pool: &'a dyn ConnectionPool,
        activity: Arc<Activity>,
        has_more: &'a (dyn Fn() -> bool + Sync),
    ) -> Self {
        let setup = [
            Transaction::limit_idling(IDLE_LIMIT),
            inbox::MARK_TRANSACTION.into(),
            activity.tag.statement(),
        ];
        Self {
            source: Source::Pool {
                pool,
                activity: activity.clone(),
                has_more,
                held: None,
            },
            transaction: None,
            activity,
            setup: setup.join("; "),
        }
    }

    pub fn on(conn: &'a mut dyn Driver) -> Self {
        drivers::note_errors(conn);
        Self {
            source: Source::Lent(conn),
            transaction: None,
            activity: Activity::new(),
            setup: Transaction::limit_idling(IDLE_LIMIT),
        }
    }

    /// Begins a transaction, unless the last commit has done so.
    pub async fn begin(&mut self) -> Result<&mut dyn Driver, Error> {
        let is_pooled = matches!(self.source, Source::Pool { .. });
        let conn = self.source.connect().await?;
        if self.transaction.is_none() {
            if is_pooled && conn.depth() > 0 {
                // Ours would be a savepoint in that transaction, and would never commit.
                conn.discard();
                return Err(Error::Invalid(
                    "the pool's connection is inside a transaction that was never ended".into(),
                ));
            }
            self.transaction = Some(Transaction::begin_with(conn, &self.setup).await?);
            if !is_pooled {
                // A savepoint runs no setup.
                let marks = [inbox::MARK_TRANSACTION, inbox::MARK_KIT];
                conn.batch(&marks.join("; ")).await?;
            }
        }
        Ok(conn)
    }

    /// The connection, if there is one in hand.
    pub fn connection(&mut self) -> Option<&mut dyn Driver> {
        self.source.connection()
    }

    /// The connection, if a transaction is open on it.
    pub fn open_transaction(&mut self) -> Option<&mut dyn Driver> {
        self.transaction.and(self.source.connection())
    }

    /// Commits if the work succeeded, and rolls back if it failed.
    pub async fn end<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        match result {
            Ok(_) => self.commit(true).await?,
            Err(_) => self.roll_back().await,
        }
        result
    }

    /// If it `may_chain` and more messages wait, it also begins the next transaction.
    pub async fn commit(&mut self, may_chain: bool) -> Result<(), Error> {
        let chains = may_chain && self.source.goes_on();
        let (Some(transaction), Some(conn)) = (self.transaction.take(), self.source.connection())
        else {
            return Ok(());
        };
        if chains {
            self.transaction = transaction
                .commit_and_chain(conn, None, &self.setup)
                .await?;
            return Ok(());
        }
        transaction.commit(conn).await
    }

    /// Whether a commit would also begin the next transaction.
    pub fn goes_on(&self) -> bool {
        self.source.goes_on()
    }

    /// Runs `last`, commits, and begins the next transaction, in one round trip.
    pub async fn commit_after(&mut self, last: &str) -> Result<(), Error> {
        let (Some(transaction), Some(conn)) = (self.transaction.take(), self.source.connection())
        else {
            return Err(Error::NoRow);
        };
        self.transaction = transaction
            .commit_and_chain(conn, Some(last), &self.setup)
            .await?;
        Ok(())
    }

    /// Commits. While its turn lasts, it also begins a transaction that has run `statement`. That
    /// one is for the next step alone: use it for that, or roll it back.
    pub async fn commit_and_go_on(&mut self, statement: &str) -> Result<(), Error> {
        let has_turn = self.source.has_turn();
        match (
            self.transaction.take_if(|_| has_turn),
            self.source.connection(),
        ) {
            (Some(transaction), Some(conn)) => {
                let setup = format!("{}; {statement}", self.setup);
                self.transaction = transaction.commit_and_chain(conn, None, &setup).await?;
                Ok(())
            }
            _ => self.commit(false).await,
        }
    }

    /// Makes the checks that a real commit would make, if this one only releases a savepoint.
    pub async fn check_as_at_commit(&mut self) -> Result<(), Error> {
        match &mut self.source {
            Source::Lent(conn) => simulation::check_deferred_constraints(*conn).await,
            Source::Pool { .. } => Ok(()),
        }
    }

    /// If it is cancelled, it can be called again.
    pub async fn roll_back(&mut self) {
        if let (Some(transaction), Some(conn)) = (self.transaction, self.source.connection()) {
            transaction.roll_back(conn).await;
        }
        self.transaction = None;
    }

    /// Ends a transaction whose handler was cancelled, perhaps in the middle of a statement.
    ///
    /// A rollback would wait for that statement. So the connection is closed, and its session is
    /// ended from another.
    pub async fn abort(&mut self) {
        let tag = self.activity.tag;
        let Source::Pool { held, .. } = &mut self.source else {
            return self.roll_back().await;
        };
        self.transaction = None;
        if let Some((mut conn, _)) = held.take() {
            conn.discard();
        }
        let terminate =
            async { TransactionTag::terminate(self.source.connect().await?, &[tag]).await };
        if let Err(error) = terminate.await {
            tracing::warn!(%error, "cannot end the session of a cancelled handler");
        }
    }

    pub async fn is_broken(&mut self) -> bool {
        match self.source.connection() {
            Some(conn) => conn.batch("SELECT 1").await.is_err(),
            None => false,
        }
    }

    /// Call it between messages.
    pub async fn end_turn_if_due(&mut self) {
        if self.transaction.is_none() && !self.source.has_turn() {
            self.release().await;
        }
    }

    /// Gives the connection back, if it is a pool's.
    pub async fn release(&mut self) {
        self.roll_back().await;
        if let Source::Pool { held, .. } = &mut self.source {
            *held = None;
        }
    }
}

impl Source<'_> {
    async fn connect(&mut self) -> Result<&mut dyn Driver, Error> {
        match self {
            Self::Lent(conn) => Ok(*conn),
            Self::Pool {
                pool,
                activity,
                held,
                ..
            } => {
                let taken = match held.take() {
                    Some(taken) => taken,
                    None => {
                        let mut conn = activity.connect(*pool).await?;
                        drivers::note_errors(&mut conn);
                        (conn, Instant::now())
                    }
                };
                Ok(&mut held.insert(taken).0)
            }
        }
    }

    fn connection(&mut self) -> Option<&mut dyn Driver> {
        match self {
            Self::Lent(conn) => Some(*conn),
            Self::Pool { held, .. } => Some(&mut held.as_mut()?.0),
        }
    }

    /// Whether this connection will handle another message at once.
    fn goes_on(&self) -> bool {
        self.has_turn() && matches!(self, Self::Pool { has_more, .. } if has_more())
    }

    fn has_turn(&self) -> bool {
        matches!(self, Self::Pool { held: Some((_, since)), .. } if since.elapsed() < TURN)
    }
}
