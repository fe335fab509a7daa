//! Runs the migrations, or writes them out as a script.
//!
//! A new schema is made in one transaction. A schema in use is upgraded one migration at a time, so
//! that its writers never wait long. No step keeps state in the session, so all of it works through
//! a pooler.

use std::time::{Duration, Instant};

use super::{
    PLAIN_NAME, is_plain_name, lacks_rows,
    migrations::{MIGRATIONS, Migration, VERSION_TABLE, expand},
    version,
};
use crate::{
    Error, ErrorClass,
    database::{self, Driver, Transaction, schema_name},
};

/// Migrations take turns under this lock. The number spells "outbox".
const LOCK: &str = "SELECT pg_advisory_xact_lock(122550255775608);\n";
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// How long one migration is tried again while it cannot get its locks.
const PATIENCE: Duration = Duration::from_secs(600);

const SCRIPT_HEADER: &str = "\
-- Run this one statement at a time, and not inside a transaction: psql -v ON_ERROR_STOP=1 -f FILE
-- If it stops, nothing is lost. Print the script again, and it goes on from there.
";

/// Applies whatever is missing in one transaction, which may be the caller's. It also takes the
/// migrations' lock until that transaction ends.
pub async fn all_at_once(conn: &mut dyn Driver, service: Option<&str>) -> Result<(), Error> {
    let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
    let work = async {
        conn.batch(LOCK).await?;
        let applied = version(conn).await?;
        if applied >= MIGRATIONS.len() {
            return Ok(());
        }
        let default = default_service(conn).await?;
        run(
            conn,
            &one_transaction(applied, service.unwrap_or(&default))?,
        )
        .await
    };
    let result = work.await;
    transaction.end(conn, result).await
}

/// The service's name if none is given: the schema's, or with the default schema, the database's.
pub async fn default_service(conn: &mut dyn Driver) -> Result<String, Error> {
    match schema_name::get() {
        schema_name::DEFAULT => database::one(conn, "SELECT current_database()::text", &[]).await,
        schema => Ok(schema.into()),
    }
}

/// Upgrades a schema that others are using.
pub async fn step_by_step(conn: &mut dyn Driver) -> Result<(), Error> {
    let mut began = Instant::now();
    loop {
        let applied = version(conn).await?;
        let Some(migration) = MIGRATIONS.get(applied) else {
            return Ok(());
        };
        if conn.depth() > 0 {
            return Err(Error::Schema(
                "upgrading the outbox schema takes several transactions: \
                 call `migrate` outside yours"
                    .into(),
            ));
        }
        tracing::info!(version = applied + 1, "migrating the outbox schema");
        match apply(conn, migration, applied + 1).await {
            Ok(()) => began = Instant::now(),
            // Another process has got further meanwhile, and so this step no longer fits the
            // schema.
            Err(_) if version(conn).await.is_ok_and(|now| now > applied) => {}
            Err(error)
                if error.class() == Some(ErrorClass::Contention) && began.elapsed() < PATIENCE =>
            {
                tracing::warn!(%error, "the migration has to wait; trying again");
                // A random pause keeps two processes from colliding again.
                conn.sleep(Duration::from_millis(fastrand::u64(200..2000)))
                    .await;
            }
            Err(error) => return Err(error),
        }
    }
}

async fn apply(conn: &mut dyn Driver, migration: &Migration, version: usize) -> Result<(), Error> {
    if !migration.before.is_empty() {
        tracing::info!(
            "building indexes and converting rows; this waits for older transactions, such as a \
             backup's"
        );
    }
    for statement in migration.before {
        run(conn, &expand(statement)).await?;
    }
    let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
    let result = run(
        conn,
        &format!("{LOCK}{}", migration.on_live_schema(version)),
    )
    .await;
    transaction.end(conn, result).await
}

async fn run(conn: &mut dyn Driver, statements: &str) -> Result<(), Error> {
    conn.batch(statements)
        .await
        .map_err(|error| match error.sqlstate() {
            Some("42501") => Error::Schema(format!(
                "this role may not migrate the outbox schema ({error}): have an administrator run \
             `CREATE SCHEMA {} AUTHORIZATION <role>`, or migrate as the schema's owner",
                schema_name::quoted()
            )),
            Some("57014") => Error::Schema(format!(
                "a step of the migration was cancelled ({error}): \
             migrate again, and it goes on from there. If \
             statement_timeout ended it, add `options=-cstatement_timeout%3D0` to the query of \
             DATABASE_URL"
            )),
            _ => error,
        })
}

/// The script that takes a schema from the version `applied` to the current one.
pub fn script(applied: usize, service: &str) -> Result<String, Error> {
    if applied == 0 {
        return Ok(format!(
            "BEGIN;\n{LOCK}{}COMMIT;\n",
            one_transaction(0, service)?
        ));
    }
    let mut script = String::from(SCRIPT_HEADER);
    for (version, migration) in (1..).zip(MIGRATIONS).skip(applied) {
        script += &format!(
            "\n{}\nBEGIN ISOLATION LEVEL READ COMMITTED;\n{LOCK}{}\nCOMMIT;\n",
            expand(&migration.before.join("\n")),
            migration.on_live_schema(version)
        );
    }
    Ok(script)
}

fn one_transaction(applied: usize, service: &str) -> Result<String, Error> {
    let mut sql = if applied == 0 {
        expand(
            &[
                include_str!("../../sql/migrate/check_encoding.sql"),
                VERSION_TABLE,
            ]
            .concat(),
        )
    } else {
        String::new()
    };
    for (version, migration) in (1..).zip(MIGRATIONS).skip(applied) {
        sql += &migration.in_one_transaction(version);
    }
    if applied == 0 {
        sql += &rows_script(MIGRATIONS.len(), service)?;
        sql += &expand(&format!(
            "COMMENT ON COLUMN @schema@.service.name IS '{service}';\n"
        ));
    }
    Ok(sql)
}

/// The statements that give a schema of this version the rows that it cannot work without.
pub fn rows_script(version: usize, service: &str) -> Result<String, Error> {
    check_service_name(service)?;
    Ok(expand(include_str!("../../sql/migrate/restore_rows.sql"))
        .replace("@version@", &version.to_string())
        .replace("@service@", service))
}

/// The service's name for a schema that may have lost it. A comment on its column remembers it.
pub async fn name_to_restore(conn: &mut dyn Driver, given: Option<&str>) -> Result<String, Error> {
    let name = "SELECT coalesce((SELECT name FROM outbox.service), $1,
            col_description(attrelid, attnum), $2)
        FROM pg_attribute WHERE attrelid = 'outbox.service'::regclass AND attname = 'name'";
    let default = default_service(conn).await?;
    database::one(conn, name, &[&given, &default]).await
}

/// Puts those rows back, if the schema is there and they are not.
pub async fn restore_rows(conn: &mut dyn Driver, service: Option<&str>) -> Result<(), Error> {
    if !lacks_rows(conn).await? {
        return Ok(());
    }
    tracing::warn!("the outbox schema has lost its own rows; putting them back");
    let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
    let work = async {
        conn.batch(LOCK).await?;
        let name = name_to_restore(conn, service).await?;
        let script = rows_script(version(conn).await?, &name)?;
        run(conn, &script).await
    };
    let result = work.await;
    transaction.end(conn, result).await
}

fn check_service_name(name: &str) -> Result<(), Error> {
    // `outbox.dead` is the dead letters' queue.
    if is_plain_name(name) && name != "dead" {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} cannot be a service's name: set OUTBOX_SERVICE to {PLAIN_NAME}, other than \
         \"dead\""
    )))
}
