//! Stopping and restarting the handling of one name.

use outbox_core::limits::{self, Signature};

#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, Error};

fn because(why: &str) -> Signature<'_> {
    Signature {
        who: None,
        why: Some(why),
    }
}

/// Stops all workers from taking messages of this name, or for this listener, if the transaction
/// commits. They wait, and use no attempts. Returns `false` if it was paused already.
///
/// ```
/// # async fn example(conn: &mut sqlx::PgConnection) -> Result<(), outbox_lib::Error> {
/// outbox_lib::pause_async(conn, "email", "the provider is down").await?;
/// outbox_lib::resume_async(conn, "email", "it is back").await?;
/// # Ok(()) }
/// ```
pub async fn pause_async<D>(
    conn: &mut impl AsyncLink<D>,
    name: &str,
    why: &str,
) -> Result<bool, Error> {
    Ok(limits::set_paused(&mut *conn.driver(), name, true, because(why)).await?)
}

/// [`pause_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn pause(conn: &mut diesel::PgConnection, name: &str, why: &str) -> Result<bool, Error> {
    Ok(blocking(conn, async |conn| {
        limits::set_paused(conn, name, true, because(why)).await
    })?)
}

/// Ends a [pause](pause_async). Returns `false` if the name was not paused.
pub async fn resume_async<D>(
    conn: &mut impl AsyncLink<D>,
    name: &str,
    why: &str,
) -> Result<bool, Error> {
    Ok(limits::set_paused(&mut *conn.driver(), name, false, because(why)).await?)
}

/// [`resume_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn resume(conn: &mut diesel::PgConnection, name: &str, why: &str) -> Result<bool, Error> {
    Ok(blocking(conn, async |conn| {
        limits::set_paused(conn, name, false, because(why)).await
    })?)
}
