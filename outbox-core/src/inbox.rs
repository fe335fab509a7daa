//! The inbox's SQL functions, as a worker calls them.
//!
//! `sql/claims.sql` explains claims, and `sql/barrier.sql` the barrier.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde_json::Value;

use crate::{
    Error,
    database::{self, Driver, seconds, storable},
    policy::turns::Turns,
    row, schema,
};

/// How long a claim lasts unless it is renewed.
pub const CLAIM_SECONDS: f64 = 10.0;

row! {
    /// The SQL type `outbox.call_id`. Only `outbox.parse_call` reads a call id's text.
    #[derive(Clone)]
    pub struct CallId {
        /// The saga's id, or the request's.
        pub id: String,
        pub step: String,
        pub direction: String,
        pub generation: i32,
    }
}

row! {
    /// What a command has if its sender wants an answer.
    pub struct Awaited {
        pub call: CallId,
        pub undone_key: Option<String>,
        /// It is a local step with no barrier. See `sql/local_steps.sql`.
        pub is_direct: bool,
    }
}

row! {
    /// What has happened to one of this service's sagas.
    pub struct SagaEvent {
        pub saga: String,
        /// `advance`, `reply` or `resolve`.
        pub kind: String,
        /// What a reply or a resolution is about.
        pub call: Option<CallId>,
        pub outcome: Option<String>,
        pub has_locks: Option<bool>,
    }
}

row! {
    /// An inbox row that this process has claimed.
    pub struct Claimed {
        pub id: i64,
        /// The token that every later statement about this row must show. A follower's is empty.
        pub claim: String,
        /// Its handler's name: the message's own, or a listener's.
        pub name: String,
        pub message_name: String,
        pub routing_key: String,
        pub payload: Vec<u8>,
        pub content_type: Option<String>,
        pub headers: Option<Value>,
        pub properties: Option<Value>,
        pub sender: String,
        pub message_id: String,
        pub ordering_key: Option<String>,
        pub attempt: i32,
        pub idempotency_key: String,
        pub awaited: Option<Awaited>,
        pub event: Option<SagaEvent>,
        /// A worker died while it had this row.
        pub suspect: bool,
        /// When the oldest row of its batch became ready.
        pub ready_at: Option<DateTime<Utc>>,
        /// Under a rate limit: in how many seconds the next message of its name may start.
        pub next_start_in: Option<f64>,
    }
}

impl Claimed {
    /// Whether a batch has taken it under the claim of an earlier row. See `sql/batches.sql`.
    pub fn is_follower(&self) -> bool {
        self.claim.is_empty()
    }

    pub fn is_direct(&self) -> bool {
        self.awaited
            .as_ref()
            .is_some_and(|awaited| awaited.is_direct)
    }
}

/// Says that a worker with these names is alive. Returns whether suspects wait.
pub async fn heartbeat(conn: &mut dyn Driver, names: &[String]) -> Result<bool, Error> {
    // A locked table must give an error. A statement that is given up on would go on waiting.
    let heartbeat = "SELECT outbox.heartbeat($1)
        FROM set_config('lock_timeout', '10s', true), outbox.check_served($2)";
    database::one(conn, heartbeat, &[&names, &schema::VERSION]).await
}

/// Says that a worker is one of those that poll for these names. Returns its turns, if it has company.
pub async fn join_pollers(
    conn: &mut dyn Driver,
    worker: &str,
    names: &[String],
) -> Result<Option<Turns>, Error> {
    let join = "SELECT * FROM outbox.join_pollers($1::uuid, $2)";
    let (place, pollers, milliseconds) = database::one(conn, join, &[&worker, &names]).await?;
    Ok(Turns::new(place, pollers, milliseconds, Instant::now()))
}

pub async fn leave_pollers(conn: &mut dyn Driver, worker: &str) -> Result<(), Error> {
    let leave = "DELETE FROM outbox.poller
        WHERE id = $1::uuid AND set_config('lock_timeout', '1s', true) <> ''";
    database::run(conn, leave, &[&worker]).await
}

/// The names that one claim asks for.
#[derive(Default)]
pub struct Names {
    pub all: Vec<String>,
    /// Those whose handlers answer.
    pub commands: Vec<String>,
}

/// Which rows one claim takes.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// Up to `most` rows, of those that became ready from `since` on.
    Batch {
        most: usize,
        since: Option<DateTime<Utc>>,
    },
    OneSuspect,
}

pub async fn claim(
    conn: &mut dyn Driver,
    names: &Names,
    wanted: Wanted,
) -> Result<Vec<Claimed>, Error> {
    let (most, since, alone) = match wanted {
        Wanted::Batch { most, since } => (i32::try_from(most).unwrap_or(i32::MAX), since, false),
        Wanted::OneSuspect => (0, None, true),
    };
    // A claim that a crash loses no longer stands, so its commit need not wait for the disk.
    database::all(
        conn,
        "SELECT id, claim::text, name, message_name, routing_key, payload, content_type, headers,
             properties, sender, message_id, ordering_key, attempt, idempotency_key,
             (call).id::text, (call).step, (call).direction, (call).generation, undone_key,
             (event_kind = 'step') IS TRUE,
             saga_id::text, event_kind, (event_call).id::text, (event_call).step,
             (event_call).direction, (event_call).generation, event_outcome, event_has_locks,
             suspect, ready_at, next_start_in
         FROM set_config('synchronous_commit', 'off', true) commits,
             set_config('lock_timeout', '10s', true) locks, outbox.check_served($7),
             outbox.claim($1, $2, make_interval(secs => $3), $4, $5, $6, protocol => 2)
         ORDER BY 1",
        &[
            &names.all,
            &most,
            &CLAIM_SECONDS,
            &alone,
            &since,
            &names.commands,
            &schema::VERSION,
        ],
    )
    .await
}

/// Up to `most` of the rows behind these claimed ones, each key's in order.
pub async fn followers(
    conn: &mut dyn Driver,
    ids: &[i64],
    name: &str,
    most: usize,
) -> Result<Vec<Claimed>, Error> {
    database::all(
        conn,
        "SELECT i.id, '', $2, coalesce(i.message_name, i.name COLLATE \"default\"), i.routing_key,
             i.payload, i.content_type, i.headers, i.properties, i.sender, i.message_id,
             i.ordering_key, i.attempts + 1, f.idempotency_key,
             NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
             false, NULL, NULL
         FROM outbox.followers($1, $2, $3) WITH ORDINALITY f, LATERAL (SELECT (f.follower).*) i
         ORDER BY f.ordinality",
        &[&ids, &name, &i32::try_from(most).unwrap_or(i32::MAX)],
    )
    .await
}

/// The rows' ids and claims, for a function that takes many.
fn ids_and_claims<'a>(jobs: &[&'a Claimed]) -> (Vec<i64>, Vec<Option<&'a str>>) {
    let claim = |job: &'a Claimed| (!job.is_follower()).then_some(job.claim.as_str());
    jobs.iter().map(|job| (job.id, claim(job))).unzip()
}

pub async fn renew(conn: &mut dyn Driver, ids: &[i64], claims: &[String]) -> Result<(), Error> {
    let renew = "SELECT outbox.renew($1, $2::uuid[], make_interval(secs => $3))
        FROM set_config('lock_timeout', '10s', true)";
    database::run(conn, renew, &[&ids, &claims, &CLAIM_SECONDS]).await
}

/// Gives a row back, to run after `delay`. It uses no attempt, and the row goes on ageing.
pub async fn put_back(conn: &mut dyn Driver, job: &Claimed, delay: Duration) -> Result<(), Error> {
    let put_back = "SELECT outbox.put_back($1, $2::uuid, make_interval(secs => $3))
        FROM set_config('lock_timeout', '10s', true)";
    database::run(conn, put_back, &[&job.id, &job.claim, &seconds(delay)]).await
}

/// The same for many rows.
pub async fn put_back_all(
    conn: &mut dyn Driver,
    jobs: &[&Claimed],
    delay: Duration,
) -> Result<(), Error> {
    let (ids, claims) = ids_and_claims(jobs);
    let put_back = "SELECT outbox.put_back(id, claim, make_interval(secs => $3))
        FROM set_config('lock_timeout', '10s', true), unnest($1, $2::uuid[]) held (id, claim)";
    database::run(conn, put_back, &[&ids, &claims, &seconds(delay)]).await
}

/// Like [`put_back`], with an error for `status` to show. Returns whether that is new for this row.
pub async fn wait_out(
    conn: &mut dyn Driver,
    job: &Claimed,
    delay: Duration,
    error: &str,
) -> Result<bool, Error> {
    let put_back = "SELECT outbox.put_back($1, $2::uuid, make_interval(secs => $3), $4)";
    database::one(
        conn,
        put_back,
        &[&job.id, &job.claim, &seconds(delay), &storable(error)],
    )
    .await
}

/// Raises an alert for a handler that has run past its timeout, for as long as this is repeated.
pub async fn report_overdue(
    conn: &mut dyn Driver,
    name: &str,
    time: Duration,
) -> Result<(), Error> {
    let report =
        "SELECT outbox.report_failure('handler_overdue', $1, $2, make_interval(secs => $3))";
    let detail = format!("it has run for {} s", time.as_secs());
    database::run(conn, report, &[&name, &detail, &seconds(time)]).await
}

/// Like [`put_back`], at the handler's own wish. The row's age starts again after the delay.
pub async fn postpone(conn: &mut dyn Driver, job: &Claimed, delay: Duration) -> Result<(), Error> {
    let postpone = "SELECT outbox.postpone($1, $2::uuid, make_interval(secs => $3))";
    database::run(conn, postpone, &[&job.id, &job.claim, &seconds(delay)]).await
}

/// Asks the barrier. Returns whether the handler should run.
pub async fn begin_handling(
    conn: &mut dyn Driver,
    job: &Claimed,
    external: bool,
) -> Result<bool, Error> {
    let begin = "SELECT outbox.begin_handling($1, $2::uuid, $3)";
    database::one(conn, begin, &[&job.id, &job.claim, &external]).await
}

/// What the barrier has said of some external handlers' messages, by their ids.
#[derive(Default)]
pub struct Begun {
    pub to_run: Vec<i64>,
    pub dealt_with: Vec<i64>,
}

pub async fn begin_calls(conn: &mut dyn Driver, jobs: &[&Claimed]) -> Result<Begun, Error> {
    let (mut ids, claims) = ids_and_claims(jobs);
    let begin = "SELECT outbox.begin_calls($1, $2::uuid[])";
    let to_run: Vec<i64> = database::one(conn, begin, &[&ids, &claims]).await?;
    ids.retain(|id| !to_run.contains(id));
    Ok(Begun {
        to_run,
        dealt_with: ids,
    })
}

/// Limits the handler's waits for locks if it undoes a step that may still be answered.
/// Returns whether it did.
pub async fn give_way_to_answer(conn: &mut dyn Driver, job: &Claimed) -> Result<bool, Error> {
    if job
        .awaited
        .as_ref()
        .is_none_or(|awaited| awaited.undone_key.is_none())
    {
        return Ok(false);
    }
    let give_way = "SELECT outbox.give_way_to_answer(outbox.parse_call($1))";
    database::one(conn, give_way, &[&job.idempotency_key]).await
}

/// Marks a row as done. With no reply, its answer is deferred. It fails in a transaction that
/// lacks the [mark](MARK_TRANSACTION).
pub async fn complete(
    conn: &mut dyn Driver,
    job: &Claimed,
    reply: Option<&[u8]>,
) -> Result<(), Error> {
    let marked = match reply {
        // From here to the commit, the relay may have to wait for this row. A pause must not last.
        Some(reply) => {
            let complete = "SELECT outbox.complete($1, $2::uuid, $3),
                    set_config('idle_in_transaction_session_timeout', '3s', true)
                WHERE current_setting('outbox.worker', true) = 'on'";
            database::optional::<()>(conn, complete, &[&job.id, &job.claim, &reply]).await?
        }
        None => {
            let defer = "SELECT outbox.defer($1, $2::uuid)
                WHERE current_setting('outbox.worker', true) = 'on'";
            database::optional(conn, defer, &[&job.id, &job.claim]).await?
        }
    };
    marked.ok_or(Error::NoRow)
}

/// The SQLSTATE of a [`completion`] in a transaction that lacks the [mark](MARK_TRANSACTION).
pub const UNMARKED: &str = "OB006";

/// Like [`complete`], as a statement with no parameters, which can share a round trip with the
/// commit. A reply is a payload, and must not get into the server's log that way. So a row that
/// needs one has no such statement.
pub fn completion(job: &Claimed) -> Option<String> {
    let (schema, Claimed { id, claim, .. }) = (database::schema_name::quoted(), job);
    job.awaited
        .is_none()
        .then(|| format!("SELECT {schema}.complete_event({id}, '{claim}')"))
}

/// Like [`complete`], for rows that need no reply.
pub async fn complete_all(conn: &mut dyn Driver, jobs: &[&Claimed]) -> Result<(), Error> {
    let (ids, claims) = ids_and_claims(jobs);
    let complete = "SELECT outbox.remove_all_from_inbox($1, $2::uuid[]),
            set_config('idle_in_transaction_session_timeout', '3s', true)
        WHERE current_setting('outbox.worker', true) = 'on'";
    database::one(conn, complete, &[&ids, &claims]).await
}

/// Like [`complete`], for external handlers' messages and their replies.
pub async fn complete_calls(
    conn: &mut dyn Driver,
    replies: &[(&Claimed, Option<&[u8]>)],
) -> Result<(), Error> {
    if replies.is_empty() {
        return Ok(());
    }
    let (jobs, replies): (Vec<_>, Vec<_>) = replies.iter().copied().unzip();
    let (ids, claims) = ids_and_claims(&jobs);
    // Without replies, the rows can go in one statement.
    let is_awaited = jobs.iter().any(|job| job.awaited.is_some());
    let replies = if is_awaited { replies } else { Vec::new() };
    let complete = "SELECT outbox.complete_calls($1, $2::uuid[], $3),
        set_config('idle_in_transaction_session_timeout', '3s', true)";
    database::run(conn, complete, &[&ids, &claims, &replies]).await
}

/// For sagas' own external steps, whose sagas this transaction moves. It fails unless each reply is
/// its step's first answer.
pub async fn complete_own_calls(
    conn: &mut dyn Driver,
    replies: &[(&Claimed, &[u8])],
) -> Result<(), Error> {
    let (jobs, replies): (Vec<_>, Vec<_>) = replies.iter().copied().unzip();
    let (ids, claims) = ids_and_claims(&jobs);
    let complete = "SELECT WHERE outbox.complete_own_calls($1, $2::uuid[], $3)";
    database::one(conn, complete, &[&ids, &claims, &replies]).await
}

pub async fn refuse(conn: &mut dyn Driver, job: &Claimed, reason: &str) -> Result<(), Error> {
    let refuse = "SELECT outbox.refuse($1, $2::uuid, $3)";
    database::run(conn, refuse, &[&job.id, &job.claim, &storable(reason)]).await
}

pub async fn wait_for_lock(
    conn: &mut dyn Driver,
    job: &Claimed,
    resource: &str,
) -> Result<(), Error> {
    let wait = "SELECT outbox.wait_for_lock($1, $2::uuid, $3)";
    database::run(conn, wait, &[&job.id, &job.claim, &resource]).await
}

/// How often, and how soon, a failed message is tried again. `None` follows the relay's settings.
#[derive(Clone, Copy, Default)]
pub struct RetryPolicy {
    pub max_attempts: Option<i32>,
    pub retry_base: Option<Duration>,
    pub retry_for: Option<Duration>,
}

impl RetryPolicy {
    pub const NO_RETRY: Self = Self {
        max_attempts: Some(1),
        retry_base: None,
        retry_for: None,
    };
}

/// Counts an attempt.
pub async fn fail(
    conn: &mut dyn Driver,
    job: &Claimed,
    reason: &str,
    error: &str,
    policy: RetryPolicy,
) -> Result<(), Error> {
    database::run(
        conn,
        "SELECT outbox.fail($1, $2::uuid, $3, $4, $5, make_interval(secs => $6),
             make_interval(secs => $7))",
        &[
            &job.id,
            &job.claim,
            &storable(error),
            &reason,
            &policy.max_attempts,
            &policy.retry_base.map(seconds),
            &policy.retry_for.map(seconds),
        ],
    )
    .await
}

/// Gives a deferred or external command its `ok`. Returns false if it had its answer already.
pub async fn reply_later(conn: &mut dyn Driver, token: &str, reply: &[u8]) -> Result<bool, Error> {
    database::one(
        conn,
        "SELECT outbox.reply($1, 'ok', $2)",
        &[&storable(token), &reply],
    )
    .await
}

/// Like [`reply_later`], with a refusal.
pub async fn refuse_later(conn: &mut dyn Driver, token: &str, reason: &str) -> Result<bool, Error> {
    let refuse = "SELECT outbox.reply($1, 'refused', $2, 'text/plain')";
    database::one(conn, refuse, &[&storable(token), &reason.as_bytes()]).await
}

/// Marks a worker's transaction. The mark goes if a handler runs `COMMIT` or `ROLLBACK` itself.
pub const MARK_TRANSACTION: &str = "SET LOCAL outbox.worker = on";

/// Says that a transaction is the test kit's. See `outbox.is_under_kit`.
pub const MARK_KIT: &str = "SET LOCAL outbox.kit = on";

/// What has become of a transaction whose handler has failed.
#[derive(Clone, Copy, PartialEq)]
pub enum TransactionState {
    Open,
    /// One of its statements has failed.
    Aborted,
    /// The handler has ended it, so its writes may have committed.
    Ended,
}

pub async fn transaction_state(conn: &mut dyn Driver) -> TransactionState {
    let is_marked = "SELECT (current_setting('outbox.worker', true) = 'on') IS TRUE";
    match database::one(conn, is_marked, &[]).await {
        Ok(true) => TransactionState::Open,
        Ok(false) => TransactionState::Ended,
        Err(_) => TransactionState::Aborted,
    }
}

/// Records that nobody knows whether a command has had its effect. It then never runs again, and
/// neither does its undo.
pub async fn mark_unknown(conn: &mut dyn Driver, job: &Claimed, error: &str) -> Result<(), Error> {
    let mark = "SELECT outbox.mark_unknown($1, $2::uuid, $3)";
    database::run(conn, mark, &[&job.id, &job.claim, &error]).await
}

/// The same for a follower, which then becomes a dead letter.
pub async fn doubt_follower(
    conn: &mut dyn Driver,
    job: &Claimed,
    error: &str,
) -> Result<(), Error> {
    database::run(
        conn,
        "SELECT outbox.doubt_follower($1, $2)",
        &[&job.id, &error],
    )
    .await
}

/// Call it before recording that a local or external step has not succeeded. With no `timeout`, the
/// fault is in the saga's data or closures, and not in the step.
pub async fn note_local_failure(
    conn: &mut dyn Driver,
    job: &Claimed,
    timeout: Option<Duration>,
) -> Result<(), Error> {
    let note = "SELECT outbox.note_local_failure($1, $2::uuid, make_interval(secs => $3))";
    database::run(conn, note, &[&job.id, &job.claim, &timeout.map(seconds)]).await
}

/// Lets another connection find a handler's transaction, and end it.
///
/// Closing a connection does not stop its statement, which keeps its locks until it next writes to
/// the socket. Behind a pooler, each transaction may have another process id. So the transaction
/// holds an advisory lock with a random key, and is found by that.
#[derive(Clone, Copy, PartialEq)]
pub struct TransactionTag(i64);

impl TransactionTag {
    pub fn random() -> Self {
        Self(fastrand::i64(1..))
    }

    /// The statement that tags the current transaction.
    pub fn statement(self) -> String {
        format!("SELECT pg_advisory_xact_lock_shared({})", self.0)
    }

    /// How long the tagged transaction has been idle, or `None` if it has ended.
    pub async fn idle_time(self, conn: &mut dyn Driver) -> Result<Option<Duration>, Error> {
        let idle_time = "SELECT CASE WHEN state = 'idle in transaction'
                THEN extract(epoch FROM clock_timestamp() - state_change)::float8 ELSE 0 END
            FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND objsubid = 1
              AND (classid::bigint << 32 | objid::bigint) = $1";
        let seconds = database::optional(conn, idle_time, &[&self.0]).await?;
        Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
    }

    /// Ends the sessions of the tagged transactions that are still open.
    pub async fn terminate(conn: &mut dyn Driver, tags: &[Self]) -> Result<(), Error> {
        let terminate = "SELECT pg_terminate_backend(pid) FROM pg_locks
            WHERE locktype = 'advisory' AND objsubid = 1
              AND (classid::bigint << 32 | objid::bigint) = ANY ($1)";
        let keys = Vec::from_iter(tags.iter().map(|tag| tag.0));
        database::run(conn, terminate, &[&keys]).await
    }
}
