//! The same requests as the blocking API makes, for diesel-async and sqlx.

#[cfg(feature = "diesel-async")]
mod with_diesel;
#[cfg(feature = "sqlx")]
mod with_sqlx;

use serde::Serialize;

use crate::{
    Error, Message, Outgoing, Saga, reply,
    request::{Asking, Request},
    saga::{Instance, SagaData},
};

/// A connection or a transaction of diesel-async or sqlx, with the feature of that name.
///
/// `Driver` only tells them apart, and is inferred. A helper of your own can be generic over it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an async connection to PostgreSQL",
    note = "pass `&mut` a connection or a transaction, not a pool, and turn on outbox-lib's feature `diesel-async` or `sqlx`"
)]
pub trait AsyncLink<Driver>: Send {
    #[doc(hidden)]
    fn run_request(&mut self, request: Request) -> impl Future<Output = Result<Option<String>, Error>> + Send;
}

async fn ask<T, D>(conn: &mut impl AsyncLink<D>, asking: Asking<T>) -> Result<T, Error> {
    (asking.read)(conn.run_request(asking.request).await?)
}

impl Outgoing {
    /// [`enqueue`](Self::enqueue), on an async connection.
    pub async fn enqueue_async<D>(self, conn: &mut impl AsyncLink<D>) -> Result<String, Error> {
        let (request, id) = self.request()?;
        conn.run_request(request).await.map(|_| id)
    }
}

impl<Data: SagaData, At> Saga<Data, At> {
    /// [`start`](Self::start), on an async connection.
    pub async fn start_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
        data: &Data,
    ) -> Result<String, Error> {
        Ok(ask(conn, self.starting(key, data)?).await?.id)
    }

    /// [`get`](Self::get), on an async connection.
    pub async fn get_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
    ) -> Result<Instance<Data>, Error> {
        ask(conn, self.getting(key)?).await
    }

    /// [`signal`](Self::signal), on an async connection.
    pub async fn signal_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
        signal: &impl Message,
    ) -> Result<(), Error> {
        ask(conn, self.signalling(key, signal)?).await
    }
}

/// [`reply`](crate::reply()), on an async connection.
pub async fn reply_async<D>(conn: &mut impl AsyncLink<D>, token: &str, reply: &impl Serialize) -> Result<bool, Error> {
    ask(conn, reply::succeeding(token, reply::encode(reply)?)).await
}

/// [`refuse`](crate::refuse), on an async connection.
pub async fn refuse_async<D>(conn: &mut impl AsyncLink<D>, token: &str, reason: &str) -> Result<bool, Error> {
    ask(conn, reply::refusing(token, reason)).await
}
