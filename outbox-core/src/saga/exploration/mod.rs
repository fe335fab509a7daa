//! Explores the transition function and the barrier together, over every interleaving.
//!
//! The network keeps every message ever sent, and may deliver any of them at any time, or never.
//! That covers loss, duplication and reordering. Any command may be answered `failed`, and any
//! deadline may pass. The bound: up to four steps, one retry each, and two commands by a person.

mod barrier;

use std::collections::{BTreeSet, HashSet};

use barrier::{Barrier, Op};

use super::{
    plan::{Action, Kind, Plan, Step},
    progress::{Call, Phase, Progress, State, Why},
    transition::{Effect, Event, Outcome, transition},
};

const OPERATOR_COMMANDS: u8 = 2;

/// What has really happened at one step's participant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Truth {
    barrier: usize,
    happened: bool,
    in_force: bool,
    undo_answered: bool,
    /// An external attempt has lost its claim, and may yet have its effect.
    zombie: bool,
    timer: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    progress: Progress,
    advance_waits: bool,
    commands: BTreeSet<Call>,
    /// Each is `ok`, or else `refused`.
    replies: BTreeSet<(Call, bool)>,
    steps: Vec<Truth>,
    operator_commands: u8,
}

type Aftermath = (usize, Phase, Truth, BTreeSet<Call>, BTreeSet<(Call, bool)>);

struct Explorer<'a> {
    plan: &'a Plan,
    /// Whether the first step's handler is external.
    external: bool,
    barrier: &'a mut Barrier,
    aftermaths: HashSet<Aftermath>,
}

impl Explorer<'_> {
    fn explore(&mut self) -> usize {
        let first = World {
            progress: Progress::new(self.plan),
            advance_waits: true,
            commands: BTreeSet::new(),
            replies: BTreeSet::new(),
            steps: vec![Truth::default(); self.plan.steps.len()],
            operator_commands: 0,
        };
        let (mut seen, mut frontier, mut endings) =
            (HashSet::from([first.clone()]), vec![first], HashSet::new());
        while let Some(world) = frontier.pop() {
            self.check(&world);
            endings.insert(world.progress.state().as_str());
            let mut next = self.at_orchestrator(&world);
            next.extend(self.by_person(&world));
            next.extend((0..world.steps.len()).flat_map(|step| self.at_participant(&world, step)));
            for next in next {
                let next = self.simplify(next);
                if !seen.contains(&next) {
                    seen.insert(next.clone());
                    frontier.push(next);
                }
            }
        }
        assert!(endings.contains("completed") && endings.contains("compensated"));
        seen.len()
    }

    /// Merges worlds that differ only in what can no longer matter.
    fn simplify(&mut self, mut world: World) -> World {
        // Moves depend only on which steps were resolved as done, and only until their undo is
        // over.
        let Progress { vouched, steps, .. } = &mut world.progress;
        vouched.retain(|said| {
            !said.undo
                && said.ok
                && self.plan.steps[said.step].has_undo
                && steps[said.step] != Phase::Undone
        });
        vouched
            .iter_mut()
            .for_each(|said| said.contradicted = false);
        // Only alerts and messages depend on these.
        world.progress.to_release.clear();
        world.progress.undoing = world.progress.undoing.map(|_| Why::Cancelled);
        for step in 0..world.steps.len() {
            let in_force = match &mut world.progress.steps[step] {
                Phase::Open(attempt) => {
                    attempt.unanswered = false;
                    continue;
                }
                Phase::Done if self.plan.steps[step].kind != Kind::Undoable => true,
                Phase::Undone | Phase::Refused => false,
                _ => continue,
            };
            self.check_aftermath(&world, step, in_force);
            world.steps[step] = Truth {
                in_force,
                ..Truth::default()
            };
            world.commands.retain(|call| call.step != step);
            world.replies.retain(|(call, _)| call.step != step);
        }
        world
    }

    /// A step is over for the saga. Whatever its stray messages still do must change nothing.
    fn check_aftermath(&mut self, world: &World, step: usize, in_force: bool) {
        let mut alone = world.clone();
        alone.commands.retain(|call| call.step == step);
        alone.replies.retain(|(call, _)| call.step == step);
        let mut frontier = vec![alone];
        while let Some(world) = frontier.pop() {
            let truth = &world.steps[step];
            let phase = world.progress.steps[step].clone();
            if !self.aftermaths.insert((
                step,
                phase,
                truth.clone(),
                world.commands.clone(),
                world.replies.clone(),
            )) {
                continue;
            }
            assert!(
                truth.in_force == in_force || self.barrier.nodes[truth.barrier].undo_owed,
                "{world:#?}"
            );
            assert!(
                self.replies(&world)
                    .all(|reply| self.apply(&world, reply).is_none()),
                "{world:#?}"
            );
            frontier.extend(self.at_participant(&world, step));
        }
    }

    fn check(&self, world: &World) {
        let owed = |truth: &Truth| self.barrier.nodes[truth.barrier].undo_owed;
        let holds = match world.progress.state() {
            State::Completed => world.steps.iter().all(|truth| truth.in_force),
            State::Compensated => world
                .steps
                .iter()
                .all(|truth| !truth.in_force || owed(truth)),
            State::Stuck => true,
            State::Running | State::Compensating => {
                world.advance_waits || world.steps.iter().any(|truth| truth.timer)
            }
        };
        assert!(holds, "{:?}\n{world:#?}", self.plan);
    }

    fn apply(&self, world: &World, event: Event) -> Option<World> {
        let (progress, effects) = transition(self.plan, &world.progress, event.clone()).ok()?;
        if effects.is_empty() && !matches!(event, Event::Advance) {
            return None;
        }
        let mut next = World {
            progress,
            ..world.clone()
        };
        next.advance_waits &= !matches!(event, Event::Advance);
        for effect in effects {
            match effect {
                Effect::Advance => next.advance_waits = true,
                Effect::Begin(call) | Effect::Repeat { call, .. } => {
                    next.commands.insert(call);
                    next.steps[call.step].timer = true;
                }
                Effect::Close(step) => next.steps[step].timer = false,
                _ => {}
            }
        }
        Some(next)
    }

    fn replies<'w>(&self, world: &'w World) -> impl Iterator<Item = Event> + use<'w> {
        let outcome = |ok| {
            if ok {
                Outcome::Ok
            } else {
                Outcome::Refused(String::new())
            }
        };
        let replies = world
            .replies
            .iter()
            .map(move |(call, ok)| Event::Reply(*call, outcome(*ok)));
        let failures = world
            .commands
            .iter()
            .map(|call| Event::Reply(*call, Outcome::Failed(String::new())));
        replies.chain(failures)
    }

    fn at_orchestrator(&self, world: &World) -> Vec<World> {
        let timeouts = (0..world.steps.len())
            .filter(|step| world.steps[*step].timer)
            .map(Event::Timeout);
        let events = self
            .replies(world)
            .chain(timeouts)
            .chain(world.advance_waits.then_some(Event::Advance));
        events
            .filter_map(|event| self.apply(world, event))
            .collect()
    }

    /// A person tells the truth, and resolves a step only once its command can no longer start.
    fn by_person(&self, world: &World) -> Vec<World> {
        if world.operator_commands == OPERATOR_COMMANDS {
            return Vec::new();
        }
        let mut next = Vec::from_iter(
            [Event::Retry, Event::Cancel]
                .into_iter()
                .filter_map(|event| self.apply(world, event)),
        );
        for (step, attempt) in world
            .progress
            .open()
            .filter(|(step, _)| !self.external || *step > 0)
        {
            let (call, mut expired) = (Call::of(step, attempt), world.clone());
            expired.commands.retain(|other| other.step != step);
            let is_done = world.steps[step].in_force != call.undo;
            next.extend(self.apply(
                &expired,
                Event::Resolve(
                    call,
                    if is_done {
                        Outcome::Ok
                    } else {
                        Outcome::Refused(String::new())
                    },
                ),
            ));
            if !is_done && (attempt.stuck.is_some() || !call.undo) {
                // The person does the work by hand.
                expired.steps[step].in_force = !call.undo;
                next.extend(self.apply(&expired, Event::Resolve(call, Outcome::Ok)));
            }
        }
        next.iter_mut().for_each(|next| next.operator_commands += 1);
        next
    }

    fn at_participant(&mut self, world: &World, step: usize) -> Vec<World> {
        let mut moves = Vec::new();
        for Call {
            undo, generation, ..
        } in world
            .commands
            .iter()
            .filter(|call| call.step == step)
            .copied()
        {
            if self.external && step == 0 && !undo {
                moves.push(Op::Open);
            } else {
                moves.extend([true, false].map(|ok| Op::Handle {
                    undo,
                    generation,
                    ok,
                }));
            }
        }
        let (truth, node) = (
            &world.steps[step],
            &self.barrier.nodes[world.steps[step].barrier],
        );
        let possible = [
            (node.live, Op::Record { ok: true }),
            // The provider gives one answer for one key.
            (
                node.live && !truth.happened && !truth.zombie,
                Op::Record { ok: false },
            ),
            (node.live, Op::Vanish),
            (truth.zombie, Op::LateOk),
            (node.undo_owed, Op::UndoAgain),
        ];
        moves.extend(
            possible
                .into_iter()
                .filter(|(possible, _)| *possible)
                .map(|(_, op)| op),
        );
        let mut next = Vec::from_iter(moves.into_iter().map(|op| self.perform(world, step, op)));
        if self.barrier.nodes[truth.barrier].live && !truth.happened {
            // The provider acts, and the attempt has yet to hear of it.
            let mut acted = world.clone();
            (acted.steps[step].happened, acted.steps[step].in_force) = (true, true);
            next.push(acted);
        }
        next
    }

    fn perform(&mut self, world: &World, step: usize, op: Op) -> World {
        let moved = self.barrier.step(world.steps[step].barrier, op);
        let mut next = world.clone();
        let truth = &mut next.steps[step];
        truth.barrier = moved.to;
        match op {
            _ if !moved.ran => {}
            Op::Handle {
                undo: false, ok, ..
            } => {
                assert!(
                    !truth.happened && !truth.in_force && !truth.undo_answered,
                    "a step runs twice, or after its undo: {world:#?}"
                );
                (truth.happened, truth.in_force) = (ok, ok);
            }
            Op::Handle { undo: true, ok, .. } => {
                assert!(
                    truth.in_force || self.external && step == 0,
                    "an undo runs with nothing to undo: {world:#?}"
                );
                truth.in_force &= !ok;
            }
            Op::Open => assert!(
                !truth.undo_answered,
                "a step begins after its undo: {world:#?}"
            ),
            Op::Record { ok: true } | Op::LateOk => {
                truth.in_force |= !std::mem::replace(&mut truth.happened, true);
                truth.zombie &= op != Op::LateOk;
            }
            Op::Record { ok: false } => {}
            Op::Vanish => truth.zombie = true,
            Op::UndoAgain => truth.in_force = false,
        }
        for (undo, generation, ok) in moved.replies {
            truth.undo_answered |= undo && ok;
            next.replies.insert((
                Call {
                    step,
                    undo,
                    generation,
                },
                ok,
            ));
        }
        next
    }
}

/// With the pivot anywhere or nowhere, and with no group or any one run of steps as a group. Among
/// four steps, a group has two.
fn plans(length: usize) -> Vec<Plan> {
    let groups = (0..length).flat_map(|first| (first + 1..length).map(move |last| first..last + 1));
    let groups = groups.filter(|group| length < 4 || group.len() == 2);
    let shapes = groups
        .chain(std::iter::once(length..length))
        .flat_map(|group| (0..=length).map(move |pivot| (group.clone(), pivot)));
    let plans = shapes
        .filter(|(group, pivot)| !group.contains(pivot))
        .map(|(group, pivot)| {
            let steps = (0..length).map(|index| {
                let kind = if index < pivot {
                    Kind::Undoable
                } else if index == pivot {
                    Kind::Pivot
                } else {
                    Kind::Forward
                };
                let stage = if group.contains(&index) {
                    group.start
                } else {
                    index
                };
                Step {
                    has_undo: index < pivot,
                    retries: 1,
                    ..Step::new(&index.to_string(), stage, kind, Action::Command("c".into()))
                }
            });
            Plan {
                name: "p".into(),
                version: 1,
                steps: steps.collect(),
                deadline: None,
            }
        });
    plans.collect()
}

fn explore(lengths: std::ops::RangeInclusive<usize>) {
    let mut barrier = Barrier::new();
    let (mut explored, mut worlds) = (0, 0);
    for plan in lengths.flat_map(plans) {
        for external in [false, true]
            .into_iter()
            .filter(|external| !external || plan.steps[0].has_undo)
        {
            worlds += Explorer {
                plan: &plan,
                external,
                barrier: &mut barrier,
                aftermaths: HashSet::new(),
            }
            .explore();
            explored += 1;
        }
    }
    println!(
        "{explored} plans, {worlds} states, {} states of the barrier",
        barrier.nodes.len()
    );
}

#[test]
fn no_interleaving_breaks_a_saga_of_up_to_three_steps() {
    explore(1..=3);
}

#[test]
#[ignore = "slow: ./dev test --lib -- --ignored --nocapture"]
fn no_interleaving_breaks_a_saga_of_up_to_four_steps() {
    explore(1..=4);
}
