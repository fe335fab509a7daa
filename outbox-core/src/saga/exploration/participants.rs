//! The moves of whatever handles a step.

use super::{Explorer, barrier::Op, shapes::Participant, world::World};
use crate::saga::{
    path::StepId,
    progress::Call,
    transition::{Event, Outcome},
};

impl Explorer<'_> {
    /// With `has_ended`, the saga's release may come.
    pub fn at_participant(&mut self, world: &World, id: StepId, has_ended: bool) -> Vec<World> {
        let (truth, participant) = (&world.steps[&id], self.shape.choices[id.step].participant);
        let node = &self.barrier.nodes[truth.barrier];
        let (is_live, is_aging) = (node.live, participant == Participant::Aging);
        let calls = world.commands.iter().filter(|call| call.id == id);
        let mut ops =
            Vec::from_iter(calls.flat_map(|call| arrivals(*call, participant, truth.in_force)));
        let answer = |ok| Op::Answer {
            undo: false,
            generation: truth.deferred[0].unwrap_or(0),
            ok,
        };
        let is_deferred = participant == Participant::Deferred && truth.deferred[0].is_some();
        let possible = [
            (is_live, Op::Record { ok: true }),
            // The provider gives one answer for one key.
            (
                is_live && !truth.happened && !truth.zombie,
                Op::Record { ok: false },
            ),
            (is_live, Op::Vanish),
            (truth.zombie, Op::LateOk),
            (node.undo_owed, Op::UndoAgain),
            (is_deferred, answer(true)),
            (is_deferred && !truth.happened, answer(false)),
            (is_aging, Op::Prune),
            (
                has_ended && (is_aging || participant == Participant::External),
                Op::Release,
            ),
        ];
        ops.extend(
            possible
                .into_iter()
                .filter(|(is_possible, _)| *is_possible)
                .map(|(_, op)| op),
        );
        let mut next = Vec::from_iter(ops.into_iter().map(|op| self.at_barrier(world, id, op)));
        if (is_live || is_deferred && !truth.undo_ran) && !truth.happened {
            // The provider acts, and the participant has yet to hear of it.
            let mut acted = world.clone();
            (acted.truth(id).happened, acted.truth(id).in_force) = (true, true);
            next.push(acted);
        }
        match participant {
            Participant::Local => next.extend(self.run_directly(world, id)),
            Participant::Child => next.extend(self.end_child(world, id)),
            _ => {}
        }
        next
    }

    /// A direct step's effect commits with the saga's move. A refusal or a failure comes as a
    /// reply, which may be one of an earlier try.
    fn run_directly(&self, world: &World, id: StepId) -> Vec<World> {
        let attempt = world.progress.attempt(&self.shape.plan, id);
        let open = attempt
            .filter(|attempt| attempt.is_direct)
            .map(|attempt| Call::of(id, attempt));
        let mut next = Vec::new();
        for call in open.into_iter().chain([Call {
            id,
            undo: false,
            generation: 0,
        }]) {
            for no in [
                Outcome::Refused(String::new()),
                Outcome::Failed(String::new()),
            ] {
                next.extend(self.apply(world, Event::Reply(call, no)));
            }
        }
        if let Some(call) =
            open.filter(|call| world.progress.may_run_directly(&self.shape.plan, *call))
        {
            self.require(
                world.steps[&id].in_force == call.undo,
                "a direct step runs once, and its undo after it",
                world,
            );
            let mut done = world.clone();
            done.truth(id).in_force = !call.undo;
            next.extend(self.apply(&done, Event::Reply(call, Outcome::Ok)));
        }
        next
    }

    /// A child does its steps, or is compensated. It then gives every answer that it owes.
    fn end_child(&mut self, world: &World, id: StepId) -> Vec<World> {
        let [step, undo] = world.steps[&id].deferred;
        let answer = |undo, generation, ok| Op::Answer {
            undo,
            generation,
            ok,
        };
        let mut next = Vec::new();
        if let (Some(generation), None) = (step, undo) {
            next.push(self.at_barrier(world, id, answer(false, generation, true)));
        }
        if step.or(undo).is_some() {
            let mut undone = world.clone();
            (undone.truth(id).happened, undone.truth(id).in_force) = (false, false);
            let owed = [
                undo.map(|generation| answer(true, generation, true)),
                step.map(|generation| answer(false, generation, false)),
            ];
            next.push(
                owed.into_iter()
                    .flatten()
                    .fold(undone, |world, op| self.at_barrier(&world, id, op)),
            );
        }
        next
    }

    fn at_barrier(&mut self, world: &World, id: StepId, op: Op) -> World {
        let moved = self.barrier.step(world.steps[&id].barrier, op);
        let mut next = world.clone();
        next.truth(id).barrier = moved.to;
        if moved.ran {
            self.run(&mut next, id, op);
        }
        for (undo, generation, ok) in moved.replies {
            next.truth(id).undo_answered |= undo && ok;
            next.replies.insert((
                Call {
                    id,
                    undo,
                    generation,
                },
                ok,
            ));
        }
        next
    }

    /// The barrier has let it through.
    fn run(&self, world: &mut World, id: StepId, op: Op) {
        let participant = self.shape.choices[id.step].participant;
        let before = &world.steps[&id];
        let is_allowed = match op {
            Op::Handle { .. } | Op::Defer { .. } | Op::Open if before.is_released => false,
            Op::Handle { undo: false, .. } | Op::Defer { undo: false, .. } => {
                !before.happened
                    && !before.in_force
                    && !before.undo_answered
                    && before.deferred[0].is_none()
            }
            // An open step may have had its effect, so its undo cannot be skipped.
            Op::Handle { undo: true, .. } => {
                before.in_force
                    || matches!(participant, Participant::External | Participant::Deferred)
            }
            Op::Open => !before.undo_answered,
            Op::Expire { .. } => false,
            _ => true,
        };
        self.require(is_allowed, &format!("the barrier must stop {op:?}"), world);
        let truth = world.truth(id);
        match op {
            Op::Handle {
                undo: false, ok, ..
            } => (truth.happened, truth.in_force) = (ok, ok),
            Op::Handle { undo: true, ok, .. } => {
                truth.in_force &= !ok;
                truth.undo_ran |= ok && participant == Participant::Deferred;
            }
            Op::Defer { undo, generation } => {
                truth.deferred[usize::from(undo)] = Some(generation);
                if participant == Participant::Child {
                    (truth.happened, truth.in_force) = (true, true);
                }
            }
            Op::Answer { undo, ok, .. } => {
                truth.deferred[usize::from(undo)] = None;
                truth.in_force |= ok && !undo && !std::mem::replace(&mut truth.happened, true);
            }
            Op::Record { ok: true } | Op::LateOk => {
                truth.in_force |= !std::mem::replace(&mut truth.happened, true);
                truth.zombie &= op != Op::LateOk;
            }
            Op::Vanish => truth.zombie = true,
            Op::UndoAgain => truth.in_force = false,
            Op::Release => truth.is_released = true,
            Op::Open | Op::Record { ok: false } | Op::Expire { .. } | Op::Prune => {}
        }
    }
}

/// The ways that a command can arrive.
fn arrivals(
    Call {
        undo, generation, ..
    }: Call,
    participant: Participant,
    in_force: bool,
) -> Vec<Op> {
    let handle = |ok| Op::Handle {
        undo,
        generation,
        ok,
    };
    match participant {
        Participant::External if !undo => vec![Op::Open],
        Participant::Deferred if !undo => vec![Op::Defer { undo, generation }],
        Participant::Child if !undo || in_force => vec![Op::Defer { undo, generation }],
        Participant::Child => vec![handle(true)],
        Participant::Aging => vec![handle(true), handle(false), Op::Expire { undo, generation }],
        _ => vec![handle(true), handle(false)],
    }
}
