//! `outbox_core::schema`, on a blocking connection.

use diesel::PgConnection;
pub use outbox_core::schema::VERSION;
use outbox_core::{Error, schema};

use super::sql;

pub fn check(conn: &mut PgConnection, service: Option<&str>) -> Result<String, Error> {
    sql::on(conn, async |conn| schema::check(conn, service).await)
}

pub fn migrate(conn: &mut PgConnection, service: Option<&str>) -> Result<String, Error> {
    sql::on(conn, async |conn| schema::migrate(conn, service).await)
}

pub fn too_new(conn: &mut PgConnection) -> Result<Option<Error>, Error> {
    sql::on(conn, async |conn| schema::too_new(conn).await)
}

pub fn version(conn: &mut PgConnection) -> Result<usize, Error> {
    sql::on(conn, async |conn| schema::version(conn).await)
}

pub fn restore_rows(conn: &mut PgConnection, service: Option<&str>) -> Result<(), Error> {
    sql::on(conn, async |conn| schema::restore_rows(conn, service).await)
}

pub fn lacks_rows(conn: &mut PgConnection) -> Result<bool, Error> {
    sql::on(conn, async |conn| schema::lacks_rows(conn).await)
}
