//! Counts of what waits.

use diesel::PgConnection;
use serde::Serialize;

use crate::{Error, row, sql};

/// Counting stops here, so that the answer is quick under any backlog.
pub const COUNT_LIMIT: i64 = 200_000;

row! {
    #[derive(Serialize)]
    pub struct Status {
        pub service: String,
        pub relay_active: bool,
        pub broker_error: Option<String>,
        pub pending: i64,
        pub inbox: i64,
        pub dead: i64,
        pub sagas_running: i64,
        pub sagas_stuck: i64,
    }
}

pub fn status(conn: &mut PgConnection) -> Result<Status, Error> {
    sql::one(
        conn,
        "SELECT (SELECT name FROM outbox.service), (SELECT expires_at > now() FROM outbox.lease),
            (SELECT broker_error FROM outbox.lease WHERE expires_at > now()),
            (SELECT count(*) FROM (SELECT FROM outbox.message UNION ALL SELECT FROM outbox.parked WHERE state = 'pending' LIMIT $1) t),
            (SELECT count(*) FROM (SELECT FROM outbox.inbox WHERE NOT dead LIMIT $1) t),
            (SELECT count(*) FROM (SELECT FROM outbox.dead_letter LIMIT $1) t),
            (SELECT count(*) FROM (SELECT FROM outbox.saga WHERE state IN ('running', 'compensating') LIMIT $1) t),
            (SELECT count(*) FROM (SELECT FROM outbox.saga WHERE state = 'stuck' LIMIT $1) t)",
        &[&COUNT_LIMIT],
    )
}

row! {
    /// Messages of one name that have failed, and will be tried again.
    #[derive(Serialize)]
    pub struct Retrying {
        pub direction: String,
        pub name: String,
        pub count: i64,
        pub error: String,
    }
}

/// The commonest failures among a sample of the messages being retried.
pub fn retrying(conn: &mut PgConnection) -> Result<Vec<Retrying>, Error> {
    sql::all(
        conn,
        "SELECT direction, name, count(*), min(error) FROM (
            (SELECT 'in', name, error FROM outbox.inbox WHERE error IS NOT NULL AND NOT dead LIMIT 10000)
            UNION ALL
            (SELECT 'out', coalesce(name, routing_key), error FROM outbox.parked WHERE retry_at IS NOT NULL AND error IS NOT NULL LIMIT 10000)
         ) failed (direction, name, error) GROUP BY 1, 2 ORDER BY 3 DESC, 2 LIMIT 5",
        &[],
    )
}
