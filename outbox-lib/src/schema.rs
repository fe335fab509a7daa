//! Creating and upgrading the `outbox` schema.

use outbox_core::{database::schema_name, schema};

use crate::{AsyncLink, Error};

/// Chooses the schema that this process uses, so that several services can share one database.
///
/// Without this call, it is the one in the variable `OUTBOX_SCHEMA`, or else `outbox`. Call it
/// before anything else of this library: it fails once another schema is in use. It sets nothing on
/// any connection, and so works through a pooler.
///
/// ```no_run
/// outbox_lib::set_schema("orders_outbox")?;
/// # Ok::<(), outbox_lib::Error>(())
/// ```
pub fn set_schema(name: &str) -> Result<(), Error> {
    Ok(schema_name::choose(name)?)
}

/// Creates or upgrades the `outbox` schema, as `outbox-relay migrate` does, and returns the
/// service's name.
///
/// It is safe to run twice, or from two places at once. The first run records `service`, or else
/// the database's name, or that of a [chosen schema](set_schema). Later runs refuse any other name.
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
