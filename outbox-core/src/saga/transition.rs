//! Every move that a saga can make. There is no database and no clock in here.

use super::{
    plan::{Action, Kind, Plan, Step},
    progress::{Attempt, Call, Phase, Progress, Stuck, Vouched, Why},
};
use crate::Objection;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Outcome {
    Ok,
    Refused(String),
    Failed(String),
}

#[derive(Clone, Debug)]
pub enum Event {
    /// Begin whatever comes next. Only a worker that has the closures gives this event.
    Advance,
    /// The step's condition was false.
    Skip(usize),
    /// A participant's reply, or a signal.
    Reply(Call, Outcome),
    /// The step's service holds locks for the saga.
    Locks(usize),
    /// The step's deadline passed.
    Timeout(usize),
    /// The whole saga's deadline passed.
    Overdue,
    Retry,
    /// Send the commands in flight again, with a fresh budget.
    AskAgain,
    /// A person states what really happened.
    Resolve(Call, Outcome),
    /// A person states that the step took effect, and a worker has yet to read its reply.
    Vouch(Call),
    Cancel,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Give the saga [`Event::Advance`].
    Advance,
    /// Build and send a command, or begin to wait.
    Begin(Call),
    /// Send the stored command again, or wait again.
    Repeat { call: Call, sends_left: u32 },
    /// Bring the step's deadline forward, to the backoff after this many failures.
    Hasten { step: usize, failures: u32 },
    /// The step has no deadline any more.
    Close(usize),
    /// Hand the event's body to the step's `on_reply`.
    Absorb(usize),
    /// Run `on_completed` or `on_compensated`.
    Finish,
    /// Tell these steps' services that the saga has ended.
    Release(Vec<usize>),
    /// A reply says the opposite of what the saga has acted on.
    Contradiction(usize),
    /// A line of history.
    Note {
        step: Option<usize>,
        event: &'static str,
        detail: Option<String>,
    },
}

/// The history line of an undo that was answered, and still needs a person.
pub const UNDO_ANSWERED: &str = "undo answered";

/// The history line of a resolution that waits for a worker.
pub const RESOLVING: &str = "resolving";

pub fn transition(
    plan: &Plan,
    progress: &Progress,
    event: Event,
) -> Result<(Progress, Vec<Effect>), Objection> {
    let mut next = Move {
        plan,
        progress: progress.clone(),
        effects: Vec::new(),
    };
    match event {
        Event::Retry | Event::Resolve(..) | Event::Cancel if progress.ended => {
            return Err(Objection::Ended);
        }
        Event::Advance => next.advance(),
        Event::Skip(step) => next.settle(step, Phase::Skipped, "skipped", None),
        Event::Reply(call, outcome) => next.reply(call, outcome),
        Event::Locks(step) if progress.ended => next.effects.push(Effect::Release(vec![step])),
        Event::Locks(step) => _ = next.progress.to_release.insert(step),
        Event::Timeout(step) => next.timeout(step),
        Event::Overdue if progress.ended || next.pivot_is_sent() => {}
        Event::Overdue => next.turn_back(Why::Deadline),
        Event::Retry if progress.stuck().is_none() => return Err(Objection::NotStuck),
        Event::Retry => next.retry(|_, attempt| attempt.stuck.is_some()),
        Event::AskAgain => next.retry(|step, _| matches!(step.action, Action::Command(_))),
        Event::Resolve(call, outcome) => next.resolve(call, outcome)?,
        Event::Vouch(call) => {
            next.vouch(call, true)?;
            next.note(Some(call.step), RESOLVING, None);
        }
        Event::Cancel if next.pivot_is_sent() => return Err(Objection::PivotSent),
        Event::Cancel => next.turn_back(Why::Cancelled),
    }
    Ok((next.progress, next.effects))
}

struct Move<'a> {
    plan: &'a Plan,
    progress: Progress,
    effects: Vec<Effect>,
}

impl Move<'_> {
    fn advance(&mut self) {
        if self.progress.ended || self.progress.open().next().is_some() {
            return;
        }
        let steps = || self.plan.steps.iter().zip(&self.progress.steps).enumerate();
        let undo = self.progress.undoing.is_some();
        let next: Vec<usize> = if undo {
            let owed = steps().rfind(|(_, (step, phase))| {
                step.has_undo && matches!(phase, Phase::Done | Phase::Unknown)
            });
            owed.map(|(index, _)| index).into_iter().collect()
        } else {
            let stage = steps()
                .find(|(_, (_, phase))| **phase == Phase::Ahead)
                .map(|(_, (step, _))| step.stage);
            steps()
                .filter(|(_, (step, _))| Some(step.stage) == stage)
                .map(|(index, _)| index)
                .collect()
        };
        if next.is_empty() {
            self.progress.ended = true;
            self.effects.extend([
                Effect::Finish,
                Effect::Release(Vec::from_iter(self.progress.to_release.clone())),
            ]);
            self.note(None, self.progress.state().as_str(), None);
        }
        for step in next {
            let attempt = Attempt {
                undo,
                sends: 1,
                ..Attempt::default()
            };
            self.effects.push(Effect::Begin(Call::of(step, &attempt)));
            self.note(Some(step), if undo { "undo began" } else { "began" }, None);
            self.progress.steps[step] = Phase::Open(attempt);
        }
    }

    fn reply(&mut self, call: Call, outcome: Outcome) {
        let step = call.step;
        if self.contradicts(call, &outcome) {
            self.effects.push(Effect::Contradiction(step));
            self.note(
                Some(step),
                "contradicted",
                Some("a reply says the opposite of what was acted on".into()),
            );
            let vouched = self
                .progress
                .vouched
                .iter_mut()
                .filter(|vouched| vouched.step == step);
            vouched.for_each(|vouched| vouched.contradicted = true);
        }
        let needs_a_person = call.undo && self.progress.was_resolved_as_done(step);
        match (&mut self.progress.steps[step], outcome) {
            (
                Phase::Open(Attempt {
                    stuck: Some(Stuck::ResolvedByHand),
                    ..
                }),
                Outcome::Ok,
            ) => {}
            (Phase::Open(attempt), Outcome::Ok) if attempt.undo && needs_a_person => {
                self.note(Some(step), UNDO_ANSWERED, None);
                self.get_stuck(step, Stuck::ResolvedByHand, None);
            }
            // A success is a fact, whichever generation it answers.
            (Phase::Open(attempt), Outcome::Ok) if attempt.undo == call.undo => self.succeed(call),
            (Phase::Unknown, Outcome::Ok) if !call.undo && !self.progress.ended => {
                self.succeed(call)
            }
            (Phase::Open(attempt), outcome) if Call::of(step, attempt) == call => match outcome {
                Outcome::Refused(reason) if !attempt.has_final_answer() => {
                    self.refuse(call, reason)
                }
                Outcome::Failed(error) if attempt.error.is_none() && attempt.stuck.is_none() => {
                    attempt.error = Some(error.clone());
                    self.effects.push(Effect::Hasten {
                        step,
                        failures: attempt.sends,
                    });
                    self.note(Some(step), "failed", Some(error));
                }
                _ => {}
            },
            _ => {}
        }
    }

    fn contradicts(&self, call: Call, outcome: &Outcome) -> bool {
        let said = |ok| Vouched::that(call, ok);
        let is_command = matches!(self.plan.steps[call.step].action, Action::Command(_));
        is_command
            && match outcome {
                Outcome::Ok => self.progress.vouched.contains(&said(false)),
                Outcome::Refused(_) => self.progress.vouched.contains(&said(true)),
                Outcome::Failed(_) => false,
            }
    }

    fn succeed(&mut self, call: Call) {
        if call.undo {
            return self.settle(call.step, Phase::Undone, "undone", None);
        }
        if self.plan.steps[call.step].reads_reply {
            self.effects.push(Effect::Absorb(call.step));
        }
        self.settle(call.step, Phase::Done, "ok", None);
    }

    fn refuse(&mut self, call: Call, reason: String) {
        let step = &self.plan.steps[call.step];
        if call.undo || step.kind == Kind::Forward {
            self.note(Some(call.step), "refused", Some(reason.clone()));
            return self.get_stuck(call.step, Stuck::Refused, Some(reason));
        }
        self.settle(call.step, Phase::Refused, "refused", Some(reason.clone()));
        self.turn_back(Why::Refused {
            step: step.name.clone(),
            reason,
        });
    }

    fn timeout(&mut self, index: usize) {
        let step = &self.plan.steps[index];
        let Phase::Open(attempt @ Attempt { stuck: None, .. }) = &mut self.progress.steps[index]
        else {
            return self.effects.push(Effect::Close(index));
        };
        if step.action == Action::Sleep {
            return self.settle(index, Phase::Done, "ok", None);
        }
        attempt.unanswered |= attempt.error.is_none();
        let allowed = 1 + u32::from(step.retries);
        if matches!(step.action, Action::Command(_)) && attempt.sends < allowed {
            self.effects.push(Effect::Repeat {
                call: Call::of(index, attempt),
                sends_left: allowed - attempt.sends,
            });
            attempt.sends += 1;
            attempt.error = None;
            self.note(Some(index), "sent again", None);
        } else if attempt.undo || step.kind != Kind::Undoable {
            let error = attempt.error.clone();
            self.get_stuck(index, Stuck::OutOfRetries, error);
        } else {
            self.turn_back(Why::GaveUp {
                step: step.name.clone(),
            });
        }
    }

    fn retry(&mut self, wanted: impl Fn(&Step, &Attempt) -> bool) {
        let before = self.progress.clone();
        for (step, old) in before
            .open()
            .filter(|(step, attempt)| wanted(&self.plan.steps[*step], attempt))
        {
            let refused = old.stuck == Some(Stuck::Refused);
            let attempt = Attempt {
                undo: old.undo,
                generation: old.generation + u32::from(refused),
                sends: 1,
                unanswered: old.unanswered && !refused,
                ..Attempt::default()
            };
            let sends_left = 1 + u32::from(self.plan.steps[step].retries);
            self.effects.push(Effect::Repeat {
                call: Call::of(step, &attempt),
                sends_left,
            });
            self.note(Some(step), "retried", None);
            self.progress.steps[step] = Phase::Open(attempt);
        }
    }

    /// Records a person's word on an open step, in place of any earlier one.
    fn vouch(&mut self, call: Call, ok: bool) -> Result<(), Objection> {
        let open = self
            .progress
            .open()
            .find(|(step, attempt)| Call::of(*step, attempt) == call);
        let (_, attempt) = open.ok_or(Objection::NothingToResolve)?;
        // After the participant's answer, no reply is left to contradict the person: they did the
        // work by hand.
        if !attempt.has_final_answer() {
            self.progress.vouched.retain(|said| {
                (said.step, said.undo, said.generation) != (call.step, call.undo, call.generation)
            });
            self.progress.vouched.push(Vouched::that(call, ok));
        }
        Ok(())
    }

    fn resolve(&mut self, call: Call, outcome: Outcome) -> Result<(), Objection> {
        self.vouch(call, outcome == Outcome::Ok)?;
        // Nobody knows what its participant has locked.
        self.progress.to_release.insert(call.step);
        self.note(Some(call.step), "resolved", None);
        match outcome {
            Outcome::Ok => self.succeed(call),
            Outcome::Refused(reason) | Outcome::Failed(reason) => self.refuse(call, reason),
        }
        Ok(())
    }

    fn pivot_is_sent(&self) -> bool {
        let mut steps = self.plan.steps.iter().zip(&self.progress.steps);
        steps.any(|(step, phase)| {
            step.kind == Kind::Pivot && !matches!(phase, Phase::Ahead | Phase::Refused)
        })
    }

    /// Gives up the steps in flight. Their undos need not wait: the barrier stops a late step.
    fn turn_back(&mut self, why: Why) {
        if self.progress.undoing.is_some() {
            return;
        }
        for (step, phase) in self.progress.steps.iter_mut().enumerate() {
            if matches!(phase, Phase::Open(_)) {
                *phase = Phase::Unknown;
                self.effects.push(Effect::Close(step));
            }
        }
        self.note(None, "compensating", Some(why.to_string()));
        self.progress.undoing = Some(why);
        self.effects.push(Effect::Advance);
    }

    fn get_stuck(&mut self, step: usize, stuck: Stuck, error: Option<String>) {
        if let Phase::Open(attempt) = &mut self.progress.steps[step] {
            attempt.stuck = Some(stuck);
            attempt.error = error;
        }
        self.effects.push(Effect::Close(step));
    }

    fn settle(&mut self, step: usize, phase: Phase, event: &'static str, detail: Option<String>) {
        self.progress.steps[step] = phase;
        self.note(Some(step), event, detail);
        self.effects.extend([Effect::Close(step), Effect::Advance]);
    }

    fn note(&mut self, step: Option<usize>, event: &'static str, detail: Option<String>) {
        self.effects.push(Effect::Note {
            step,
            event,
            detail,
        });
    }
}
