//! Reads sagas under their row locks, and writes their moves.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use super::{
    code::Code,
    moves::{Moves, Record, SideEffect},
    plan::Plan,
    progress::{Call, Progress, State},
    transition::Event,
};
use crate::{
    Error,
    database::{self, Driver},
    row,
};

row! {
    struct Row {
        id: String,
        key: String,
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
            "SELECT id::text, key, state, progress, data, trace, updated_at, (SELECT ",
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
        let is_marked_stuck = self.state == State::Stuck.as_str();
        let trace = from_stored(self.trace)?;
        Ok(Record {
            id: self.id,
            key: self.key,
            plan,
            progress,
            is_marked_stuck,
            data: self.data,
            trace,
        })
    }
}

fn plan_changed(saga: &str) -> Error {
    Error::decode(&format!("the saga {saga}"))("its stored plan has been changed under it")
}

pub fn from_stored<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, Error> {
    serde_json::from_value(value).map_err(Error::decode("the saga's record"))
}

/// Locks a saga, for a move that follows the stored plan.
pub async fn lock(conn: &mut dyn Driver, id: &str) -> Result<Option<Record>, Error> {
    let row: Option<(Row, Option<Value>)> = database::optional(
        conn,
        select!("definition", "outbox.lock_saga($1::uuid) s"),
        &[&id],
    )
    .await?;
    row.map(|(row, plan)| row.into_record(Arc::new(from_stored(plan.unwrap_or_default())?)))
        .transpose()
}

/// A worker follows its own plan. The stored one has the same steps, but another release may have
/// written it.
fn with_own_plan(code: &Code, (row, is_same_shape): (Row, Option<bool>)) -> Result<Record, Error> {
    if is_same_shape != Some(true) {
        return Err(plan_changed(&row.id));
    }
    row.into_record(code.plan.clone())
}

pub async fn lock_for_worker(
    conn: &mut dyn Driver,
    code: &Code,
    id: &str,
) -> Result<Option<Record>, Error> {
    let row = database::optional(
        conn,
        select!("shape = $2", "outbox.lock_saga($1::uuid) s"),
        &[&id, &code.plan.shape()],
    )
    .await?;
    row.map(|row| with_own_plan(code, row)).transpose()
}

/// Reads a saga without its row lock. Also gives what [`write_if_unchanged`] needs.
pub async fn read_for_worker(
    conn: &mut dyn Driver,
    code: &Code,
    id: &str,
) -> Result<Option<(Record, DateTime<Utc>)>, Error> {
    let read = select!("shape = $2", "outbox.read_saga_in_turn($1::uuid) s");
    let Some(row) = database::optional::<(Row, _)>(conn, read, &[&id, &code.plan.shape()]).await?
    else {
        return Ok(None);
    };
    let as_of = row.0.updated_at;
    Ok(Some((with_own_plan(code, row)?, as_of)))
}

/// Locks those of the sagas that are neither busy nor large.
pub async fn lock_free(
    conn: &mut dyn Driver,
    code: &Code,
    ids: &[&str],
) -> Result<Vec<Record>, Error> {
    // A paused process, or a slow closure, must not keep a whole batch of them locked for long.
    let lock = select!(
        "shape = $2",
        "set_config('idle_in_transaction_session_timeout', '1s', true), \
         outbox.lock_free_sagas($1::uuid[]) s"
    );
    database::all(conn, lock, &[&ids, &code.plan.shape()])
        .await?
        .into_iter()
        .map(|row| with_own_plan(code, row))
        .collect()
}

/// Runs a hook's deferred constraints and triggers now. At the commit, they would run under the
/// saga's row lock.
pub async fn run_deferred_checks(conn: &mut dyn Driver) -> Result<(), Error> {
    // Under the test kit the transaction is the test's, and its later writes must keep their own
    // modes.
    if conn.depth() == 1 {
        conn.batch("SET CONSTRAINTS ALL IMMEDIATE").await?;
    }
    Ok(())
}

/// Makes a move that needs no closure.
pub async fn apply(conn: &mut dyn Driver, saga: &mut Record, event: Event) -> Result<(), Error> {
    write(conn, &saga.decide(None, vec![event], &[])?).await
}

/// Writes the moves of locked sagas.
pub async fn write(conn: &mut dyn Driver, moves: &Moves) -> Result<(), Error> {
    let rows = to_json(moves)?;
    if rows != "{}" {
        database::run(
            conn,
            "SELECT outbox.save_moves($1::jsonb, $2)",
            &[&rows, &moves.payloads],
        )
        .await?;
    }
    write_side_effects(conn, moves).await
}

/// Locks the saga without waiting, and writes its moves. Fails if it is busy, or has changed since
/// it was read.
pub async fn write_if_unchanged(
    conn: &mut dyn Driver,
    id: &str,
    as_of: DateTime<Utc>,
    moves: &Moves,
) -> Result<(), Error> {
    let write =
        "SELECT outbox.save_moves($1::jsonb, $2) FROM outbox.lock_unchanged_saga($3::uuid, $4)";
    database::run(
        conn,
        write,
        &[&to_json(moves)?, &moves.payloads, &id, &as_of],
    )
    .await?;
    write_side_effects(conn, moves).await
}

pub fn to_json(record: &impl serde::Serialize) -> Result<String, Error> {
    serde_json::to_string(record).map_err(Error::encode("the saga's record"))
}

async fn write_side_effects(conn: &mut dyn Driver, moves: &Moves) -> Result<(), Error> {
    for (saga, side_effect) in &moves.side_effects {
        write_side_effect(conn, saga, side_effect).await?;
    }
    Ok(())
}

async fn write_side_effect(
    conn: &mut dyn Driver,
    saga: &str,
    side_effect: &SideEffect,
) -> Result<(), Error> {
    let saga = &saga;
    match side_effect {
        SideEffect::Hasten {
            step,
            failures,
            backoff,
        } => {
            database::run(
                conn,
                "SELECT outbox.hasten_call($1::uuid, $2, $3::integer, make_interval(secs => $4))",
                &[
                    saga,
                    step,
                    &i64::from(*failures),
                    &backoff.map(database::seconds),
                ],
            )
            .await
        }
        SideEffect::AlertContradiction { plan } => {
            database::run(
                conn,
                "INSERT INTO outbox.alert (reason, name, saga_id)
                 VALUES ('saga_contradicted', $1, $2::uuid)",
                &[plan, saga],
            )
            .await
        }
        SideEffect::ClearStuck { state } => {
            database::run(
                conn,
                "SELECT outbox.clear_stuck($1::uuid, $2)",
                &[saga, &state.as_str()],
            )
            .await
        }
        SideEffect::MarkStuck { step, sends, error } => {
            database::run(
                conn,
                "SELECT outbox.mark_stuck($1::uuid, $2, $3::integer, $4)",
                &[saga, step, &i64::from(*sends), error],
            )
            .await
        }
    }
}

/// Leaves a person's `ok` for a worker. `reply` is empty if they gave none.
pub async fn post_resolution(
    conn: &mut dyn Driver,
    saga: &Record,
    call: Call,
    reply: &[u8],
) -> Result<(), Error> {
    let post = "SELECT outbox.post_saga_event($1::uuid, 'resolve', outbox.parse_call($2), $3)";
    database::run(
        conn,
        post,
        &[&saga.id, &call.correlation_id(&saga.id, &saga.plan), &reply],
    )
    .await
}

/// Checks a definition, and stores its plan.
pub async fn register(conn: &mut dyn Driver, code: &Code) -> Result<(), Error> {
    code.check()?;
    if store_plan(conn, &code.plan).await? {
        Ok(())
    } else {
        Err(code.plan.differs_from_stored())
    }
}

/// Stores a plan, or gives the stored one its timings. Returns false if that has other steps.
pub async fn store_plan(conn: &mut dyn Driver, plan: &Plan) -> Result<bool, Error> {
    let store = "SELECT outbox.register_plan($1, $2, $3, $4)";
    database::one(
        conn,
        store,
        &[
            &plan.name,
            &i32::from(plan.version),
            &plan.shape(),
            &json!(plan),
        ],
    )
    .await
}
