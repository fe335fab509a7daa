//! How far one saga has come.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use super::plan::Plan;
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
    /// A participant said no.
    Refused {
        /// The step's name.
        step: String,
        /// What the participant gave as its reason.
        reason: String,
    },
    /// A step ran out of retries, or its signal never came.
    GaveUp {
        /// The step's name.
        step: String,
    },
    /// The saga did not reach its pivot by its deadline.
    Deadline,
    /// A person or a program cancelled it.
    Cancelled,
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { step, reason } if reason.is_empty() => write!(f, "{step} was refused"),
            Self::Refused { step, reason } => write!(f, "{step} was refused: {reason}"),
            Self::GaveUp { step } => write!(f, "{step} did not succeed in time"),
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
}

/// What a person said had happened to a step.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Vouched {
    pub step: usize,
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
            step: call.step,
            undo: call.undo,
            generation: call.generation,
            ok,
            contradicted: false,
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
    pub ended: bool,
}

impl Progress {
    pub fn new(plan: &Plan) -> Self {
        Self {
            steps: vec![Phase::Ahead; plan.steps.len()],
            undoing: None,
            vouched: Vec::new(),
            to_release: BTreeSet::new(),
            ended: false,
        }
    }

    pub fn open(&self) -> impl Iterator<Item = (usize, &Attempt)> {
        self.steps
            .iter()
            .enumerate()
            .filter_map(|(step, phase)| match phase {
                Phase::Open(attempt) => Some((step, attempt)),
                _ => None,
            })
    }

    pub fn stuck(&self) -> Option<(usize, &Attempt)> {
        self.open().find(|(_, attempt)| attempt.stuck.is_some())
    }

    /// Whether a person, and not its participant, said that this step took effect.
    pub fn was_resolved_as_done(&self, step: usize) -> bool {
        self.vouched
            .iter()
            .any(|vouched| vouched.step == step && !vouched.undo && vouched.ok)
    }

    /// The step that a person would ask about.
    pub fn current(&self) -> Option<(usize, &Attempt)> {
        self.stuck().or_else(|| self.open().next())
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    pub step: usize,
    pub undo: bool,
    pub generation: u32,
}

impl Call {
    pub fn of(step: usize, attempt: &Attempt) -> Self {
        Self {
            step,
            undo: attempt.undo,
            generation: attempt.generation,
        }
    }

    pub fn correlation_id(self, saga_id: &str, plan: &Plan) -> String {
        format!(
            "saga:{saga_id}:{}:{}:{}",
            plan.steps[self.step].name,
            self.direction(),
            self.generation
        )
    }

    /// `None` if the plan has no such step.
    pub fn in_plan(call: &CallId, plan: &Plan) -> Option<Self> {
        let (step, generation) = (plan.step_named(&call.step)?, call.generation.unsigned_abs());
        Some(Self {
            step,
            undo: call.direction != "do",
            generation,
        })
    }

    pub fn direction(self) -> &'static str {
        if self.undo { "undo" } else { "do" }
    }
}
