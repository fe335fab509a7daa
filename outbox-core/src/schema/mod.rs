//! Creates, upgrades and checks the `outbox` schema.

mod migrations;
mod upgrade;

pub use upgrade::{
    all_at_once, default_service, name_to_restore, restore_rows, rows_script, script,
};

use crate::{
    Error, ErrorClass,
    database::{self, Driver, schema_name},
};

/// The version of the schema that this program was built for.
pub const VERSION: i32 = migrations::MIGRATIONS.len() as i32;

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Creates or upgrades the schema, and returns the service's name.
pub async fn migrate(conn: &mut dyn Driver, service: Option<&str>) -> Result<String, Error> {
    if version(conn).await? == 0 {
        upgrade::all_at_once(conn, service).await?;
    } else {
        restore_rows(conn, service).await?;
        // A wrong DATABASE_URL must not upgrade another service, and so stop its workers.
        check_name(conn, service).await?;
        upgrade::step_by_step(conn).await?;
    }
    let name = check(conn, service).await?;
    match repair_sequences(conn).await {
        Err(error) if error.class() == Some(ErrorClass::Contention) && conn.depth() == 0 => {
            tracing::warn!(%error, "cannot check the sequences now; the relay will");
        }
        repaired => repaired?,
    }
    Ok(name)
}

/// Raises the sequences that are behind their tables, as after a move by logical replication.
pub async fn repair_sequences(conn: &mut dyn Driver) -> Result<(), Error> {
    let repair = "SELECT outbox.repair_sequences()";
    for sequence in database::all::<String>(conn, repair, &[]).await? {
        tracing::warn!(sequence, "a sequence was behind its table; raised it");
    }
    Ok(())
}

pub const PLAIN_NAME: &str = "1 to 100 letters, digits, '_', '-' or '.'";

/// Whether a name is safe inside routing keys and correlation ids.
pub fn is_plain_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

/// Whether the schema is missing, or has yet to be migrated for this program.
pub async fn is_behind(conn: &mut dyn Driver) -> Result<bool, Error> {
    Ok(version(conn).await? < migrations::MIGRATIONS.len() || !has_rows(conn).await?)
}

/// Whether the schema is there, but not the rows that `migrate` put in it.
pub async fn lacks_rows(conn: &mut dyn Driver) -> Result<bool, Error> {
    Ok(version(conn).await? > 0 && !has_rows(conn).await?)
}

async fn has_rows(conn: &mut dyn Driver) -> Result<bool, Error> {
    let has_rows = "SELECT EXISTS (SELECT FROM outbox.migration)
        AND EXISTS (SELECT FROM outbox.service) AND EXISTS (SELECT FROM outbox.lease)";
    database::one(conn, has_rows, &[]).await
}

/// How many migrations the database has had.
pub async fn version(conn: &mut dyn Driver) -> Result<usize, Error> {
    let exists = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = $1
         AND tablename = 'migration')";
    if !database::one::<bool>(conn, exists, &[&schema_name::get()]).await? {
        return Ok(0);
    }
    let recorded = "SELECT max(version) FROM outbox.migration";
    let version = match database::one::<Option<i32>>(conn, recorded, &[]).await? {
        Some(version) => version,
        None => return version_without_rows(conn).await,
    };
    Ok(usize::try_from(version).unwrap_or(0))
}

async fn version_without_rows(conn: &mut dyn Driver) -> Result<usize, Error> {
    let can_tell = "SELECT to_regproc(quote_ident($1) || '.installed_version') IS NOT NULL";
    if !database::one::<bool>(conn, can_tell, &[&schema_name::get()]).await? {
        return Ok(migrations::FIRST_RELEASE);
    }
    let version: i32 = database::one(conn, "SELECT outbox.installed_version()", &[]).await?;
    Ok(usize::try_from(version).unwrap_or(0))
}

/// Checks that the schema serves this program and belongs to `service`. Returns the recorded name.
pub async fn check(conn: &mut dyn Driver, service: Option<&str>) -> Result<String, Error> {
    match version(conn).await? {
        0 => Err(Error::no_schema()),
        _ if !has_rows(conn).await? => Err(Error::Schema(
            "the outbox schema has lost its own rows, as after a schema-only dump or a TRUNCATE: \
             start the relay, or run `outbox-relay migrate`"
                .into(),
        )),
        found if found < migrations::MIGRATIONS.len() => Err(mismatch(
            found,
            &format!(
                "upgrade the relay to {RELEASE}, and let it migrate or run `outbox-relay migrate`"
            ),
        )),
        _ => match too_new(conn).await? {
            Some(error) => Err(error),
            None => check_name(conn, service).await,
        },
    }
}

/// The error to stop with, if a newer release has migrated the schema and it no longer serves this
/// program.
pub async fn too_new(conn: &mut dyn Driver) -> Result<Option<Error>, Error> {
    let read = "SELECT coalesce(max(version), 0), coalesce(max(coalesce(serves, version)), 0)
         FROM outbox.migration";
    let (found, oldest_served): (i32, i32) = database::one(conn, read, &[]).await?;
    let remedy = "a newer release has migrated it, so upgrade this program to that release";
    Ok((oldest_served > VERSION).then(|| mismatch(found, remedy)))
}

fn mismatch(found: impl std::fmt::Display, remedy: &str) -> Error {
    Error::Schema(format!(
        "the outbox schema is at version {found}, and this program (release {RELEASE}) needs \
         {VERSION}: {remedy}"
    ))
}

async fn check_name(conn: &mut dyn Driver, service: Option<&str>) -> Result<String, Error> {
    let recorded: String = database::one(conn, "SELECT name FROM outbox.service", &[]).await?;
    match service {
        Some(other) if other != recorded => Err(Error::Schema(format!(
            "this database belongs to the service {recorded:?}, not {other:?}: \
             check DATABASE_URL and OUTBOX_SERVICE. \
             A second service needs an OUTBOX_SCHEMA of its own"
        ))),
        _ => Ok(recorded),
    }
}
