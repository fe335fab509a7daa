//! Methods that change the last step.

use std::{sync::Arc, time::Duration};

use outbox_core::{
    Error,
    saga::{
        code::OnInput,
        data::{self, SagaData},
        limits::MOST_AT_ONCE,
        plan::{Action, Kind, Step},
    },
};

use crate::{
    Saga,
    saga::{place::InStep, scope::Scope},
};

pub(super) const PIVOT_IS_SKIPPED: &str =
    "its pivot has `only_if`, but the point of no return cannot be skipped";

impl<Data: SagaData, At: InStep, In: Scope<Data>> Saga<Data, At, In> {
    /// Keeps something of the last step's reply, or of its signal, in the saga's data. Inside a
    /// `for_each`, it keeps that in the item. After one, the reply is all of its items.
    ///
    /// Only what the closure changes is written, so fields that another release has added stay.
    pub fn on_reply(
        mut self,
        keep: impl Fn(&mut In::Value, At::Reply) + Send + Sync + 'static,
    ) -> Self
    where
        At::Reply: 'static,
    {
        let decode = self.at.decoder();
        let definition = self.edit();
        definition.forbid_if("{} has `on_reply` twice: merge them", |_, code| {
            code.absorb.is_some()
        });
        definition.forbid_if(
            "{} has no reply: put `on_reply` after a step inside it",
            |step, _| {
                matches!(
                    step.action,
                    Action::Choose | Action::FirstOf | Action::Repeat | Action::Refuse
                )
            },
        );
        definition.tune(|step, code| {
            let what = format!("the reply of {}", step.name);
            step.reads_reply = true;
            let unknown_in_items = code.items.as_ref().map(|items| items.unknown_fields);
            code.absorb = Some(Arc::new(move |value, body| {
                let reply = decode(body).map_err(Error::decode(&what))?;
                let value = data::update(value, |value| keep(value, reply))?;
                match unknown_in_items {
                    Some(find) => find(&String::from_utf8_lossy(body))?.add_to::<In::Value>(value),
                    None => Ok(value),
                }
            }));
        });
        self
    }

    pub(super) fn set_condition(mut self, condition: OnInput<bool>) -> Self {
        let definition = self.edit();
        definition.forbid_if("{} has `only_if` twice: merge them", |_, code| {
            code.condition.is_some()
        });
        definition.forbid_if(PIVOT_IS_SKIPPED, |step, _| step.kind == Kind::Pivot);
        let competes = definition.last == definition.parent;
        definition.forbid_if("{} has `only_if`: put that after its `first_of`", |_, _| {
            competes
        });
        definition.tune(|_, code| code.condition = Some(condition));
        self
    }

    /// How long the last step, or its undo, waits for each answer; 30 minutes by default. A child
    /// has no limit by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        let definition = self.edit();
        definition.forbid_if("the timeout of {} must be above zero", |_, _| {
            timeout.is_zero()
        });
        let plan = definition.code.plan.clone();
        let arms = definition
            .last
            .into_iter()
            .flat_map(|race| plan.children(race));
        let has_timer = arms
            .into_iter()
            .any(|arm| plan.steps[arm].action == Action::Sleep);
        definition.forbid_if("{} has both `after` and `timeout`: keep one", |step, _| {
            step.action == Action::FirstOf && has_timer
        });
        self.tune_step("timeout", |step| {
            (step.timeout, step.is_patient) = (timeout, false)
        })
    }

    /// How often the last step, or its undo, is sent again; 3 times by default.
    pub fn retries(self, retries: u16) -> Self {
        self.tune_step("retries", |step| step.retries = retries)
    }

    /// The last step's first wait after a `failed` reply, in place of `OUTBOX_RETRY_BASE`. It
    /// doubles.
    pub fn backoff(self, first_wait: Duration) -> Self {
        self.tune_step("backoff", |step| step.backoff = Some(first_wait))
    }

    /// How long the last step may wait for locks. By default 10 s, or half its timeout if that is
    /// less.
    pub fn lock_wait(self, limit: Duration) -> Self {
        self.tune_step("lock_wait", |step| step.lock_wait = Some(limit))
    }

    /// How many items of the last `for_each` run, or are undone, at the same time; 10 by default.
    /// With 1, they run in their order.
    pub fn at_once(mut self, items: u32) -> Self {
        let definition = self.edit();
        definition.forbid_if(
            "`at_once` must follow a `for_each`, and {} is none",
            |step, _| step.action != Action::ForEach,
        );
        definition.forbid_if(
            &format!("the `at_once` of {{}} must be from 1 to {MOST_AT_ONCE}"),
            |_, _| !(1..=MOST_AT_ONCE).contains(&items),
        );
        definition.tune(|step, _| step.limit = items);
        self
    }

    fn tune_step(mut self, method: &str, change: impl FnOnce(&mut Step)) -> Self {
        let definition = self.edit();
        let competes = definition.last == definition.parent;
        definition.forbid_if(
            &format!("`{method}` would do nothing for {{}}: put it after the step that it is for"),
            |step, _| step.action.is_decision() || competes,
        );
        definition.tune(|step, _| change(step));
        self
    }
}
