//! Answering a command after its handler has returned.

use outbox_core::inbox;
use serde::Serialize;

#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, Error};

/// Gives a deferred command its `ok` reply, if the transaction commits. `token` is the
/// [`Context::idempotency_key`](crate::Context::idempotency_key) that its handler got.
///
/// Returns `false` if the command had its answer already, so a webhook may come twice. A success
/// after a refusal is a fact, so it is recorded and returns `true`, with the alert `late_success`.
///
/// ```
/// # use outbox_lib::Error;
/// async fn on_webhook(tx: &mut sqlx::PgConnection, key: &str, paid: bool) -> Result<bool, Error> {
///     match paid {
///         true => outbox_lib::reply_async(tx, key, &"a receipt").await,
///         false => outbox_lib::refuse_async(tx, key, "the card was declined").await,
///     }
/// }
/// ```
pub async fn reply_async<D>(
    conn: &mut impl AsyncLink<D>,
    token: &str,
    reply: &impl Serialize,
) -> Result<bool, Error> {
    let reply = encode(reply)?;
    Ok(inbox::reply_later(&mut *conn.driver(), token, &reply).await?)
}

/// Refuses a deferred command, if the transaction commits. Otherwise like [`reply_async`].
pub async fn refuse_async<D>(
    conn: &mut impl AsyncLink<D>,
    token: &str,
    reason: &str,
) -> Result<bool, Error> {
    Ok(inbox::refuse_later(&mut *conn.driver(), token, reason).await?)
}

/// [`reply_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn reply(
    conn: &mut diesel::PgConnection,
    token: &str,
    reply: &impl Serialize,
) -> Result<bool, Error> {
    let reply = encode(reply)?;
    Ok(blocking(conn, async |conn| {
        inbox::reply_later(conn, token, &reply).await
    })?)
}

/// [`refuse_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn refuse(conn: &mut diesel::PgConnection, token: &str, reason: &str) -> Result<bool, Error> {
    Ok(blocking(conn, async |conn| {
        inbox::refuse_later(conn, token, reason).await
    })?)
}

pub(crate) fn encode(reply: &impl Serialize) -> Result<Vec<u8>, Error> {
    Ok(serde_json::to_vec(reply).map_err(outbox_core::Error::encode("the reply"))?)
}
