//! The query layer of `outbox-core`, for code that has a blocking connection and a thread.

use diesel::PgConnection;
pub use outbox_core::database::{Timestamp, seconds, storable};
use outbox_core::{
    Error,
    database::{self, Backend, Driver, FromRow, Params, ReadCommitted, Transaction},
};
use outbox_lib::drivers::Diesel;

/// Runs any of `outbox-core`'s functions. A blocking driver's futures are always ready.
pub fn on<T>(conn: &mut PgConnection, work: impl AsyncFnOnce(&mut dyn Driver) -> T) -> T {
    futures_lite::future::block_on(work(&mut *Diesel::driver(conn)))
}

pub fn all<T: FromRow>(
    conn: &mut PgConnection,
    sql: &'static str,
    params: Params,
) -> Result<Vec<T>, Error> {
    on(conn, async |conn| database::all(conn, sql, params).await)
}

pub fn one<T: FromRow>(
    conn: &mut PgConnection,
    sql: &'static str,
    params: Params,
) -> Result<T, Error> {
    on(conn, async |conn| database::one(conn, sql, params).await)
}

/// Returns how many rows it touched.
pub fn run(conn: &mut PgConnection, sql: &'static str, params: Params) -> Result<u64, Error> {
    on(conn, async |conn| {
        database::execute(conn, sql, params).await
    })
}

/// Runs statements that need not commit together, at READ COMMITTED.
pub fn at_read_committed<T>(
    conn: &mut PgConnection,
    isolation: ReadCommitted,
    body: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    let transaction = on(conn, async |conn| isolation.begin(conn).await)?;
    finish(conn, transaction, body)
}

/// Runs `body` in the caller's transaction, or else in one of its own.
pub fn atomically<T>(
    conn: &mut PgConnection,
    body: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    let transaction = on(conn, async |conn| Transaction::join_or_begin(conn).await)?;
    finish(conn, transaction, body)
}

/// Runs `body` in a transaction that waits no more than 2 s for a lock. It needs no schema.
pub fn with_brief_waits<T>(
    conn: &mut PgConnection,
    body: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    let setup = "SET LOCAL lock_timeout = '2s'";
    let transaction = on(conn, async |conn| {
        Transaction::begin_with(conn, setup).await
    })?;
    finish(conn, transaction, body)
}

fn finish<T>(
    conn: &mut PgConnection,
    transaction: Transaction,
    body: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    let result = body(conn);
    on(conn, async |conn| transaction.end(conn, result).await)
}
