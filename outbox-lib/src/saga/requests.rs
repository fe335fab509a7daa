//! Starting, reading and signalling a saga, each as one request that any driver can run.

use std::sync::Arc;

use serde::Deserialize;

use super::{
    Instance, Saga, SagaData,
    data::{load, save},
    moves::{Moves, Record},
    operate::WHOLE_SAGA,
    progress::{Progress, State},
    transition::Event,
};
use crate::{
    Error, Message,
    request::{Asking, Param, Request},
    trace,
};

pub struct Started {
    pub id: String,
    pub is_new: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum NotStarted {
    OtherShape,
    Exists { id: String, input: String },
}

#[derive(Deserialize)]
struct Found {
    id: String,
    state: State,
    step: Option<String>,
    progress: Progress,
    data: String,
    last_move: i64,
}

pub fn checked_key(key: impl ToString) -> Result<String, Error> {
    let key = key.to_string();
    if key.len() > 255 || key.contains('\0') {
        return Err(Error::Invalid("a saga's key must have at most 255 bytes, and no zero character".into()));
    }
    Ok(key)
}

fn parse<T: serde::de::DeserializeOwned>(result: &str) -> Result<T, Error> {
    serde_json::from_str(result).map_err(Error::decode("the saga's record"))
}

/// As values, since a map's order may differ; and as this version of the type writes it.
fn is_same_input<Data: SagaData>(first: &str, second: &str) -> bool {
    let same = |other: &str| load::<serde_json::Value>(other).ok() == load(second).ok();
    first == second || same(first) || load::<Data>(first).and_then(|data| save(&data)).is_ok_and(|text| same(&text))
}

impl<Data: SagaData, At> Saga<Data, At> {
    pub(crate) fn starting(&self, key: impl ToString, data: &Data) -> Result<Asking<Started>, Error> {
        let (code, key, input) = (self.code(), checked_key(key)?, save(data)?);
        code.check()?;
        let plan = Arc::clone(&code.plan);
        // Ids that follow the clock keep the newest pages of each index hot.
        let id = uuid::Uuid::now_v7().to_string();
        let (progress, trace) = (Progress::new(&plan), trace::current());
        let mut saga = Record { id, plan: plan.clone(), progress, parked: false, data: input.clone(), trace };
        let mut moves = saga.decide(Some(&code), vec![Event::Advance], &[])?;
        if moves.ends() {
            // Every step was skipped, and ending may run a hook, which takes a worker.
            (moves, saga.progress) = (Moves::default(), Progress::new(&plan));
            moves.for_worker.push(saga.id.clone());
        }
        if let Some(deadline) = plan.deadline {
            moves.wait(&saga.id, WHOLE_SAGA, None, deadline);
        }
        let step = moves.sagas.pop().and_then(|saved| saved.step);
        let request = Request {
            sql: "SELECT outbox.start_saga($1::uuid, $2, $3::integer, $4, $5, $6, $7, $8::jsonb, $9, $10::jsonb, $11::jsonb, $12)",
            params: vec![
                Param::text(&saga.id),
                Param::text(&plan.name),
                Param::text(plan.version.to_string()),
                Param::text(plan.shape()),
                Param::json(&*plan)?,
                Param::text(&key),
                Param::Text(step),
                Param::json(&saga.progress)?,
                Param::text(saga.data),
                Param::json(&saga.trace)?,
                Param::json(&moves)?,
                Param::Payloads(moves.payloads),
            ],
        };
        let read = move |result: Option<String>| match result.as_deref().map(parse).transpose()? {
            None => Ok(Started { id: saga.id, is_new: true }),
            Some(NotStarted::OtherShape) => Err(plan.differs_from_stored()),
            Some(NotStarted::Exists { id, input: first }) if is_same_input::<Data>(&first, &input) => {
                Ok(Started { id, is_new: false })
            }
            Some(NotStarted::Exists { .. }) => Err(Error::KeyTaken { saga: plan.name.clone(), key }),
        };
        Ok(Asking::new(request, read))
    }

    pub(crate) fn getting(&self, key: impl ToString) -> Result<Asking<Instance<Data>>, Error> {
        let request = Request {
            sql: "SELECT (SELECT to_json(found)::text
                      FROM (SELECT id, state, step, progress, data, outbox.last_move(id) FROM outbox.find_saga($1, $2)) found)",
            params: vec![Param::text(&self.code().plan.name), Param::text(checked_key(key)?)],
        };
        let read = |result: Option<String>| {
            let Found { id, state, step, progress, data, last_move } = parse(&result.ok_or(Error::NotFound)?)?;
            Ok(Instance { id, state, step, data: load(&data)?, why: progress.undoing, last_move })
        };
        Ok(Asking::new(request, read))
    }

    pub(crate) fn signalling<S: Message>(&self, key: impl ToString, signal: &S) -> Result<Asking<()>, Error> {
        let (name, key) = (self.code().plan.name.clone(), checked_key(key)?);
        let body = signal.encode().map_err(Error::encode(S::NAME))?;
        let request = Request {
            sql: "SELECT outbox.signal($1, $2, $3, $4)",
            params: vec![Param::text(&name), Param::text(&key), Param::text(S::NAME), Param::Bytes(body)],
        };
        let read = move |result: Option<String>| match result.as_deref() {
            Some("ok") => Ok(()),
            Some("no such step") => {
                Err(Error::Invalid(format!("no step of {name:?} waits for {:?}: add one with `wait_for`", S::NAME)))
            }
            Some("turned back") => {
                Err(Error::Invalid(format!("the saga {name} {key:?} has turned back, so the signal comes too late")))
            }
            Some("already signalled") => Err(Error::Invalid(format!(
                "the saga {name} {key:?} has had its {:?} already, and only the first counts",
                S::NAME
            ))),
            _ => Err(Error::NotFound),
        };
        Ok(Asking::new(request, read))
    }
}
