//! What a saga tells others when its steps are done.

use super::Moving;
use crate::{
    Error,
    saga::{
        children,
        moves::{Ended, Release, SideEffect, Verdict},
        path::StepId,
        plan::Action,
        progress::Phase,
        transition::ToParent,
    },
};

impl Moving<'_> {
    pub(super) fn end(&mut self) {
        let (saga, plan, progress) = (&self.saga.id, &self.saga.plan, &self.saga.progress);
        let is_completed = progress.undoing.is_none();
        let mut kept_steps = Vec::new();
        for (index, (step, phase)) in plan.steps.iter().zip(&progress.steps).enumerate() {
            // A later signal is compared with the first. A step that was given up may yet report
            // locks, and their release must go where the step went.
            if matches!(step.action, Action::Signal(_) | Action::FirstOf)
                || *phase == Phase::Unknown
                || progress.routed.contains(&index)
            {
                kept_steps.push(step.name.clone());
            }
            // Otherwise each child has been undone, and has ended.
            let may_wait = is_completed || progress.vouched.iter().any(|said| said.step == index);
            if let Action::Child(name) = &step.action
                && step.has_undo
                && may_wait
            {
                self.moves.verdicts.push(Verdict {
                    saga: saga.clone(),
                    step: step.name.clone(),
                    name: children::verdict_name(name),
                    is_completed,
                });
            }
        }
        // The other rows are about to be deleted.
        self.closed
            .retain(|id| kept_steps.contains(&plan.steps[id.step].name));
        self.moves.ended.push(Ended {
            saga: saga.clone(),
            kept_steps,
            root: children::root_of(self.saga),
        });
    }

    pub(super) fn release(&mut self, steps: Vec<usize>) -> Result<(), Error> {
        let code = self.closures()?;
        for step in steps {
            if let Some(command) = &code.steps[step].command {
                self.moves.releases.push(Release {
                    saga: self.saga.id.clone(),
                    step: code.plan.steps[step].name.clone(),
                    service: command.service,
                    root: children::root_of(self.saga),
                });
            }
        }
        Ok(())
    }

    pub(super) async fn answer_parent(&mut self, answer: ToParent) -> Result<(), Error> {
        let undo = answer == ToParent::Undone;
        let (outcome, body) = match (answer, &self.closures()?.reply) {
            (ToParent::Refused(reason), _) => ("refused", reason.into_bytes()),
            (ToParent::Done, Some(reply)) => ("ok", reply(&self.input(StepId::FIRST).await?)?),
            (ToParent::Done, None) => {
                return Err(Error::Invalid(format!(
                    "the saga {} is a child, but this worker's definition has no `started_by`",
                    self.saga.plan.name
                )));
            }
            (ToParent::Undone, _) => ("ok", b"null".into()),
        };
        let call = self.saga.key.clone();
        self.side_effect(SideEffect::AnswerParent {
            call,
            undo,
            outcome,
            body,
        });
        Ok(())
    }
}
