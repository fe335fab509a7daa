//! Taking back what was to be sent later.

use outbox_core::{outbox, schedules};

#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, Error};

/// Withdraws the [delayed](crate::Outgoing::deliver_at) message with this id, if the transaction
/// commits. Returns whether it came in time, so that the message is never delivered.
///
/// The id is then free: enqueue it again to move the message to another time.
///
/// ```
/// # use outbox_lib::Error;
/// async fn on_payment(tx: &mut sqlx::PgConnection, order: i64) -> Result<bool, Error> {
///     outbox_lib::withdraw_async(tx, &format!("reminder:{order}")).await
/// }
/// ```
pub async fn withdraw_async<D>(conn: &mut impl AsyncLink<D>, id: &str) -> Result<bool, Error> {
    Ok(outbox::withdraw(&mut *conn.driver(), id).await?)
}

/// [`withdraw_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn withdraw(conn: &mut diesel::PgConnection, id: &str) -> Result<bool, Error> {
    Ok(blocking(conn, async |conn| {
        outbox::withdraw(conn, id).await
    })?)
}

/// Ends a [schedule](crate::Outgoing::schedule_async), if the transaction commits. Returns whether
/// there was one with this name.
pub async fn unschedule_async<D>(conn: &mut impl AsyncLink<D>, name: &str) -> Result<bool, Error> {
    Ok(schedules::remove(&mut *conn.driver(), name).await?)
}

/// [`unschedule_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn unschedule(conn: &mut diesel::PgConnection, name: &str) -> Result<bool, Error> {
    Ok(blocking(conn, async |conn| {
        schedules::remove(conn, name).await
    })?)
}
