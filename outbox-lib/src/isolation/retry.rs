//! Running a read-modify-write again after a conflict.

use std::{any::Any, fmt::Display, time::Duration};

use outbox_core::database::{Driver, Transaction};

use crate::{AsyncLink, Error, drivers, handler::cause, noted::Notes};

/// Runs a read-modify-write in a transaction, and again after each conflict, with a random pause,
/// up to `tries` times in all.
///
/// Inside another transaction, each try is a savepoint. Only [`Error::Conflict`] is retried there,
/// since any other conflict needs the outer transaction to start over. A handler needs none of
/// this: its worker runs it again.
///
/// The closure may return any error that can hold ours, such as anyhow's.
///
/// ```
/// # use outbox_lib::Error;
/// # async fn add_interest(_: &mut sqlx::PgConnection, _: i64) -> Result<(), Error> { Ok(()) }
/// async fn close_the_month(conn: &mut sqlx::PgConnection, id: i64) -> Result<(), Error> {
///     outbox_lib::retry_on_conflict_async(conn, 20, async |tx| add_interest(tx, id).await).await
/// }
/// ```
pub async fn retry_on_conflict_async<D, Link: AsyncLink<D>, T, E>(
    conn: &mut Link,
    tries: u32,
    body: impl AsyncFnOnce(&mut Link::Connection) -> Result<T, E> + Clone,
) -> Result<T, E>
where
    E: From<Error> + Display + 'static,
{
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

async fn retry<Connection: Any, T, E: From<Error> + Display + 'static>(
    conn: &mut dyn Driver,
    tries: u32,
    body: impl AsyncFnOnce(&mut Connection) -> Result<T, E> + Clone,
) -> Result<T, E> {
    let depth = conn.depth();
    let mut tried = 0;
    loop {
        let mut notes = Notes::default();
        let result = notes.during(try_once(conn, body.clone())).await;
        tried += 1;
        // After a failed rollback, the next try would be a savepoint that never commits.
        let may_retry = tried < tries && conn.depth() == depth;
        match result {
            Err(error) if may_retry && is_conflict(&error, &notes, depth > 0) => {}
            result => {
                notes.pass_on();
                return result;
            }
        }
        // Up to 1 ms at first, and up to 256 ms in the end.
        let pause = Duration::from_micros(fastrand::u64(..500 << tried.min(9)));
        conn.sleep(pause).await;
    }
}

async fn try_once<Connection: Any, T, E: From<Error>>(
    conn: &mut dyn Driver,
    body: impl AsyncFnOnce(&mut Connection) -> Result<T, E>,
) -> Result<T, E> {
    let ours = |error| E::from(Error::from(error));
    let transaction = Transaction::begin_as_user(conn).await.map_err(ours)?;
    let work = async {
        let value = body(drivers::lend(conn).map_err(ours)?).await?;
        // If `body` swallowed an SQL error, the commit would roll back and report success.
        conn.batch("SELECT").await.map_err(ours)?;
        Ok(value)
    };
    let result: Result<T, E> = work.await;
    match result {
        Ok(_) => transaction.commit(conn).await.map_err(ours)?,
        Err(_) => transaction.roll_back(conn).await,
    }
    result
}

/// A user's error type cannot be looked into, so this goes by what arose during the try. A wrong
/// yes only costs another try.
fn is_conflict(error: &(impl Display + 'static), notes: &Notes, is_nested: bool) -> bool {
    match (error as &dyn Any).downcast_ref::<Error>() {
        Some(error) => matches!(error, Error::Conflict { .. }) || !is_nested && error.is_conflict(),
        None if is_nested => notes.conflicts().any(cause::is_version_conflict),
        None => {
            notes.conflicts().next().is_some()
                || cause::sounds_like_contention(&format!("{error:#}"))
        }
    }
}
