//! Starting, reading and signalling a saga by its name and key.

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{
    code::Code,
    data::Stored,
    items::Items,
    moves::{Moves, Saved, Wait},
    moving::Moving,
    operate::WHOLE_SAGA,
    progress::{AsChild, Progress, State},
    record::Record,
    store::{from_stored, to_json},
    transition::Event,
};
use crate::{
    Error, Objection,
    database::{self, Driver},
    outbox, row,
};

fn check_key(key: &str) -> Result<(), Error> {
    if key.len() > 255 || key.contains('\0') {
        return Err(Error::Invalid(
            "a saga's key must have at most 255 bytes, and no zero character".into(),
        ));
    }
    Ok(())
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "snake_case")]
enum NotStarted {
    OtherShape,
    Exists { id: String, input: String },
}

pub enum StartOutcome {
    New {
        id: String,
    },
    /// `input` is the data that it was started with.
    Exists {
        id: String,
        input: String,
    },
}

/// Inserts a saga together with its first move, in one statement.
pub async fn start(
    conn: &mut dyn Driver,
    code: &Code,
    key: &str,
    input: String,
    headers: Map<String, Value>,
    as_child: Option<AsChild>,
) -> Result<StartOutcome, Error> {
    check_key(key)?;
    code.check()?;
    let plan = &code.plan;
    let (id, input) = (outbox::new_id(), Stored::new(input));
    let at_start = Progress {
        as_child,
        ..Progress::new(plan)
    };
    let mut saga = Record {
        items: Items::of(&id),
        id,
        key: key.into(),
        plan: plan.clone(),
        progress: at_start.clone(),
        is_marked_stuck: false,
        named_step: None,
        is_data_from_cache: false,
        data: Some(input.clone()),
        data_changed_at: None,
        headers,
        updated_at: DateTime::UNIX_EPOCH,
    };
    let moving = Moving::new(conn, &mut saga, Some(code)).as_start();
    let mut moves = moving.only(Event::Advance, &[]).await?;
    let is_plain = |saved: &Saved| saved.state == State::Running && saved.data.is_none();
    if !moves.sagas.iter().all(is_plain) || !moves.side_effects.is_empty() {
        // It has come to an end, a refusal or an answer with no step to wait for. That takes a
        // worker.
        moves = Moves::default();
        moves.for_worker.push(saga.id.clone());
        saga.progress = at_start;
    }
    if let Some(deadline) = plan.deadline {
        moves
            .waits
            .push(Wait::new(&saga.id, WHOLE_SAGA, None, deadline));
    }
    let step = moves.sagas.pop().and_then(|saved| saved.step);
    let not_started: Option<String> = database::one(
        conn,
        "SELECT outbox.start_saga(
             $1::uuid, $2, $3, $4, $5, $6, $7, $8::jsonb, $9, $10::jsonb, $11::jsonb, $12)
         WHERE outbox.has_saga_trees()",
        &[
            &saga.id,
            &plan.name,
            &i32::from(plan.version),
            &plan.shape(),
            &to_json(&**plan)?,
            &key,
            &step,
            &to_json(&saga.progress)?,
            &input.text(),
            &to_json(&saga.headers)?,
            &to_json(&moves)?,
            &moves.payloads,
        ],
    )
    .await?;
    let not_started = not_started.as_deref().map(serde_json::from_str).transpose();
    match not_started.map_err(Error::decode("the saga's record"))? {
        None => Ok(StartOutcome::New { id: saga.id }),
        Some(NotStarted::Exists { id, input }) => Ok(StartOutcome::Exists { id, input }),
        Some(NotStarted::OtherShape) => Err(plan.differs_from_stored()),
    }
}

row! {
    pub struct Found {
        pub id: String,
        state: Value,
        pub step: Option<String>,
        progress: Value,
        pub data: String,
        pub last_move: i64,
    }
}

impl Found {
    pub fn state(&self) -> Result<State, Error> {
        from_stored(self.state.clone())
    }

    pub fn progress(&self) -> Result<Progress, Error> {
        from_stored(self.progress.clone())
    }
}

/// Like the other functions here, it fails with [`Error::NoRow`] if there is no such saga.
pub async fn find(conn: &mut dyn Driver, name: &str, key: &str) -> Result<Found, Error> {
    check_key(key)?;
    let find = "SELECT id::text, to_jsonb(state), step, progress, data, outbox.last_move(id)
        FROM outbox.find_saga($1, $2)";
    database::one(conn, find, &[&name, &key]).await
}

pub async fn find_id(conn: &mut dyn Driver, name: &str, key: &str) -> Result<String, Error> {
    check_key(key)?;
    database::one(
        conn,
        "SELECT id::text FROM outbox.find_saga($1, $2)",
        &[&name, &key],
    )
    .await
}

/// A signal, as it is stored.
#[derive(Clone)]
pub struct EncodedSignal {
    pub name: &'static str,
    pub body: Vec<u8>,
    pub id: Option<String>,
    /// The numbers of the `for_each` items that it is for, outermost first.
    pub items: Vec<i64>,
}

pub async fn signal(
    conn: &mut dyn Driver,
    name: &str,
    key: &str,
    EncodedSignal {
        name: signal,
        body,
        id,
        items,
    }: &EncodedSignal,
) -> Result<(), Error> {
    check_key(key)?;
    let answer: String = database::one(
        conn,
        "SELECT outbox.signal($1, $2, $3, $4, $5, $6::integer[])",
        &[
            &name,
            &key,
            signal,
            body,
            &id.as_deref().map(database::storable),
            items,
        ],
    )
    .await?;
    let reason = match answer.as_str() {
        "ok" => return Ok(()),
        "turned back" => Objection::TurnedBack,
        "already signalled" => Objection::AlreadySignalled,
        "too late" => Objection::TooLate,
        "no such step" => {
            return Err(Error::Invalid(format!(
                "no step of {name:?} waits for {signal:?}: add one with `wait_for` or `first_of`"
            )));
        }
        _ => return Err(Error::NoRow),
    };
    Err(Error::NotAllowed {
        saga: name.into(),
        key: key.into(),
        reason,
    })
}

row! {
    /// A line of a saga's history.
    #[derive(Debug, Serialize)]
    #[non_exhaustive]
    pub struct HistoryLine {
        /// When it happened.
        pub at: DateTime<Utc>,
        /// The step's path, unless it concerns the whole saga.
        pub step: Option<String>,
        /// What happened, such as `began`, `ok`, `refused` or `undone`.
        pub event: String,
        /// The reason or the error, if there was one.
        pub detail: Option<String>,
    }
}

/// Oldest first.
pub async fn history(conn: &mut dyn Driver, id: &str) -> Result<Vec<HistoryLine>, Error> {
    let history = "SELECT at, step, event, detail FROM outbox.history($1::uuid)";
    database::all(conn, history, &[&id]).await
}
