//! The record of what people have done.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use outbox_core::{Error, limits::Signature, row};
use serde::Serialize;

use crate::database::sql;

/// Who gives one command, and why.
pub struct Person {
    who: String,
    why: Option<String>,
    command: i64,
}

impl Person {
    pub fn new(who: String, why: Option<String>) -> Self {
        Self {
            who,
            why,
            command: fastrand::i64(..),
        }
    }

    /// For the actions that SQL records by itself.
    pub(super) fn signature(&self) -> Signature<'_> {
        Signature {
            who: Some(&self.who),
            why: self.why.as_deref(),
        }
    }
}

row! {
    #[derive(Serialize)]
    pub struct Entry {
        pub at: DateTime<Utc>,
        pub who: String,
        pub role: String,
        pub action: String,
        pub count: i64,
        /// The first few. The table has them all.
        pub targets: Vec<String>,
        pub why: Option<String>,
    }
}

/// Call it in the action's own transaction.
pub(super) fn record(
    conn: &mut PgConnection,
    person: &Person,
    action: &str,
    targets: &[String],
) -> Result<(), Error> {
    let why = person
        .why
        .as_deref()
        .filter(|why| !why.is_empty())
        .map(sql::storable);
    let record = "INSERT INTO outbox.audit (who, action, targets, why, command)
         VALUES (left($1, 200), $2, $3, left($4, 2000), $5)";
    sql::run(
        conn,
        record,
        &[
            &sql::storable(&person.who),
            &action,
            &targets,
            &why,
            &person.command,
        ],
    )
    .map(drop)
}

/// One entry for each command, newest first.
pub fn list(conn: &mut PgConnection, limit: i64) -> Result<Vec<Entry>, Error> {
    sql::all(
        conn,
        "SELECT min(at), who, role, action, sum(cardinality(targets)), min(targets[:5]), why
         FROM (SELECT * FROM outbox.audit ORDER BY at DESC LIMIT greatest($1, 20000)) recent
         GROUP BY command, who, role, action, why ORDER BY 1 DESC LIMIT $1",
        &[&limit],
    )
}
