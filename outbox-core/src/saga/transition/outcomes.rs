//! What replies, signals and timeouts do to a saga.

use super::{Effect, Move, Outcome, UNDO_ANSWERED};
use crate::saga::{
    path::StepId,
    plan::{Action, Kind},
    progress::{Attempt, Call, Phase, Stuck, Vouched, Why},
};

impl Move<'_> {
    pub(super) fn reply(&mut self, call: Call, outcome: Outcome) {
        let id = call.id;
        let is_timer = self.plan.steps[id.step].action == Action::Sleep;
        if let Some(race) = self.plan.race_of(id.step).filter(|_| !is_timer) {
            if outcome == Outcome::Ok {
                self.win(id.at(race), id.step);
            }
            return;
        }
        if self.contradicts(call, &outcome) {
            self.contradict(id);
        }
        let needs_a_person = call.undo && self.progress.was_resolved_as_done(id);
        let is_command = self.plan.steps[id.step].action.is_command();
        match (self.phase(id).cloned(), outcome) {
            (
                Some(Phase::Open(Attempt {
                    stuck: Some(Stuck::ResolvedByHand),
                    ..
                })),
                Outcome::Ok,
            ) => {}
            (Some(Phase::Open(attempt)), Outcome::Ok) if attempt.undo && needs_a_person => {
                self.note(Some(id), UNDO_ANSWERED, None);
                self.get_stuck(id, Stuck::ResolvedByHand, None);
            }
            // A success is a fact, whichever generation it answers.
            (Some(Phase::Open(attempt)), Outcome::Ok) if attempt.undo == call.undo => {
                self.succeed(call);
            }
            (Some(Phase::Unknown), Outcome::Ok) if !call.undo && !self.progress.ended => {
                self.succeed(call);
            }
            (Some(Phase::Open(attempt)), Outcome::Unknown(error)) if attempt.undo == call.undo => {
                self.get_stuck(id, Stuck::OutcomeUnknown, Some(error));
            }
            // The saga has gone on as if the step had run once, or not at all.
            (_, Outcome::Unknown(_)) if is_command => self.contradict(id),
            (Some(Phase::Open(attempt)), outcome) if Call::of(id, &attempt) == call => {
                self.hear_no(call, &attempt, outcome);
            }
            _ => {}
        }
    }

    fn hear_no(&mut self, call: Call, attempt: &Attempt, outcome: Outcome) {
        let id = call.id;
        // For a direct step, a refusal speaks only of one try, and may be older than these.
        let may_have_run = attempt.stuck == Some(Stuck::OutcomeUnknown)
            || attempt.is_direct && self.progress.was_resolved_as_done(id);
        match outcome {
            Outcome::Refused(reason) if !attempt.has_final_answer() && !may_have_run => {
                self.refuse(call, reason);
            }
            Outcome::Failed(error) if attempt.error.is_none() && attempt.stuck.is_none() => {
                let failures = attempt.sends;
                self.set(
                    id,
                    Phase::Open(Attempt {
                        error: Some(error.clone()),
                        ..attempt.clone()
                    }),
                );
                self.effects.push(Effect::Hasten { id, failures });
                self.note(Some(id), "failed", Some(error));
            }
            _ => {}
        }
    }

    /// Ends a `first_of`, unless something else has.
    fn win(&mut self, race: StepId, winner: usize) {
        if self.attempt(race).is_none() {
            return;
        }
        self.take_branch(race, winner);
        self.effects.push(Effect::Close(race));
        match self.plan.steps[winner].action {
            Action::Sleep => self.end_timer(race.at(winner)),
            _ => self.succeed(Call::of(race.at(winner), &Attempt::default())),
        }
    }

    /// The relay fires timers, and has no closures. So one with an `on_reply` stays open for a
    /// worker.
    fn end_timer(&mut self, id: StepId) {
        if !self.plan.steps[id.step].reads_reply {
            return self.settle(id, Phase::Done, "ok", None);
        }
        let attempt = Attempt::default();
        self.effects
            .extend([Effect::Close(id), Effect::Elapsed(Call::of(id, &attempt))]);
        self.set(id, Phase::Open(attempt));
    }

    fn contradicts(&self, call: Call, outcome: &Outcome) -> bool {
        let said = |ok| Vouched::that(call, ok);
        self.plan.steps[call.id.step].action.is_command()
            && match outcome {
                Outcome::Ok => self.progress.vouched.contains(&said(false)),
                Outcome::Refused(_) => self.progress.vouched.contains(&said(true)),
                Outcome::Failed(_) | Outcome::Unknown(_) => false,
            }
    }

    fn contradict(&mut self, id: StepId) {
        self.effects.push(Effect::Contradiction);
        let detail = "a reply says the opposite of what was acted on";
        self.note(Some(id), "contradicted", Some(detail.into()));
        for vouched in &mut self.progress.vouched {
            vouched.contradicted |= vouched.call().id == id;
        }
    }

    pub(super) fn succeed(&mut self, call: Call) {
        if call.undo {
            return self.settle(call.id, Phase::Undone, "undone", None);
        }
        if self.plan.steps[call.id.step].reads_reply {
            self.effects.push(Effect::Absorb(call.id));
        }
        self.settle(call.id, Phase::Done, "ok", None);
    }

    pub(super) fn refuse(&mut self, call: Call, reason: String) {
        let step = &self.plan.steps[call.id.step];
        if call.undo || step.kind == Kind::Forward {
            self.note(Some(call.id), "refused", Some(reason.clone()));
            return self.get_stuck(call.id, Stuck::Refused, Some(reason));
        }
        self.settle(call.id, Phase::Refused, "refused", Some(reason.clone()));
        // A `refuse` has no name of its own, so it speaks for the block that it is in.
        let mut around = self.plan.around(call.id.step);
        let block = around.find(|other| self.plan.steps[*other].action.is_block());
        let speaker = block.filter(|_| step.action == Action::Refuse);
        let step = self
            .plan
            .path(speaker.map_or(call.id, |block| call.id.at(block)));
        self.turn_back(Why::Refused { step, reason });
    }

    pub(super) fn timeout(&mut self, id: StepId) {
        let plan = self.plan;
        let step = &plan.steps[id.step];
        if self
            .attempt(id)
            .is_none_or(|attempt| attempt.stuck.is_some())
        {
            return self.effects.push(Effect::Close(id));
        } else if step.action == Action::Sleep {
            return self.end_timer(id);
        }
        let is_timer = |arm: &usize| plan.steps[*arm].action == Action::Sleep;
        if step.action == Action::FirstOf
            && let Some(timer) = plan.children(id.step).find(is_timer)
        {
            return self.win(id, timer);
        }
        let Some(attempt) = self.attempt(id) else {
            return;
        };
        let is_silent = attempt.error.is_none();
        attempt.unanswered |= is_silent;
        let call = Call::of(id, attempt);
        let sends_left = (1 + u32::from(step.retries)).saturating_sub(attempt.sends);
        if step.is_patient && is_silent {
            self.effects.push(Effect::Repeat { call, sends_left });
        } else if step.action.is_command() && sends_left > 0 {
            attempt.sends += 1;
            attempt.error = None;
            self.effects.push(Effect::Repeat { call, sends_left });
            self.note(Some(id), "sent again", None);
        } else if attempt.undo || step.kind != Kind::Undoable {
            let error = attempt.error.clone();
            self.get_stuck(id, Stuck::OutOfRetries, error);
        } else if self.progress.undoing.is_some() {
            // Only a direct step that a person has retried is open while its saga is undone.
            self.settle(id, Phase::Ahead, "given up", None);
        } else {
            let step = plan.path(id);
            self.turn_back(Why::GaveUp { step });
        }
    }
}
