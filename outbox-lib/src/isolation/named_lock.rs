//! A saga's lock on any name.

use outbox_core::locks;

use crate::{AsyncLink, Error};

/// Locks a named resource until the saga ends.
///
/// Call it in a step's handler, or in the writes of
/// [`start_with_async`](crate::Saga::start_with_async). A step that gets [`Error::Locked`] and
/// passes it on with `?` waits its turn.
///
/// ```no_run
/// # async fn step(tx: &mut sqlx::PgConnection) -> anyhow::Result<()> {
/// outbox_lib::lock_async(tx, "the monthly report").await?;
/// # Ok(()) }
/// ```
pub async fn lock_async<D>(conn: &mut impl AsyncLink<D>, resource: &str) -> Result<(), Error> {
    Ok(locks::take(&mut *conn.driver(), resource).await?)
}

/// [`lock_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn lock(conn: &mut diesel::PgConnection, resource: &str) -> Result<(), Error> {
    Ok(crate::drivers::blocking(conn, async |conn| {
        locks::take(conn, resource).await
    })?)
}
