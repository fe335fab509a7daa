//! Listing, replaying and discarding dead letters.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use outbox_core::{Error, row};
use serde::Serialize;
use serde_json::Value;

use super::{
    Filter,
    audit::{self, Person},
    status::COUNT_LIMIT,
};
use crate::database::sql;

/// Small, so that a bulk action holds few locks at a time.
const BATCH: i64 = 200;

/// The dead letters that the filter in `$1` matches.
macro_rules! matching {
    () => {
        " FROM outbox.dead_letter WHERE ($1 ->> 'name' IS NULL OR name = $1 ->> 'name')
            AND ($1 ->> 'key' IS NULL OR ordering_key = $1 ->> 'key')
            AND ($1 ->> 'reason' IS NULL OR reason = $1 ->> 'reason')
            AND ($1 ->> 'error' IS NULL OR strpos(error, $1 ->> 'error') > 0)
            AND ($1 ->> 'group' IS NULL OR gist = $1 ->> 'group')
            AND ($1 ->> 'search' IS NULL OR message_id = $1 ->> 'search'
                OR ordering_key = $1 ->> 'search'
                OR reason = $1 ->> 'search' OR strpos(name, $1 ->> 'search') > 0
                    OR strpos(error, $1 ->> 'search') > 0)
            AND ($1 ->> 'older_than' IS NULL OR created_at < now() - make_interval(secs => ($1
                ->> 'older_than')::float8))
            AND ($1 ->> 'newer_than' IS NULL OR created_at > now() - make_interval(secs => ($1
                ->> 'newer_than')::float8)) "
    };
}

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
    /// Exactly as stored, if it is text.
    pub payload: Option<String>,
}

row! {
    /// Dead letters with one reason, one name and errors that differ only in their numbers.
    #[derive(Serialize)]
    pub struct Group {
        pub reason: String,
        pub name: String,
        pub error: String,
        pub count: i64,
        /// Later messages that wait behind these, on their keys.
        pub held: i64,
        pub first: DateTime<Utc>,
        pub last: DateTime<Utc>,
    }
}

/// Dead letters after the id `after`, oldest first.
pub fn list(
    conn: &mut PgConnection,
    filter: &Filter,
    after: i64,
    limit: i64,
) -> Result<Vec<DeadLetter>, Error> {
    let list = concat!(
        "SELECT id, message_id, name, reason, error, attempts, created_at, origin, ordering_key,
         saga_id::text",
        matching!(),
        "AND id > $2 ORDER BY id LIMIT $3"
    );
    sql::all(conn, list, &[&filter.to_json()?, &after, &limit])
}

/// Largest first. It covers the newest [`COUNT_LIMIT`] that match, so that it is quick at any size.
pub fn summary(conn: &mut PgConnection, filter: &Filter, limit: i64) -> Result<Vec<Group>, Error> {
    let summary = concat!(
        "WITH held AS (
            SELECT origin, sender, ordering_key, line, count(*) FROM (
                (SELECT 'outbox', '', ordering_key, '' FROM outbox.parked WHERE state = 'pending'
                    AND retry_at IS NULL LIMIT $3)
                UNION ALL (SELECT 'inbox', sender, ordering_key, line FROM outbox.inbox
                    WHERE run_at IS NULL AND NOT dead LIMIT $3)
            ) waiting (origin, sender, ordering_key, line) GROUP BY 1, 2, 3, 4)
         SELECT reason, name, gist, count(*), coalesce(sum(held.count), 0)::bigint,
             min(created_at), max(created_at)
         FROM (SELECT reason, name, gist, origin, coalesce(sender, '') AS sender, ordering_key,
             CASE WHEN message_name IS NULL THEN '' ELSE name END AS line, created_at",
        matching!(),
        "ORDER BY id DESC LIMIT $3) letters
         LEFT JOIN held USING (origin, sender, ordering_key, line)
         GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2 LIMIT $2"
    );
    sql::all(conn, summary, &[&filter.to_json()?, &limit, &COUNT_LIMIT])
}

pub fn find(conn: &mut PgConnection, id: i64) -> Result<DeadLetter, Error> {
    let found = list(conn, &Filter::default(), id.saturating_sub(1), 1)?
        .pop()
        .filter(|letter| letter.id == id);
    found.ok_or_else(|| {
        Error::Invalid(format!(
            "there is no dead letter {id}: `outbox-relay dead list` shows them"
        ))
    })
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
    Ok(Whole {
        letter,
        payload: String::from_utf8(contents.bytes.clone()).ok(),
        contents,
    })
}

/// The ids that a bulk action takes, oldest first. They are fixed before it begins, so one that
/// dies again is not taken twice. Stuck sagas are left out.
pub fn choose(
    conn: &mut PgConnection,
    filter: &Filter,
    limit: Option<i64>,
) -> Result<Vec<i64>, Error> {
    let choose = concat!(
        "SELECT ARRAY(SELECT id",
        matching!(),
        "AND origin <> 'saga' ORDER BY id LIMIT $2)"
    );
    sql::one(conn, choose, &[&filter.to_json()?, &limit])
}

/// Checks ids that a person has named.
pub fn check(conn: &mut PgConnection, ids: &[i64]) -> Result<(), Error> {
    ids.iter()
        .try_for_each(|id| match find(conn, *id)?.saga_id {
            None => Ok(()),
            Some(saga) => Err(Error::Invalid(format!(
                "the dead letter {id} is a stuck saga's, and closes when that moves: \
             use `outbox-relay saga retry {saga}`, or resolve or cancel it"
            ))),
        })
}

/// Replays or discards these, a batch at a time. Returns how many were still there.
pub fn close(
    conn: &mut PgConnection,
    ids: &[i64],
    replay: bool,
    person: &Person,
) -> Result<usize, Error> {
    let close = "SELECT closed FROM unnest($1) id, outbox.close_dead_letter(id, $2) closed
         WHERE closed IS NOT NULL";
    ids.chunks(BATCH as usize).try_fold(0, |total, batch| {
        sql::atomically(conn, |conn| {
            let closed: Vec<String> = sql::all(conn, close, &[&batch, &replay])?;
            if !closed.is_empty() {
                audit::record(
                    conn,
                    person,
                    if replay {
                        "dead replay"
                    } else {
                        "dead discard"
                    },
                    &closed,
                )?;
            }
            Ok(total + closed.len())
        })
    })
}

/// The highest id so far.
pub fn newest(conn: &mut PgConnection) -> Result<i64, Error> {
    sql::one(
        conn,
        "SELECT coalesce(max(id), 0) FROM outbox.dead_letter",
        &[],
    )
}
