//! Reads sagas under their row locks, and writes their moves.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use diesel::{PgConnection, connection::SimpleConnection};
use serde_json::{Value, json};

use super::{
    code::Code,
    moves::{Chore, Moves, Record},
    plan::Plan,
    progress::{Call, Progress, State},
    transition::Event,
};
use crate::{Error, row, sql};

row! {
    struct Row {
        id: String,
        state: String,
        progress: Value,
        data: String,
        trace: Value,
        updated_at: DateTime<Utc>,
    }
}

/// Selects a [`Row`] and one value of its stored plan, from a function that returns sagas.
macro_rules! select {
    ($of_plan:literal, $from:literal) => {
        concat!(
            "SELECT id::text, state, progress, data, trace, updated_at, (SELECT ",
            $of_plan,
            " FROM outbox.plan p WHERE p.name = s.name AND p.version = s.version) FROM ",
            $from
        )
    };
}

impl Row {
    fn into_record(self, plan: Arc<Plan>) -> Result<Record, Error> {
        let progress: Progress = from_stored(self.progress)?;
        if plan.steps.len() != progress.steps.len() {
            return Err(plan_changed(&self.id));
        }
        let (parked, trace) = (self.state == State::Stuck.as_str(), from_stored(self.trace)?);
        Ok(Record { id: self.id, plan, progress, parked, data: self.data, trace })
    }
}

fn plan_changed(saga: &str) -> Error {
    Error::decode(&format!("the saga {saga}"))("its stored plan has been changed under it")
}

pub fn from_stored<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, Error> {
    serde_json::from_value(value).map_err(Error::decode("the saga's record"))
}

/// Locks a saga, for a move that follows the stored plan.
pub fn lock(conn: &mut PgConnection, id: &str) -> Result<Option<Record>, Error> {
    let row: Option<(Row, Option<Value>)> =
        sql::optional(conn, select!("definition", "outbox.lock_saga($1::uuid) s"), &[&id])?;
    row.map(|(row, plan)| row.into_record(Arc::new(from_stored(plan.unwrap_or_default())?))).transpose()
}

/// A worker follows its own plan. The stored one has the same steps, but another release may have written it.
fn with_own_plan(code: &Code, (row, is_same_shape): (Row, Option<bool>)) -> Result<Record, Error> {
    if is_same_shape != Some(true) {
        return Err(plan_changed(&row.id));
    }
    row.into_record(code.plan.clone())
}

pub fn lock_for_worker(conn: &mut PgConnection, code: &Code, id: &str) -> Result<Option<Record>, Error> {
    let row = sql::optional(conn, select!("shape = $2", "outbox.lock_saga($1::uuid) s"), &[&id, &code.plan.shape()])?;
    row.map(|row| with_own_plan(code, row)).transpose()
}

/// Reads a saga without its row lock. Also gives what [`write_if_unchanged`] needs.
pub fn read_for_worker(
    conn: &mut PgConnection,
    code: &Code,
    id: &str,
) -> Result<Option<(Record, DateTime<Utc>)>, Error> {
    let read = select!("shape = $2", "outbox.read_saga_in_turn($1::uuid) s");
    let Some(row) = sql::optional::<(Row, _)>(conn, read, &[&id, &code.plan.shape()])? else { return Ok(None) };
    let as_of = row.0.updated_at;
    Ok(Some((with_own_plan(code, row)?, as_of)))
}

/// Locks those of the sagas that are neither busy nor large.
pub fn lock_free(conn: &mut PgConnection, code: &Code, ids: &[&str]) -> Result<Vec<Record>, Error> {
    // A paused process, or a slow closure, must not keep a whole batch of them locked for long.
    let lock = select!(
        "shape = $2",
        "set_config('idle_in_transaction_session_timeout', '1s', true), outbox.lock_free_sagas($1::uuid[]) s"
    );
    sql::all(conn, lock, &[&ids, &code.plan.shape()])?.into_iter().map(|row| with_own_plan(code, row)).collect()
}

/// Runs a hook's deferred constraints and triggers now. At the commit, they would run under the saga's row lock.
pub fn run_deferred_checks(conn: &mut PgConnection) -> Result<(), Error> {
    // Under the test kit the transaction is the test's, and its later writes must keep their own modes.
    if sql::depth(conn) == 1 {
        conn.batch_execute("SET CONSTRAINTS ALL IMMEDIATE")?;
    }
    Ok(())
}

/// Makes a move that needs no closure.
pub fn apply(conn: &mut PgConnection, saga: &mut Record, event: Event) -> Result<(), Error> {
    write(conn, &saga.decide(None, vec![event], &[])?)
}

/// Writes the moves of locked sagas.
pub fn write(conn: &mut PgConnection, moves: &Moves) -> Result<(), Error> {
    let rows = to_json(moves)?;
    if rows != "{}" {
        sql::run(conn, "SELECT outbox.save_moves($1::jsonb, $2)", &[&rows, &moves.payloads])?;
    }
    do_chores(conn, moves)
}

/// Locks the saga without waiting, and writes its moves. Fails if it is busy, or has changed since it was read.
pub fn write_if_unchanged(conn: &mut PgConnection, id: &str, as_of: DateTime<Utc>, moves: &Moves) -> Result<(), Error> {
    let write = "SELECT outbox.save_moves($1::jsonb, $2) FROM outbox.lock_unchanged_saga($3::uuid, $4)";
    sql::run(conn, write, &[&to_json(moves)?, &moves.payloads, &id, &as_of])?;
    do_chores(conn, moves)
}

fn to_json(moves: &Moves) -> Result<String, Error> {
    serde_json::to_string(moves).map_err(Error::encode("the saga's record"))
}

fn do_chores(conn: &mut PgConnection, moves: &Moves) -> Result<(), Error> {
    moves.chores.iter().try_for_each(|(saga, chore)| do_chore(conn, saga, chore).map(drop))
}

fn do_chore(conn: &mut PgConnection, saga: &str, chore: &Chore) -> Result<usize, Error> {
    let saga = &saga;
    match chore {
        Chore::Hasten { step, failures, backoff } => sql::run(
            conn,
            "SELECT outbox.hasten_call($1::uuid, $2, $3::integer, make_interval(secs => $4))",
            &[saga, step, &i64::from(*failures), &backoff.map(sql::seconds)],
        ),
        Chore::AlertContradiction { plan } => sql::run(
            conn,
            "INSERT INTO outbox.alert (reason, name, saga_id) VALUES ('saga_contradicted', $1, $2::uuid)",
            &[plan, saga],
        ),
        Chore::Unpark { state } => sql::run(conn, "SELECT outbox.clear_stuck($1::uuid, $2)", &[saga, &state.as_str()]),
        Chore::Park { step, sends, error } => sql::run(
            conn,
            "SELECT outbox.mark_stuck($1::uuid, $2, $3::integer, $4)",
            &[saga, step, &i64::from(*sends), error],
        ),
    }
}

/// Leaves a person's `ok` for a worker. `reply` is empty if they gave none.
pub fn post_resolution(conn: &mut PgConnection, saga: &Record, call: Call, reply: &[u8]) -> Result<(), Error> {
    let post = "SELECT outbox.post_saga_event($1::uuid, 'resolve', outbox.parse_call($2), $3)";
    sql::run(conn, post, &[&saga.id, &call.correlation_id(&saga.id, &saga.plan), &reply]).map(drop)
}

/// `body` may take this saga's locks, and write what it has locked. If it fails, the caller must
/// roll back.
pub fn act_for<T, E: From<Error>>(
    conn: &mut PgConnection,
    saga: &str,
    stage: &str,
    body: impl FnOnce(&mut PgConnection) -> Result<T, E>,
) -> Result<T, E> {
    // The transaction may be a step of another saga.
    let begin = "SELECT before, outbox.act_for($1::uuid, $2)
        FROM (SELECT concat(current_setting('outbox.acting', true)) OFFSET 0) t (before)";
    let (before, _): (String, String) = sql::one(conn, begin, &[&saga, &stage])?;
    let value = body(conn)?;
    sql::run(conn, "SELECT set_config('outbox.acting', $1, true)", &[&before])?;
    Ok(value)
}

/// Checks a definition, and stores its plan.
pub fn register(conn: &mut PgConnection, code: &Code) -> Result<(), Error> {
    code.check()?;
    if store_plan(conn, &code.plan)? { Ok(()) } else { Err(code.plan.differs_from_stored()) }
}

/// Stores a plan, or gives the stored one its timings. Returns false if that has other steps.
pub fn store_plan(conn: &mut PgConnection, plan: &Plan) -> Result<bool, Error> {
    let store = "SELECT outbox.register_plan($1, $2, $3, $4)";
    sql::one(conn, store, &[&plan.name, &i32::from(plan.version), &plan.shape(), &json!(plan)])
}
