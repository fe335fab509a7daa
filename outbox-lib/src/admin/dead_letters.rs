//! Listing, replaying and discarding dead letters.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use serde::Serialize;
use serde_json::Value;

use crate::{Error, row, sql};

row! {
    #[derive(Serialize)]
    pub struct DeadLetter {
        pub id: i64,
        pub message_id: String,
        pub name: String,
        pub reason: String,
        pub error: String,
        pub attempts: i32,
        pub created_at: DateTime<Utc>,
        /// `outbox`, `inbox` or `saga`.
        pub origin: String,
        pub ordering_key: Option<String>,
        pub saga_id: Option<String>,
    }
}

row! {
    #[derive(Serialize)]
    pub struct Contents {
        pub sender: Option<String>,
        pub exchange: String,
        pub routing_key: String,
        pub content_type: Option<String>,
        pub headers: Option<Value>,
        pub properties: Option<Value>,
        #[serde(skip)]
        pub bytes: Vec<u8>,
        pub payload_base64: String,
    }
}

#[derive(Serialize)]
pub struct Whole {
    #[serde(flatten)]
    pub letter: DeadLetter,
    #[serde(flatten)]
    pub contents: Contents,
    pub payload: Option<Value>,
}

/// Dead letters after the id `after`, oldest first.
pub fn list(conn: &mut PgConnection, after: i64, limit: i64) -> Result<Vec<DeadLetter>, Error> {
    sql::all(
        conn,
        "SELECT id, message_id, name, reason, error, attempts, created_at, origin, ordering_key, saga_id::text
         FROM outbox.dead_letter WHERE id > $1 ORDER BY id LIMIT $2",
        &[&after, &limit],
    )
}

pub fn find(conn: &mut PgConnection, id: i64) -> Result<DeadLetter, Error> {
    let found = list(conn, id.saturating_sub(1), 1)?.pop().filter(|letter| letter.id == id);
    found.ok_or_else(|| Error::Invalid(format!("there is no dead letter {id}: `outbox-relay dead list` shows them")))
}

pub fn show(conn: &mut PgConnection, id: i64) -> Result<Whole, Error> {
    let letter = find(conn, id)?;
    let contents: Contents = sql::one(
        conn,
        "SELECT sender, exchange, routing_key, content_type, headers, properties, payload,
             replace(encode(payload, 'base64'), E'\\n', '')
         FROM outbox.dead_letter WHERE id = $1",
        &[&id],
    )?;
    Ok(Whole { letter, payload: super::readable(&contents.bytes), contents })
}

/// How many dead letters a bulk action would take, and the last one's id. Stuck sagas are left out.
pub fn extent(conn: &mut PgConnection) -> Result<(i64, i64), Error> {
    sql::one(conn, "SELECT count(*), coalesce(max(id), 0) FROM outbox.dead_letter WHERE origin <> 'saga'", &[])
}

/// Replays or discards these, except stuck sagas. Returns how many it closed.
pub fn close(conn: &mut PgConnection, ids: &Vec<i64>, replay: bool) -> Result<i64, Error> {
    sql::atomically(conn, |conn| {
        sql::one(
            conn,
            "SELECT count(*) FILTER (WHERE outbox.close_dead_letter(id, $2)) FROM unnest($1) id",
            &[ids, &replay],
        )
    })
}
