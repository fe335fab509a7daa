//! What a service does with one saga: start it, read it, signal it, cancel it.

use std::{
    thread,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use diesel::{Connection, PgConnection};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Saga, SagaData,
    definition::{load, save},
    operate::{self, Resolution},
    plan::Action,
    progress::{Call, Progress, State, Why},
    store::{Locked, News, from_stored, store_plan},
    transition::Event,
};
use crate::{Error, Message, Pool, row, sql, trace};

/// One saga, as it stood when it was read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Instance<Data> {
    /// The id that the CLI takes.
    pub id: String,
    /// Its state.
    pub state: State,
    /// The step that it waits for.
    pub step: Option<String>,
    /// Its data, with what the replies have added.
    pub data: Data,
    /// Why it is being undone, or was.
    pub why: Option<Why>,
}

row! {
    /// A line of a saga's history.
    #[derive(Debug, Serialize)]
    #[non_exhaustive]
    pub struct HistoryLine {
        /// When it happened.
        pub at: DateTime<Utc>,
        /// The step, unless it concerns the whole saga.
        pub step: Option<String>,
        /// What happened, such as `began`, `ok`, `refused` or `undone`.
        pub event: String,
        /// The reason or the error, if there was one.
        pub detail: Option<String>,
    }
}

row! {
    struct Row {
        id: String,
        state: Value,
        step: Option<String>,
        progress: Value,
        data: String,
    }
}

pub fn history(conn: &mut PgConnection, id: &str) -> Result<Vec<HistoryLine>, Error> {
    sql::all(
        conn,
        "SELECT at, step, event, detail FROM outbox.saga_history WHERE saga_id = $1::uuid ORDER BY line",
        &[&id],
    )
}

fn checked_key(key: impl ToString) -> Result<String, Error> {
    let key = key.to_string();
    if key.len() > 255 || key.contains('\0') {
        return Err(Error::Invalid("a saga's key must have at most 255 bytes, and no zero character".into()));
    }
    Ok(key)
}

impl<Data: SagaData, At> Saga<Data, At> {
    /// Starts a saga if, and only if, the transaction commits. Returns its id.
    ///
    /// Starting the same key again with the same data returns the saga that exists. With other
    /// data, it is an error.
    pub fn start(&self, conn: &mut PgConnection, key: impl ToString, data: &Data) -> Result<String, Error> {
        let (key, input) = (checked_key(key)?, save(data)?);
        sql::atomically(conn, |conn| self.insert(conn, &key, &input, |_, _| Ok(())))
    }

    /// Like [`start`](Self::start), with writes of your own that commit together with it.
    ///
    /// `writes` runs only if the saga is new, so a repeated request changes nothing. It may take
    /// [locks](crate::lock) for the saga.
    pub fn start_with<T, E: From<Error> + From<diesel::result::Error>>(
        &self,
        conn: &mut PgConnection,
        key: impl ToString,
        data: &Data,
        writes: impl FnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<String, E> {
        let (key, input) = (checked_key(key)?, save(data)?);
        conn.transaction(|conn| {
            self.insert(conn, &key, &input, |conn, saga| saga.act_for(conn, "do", writes).map(drop))
        })
    }

    fn insert<E: From<Error>>(
        &self,
        conn: &mut PgConnection,
        key: &str,
        input: &str,
        if_new: impl FnOnce(&mut PgConnection, &Locked) -> Result<(), E>,
    ) -> Result<String, E> {
        let code = self.code();
        let plan = &code.plan;
        store_plan(conn, &code, false)?;
        let inserted = sql::optional(
            conn,
            "INSERT INTO outbox.saga (name, key, version, state, progress, input, data, trace)
             VALUES ($1, $2, $3, 'running', $4, $5, $5, $6) ON CONFLICT (name, key) DO NOTHING RETURNING id::text",
            &[
                &plan.name,
                &key,
                &i32::from(plan.version),
                &json!(Progress::new(plan)),
                &input,
                &json!(trace::current()),
            ],
        )?;
        let Some(id) = inserted else { return Ok(self.existing(conn, key, input)?) };
        let mut saga = Locked::new(id, plan, input.into());
        if_new(conn, &saga)?;
        if let Some(deadline) = plan.deadline {
            saga.wait(conn, operate::WHOLE_SAGA, None, deadline)?;
        }
        saga.apply(conn, Some(&code), Event::Advance, &[])?;
        Ok(saga.id)
    }

    fn existing(&self, conn: &mut PgConnection, key: &str, input: &str) -> Result<String, Error> {
        let name = &self.code().plan.name;
        let (id, first): (String, String) =
            sql::one(conn, "SELECT id::text, input FROM outbox.find_saga($1, $2)", &[name, &key])?;
        // As values, since a map's order may differ; and as this version of the type writes it.
        let same = |other: &str| load::<Value>(other).ok() == load(input).ok();
        if first == input
            || same(&first)
            || load::<Data>(&first).and_then(|data| save(&data)).is_ok_and(|text| same(&text))
        {
            return Ok(id);
        }
        Err(Error::KeyTaken { saga: name.clone(), key: key.into() })
    }

    /// Reads a saga's state and data.
    pub fn get(&self, conn: &mut PgConnection, key: impl ToString) -> Result<Instance<Data>, Error> {
        let row: Row = sql::one(
            conn,
            "SELECT id::text, to_jsonb(state), step, progress, data FROM outbox.find_saga($1, $2)",
            &[&self.code().plan.name, &checked_key(key)?],
        )?;
        let progress: Progress = from_stored(row.progress)?;
        Ok(Instance {
            id: row.id,
            state: from_stored(row.state)?,
            step: row.step,
            data: load(&row.data)?,
            why: progress.undoing,
        })
    }

    /// Reads what has happened to a saga, oldest first.
    pub fn history(&self, conn: &mut PgConnection, key: impl ToString) -> Result<Vec<HistoryLine>, Error> {
        let id = self.id_of(conn, key)?;
        history(conn, &id)
    }

    /// Blocks until the saga has ended or is stuck, or for `timeout`, and returns it as it stands
    /// then. It holds no connection between looks. Call it after the start has committed.
    pub fn wait(&self, pool: &Pool, key: impl ToString, timeout: Duration) -> Result<Instance<Data>, Error> {
        let (key, began) = (key.to_string(), Instant::now());
        loop {
            let saga = self.get(&mut *pool.get()?, &key)?;
            let left = timeout.saturating_sub(began.elapsed());
            if saga.state.is_finished() || saga.state == State::Stuck || left.is_zero() {
                return Ok(saga);
            }
            thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)).min(left));
        }
    }

    /// Gives a saga the signal that one of its steps waits for, or will. Only the first counts.
    pub fn signal<Signal: Message>(
        &self,
        conn: &mut PgConnection,
        key: impl ToString,
        signal: &Signal,
    ) -> Result<(), Error> {
        let body = signal.encode().map_err(Error::encode(Signal::NAME))?;
        self.locked(conn, key, |conn, saga| {
            let awaited = Action::Signal(Signal::NAME.into());
            let step = saga.plan.steps.iter().position(|step| step.action == awaited).ok_or_else(|| {
                Error::Invalid(format!(
                    "no step of {:?} waits for {:?}: add one with `wait_for`",
                    saga.plan.name,
                    Signal::NAME
                ))
            })?;
            if saga.progress.undoing.is_some() {
                return Err(Error::Invalid(format!(
                    "the saga {} has turned back, so the signal comes too late",
                    saga.id
                )));
            }
            let call = Call { step, undo: false, generation: 0 }.correlation_id(&saga.id, &saga.plan);
            saga.post(conn, &News::Reply { call, outcome: "ok".into(), locks: false }, &body)
        })
    }

    /// Undoes a saga. It is an error once the pivot has been sent, or the saga has ended.
    pub fn cancel(&self, conn: &mut PgConnection, key: impl ToString) -> Result<(), Error> {
        self.locked(conn, key, operate::cancel)
    }

    /// Gives a stuck saga a fresh budget of retries.
    pub fn retry(&self, conn: &mut PgConnection, key: impl ToString) -> Result<(), Error> {
        self.locked(conn, key, operate::retry)
    }

    /// States what really happened to the step that a saga waits for.
    ///
    /// It is an error while a command that nobody has answered may still start.
    pub fn resolve(&self, conn: &mut PgConnection, key: impl ToString, resolution: Resolution) -> Result<(), Error> {
        self.locked(conn, key, |conn, saga| operate::resolve(conn, saga, resolution, false))
    }

    /// Deletes a finished saga now, with its data and history. Its key can then start a new one.
    pub fn forget(&self, conn: &mut PgConnection, key: impl ToString) -> Result<(), Error> {
        self.locked(conn, key, operate::forget)
    }

    fn id_of(&self, conn: &mut PgConnection, key: impl ToString) -> Result<String, Error> {
        sql::one(conn, "SELECT id::text FROM outbox.find_saga($1, $2)", &[&self.code().plan.name, &checked_key(key)?])
    }

    fn locked(
        &self,
        conn: &mut PgConnection,
        key: impl ToString,
        action: impl FnOnce(&mut PgConnection, &mut Locked) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let id = self.id_of(conn, key)?;
        operate::on_saga(conn, &id, action)
    }
}
