//! Listing and breaking locks.

use diesel::PgConnection;
use outbox_core::{Error, row};
use serde::Serialize;
use serde_json::Value;

use super::audit::{self, Person};
use crate::database::sql;

row! {
    #[derive(Serialize)]
    pub struct Lock {
        pub resource: String,
        pub saga: String,
        pub saga_id: String,
        pub age_seconds: f64,
        /// Each has `saga`, `saga_id` and `age_seconds`, in the order of their turns.
        pub waiters: Value,
    }
}

/// Oldest first.
pub fn list(
    conn: &mut PgConnection,
    resource: Option<&str>,
    limit: i64,
) -> Result<Vec<Lock>, Error> {
    sql::all(
        conn,
        "SELECT resource, saga_name, saga_id::text, extract(epoch
         FROM now() - since)::float8, to_jsonb(ARRAY(
             SELECT jsonb_build_object('saga', headers -> 'outbox-saga', 'saga_id', (call).id,
                 'age_seconds', extract(epoch FROM now() - waiting_since))
             FROM outbox.inbox WHERE waits_for = resource ORDER BY waiting_since LIMIT 100))
         FROM (SELECT * FROM outbox.lock WHERE $1::text IS NULL OR resource = $1 ORDER BY since
             LIMIT $2) held ORDER BY since",
        &[&resource, &limit],
    )
}

/// Returns whether that saga still held it.
pub fn break_lock(conn: &mut PgConnection, lock: &Lock, person: &Person) -> Result<bool, Error> {
    sql::atomically(conn, |conn| {
        let broken = sql::run(
            conn,
            "DELETE FROM outbox.lock WHERE resource = $1 AND saga_id = $2::uuid",
            &[&lock.resource, &lock.saga_id],
        )?;
        sql::run(conn, "SELECT outbox.wake($1)", &[&lock.resource])?;
        if broken > 0 {
            audit::record(
                conn,
                person,
                "lock break",
                &[format!("{} of {}", lock.resource, lock.saga_id)],
            )?;
        }
        Ok(broken > 0)
    })
}
