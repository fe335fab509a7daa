//! Reading one saga, and waiting for its end.

use std::time::{Duration, Instant};

use outbox_core::{
    database::Driver,
    saga::{
        data::{SagaData, load},
        progress::{State, Why},
        requests::{self, HistoryLine},
    },
};

use super::{builder::Saga, definition::Definition};
#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{
    AsyncLink, Error,
    drivers::{AsyncPool, ConnectionPool},
};

/// One saga, as it stood when it was read.
#[derive(Debug, serde::Serialize)]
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

/// Each of these fails with [`Error::SagaNotFound`] if there is no saga with the key.
impl<Data: SagaData, At> Saga<Data, At> {
    /// Reads a saga's state and data.
    pub async fn get_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
    ) -> Result<Instance<Data>, Error> {
        get(&mut *conn.driver(), &self.definition, &key.to_string()).await
    }

    /// Reads what has happened to a saga, oldest first.
    pub async fn history_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
    ) -> Result<Vec<HistoryLine>, Error> {
        history(&mut *conn.driver(), &self.definition, &key.to_string()).await
    }

    /// Waits until the saga has ended or is stuck, or for `timeout`, and returns it as it stands
    /// then. It holds no connection between looks. Call it after the start has committed.
    ///
    /// ```no_run
    /// # use outbox_lib::Saga;
    /// # async fn example(pool: sqlx::PgPool, checkout: Saga<i64>) -> anyhow::Result<()> {
    /// let saga = checkout.wait_async(&pool, 7, std::time::Duration::from_secs(2)).await?;
    /// let status = if saga.state.is_finished() { 200 } else { 202 };
    /// # Ok(()) }
    /// ```
    pub async fn wait_async<D>(
        &self,
        pool: &impl AsyncPool<D>,
        key: impl ToString,
        timeout: Duration,
    ) -> Result<Instance<Data>, Error> {
        wait(pool, &self.definition, &key.to_string(), timeout).await
    }
}

#[cfg(feature = "diesel")]
impl<Data: SagaData, At> Saga<Data, At> {
    /// [`get_async`](Self::get_async), on a blocking connection.
    pub fn get(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
    ) -> Result<Instance<Data>, Error> {
        blocking(conn, async |conn| {
            get(conn, &self.definition, &key.to_string()).await
        })
    }

    /// [`history_async`](Self::history_async), on a blocking connection.
    pub fn history(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
    ) -> Result<Vec<HistoryLine>, Error> {
        blocking(conn, async |conn| {
            history(conn, &self.definition, &key.to_string()).await
        })
    }

    /// [`wait_async`](Self::wait_async), but it blocks.
    pub fn wait(
        &self,
        pool: &crate::Pool,
        key: impl ToString,
        timeout: Duration,
    ) -> Result<Instance<Data>, Error> {
        futures_lite::future::block_on(wait(pool, &self.definition, &key.to_string(), timeout))
    }
}

async fn get<Data: SagaData>(
    conn: &mut dyn Driver,
    saga: &Definition,
    key: &str,
) -> Result<Instance<Data>, Error> {
    let found = requests::find(conn, saga.name(), key)
        .await
        .map_err(saga.naming(key))?;
    Ok(Instance {
        state: found.state()?,
        why: found.progress()?.undoing,
        data: load(&found.data)?,
        id: found.id,
        step: found.step,
        last_move: found.last_move,
    })
}

async fn history(
    conn: &mut dyn Driver,
    saga: &Definition,
    key: &str,
) -> Result<Vec<HistoryLine>, Error> {
    let id = requests::find_id(conn, saga.name(), key)
        .await
        .map_err(saga.naming(key))?;
    Ok(requests::history(conn, &id).await?)
}

async fn wait<Data: SagaData>(
    pool: &impl ConnectionPool,
    saga: &Definition,
    key: &str,
    timeout: Duration,
) -> Result<Instance<Data>, Error> {
    let began = Instant::now();
    loop {
        let pause = {
            let mut conn = pool.connect(None).await?;
            let found = get(&mut *conn, saga, key).await?;
            let left = timeout.saturating_sub(began.elapsed());
            if found.state.is_finished() || found.state == State::Stuck || left.is_zero() {
                return Ok(found);
            }
            let pause =
                (began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100));
            conn.sleep(pause.min(left))
        };
        pause.await;
    }
}
