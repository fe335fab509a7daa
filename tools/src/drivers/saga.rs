//! A saga's methods on any driver. Each has the library's name, followed by `_on` or `_any`.

use std::time::Duration;

use diesel_async::AsyncPgConnection;
use outbox_lib::{
    Context, Error, Failure, Saga,
    saga::{
        AsSignal, HistoryLine, Instance, Resolution, SagaData, Started, StepOutput, Why,
        place::{CanUndo, Extendable},
        scope::{Each, NoItem, Scope},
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
        signal: &impl AsSignal,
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

/// Declares a trait of local and external steps for [`Driver::current`], in the scope `$In`.
macro_rules! own_steps {
    ($(#[$doc:meta])* $name:ident<$parameter:ident: [$($bounds:tt)*]> in $In:ty $(, with $item:ident: $Item:ident)?) => {
        $(#[$doc])*
        pub trait $name<Data: SagaData + Send + Sync, At, $parameter: $($bounds)*>: Into<Saga<Data, At, $In>> {
            fn local_any<Reply: Serialize + DeserializeOwned + Send + 'static>(
                self,
                name: &str,
                work: impl Fn(&mut Conn, &Data $(, &$Item)?) -> Result<Reply, Failure> + Send + Sync + 'static,
            ) -> Saga<Data, At::Next<Reply>, $In>
            where
                At: Extendable,
            {
                define!(self.into(), local / local_async(name), work(data: &Data $(, $item: &$Item)?))
            }

            fn undo_local_any(
                self,
                work: impl Fn(&mut Conn, &Data $(, &$Item)?) -> Result<(), Failure> + Send + Sync + 'static,
            ) -> Saga<Data, At, $In>
            where
                At: CanUndo,
            {
                define!(self.into(), undo_local / undo_local_async(), work(data: &Data $(, $item: &$Item)?))
            }

            fn external_any<Output: StepOutput + Send + 'static>(
                self,
                name: &str,
                work: impl Fn(&Data $(, &$Item)?, &Context) -> Result<Output, Failure> + Send + Sync + 'static,
            ) -> Saga<Data, At::Next<Output::Reply>, $In>
            where
                At: Extendable,
            {
                match Driver::current() {
                    Driver::Diesel => self.into().external(name, work),
                    _ => self.into().external_async(name, move |data: &Data $(, $item: &$Item)?, cx: &Context| {
                        in_place(|| work(data $(, $item)?, cx))
                    }),
                }
            }

            fn undo_external_any(
                self,
                work: impl Fn(&Data $(, &$Item)?, &Context) -> Result<(), Failure> + Send + Sync + 'static,
            ) -> Saga<Data, At, $In>
            where
                At: CanUndo,
            {
                match Driver::current() {
                    Driver::Diesel => self.into().undo_external(work),
                    _ => self.into().undo_external_async(move |data: &Data $(, $item: &$Item)?, cx: &Context| {
                        in_place(|| work(data $(, $item)?, cx))
                    }),
                }
            }
        }

        impl<Data: SagaData + Send + Sync, At, $parameter: $($bounds)*> $name<Data, At, $parameter> for Saga<Data, At, $In> {}
    };
}

own_steps! {
    /// A saga's own steps, outside any `for_each`.
    DefineOnAny<In: [NoItem + Scope<Data, Extra = ()>]> in In
}

own_steps! {
    /// A saga's own steps, inside a `for_each`.
    DefineEachOnAny<Item: [SagaData + Send + Sync]> in Each<Item>, with item: Item
}

/// Hooks for [`Driver::current`].
pub trait HooksOnAny<Data: SagaData + Send + Sync, At>: Into<Saga<Data, At>> {
    fn on_completed_any(
        self,
        hook: impl Fn(&mut Conn, &Data) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Saga<Data> {
        define!(
            self.into(),
            on_completed / on_completed_async(),
            hook(data: &Data)
        )
    }

    fn on_compensated_any(
        self,
        hook: impl Fn(&mut Conn, &Data, &Why) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Saga<Data> {
        define!(
            self.into(),
            on_compensated / on_compensated_async(),
            hook(data: &Data, why: &Why)
        )
    }
}

impl<Data: SagaData + Send + Sync, At> HooksOnAny<Data, At> for Saga<Data, At> {}
