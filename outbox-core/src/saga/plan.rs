//! A saga's plan: all of its definition that is data, and is stored by name and version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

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

    /// Why a person cannot resolve this step as `ok` without giving its reply, if they cannot.
    pub fn missing_reply(&self, has_reply: bool) -> Option<String> {
        (self.reads_reply && !has_reply).then(|| {
            format!(
                "{} needs its reply: give it as JSON, as in `--ok '{{…}}'`",
                self.name
            )
        })
    }

    /// How long its handler may wait for locks. It must answer before the step times out.
    pub fn lock_wait(&self) -> Duration {
        self.lock_wait
            .unwrap_or(Duration::from_secs(10).min(self.timeout / 2))
    }
}

impl Plan {
    pub fn step_named(&self, name: &str) -> Option<usize> {
        self.steps.iter().position(|step| step.name == name)
    }

    /// What must stay the same for sagas that have begun to go on. Timings may differ.
    pub fn shape(&self) -> String {
        let steps = self.steps.iter().map(|step| {
            (
                &step.name,
                step.stage,
                step.kind,
                &step.action,
                step.has_undo,
            )
        });
        serde_json::to_string(&Vec::from_iter(steps)).unwrap_or_default()
    }

    pub fn differs_from_stored(&self) -> Error {
        let Self { name, version, .. } = self;
        Error::Invalid(format!(
            "the steps of the saga {name:?} differ from its stored version {version}: \
             give the new steps \
             `.version({})`, and keep the old definition in the worker until its sagas have ended",
            u32::from(*version) + 1
        ))
    }
}
