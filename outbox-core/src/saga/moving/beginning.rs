//! Begins a step: asks its closures for a decision, sends its command, or sets its deadline.

use serde_json::{Map, Value};

use super::Moving;
use crate::{
    Error,
    database::{seconds, storable},
    saga::{
        children,
        code::{Built, CommandBuilder, OnInput},
        moves::{Line, LocalStep, Send, Wait},
        path::{ItemId, StepId},
        plan::{Action, Kind},
        progress::Call,
        transition::{Decision, Event, Outcome, too_many_items},
    },
    schema::{PLAIN_NAME, is_plain_name},
};

impl Moving<'_> {
    /// Returns the event that decides the step, if no more than that is needed.
    pub(super) async fn begin(&mut self, call: Call) -> Result<Option<Event>, Error> {
        let (code, id) = (self.closures()?, call.id);
        let (step, closures) = (&code.plan.steps[id.step], &code.steps[id.step]);
        let holds = call.undo || self.holds(id, &closures.condition).await?;
        let decision = match step.action {
            Action::Until => Decision::Until(holds),
            _ if !holds => Decision::Skip,
            Action::Refuse => {
                let refusal = Outcome::Refused(storable(&closures.reason));
                return Ok(Some(Event::Reply(call, refusal)));
            }
            Action::Choose => self.choose(id).await?,
            Action::ForEach => Decision::Items(self.list_items(id).await?),
            Action::Repeat => Decision::Items(1),
            _ => {
                let builder = if call.undo {
                    &closures.undo
                } else {
                    &closures.command
                };
                let command = match builder.as_ref().filter(|_| !self.is_direct(id)) {
                    Some(builder) => Some((builder, (builder.build)(&self.input(id).await?)?)),
                    None => None,
                };
                self.open(call, 1 + u32::from(step.retries), command)?;
                self.lines.push(Line {
                    step: Some(code.plan.path(id)),
                    event: if call.undo { "undo began" } else { "began" },
                    detail: None,
                });
                return Ok(None);
            }
        };
        Ok(Some(Event::Decided(id, decision)))
    }

    async fn holds(
        &mut self,
        id: StepId,
        condition: &Option<OnInput<bool>>,
    ) -> Result<bool, Error> {
        match condition {
            Some(condition) => condition(&self.input(id).await?),
            None => Ok(true),
        }
    }

    async fn choose(&mut self, id: StepId) -> Result<Decision, Error> {
        let code = self.closures()?;
        for branch in Vec::from_iter(code.plan.children(id.step)) {
            if self.holds(id, &code.steps[branch].condition).await? {
                return Ok(Decision::Branch(branch));
            }
        }
        Ok(Decision::Skip)
    }

    /// Stores the items of a `for_each`, and returns how many they are.
    async fn list_items(&mut self, of_loop: StepId) -> Result<u32, Error> {
        let Some(items) = &self.closures()?.steps[of_loop.step].items else {
            return Ok(0);
        };
        let values = (items.list)(&self.input(of_loop).await?)?;
        let count = u32::try_from(values.len()).unwrap_or(u32::MAX);
        match too_many_items(count, count) {
            Some(problem) if self.is_start => {
                let (saga, step) = (&self.saga.plan.name, self.saga.plan.path(of_loop));
                return Err(Error::Invalid(format!(
                    "the saga {saga} cannot run {step}: {problem}"
                )));
            }
            // The transition refuses the step.
            Some(_) => {}
            None => {
                for (index, value) in (0..).zip(values) {
                    self.saga.items.set_value(ItemId { of_loop, index }, value);
                }
            }
        }
        Ok(count)
    }

    fn is_direct(&self, id: StepId) -> bool {
        let attempt = self.saga.progress.attempt(&self.saga.plan, id);
        attempt.is_some_and(|attempt| attempt.is_direct)
    }

    /// Sends a step or waits for it. With no `command`, it sends the stored one again.
    pub(super) fn open(
        &mut self,
        call: Call,
        sends_left: u32,
        command: Option<(&CommandBuilder, Built)>,
    ) -> Result<(), Error> {
        let (plan, id) = (self.saga.plan.clone(), call.id);
        let correlation_id = call.correlation_id(&self.saga.id, &plan);
        if self.is_direct(id) {
            self.moves.local_steps.push(LocalStep {
                call: correlation_id,
                name: plan.handler_name(id.step, call.undo),
                headers: self.headers(call),
                typed_call: call,
            });
            return Ok(());
        }
        self.closed.remove(&id);
        self.opened.insert(id);
        let step = &plan.steps[id.step];
        if !step.action.is_command() {
            let wait = self.wait(id, correlation_id);
            self.moves.waits.push(wait);
            return Ok(());
        }
        let (builder, built) = command.unzip();
        let Built {
            payload,
            destination,
        } = built.unwrap_or_default();
        if destination
            .as_deref()
            .is_some_and(|name| !is_plain_name(name))
        {
            let path = plan.path(id);
            return Err(Error::Invalid(format!(
                "the `destination` of {path} must be {PLAIN_NAME}"
            )));
        }
        if matches!(step.action, Action::Child(_)) {
            // The child's steps may lock things for this saga, and only its service knows where.
            self.saga.progress.to_release.insert(id.step);
        }
        if destination.is_some() {
            self.saga.progress.routed.insert(id.step);
        }
        self.moves.payloads.push(payload);
        self.moves.sends.push(Send {
            saga: self.saga.id.clone(),
            step: plan.path(id),
            call: correlation_id,
            seconds: seconds(step.timeout),
            // A child's command never expires, since its parent waits for any time.
            sends_left: if step.is_patient {
                1_000_000
            } else {
                sends_left
            },
            service: destination.or_else(|| builder?.service.map(Into::into)),
            name: builder.map(|builder| builder.name.clone()),
            content_type: builder.map(|builder| builder.content_type),
            headers: self.headers(call),
        });
        Ok(())
    }

    fn wait(&self, id: StepId, call: String) -> Wait {
        let plan = &self.saga.plan;
        let mut wait = Wait::new(
            &self.saga.id,
            &plan.path(id),
            Some(call),
            plan.steps[id.step].timeout,
        );
        let arms = plan
            .children(id.step)
            .filter(|arm| plan.race_of(*arm).is_some());
        for taker in arms.chain([id.step]) {
            if let Action::Signal(name) = &plan.steps[taker].action {
                wait.signals
                    .insert(name.clone(), plan.path(id.at(taker)).into());
            }
        }
        let is_of_for_each =
            |item: &ItemId| plan.steps[item.of_loop.step].action == Action::ForEach;
        let items = plan.items_around(id).into_iter().filter(is_of_for_each);
        wait.items.extend(items.map(|item| item.index));
        wait
    }

    fn headers(&self, call: Call) -> Map<String, Value> {
        let (saga, plan) = (&*self.saga, &self.saga.plan);
        let step = &plan.steps[call.id.step];
        let lock_wait = (seconds(step.lock_wait()) * 1000.0) as u64;
        let mut headers = saga.headers.clone();
        headers.extend([
            ("outbox-saga".into(), plan.name.as_str().into()),
            ("outbox-saga-id".into(), saga.id.as_str().into()),
            ("outbox-step".into(), plan.path(call.id).into()),
            ("outbox-lock-wait".into(), lock_wait.into()),
            (
                "outbox-refusable".into(),
                (!call.undo && step.kind != Kind::Forward).into(),
            ),
        ]);
        if matches!(step.action, Action::Child(_)) && step.has_undo {
            headers.insert(children::UNDOABLE.into(), true.into());
        }
        headers
    }
}
