//! Applies an event to a stored saga: under its row lock, in one transaction with the effects.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use diesel::PgConnection;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    code::{Builder, Code},
    plan::{Action, Kind, Plan},
    progress::{Call, Progress, State, Stuck},
    transition::{Effect, Event, transition},
};
use crate::{Error, row, sql};

/// What waits in the inbox for a worker that has the saga's closures.
#[derive(Serialize, Deserialize)]
#[serde(tag = "news", rename_all = "snake_case")]
pub enum News {
    Advance,
    Reply {
        call: String,
        outcome: String,
        locks: bool,
    },
    /// A person's `ok`, with a reply that only the closures can read.
    Resolve {
        call: Call,
    },
}

row! {
    struct Row {
        name: String,
        key: String,
        state: String,
        progress: Value,
        data: String,
        plan: Value,
    }
}

/// A saga whose row this transaction has locked.
pub struct Locked {
    pub id: String,
    pub plan: Plan,
    pub progress: Progress,
    /// Also set when a closure failed, which `progress` knows nothing of.
    pub parked: bool,
    data: String,
}

/// What a move leaves to be written with the saga's row.
#[derive(Default)]
struct Writes {
    new_data: bool,
    closed: Vec<String>,
    steps: Vec<Option<String>>,
    events: Vec<&'static str>,
    details: Vec<Option<String>>,
}

pub fn from_stored<T: serde::de::DeserializeOwned>(value: Value) -> Result<T, Error> {
    serde_json::from_value(value).map_err(Error::decode("the saga's record"))
}

impl Locked {
    pub fn load(conn: &mut PgConnection, id: &str) -> Result<Self, Error> {
        let row: Row = sql::one(conn, "SELECT * FROM outbox.lock_saga($1::uuid)", &[&id])?;
        let (plan, progress): (Plan, Progress) = (from_stored(row.plan)?, from_stored(row.progress)?);
        if plan.steps.len() != progress.steps.len() {
            let what = format!("the saga {} {:?}", row.name, row.key);
            return Err(Error::decode(&what)("its stored plan has been changed under it"));
        }
        Ok(Self { id: id.into(), plan, progress, parked: row.state == State::Stuck.as_str(), data: row.data })
    }

    /// A saga that this transaction has just inserted.
    pub fn new(id: String, plan: &Plan, data: String) -> Self {
        Self { id, plan: plan.clone(), progress: Progress::new(plan), parked: false, data }
    }

    /// `body` is the reply that came with the event. Without `code`, whatever needs a closure is
    /// left in the inbox.
    pub fn apply(
        &mut self,
        conn: &mut PgConnection,
        code: Option<&Code>,
        event: Event,
        body: &[u8],
    ) -> Result<(), Error> {
        let before = self.progress.clone();
        let mut writes = Writes::default();
        let mut events = VecDeque::from([event]);
        let mut needs_worker = false;
        while let Some(event) = events.pop_front() {
            let (progress, effects) = transition(&self.plan, &self.progress, event)
                .map_err(|objection| Error::Invalid(format!("the saga {} cannot do that: {objection}", self.id)))?;
            self.progress = progress;
            for effect in effects {
                match (effect, code) {
                    (Effect::Advance, None) => needs_worker = true,
                    (effect, _) => events.extend(self.perform(conn, code, effect, body, &mut writes)?),
                }
            }
        }
        if needs_worker {
            self.post(conn, &News::Advance, &[])?;
        }
        if self.progress != before || !writes.closed.is_empty() || !writes.events.is_empty() {
            self.save(conn, &before, &writes)?;
        }
        Ok(())
    }

    /// `body` may take this saga's locks, and write what it has locked. If it fails, the caller
    /// must roll back.
    pub fn act_for<T, E: From<Error>>(
        &self,
        conn: &mut PgConnection,
        stage: &str,
        body: impl FnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        // The transaction may be a step of another saga.
        let begin = "SELECT before, outbox.act_for($1) FROM (SELECT concat(current_setting('outbox.call', true)) OFFSET 0) t (before)";
        let (before, _): (String, String) = sql::one(conn, begin, &[&format!("saga:{}:-:{stage}:0", self.id)])?;
        let value = body(conn)?;
        sql::run(conn, "SELECT set_config('outbox.call', $1, true)", &[&before])?;
        Ok(value)
    }

    pub fn post(&self, conn: &mut PgConnection, news: &News, body: &[u8]) -> Result<(), Error> {
        sql::run(conn, "SELECT outbox.post_to_saga($1::uuid, $2, NULL, $3)", &[&self.id, &json!(news), &body]).map(drop)
    }

    /// Returns the event that follows from the effect, if one does.
    fn perform(
        &mut self,
        conn: &mut PgConnection,
        code: Option<&Code>,
        effect: Effect,
        body: &[u8],
        writes: &mut Writes,
    ) -> Result<Option<Event>, Error> {
        let closures =
            || code.ok_or_else(|| Error::Invalid("only a worker that has the saga's plan can do this".into()));
        let name = |step: usize| self.plan.steps[step].name.clone();
        match effect {
            Effect::Advance => return Ok(Some(Event::Advance)),
            Effect::Begin(call) => {
                let step = &closures()?.steps[call.step];
                if let Some(condition) = step.condition.as_ref().filter(|_| !call.undo)
                    && !condition(&self.data)?
                {
                    return Ok(Some(Event::Skip(call.step)));
                }
                let builder = if call.undo { &step.undo } else { &step.command };
                self.send(conn, call, 1 + u32::from(self.plan.steps[call.step].retries), builder.as_ref())?;
                writes.closed.retain(|closed| *closed != name(call.step));
            }
            Effect::Repeat { call, sends_left } => self.send(conn, call, sends_left, None)?,
            Effect::Hasten { step, failures } => {
                sql::run(
                    conn,
                    "SELECT outbox.hasten_call($1::uuid, $2, $3::integer, make_interval(secs => $4))",
                    &[&self.id, &name(step), &i64::from(failures), &self.plan.steps[step].backoff.map(sql::seconds)],
                )?;
            }
            Effect::Close(step) => writes.closed.push(name(step)),
            Effect::Absorb(step) => {
                if let Some(absorb) = &closures()?.steps[step].absorb {
                    self.data = absorb(&self.data, body)?;
                    writes.new_data = true;
                }
            }
            Effect::Keep(step) => {
                let keep = "INSERT INTO outbox.saga_call (saga_id, step, payload) VALUES ($1::uuid, $2, $3) ON CONFLICT DO NOTHING";
                sql::run(conn, keep, &[&self.id, &name(step), &body])?;
            }
            Effect::Finish => match (&self.progress.undoing, closures()?) {
                (None, Code { on_completed: Some(hook), .. }) => {
                    self.act_for(conn, "end", |conn| hook(conn, &self.data, &()))?;
                }
                (Some(why), Code { on_compensated: Some(hook), .. }) => {
                    self.act_for(conn, "end", |conn| hook(conn, &self.data, why))?;
                }
                _ => {}
            },
            Effect::Release(steps) => {
                let commands = steps.iter().filter_map(|step| closures().ok()?.steps[*step].command.as_ref());
                for service in BTreeSet::from_iter(commands.map(|command| command.service)) {
                    sql::run(conn, "SELECT outbox.send_release($1::uuid, $2)", &[&self.id, &service])?;
                }
            }
            Effect::Contradiction(_) => {
                let alert =
                    "INSERT INTO outbox.alert (reason, name, saga_id) VALUES ('saga_contradicted', $1, $2::uuid)";
                sql::run(conn, alert, &[&self.plan.name, &self.id])?;
            }
            Effect::Note { step, event, detail } => {
                writes.steps.push(step.map(name));
                writes.events.push(event);
                writes.details.push(detail);
            }
        }
        Ok(None)
    }

    /// With no `builder`, sends the stored command again.
    fn send(
        &self,
        conn: &mut PgConnection,
        call: Call,
        sends_left: u32,
        builder: Option<&Builder>,
    ) -> Result<(), Error> {
        let step = &self.plan.steps[call.step];
        let correlation_id = call.correlation_id(&self.id, &self.plan);
        if !matches!(step.action, Action::Command(_)) {
            return self.wait(conn, &step.name, Some(&correlation_id), step.timeout);
        }
        let payload = builder.map(|builder| (builder.payload)(&self.data)).transpose()?;
        sql::run(
            conn,
            "SELECT outbox.send_call($1::uuid, $2, $3, make_interval(secs => $4), $5::integer, $6, $7, $8, $9, $10)",
            &[
                &self.id,
                &step.name,
                &correlation_id,
                &sql::seconds(step.timeout),
                &i64::from(sends_left),
                &builder.and_then(|builder| builder.service),
                &builder.map(|builder| builder.name.as_str()),
                &builder.map(|builder| builder.content_type),
                &payload,
                &json!({
                    "outbox-saga": self.plan.name,
                    "outbox-lock-wait": (sql::seconds(step.lock_wait()) * 1000.0) as u64,
                    "outbox-refusable": !call.undo && step.kind != Kind::Forward,
                }),
            ],
        )
        .map(drop)
    }

    pub fn wait(
        &self,
        conn: &mut PgConnection,
        step: &str,
        call: Option<&str>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let wait = "SELECT outbox.wait_call($1::uuid, $2, $3, make_interval(secs => $4))";
        sql::run(conn, wait, &[&self.id, &step, &call, &sql::seconds(timeout)]).map(drop)
    }

    fn save(&mut self, conn: &mut PgConnection, before: &Progress, writes: &Writes) -> Result<(), Error> {
        let now = &self.progress;
        let has_moved = (&now.steps, &now.undoing, now.ended) != (&before.steps, &before.undoing, before.ended);
        // A branch that stays stuck while another moves keeps its dead letter too.
        let stays_parked = self.parked && (!has_moved || now.stuck().is_some() && now.stuck() == before.stuck());
        let current = self.progress.current().map(|(step, _)| self.plan.steps[step].name.as_str());
        sql::run(
            conn,
            "SELECT outbox.save_saga($1::uuid, $2, $3, $4, $5, $6, $7, $8, $9)",
            &[
                &self.id,
                &if stays_parked { State::Stuck } else { self.progress.state() }.as_str(),
                &current,
                &json!(self.progress),
                &writes.new_data.then_some(self.data.as_str()),
                &writes.closed,
                &writes.steps,
                &writes.events,
                &writes.details,
            ],
        )?;
        if stays_parked { Ok(()) } else { self.repark(conn) }
    }

    /// Closes the saga's dead letter, and writes a new one if a step is stuck.
    pub fn repark(&mut self, conn: &mut PgConnection) -> Result<(), Error> {
        if std::mem::take(&mut self.parked) {
            sql::run(conn, "SELECT outbox.unpark_saga($1::uuid, $2)", &[&self.id, &self.progress.state().as_str()])?;
        }
        let Some((step, attempt)) = self.progress.stuck() else { return Ok(()) };
        let step = &self.plan.steps[step];
        let what = match (attempt.stuck, &step.action) {
            (Some(Stuck::Refused), _) => "was refused",
            (_, Action::Command(_)) => "ran out of retries",
            _ => "got no signal",
        };
        let error = format!(
            "{}{} of {} {what}: {}",
            if attempt.undo { "the undo of " } else { "the step " },
            step.name,
            self.plan.name,
            attempt.error.as_deref().unwrap_or("nobody answered"),
        );
        self.parked = true;
        let park = "SELECT outbox.park_saga($1::uuid, $2, $3::integer, $4)";
        sql::run(conn, park, &[&self.id, &step.name, &i64::from(attempt.sends), &error]).map(drop)
    }
}

/// Stores a plan, or checks it against the stored one. With `retime`, new timings replace the old.
pub fn store_plan(conn: &mut PgConnection, code: &Code, retime: bool) -> Result<(), Error> {
    code.check()?;
    let plan = &code.plan;
    let (name, version) = (&plan.name, &i32::from(plan.version));
    let find = |conn: &mut _| {
        sql::optional(conn, "SELECT definition FROM outbox.plan WHERE name = $1 AND version = $2", &[name, version])
    };
    let stored: Plan = from_stored(match find(conn)? {
        Some(stored) => stored,
        None => {
            sql::run(
                conn,
                "INSERT INTO outbox.plan VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                &[name, version, &json!(plan)],
            )?;
            find(conn)?.ok_or(Error::NotFound)?
        }
    })?;
    if !stored.has_same_steps(plan) {
        return Err(Error::Invalid(format!(
            "the steps of the saga {name:?} differ from its stored version {version}: give the new steps \
             `.version({})`, and keep the old definition in the worker until its sagas have ended",
            version + 1
        )));
    }
    if retime && stored != *plan {
        sql::run(
            conn,
            "UPDATE outbox.plan SET definition = $3 WHERE name = $1 AND version = $2",
            &[name, version, &json!(plan)],
        )?;
    }
    Ok(())
}
