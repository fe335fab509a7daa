//! Creates, upgrades and checks the `outbox` schema.

mod migrations;
mod upgrade;

use diesel::PgConnection;
pub(crate) use upgrade::all_at_once;
pub use upgrade::script;

use crate::{Error, sql};

/// The version of the schema that this program was built for.
pub const VERSION: i32 = migrations::MIGRATIONS.len() as i32;

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Creates or upgrades the `outbox` schema, as `outbox-relay migrate` does, and returns the
/// service's name.
///
/// It is safe to run twice, or from two places at once. The first run records `service`, or else
/// the database's name. Later runs refuse any other name.
///
/// An upgrade runs beside the service's writers, in several transactions. So it cannot be part of yours.
pub fn migrate(conn: &mut PgConnection, service: Option<&str>) -> Result<String, Error> {
    if version(conn)? == 0 {
        upgrade::all_at_once(conn, service)?;
    } else {
        // A wrong DATABASE_URL must not upgrade another service, and so stop its workers.
        check_name(conn, service)?;
        upgrade::step_by_step(conn)?;
    }
    check(conn, service)
}

pub(crate) const PLAIN_NAME: &str = "1 to 100 letters, digits, '_', '-' or '.'";

/// Whether a name is safe inside routing keys and correlation ids.
pub(crate) fn is_plain_name(name: &str) -> bool {
    (1..=100).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

/// How many migrations the database has had.
pub fn version(conn: &mut PgConnection) -> Result<usize, Error> {
    let exists = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'outbox' AND tablename = 'migration')";
    if !sql::one::<bool>(conn, exists, &[])? {
        return Ok(0);
    }
    let version: i32 = sql::one(conn, "SELECT coalesce(max(version), 0) FROM outbox.migration", &[])?;
    Ok(usize::try_from(version).unwrap_or(0))
}

/// Checks that the schema serves this program and belongs to `service`. Returns the recorded name.
pub fn check(conn: &mut PgConnection, service: Option<&str>) -> Result<String, Error> {
    match version(conn)? {
        0 => Err(Error::no_schema()),
        found if found < migrations::MIGRATIONS.len() => Err(mismatch(
            found,
            &format!("upgrade the relay to {RELEASE}, and let it migrate or run `outbox-relay migrate`"),
        )),
        _ => too_new(conn)?.map_or_else(|| check_name(conn, service), Err),
    }
}

/// The error to stop with, if a newer release has migrated the schema and it no longer serves this program.
pub fn too_new(conn: &mut PgConnection) -> Result<Option<Error>, Error> {
    let read = "SELECT coalesce(max(version), 0), coalesce(max(coalesce(serves, version)), 0) FROM outbox.migration";
    let (found, oldest_served): (i32, i32) = sql::one(conn, read, &[])?;
    let remedy = "a newer release has migrated it, so upgrade this program to that release";
    Ok((oldest_served > VERSION).then(|| mismatch(found, remedy)))
}

fn mismatch(found: impl std::fmt::Display, remedy: &str) -> Error {
    Error::Schema(format!(
        "the outbox schema is at version {found}, and this program (release {RELEASE}) needs {VERSION}: {remedy}"
    ))
}

fn check_name(conn: &mut PgConnection, service: Option<&str>) -> Result<String, Error> {
    let recorded: String = sql::one(conn, "SELECT name FROM outbox.service", &[])?;
    match service {
        Some(other) if other != recorded => Err(Error::Schema(format!(
            "this database belongs to the service {recorded:?}, not {other:?}: check DATABASE_URL and OUTBOX_SERVICE"
        ))),
        _ => Ok(recorded),
    }
}
