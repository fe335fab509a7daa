//! The one query layer: fixed SQL, typed parameters and typed rows, on any driver.
//!
//! Statements are written for the schema `outbox`. [`schema_name`] adapts them to any other.

mod driver;
mod param;
mod row;
pub mod schema_name;
mod transaction;

use std::time::Duration;

pub use driver::{Backend, BoxFuture, Driver};
pub use param::{Param, Shape, ToParam};
pub use row::{ColumnType, FromRow, Mismatch, Timestamp, Value};
pub use transaction::{ReadCommitted, Transaction};

use crate::Error;

/// The values for `$1`, `$2` and so on.
pub type Params<'a> = &'a [&'a dyn ToParam];

fn convert(params: Params<'_>) -> Vec<Param<'_>> {
    params.iter().map(|param| param.to_param()).collect()
}

/// All rows of a statement.
pub async fn all<T: FromRow>(
    conn: &mut dyn Driver,
    sql: &'static str,
    params: Params<'_>,
) -> Result<Vec<T>, Error> {
    let rows = conn
        .query(schema_name::adapt(sql)?, convert(params))
        .await?;
    let rows = rows.into_iter().map(|mut row| T::from_row(&mut row));
    rows.collect::<Result<_, _>>()
        .map_err(Error::decode("a row of the outbox schema"))
}

/// A statement's only row, if it has one.
pub async fn optional<T: FromRow>(
    conn: &mut dyn Driver,
    sql: &'static str,
    params: Params<'_>,
) -> Result<Option<T>, Error> {
    Ok(all(conn, sql, params).await?.pop())
}

/// A statement's only row.
pub async fn one<T: FromRow>(
    conn: &mut dyn Driver,
    sql: &'static str,
    params: Params<'_>,
) -> Result<T, Error> {
    optional(conn, sql, params).await?.ok_or(Error::NoRow)
}

/// Runs a statement, and returns how many rows it touched.
pub async fn execute(
    conn: &mut dyn Driver,
    sql: &'static str,
    params: Params<'_>,
) -> Result<u64, Error> {
    conn.execute(schema_name::adapt(sql)?, convert(params))
        .await
}

/// Runs a statement for its effect.
pub async fn run(
    conn: &mut dyn Driver,
    sql: &'static str,
    params: Params<'_>,
) -> Result<(), Error> {
    execute(conn, sql, params).await.map(drop)
}

/// A duration for `make_interval(secs => …)`, capped so that no date overflows.
pub fn seconds(duration: Duration) -> f64 {
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    duration.as_secs_f64().min(CENTURY)
}

/// Text as PostgreSQL accepts it: with no zero character.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\\0")
}
