//! Counts of what waits.

use diesel::PgConnection;
use outbox_core::{Error, row};
use serde::Serialize;

use crate::database::sql;

/// Counting stops here, so that the answer is quick under any backlog. Beyond, counts are
/// estimates.
pub const COUNT_LIMIT: i64 = 120_000;

row! {
    #[derive(Clone, Serialize)]
    pub struct Status {
        pub service: String,
        pub relay_active: bool,
        pub broker_error: Option<String>,
        pub name_in_use: bool,
        pub pending: i64,
        pub inbox: i64,
        pub dead: i64,
        pub sagas_running: i64,
        pub sagas_compensating: i64,
        pub sagas_stuck: i64,
        pub blocked_keys: i64,
        pub locks: i64,
        pub oldest_pending_seconds: f64,
        pub oldest_inbox_seconds: f64,
    }
}

/// `sagas_running` includes those that are compensating.
pub fn status(conn: &mut PgConnection) -> Result<Status, Error> {
    macro_rules! count {
        ($rows:literal) => {
            concat!(
                "(SELECT count(*) FROM (SELECT FROM ",
                $rows,
                " LIMIT $1) t)"
            )
        };
        // Past the limit, the size of a table or an index stands in.
        ($rows:literal, $relation:literal) => {
            concat!(
                "(SELECT CASE WHEN n < $1 THEN n ELSE greatest(n, (SELECT reltuples::bigint
             FROM pg_class WHERE oid = '",
                $relation,
                "'::regclass)) END FROM (SELECT ",
                count!($rows),
                ") c (n))"
            )
        };
    }
    let status = concat!(
        "SELECT (SELECT name FROM outbox.service), (SELECT expires_at > now() FROM outbox.lease),
            (SELECT broker_error FROM outbox.lease WHERE expires_at > now()),
            (SELECT rival_since IS NOT NULL AND expires_at > now() FROM outbox.lease),",
        count!("outbox.message", "outbox.message"),
        "+",
        count!(
            "outbox.parked WHERE state = 'pending'",
            "outbox.parked_pending"
        ),
        ",",
        count!("outbox.inbox WHERE NOT dead", "outbox.inbox_ready"),
        ",",
        count!("outbox.dead_letter", "outbox.dead_letter"),
        ",",
        count!(
            "outbox.saga WHERE state IN ('running', 'compensating')",
            "outbox.saga_unfinished"
        ),
        ",",
        count!("outbox.saga WHERE state = 'compensating'"),
        ",",
        count!("outbox.saga WHERE state = 'stuck'"),
        ",",
        count!("outbox.blocked_key", "outbox.blocked_key"),
        "+",
        count!("outbox.dead_letter WHERE origin = 'inbox' AND ordering_key IS NOT NULL"),
        ",",
        count!("outbox.lock", "outbox.lock"),
        ", coalesce(extract(epoch FROM now() - pending), 0)::float8, coalesce(extract(epoch
         FROM now() - inbox), 0)::float8
         FROM outbox.waiting_since()"
    );
    sql::one(conn, status, &[&COUNT_LIMIT])
}

/// The reason and the subject of each thing that is wrong now.
pub fn troubles(conn: &mut PgConnection) -> Result<Vec<(String, String)>, Error> {
    let troubles = "SELECT 'no_relay', '' FROM outbox.lease WHERE expires_at <= now()
        UNION ALL SELECT 'broker_unreachable', '' FROM outbox.lease WHERE expires_at > now()
            AND broker_error IS NOT NULL
        UNION ALL SELECT * FROM outbox.troubles() WHERE reason <> 'broker_unreachable'";
    sql::all(conn, troubles, &[])
}

row! {
    /// What happened in one slice of time, by the tables' own timestamps.
    pub struct Slice {
        pub received: i64,
        pub sagas_started: i64,
        pub dead_letters: i64,
    }
}

/// The last `slices` slices of `seconds` each, oldest first. Each series covers its newest
/// [`COUNT_LIMIT`] rows.
pub fn activity(conn: &mut PgConnection, seconds: f64, slices: i32) -> Result<Vec<Slice>, Error> {
    sql::all(
        conn,
        "WITH events (kind, at) AS (
             (SELECT 1, seen_at FROM outbox.seen
                 WHERE seen_at > now() - make_interval(secs => $1 * $2) ORDER BY 2 DESC LIMIT $3)
             UNION ALL (SELECT 2, created_at FROM
                 unnest('{running,compensating,stuck,completed,compensated}'::text[]) wanted,
                 LATERAL (
                 SELECT created_at FROM outbox.saga WHERE state = wanted
                     AND created_at > now() - make_interval(secs => $1 * $2)
                 ORDER BY 1 DESC LIMIT $3) s)
             UNION ALL (SELECT 3, created_at FROM outbox.dead_letter ORDER BY id DESC LIMIT $3)),
         counted AS (SELECT kind, floor(date_part('epoch', now() - at) / $1)::integer AS ago,
             count(*) FROM events GROUP BY 1, 2)
         SELECT coalesce(max(count) FILTER (WHERE kind = 1), 0),
             coalesce(max(count) FILTER (WHERE kind = 2), 0),
             coalesce(max(count) FILTER (WHERE kind = 3), 0)
         FROM generate_series(0, $2 - 1) slice LEFT JOIN counted ON ago = slice GROUP BY slice
             ORDER BY slice DESC",
        &[&seconds, &slices, &COUNT_LIMIT],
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
            (SELECT 'in', name, error FROM outbox.inbox WHERE error IS NOT NULL AND NOT dead
                LIMIT 10000)
            UNION ALL
            (SELECT 'out', coalesce(name, routing_key), error FROM outbox.parked
                WHERE retry_at IS NOT NULL AND error IS NOT NULL LIMIT 10000)
         ) failed (direction, name, error) GROUP BY 1, 2 ORDER BY 3 DESC, 2 LIMIT 5",
        &[],
    )
}
