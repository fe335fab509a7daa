//! Explores the transition function and the barrier together, over every interleaving.
//!
//! The network keeps every message ever sent, and may deliver any of them at any time, or never.
//! That covers loss, duplication and reordering. Any command may be answered `failed`, any deadline
//! may pass, and any closure may decide either way. The bound: one retry for each step, and two
//! commands by a person.
//!
//! `shapes` has the plans, `world` a state and what must hold of it, `orchestrator` and
//! `participants` the moves from one state to the next, and `barrier` the real barrier.

mod barrier;
mod orchestrator;
mod participants;
mod shapes;
mod world;

use std::collections::{BTreeSet, HashSet};

use barrier::Barrier;
use shapes::Shape;
use world::{Truth, World};

use super::{
    path::StepId,
    plan::{Action, Kind},
    progress::{Call, Phase, State, Why},
};

type Aftermath = (StepId, Phase, Truth, BTreeSet<Call>, BTreeSet<(Call, bool)>);

struct Explorer<'a> {
    shape: &'a Shape,
    barrier: &'a mut Barrier,
    aftermaths: HashSet<Aftermath>,
}

impl Explorer<'_> {
    /// Returns the number of states.
    fn explore(&mut self) -> usize {
        let first = World::new(self.shape);
        let (mut seen, mut frontier) = (HashSet::from([first.clone()]), vec![first]);
        let mut states = Vec::new();
        while let Some(world) = frontier.pop() {
            self.check(&world);
            if !states.contains(&world.progress.state()) {
                states.push(world.progress.state());
            }
            let mut next = self.at_orchestrator(&world);
            next.extend(self.by_person(&world));
            for id in world.steps.keys() {
                next.extend(self.at_participant(&world, *id, world.progress.ended));
            }
            for next in next.into_iter().filter(|next| *next != world) {
                let next = self.simplify(next);
                if !seen.contains(&next) {
                    seen.insert(next.clone());
                    frontier.push(next);
                }
            }
        }
        let reaches_both_ends =
            states.contains(&State::Completed) && states.contains(&State::Compensated);
        assert!(reaches_both_ends, "{}", self.shape.text);
        seen.len()
    }

    /// Merges worlds that differ only in what can no longer matter.
    fn simplify(&mut self, mut world: World) -> World {
        let plan = &self.shape.plan;
        // Moves depend only on which steps were resolved as done, and only while they are open, or
        // their undo is still to come.
        let mut vouched = std::mem::take(&mut world.progress.vouched);
        vouched.retain(|said| {
            let matters = match world.phase(plan, said.call().id) {
                Some(Phase::Open(_)) => true,
                Some(Phase::Undone) => false,
                _ => plan.steps[said.step].has_undo,
            };
            !said.undo && said.ok && matters
        });
        vouched
            .iter_mut()
            .for_each(|said| said.contradicted = false);
        world.progress.vouched = vouched;
        // Only alerts and messages depend on these.
        world.progress.to_release.clear();
        world.progress.undoing = world.progress.undoing.map(|_| Why::Cancelled);
        for id in Vec::from_iter(world.steps.keys().copied()) {
            if let Some(Phase::Open(attempt)) = world.progress.phase_mut(plan, id) {
                attempt.unanswered = false;
                continue;
            }
            let step = &plan.steps[id.step];
            let in_force = match world.phase(plan, id) {
                // A signal whose sender was told `ok` is still read while the saga is undone.
                Some(Phase::Unknown) if step.action != Action::FirstOf => continue,
                _ if !step.action.is_command() => false,
                Some(Phase::Done) if step.kind != Kind::Undoable => true,
                Some(Phase::Undone | Phase::Refused | Phase::Ahead) => false,
                _ => continue,
            };
            let over = Truth {
                in_force,
                ..Truth::default()
            };
            let is_its = |call: &Call| self.owner_of(call.id) == id;
            if world.steps[&id] != over
                || world.replies.iter().any(|(call, _)| is_its(call))
                || world.commands.iter().any(is_its)
            {
                self.check_aftermath(&world, id, in_force);
                world.steps.insert(id, over);
                world.commands.retain(|call| self.owner_of(call.id) != id);
                world
                    .replies
                    .retain(|(call, _)| self.owner_of(call.id) != id);
            }
        }
        world
    }

    /// The step that waits for a message to this one. For a signal in a `first_of`, that is the
    /// race.
    fn owner_of(&self, id: StepId) -> StepId {
        let plan = &self.shape.plan;
        let race = plan
            .race_of(id.step)
            .filter(|_| plan.steps[id.step].action != Action::Sleep);
        race.map_or(id, |race| id.at(race))
    }

    /// A step is over for the saga. Whatever its stray messages still do must change nothing.
    fn check_aftermath(&mut self, world: &World, id: StepId, in_force: bool) {
        let mut alone = world.clone();
        alone.commands.retain(|call| self.owner_of(call.id) == id);
        alone
            .replies
            .retain(|(call, _)| self.owner_of(call.id) == id);
        let mut frontier = vec![alone];
        while let Some(world) = frontier.pop() {
            let truth = &world.steps[&id];
            let phase = world.phase(&self.shape.plan, id).cloned().unwrap();
            if !self.aftermaths.insert((
                id,
                phase,
                truth.clone(),
                world.commands.clone(),
                world.replies.clone(),
            )) {
                continue;
            }
            self.require(
                truth.in_force == in_force || self.is_undo_owed(truth),
                "a step that is over stays so",
                &world,
            );
            let mut moves = world
                .answers()
                .flat_map(|answer| self.apply(&world, answer));
            self.require(
                moves.all(|next| next == world),
                "a stray reply changes nothing",
                &world,
            );
            // The saga may end at any time now.
            frontier.extend(self.at_participant(&world, id, true));
        }
    }
}

fn explore(texts: impl IntoIterator<Item = String>) {
    let mut barrier = Barrier::new();
    let (mut plans, mut states) = (0, 0);
    for text in texts {
        let (shape, aftermaths) = (&Shape::parse(&text), HashSet::new());
        let count = Explorer {
            shape,
            barrier: &mut barrier,
            aftermaths,
        }
        .explore();
        println!("{count:>9} {text}");
        (plans, states) = (plans + 1, states + count);
    }
    println!(
        "{plans} plans, {states} states, {} states of the barrier",
        barrier.nodes.len()
    );
}

#[test]
fn no_interleaving_breaks_a_small_saga() {
    explore(
        (1..=2)
            .flat_map(shapes::lists)
            .chain(shapes::SMALL.map(String::from)),
    );
}

#[test]
#[ignore = "slow: docs/guarantees.md has the command"]
fn no_interleaving_breaks_a_larger_saga() {
    let trees = shapes::SMALL
        .iter()
        .chain(&shapes::LARGE)
        .map(|text| text.to_string());
    explore(trees.rev().chain((1..=4).flat_map(shapes::lists)));
}
