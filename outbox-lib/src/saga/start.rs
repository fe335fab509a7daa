//! Starting a saga.

use std::any::Any;

use outbox_core::{
    database::{Driver, Transaction},
    locks::Acting,
    saga::{
        data::{self, SagaData},
        requests::{self, StartOutcome},
    },
};

use super::{builder::Saga, definition::Definition};
#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, Error, drivers, messages::inherited};

/// The result of [`Saga::start_or_find_async`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Started {
    /// The saga's id.
    pub id: String,
    /// False if the key had been started before, with the same data.
    pub is_new: bool,
}

impl<Data: SagaData, At> Saga<Data, At> {
    /// Starts a saga if, and only if, the transaction commits. Returns its id.
    ///
    /// Starting the same key again with the same data returns the saga that exists. With other
    /// data, it is [`Error::KeyTaken`].
    pub async fn start_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
        data: &Data,
    ) -> Result<String, Error> {
        Ok(self.start_or_find_async(conn, key, data).await?.id)
    }

    /// Like [`start_async`](Self::start_async), and also tells whether the saga is new.
    pub async fn start_or_find_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
        data: &Data,
    ) -> Result<Started, Error> {
        start(&mut *conn.driver(), &self.definition, key.to_string(), data).await
    }

    /// Like [`start_async`](Self::start_async), with writes of your own that commit together with
    /// it.
    ///
    /// `writes` runs only if the saga is new, so a repeated request changes nothing. It may take
    /// [locks](crate::lock_async) for the saga.
    ///
    /// ```
    /// use anyhow::Result;
    /// use outbox_lib::Saga;
    ///
    /// async fn place(pool: &sqlx::PgPool, checkout: &Saga<i64>, id: i64) -> Result<String> {
    ///     let insert = sqlx::query("INSERT INTO orders (id) VALUES ($1)").bind(id);
    ///     let conn = &mut pool.acquire().await?;
    ///     checkout.start_with_async(conn, id, &id, async |tx| Ok(insert.execute(tx).await?)).await
    /// }
    /// ```
    pub async fn start_with_async<D, Link: AsyncLink<D>, T, E: From<Error>>(
        &self,
        conn: &mut Link,
        key: impl ToString,
        data: &Data,
        writes: impl AsyncFnOnce(&mut Link::Connection) -> Result<T, E>,
    ) -> Result<String, E> {
        start_with(
            &mut *conn.driver(),
            &self.definition,
            key.to_string(),
            data,
            writes,
        )
        .await
    }
}

#[cfg(feature = "diesel")]
impl<Data: SagaData, At> Saga<Data, At> {
    /// [`start_async`](Self::start_async), on a blocking connection.
    pub fn start(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
        data: &Data,
    ) -> Result<String, Error> {
        Ok(self.start_or_find(conn, key, data)?.id)
    }

    /// [`start_or_find_async`](Self::start_or_find_async), on a blocking connection.
    pub fn start_or_find(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
        data: &Data,
    ) -> Result<Started, Error> {
        blocking(conn, async |conn| {
            start(conn, &self.definition, key.to_string(), data).await
        })
    }

    /// [`start_with_async`](Self::start_with_async), on a blocking connection.
    pub fn start_with<T, E: From<Error>>(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
        data: &Data,
        writes: impl FnOnce(&mut diesel::PgConnection) -> Result<T, E>,
    ) -> Result<String, E> {
        blocking(conn, async |conn| {
            start_with(
                conn,
                &self.definition,
                key.to_string(),
                data,
                async |conn| writes(conn),
            )
            .await
        })
    }
}

async fn start<Data: SagaData>(
    conn: &mut dyn Driver,
    saga: &Definition,
    key: String,
    data: &Data,
) -> Result<Started, Error> {
    let input = data::save(data)?;
    match requests::start(
        conn,
        &saga.code,
        &key,
        input.clone(),
        inherited::add_to(serde_json::Map::new()),
        None,
    )
    .await?
    {
        StartOutcome::New { id } => Ok(Started { id, is_new: true }),
        StartOutcome::Exists { id, input: first }
            if data::is_same_input::<Data>(&first, &input) =>
        {
            Ok(Started { id, is_new: false })
        }
        StartOutcome::Exists { .. } => Err(Error::KeyTaken {
            saga: saga.name().into(),
            key,
        }),
    }
}

async fn start_with<Data: SagaData, Connection: Any, T, E: From<Error>>(
    conn: &mut dyn Driver,
    saga: &Definition,
    key: String,
    data: &Data,
    writes: impl AsyncFnOnce(&mut Connection) -> Result<T, E>,
) -> Result<String, E> {
    let transaction = Transaction::begin_checked(conn)
        .await
        .map_err(Error::from)?;
    let work = async {
        let Started { id, is_new } = start(conn, saga, key, data).await?;
        if is_new {
            let acting = Acting::begin(conn, &id, "do").await.map_err(Error::from)?;
            let own = drivers::lend(conn).map_err(Error::from)?;
            writes(own).await?;
            // This also fails if `writes` swallowed an SQL error, which has aborted the
            // transaction.
            acting.end(conn).await.map_err(Error::from)?;
        }
        Ok(id)
    };
    let result: Result<String, E> = work.await;
    match result {
        Ok(_) => transaction.commit(conn).await.map_err(Error::from)?,
        Err(_) => transaction.roll_back(conn).await,
    }
    result
}
