//! Steps that are commands, waits or refusals.

use std::time::Duration;

use outbox_core::{
    Error, json,
    saga::{
        code::{Built, CommandBuilder},
        data::SagaData,
        plan::{Action, Kind},
    },
};

use super::{Closure, erase};
use crate::{
    Command, Message, Saga,
    saga::{
        place::{AfterPivot, BeforePivot, Extendable, NoPivotYet},
        scope::{Scope, Top},
    },
};

pub(super) fn builder<Data, In: Scope<Data>, C: Command>(
    make: impl Closure<Data, In, C>,
) -> CommandBuilder {
    let build = erase::<Data, In, _>(move |data, extra| {
        let command = make(data, extra);
        Ok(Built {
            payload: command.encode().map_err(Error::encode(C::NAME))?,
            destination: Some(command.destination()).filter(|service| service != C::SERVICE),
        })
    });
    CommandBuilder {
        service: Some(C::SERVICE),
        name: C::NAME.into(),
        content_type: C::CONTENT_TYPE,
        build,
    }
}

impl<Data: SagaData, At, In: Scope<Data>> Saga<Data, At, In> {
    pub(super) fn add_command<C: Command>(
        &mut self,
        name: &str,
        kind: Kind,
        make: impl Closure<Data, In, C>,
    ) {
        let action = Action::Command(C::NAME.into());
        self.edit().add_command(name, kind, action, builder(make));
    }

    pub(super) fn add_alongside<C: Command>(
        &mut self,
        name: &str,
        kind: Kind,
        make: impl Closure<Data, In, C>,
    ) {
        let definition = self.edit();
        definition.forbid_if(
            &format!("{name:?} cannot run alongside the pivot: use `then`"),
            |last, _| last.kind == Kind::Pivot,
        );
        // A race's winner is over by the time the steps inside it begin.
        let is_winner = definition.last == definition.parent;
        definition.forbid_if(
            &format!("{name:?} cannot run alongside {{}}: put it after that"),
            |last, _| last.action.is_decision() || last.action.is_block() || is_winner,
        );
        let mut stage = 0;
        definition.tune(|last, _| stage = last.stage);
        self.add_command(name, kind, make);
        self.edit().tune(|step, _| step.stage = stage);
    }

    /// Adds a pause.
    pub fn sleep(mut self, name: &str, duration: Duration) -> Saga<Data, At::Next<()>, In>
    where
        At: Extendable,
    {
        self.edit().add(name, At::KIND, Action::Sleep).0.timeout = duration;
        self.moved_to(At::next(|_| Ok(())))
    }

    /// Adds a wait for a [signal](Saga::signal_async), such as an approval. One that came early is
    /// kept.
    ///
    /// If none comes within the step's [`timeout`](Self::timeout), the saga undoes itself or,
    /// after the pivot, gets stuck.
    pub fn wait_for<Signal: Message>(mut self, name: &str) -> Saga<Data, At::Next<Signal>, In>
    where
        At: Extendable,
    {
        self.edit()
            .add(name, At::KIND, Action::Signal(Signal::NAME.into()));
        self.moved_to(At::next(Signal::decode))
    }

    /// Refuses the saga, as a participant could. It then undoes its steps so far.
    pub fn refuse(mut self, reason: &str) -> Saga<Data, BeforePivot<()>, In>
    where
        At: NoPivotYet,
    {
        let name = self.definition.free_name("refuse");
        self.edit()
            .add(&name, Kind::Undoable, Action::Refuse)
            .1
            .reason = reason.into();
        self.moved_to(BeforePivot(|_| Ok(())))
    }
}

impl<Data: SagaData, At: NoPivotYet> Saga<Data, At, Top> {
    /// Adds the point of no return. If it is refused, the earlier steps are undone. Once it has
    /// succeeded, the saga only goes forward. It cannot be inside a block.
    pub fn pivot<C: Command>(
        mut self,
        name: &str,
        command: impl Fn(&Data) -> C + Send + Sync + 'static,
    ) -> Saga<Data, AfterPivot<C::Reply>> {
        self.add_command(name, Kind::Pivot, move |data, ()| command(data));
        self.moved_to(AfterPivot(json::decode))
    }
}

impl<Data: SagaData, Reply> Saga<Data, BeforePivot<Reply>, Top> {
    /// Makes the last step the [`pivot`](Self::pivot). It is for a local step, an external one or a
    /// child.
    pub fn as_pivot(mut self) -> Saga<Data, AfterPivot<Reply>> {
        let definition = self.edit();
        definition.tune(|step, code| {
            if matches!(step.action, Action::Child(_)) {
                (step.has_undo, code.undo) = (false, None);
            }
            step.kind = Kind::Pivot;
        });
        let last = definition.last;
        definition.forbid_if(
            "{} cannot be the pivot: that is one step, which runs by itself",
            |step, _| !step.action.is_command() || Some(step.stage) != last,
        );
        definition.forbid_if(
            "its pivot {} has an undo, but only goes forward",
            |step, _| step.has_undo,
        );
        definition.forbid_if(super::tuning::PIVOT_IS_SKIPPED, |_, code| {
            code.condition.is_some()
        });
        let decoder = self.at.0;
        self.moved_to(AfterPivot(decoder))
    }
}
