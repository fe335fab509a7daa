//! Running a read-modify-write again after a conflict.

use std::{any::Any, time::Duration};

use outbox_core::database::{Driver, Transaction};

use crate::{AsyncLink, Error, drivers};

/// Runs a read-modify-write in a transaction, and again after each conflict, with a random pause,
/// up to `tries` times in all.
///
/// Inside another transaction, each try is a savepoint. Only [`Error::Conflict`] is retried there,
/// since any other conflict needs the outer transaction to start over. A handler needs none of
/// this: its worker runs it again.
///
/// ```
/// # use outbox_lib::Error;
/// # async fn add_interest(_: &mut sqlx::PgConnection, _: i64) -> Result<(), Error> { Ok(()) }
/// async fn close_the_month(conn: &mut sqlx::PgConnection, id: i64) -> Result<(), Error> {
///     outbox_lib::retry_on_conflict_async(conn, 20, async |tx| add_interest(tx, id).await).await
/// }
/// ```
pub async fn retry_on_conflict_async<D, Link: AsyncLink<D>, T>(
    conn: &mut Link,
    tries: u32,
    body: impl AsyncFnOnce(&mut Link::Connection) -> Result<T, Error> + Clone,
) -> Result<T, Error> {
    retry(&mut *conn.driver(), tries, body).await
}

/// [`retry_on_conflict_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn retry_on_conflict<T>(
    conn: &mut diesel::PgConnection,
    tries: u32,
    body: impl FnMut(&mut diesel::PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    let body = std::cell::RefCell::new(body);
    drivers::blocking(conn, async |conn| {
        retry(conn, tries, async |conn| body.borrow_mut()(conn)).await
    })
}

async fn retry<Connection: Any, T>(
    conn: &mut dyn Driver,
    tries: u32,
    body: impl AsyncFnOnce(&mut Connection) -> Result<T, Error> + Clone,
) -> Result<T, Error> {
    let is_nested = conn.depth() > 0;
    let mut tried = 0;
    loop {
        let transaction = Transaction::begin_as_user(conn).await?;
        let result = body.clone()(drivers::lend(conn)?).await;
        tried += 1;
        match transaction.end(conn, result).await {
            Err(Error::Conflict { .. }) if tried < tries => {}
            Err(error) if tried < tries && error.is_conflict() && !is_nested => {}
            result => return result,
        }
        // Up to 1 ms at first, and up to 256 ms in the end.
        conn.sleep(Duration::from_micros(fastrand::u64(..500 << tried.min(9))))
            .await;
    }
}
