//! The moves of the saga itself, of its parent, and of a person.

use super::{
    Explorer,
    shapes::Participant,
    world::{World, outcome},
};
use crate::saga::{
    plan::Action,
    progress::Call,
    transition::{Decision, Effect, Event, FromParent, Outcome, ToParent, transition},
};

const OPERATOR_COMMANDS: u8 = 2;

impl Explorer<'_> {
    /// One world for each way that the saga's closures can decide, or none if the event is not
    /// allowed.
    pub fn apply(&self, world: &World, event: Event) -> Vec<World> {
        let mut next = world.clone();
        next.advance_waits &= !matches!(event, Event::Advance);
        let Ok(effects) = transition(&self.shape.plan, &mut next.progress, event) else {
            self.require(next == *world, "an objection changes nothing", world);
            return Vec::new();
        };
        let mut follow_ups = Vec::from_iter(
            effects
                .into_iter()
                .map(|effect| self.perform(&mut next, effect)),
        );
        // As in `Moving`, steps are sent before any decision of the same move can turn the saga back.
        follow_ups.sort_by_key(|ways| match ways.first() {
            Some(FollowUp::Open(_)) => 0,
            Some(FollowUp::Event(Event::Reply(..))) => 2,
            _ => 1,
        });
        let mut worlds = vec![next];
        for events in follow_ups.into_iter().filter(|events| !events.is_empty()) {
            let each = |world: &World| {
                Vec::from_iter(events.iter().flat_map(|event| match event {
                    FollowUp::Event(event) => self.apply(world, event.clone()),
                    FollowUp::Open(call) => vec![self.open(world.clone(), *call)],
                }))
            };
            worlds = worlds.iter().flat_map(each).collect();
        }
        worlds
    }

    /// Returns what may follow from the effect, if anything does.
    fn perform(&self, world: &mut World, effect: Effect) -> Vec<FollowUp> {
        match effect {
            Effect::Advance => world.advance_waits = true,
            Effect::Begin(call) => {
                self.check_order(world, call);
                return self.ways_to_begin(call);
            }
            Effect::Repeat { call, .. } => return vec![FollowUp::Open(call)],
            Effect::Close(id) => world
                .steps
                .get_mut(&id)
                .into_iter()
                .for_each(|truth| truth.timer = false),
            Effect::Elapsed(call) => {
                // The inbox loses nothing, so this moves the saga on as surely as a timer does.
                world.truth(call.id).timer = true;
                world.replies.insert((call, true));
            }
            Effect::Retire(item, phases) => _ = world.retired.insert(item, phases),
            Effect::Reopen(item) => {
                let phases = world.retired.remove(&item).unwrap();
                return vec![FollowUp::Event(Event::Reopened(item, phases))];
            }
            Effect::Answer(answer) => self.answer_parent(world, answer),
            _ => {}
        }
        Vec::new()
    }

    fn ways_to_begin(&self, call: Call) -> Vec<FollowUp> {
        let (plan, choices) = (&self.shape.plan, &self.shape.choices[call.id.step]);
        let decided = |decision| FollowUp::Event(Event::Decided(call.id, decision));
        let mut ways = match plan.steps[call.id.step].action {
            Action::Refuse => vec![FollowUp::Event(Event::Reply(call, outcome(false)))],
            Action::Choose => plan
                .children(call.id.step)
                .map(Decision::Branch)
                .map(decided)
                .collect(),
            Action::ForEach => [0, choices.items].map(Decision::Items).map(decided).into(),
            Action::Repeat => vec![decided(Decision::Items(1))],
            Action::Until => [false, true].map(Decision::Until).map(decided).into(),
            _ => vec![FollowUp::Open(call)],
        };
        ways.extend((choices.may_skip && !call.undo).then(|| decided(Decision::Skip)));
        ways
    }

    /// Sends a step, or waits for it. A signal is a reply that is in the network from then on.
    fn open(&self, mut world: World, call: Call) -> World {
        let (plan, id) = (&self.shape.plan, call.id);
        world.truth(id).timer = true;
        let is_direct = world.progress.attempt(plan, id).unwrap().is_direct;
        if plan.steps[id.step].action.is_command() && !is_direct {
            world.commands.insert(call);
        }
        for taker in plan.children(id.step).chain([id.step]) {
            if matches!(plan.steps[taker].action, Action::Signal(_)) {
                world.replies.insert((
                    Call {
                        id: id.at(taker),
                        undo: false,
                        generation: 0,
                    },
                    true,
                ));
            }
        }
        world
    }

    fn answer_parent(&self, world: &mut World, answer: ToParent) {
        let is_true = match answer {
            ToParent::Done => self.is_all_done(world) && !world.parent.has_turned_back,
            _ => self.is_all_undone(world),
        };
        let parent = &mut world.parent;
        let is_awaited = match answer {
            ToParent::Undone => std::mem::take(&mut parent.awaits_undo),
            _ => !parent.heard_done && !parent.heard_refused,
        };
        parent.heard_done |= answer == ToParent::Done;
        parent.heard_refused |= matches!(answer, ToParent::Refused(_));
        self.require(
            is_true && is_awaited,
            "a child tells its parent the truth, once",
            world,
        );
    }

    pub fn at_orchestrator(&self, world: &World) -> Vec<World> {
        let timers = world.steps.iter().filter(|(_, truth)| truth.timer);
        let events = world
            .answers()
            .chain(timers.map(|(id, _)| Event::Timeout(*id)))
            .chain(self.shape.plan.deadline.map(|_| Event::Overdue))
            .chain(world.advance_waits.then_some(Event::Advance));
        let mut next = Vec::from_iter(events.flat_map(|event| self.apply(world, event)));
        next.extend(self.by_parent(world));
        if let Some(call) = world.resolving {
            let read = World {
                resolving: None,
                ..world.clone()
            };
            next.extend(self.apply(&read, Event::Resolve(call, Outcome::Ok)));
        }
        next
    }

    fn by_parent(&self, world: &World) -> Vec<World> {
        let parent = &world.parent;
        let mut next = Vec::new();
        if !self.shape.is_child
            || world.progress.ended
            || parent.has_completed
            || parent.has_turned_back
        {
            return next;
        }
        let completes = parent.heard_done.then_some(FromParent::Completed);
        for word in completes
            .into_iter()
            .chain([FromParent::Undo, FromParent::Compensated])
        {
            let mut told = world.clone();
            told.parent.has_completed = word == FromParent::Completed;
            told.parent.has_turned_back = word != FromParent::Completed;
            told.parent.awaits_undo = word == FromParent::Undo;
            next.extend(self.apply(&told, Event::Parent(word)));
        }
        next
    }

    /// A person tells the truth, and resolves a step only once it can no longer take effect by
    /// itself.
    pub fn by_person(&self, world: &World) -> Vec<World> {
        if world.operator_commands == OPERATOR_COMMANDS {
            return Vec::new();
        }
        let mut next = [Event::Retry, Event::Cancel]
            .map(|event| self.apply(world, event))
            .concat();
        for (id, attempt) in world.progress.open() {
            let call = Call::of(id, attempt);
            let resolve = |world: &World, outcome| self.apply(world, Event::Resolve(call, outcome));
            if !self.shape.plan.steps[id.step].action.is_command() {
                next.extend(
                    [true, false]
                        .into_iter()
                        .flat_map(|ok| resolve(world, outcome(ok))),
                );
                continue;
            } else if matches!(
                self.shape.choices[id.step].participant,
                Participant::External | Participant::Deferred | Participant::Child
            ) {
                continue;
            }
            let mut expired = world.clone();
            expired.commands.retain(|other| other.id != id);
            let is_done = world.steps[&id].in_force != call.undo;
            next.extend(resolve(&expired, outcome(is_done)));
            if !is_done && (attempt.stuck.is_some() || !call.undo) {
                // The person does the work by hand.
                expired.truth(id).in_force = !call.undo;
                next.extend(resolve(&expired, Outcome::Ok));
                if attempt.is_direct && !call.undo && !attempt.has_final_answer() {
                    expired.resolving = Some(call);
                    next.extend(self.apply(&expired, Event::Vouch(call)));
                }
            }
        }
        next.retain(|next| next != world);
        next.iter_mut().for_each(|next| next.operator_commands += 1);
        next
    }
}

enum FollowUp {
    Event(Event),
    Open(Call),
}
