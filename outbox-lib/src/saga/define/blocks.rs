//! Blocks: steps that have other steps inside them.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use outbox_core::saga::{
    code::{Input, ItemsCode, OnInput},
    data::{self, SagaData, UnknownFields, load},
    limits::{DEFAULT_AT_ONCE, MOST_ITEMS},
    plan::Action,
};

use super::Closure;
use crate::{
    BoxError, Message, Saga,
    saga::{
        place::{Defined, Extendable},
        scope::{Each, Scope},
    },
};

fn no_reply(_: &[u8]) -> Result<(), BoxError> {
    Ok(())
}

impl<Data: SagaData, At: Extendable, In: Scope<Data>> Saga<Data, At, In> {
    pub(super) fn add_for_each<Item: SagaData, End>(
        mut self,
        name: &str,
        items: impl Closure<Data, In, Vec<Item>>,
        body: impl FnOnce(Saga<Data, At::First, Each<Item>>) -> Saga<Data, End, Each<Item>>,
    ) -> Saga<Data, At::Next<Vec<Item>>, In> {
        let list = Arc::new(move |input: &Input| {
            let (data, extra) = In::decode(input)?;
            let mut unknown = UnknownFields::of::<In::Value>(input.value())?;
            let items = items(&data, &extra);
            items
                .iter()
                .map(|item| unknown.add_to::<Item>(data::save(item)?))
                .collect()
        });
        let (step, code) = self.edit().add(name, At::KIND, Action::ForEach);
        step.limit = DEFAULT_AT_ONCE;
        code.items = Some(ItemsCode {
            list,
            decodes: |item| load::<Item>(item).map(drop),
            unknown_fields: UnknownFields::of::<Vec<Item>>,
        });
        let each = self.fill_loop(At::FIRST, body).left();
        each.moved_to(At::next(|items| Ok(load(std::str::from_utf8(items)?)?)))
    }

    /// Adds a choice between branches. The first whose condition holds runs, and the others are
    /// skipped.
    ///
    /// ```
    /// # use outbox_lib::Saga;
    /// # use std::time::Duration;
    /// let saga = Saga::<i64>::named("payout").choose("size", |size| {
    ///     size.when("huge", |cents| *cents > 1_000_000, |then| then.refuse("over the limit"))
    ///         .when("large", |cents| *cents > 10_000, |then| then.sleep("hold", Duration::from_secs(60)))
    ///         .otherwise("small", |then| then)
    /// });
    /// ```
    pub fn choose(
        mut self,
        name: &str,
        branches: impl FnOnce(NeedsOtherwise<Data, At::First, In::Inner>) -> HasOtherwise<Data>,
    ) -> Saga<Data, At::Next<()>, In> {
        self.edit().add(name, At::KIND, Action::Choose);
        let HasOtherwise(saga) = branches(NeedsOtherwise(self.entered(PhantomData)));
        saga.left().moved_to(At::next(no_reply))
    }

    /// Adds a race between signals and a timer. The steps of the winner run, and the others are
    /// skipped.
    ///
    /// With no timer, it gives up at its [`timeout`](Self::timeout), as `wait_for` does.
    pub fn first_of(
        mut self,
        name: &str,
        outcomes: impl FnOnce(Race<Data, At::First, In::Inner>) -> Race<Data, At::First, In::Inner>,
    ) -> Saga<Data, At::Next<()>, In> {
        self.edit().add(name, At::KIND, Action::FirstOf);
        let Race(race) = outcomes(Race(self.entered(PhantomData)));
        let has_signal = race
            .outcomes()
            .any(|action| matches!(action, Action::Signal(_)));
        let mut saga = race.left();
        saga.edit()
            .forbid_if("{} waits for no signal: add one, or use `sleep`", |_, _| {
                !has_signal
            });
        saga.moved_to(At::next(no_reply))
    }

    /// Adds steps that run again and again, as for polling. Follow it with `until` and `at_most`.
    pub fn repeat<End>(
        mut self,
        name: &str,
        body: impl FnOnce(Saga<Data, At::First, In::Inner>) -> Saga<Data, End, In::Inner>,
    ) -> NeedsUntil<Data, At, In> {
        self.edit().add(name, At::KIND, Action::Repeat);
        NeedsUntil(self.fill_loop(At::FIRST, body).moved_to(PhantomData))
    }
}

impl<Data, At, In> Saga<Data, At, In> {
    fn entered<First, Inner>(mut self, first: First) -> Saga<Data, First, Inner> {
        self.edit().enter();
        self.moved_to(first)
    }

    fn left(mut self) -> Saga<Data, Defined, In> {
        self.edit().leave();
        self.moved_to(Defined)
    }

    /// Enters the last step, which is a loop, and adds its body.
    fn fill_loop<First, Inner, End>(
        self,
        first: First,
        body: impl FnOnce(Saga<Data, First, Inner>) -> Saga<Data, End, Inner>,
    ) -> Saga<Data, End, Inner> {
        let mut saga = body(self.entered(first));
        let definition = saga.edit();
        let is_empty = definition.last == definition.parent;
        definition.forbid_if("{} has no steps inside it: add one", |_, _| is_empty);
        saga
    }

    /// What competes so far, in the `first_of` that has been entered.
    fn outcomes(&self) -> impl Iterator<Item = &Action> {
        let plan = &self.definition.code.plan;
        let arms = self
            .definition
            .parent
            .into_iter()
            .flat_map(|race| plan.children(race));
        arms.map(|arm| &plan.steps[arm].action)
    }
}

/// The branches of a [`choose`](Saga::choose). It must end with `otherwise`.
#[derive(Debug)]
#[must_use]
pub struct NeedsOtherwise<Data, At, In>(Saga<Data, PhantomData<At>, In>);

/// A `choose` that has its `otherwise`.
#[derive(Debug)]
#[must_use]
pub struct HasOtherwise<Data>(Saga<Data>);

impl<Data: SagaData, At: Extendable, In: Scope<Data>> NeedsOtherwise<Data, At, In> {
    /// The branch that runs if no other does. It may be empty: `|then| then`.
    pub fn otherwise<End>(
        self,
        name: &str,
        steps: impl FnOnce(Saga<Data, At::First, In>) -> Saga<Data, End, In>,
    ) -> HasOtherwise<Data> {
        HasOtherwise(self.add_branch(name, None, steps).0.moved_to(Defined))
    }

    pub(super) fn add_branch<End>(
        mut self,
        name: &str,
        condition: Option<OnInput<bool>>,
        steps: impl FnOnce(Saga<Data, At::First, In>) -> Saga<Data, End, In>,
    ) -> Self {
        self.0
            .edit()
            .add(name, At::KIND, Action::Branch)
            .1
            .condition = condition;
        Self(
            steps(self.0.entered(At::FIRST))
                .left()
                .moved_to(PhantomData),
        )
    }
}

/// What competes in a [`first_of`](Saga::first_of).
#[derive(Debug)]
#[must_use]
pub struct Race<Data, At, In>(Saga<Data, PhantomData<At>, In>);

/// A closure that adds any number of steps: `|then| then.step(…)`.
pub trait Continuation<Data, At, In>:
    FnOnce(Saga<Data, At, In>) -> Saga<Data, <Self as Continuation<Data, At, In>>::End, In>
{
    /// The place that it ends in.
    type End;
}

impl<F, Data, At, In, End> Continuation<Data, At, In> for F
where
    F: FnOnce(Saga<Data, At, In>) -> Saga<Data, End, In>,
{
    type End = End;
}

impl<Data: SagaData, At: Extendable, In: Scope<Data>> Race<Data, At, In> {
    /// The steps that follow if this signal comes first. They may begin with `on_reply`, which gets
    /// it.
    pub fn signal<Signal: Message>(
        mut self,
        then: impl Continuation<Data, At::Next<Signal>, In>,
    ) -> Self {
        let action = Action::Signal(Signal::NAME.into());
        let is_taken = self.0.outcomes().any(|other| *other == action);
        let definition = self.0.edit();
        definition.forbid(
            is_taken,
            format!("a `first_of` has the signal {:?} twice", Signal::NAME),
        );
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() || "-.".contains(c) {
                c
            } else {
                '_'
            }
        };
        let name =
            definition.free_name(&String::from_iter(Signal::NAME.chars().map(plain).take(60)));
        definition.add(&name, At::KIND, action);
        Self(
            then(self.0.entered(At::next(Signal::decode)))
                .left()
                .moved_to(PhantomData),
        )
    }

    /// The steps that follow if no signal comes within this time.
    pub fn after(
        mut self,
        time: Duration,
        then: impl Continuation<Data, At::Next<()>, In>,
    ) -> Self {
        let is_taken = self.0.outcomes().any(|other| *other == Action::Sleep);
        let definition = self.0.edit();
        definition.forbid(
            is_taken,
            "a `first_of` has `after` twice, and the later one could never win",
        );
        if let Some(race) = definition.parent {
            definition.plan_mut().steps[race].timeout = time;
        }
        definition.add(&definition.free_name("after"), At::KIND, Action::Sleep);
        Self(
            then(self.0.entered(At::next(no_reply)))
                .left()
                .moved_to(PhantomData),
        )
    }
}

/// A [`repeat`](Saga::repeat) that needs its `until`.
#[derive(Debug)]
#[must_use]
pub struct NeedsUntil<Data, At, In>(Saga<Data, PhantomData<At>, In>);

/// A [`repeat`](Saga::repeat) that needs its `at_most`.
#[derive(Debug)]
#[must_use]
pub struct NeedsAtMost<Data, At, In>(Saga<Data, PhantomData<At>, In>);

impl<Data, At: Extendable, In> NeedsUntil<Data, At, In> {
    pub(super) fn add_until(mut self, condition: OnInput<bool>) -> NeedsAtMost<Data, At, In> {
        let definition = self.0.edit();
        definition
            .add(&definition.free_name("until"), At::KIND, Action::Until)
            .1
            .condition = Some(condition);
        definition.leave();
        NeedsAtMost(self.0)
    }
}

impl<Data, At: Extendable, In> NeedsAtMost<Data, At, In> {
    /// If the condition is still false after this many iterations, the saga undoes itself or, after
    /// the pivot, gets stuck. A person's retry then gives it as many again.
    pub fn at_most(mut self, iterations: u32) -> Saga<Data, At::Next<()>, In> {
        let definition = self.0.edit();
        definition.forbid_if(
            &format!("the `at_most` of {{}} must be from 1 to {MOST_ITEMS}"),
            |_, _| !(1..=MOST_ITEMS).contains(&iterations),
        );
        definition.tune(|step, _| step.limit = iterations);
        self.0.moved_to(At::next(no_reply))
    }
}
