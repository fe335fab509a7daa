//! What a person, or a parent saga, does to a saga.

use super::{Effect, FromParent, Move, NOT_RESOLVED, Outcome};
use crate::{
    Objection,
    saga::{
        plan::{Action, Step},
        progress::{Attempt, Call, Phase, Stuck, Vouched, Why},
    },
};

impl Move<'_> {
    pub(super) fn retry(&mut self, wanted: impl Fn(&Step, &Attempt) -> bool) {
        let steps = &self.plan.steps;
        let open = self.progress.open().into_iter();
        let chosen = open.filter(|(id, attempt)| wanted(&steps[id.step], attempt));
        for (id, old) in Vec::from_iter(chosen.map(|(id, attempt)| (id, attempt.clone()))) {
            let step = &steps[id.step];
            self.note(Some(id), "retried", None);
            if step.action.is_decision() {
                // A `repeat` goes again, and any other decision is made anew.
                let is_until = step.action == Action::Until;
                self.set(
                    id,
                    if is_until {
                        Phase::Skipped
                    } else {
                        Phase::Ahead
                    },
                );
                self.effects.push(Effect::Advance);
                continue;
            }
            let refused = old.stuck == Some(Stuck::Refused);
            let attempt = Attempt {
                undo: old.undo,
                generation: old.generation + u32::from(refused),
                sends: 1,
                unanswered: old.unanswered && !refused,
                is_direct: old.is_direct,
                ..Attempt::default()
            };
            self.effects.push(Effect::Repeat {
                call: Call::of(id, &attempt),
                sends_left: 1 + u32::from(step.retries),
            });
            self.set(id, Phase::Open(attempt));
        }
    }

    /// Records a person's word on an open step, in place of any earlier one.
    pub(super) fn vouch(&mut self, call: Call, ok: bool) -> Result<(), Objection> {
        let attempt = self.progress.attempt_of(self.plan, call);
        let attempt = attempt.ok_or(Objection::NothingToResolve)?;
        if ok && self.plan.steps[call.id.step].action == Action::FirstOf {
            return Err(Objection::NeedsSignal);
        }
        // After the participant's answer, no reply is left to contradict the person: they did the
        // work by hand.
        if !attempt.has_final_answer() {
            self.progress.vouched.retain(|said| said.call() != call);
            self.progress.vouched.push(Vouched::that(call, ok));
        }
        Ok(())
    }

    /// A direct step has been held back on the person's word, so it now needs them again.
    pub(super) fn turn_down(&mut self, call: Call, problem: String) {
        self.note(None, NOT_RESOLVED, Some(problem.clone()));
        let is_direct = self
            .progress
            .attempt_of(self.plan, call)
            .is_some_and(|attempt| attempt.is_direct);
        if is_direct && self.progress.was_resolved_as_done(call.id) {
            self.progress.vouched.retain(|said| said.call() != call);
            self.get_stuck(call.id, Stuck::OutcomeUnknown, Some(problem));
        }
    }

    pub(super) fn resolve(&mut self, call: Call, outcome: Outcome) -> Result<(), Objection> {
        self.vouch(call, outcome == Outcome::Ok)?;
        // Nobody knows what its participant has locked.
        self.progress.to_release.insert(call.id.step);
        self.note(Some(call.id), "resolved", None);
        match outcome {
            Outcome::Ok => self.succeed(call),
            Outcome::Refused(reason) | Outcome::Failed(reason) | Outcome::Unknown(reason) => {
                self.refuse(call, reason);
            }
        }
        Ok(())
    }

    pub(super) fn hear_parent(&mut self, word: FromParent) {
        let is_undoing = self.progress.undoing.is_some();
        let Some(child) = &mut self.progress.as_child else {
            return;
        };
        // A person may have ended the child, or have resolved its step in the parent.
        let disagrees = match word {
            FromParent::Completed => is_undoing,
            FromParent::Compensated => !child.awaits_parent,
            FromParent::Undo => false,
        };
        if disagrees {
            self.effects.push(Effect::Contradiction);
            let detail = "its parent has ended the other way";
            self.note(None, "contradicted", Some(detail.into()));
        } else if !child.awaits_parent || self.progress.ended {
            // It has ended, or is about to.
        } else if word == FromParent::Completed {
            child.awaits_parent = false;
            self.note(None, "its parent completed", None);
            self.effects.push(Effect::Advance);
        } else {
            child.owes_undo_answer |= word == FromParent::Undo;
            self.turn_back(Why::ParentTurnedBack);
        }
    }
}
