//! Creating and upgrading the `outbox` schema.

use outbox_core::schema;

use crate::{AsyncLink, Error};

/// Creates or upgrades the `outbox` schema, as `outbox-relay migrate` does, and returns the
/// service's name.
///
/// It is safe to run twice, or from two places at once. The first run records `service`, or else
/// the database's name. Later runs refuse any other name.
///
/// An upgrade runs beside the service's writers, in several transactions. So it cannot be part of
/// yours.
///
/// ```no_run
/// # async fn example(pool: sqlx::PgPool) -> Result<(), outbox_lib::Error> {
/// outbox_lib::migrate_async(&mut pool.acquire().await?, Some("orders")).await?;
/// # Ok(()) }
/// ```
pub async fn migrate_async<D>(
    conn: &mut impl AsyncLink<D>,
    service: Option<&str>,
) -> Result<String, Error> {
    Ok(schema::migrate(&mut *conn.driver(), service).await?)
}

/// [`migrate_async`], on a blocking connection.
#[cfg(feature = "diesel")]
pub fn migrate(conn: &mut diesel::PgConnection, service: Option<&str>) -> Result<String, Error> {
    Ok(crate::drivers::blocking(conn, async |conn| {
        schema::migrate(conn, service).await
    })?)
}
