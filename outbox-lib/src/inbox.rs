//! The inbox's SQL functions, as a worker calls them.

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use serde_json::Value;

use crate::{Error, row, schema, sql};

/// How long a claim lasts unless it is renewed.
const HOLD: f64 = 10.0;

row! {
    /// The SQL type `outbox.call_id`. Only `outbox.parse_call` reads a call id's text.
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
        undone_key: Option<String>,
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
    /// What a handler can know of its message, besides the payload.
    pub struct Context {
        pub(crate) id: i64,
        pub(crate) claim: String,
        pub(crate) name: String,
        pub(crate) payload: Vec<u8>,
        content_type: Option<String>,
        pub(crate) headers: Option<Value>,
        properties: Option<Value>,
        sender: String,
        message_id: String,
        ordering_key: Option<String>,
        attempt: i32,
        idempotency_key: String,
        pub(crate) awaited: Option<Awaited>,
        pub(crate) event: Option<SagaEvent>,
        pub(crate) suspect: bool,
        /// When the oldest row of its batch became ready.
        pub(crate) ready_at: Option<DateTime<Utc>>,
    }
}

impl Context {
    /// The message's id.
    pub fn message_id(&self) -> &str {
        &self.message_id
    }

    /// The sending service: the AMQP `app_id`, or else a CloudEvent's source. Empty if it gave neither.
    pub fn sender(&self) -> &str {
        &self.sender
    }

    /// The message's ordering key.
    pub fn ordering_key(&self) -> Option<&str> {
        self.ordering_key.as_deref()
    }

    /// The message's AMQP `content_type`.
    pub fn content_type(&self) -> Option<&str> {
        self.content_type.as_deref()
    }

    /// One of the message's headers. Binary values are in base64.
    pub fn header(&self, name: &str) -> Option<&Value> {
        self.headers.as_ref()?.get(name)
    }

    /// One of the message's other AMQP properties, such as `correlation_id`.
    pub fn property(&self, name: &str) -> Option<&Value> {
        self.properties.as_ref()?.get(name)
    }

    /// Which try this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt.unsigned_abs()
    }

    /// The same on every try and every resend. Give it to whatever you call outside the database.
    ///
    /// For a command, it is also the token that [`reply`](crate::reply()) and
    /// [`refuse`](crate::refuse) take.
    pub fn idempotency_key(&self) -> &str {
        &self.idempotency_key
    }

    /// In an undo: the idempotency key that the step being undone had.
    pub fn undone_key(&self) -> Option<String> {
        self.awaited.as_ref()?.undone_key.clone()
    }
}

pub(crate) fn subscribe(conn: &mut PgConnection, exchange: &str, pattern: &str) -> Result<(), Error> {
    sql::run(conn, "SELECT outbox.subscribe($1, $2)", &[&exchange, &pattern]).map(drop)
}

/// Returns whether suspects wait.
pub(crate) fn heartbeat(conn: &mut PgConnection, names: &[String]) -> Result<bool, Error> {
    sql::one(conn, "SELECT outbox.heartbeat($1) FROM outbox.check_served($2)", &[&names, &schema::VERSION])
}

/// The names that one claim asks for.
#[derive(Default)]
pub(crate) struct Names {
    pub all: Vec<String>,
    /// Those whose handlers answer.
    pub commands: Vec<String>,
}

pub(crate) fn claim(
    conn: &mut PgConnection,
    names: &Names,
    most: usize,
    alone: bool,
    since: Option<DateTime<Utc>>,
) -> Result<Vec<Context>, Error> {
    // A claim that a crash loses no longer stands, so its commit need not wait for the disk.
    sql::all(
        conn,
        "SELECT id, claim::text, name, payload, content_type, headers, properties, sender, message_id, ordering_key,
             attempt, idempotency_key,
             (call).id::text, (call).step, (call).direction, (call).generation, undone_key,
             saga_id::text, event_kind,
             (event_call).id::text, (event_call).step, (event_call).direction, (event_call).generation,
             event_outcome, event_has_locks, suspect, ready_at
         FROM set_config('synchronous_commit', 'off', true), outbox.check_served($7),
             outbox.claim($1, $2, make_interval(secs => $3), $4, $5, $6, protocol => 2)
         ORDER BY 1",
        &[
            &names.all,
            &i32::try_from(most).unwrap_or(i32::MAX),
            &HOLD,
            &alone,
            &since,
            &names.commands,
            &schema::VERSION,
        ],
    )
}

pub(crate) fn renew(conn: &mut PgConnection, ids: &[i64], claims: &[String]) -> Result<(), Error> {
    let renew = "SELECT outbox.renew($1, $2::uuid[], make_interval(secs => $3))";
    sql::run(conn, renew, &[&ids, &claims, &HOLD]).map(drop)
}

pub(crate) fn postpone(conn: &mut PgConnection, id: i64, claim: &str, delay: Duration) -> Result<(), Error> {
    let postpone = "SELECT outbox.postpone($1, $2::uuid, make_interval(secs => $3))";
    sql::run(conn, postpone, &[&id, &claim, &sql::seconds(delay)]).map(drop)
}

/// Returns whether the handler should run.
pub(crate) fn begin(conn: &mut PgConnection, job: &Context, external: bool) -> Result<bool, Error> {
    sql::one(conn, "SELECT outbox.begin_handling($1, $2::uuid, $3)", &[&job.id, &job.claim, &external])
}

/// Limits the handler's waits for locks if it undoes a step that may still be answered. Returns whether it did.
pub(crate) fn give_way_to_answer(conn: &mut PgConnection, job: &Context) -> Result<bool, Error> {
    if job.undone_key().is_none() {
        return Ok(false);
    }
    sql::one(conn, "SELECT outbox.give_way_to_answer(outbox.parse_call($1))", &[&job.idempotency_key()])
}

/// With no reply, the answer is deferred.
pub(crate) fn complete(conn: &mut PgConnection, job: &Context, reply: Option<&[u8]>) -> Result<(), Error> {
    // From here to the commit, the relay may have to wait for this row. A pause must not last.
    match reply {
        Some(reply) => sql::run(
            conn,
            "SELECT outbox.complete($1, $2::uuid, $3), set_config('idle_in_transaction_session_timeout', '3s', true)",
            &[&job.id, &job.claim, &reply],
        ),
        None => sql::run(conn, "SELECT outbox.defer($1, $2::uuid)", &[&job.id, &job.claim]),
    }
    .map(drop)
}

/// Marks sagas' events as done, which needs no reply.
pub(crate) fn complete_saga_events<'a>(
    conn: &mut PgConnection,
    jobs: impl Iterator<Item = &'a Context>,
) -> Result<(), Error> {
    let (ids, claims): (Vec<_>, Vec<_>) = jobs.map(|job| (job.id, job.claim.as_str())).unzip();
    sql::run(conn, "SELECT outbox.complete_saga_events($1, $2::uuid[])", &[&ids, &claims]).map(drop)
}

pub(crate) fn refuse_now(conn: &mut PgConnection, job: &Context, reason: &str) -> Result<(), Error> {
    sql::run(conn, "SELECT outbox.refuse($1, $2::uuid, $3)", &[&job.id, &job.claim, &sql::storable(reason)]).map(drop)
}

pub(crate) fn wait_for_lock(conn: &mut PgConnection, job: &Context, resource: &str) -> Result<(), Error> {
    sql::run(conn, "SELECT outbox.wait_for_lock($1, $2::uuid, $3)", &[&job.id, &job.claim, &resource]).map(drop)
}

/// How often, and how soon, a failed message is tried again. `None` follows the relay's settings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Policy {
    pub max_attempts: Option<i32>,
    pub retry_base: Option<Duration>,
}

pub(crate) fn fail(
    conn: &mut PgConnection,
    job: &Context,
    reason: &str,
    error: &str,
    policy: Policy,
) -> Result<(), Error> {
    sql::run(
        conn,
        "SELECT outbox.fail($1, $2::uuid, $3, $4, $5, make_interval(secs => $6))",
        &[
            &job.id,
            &job.claim,
            &sql::storable(error),
            &reason,
            &policy.max_attempts,
            &policy.retry_base.map(sql::seconds),
        ],
    )
    .map(drop)
}
