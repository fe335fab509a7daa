//! The hooks that run when a saga ends.

use std::sync::Arc;

use outbox_core::saga::{
    data::{SagaData, load},
    progress::Why,
};

use super::own_steps::needs;
use crate::{
    Error, Failure, Saga,
    handler::{SagaFn, erased::lend, failure::Kind},
    saga::definition::{Hook, Needs},
};

fn hook_result<T>(result: Result<T, Failure>) -> Result<(), Failure> {
    match result {
        Ok(_) => Ok(()),
        Err(Failure(Kind::Error(error))) => Err(Error::Hook(error).into()),
        Err(other) => Err(other),
    }
}

impl<Data: SagaData, At> Saga<Data, At> {
    fn set_on_completed(mut self, (hook, needs): (Hook<()>, Needs)) -> Saga<Data> {
        let definition = self.edit();
        let had_one = definition.on_completed.replace(hook).is_some();
        definition.forbid(had_one, "it has `on_completed` twice: merge them");
        definition.needs.push(needs);
        self.finish()
    }

    fn set_on_compensated(mut self, (hook, needs): (Hook<Why>, Needs)) -> Saga<Data> {
        let definition = self.edit();
        let had_one = definition.on_compensated.replace(hook).is_some();
        definition.forbid(had_one, "it has `on_compensated` twice: merge them");
        definition.needs.push(needs);
        self.finish()
    }
}

/// For a worker on sqlx or diesel-async. Each takes an `async fn`: see [`SagaFn`].
impl<Data: SagaData + Send + Sync, At> Saga<Data, At> {
    /// Runs in the transaction that completes the saga.
    pub fn on_completed_async<Signature: 'static>(
        self,
        hook: impl SagaFn<Data, (), Signature>,
    ) -> Saga<Data> {
        self.set_on_completed(Self::hook_fn(hook))
    }

    /// Runs in the transaction that ends the saga, after its last undo.
    pub fn on_compensated_async<Signature: 'static>(
        self,
        hook: impl SagaFn<Data, Why, Signature>,
    ) -> Saga<Data> {
        self.set_on_compensated(Self::hook_fn(hook))
    }

    fn hook_fn<Extra: Sync, Signature: 'static, F: SagaFn<Data, Extra, Signature>>(
        hook: F,
    ) -> (Hook<Extra>, Needs) {
        let hook = Arc::new(hook);
        let erased: Hook<Extra> = Arc::new(move |conn, data, extra, state| {
            let hook = hook.clone();
            Box::pin(async move {
                let data = load(data).map_err(Failure::of_ours)?;
                let running = hook.run(lend(conn)?, &data, extra, state.get()?);
                hook_result(running.await)
            })
        });
        (erased, needs::<F::Connection, F::State>())
    }
}

#[cfg(feature = "diesel")]
mod blocking {
    use diesel::PgConnection;

    use super::*;
    use crate::BoxError;

    /// For a worker on blocking diesel.
    impl<Data: SagaData, At> Saga<Data, At> {
        /// Runs in the transaction that completes the saga.
        pub fn on_completed<T, E: Into<BoxError>>(
            self,
            hook: impl Fn(&mut PgConnection, &Data) -> Result<T, E> + Send + Sync + 'static,
        ) -> Saga<Data> {
            self.set_on_completed(Self::hook_closure(move |conn, data, ()| hook(conn, data)))
        }

        /// Runs in the transaction that ends the saga, after its last undo.
        pub fn on_compensated<T, E: Into<BoxError>>(
            self,
            hook: impl Fn(&mut PgConnection, &Data, &Why) -> Result<T, E> + Send + Sync + 'static,
        ) -> Saga<Data> {
            self.set_on_compensated(Self::hook_closure(hook))
        }

        fn hook_closure<Extra, T, E: Into<BoxError>>(
            hook: impl Fn(&mut PgConnection, &Data, &Extra) -> Result<T, E> + Send + Sync + 'static,
        ) -> (Hook<Extra>, Needs) {
            let erased: Hook<Extra> = Arc::new(move |conn, data, extra, _| {
                let result = load(data).map_err(Failure::of_ours).and_then(|data| {
                    hook_result(hook(lend(conn)?, &data, extra).map_err(Failure::from))
                });
                Box::pin(std::future::ready(result))
            });
            (erased, needs::<PgConnection, ()>())
        }
    }
}
