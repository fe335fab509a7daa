//! Reads sagas under their row locks, and writes their moves.

use std::sync::Arc;

use diesel::PgConnection;
use serde_json::{Value, json};

use super::{
    code::Code,
    moves::{Chore, Moves, Record},
    news::News,
    plan::Plan,
    progress::{Progress, State},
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
        /// Only in the first row.
        plan: Option<Value>,
    }
}

pub fn from_stored<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, Error> {
    serde_json::from_value(value).map_err(Error::decode("the saga's record"))
}

/// Locks and reads sagas that have one plan. Unless it `waits`, it leaves out those that are busy or large.
pub fn lock(conn: &mut PgConnection, ids: &[&str], waits: bool) -> Result<Vec<Record>, Error> {
    // A paused process, or a slow closure, must not keep a whole batch of them locked for long.
    let lock = "SELECT id::text, state, progress, data, trace, plan FROM outbox.lock_sagas($1::uuid[], $2)
        WHERE $2 OR (SELECT set_config('idle_in_transaction_session_timeout', '1s', true)) IS NOT NULL";
    let mut rows: Vec<Row> = sql::all(conn, lock, &[&ids, &waits])?;
    let Some(plan) = rows.iter_mut().find_map(|row| row.plan.take()) else { return Ok(Vec::new()) };
    let plan: Arc<Plan> = Arc::new(from_stored(plan)?);
    let read = |row: Row| {
        let progress: Progress = from_stored(row.progress)?;
        if plan.steps.len() != progress.steps.len() {
            return Err(Error::decode(&format!("the saga {}", row.id))("its stored plan has been changed under it"));
        }
        let (parked, trace) = (row.state == State::Stuck.as_str(), from_stored(row.trace)?);
        Ok(Record { id: row.id, plan: plan.clone(), progress, parked, data: row.data, trace })
    };
    rows.into_iter().map(read).collect()
}

pub fn lock_one(conn: &mut PgConnection, id: &str) -> Result<Option<Record>, Error> {
    Ok(lock(conn, &[id], true)?.pop())
}

/// Makes a move that needs no closure.
pub fn apply(conn: &mut PgConnection, saga: &mut Record, event: Event) -> Result<(), Error> {
    write(conn, &saga.decide(None, vec![event], &[])?)
}

pub fn write(conn: &mut PgConnection, moves: &Moves) -> Result<(), Error> {
    let rows = serde_json::to_string(moves).map_err(Error::encode("the saga's record"))?;
    if rows != "{}" {
        sql::run(conn, "SELECT outbox.save_moves($1::jsonb, $2)", &[&rows, &moves.payloads])?;
    }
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
        Chore::KeepSignal { step, body } => sql::run(
            conn,
            "INSERT INTO outbox.saga_call (saga_id, step, payload) VALUES ($1::uuid, $2, $3) ON CONFLICT DO NOTHING",
            &[saga, step, body],
        ),
        Chore::Release { service } => sql::run(conn, "SELECT outbox.send_release($1::uuid, $2)", &[saga, service]),
        Chore::AlertContradiction { plan } => sql::run(
            conn,
            "INSERT INTO outbox.alert (reason, name, saga_id) VALUES ('saga_contradicted', $1, $2::uuid)",
            &[plan, saga],
        ),
        Chore::Unpark { state } => sql::run(conn, "SELECT outbox.unpark_saga($1::uuid, $2)", &[saga, &state.as_str()]),
        Chore::Park { step, sends, error } => sql::run(
            conn,
            "SELECT outbox.park_saga($1::uuid, $2, $3::integer, $4)",
            &[saga, step, &i64::from(*sends), error],
        ),
    }
}

pub fn post(conn: &mut PgConnection, saga: &str, news: &News, body: &[u8]) -> Result<(), Error> {
    sql::run(conn, "SELECT outbox.post_to_saga($1::uuid, $2, NULL, $3)", &[&saga, &json!(news), &body]).map(drop)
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
    let begin = "SELECT before, outbox.act_for($1) FROM (SELECT concat(current_setting('outbox.call', true)) OFFSET 0) t (before)";
    let (before, _): (String, String) = sql::one(conn, begin, &[&format!("saga:{saga}:-:{stage}:0")])?;
    let value = body(conn)?;
    sql::run(conn, "SELECT set_config('outbox.call', $1, true)", &[&before])?;
    Ok(value)
}

/// Stores a plan, or gives the stored one its new timings.
pub fn register(conn: &mut PgConnection, code: &Code) -> Result<(), Error> {
    code.check()?;
    let plan = &code.plan;
    let store = "INSERT INTO outbox.plan AS p (name, version, shape, definition) VALUES ($1, $2, $3, $4)
        ON CONFLICT (name, version) DO UPDATE SET definition = excluded.definition WHERE p.shape = excluded.shape";
    match sql::run(conn, store, &[&plan.name, &i32::from(plan.version), &plan.shape(), &json!(**plan)])? {
        0 => Err(plan.differs_from_stored()),
        _ => Ok(()),
    }
}
