//! A step that starts a child saga, and the other end of that. See `outbox_core::saga::children`.

use std::{sync::Arc, time::Duration};

use outbox_core::{
    Error, json,
    saga::{
        children,
        code::{Built, CommandBuilder},
        data::{self, SagaData},
        plan::{Action, Kind},
    },
};

use super::{Closure, erase, steps::builder};
use crate::{
    Command, Failure, Saga,
    handler::erased,
    saga::{
        place::{Extendable, Start},
        scope::{Scope, Top},
    },
};

/// A child may take any time. Its command is sent again this often, in case that or the reply was
/// lost.
const ASK_EVERY: Duration = Duration::from_secs(3600);

impl<Data: SagaData, At: Extendable, In: Scope<Data>> Saga<Data, At, In> {
    pub(super) fn add_child<C: Command>(
        mut self,
        name: &str,
        command: impl Closure<Data, In, C>,
    ) -> Saga<Data, At::Next<C::Reply>, In> {
        let definition = self.edit();
        definition.add_command(
            name,
            At::KIND,
            Action::Child(C::NAME.into()),
            builder(command),
        );
        definition.tune(|step, _| (step.timeout, step.is_patient) = (ASK_EVERY, true));
        definition.forbid_if(
            "the command of {} needs a NAME of up to 240 bytes",
            |_, _| children::verdict_name(C::NAME).len() > 255,
        );
        if At::KIND == Kind::Undoable {
            definition.add_undo(CommandBuilder {
                service: Some(C::SERVICE),
                name: children::undo_name(C::NAME),
                content_type: "application/json",
                build: Arc::new(|_| {
                    Ok(Built {
                        payload: b"null".into(),
                        destination: None,
                    })
                }),
            });
        }
        self.moved_to(At::next(json::decode))
    }
}

impl<Data: SagaData> Saga<Data, Start> {
    /// Makes this saga the handler of a command, so that another saga can run it as a
    /// [`child`](Saga::child).
    ///
    /// `start` makes its data from the command. `reply` makes the answer once its steps are done.
    /// If it is compensated instead, the command is refused.
    pub fn started_by<C: Command>(
        mut self,
        start: impl Fn(C) -> Data + Send + Sync + 'static,
        reply: impl Fn(&Data) -> C::Reply + Send + Sync + 'static,
    ) -> Self {
        let definition = self.edit();
        definition.forbid(
            definition.started_by.is_some(),
            "it has `started_by` twice: keep one",
        );
        definition.started_by = Some((
            C::NAME,
            Arc::new(move |cx| data::save(&start(erased::decode(cx)?)).map_err(Failure::of_ours)),
        ));
        definition.code.reply = Some(erase::<Data, Top, _>(move |data, ()| {
            serde_json::to_vec(&reply(data)).map_err(Error::encode("the reply"))
        }));
        self
    }
}
