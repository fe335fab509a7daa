//! Choosing the headers that follow the work.

use outbox_core::context;

#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, Error};

/// Adds a header to each message that this transaction sends from now on, and to each saga that it
/// starts. The header then follows the work: to whatever their handlers send, in any service, and
/// to a saga's commands, replies and hooks.
///
/// ```
/// # async fn example(pool: sqlx::PgPool) -> Result<(), outbox_lib::Error> {
/// let mut tx = pool.begin().await?;
/// outbox_lib::set_context_async(&mut tx, "tenant", "acme").await?;
/// outbox_lib::Outgoing::new("order.placed", "7").enqueue_async(&mut tx).await?;
/// # Ok(tx.commit().await?) }
/// ```
pub async fn set_context_async<D>(
    conn: &mut impl AsyncLink<D>,
    name: &str,
    value: &str,
) -> Result<(), Error> {
    Ok(context::set(&mut *conn.driver(), name, value).await?)
}

/// [`set_context_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn set_context(conn: &mut diesel::PgConnection, name: &str, value: &str) -> Result<(), Error> {
    Ok(blocking(conn, async |conn| {
        context::set(conn, name, value).await
    })?)
}
