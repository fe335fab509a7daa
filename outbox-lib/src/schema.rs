//! Creates and upgrades the `outbox` schema.

use std::time::Duration;

use diesel::{PgConnection, connection::SimpleConnection};

use crate::{Error, error::sqlstate, sql};

macro_rules! migrations {
    ($($name:literal),*) => { &[$(include_str!(concat!("../migrations/", $name, "/up.sql"))),*] };
}

/// A schema's version is the number of these that it has had. One that older programs can live
/// with ends by saying so: `UPDATE outbox.migration SET serves = 9 WHERE version = 10`.
const MIGRATIONS: &[&str] = migrations![
    "0001_service",
    "0002_enqueue",
    "0003_publish",
    "0004_inbox",
    "0005_barrier",
    "0006_dead_letters",
    "0007_sagas",
    "0008_locks",
    "0009_upkeep"
];

/// The number spells "outbox".
const LOCK: &str = "SELECT pg_advisory_xact_lock(122550255775608);\n";

const VERSION_TABLE: &str = "DO $$ BEGIN
    IF to_regnamespace('outbox') IS NULL THEN CREATE SCHEMA outbox; END IF;
END $$;
CREATE TABLE outbox.migration (
    version    integer PRIMARY KEY,
    -- The oldest version whose programs still work after it; by default, its own.
    serves     integer,
    applied_at timestamptz NOT NULL DEFAULT now()
);
";

/// Creates or upgrades the `outbox` schema, as `outbox-relay migrate` does, and returns the
/// service's name.
///
/// It is safe to run twice, or from two places at once. The first run records `service`, or else
/// the database's name. Later runs refuse any other name.
pub fn migrate(conn: &mut PgConnection, service: Option<&str>) -> Result<String, Error> {
    sql::transaction(conn, Duration::from_secs(10), |conn| {
        conn.batch_execute(LOCK)?;
        let applied = version(conn)?;
        if applied < MIGRATIONS.len() {
            let (database, encoding): (String, String) =
                sql::one(conn, "SELECT current_database()::text, current_setting('server_encoding')", &[])?;
            if encoding != "UTF8" {
                return Err(Error::Schema(format!(
                    "the database's encoding is {encoding}, which cannot hold every message: use a UTF8 database"
                )));
            }
            conn.batch_execute(&statements(applied, service.unwrap_or(&database))?).map_err(|error| match sqlstate(
                &error,
            )
            .as_deref()
            {
                Some("42501") => Error::Schema(format!(
                    "this role may not migrate the outbox schema ({error}): have an administrator run \
                     `CREATE SCHEMA outbox AUTHORIZATION <role>`, or migrate as the schema's owner"
                )),
                _ => error.into(),
            })?;
        }
        check(conn, service)
    })
}

/// The script that takes a schema from the version `applied` to the current one.
pub fn script(applied: usize, service: &str) -> Result<String, Error> {
    Ok(format!("BEGIN;\n{LOCK}{}COMMIT;\n", statements(applied, service)?))
}

fn statements(applied: usize, service: &str) -> Result<String, Error> {
    let mut text = String::from(if applied == 0 { VERSION_TABLE } else { "" });
    for (version, migration) in (1..).zip(MIGRATIONS).skip(applied) {
        text += &format!("\nINSERT INTO outbox.migration VALUES ({version});\n{migration}");
    }
    if applied == 0 {
        check_service_name(service)?;
        text += &format!("\nINSERT INTO outbox.service (name, queue) VALUES ('{service}', 'outbox.{service}');\n");
    }
    Ok(text)
}

fn check_service_name(name: &str) -> Result<(), Error> {
    // `outbox.dead` is the dead letters' queue.
    if is_plain_name(name) && name != "dead" {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} cannot be a service's name: set OUTBOX_SERVICE to {PLAIN_NAME}, other than \"dead\""
    )))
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
    let (found, needed, release) = (version(conn)?, MIGRATIONS.len(), env!("CARGO_PKG_VERSION"));
    if found == 0 {
        return Err(Error::no_schema());
    }
    let oldest_served: i32 = sql::one(conn, "SELECT max(coalesce(serves, version)) FROM outbox.migration", &[])?;
    if found < needed || oldest_served.unsigned_abs() as usize > needed {
        let remedy = if found < needed {
            format!("upgrade the relay to {release}, and let it migrate or run `outbox-relay migrate`")
        } else {
            "a newer release has migrated it, so upgrade this program to that release".into()
        };
        return Err(Error::Schema(format!(
            "the outbox schema is at version {found}, and this program (release {release}) needs {needed}: {remedy}"
        )));
    }
    let recorded: String = sql::one(conn, "SELECT name FROM outbox.service", &[])?;
    match service {
        Some(other) if other != recorded => Err(Error::Schema(format!(
            "this database belongs to the service {recorded:?}, not {other:?}: check DATABASE_URL and OUTBOX_SERVICE"
        ))),
        _ => Ok(recorded),
    }
}
