//! Where a handler's connection, and its transaction, come from.

use std::time::{Duration, Instant};

use diesel::{PgConnection, connection::SimpleConnection, r2d2};

use super::{Pool, queue::Queue};
use crate::{Error, sql};

/// A paused process keeps a handler's locks no longer than this.
pub const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// A busy thread keeps its connection this long, then lets the service's other threads have a turn.
const TURN: Duration = Duration::from_millis(50);

type Pooled = r2d2::PooledConnection<r2d2::ConnectionManager<PgConnection>>;

pub fn connect(pool: &Pool) -> Result<Pooled, Error> {
    Ok(pool.get_timeout(Duration::from_secs(2))?)
}

/// A worker's thread has a pool's connection, and the test kit has the test's.
pub trait Link {
    fn conn(&mut self) -> Result<&mut PgConnection, Error>;

    /// The outer error is that there was no connection.
    fn transaction<T, E: From<Error>>(
        &mut self,
        body: impl FnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<Result<T, E>, Error> {
        Ok(sql::transaction(self.conn()?, IDLE_LIMIT, body))
    }

    /// Gives the connection up, if it is a pool's.
    fn release(&mut self) {}
}

impl Link for PgConnection {
    fn conn(&mut self) -> Result<&mut PgConnection, Error> {
        Ok(self)
    }
}

/// While more messages wait, each commit also begins the next transaction, which saves a round trip.
pub struct Borrowed<'a> {
    pool: &'a Pool,
    queue: &'a Queue,
    held: Option<(Pooled, Instant)>,
}

impl<'a> Borrowed<'a> {
    pub fn new(pool: &'a Pool, queue: &'a Queue) -> Self {
        Self { pool, queue, held: None }
    }

    pub fn is_broken(&mut self) -> bool {
        self.held.as_mut().is_some_and(|(conn, _)| conn.batch_execute("SELECT 1").is_err())
    }

    /// Call it between messages.
    pub fn share(&mut self) {
        if self.held.as_mut().is_some_and(|(conn, since)| since.elapsed() > TURN && !sql::in_transaction(conn)) {
            self.release();
        }
    }

    fn held(&mut self) -> Result<&mut (Pooled, Instant), Error> {
        let held = match self.held.take() {
            Some(held) => held,
            None => (connect(self.pool)?, Instant::now()),
        };
        Ok(self.held.insert(held))
    }
}

impl Link for Borrowed<'_> {
    fn conn(&mut self) -> Result<&mut PgConnection, Error> {
        let (conn, _) = self.held()?;
        sql::roll_back_to(conn, 0);
        Ok(conn)
    }

    fn transaction<T, E: From<Error>>(
        &mut self,
        body: impl FnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<Result<T, E>, Error> {
        let queue = self.queue;
        let (conn, since) = self.held()?;
        Ok(sql::chained(conn, IDLE_LIMIT, body, || since.elapsed() < TURN && !queue.lock().waiting.is_empty()))
    }

    fn release(&mut self) {
        if let Some((mut conn, _)) = self.held.take() {
            sql::roll_back_to(&mut conn, 0);
        }
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.release();
    }
}
