//! One state of a saga, its participants and the network, and what must hold of it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Explorer, shapes::Shape};
use crate::saga::{
    path::{ItemId, StepId},
    plan::{Action, Plan},
    progress::{AsChild, Call, Phase, Progress, State},
    transition::{Event, Outcome},
};

/// What has really happened to one run of a step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Truth {
    pub barrier: usize,
    pub happened: bool,
    pub in_force: bool,
    pub undo_ran: bool,
    pub undo_answered: bool,
    /// An external attempt has lost its claim, and may yet have its effect.
    pub zombie: bool,
    /// The generations of the step and of its undo whose answers have been deferred.
    pub deferred: [Option<u32>; 2],
    pub is_released: bool,
    pub timer: bool,
}

/// What a child saga and its parent have told each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Parent {
    pub heard_done: bool,
    pub heard_refused: bool,
    pub has_completed: bool,
    pub has_turned_back: bool,
    pub awaits_undo: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub progress: Progress,
    pub retired: BTreeMap<ItemId, Vec<Phase>>,
    pub advance_waits: bool,
    pub commands: BTreeSet<Call>,
    /// Replies and signals. Each is `ok`, or else `refused`.
    pub replies: BTreeSet<(Call, bool)>,
    /// The steps that have begun.
    pub steps: BTreeMap<StepId, Truth>,
    pub parent: Parent,
    /// A resolution whose reply waits for a worker.
    pub resolving: Option<Call>,
    pub operator_commands: u8,
}

pub fn outcome(ok: bool) -> Outcome {
    if ok {
        Outcome::Ok
    } else {
        Outcome::Refused(String::new())
    }
}

impl World {
    pub fn new(shape: &Shape) -> Self {
        let as_child = shape.is_child.then(|| AsChild {
            awaits_parent: true,
            ..AsChild::default()
        });
        Self {
            progress: Progress {
                as_child,
                ..Progress::new(&shape.plan)
            },
            retired: BTreeMap::new(),
            advance_waits: true,
            commands: BTreeSet::new(),
            replies: BTreeSet::new(),
            steps: BTreeMap::new(),
            parent: Parent::default(),
            resolving: None,
            operator_commands: 0,
        }
    }

    pub fn truth(&mut self, id: StepId) -> &mut Truth {
        self.steps.entry(id).or_default()
    }

    /// Also for a step whose item is not in flight.
    pub fn phase(&self, plan: &Plan, id: StepId) -> Option<&Phase> {
        self.progress.phase(plan, id).or_else(|| {
            let item = plan.items_around(id).pop()?;
            self.retired
                .get(&item)?
                .get(id.step - item.of_loop.step - 1)
        })
    }

    /// All that the network can deliver to the saga.
    pub fn answers(&self) -> impl Iterator<Item = Event> {
        let replies = self
            .replies
            .iter()
            .map(|(call, ok)| Event::Reply(*call, outcome(*ok)));
        replies.chain(
            self.commands
                .iter()
                .map(|call| Event::Reply(*call, Outcome::Failed(String::new()))),
        )
    }
}

impl Explorer<'_> {
    #[track_caller]
    pub fn require(&self, holds: bool, rule: &str, world: &World) {
        assert!(
            holds,
            "in `{}`, this is broken: {rule}\n{world:#?}",
            self.shape.text
        );
    }

    pub fn is_undo_owed(&self, truth: &Truth) -> bool {
        self.barrier.nodes[truth.barrier].undo_owed
    }

    pub fn is_all_undone(&self, world: &World) -> bool {
        world
            .steps
            .values()
            .all(|truth| !truth.in_force || self.is_undo_owed(truth))
    }

    pub fn is_all_done(&self, world: &World) -> bool {
        self.is_done(world, StepId::FIRST, None)
    }

    /// Whether each step directly inside `block` has run, or was skipped and never began.
    fn is_done(&self, world: &World, member: StepId, block: Option<usize>) -> bool {
        let plan = &self.shape.plan;
        let steps = (0..plan.steps.len()).filter(|step| plan.steps[*step].parent == block);
        let ids = Vec::from_iter(steps.map(|step| member.at(step)));
        let is_choice = block.is_some_and(|block| {
            matches!(plan.steps[block].action, Action::Choose | Action::FirstOf)
        });
        let taken = ids
            .iter()
            .filter(|id| world.phase(plan, **id) != Some(&Phase::Skipped));
        if is_choice && taken.count() != 1 {
            return false;
        }
        ids.into_iter().all(
            |id| match (world.phase(plan, id), &plan.steps[id.step].action) {
                (Some(Phase::Done), action) if action.is_command() => world.steps[&id].in_force,
                (Some(Phase::Done), _) => self.is_done(world, id, Some(id.step)),
                (Some(Phase::Skipped), Action::Until) => true,
                (Some(Phase::Skipped), _) => {
                    let is_inside = |other: &StepId| {
                        other.indexes.starts_with(&id.indexes)
                            && (id.step..plan.inside(id.step).end).contains(&other.step)
                    };
                    (is_choice || self.shape.choices[id.step].may_skip)
                        && !world.steps.keys().any(is_inside)
                }
                (Some(Phase::Loop(state)), _) => {
                    let mut items = (0..state.count).map(|index| ItemId { of_loop: id, index });
                    items.all(|item| self.is_done(world, item.step(id.step), Some(id.step)))
                }
                _ => false,
            },
        )
    }

    pub fn check(&self, world: &World) {
        let (progress, parent, is_child) = (&world.progress, &world.parent, self.shape.is_child);
        match progress.state() {
            State::Completed => {
                self.require(
                    self.is_all_done(world),
                    "a completed saga has done all",
                    world,
                );
                self.require(
                    !is_child || parent.has_completed,
                    "a child completes after its parent",
                    world,
                );
            }
            State::Compensated => {
                self.require(
                    self.is_all_undone(world),
                    "a compensated saga has nothing in force",
                    world,
                );
                let has_answered =
                    parent.heard_refused || parent.heard_done && parent.has_turned_back;
                self.require(
                    !is_child || has_answered && !parent.awaits_undo,
                    "a child's parent hears of its end",
                    world,
                );
            }
            State::Stuck => {}
            State::Running | State::Compensating => {
                let waits_for_parent =
                    parent.heard_done && !parent.has_completed && !parent.has_turned_back;
                let has_timer = world.steps.values().any(|truth| truth.timer);
                self.require(
                    world.advance_waits || has_timer || waits_for_parent,
                    "something moves it on",
                    world,
                );
            }
        }
        let open = progress.open().into_iter();
        let items = BTreeSet::from_iter(open.flat_map(|(id, _)| self.shape.plan.items_around(id)));
        for ItemId { of_loop, .. } in &items {
            let at_once = items
                .iter()
                .filter(|other| other.of_loop == *of_loop)
                .count();
            self.require(
                at_once <= self.at_once(of_loop.step),
                "few items run at once",
                world,
            );
        }
    }

    fn at_once(&self, of_loop: usize) -> usize {
        let step = &self.shape.plan.steps[of_loop];
        if step.action == Action::ForEach {
            step.limit as usize
        } else {
            1
        }
    }

    /// Whether one step is over before the other begins.
    fn precedes(&self, one: StepId, other: StepId) -> bool {
        let plan = &self.shape.plan;
        for (a, b) in plan
            .items_around(one)
            .into_iter()
            .zip(plan.items_around(other))
        {
            if a.of_loop == b.of_loop && a.index != b.index {
                return a.index < b.index && self.at_once(a.of_loop.step) == 1;
            }
        }
        plan.steps[one.step].stage < plan.steps[other.step].stage
    }

    /// Steps run in their order, and are undone in reverse.
    pub fn check_order(&self, world: &World, call: Call) {
        self.require(
            call.undo == world.progress.undoing.is_some(),
            "a saga goes one way at a time",
            world,
        );
        let commands = world
            .steps
            .iter()
            .filter(|(id, _)| self.shape.plan.steps[id.step].action.is_command());
        for (id, truth) in commands {
            if call.undo && self.precedes(call.id, *id) {
                self.require(
                    !truth.in_force || self.is_undo_owed(truth),
                    "later steps are undone first",
                    world,
                );
            } else if !call.undo && self.precedes(*id, call.id) {
                self.require(truth.in_force, "earlier steps are done first", world);
            }
        }
    }
}
