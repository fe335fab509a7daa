//! Steps that the orchestrator runs itself, with no command type: local and external ones.

use std::{any::Any, sync::Arc};

use outbox_core::{
    json,
    saga::{
        code::{Built, CommandBuilder},
        data::SagaData,
        plan::Action,
    },
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Answer, Failure, Saga,
    handler::{
        ExternalStep, SagaFn,
        erased::{RuntimeType, encode, lend},
    },
    saga::{
        definition::{Definition, Needs, OwnStep, Work},
        place::{CanUndo, Extendable},
        scope::Scope,
    },
};

/// What an external step returns: its reply, or an [`Answer`] if it may answer later.
pub trait StepOutput {
    /// The reply.
    type Reply: Serialize + DeserializeOwned;
    #[doc(hidden)]
    fn into_step_answer(self) -> Answer<Self::Reply>;
}

impl<Reply: Serialize + DeserializeOwned> StepOutput for Reply {
    type Reply = Reply;
    fn into_step_answer(self) -> Answer<Reply> {
        Answer::Now(self)
    }
}

impl<Reply: Serialize + DeserializeOwned> StepOutput for Answer<Reply> {
    type Reply = Reply;
    fn into_step_answer(self) -> Self {
        self
    }
}

pub(super) fn needs<Connection: Any, State: Any>() -> Needs {
    Needs {
        connection: Some(RuntimeType::of::<Connection>()),
        state: RuntimeType::of::<State>(),
    }
}

impl Definition {
    /// The step's command goes to this service. Its payload is the item, or else the saga's data. A
    /// local step is usually direct, and then sends none.
    fn own_command<Data, In: Scope<Data>>(
        &mut self,
        step: usize,
        undo: bool,
        (work, needs): (Work, Needs),
    ) -> CommandBuilder {
        self.needs.push(needs);
        self.own_steps.push(OwnStep {
            step,
            undo,
            work,
            decodes: |input| In::decode(input).map(drop),
        });
        CommandBuilder {
            service: None,
            name: self.code.plan.handler_name(step, undo),
            content_type: "application/json",
            build: Arc::new(|input| {
                Ok(Built {
                    payload: input.value().into(),
                    destination: None,
                })
            }),
        }
    }
}

impl<Data: SagaData, At, In: Scope<Data>> Saga<Data, At, In> {
    pub(super) fn add_own<Reply: DeserializeOwned>(
        mut self,
        name: &str,
        work: (Work, Needs),
    ) -> Saga<Data, At::Next<Reply>, In>
    where
        At: Extendable,
    {
        let is_local = matches!(work.0, Work::Local(_));
        let action = Action::Command(if is_local { "local" } else { "external" }.into());
        let definition = self.edit();
        let step = definition.code.steps.len();
        definition.add(name, At::KIND, action).0.is_local = is_local;
        definition.code.steps[step].command =
            Some(definition.own_command::<Data, In>(step, false, work));
        self.moved_to(At::next(json::decode))
    }

    pub(super) fn add_own_undo(mut self, work: (Work, Needs)) -> Self {
        let definition = self.edit();
        let is_local = matches!(work.0, Work::Local(_));
        definition.forbid_if(
            "{} and its undo must both be local, or both external",
            |step, code| {
                step.is_local != is_local
                    && code.command.as_ref().is_some_and(|c| c.service.is_none())
            },
        );
        if let Some(last) = definition.last {
            let undo = definition.own_command::<Data, In>(last, true, work);
            definition.add_undo(undo);
        }
        self
    }
}

/// For a worker on sqlx or diesel-async. Each takes an `async fn`: see [`SagaFn`] and
/// [`ExternalStep`].
impl<Data: SagaData + Send + Sync, At, In: Scope<Data>> Saga<Data, At, In> {
    /// Adds a step that runs in this service, in a transaction, with no command type to declare.
    pub fn local_async<F, Signature: 'static>(
        self,
        name: &str,
        work: F,
    ) -> Saga<Data, At::Next<F::Output>, In>
    where
        F: SagaFn<Data, In::Extra, Signature, Output: Serialize + DeserializeOwned>,
        At: Extendable,
    {
        self.add_own(name, Self::local_fn(work))
    }

    /// The undo of a [`local_async`](Self::local_async) step.
    pub fn undo_local_async<Signature: 'static>(
        self,
        work: impl SagaFn<Data, In::Extra, Signature, Output = ()>,
    ) -> Self
    where
        At: CanUndo,
    {
        self.add_own_undo(Self::local_fn(work))
    }

    /// Adds a step that calls the outside world from this service, with no transaction open.
    ///
    /// It may run more than once: pass
    /// [`Context::idempotency_key`](crate::Context::idempotency_key) on. It may return
    /// [`Answer::Deferred`].
    pub fn external_async<F, Signature: 'static>(
        self,
        name: &str,
        work: F,
    ) -> Saga<Data, At::Next<<F::Output as StepOutput>::Reply>, In>
    where
        F: ExternalStep<Data, In::Extra, Signature, Output: StepOutput>,
        At: Extendable,
    {
        self.add_own(name, Self::external_fn(work))
    }

    /// The undo of an [`external_async`](Self::external_async) step.
    ///
    /// It also runs if the step was only tried. Refer to that by
    /// [`Context::undone_key`](crate::Context::undone_key).
    pub fn undo_external_async<Signature: 'static>(
        self,
        work: impl ExternalStep<Data, In::Extra, Signature, Output: StepOutput>,
    ) -> Self
    where
        At: CanUndo,
    {
        self.add_own_undo(Self::external_fn(work))
    }

    fn local_fn<F, Signature: 'static>(work: F) -> (Work, Needs)
    where
        F: SagaFn<Data, In::Extra, Signature, Output: Serialize>,
    {
        let work = Arc::new(work);
        let erased = Work::Local(Arc::new(move |conn, input, state| {
            let work = work.clone();
            Box::pin(async move {
                let (data, extra) = In::decode(input).map_err(Failure::of_ours)?;
                let running = work.run(lend(conn)?, &data, &extra, state.get()?);
                encode(Answer::Now(running.await?))
            })
        }));
        (erased, needs::<F::Connection, F::State>())
    }

    fn external_fn<F, Signature: 'static>(work: F) -> (Work, Needs)
    where
        F: ExternalStep<Data, In::Extra, Signature, Output: StepOutput>,
    {
        let work = Arc::new(work);
        let erased = Work::External(Arc::new(move |input, cx, state| {
            let work = work.clone();
            Box::pin(async move {
                let (data, extra) = In::decode(input).map_err(Failure::of_ours)?;
                let running = work.run(&data, &extra, cx, state.get()?);
                encode(running.await?.into_step_answer())
            })
        }));
        (
            erased,
            Needs {
                connection: None,
                state: RuntimeType::of::<F::State>(),
            },
        )
    }
}

#[cfg(feature = "diesel")]
impl<Data: SagaData, At, In: Scope<Data>> Saga<Data, At, In> {
    pub(super) fn local_closure<Reply: Serialize>(
        work: impl Fn(&mut diesel::PgConnection, &Data, &In::Extra) -> Result<Reply, Failure>
        + Send
        + Sync
        + 'static,
    ) -> (Work, Needs) {
        let erased = Work::Local(Arc::new(move |conn, input, _| {
            let decoded = In::decode(input).map_err(Failure::of_ours);
            let reply = decoded
                .and_then(|(data, extra)| encode(Answer::Now(work(lend(conn)?, &data, &extra)?)));
            Box::pin(std::future::ready(reply))
        }));
        (erased, needs::<diesel::PgConnection, ()>())
    }

    pub(super) fn external_closure<Output: StepOutput>(
        work: impl Fn(&Data, &In::Extra, &crate::Context) -> Result<Output, Failure>
        + Send
        + Sync
        + 'static,
    ) -> (Work, Needs) {
        let erased = Work::External(Arc::new(move |input, cx, _| {
            let decoded = In::decode(input).map_err(Failure::of_ours);
            let reply = decoded
                .and_then(|(data, extra)| encode(work(&data, &extra, cx)?.into_step_answer()));
            Box::pin(std::future::ready(reply))
        }));
        (erased, needs::<diesel::PgConnection, ()>())
    }
}
