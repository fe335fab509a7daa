//! The statements with which the test kit stands in for the relay, the broker and the clock.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::Value;

use crate::{
    Error,
    database::{self, Driver, Transaction},
    inbox::Claimed,
    row,
    saga::{operate, plan::Plan, progress::State, store::from_stored},
};

row! {
    /// A message that has been enqueued.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Sent {
        /// Its id.
        pub id: String,
        /// Its name.
        pub name: String,
        /// Its exchange.
        pub exchange: String,
        /// Its routing key.
        pub routing_key: String,
        /// Its ordering key.
        pub ordering_key: Option<String>,
        /// Its headers.
        pub headers: Option<Value>,
        /// Its body.
        pub payload: Vec<u8>,
        call: Option<String>,
    }
}

/// The correlation id of a saga's command.
pub fn call_of(message: &Sent) -> Option<&str> {
    message.call.as_deref()
}

/// The built-in settings that a test has changed on its connection, and its role.
///
/// A handler's `SET LOCAL` ends with its transaction. But here that is a savepoint, and the setting
/// would pass to the next handler. PostgreSQL cannot list custom settings, so all are reset.
pub struct Settings {
    names: Vec<String>,
    values: Vec<String>,
}

impl Settings {
    pub async fn save(conn: &mut dyn Driver) -> Result<Self, Error> {
        let changed = "SELECT name, setting FROM pg_settings
            WHERE source = 'session' AND NOT starts_with(name, 'transaction_')
            UNION ALL SELECT 'role', current_setting('role')";
        let changed = database::all::<(String, String)>(conn, changed, &[]).await?;
        let (names, values) = changed.into_iter().unzip();
        Ok(Self { names, values })
    }

    /// Leaves only these, as on a new connection of the service's pool.
    pub async fn restore(&self, conn: &mut dyn Driver) -> Result<(), Error> {
        conn.batch("RESET ROLE; RESET ALL").await?;
        let restore = "SELECT set_config(name, value, false) FROM unnest($1, $2) t (name, value)";
        database::run(conn, restore, &[&self.names, &self.values]).await
    }
}

/// A test's transaction never commits. The rollback puts the constraints' modes back.
pub async fn check_deferred_constraints(conn: &mut dyn Driver) -> Result<(), Error> {
    let transaction = Transaction::begin_as_user(conn).await?;
    let checked = conn.batch("SET CONSTRAINTS ALL IMMEDIATE").await;
    transaction.roll_back(conn).await;
    checked
}

/// Takes the messages that are due, and adds them to `sent`. Those with one of the `handled` names,
/// or with a listener, go to the inbox. The others are dropped.
pub async fn publish(
    conn: &mut dyn Driver,
    handled: &[String],
    sent: &mut Vec<Sent>,
) -> Result<(), Error> {
    let own_commands = take_own_commands(conn, handled, sent).await?;
    sent.extend(own_commands);
    let due: Vec<Sent> = database::all(
        conn,
        "SELECT message_id, coalesce(nullif(name, ''), nullif(routing_key, ''), exchange),
             exchange, routing_key, ordering_key, headers, payload,
             CASE WHEN properties ? 'saga_command' THEN properties ->> 'correlation_id' END
         FROM outbox.message WHERE due <= clock_timestamp()
         ORDER BY greatest(due, created_at), position",
        &[],
    )
    .await?;
    for message in due {
        deliver(conn, &message, handled.contains(&message.name)).await?;
        sent.push(message);
    }
    Ok(())
}

/// A command to the database's own service skips the outbox. A test must see it all the same,
/// since one database plays every service, whatever name it has recorded.
async fn take_own_commands(
    conn: &mut dyn Driver,
    handled: &[String],
    sent: &[Sent],
) -> Result<Vec<Sent>, Error> {
    let known_ids = Vec::from_iter(sent.iter().map(|message| message.id.as_str()));
    let known_names = Vec::from_iter(sent.iter().map(|message| message.name.as_str()));
    database::all(
        conn,
        "WITH own AS (
             SELECT i.* FROM outbox.inbox i JOIN outbox.service s ON s.name = i.routing_key
             WHERE exchange = 'outbox.commands' AND sender = s.name
               AND NOT starts_with(i.name, 'outbox.') AND run_at <= clock_timestamp()
               AND (call).direction IS DISTINCT FROM 'undo-again'
               AND (message_id, i.name) NOT IN (SELECT * FROM unnest($2, $3))),
         dropped AS (
             DELETE FROM outbox.inbox WHERE id IN (SELECT id FROM own WHERE name <> ALL ($1)))
         SELECT message_id, name, exchange, routing_key, ordering_key, headers, payload,
             CASE WHEN (call).origin = 'saga' THEN outbox.format_call(call) END
         FROM own ORDER BY id",
        &[&handled, &known_ids, &known_names],
    )
    .await
}

async fn deliver(conn: &mut dyn Driver, message: &Sent, is_handled: bool) -> Result<(), Error> {
    // `receive` would take a command of a saga in this same database for its reply.
    database::run(
        conn,
        "WITH m AS (
             DELETE FROM outbox.message WHERE position = (
                 SELECT position FROM outbox.message
                 WHERE message_id = $1 AND due <= clock_timestamp()
                 ORDER BY greatest(due, created_at), position LIMIT 1)
             RETURNING *, (SELECT name FROM outbox.service) AS sender),
         command AS (
             INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange,
                 routing_key, content_type, headers, properties, payload)
             SELECT clock_timestamp(), outbox.parse_call($3), sender, message_id, name, exchange,
                 routing_key, content_type, headers, properties, payload
             FROM m WHERE $2 AND $3 IS NOT NULL)
         SELECT outbox.receive(sender, message_id, $4, exchange, routing_key, ordering_key,
             content_type, headers, properties, payload)
         FROM m WHERE $3 IS NULL AND ($2 OR exchange NOT IN ('', 'outbox.commands') AND EXISTS (
             SELECT FROM outbox.subscriptions_for(m.exchange, m.routing_key, $4) s
             WHERE s.listener <> ''))",
        &[&message.id, &is_handled, &message.call, &message.name],
    )
    .await
}

/// Answers a saga's command in its participant's place. If the same step is open for several items,
/// it answers the first of those.
pub async fn answer(
    conn: &mut dyn Driver,
    call: &str,
    outcome: &str,
    body: &[u8],
) -> Result<(), Error> {
    let post = "SELECT outbox.post_reply(coalesce((
            SELECT outbox.parse_call(c.call) FROM outbox.saga_call c
            WHERE saga_id = last.id AND deadline IS NOT NULL
              AND c.step <> outbox.planned_name(c.step)
              AND outbox.planned_name(c.step) = outbox.planned_name(last.step)
              AND (outbox.parse_call(c.call)).direction = last.direction
            ORDER BY first_sent, length(c.step), c.step LIMIT 1), outbox.parse_call($1)), $2, $3)
        FROM outbox.parse_call($1) last";
    database::run(conn, post, &[&call, &outcome, &body]).await
}

/// The errors of handlers that have failed and not yet succeeded, and of all dead letters.
pub async fn errors(conn: &mut dyn Driver) -> Result<Vec<String>, Error> {
    let errors =
        "SELECT name || ': ' || error FROM outbox.inbox WHERE error IS NOT NULL AND NOT dead
        UNION ALL SELECT name || ': ' || error FROM outbox.dead_letter";
    database::all(conn, errors, &[]).await
}

/// Fires the earliest deadline that has passed. Returns whether there was one.
pub async fn fire_deadline(conn: &mut dyn Driver) -> Result<bool, Error> {
    // Steps that wait for a paused or limited name are put off first, as the relay would.
    let find = "SELECT outbox.find_waiting_calls(name, '-infinity', 0, clock_timestamp())
        FROM outbox.control";
    database::run(conn, find, &[]).await?;
    while database::one(conn, "SELECT outbox.send_waiting_notices()", &[]).await? {}
    let earliest = "SELECT saga_id::text, step, deadline FROM outbox.saga_call c
        WHERE deadline <= clock_timestamp() AND NOT outbox.is_held(c) ORDER BY deadline LIMIT 1";
    let due: Option<(String, String, DateTime<Utc>)> =
        database::optional(conn, earliest, &[]).await?;
    let Some((saga, step, deadline)) = due else {
        return Ok(false);
    };
    operate::fire(conn, &saga, &step, deadline).await?;
    Ok(true)
}

/// Seconds until something falls due.
pub async fn next_timer(conn: &mut dyn Driver, handled: &[String]) -> Result<Option<f64>, Error> {
    // An inbox row with no handler counts until it is due, since then it is published.
    database::optional(
        conn,
        "SELECT greatest(extract(epoch FROM at - clock_timestamp())::float8, 0)
         FROM (SELECT deadline FROM outbox.saga_call c WHERE NOT outbox.is_held(c)
               UNION ALL SELECT greatest(run_at, outbox.next_start(name)) FROM outbox.inbox
                   WHERE run_at IS NOT NULL AND NOT outbox.is_paused(name)
                     AND (name = ANY ($1) OR run_at > clock_timestamp())
               UNION ALL SELECT next_notice_at FROM outbox.waiting_call
               UNION ALL SELECT due FROM outbox.message) timers (at)
         WHERE isfinite(at) ORDER BY at LIMIT 1",
        &[&handled],
    )
    .await
}

/// Lets time pass. The clock cannot be moved, so all that is timed moves the other way.
pub async fn shift_time(conn: &mut dyn Driver, seconds: f64) -> Result<(), Error> {
    database::run(
        conn,
        "WITH shift AS (SELECT make_interval(secs => $1) AS by),
         calls AS (
             UPDATE outbox.saga_call SET deadline = deadline - by, expires_at = expires_at - by
             FROM shift),
         messages AS (UPDATE outbox.message SET due = due - by FROM shift),
         delays AS (UPDATE outbox.delayed SET due = due - by FROM shift),
         rates AS (UPDATE outbox.control SET used_until = used_until - by FROM shift),
         notices AS (UPDATE outbox.waiting_call SET next_notice_at = next_notice_at - by FROM shift)
         UPDATE outbox.inbox
         SET run_at = run_at - by, wait_until = wait_until - by,
             headers = headers || jsonb_strip_nulls(jsonb_build_object('outbox-expires',
                 outbox.rfc3339((headers ->> 'outbox-expires')::timestamptz - by)))
         FROM shift",
        &[&seconds],
    )
    .await
}

/// The same for schedules. They stand still in a sweep, which would otherwise never go quiet.
pub async fn shift_schedules(conn: &mut dyn Driver, time: TimeDelta) -> Result<(), Error> {
    let shift = "UPDATE outbox.recurring SET since = since - by, look_at = look_at - by
        FROM make_interval(secs => $1) by";
    database::run(conn, shift, &[&time.as_seconds_f64()]).await
}

/// A saga under test, or one of the child sagas below it.
pub struct Member {
    pub id: String,
    /// The paths of the steps that lead to it, each followed by a slash.
    pub prefix: String,
    pub state: State,
    /// It turned back because a step or its own deadline ran out.
    pub has_given_up: bool,
    pub last_move: i64,
    pub plan: Plan,
}

/// The saga first, and then all below it.
pub async fn family(conn: &mut dyn Driver, root: &str) -> Result<Vec<Member>, Error> {
    row! {
        struct Row {
            id: String,
            prefix: String,
            state: Value,
            has_given_up: bool,
            last_move: i64,
            plan: Value,
        }
    }
    let read = "WITH RECURSIVE family (id, prefix) AS (
            SELECT $1::uuid, ''
            UNION ALL SELECT s.id, prefix || (outbox.parse_call(key)).step || '/'
            FROM family JOIN outbox.saga s ON starts_with(key, 'saga:' || family.id || ':'))
        SELECT id::text, prefix, to_jsonb(state),
            (progress -> 'undoing' ?| '{gave_up,deadline}') IS TRUE,
            outbox.last_move(id), definition
        FROM family JOIN outbox.saga USING (id) JOIN outbox.plan USING (name, version)
        ORDER BY prefix";
    let rows = database::all::<Row>(conn, read, &[&root])
        .await?
        .into_iter();
    rows.map(|row| {
        Ok(Member {
            id: row.id,
            prefix: row.prefix,
            state: from_stored(row.state)?,
            has_given_up: row.has_given_up,
            last_move: row.last_move,
            plan: from_stored(row.plan)?,
        })
    })
    .collect()
}

pub async fn drop_message(conn: &mut dyn Driver, job: &Claimed) -> Result<(), Error> {
    database::run(conn, "SELECT outbox.remove_from_inbox($1)", &[&job.id]).await
}

pub async fn duplicate_message(conn: &mut dyn Driver, job: &Claimed) -> Result<(), Error> {
    let copy = "INSERT INTO outbox.inbox (run_at, call, event_kind, sender, message_id, name,
            exchange, routing_key, content_type, headers, properties, payload)
        SELECT clock_timestamp(), call, event_kind, sender, message_id, name, exchange,
            routing_key, content_type, headers, properties, payload
        FROM outbox.inbox WHERE id = $1";
    database::run(conn, copy, &[&job.id]).await
}

/// Holds a message back until [`release_delayed`].
pub async fn delay_message(conn: &mut dyn Driver, job: &Claimed) -> Result<(), Error> {
    let hold = "UPDATE outbox.inbox
        SET claim = NULL, run_at = 'infinity', headers = headers - 'outbox-expires' WHERE id = $1";
    database::run(conn, hold, &[&job.id]).await
}

pub async fn release_delayed(conn: &mut dyn Driver) -> Result<(), Error> {
    let release = "UPDATE outbox.inbox SET run_at = clock_timestamp() WHERE run_at = 'infinity'";
    database::run(conn, release, &[]).await
}
