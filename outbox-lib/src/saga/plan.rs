//! A saga's plan: all of its definition that is data, and is stored by name and version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Where a step stands to the point of no return.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Undoable,
    Pivot,
    Forward,
}

/// What a step does. Commands and signals carry their message's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Command(String),
    Signal(String),
    Sleep,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    /// Steps of one stage run side by side.
    pub stage: usize,
    pub kind: Kind,
    pub action: Action,
    pub has_undo: bool,
    pub reads_reply: bool,
    pub timeout: Duration,
    pub retries: u16,
    /// The first wait after a `failed` reply. `None` follows the relay's setting.
    pub backoff: Option<Duration>,
    pub lock_wait: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    pub version: u16,
    pub steps: Vec<Step>,
    /// The time allowed to reach the pivot.
    pub deadline: Option<Duration>,
}

impl Step {
    pub fn new(name: &str, stage: usize, kind: Kind, action: Action) -> Self {
        Self {
            name: name.into(),
            stage,
            kind,
            action,
            has_undo: false,
            reads_reply: false,
            timeout: Duration::from_secs(30 * 60),
            retries: 3,
            backoff: None,
            lock_wait: None,
        }
    }

    /// How long its handler may wait for locks. It must answer before the step times out.
    pub fn lock_wait(&self) -> Duration {
        self.lock_wait.unwrap_or(Duration::from_secs(10).min(self.timeout / 2))
    }
}

impl Plan {
    pub fn step_named(&self, name: &str) -> Option<usize> {
        self.steps.iter().position(|step| step.name == name)
    }

    /// Whether sagas begun under one plan can go on under the other. Timings may differ.
    pub fn has_same_steps(&self, other: &Self) -> bool {
        fn shape(step: &Step) -> impl PartialEq {
            (&step.name, step.stage, step.kind, &step.action, step.has_undo)
        }
        self.steps.iter().map(shape).eq(other.steps.iter().map(shape))
    }
}
