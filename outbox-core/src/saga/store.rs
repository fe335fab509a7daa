//! Reads sagas under their row locks, and writes their moves.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use super::{
    code::Code,
    data::Stored,
    items::Items,
    moves::{LocalStep, Moves, SideEffect},
    moving::Moving,
    plan::Plan,
    progress::{Call, Progress, State},
    record::Record,
    transition::Event,
};
use crate::{
    Error,
    database::{self, Driver},
    inbox::{Awaited, CLAIM_SECONDS, CallId, Claimed},
    row,
};

row! {
    struct Row {
        id: String,
        key: String,
        state: String,
        step: Option<String>,
        progress: Value,
        data: Option<String>,
        data_changed_at: Option<DateTime<Utc>>,
        trace: Value,
        updated_at: DateTime<Utc>,
    }
}

/// Selects a [`Row`] and one value of its stored plan, from a function that returns sagas.
///
/// It leaves out large data, which a worker may have kept from the saga's last move.
macro_rules! select {
    ($of_plan:literal, $from:literal) => {
        concat!(
            "SELECT id::text, key, state, step, progress, CASE WHEN octet_length(data) <= ",
            "CASE WHEN progress ? 'items' THEN 4096 ELSE 1048576 END THEN data END, ",
            "data_changed_at, trace, updated_at, (SELECT ",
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
        Ok(Record {
            items: Items::of(&self.id),
            id: self.id,
            key: self.key,
            plan,
            progress,
            is_marked_stuck,
            named_step: self.step,
            is_data_from_cache: false,
            data: self.data.map(Stored::new),
            data_changed_at: self.data_changed_at,
            headers: from_stored(self.trace)?,
            updated_at: self.updated_at,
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
    let lock = select!("shape = $2", "outbox.lock_saga($1::uuid) s");
    for_worker(conn, lock, code, id).await
}

/// Reads a saga in turn with other workers, and without its row lock. Write its move with
/// [`write_if_unchanged`].
pub async fn read_in_turn(
    conn: &mut dyn Driver,
    code: &Code,
    id: &str,
) -> Result<Option<Record>, Error> {
    let read = select!("shape = $2", "outbox.read_saga_in_turn($1::uuid) s");
    for_worker(conn, read, code, id).await
}

/// Locks a saga after the user's SQL has run. It fails if the saga stays busy for a moment.
pub async fn lock_if_soon_free(
    conn: &mut dyn Driver,
    code: &Code,
    id: &str,
) -> Result<Option<Record>, Error> {
    let lock = select!("shape = $2", "outbox.lock_saga_if_soon_free($1::uuid) s");
    for_worker(conn, lock, code, id).await
}

/// Reads a saga with no lock at all.
pub async fn read(conn: &mut dyn Driver, code: &Code, id: &str) -> Result<Option<Record>, Error> {
    let read = select!("shape = $2", "outbox.read_saga($1::uuid) s");
    for_worker(conn, read, code, id).await
}

async fn for_worker(
    conn: &mut dyn Driver,
    select: &'static str,
    code: &Code,
    id: &str,
) -> Result<Option<Record>, Error> {
    let row = database::optional(conn, select, &[&id, &code.plan.shape()]).await?;
    row.map(|row| with_own_plan(code, row)).transpose()
}

/// Reads the saga of a direct step with no lock, and makes the transaction act for it.
pub async fn begin_local_step(
    conn: &mut dyn Driver,
    code: &Code,
    job: &Claimed,
) -> Result<Option<Record>, Error> {
    let begin = select!("shape = $3", "outbox.begin_local_step($1, $2::uuid) s");
    let row = database::optional(conn, begin, &[&job.id, &job.claim, &code.plan.shape()]).await?;
    row.map(|row| with_own_plan(code, row)).transpose()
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

/// Makes a move that needs no closure.
pub async fn apply(conn: &mut dyn Driver, saga: &mut Record, event: Event) -> Result<(), Error> {
    let moves = Moving::new(conn, saga, None).only(event, &[]).await?;
    write(conn, &moves).await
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

/// Locks the saga without waiting, writes its moves, and marks `job` as done. Fails if the saga is
/// busy, or has changed since it was read. It also fails if the user's SQL has ended the worker's
/// transaction.
///
/// `next` is a direct step that this worker will run. It is returned as if it had been claimed, and
/// `saga` is then as it was written.
pub async fn write_if_unchanged(
    conn: &mut dyn Driver,
    saga: &mut Record,
    mut moves: Moves,
    job: &Claimed,
    next: Option<&LocalStep>,
) -> Result<Option<Claimed>, Error> {
    let (saved, lines) = (moves.sagas.pop(), moves.lines.pop());
    let (saved, line) = (saved.as_ref(), lines.as_ref().map(|lines| &lines.first));
    let more = lines.as_ref().map(|lines| &lines.more);
    let closed = moves.closed.pop().map(|closed| closed.step);
    let rest = Some(to_json(&moves)?).filter(|rest| rest != "{}");
    let (updated_at, posted): (_, Option<(i64, String)>) = database::one(
        conn,
        "SELECT as_of, next_id, sender
         FROM (
             SELECT $1::uuid, outbox.run_deferred_checks(),
                 set_config('idle_in_transaction_session_timeout', '3s', true)
             WHERE current_setting('outbox.worker', true) = 'on' OFFSET 0) checked (saga),
             outbox.save_if_unchanged(checked.saga, $2, $3, $4, $5::jsonb, $6, $7, $8, $9,
                 $10::jsonb, $11, $12::jsonb, $13, $14, $15::uuid, $16, $17, $18::jsonb,
                 make_interval(secs => $19))",
        &[
            &saga.id,
            &saga.updated_at,
            &saved.map(|saved| saved.state.as_str()),
            &saved.and_then(|saved| saved.step.as_deref()),
            &saved.map(|saved| to_json(&saved.progress)).transpose()?,
            &saved.and_then(|saved| saved.data.as_deref()),
            &line.and_then(|line| line.step.as_deref()),
            &line.map(|line| line.event),
            &line.and_then(|line| line.detail.as_deref()),
            &more
                .filter(|more| !more.is_empty())
                .map(to_json)
                .transpose()?,
            &closed,
            &rest,
            &moves.payloads,
            &job.id,
            &job.claim,
            &next.map(|step| step.call.as_str()),
            &next.map(|step| step.name.as_str()),
            &next.map(|step| to_json(&step.headers)).transpose()?,
            &CLAIM_SECONDS,
        ],
    )
    .await?;
    saga.updated_at = updated_at;
    write_side_effects(conn, &moves).await?;
    Ok(next
        .zip(posted)
        .map(|(step, (id, sender))| as_claimed(saga, step, id, &job.claim, sender)))
}

/// What `outbox.claim` would give for a direct step.
fn as_claimed(saga: &Record, step: &LocalStep, id: i64, claim: &str, sender: String) -> Claimed {
    let call = step.typed_call;
    let undone = Call {
        undo: false,
        generation: 0,
        ..call
    };
    let awaited = Awaited {
        call: CallId {
            id: saga.id.clone(),
            step: saga.plan.path(call.id),
            direction: call.direction().into(),
            generation: call.generation.cast_signed(),
        },
        undone_key: call
            .undo
            .then(|| undone.correlation_id(&saga.id, &saga.plan)),
        is_direct: true,
    };
    Claimed {
        id,
        claim: claim.into(),
        name: step.name.clone(),
        message_name: step.name.clone(),
        routing_key: sender.clone(),
        payload: Vec::new(),
        content_type: None,
        headers: Some(step.headers.clone().into()),
        properties: None,
        sender,
        message_id: step.call.clone(),
        ordering_key: None,
        attempt: 1,
        idempotency_key: step.call.clone(),
        awaited: Some(awaited),
        event: None,
        suspect: false,
        ready_at: None,
        next_start_in: None,
    }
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
        SideEffect::PostOk { call } => {
            let post = "SELECT outbox.post_reply(outbox.parse_call($1), 'ok', 'null')";
            database::run(conn, post, &[call]).await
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
        SideEffect::AnswerParent {
            call,
            undo,
            outcome,
            body,
        } => {
            let answer = "SELECT outbox.answer_parent($1, $2, $3, $4)";
            database::run(conn, answer, &[call, undo, outcome, body]).await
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
