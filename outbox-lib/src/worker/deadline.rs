//! A limit on each of an async worker's own statements.
//!
//! A link can go silent with its socket open, and sqlx has no setting that notices. The worker
//! would wait on it for ever, while the rest of the pool recovers.

use std::{any::Any, time::Duration};

use outbox_core::{
    Error,
    database::{BoxFuture, Driver, Param, Value},
};

use crate::drivers::runtime::Runtime;

const LIMIT: Duration = Duration::from_secs(20);

pub struct WithDeadline {
    conn: Box<dyn Driver>,
    runtime: Runtime,
    /// Off while a handler runs and commits. Those may be slow, and have the handler's timeout.
    pub is_on: bool,
    /// Set from the start of a statement until its answer. So it stays set if none came.
    is_unanswered: bool,
    has_timed_out: bool,
}

impl WithDeadline {
    pub fn new(conn: Box<dyn Driver>, runtime: Runtime) -> Self {
        Self {
            conn,
            runtime,
            is_on: true,
            is_unanswered: false,
            has_timed_out: false,
        }
    }

    fn limited<'a, T: Send>(
        &'a mut self,
        statement: impl FnOnce(&'a mut dyn Driver) -> BoxFuture<'a, Result<T, Error>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T, Error>> {
        if !self.is_on || !self.runtime.is_async() {
            return statement(&mut *self.conn);
        }
        Box::pin(async move {
            if !self.has_timed_out {
                self.is_unanswered = true;
                if let Some(result) = self
                    .runtime
                    .timeout(LIMIT, statement(&mut *self.conn))
                    .await
                {
                    self.is_unanswered = false;
                    return result;
                }
                self.has_timed_out = true;
            }
            let problem = format!("the database gave no answer within {LIMIT:?}");
            Err(Error::NoConnection(problem.into()))
        })
    }
}

impl Drop for WithDeadline {
    fn drop(&mut self) {
        if self.is_unanswered {
            self.conn.discard();
        }
    }
}

impl Driver for WithDeadline {
    fn query<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Vec<Value>>, Error>> {
        self.limited(move |conn| conn.query(sql, params))
    }

    fn execute<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<u64, Error>> {
        self.limited(move |conn| conn.execute(sql, params))
    }

    fn batch<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        self.limited(move |conn| conn.batch(sql))
    }

    fn begin<'a>(&'a mut self, sql: Option<&'a str>) -> BoxFuture<'a, Result<(), Error>> {
        self.limited(move |conn| conn.begin(sql))
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        self.limited(|conn| conn.commit())
    }

    fn roll_back_to(&mut self, depth: usize) -> BoxFuture<'_, Result<(), Error>> {
        self.limited(move |conn| conn.roll_back_to(depth))
    }

    fn depth(&mut self) -> usize {
        self.conn.depth()
    }

    fn discard(&mut self) {
        self.conn.discard();
    }

    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        self.conn.sleep(time)
    }

    fn connection(&mut self) -> &mut dyn Any {
        self.conn.connection()
    }
}
