//! Finds what a saga does next, forward or back.
//!
//! The saga and each of its items are a sequence of steps. Going forward, a sequence begins its
//! first step that is still ahead. Going back, it undoes its last step that may have had an effect.
//!
//! A `choose` or a `first_of` needs nothing more, since deciding it skips the other branches. A
//! loop has a sequence for each item, and its own phases of the steps inside it stay unused.

use std::ops::Range;

use super::{Decision, Effect, Move, ToParent};
use crate::saga::{
    limits::{MOST_ITEMS, MOST_ITEMS_IN_ALL},
    path::{ItemId, StepId},
    plan::{Action, Kind},
    progress::{Attempt, Call, Loop, Phase, Stuck, Why},
};

impl Move<'_> {
    pub(super) fn advance(&mut self) {
        let whole = self.sequence(StepId::FIRST, 0..self.plan.steps.len());
        if self.progress.ended || !self.advance_sequence(&whole) {
            return;
        }
        self.answer_parent();
        if self.progress.waits_for_parent() {
            return;
        }
        self.progress.ended = true;
        let to_release = Vec::from_iter(self.progress.to_release.clone());
        self.effects
            .extend([Effect::Finish, Effect::Release(to_release)]);
        self.note(None, self.progress.state().as_str(), None);
    }

    fn answer_parent(&mut self) {
        let why = self.progress.undoing.as_ref().map(Why::to_string);
        let Some(child) = &mut self.progress.as_child else {
            return;
        };
        if child.owes_undo_answer {
            self.effects.push(Effect::Answer(ToParent::Undone));
        }
        if !std::mem::replace(&mut child.has_answered, true) {
            let answer = why.map_or(ToParent::Done, ToParent::Refused);
            self.effects.push(Effect::Answer(answer));
            self.note(None, "answered its parent", None);
        }
    }

    /// These steps, without those inside a loop among them. `member` gives their item.
    fn sequence(&self, member: StepId, mut steps: Range<usize>) -> Vec<StepId> {
        let mut sequence = Vec::new();
        while let Some(step) = steps.next() {
            sequence.push(member.at(step));
            if self.plan.steps[step].action.is_loop() {
                steps.start = self.plan.inside(step).end;
            }
        }
        sequence
    }

    /// Returns whether the sequence has nothing left to do.
    fn advance_sequence(&mut self, sequence: &[StepId]) -> bool {
        let is_open = |id: &StepId| matches!(self.phase(*id), Some(Phase::Open(_)));
        if sequence.iter().any(is_open) {
            false
        } else if self.progress.undoing.is_some() {
            sequence.iter().rev().all(|id| self.go_back(*id))
        } else {
            sequence.iter().all(|id| self.go_forward(*id, sequence))
        }
    }

    /// Returns whether the step is over.
    fn go_forward(&mut self, id: StepId, sequence: &[StepId]) -> bool {
        let steps = &self.plan.steps;
        match self.phase(id) {
            Some(Phase::Ahead) => {
                let stage = sequence
                    .iter()
                    .filter(|other| steps[other.step].stage == steps[id.step].stage);
                stage.for_each(|id| self.begin(*id, false, steps[id.step].is_local));
                false
            }
            Some(Phase::Loop(state)) if !state.is_done => self.run_items(id),
            _ => true,
        }
    }

    /// Returns whether the step has nothing left to undo.
    fn go_back(&mut self, id: StepId) -> bool {
        let step = &self.plan.steps[id.step];
        match self.phase(id) {
            Some(Phase::Loop(_)) => self.undo_items(id),
            Some(phase @ (Phase::Done | Phase::Unknown))
                if step.has_undo && step.action.is_command() =>
            {
                // In any other case only the barrier knows whether there is something to undo.
                let has_run = *phase == Phase::Done && !self.progress.was_resolved_as_done(id);
                self.begin(id, true, step.is_local && has_run);
                false
            }
            _ => true,
        }
    }

    fn begin(&mut self, id: StepId, undo: bool, is_direct: bool) {
        let attempt = Attempt {
            undo,
            sends: 1,
            is_direct,
            ..Attempt::default()
        };
        self.effects.push(Effect::Begin(Call::of(id, &attempt)));
        self.set(id, Phase::Open(attempt));
    }

    fn loop_state(&mut self, id: StepId) -> Option<&mut Loop> {
        match self.progress.phase_mut(self.plan, id)? {
            Phase::Loop(state) => Some(state),
            _ => None,
        }
    }

    fn at_once(&self, of_loop: StepId) -> usize {
        let step = &self.plan.steps[of_loop.step];
        match step.action {
            Action::ForEach => step.limit.max(1) as usize,
            _ => 1,
        }
    }

    /// Advances an item, and retires it if it has nothing left to do.
    fn advance_item(&mut self, item: ItemId) {
        let body = self.plan.inside(item.of_loop.step);
        let sequence = self.sequence(item.step(body.start), body);
        if !self.advance_sequence(&sequence) {
            return;
        }
        let repeats = self.plan.steps[item.of_loop.step].action == Action::Repeat
            && self.progress.undoing.is_none();
        if let Some(state) = self.loop_state(item.of_loop)
            && let Some(phases) = state.live.remove(&item.index)
        {
            // The last phase is that of the `Until`.
            let goes_again = repeats && phases.last() == Some(&Phase::Skipped);
            state.count += u32::from(goes_again);
            self.progress.items += u32::from(goes_again);
            self.effects.push(Effect::Retire(item, phases));
        }
    }

    fn advance_live_items(&mut self, of_loop: StepId) {
        let state = self.loop_state(of_loop);
        let live = Vec::from_iter(state.iter().flat_map(|state| state.live.keys().copied()));
        for index in live {
            self.advance_item(ItemId { of_loop, index });
        }
    }

    /// Returns whether all have finished.
    fn run_items(&mut self, of_loop: StepId) -> bool {
        self.advance_live_items(of_loop);
        let (at_once, body) = (self.at_once(of_loop), self.plan.inside(of_loop.step));
        while let Some(state) = self.loop_state(of_loop) {
            if state.begun < state.count && state.live.len() < at_once {
                let index = state.begun;
                state.begun += 1;
                state.live.insert(index, vec![Phase::Ahead; body.len()]);
                self.advance_item(ItemId { of_loop, index });
                continue;
            } else if !state.live.is_empty() {
                return false;
            }
            state.is_done = true;
            let count = state.count;
            if self.plan.steps[of_loop.step].reads_reply {
                self.effects.push(Effect::Fold(of_loop, count));
            }
            self.note(Some(of_loop), "ok", None);
            break;
        }
        true
    }

    /// Undoes those in flight, and then the others from the last one back. Returns whether all have
    /// been undone.
    fn undo_items(&mut self, of_loop: StepId) -> bool {
        self.advance_live_items(of_loop);
        let (at_once, has_undo) = (
            self.at_once(of_loop),
            self.plan.steps[of_loop.step].has_undo,
        );
        let Some(state) = self.loop_state(of_loop) else {
            return true;
        };
        while let Some(index) = state
            .begun
            .checked_sub(state.reopened + 1)
            .filter(|_| has_undo)
        {
            if state.live.contains_key(&index) {
                state.reopened += 1;
                continue;
            } else if state.live.len() < at_once {
                self.effects.push(Effect::Reopen(ItemId { of_loop, index }));
            }
            return false;
        }
        state.live.is_empty()
    }

    pub(super) fn reopen(&mut self, item: ItemId, phases: Vec<Phase>) {
        if let Some(state) = self.loop_state(item.of_loop)
            && state.begun.checked_sub(state.reopened + 1) == Some(item.index)
        {
            state.reopened += 1;
            state.live.insert(item.index, phases);
            self.effects.push(Effect::Advance);
        }
    }

    pub(super) fn decide(&mut self, id: StepId, decision: Decision) {
        if self.attempt(id).is_none() {
            return;
        }
        match decision {
            Decision::Skip => {
                self.skip(id);
                self.note(Some(id), "skipped", None);
            }
            Decision::Branch(branch) => {
                self.take_branch(id, branch);
                self.note(Some(id.at(branch)), "chosen", None);
            }
            Decision::Items(count) => self.enter_loop(id, count),
            Decision::Until(true) => self.set(id, Phase::Done),
            Decision::Until(false) => self.go_again(id),
        }
        self.effects.push(Effect::Advance);
    }

    fn skip(&mut self, id: StepId) {
        for step in id.step..self.plan.inside(id.step).end {
            self.set(id.at(step), Phase::Skipped);
        }
    }

    /// Ends a `choose` or a `first_of`. The steps inside the branch then come next.
    pub(super) fn take_branch(&mut self, block: StepId, branch: usize) {
        for other in self
            .plan
            .children(block.step)
            .filter(|other| *other != branch)
        {
            self.skip(block.at(other));
        }
        self.set(block, Phase::Done);
        self.set(block.at(branch), Phase::Done);
    }

    fn enter_loop(&mut self, id: StepId, count: u32) {
        let in_all = self.progress.items.saturating_add(count);
        if let Some(reason) = too_many_items(count, in_all) {
            let generation = self.attempt(id).map_or(0, |attempt| attempt.generation);
            return self.refuse(
                Call {
                    id,
                    undo: false,
                    generation,
                },
                reason,
            );
        }
        self.progress.items = in_all;
        self.set(
            id,
            Phase::Loop(Loop {
                count,
                ..Loop::default()
            }),
        );
        let is_for_each = self.plan.steps[id.step].action == Action::ForEach;
        self.note(
            Some(id),
            "began",
            is_for_each.then(|| format!("{count} item(s)")),
        );
    }

    /// An `Until` that is skipped makes its `repeat` go again. A person's retry gives as many
    /// iterations anew.
    fn go_again(&mut self, until: StepId) {
        let Some(ItemId { of_loop, index }) = self.plan.items_around(until).pop() else {
            return;
        };
        let repeat = &self.plan.steps[of_loop.step];
        let iterations = index + 1;
        let is_at_bound = match repeat.kind {
            Kind::Undoable => iterations >= repeat.limit,
            _ => iterations.is_multiple_of(repeat.limit),
        };
        if !is_at_bound && self.progress.items < MOST_ITEMS_IN_ALL {
            self.set(until, Phase::Skipped);
        } else if repeat.kind == Kind::Undoable {
            let step = self.plan.path(of_loop);
            self.turn_back(Why::OutOfIterations { step });
        } else {
            let error = format!("its condition is still false after {iterations} iteration(s)");
            self.get_stuck(until, Stuck::OutOfRetries, Some(error));
        }
    }
}

/// Why a loop cannot have `count` items, which would make `in_all` for its saga.
pub fn too_many_items(count: u32, in_all: u32) -> Option<String> {
    let (what, count, limit) = if count > MOST_ITEMS {
        ("it has", count, MOST_ITEMS)
    } else {
        ("the saga's loops have", in_all, MOST_ITEMS_IN_ALL)
    };
    (count > limit).then(|| {
        format!("{what} {count} items, over the limit of {limit}: split them among several sagas")
    })
}
