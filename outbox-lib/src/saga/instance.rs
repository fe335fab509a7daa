//! What a service does with one saga: start it, read it, signal it, cancel it.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use diesel::{Connection, PgConnection};
use serde::Serialize;

use super::{
    Saga, SagaData,
    moves::Record,
    operate::{self, Resolution},
    plan::Plan,
    progress::{State, Why},
    requests::checked_key,
    store,
};
use crate::{Error, Message, Pool, row, sql};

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
    /// The number of its last move, for [`Saga::at_move`].
    pub last_move: i64,
}

/// A saga, and the move at which a person saw it. Each action fails if the saga has moved since.
#[must_use = "nothing happens until an action is called"]
pub struct AtMove {
    plan: Arc<Plan>,
    key: String,
    /// `None` acts on the saga wherever it stands.
    seen_move: Option<i64>,
}

impl AtMove {
    /// Like [`Saga::cancel`].
    pub fn cancel(self, conn: &mut PgConnection) -> Result<(), Error> {
        self.locked(conn, operate::cancel)
    }

    /// Like [`Saga::retry`].
    pub fn retry(self, conn: &mut PgConnection) -> Result<(), Error> {
        self.locked(conn, operate::retry)
    }

    /// Like [`Saga::resolve`].
    pub fn resolve(self, conn: &mut PgConnection, resolution: Resolution) -> Result<(), Error> {
        self.locked(conn, |conn, saga| operate::resolve_with_plan(conn, saga, &self.plan, resolution))
    }

    fn id(&self, conn: &mut PgConnection) -> Result<String, Error> {
        sql::one(conn, "SELECT id::text FROM outbox.find_saga($1, $2)", &[&self.plan.name, &checked_key(&self.key)?])
    }

    fn locked(
        &self,
        conn: &mut PgConnection,
        action: impl FnOnce(&mut PgConnection, &mut Record) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let id = self.id(conn)?;
        operate::on_saga(conn, &id, self.seen_move, action)
    }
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

pub fn history(conn: &mut PgConnection, id: &str) -> Result<Vec<HistoryLine>, Error> {
    sql::all(
        conn,
        "SELECT at, step, event, detail FROM outbox.saga_history WHERE saga_id = $1::uuid ORDER BY line",
        &[&id],
    )
}

impl<Data: SagaData, At> Saga<Data, At> {
    /// Starts a saga if, and only if, the transaction commits. Returns its id.
    ///
    /// Starting the same key again with the same data returns the saga that exists. With other
    /// data, it is an error.
    pub fn start(&self, conn: &mut PgConnection, key: impl ToString, data: &Data) -> Result<String, Error> {
        Ok(self.starting(key, data)?.ask(conn)?.id)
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
        let start = self.starting(key, data)?;
        conn.transaction(|conn| {
            let started = start.ask(conn)?;
            if started.is_new {
                store::act_for(conn, &started.id, "do", writes)?;
            }
            Ok(started.id)
        })
    }

    /// Reads a saga's state and data.
    pub fn get(&self, conn: &mut PgConnection, key: impl ToString) -> Result<Instance<Data>, Error> {
        self.getting(key)?.ask(conn)
    }

    /// Reads what has happened to a saga, oldest first.
    pub fn history(&self, conn: &mut PgConnection, key: impl ToString) -> Result<Vec<HistoryLine>, Error> {
        let id = self.at_any_move(key).id(conn)?;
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

    /// Gives a saga the signal that one of its steps waits for, or will.
    ///
    /// The first signal wins. Repeating it is fine, and a different one is an error.
    pub fn signal<Signal: Message>(
        &self,
        conn: &mut PgConnection,
        key: impl ToString,
        signal: &Signal,
    ) -> Result<(), Error> {
        self.signalling(key, signal)?.ask(conn)
    }

    /// Undoes a saga. It is an error once the pivot has been sent, or the saga has ended.
    pub fn cancel(&self, conn: &mut PgConnection, key: impl ToString) -> Result<(), Error> {
        self.at_any_move(key).cancel(conn)
    }

    /// Gives a stuck saga a fresh budget of retries.
    pub fn retry(&self, conn: &mut PgConnection, key: impl ToString) -> Result<(), Error> {
        self.at_any_move(key).retry(conn)
    }

    /// States what really happened to the step that a saga waits for.
    ///
    /// It is an error while a command that nobody has answered may still start.
    pub fn resolve(&self, conn: &mut PgConnection, key: impl ToString, resolution: Resolution) -> Result<(), Error> {
        self.at_any_move(key).resolve(conn, resolution)
    }

    /// Deletes a finished saga now, with its data and history. Its key can then start a new one.
    pub fn forget(&self, conn: &mut PgConnection, key: impl ToString) -> Result<(), Error> {
        self.at_any_move(key).locked(conn, operate::forget)
    }

    /// For an action that a person has decided on. `last_move` is the [`Instance::last_move`] that they saw.
    ///
    /// A late reply can move a saga while they think, and their decision would then hit another step.
    pub fn at_move(&self, key: impl ToString, last_move: i64) -> AtMove {
        AtMove { seen_move: Some(last_move), ..self.at_any_move(key) }
    }

    fn at_any_move(&self, key: impl ToString) -> AtMove {
        AtMove { plan: self.code().plan.clone(), key: key.to_string(), seen_move: None }
    }
}
