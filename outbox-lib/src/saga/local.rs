//! The parts of a saga that run the user's SQL: local steps and hooks.

use std::{any::Any, sync::Arc};

use outbox_core::{
    database::{BoxFuture, Driver},
    json,
    saga::{
        code::CommandBuilder,
        data::{SagaData, load},
        plan::Action,
        progress::Why,
    },
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    builder::Saga,
    definition::{Hook, Needs},
    place::{CanUndo, Extendable},
};
use crate::{
    Answer, Error, Failure,
    handler::{
        SagaFn,
        erased::{self, AppState, Handler, RuntimeType, lend},
        failure::Kind,
    },
};

/// A blocking closure or an async function, called with the saga's data as JSON.
trait Work<Extra>: Send + Sync + 'static {
    type Output;

    fn needs() -> Needs;

    fn run<'a>(
        &'a self,
        conn: &'a mut dyn Driver,
        data: &'a str,
        extra: &'a Extra,
        state: &'a AppState,
    ) -> BoxFuture<'a, Result<Self::Output, Failure>>;
}

fn needs<Connection: Any, State: Any>() -> Needs {
    Needs {
        connection: RuntimeType::of::<Connection>(),
        state: RuntimeType::of::<State>(),
    }
}

/// `Types` are the data's and the function's signature.
struct Typed<F, Types>(F, std::marker::PhantomData<fn(Types)>);

fn typed<F, Types>(function: F) -> Typed<F, Types> {
    Typed(function, std::marker::PhantomData)
}

struct Async;

impl<F, Data, Extra, Signature> Work<Extra> for Typed<F, (Async, Data, Signature)>
where
    F: SagaFn<Data, Extra, Signature>,
    Data: SagaData + Send + Sync,
    Extra: Sync,
    Signature: 'static,
{
    type Output = F::Output;

    fn needs() -> Needs {
        needs::<F::Connection, F::State>()
    }

    fn run<'a>(
        &'a self,
        conn: &'a mut dyn Driver,
        data: &'a str,
        extra: &'a Extra,
        state: &'a AppState,
    ) -> BoxFuture<'a, Result<F::Output, Failure>> {
        Box::pin(async move {
            let data = load(data).map_err(Failure::of_ours)?;
            self.0.run(lend(conn)?, &data, extra, state.get()?).await
        })
    }
}

impl<Data: SagaData, At> Saga<Data, At> {
    fn add_local<W: Work<(), Output: Serialize + DeserializeOwned>>(
        mut self,
        name: &str,
        work: W,
    ) -> Saga<Data, At::Next<W::Output>>
    where
        At: Extendable,
    {
        let command = self.local_command(name, work);
        self.add(
            name,
            At::KIND,
            Action::Command("local".into()),
            Some(command),
        )
        .moved_to(At::next(json::decode))
    }

    fn add_local_undo(mut self, work: impl Work<(), Output = ()>) -> Self {
        let undo = self.local_command(&format!("{}:undo", self.last_name()), work);
        self.add_undo(undo)
    }

    /// A local step is a command to this service, whose payload is the saga's data.
    fn local_command<W: Work<(), Output: Serialize>>(
        &mut self,
        step: &str,
        work: W,
    ) -> CommandBuilder {
        let definition = self.edit_definition();
        let name = format!(
            "outbox.step:{}:{}:{step}",
            definition.name(),
            definition.code.plan.version
        );
        let work = Arc::new(work);
        definition.needs.push(W::needs());
        definition
            .local_steps
            .push(Handler::transactional(&name, move |conn, cx, state| {
                let work = work.clone();
                Box::pin(async move {
                    let data = String::from_utf8_lossy(&cx.0.payload);
                    erased::encode(Answer::Now(work.run(conn, &data, &(), state).await?))
                })
            }));
        CommandBuilder {
            service: None,
            name,
            content_type: "application/json",
            payload: Arc::new(|data| Ok(data.into())),
        }
    }

    fn hook<Extra: Sync, W: Work<Extra>>(&mut self, work: W) -> Hook<Extra> {
        self.edit_definition().needs.push(W::needs());
        let work = Arc::new(work);
        Arc::new(move |conn, data, extra, state| {
            let work = work.clone();
            Box::pin(async move {
                match work.run(conn, data, extra, state).await {
                    Ok(_) => Ok(()),
                    Err(Failure(Kind::Error(error))) => Err(Error::Hook(error).into()),
                    Err(other) => Err(other),
                }
            })
        })
    }

    fn set_on_completed(mut self, work: impl Work<()>) -> Saga<Data> {
        self.forbid(
            self.definition.on_completed.is_some(),
            "it has `on_completed` twice: merge them",
        );
        self.edit_definition().on_completed = Some(self.hook(work));
        self.finish()
    }

    fn set_on_compensated(mut self, work: impl Work<Why>) -> Saga<Data> {
        self.forbid(
            self.definition.on_compensated.is_some(),
            "it has `on_compensated` twice: merge them",
        );
        self.edit_definition().on_compensated = Some(self.hook(work));
        self.finish()
    }
}

/// For a worker on sqlx or diesel-async. Each takes an `async fn`: see [`SagaFn`].
impl<Data: SagaData + Send + Sync, At> Saga<Data, At> {
    /// Adds a step that runs in this service, in a transaction, with no command type to declare.
    pub fn local_async<F, Signature: 'static>(
        self,
        name: &str,
        work: F,
    ) -> Saga<Data, At::Next<F::Output>>
    where
        F: SagaFn<Data, (), Signature, Output: Serialize + DeserializeOwned>,
        At: Extendable,
    {
        self.add_local(name, typed::<_, (Async, Data, Signature)>(work))
    }

    /// The undo of a [`local_async`](Self::local_async) step.
    pub fn undo_local_async<Signature: 'static>(
        self,
        work: impl SagaFn<Data, (), Signature, Output = ()>,
    ) -> Self
    where
        At: CanUndo,
    {
        self.add_local_undo(typed::<_, (Async, Data, Signature)>(work))
    }

    /// Runs in the transaction that completes the saga.
    pub fn on_completed_async<Signature: 'static>(
        self,
        hook: impl SagaFn<Data, (), Signature>,
    ) -> Saga<Data> {
        self.set_on_completed(typed::<_, (Async, Data, Signature)>(hook))
    }

    /// Runs in the transaction that ends the saga, after its last undo.
    pub fn on_compensated_async<Signature: 'static>(
        self,
        hook: impl SagaFn<Data, Why, Signature>,
    ) -> Saga<Data> {
        self.set_on_compensated(typed::<_, (Async, Data, Signature)>(hook))
    }
}

#[cfg(feature = "diesel")]
mod blocking {
    use diesel::PgConnection;

    use super::*;
    use crate::BoxError;

    impl<F, Data: SagaData, Extra: Sync, T> Work<Extra> for Typed<F, (Data,)>
    where
        F: Fn(&mut PgConnection, &Data, &Extra) -> Result<T, Failure> + Send + Sync + 'static,
    {
        type Output = T;

        fn needs() -> Needs {
            needs::<PgConnection, ()>()
        }

        fn run<'a>(
            &'a self,
            conn: &'a mut dyn Driver,
            data: &'a str,
            extra: &'a Extra,
            _: &'a AppState,
        ) -> BoxFuture<'a, Result<T, Failure>> {
            Box::pin(
                async move { self.0(lend(conn)?, &load(data).map_err(Failure::of_ours)?, extra) },
            )
        }
    }

    fn closure<Data, Extra, T, F>(work: F) -> Typed<F, (Data,)>
    where
        F: Fn(&mut PgConnection, &Data, &Extra) -> Result<T, Failure>,
    {
        typed(work)
    }

    /// For a worker on blocking diesel.
    impl<Data: SagaData, At> Saga<Data, At> {
        /// Adds a step that runs in this service, in a transaction, with no command type to
        /// declare.
        pub fn local<Reply: Serialize + DeserializeOwned>(
            self,
            name: &str,
            work: impl Fn(&mut PgConnection, &Data) -> Result<Reply, Failure> + Send + Sync + 'static,
        ) -> Saga<Data, At::Next<Reply>>
        where
            At: Extendable,
        {
            self.add_local(name, closure(move |conn, data, ()| work(conn, data)))
        }

        /// The undo of a [`local`](Self::local) step.
        pub fn undo_local(
            self,
            work: impl Fn(&mut PgConnection, &Data) -> Result<(), Failure> + Send + Sync + 'static,
        ) -> Self
        where
            At: CanUndo,
        {
            self.add_local_undo(closure(move |conn, data, ()| work(conn, data)))
        }

        /// Runs in the transaction that completes the saga.
        pub fn on_completed<T, E: Into<BoxError>>(
            self,
            hook: impl Fn(&mut PgConnection, &Data) -> Result<T, E> + Send + Sync + 'static,
        ) -> Saga<Data> {
            self.set_on_completed(closure(move |conn, data, ()| {
                Ok(hook(conn, data).map(drop)?)
            }))
        }

        /// Runs in the transaction that ends the saga, after its last undo.
        pub fn on_compensated<T, E: Into<BoxError>>(
            self,
            hook: impl Fn(&mut PgConnection, &Data, &Why) -> Result<T, E> + Send + Sync + 'static,
        ) -> Saga<Data> {
            self.set_on_compensated(closure(move |conn, data, why| {
                Ok(hook(conn, data, why).map(drop)?)
            }))
        }
    }
}
