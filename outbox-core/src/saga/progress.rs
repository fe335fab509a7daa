//! How far one saga has come.
//!
//! It has a phase for each step. A loop's phase holds the phases of its items that are in flight.
//! An item that has finished moves to a row of its own, so the size of this does not grow with the
//! number of items.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

use super::{
    path::{Indexes, ItemId, StepId},
    plan::{Plan, is_default},
};
use crate::inbox::CallId;

/// A saga's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its steps are under way.
    Running,
    /// Its undos are under way.
    Compensating,
    /// It waits for a person.
    Stuck,
    /// All of its steps took effect.
    Completed,
    /// None of its steps is in effect.
    Compensated,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

impl State {
    /// Whether the saga has ended.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Compensated)
    }

    /// The name that the database and the CLI use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Compensating => "compensating",
            Self::Stuck => "stuck",
            Self::Completed => "completed",
            Self::Compensated => "compensated",
        }
    }
}

/// Why a saga undid itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Why {
    /// A participant said no, or the saga's own `refuse` did.
    Refused {
        /// The step's path, such as `lines[3].reserve`.
        step: String,
        /// What the participant gave as its reason.
        reason: String,
    },
    /// A step ran out of retries, or its signal never came.
    GaveUp {
        /// The step's path.
        step: String,
    },
    /// A `repeat` reached its `at_most`.
    OutOfIterations {
        /// Its path.
        step: String,
    },
    /// The saga did not reach its pivot by its deadline.
    Deadline,
    /// A person or a program cancelled it.
    Cancelled,
    /// It is a child, and its parent saga is being undone.
    ParentTurnedBack,
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { step, reason } if reason.is_empty() => write!(f, "{step} was refused"),
            Self::Refused { step, reason } => write!(f, "{step} was refused: {reason}"),
            Self::GaveUp { step } => write!(f, "{step} did not succeed in time"),
            Self::OutOfIterations { step } => write!(f, "{step} ran out of iterations"),
            Self::ParentTurnedBack => f.write_str("its parent saga turned back"),
            Self::Deadline => f.write_str("the saga ran past its deadline"),
            Self::Cancelled => f.write_str("the saga was cancelled"),
        }
    }
}

/// A step or an undo that has begun, and has no outcome yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub undo: bool,
    /// Rises when a person retries a refusal.
    pub generation: u32,
    pub sends: u32,
    /// What the last send was answered, if it failed or was refused.
    pub error: Option<String>,
    /// An earlier send got no answer, so it may yet be running.
    pub unanswered: bool,
    pub stuck: Option<Stuck>,
    /// It is a local step whose writes commit with the saga's move. So it has had no effect yet,
    /// and needs no barrier.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_direct: bool,
}

impl Attempt {
    /// Whether it is stuck although its participant has answered for good.
    pub fn has_final_answer(&self) -> bool {
        matches!(self.stuck, Some(Stuck::Refused | Stuck::ResolvedByHand))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stuck {
    Refused,
    OutOfRetries,
    /// The undo was answered `ok`, but a person had resolved its step. The participant knows
    /// nothing of work done by hand, so its `ok` may mean "nothing to undo".
    ResolvedByHand,
    /// A direct step may have had its effect: it ended its own transaction, or a person resolved it
    /// with a reply that could not be used.
    OutcomeUnknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Ahead,
    Open(Attempt),
    Done,
    Skipped,
    /// It is known to have had no effect.
    Refused,
    /// It was given up, and may have had its effect.
    Unknown,
    Undone,
    Loop(Loop),
}

/// A `for_each` or a `repeat` that has begun.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Loop {
    /// How many items it has. For a `repeat`, how many iterations so far.
    pub count: u32,
    /// Items begin in order, so these are the first ones.
    pub begun: u32,
    /// The items in flight, forward or back. Each has a phase for each step inside the loop.
    pub live: BTreeMap<u32, Vec<Phase>>,
    pub is_done: bool,
    /// How many of those that began have had their turn to be undone. They are the last ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reopened: u32,
}

/// What a child saga owes its parent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AsChild {
    /// The parent may still undo it, so it must not complete.
    pub awaits_parent: bool,
    pub has_answered: bool,
    /// The parent's undo has come, and is answered when the child has been compensated.
    pub owes_undo_answer: bool,
}

/// What a person said had happened to a step.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Vouched {
    pub step: usize,
    #[serde(default, skip_serializing_if = "Indexes::is_empty")]
    pub indexes: Indexes,
    pub undo: bool,
    pub generation: u32,
    pub ok: bool,
    /// A reply has said the opposite, and has raised its alert.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub contradicted: bool,
}

impl Vouched {
    pub fn that(call: Call, ok: bool) -> Self {
        Self {
            step: call.id.step,
            indexes: call.id.indexes,
            undo: call.undo,
            generation: call.generation,
            ok,
            contradicted: false,
        }
    }

    pub fn call(&self) -> Call {
        Call {
            id: StepId {
                step: self.step,
                indexes: self.indexes,
            },
            undo: self.undo,
            generation: self.generation,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Progress {
    /// One for each step of the plan.
    pub steps: Vec<Phase>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undoing: Option<Why>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vouched: Vec<Vouched>,
    /// The steps whose services must be told when the saga ends.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub to_release: BTreeSet<usize>,
    /// The steps whose commands have chosen their service. Only their rows know where a release
    /// must go.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub routed: BTreeSet<usize>,
    pub ended: bool,
    /// How many items and iterations its loops have had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub items: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub as_child: Option<AsChild>,
}

impl Progress {
    pub fn new(plan: &Plan) -> Self {
        Self {
            steps: vec![Phase::Ahead; plan.steps.len()],
            undoing: None,
            vouched: Vec::new(),
            to_release: BTreeSet::new(),
            routed: BTreeSet::new(),
            ended: false,
            items: 0,
            as_child: None,
        }
    }

    /// `None` if the step's item is not in flight.
    pub fn phase(&self, plan: &Plan, id: StepId) -> Option<&Phase> {
        let (mut phases, mut first) = (&self.steps, 0);
        for ItemId { of_loop, index } in plan.items_around(id) {
            let Phase::Loop(state) = phases.get(of_loop.step - first)? else {
                return None;
            };
            (phases, first) = (state.live.get(&index)?, of_loop.step + 1);
        }
        phases.get(id.step - first)
    }

    pub fn phase_mut(&mut self, plan: &Plan, id: StepId) -> Option<&mut Phase> {
        let (mut phases, mut first) = (&mut self.steps, 0);
        for ItemId { of_loop, index } in plan.items_around(id) {
            let Phase::Loop(state) = phases.get_mut(of_loop.step - first)? else {
                return None;
            };
            (phases, first) = (state.live.get_mut(&index)?, of_loop.step + 1);
        }
        phases.get_mut(id.step - first)
    }

    /// The step's attempt, if it is open.
    pub fn attempt(&self, plan: &Plan, id: StepId) -> Option<&Attempt> {
        match self.phase(plan, id)? {
            Phase::Open(attempt) => Some(attempt),
            _ => None,
        }
    }

    /// The attempt, if it is this very call that is open.
    pub fn attempt_of(&self, plan: &Plan, call: Call) -> Option<&Attempt> {
        let attempt = self.attempt(plan, call.id)?;
        (Call::of(call.id, attempt) == call).then_some(attempt)
    }

    /// Whether a worker may run this call as a direct step. As with any late reply, a success frees
    /// a step that has run out of retries. But not once a person has said that they did its work.
    pub fn may_run_directly(&self, plan: &Plan, call: Call) -> bool {
        let may_run = |attempt: &Attempt| {
            attempt.is_direct && matches!(attempt.stuck, None | Some(Stuck::OutOfRetries))
        };
        self.attempt_of(plan, call).is_some_and(may_run) && !self.was_resolved_as_done(call.id)
    }

    /// In the order of the plan, and of each loop's items.
    pub fn open(&self) -> Vec<(StepId, &Attempt)> {
        fn find<'a>(phases: &'a [Phase], first: StepId, found: &mut Vec<(StepId, &'a Attempt)>) {
            for (step, phase) in (first.step..).zip(phases) {
                match phase {
                    Phase::Open(attempt) => found.push((first.at(step), attempt)),
                    Phase::Loop(state) => {
                        for (&index, phases) in &state.live {
                            let of_loop = first.at(step);
                            find(phases, ItemId { of_loop, index }.step(step + 1), found);
                        }
                    }
                    _ => {}
                }
            }
        }
        let mut found = Vec::new();
        find(&self.steps, StepId::FIRST, &mut found);
        found
    }

    pub fn stuck(&self) -> Option<(StepId, &Attempt)> {
        let mut open = self.open().into_iter();
        open.find(|(_, attempt)| attempt.stuck.is_some())
    }

    /// Whether a person, and not its participant, said that this step took effect.
    pub fn was_resolved_as_done(&self, id: StepId) -> bool {
        self.vouched
            .iter()
            .any(|vouched| vouched.call().id == id && !vouched.undo && vouched.ok)
    }

    /// The step that a person would ask about. `blamed` is the path of one whose closure has
    /// failed.
    pub fn current(&self, plan: &Plan, blamed: Option<&str>) -> Option<(StepId, &Attempt)> {
        let blamed = || {
            let id = plan.parse_path(blamed?)?;
            let race = plan.race_of(id.step).map(|race| id.at(race));
            [id].into_iter()
                .chain(race)
                .find_map(|id| Some((id, self.attempt(plan, id)?)))
        };
        self.stuck()
            .or_else(blamed)
            .or_else(|| self.open().first().copied())
    }

    pub fn has_told_parent_done(&self) -> bool {
        self.as_child
            .as_ref()
            .is_some_and(|child| child.has_answered)
            && self.undoing.is_none()
    }

    /// Whether it is a child whose steps are done, and whose parent has yet to end.
    pub fn waits_for_parent(&self) -> bool {
        self.has_told_parent_done()
            && self
                .as_child
                .as_ref()
                .is_some_and(|child| child.awaits_parent)
    }

    pub fn state(&self) -> State {
        match (self.ended, &self.undoing) {
            (true, None) => State::Completed,
            (true, Some(_)) => State::Compensated,
            _ if self.stuck().is_some() => State::Stuck,
            (false, None) => State::Running,
            (false, Some(_)) => State::Compensating,
        }
    }
}

/// One step or undo in one generation: what a correlation id names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Call {
    pub id: StepId,
    pub undo: bool,
    pub generation: u32,
}

impl Call {
    pub fn of(id: StepId, attempt: &Attempt) -> Self {
        Self {
            id,
            undo: attempt.undo,
            generation: attempt.generation,
        }
    }

    pub fn correlation_id(self, saga_id: &str, plan: &Plan) -> String {
        let path = plan.path(self.id);
        format!(
            "saga:{saga_id}:{path}:{}:{}",
            self.direction(),
            self.generation
        )
    }

    /// `None` if the plan has no such step.
    pub fn in_plan(call: &CallId, plan: &Plan) -> Option<Self> {
        Some(Self {
            id: plan.parse_path(&call.step)?,
            undo: call.direction != "do",
            generation: call.generation.unsigned_abs(),
        })
    }

    pub fn direction(self) -> &'static str {
        if self.undo { "undo" } else { "do" }
    }
}
