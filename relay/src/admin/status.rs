//! Counts of what waits, and what is wrong.

use diesel::PgConnection;
use outbox_core::{Error, ErrorClass, row};
use serde::Serialize;

use crate::{advice, database::sql};

/// Counting stops here, so that the answer is quick under any backlog. Beyond, counts are
/// estimates.
pub const COUNT_LIMIT: i64 = 120_000;

row! {
    #[derive(Clone, Serialize)]
    pub struct Status {
        pub service: String,
        pub has_broker: bool,
        pub relay_active: bool,
        pub broker_error: Option<String>,
        pub name_in_use: bool,
        pub pending: i64,
        pub inbox: i64,
        /// Delayed messages that are not due. They are in neither count above.
        pub scheduled: i64,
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
fn counts(conn: &mut PgConnection) -> Result<Status, Error> {
    macro_rules! count {
        ($rows:literal) => {
            concat!(
                "(SELECT count(*) FROM (SELECT FROM ",
                $rows,
                " LIMIT $1) t)"
            )
        };
        // Past the limit, an estimate stands in.
        ($rows:literal, $($estimate:expr),+) => {
            concat!(
                "(SELECT CASE WHEN n < $1 THEN n ELSE greatest(n, ",
                $($estimate),+,
                ") END FROM (SELECT ",
                count!($rows),
                ") c (n))"
            )
        };
    }
    // The live count is lost in a crash, and `reltuples` is only as new as the last vacuum.
    macro_rules! size_of {
        ($relation:literal) => {
            concat!(
                "(SELECT greatest(reltuples::bigint, pg_stat_get_live_tuples(oid)) FROM pg_class
                 WHERE oid = '",
                $relation,
                "'::regclass)"
            )
        };
    }
    let status = concat!(
        "SELECT (SELECT name FROM outbox.service),
            (SELECT has_broker IS NOT FALSE FROM outbox.service), is_active,
            CASE WHEN is_active THEN broker_error END, is_active AND rival_since IS NOT NULL,",
        count!(
            "outbox.message WHERE due <= now()",
            size_of!("outbox.message"),
            " - ",
            size_of!("outbox.delayed")
        ),
        "+",
        count!(
            "outbox.parked WHERE state = 'pending'",
            size_of!("outbox.parked"),
            " - ",
            size_of!("outbox.dead_letter")
        ),
        ",",
        count!(
            "outbox.inbox WHERE NOT dead AND (claimed_at IS NULL AND run_at > now()) IS NOT TRUE",
            size_of!("outbox.inbox"),
            " - ",
            size_of!("outbox.dead_letter")
        ),
        ",",
        count!(
            "outbox.delayed WHERE is_in_inbox IN (false, true) AND due > now()",
            size_of!("outbox.delayed")
        ),
        ",",
        count!("outbox.dead_letter", size_of!("outbox.dead_letter")),
        ",",
        count!(
            "outbox.saga WHERE state IN ('running', 'compensating')",
            size_of!("outbox.saga_unfinished")
        ),
        ",",
        count!("outbox.saga WHERE state = 'compensating'"),
        ",",
        count!("outbox.saga WHERE state = 'stuck'"),
        ",",
        count!("outbox.blocked_key", size_of!("outbox.blocked_key")),
        "+",
        count!("outbox.dead_letter WHERE origin = 'inbox' AND ordering_key IS NOT NULL"),
        ",",
        count!("outbox.lock", size_of!("outbox.lock")),
        ", coalesce(extract(epoch FROM now() - (outbox.oldest_in_outbox()).since), 0)::float8,
            (SELECT coalesce(extract(epoch FROM now() - min(since)), 0)::float8
             FROM outbox.oldest_in_inbox())
         FROM outbox.lease, outbox.is_unexpired(expires_at) is_active"
    );
    sql::one(conn, status, &[&COUNT_LIMIT])
}

row! {
    /// Something that is wrong now. `advice` has the words for each reason.
    #[derive(Clone)]
    pub struct Trouble {
        pub reason: String,
        pub name: String,
        pub detail: Option<String>,
    }
}

impl Trouble {
    pub fn text(&self) -> String {
        let parts = [advice::about(&self.reason).0, &self.name];
        let parts = parts.into_iter().chain(self.detail.as_deref());
        Vec::from_iter(parts.filter(|part| !part.is_empty())).join(": ")
    }

    pub fn next(&self) -> &'static str {
        advice::about(&self.reason).1
    }
}

pub fn troubles(conn: &mut PgConnection) -> Result<Vec<Trouble>, Error> {
    // An alert waits out a short loss of the broker, but a person who asks is told at once.
    let troubles = "SELECT 'no_relay', '', NULL FROM outbox.lease
            WHERE NOT outbox.is_unexpired(expires_at)
        UNION ALL SELECT 'broker_unreachable', '', broker_error FROM outbox.lease
            WHERE outbox.is_unexpired(expires_at) AND broker_error IS NOT NULL
        UNION ALL SELECT * FROM outbox.troubles() WHERE reason <> 'broker_unreachable'";
    if let Some(troubles) = unless_locked(conn, |conn| sql::all(conn, troubles, &[]))? {
        return Ok(troubles);
    }
    sql::all(conn, "SELECT 'unchecked', '', outbox.table_lock()", &[])
}

/// For a read that nothing can go on without. It fails if it has to wait long for a lock.
pub fn or_name_the_lock<T>(
    conn: &mut PgConnection,
    read: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    unless_locked(conn, read)?.ok_or_else(|| {
        let lock = sql::one::<String>(conn, "SELECT outbox.table_lock()", &[]);
        let lock = lock.unwrap_or("a table of the outbox schema is locked".into());
        Error::Schema(format!("{lock}: let that end, or end it"))
    })
}

/// `None` while a table is locked, as by `VACUUM FULL`. [`troubles`] then names the lock.
pub fn status(conn: &mut PgConnection) -> Result<Option<Status>, Error> {
    unless_locked(conn, counts)
}

/// The commonest failures among a sample of the messages being retried.
pub fn retrying(conn: &mut PgConnection) -> Result<Vec<Retrying>, Error> {
    unless_locked(conn, sample_retries).map(Option::unwrap_or_default)
}

/// `None` if the read had to wait long for a lock.
pub fn unless_locked<T>(
    conn: &mut PgConnection,
    read: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    let read = sql::with_brief_waits(conn, read);
    match read {
        Err(error) if error.class() == Some(ErrorClass::Contention) => Ok(None),
        read => read.map(Some),
    }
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

fn sample_retries(conn: &mut PgConnection) -> Result<Vec<Retrying>, Error> {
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
