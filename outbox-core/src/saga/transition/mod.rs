//! Every move that a saga can make. There is no database and no clock in here.
//!
//! [`transition`] applies one event, and returns its effects. Where the saga's closures must decide
//! something, such as a branch, the effect is [`Effect::Begin`], and the decision comes back as
//! another event. So this function sees every decision, and the progress keeps it.
//!
//! `advance` finds what comes next, `outcomes` takes replies and timeouts, and `operators` takes
//! what a person or a parent saga says.

mod advance;
mod operators;
mod outcomes;

pub use advance::too_many_items;

use super::{
    path::{ItemId, StepId},
    plan::{Kind, Plan},
    progress::{Attempt, Call, Phase, Progress, Stuck, Why},
};
use crate::Objection;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Outcome {
    Ok,
    Refused(String),
    Failed(String),
    /// A direct step ended its own transaction.
    Unknown(String),
}

/// What a saga's closures have made of a step that has just begun.
#[derive(Clone, Debug)]
pub enum Decision {
    /// Its `only_if` is false.
    Skip,
    /// A `choose` takes the branch at this place in the plan.
    Branch(usize),
    /// A `for_each` has this many items. A `repeat` begins with one.
    Items(u32),
    /// Whether a `repeat`'s condition holds.
    Until(bool),
}

/// What a child saga hears from its parent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FromParent {
    Completed,
    /// It has ended without waiting for the child's undo, since a person resolved that.
    Compensated,
    Undo,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// Begin whatever comes next. Only a worker that has the closures gives this event.
    Advance,
    Decided(StepId, Decision),
    /// The phases that [`Effect::Reopen`] asked for.
    Reopened(ItemId, Vec<Phase>),
    /// A participant's reply, or a signal.
    Reply(Call, Outcome),
    /// The service of the step at this place in the plan holds locks for the saga.
    Locks(usize),
    /// The step's deadline passed.
    Timeout(StepId),
    /// The whole saga's deadline passed.
    Overdue,
    Retry,
    /// Send the commands in flight again, with a fresh budget.
    AskAgain,
    /// A person states what really happened.
    Resolve(Call, Outcome),
    /// A person states that the step took effect, and a worker has yet to read its reply.
    Vouch(Call),
    /// The worker could not use that reply, for this reason.
    TurnDown(Call, String),
    Cancel,
    Parent(FromParent),
}

/// What a child saga tells its parent.
#[derive(Clone, Debug, PartialEq)]
pub enum ToParent {
    Done,
    Refused(String),
    Undone,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Give the saga [`Event::Advance`], once every other effect has been dealt with.
    Advance,
    /// Build and send a command, begin to wait, or give a [`Decision`].
    Begin(Call),
    /// Send the stored command again, or wait again.
    Repeat {
        call: Call,
        sends_left: u32,
    },
    /// Bring the step's deadline forward, to the backoff after this many failures.
    Hasten {
        id: StepId,
        failures: u32,
    },
    /// The step has no deadline any more.
    Close(StepId),
    /// Hand the event's body to the step's `on_reply`.
    Absorb(StepId),
    /// A timer has ended, and its `on_reply` needs a worker. Post an `ok` for this call.
    Elapsed(Call),
    /// Hand all items of a `for_each`, which are this many, to its `on_reply`.
    Fold(StepId, u32),
    /// An item is no longer in flight. Keep its phases.
    Retire(ItemId, Vec<Phase>),
    /// Give [`Event::Reopened`] with the phases that the item was retired with.
    Reopen(ItemId),
    Answer(ToParent),
    /// Run `on_completed` or `on_compensated`.
    Finish,
    /// Tell the services of the steps at these places that the saga has ended.
    Release(Vec<usize>),
    /// A reply says the opposite of what the saga has acted on.
    Contradiction,
    /// A line of history.
    Note {
        id: Option<StepId>,
        event: &'static str,
        detail: Option<String>,
    },
}

/// The history line of an undo that was answered, and still needs a person.
pub const UNDO_ANSWERED: &str = "undo answered";

/// The history line of a resolution that waits for a worker.
pub const RESOLVING: &str = "resolving";

/// The history line of a resolution that the worker has turned down.
pub const NOT_RESOLVED: &str = "not resolved";

/// After an objection, `progress` is as it was.
pub fn transition(
    plan: &Plan,
    progress: &mut Progress,
    event: Event,
) -> Result<Vec<Effect>, Objection> {
    let has_ended = progress.ended;
    let mut next = Move {
        plan,
        progress,
        effects: Vec::new(),
    };
    match event {
        Event::Retry | Event::Resolve(..) | Event::Cancel if has_ended => {
            return Err(Objection::Ended);
        }
        Event::Advance => next.advance(),
        Event::Decided(id, decision) => next.decide(id, decision),
        Event::Reopened(item, phases) => next.reopen(item, phases),
        Event::Reply(call, outcome) => next.reply(call, outcome),
        Event::Locks(step) if has_ended => next.effects.push(Effect::Release(vec![step])),
        Event::Locks(step) => _ = next.progress.to_release.insert(step),
        Event::Timeout(id) => next.timeout(id),
        Event::Overdue if has_ended || next.may_turn_back().is_err() => {}
        Event::Overdue => next.turn_back(Why::Deadline),
        Event::Retry if next.progress.stuck().is_none() => return Err(Objection::NotStuck),
        Event::Retry => next.retry(|_, attempt| attempt.stuck.is_some()),
        Event::AskAgain => next.retry(|step, _| step.action.is_command()),
        Event::Resolve(call, outcome) => next.resolve(call, outcome)?,
        Event::Vouch(call) => {
            next.vouch(call, true)?;
            next.note(Some(call.id), RESOLVING, None);
        }
        Event::TurnDown(call, problem) => next.turn_down(call, problem),
        Event::Cancel => {
            next.may_turn_back()?;
            next.turn_back(Why::Cancelled);
        }
        Event::Parent(word) => next.hear_parent(word),
    }
    Ok(next.effects)
}

struct Move<'a> {
    plan: &'a Plan,
    progress: &'a mut Progress,
    effects: Vec<Effect>,
}

impl Move<'_> {
    fn phase(&self, id: StepId) -> Option<&Phase> {
        self.progress.phase(self.plan, id)
    }

    fn set(&mut self, id: StepId, phase: Phase) {
        if let Some(old) = self.progress.phase_mut(self.plan, id) {
            *old = phase;
        }
    }

    fn attempt(&mut self, id: StepId) -> Option<&mut Attempt> {
        match self.progress.phase_mut(self.plan, id)? {
            Phase::Open(attempt) => Some(attempt),
            _ => None,
        }
    }

    fn may_turn_back(&self) -> Result<(), Objection> {
        let mut steps = self.plan.steps.iter().zip(&self.progress.steps);
        if steps.any(|(step, phase)| {
            step.kind == Kind::Pivot && !matches!(phase, Phase::Ahead | Phase::Refused)
        }) {
            Err(Objection::PivotSent)
        } else if self.progress.has_told_parent_done() {
            Err(Objection::ParentDecides)
        } else {
            Ok(())
        }
    }

    /// Gives up the steps in flight. Their undos need not wait: the barrier stops a late step.
    fn turn_back(&mut self, why: Why) {
        if self.progress.undoing.is_some() {
            return;
        }
        let open = self.progress.open().into_iter();
        // The undo of such a step could be as wrong as leaving it, so it stays open for a person.
        let open = open.filter(|(_, attempt)| attempt.stuck != Some(Stuck::OutcomeUnknown));
        for (id, is_direct) in Vec::from_iter(open.map(|(id, attempt)| (id, attempt.is_direct))) {
            let has_not_run = is_direct && !self.progress.was_resolved_as_done(id);
            self.set(
                id,
                if has_not_run {
                    Phase::Ahead
                } else {
                    Phase::Unknown
                },
            );
            self.effects.push(Effect::Close(id));
        }
        self.note(None, "compensating", Some(why.to_string()));
        self.progress.undoing = Some(why);
        self.effects.push(Effect::Advance);
    }

    fn get_stuck(&mut self, id: StepId, stuck: Stuck, error: Option<String>) {
        if let Some(attempt) = self.attempt(id) {
            attempt.stuck = Some(stuck);
            attempt.error = error;
        }
        self.effects.push(Effect::Close(id));
    }

    fn settle(&mut self, id: StepId, phase: Phase, event: &'static str, detail: Option<String>) {
        self.set(id, phase);
        self.note(Some(id), event, detail);
        self.effects.extend([Effect::Close(id), Effect::Advance]);
    }

    fn note(&mut self, id: Option<StepId>, event: &'static str, detail: Option<String>) {
        self.effects.push(Effect::Note { id, event, detail });
    }
}
