//! The record of what people have done.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use serde::Serialize;

use crate::{Error, row, sql};

#[derive(Clone)]
pub struct Person {
    pub who: String,
    pub why: Option<String>,
}

row! {
    #[derive(Serialize)]
    pub struct Entry {
        pub at: DateTime<Utc>,
        pub who: String,
        pub role: String,
        pub action: String,
        pub targets: Vec<String>,
        pub why: Option<String>,
    }
}

/// Call it in the action's own transaction.
pub(super) fn record(
    conn: &mut PgConnection,
    person: &Person,
    action: &str,
    targets: &Vec<String>,
) -> Result<(), Error> {
    let why = person.why.as_deref().filter(|why| !why.is_empty()).map(sql::storable);
    let record = "INSERT INTO outbox.audit (who, action, targets, why) VALUES (left($1, 200), $2, $3, left($4, 2000))";
    sql::run(conn, record, &[&sql::storable(&person.who), &action, targets, &why]).map(drop)
}

/// Newest first.
pub fn list(conn: &mut PgConnection, limit: i64) -> Result<Vec<Entry>, Error> {
    sql::all(conn, "SELECT at, who, role, action, targets, why FROM outbox.audit ORDER BY at DESC LIMIT $1", &[&limit])
}
