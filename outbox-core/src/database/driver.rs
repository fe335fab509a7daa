//! All that the rest of the code needs from a database driver.

use std::{any::Any, pin::Pin, time::Duration};

use super::{Param, Value};
use crate::Error;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// One connection to PostgreSQL.
///
/// `outbox-lib` implements this, and does not export it. So it can change in any release.
///
/// It is used as a trait object. That costs one allocation for each round trip. In return, the
/// logic is compiled once, and a saga's type does not depend on its driver.
pub trait Driver: Send {
    /// Runs one prepared statement, and returns its rows.
    fn query<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Vec<Value>>, Error>>;

    /// Runs one prepared statement, and returns how many rows it touched.
    fn execute<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<u64, Error>>;

    /// Runs any number of statements with no parameters, in one round trip.
    fn batch<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<(), Error>>;

    /// Begins a transaction with this SQL. With none, it begins a plain one, or else a savepoint.
    ///
    /// It goes through the driver's own bookkeeping, so that the user's transactions nest in it.
    /// If the driver is dropped before the end, this work rolls back, and no earlier work does.
    fn begin<'a>(&'a mut self, sql: Option<&'a str>) -> BoxFuture<'a, Result<(), Error>>;

    /// Commits the innermost transaction or savepoint.
    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>>;

    /// Rolls back the transaction or savepoint that began at this depth, and any inside it.
    fn roll_back_to(&mut self, depth: usize) -> BoxFuture<'_, Result<(), Error>>;

    /// 0 outside a transaction, 1 inside one, and one more for each savepoint.
    fn depth(&mut self) -> usize;

    /// Keeps a pool's connection from being used again, as when a statement may still be running.
    fn discard(&mut self);

    /// Waits in the way that suits this driver's threads.
    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()>;

    /// The driver's own connection type, for the user's code.
    fn connection(&mut self) -> &mut dyn Any;
}

/// Names a driver: `Diesel`, `DieselAsync` or `Sqlx`. It cannot be implemented outside this
/// project.
pub trait Backend: 'static {
    /// The connection that handlers get.
    type Connection: Send + 'static;

    /// Runs the query layer on one of its connections.
    fn driver(conn: &mut Self::Connection) -> Box<dyn Driver + '_>;
}
