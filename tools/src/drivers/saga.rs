//! A saga's methods on any driver. Each has the library's name, followed by `_on` or `_any`.

use std::time::Duration;

use diesel_async::AsyncPgConnection;
use outbox_lib::{
    Error, Failure, Message, Saga,
    saga::{
        HistoryLine, Instance, Resolution, SagaData, Started, Why,
        place::{CanUndo, Extendable},
    },
};
use serde::{Serialize, de::DeserializeOwned};

use super::{AnyPool, Conn, Driver, in_place, wait};
use crate::on_conn;

pub trait SagaOnAny<Data: SagaData> {
    type At;

    fn saga(&self) -> &Saga<Data, Self::At>;

    fn start_on(&self, conn: &mut Conn, key: impl ToString, data: &Data) -> Result<String, Error> {
        on_conn!(
            conn,
            |c| self.saga().start(c, key, data),
            self.saga().start_async(c, key, data)
        )
    }

    fn start_or_find_on(
        &self,
        conn: &mut Conn,
        key: impl ToString,
        data: &Data,
    ) -> Result<Started, Error> {
        on_conn!(
            conn,
            |c| self.saga().start_or_find(c, key, data),
            self.saga().start_or_find_async(c, key, data)
        )
    }

    fn start_with_on<T>(
        &self,
        conn: &mut Conn,
        key: impl ToString,
        data: &Data,
        writes: impl FnOnce(&mut Conn) -> Result<T, Error>,
    ) -> Result<String, Error> {
        on_conn!(
            conn,
            |c| self
                .saga()
                .start_with(c, key, data, |c| writes(&mut c.into())),
            self.saga()
                .start_with_async(c, key, data, async |c| in_place(|| writes(&mut c.into()))
                    .await)
        )
    }

    fn get_on(&self, conn: &mut Conn, key: impl ToString) -> Result<Instance<Data>, Error> {
        on_conn!(
            conn,
            |c| self.saga().get(c, key),
            self.saga().get_async(c, key)
        )
    }

    fn history_on(&self, conn: &mut Conn, key: impl ToString) -> Result<Vec<HistoryLine>, Error> {
        on_conn!(
            conn,
            |c| self.saga().history(c, key),
            self.saga().history_async(c, key)
        )
    }

    fn wait_on(
        &self,
        pool: &AnyPool,
        key: impl ToString,
        timeout: Duration,
    ) -> Result<Instance<Data>, Error> {
        match pool {
            AnyPool::Diesel(pool) => self.saga().wait(pool, key, timeout),
            AnyPool::DieselAsync(pool) => wait(self.saga().wait_async(pool, key, timeout)),
            AnyPool::Sqlx(pool) => wait(self.saga().wait_async(pool, key, timeout)),
        }
    }

    fn signal_on(
        &self,
        conn: &mut Conn,
        key: impl ToString,
        signal: &impl Message,
    ) -> Result<(), Error> {
        on_conn!(
            conn,
            |c| self.saga().signal(c, key, signal),
            self.saga().signal_async(c, key, signal)
        )
    }

    fn cancel_on(&self, conn: &mut Conn, key: impl ToString) -> Result<(), Error> {
        on_conn!(
            conn,
            |c| self.saga().cancel(c, key),
            self.saga().cancel_async(c, key)
        )
    }

    fn retry_on(&self, conn: &mut Conn, key: impl ToString) -> Result<(), Error> {
        on_conn!(
            conn,
            |c| self.saga().retry(c, key),
            self.saga().retry_async(c, key)
        )
    }

    fn resolve_on(
        &self,
        conn: &mut Conn,
        key: impl ToString,
        how: Resolution,
    ) -> Result<(), Error> {
        on_conn!(
            conn,
            |c| self.saga().resolve(c, key, how),
            self.saga().resolve_async(c, key, how)
        )
    }

    fn forget_on(&self, conn: &mut Conn, key: impl ToString) -> Result<(), Error> {
        on_conn!(
            conn,
            |c| self.saga().forget(c, key),
            self.saga().forget_async(c, key)
        )
    }
}

impl<Data: SagaData, At> SagaOnAny<Data> for Saga<Data, At> {
    type At = At;

    fn saga(&self) -> &Self {
        self
    }
}

/// Calls the builder's method for the current driver, with `$work` as its closure.
macro_rules! define {
    (
        $saga:expr,
        $blocking:ident / $async:ident($($name:expr)?),
        $work:ident($($argument:ident: $type:ty),*)
    ) => {
        match Driver::current() {
            Driver::Diesel => $saga.$blocking(
                $($name,)?
                move |c, $($argument),*| $work(&mut c.into(), $($argument),*),
            ),
            Driver::DieselAsync => $saga.$async(
                $($name,)?
                move |c: &mut AsyncPgConnection, $($argument: $type),*| {
                    in_place(|| $work(&mut c.into(), $($argument),*))
                },
            ),
            Driver::Sqlx => $saga.$async(
                $($name,)?
                move |c: &mut sqlx::PgConnection, $($argument: $type),*| {
                    in_place(|| $work(&mut c.into(), $($argument),*))
                },
            ),
        }
    };
}

/// Local steps and hooks for [`Driver::current`].
pub trait DefineOnAny<Data: SagaData + Send + Sync, At>: Sized {
    fn into_saga(self) -> Saga<Data, At>;

    fn local_any<Reply: Serialize + DeserializeOwned + Send + 'static>(
        self,
        name: &str,
        work: impl Fn(&mut Conn, &Data) -> Result<Reply, Failure> + Send + Sync + 'static,
    ) -> Saga<Data, At::Next<Reply>>
    where
        At: Extendable,
    {
        define!(self.into_saga(), local / local_async(name), work(data: &Data))
    }

    fn undo_local_any(
        self,
        work: impl Fn(&mut Conn, &Data) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Saga<Data, At>
    where
        At: CanUndo,
    {
        define!(self.into_saga(), undo_local / undo_local_async(), work(data: &Data))
    }

    fn on_completed_any(
        self,
        hook: impl Fn(&mut Conn, &Data) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Saga<Data> {
        define!(self.into_saga(), on_completed / on_completed_async(), hook(data: &Data))
    }

    fn on_compensated_any(
        self,
        hook: impl Fn(&mut Conn, &Data, &Why) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Saga<Data> {
        define!(
            self.into_saga(),
            on_compensated / on_compensated_async(),
            hook(data: &Data, why: &Why)
        )
    }
}

impl<Data: SagaData + Send + Sync, At> DefineOnAny<Data, At> for Saga<Data, At> {
    fn into_saga(self) -> Self {
        self
    }
}
