//! Looking at sagas by id, and moving them without their closures.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use serde::Serialize;
use serde_json::Value;

pub use crate::saga::operate::fire;
use crate::{
    Error, row,
    saga::{HistoryLine, Resolution, instance, operate},
    sql,
};

row! {
    #[derive(Serialize)]
    pub struct Summary {
        pub id: String,
        pub name: String,
        pub key: String,
        pub state: String,
        pub step: Option<String>,
        pub version: i32,
        pub created_at: DateTime<Utc>,
        pub updated_at: DateTime<Utc>,
    }
}

#[derive(Serialize)]
pub struct Whole {
    #[serde(flatten)]
    pub summary: Summary,
    pub data: Option<Value>,
    pub history: Vec<HistoryLine>,
}

/// Stuck sagas first, then unfinished ones, each kind newest first.
pub fn list(conn: &mut PgConnection, limit: i64) -> Result<Vec<Summary>, Error> {
    sql::all(
        conn,
        "SELECT id::text, name, key, state, step, version, created_at, updated_at
         FROM (VALUES ('stuck', 1), ('running', 2), ('compensating', 2), ('completed', 3), ('compensated', 3)) kind (wanted, rank),
              LATERAL (SELECT * FROM outbox.saga WHERE state = wanted ORDER BY created_at DESC LIMIT $1) saga
         ORDER BY rank, created_at DESC LIMIT $1",
        &[&limit],
    )
}

pub fn find(conn: &mut PgConnection, id: &str) -> Result<Summary, Error> {
    sql::optional(
        conn,
        "SELECT id::text, name, key, state, step, version, created_at, updated_at FROM outbox.saga
         WHERE id = substring(lower($1) FROM '^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$')::uuid",
        &[&id.trim()],
    )?
    .ok_or_else(|| {
        Error::Invalid(format!("there is no saga with the id {id:?}: `outbox-relay saga list` shows the ids"))
    })
}

pub fn show(conn: &mut PgConnection, id: &str) -> Result<Whole, Error> {
    let summary = find(conn, id)?;
    let data: String = sql::one(conn, "SELECT data FROM outbox.saga WHERE id = $1::uuid", &[&summary.id])?;
    Ok(Whole { data: super::readable(data.as_bytes()), history: instance::history(conn, &summary.id)?, summary })
}

/// What a person can do to a saga.
pub enum Action {
    Retry,
    Resolve { resolution: Resolution, force: bool },
    Cancel,
    Forget,
}

pub fn act(conn: &mut PgConnection, id: &str, action: Action) -> Result<(), Error> {
    operate::on_saga(conn, id, |conn, saga| match action {
        Action::Retry => operate::retry(conn, saga),
        Action::Resolve { resolution, force } => operate::resolve(conn, saga, resolution, force),
        Action::Cancel => operate::cancel(conn, saga),
        Action::Forget => operate::forget(conn, saga),
    })
}
