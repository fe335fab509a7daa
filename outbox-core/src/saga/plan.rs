//! A saga's plan: all of its definition that is data, and is stored by name and version.
//!
//! A plan is a tree, kept as a list in which each block comes just before the steps inside it:
//!
//! ```text
//! 0  lines                 ForEach
//! 1  lines[].reserve       Command   parent 0
//! 2  payment               Choose
//! 3  payment.card          Branch    parent 2
//! 4  payment.card.charge   Command   parent 3
//! 5  payment.free          Branch    parent 2
//! 6  ship                  Command
//! ```

use std::{ops::Range, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::json;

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
    /// A command whose handler is a saga.
    Child(String),
    Signal(String),
    Sleep,
    /// Refuses the saga.
    Refuse,
    /// Runs one of the `Branch`es inside it.
    Choose,
    Branch,
    /// Runs the first of the `Signal`s and the `Sleep` inside it to come, and the steps inside
    /// that.
    FirstOf,
    ForEach,
    /// Its last step is an `Until`.
    Repeat,
    Until,
}

impl Action {
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Command(_) | Self::Child(_))
    }

    pub fn is_loop(&self) -> bool {
        matches!(self, Self::ForEach | Self::Repeat)
    }

    pub fn is_block(&self) -> bool {
        self.is_loop() || matches!(self, Self::Choose | Self::FirstOf)
    }

    /// Whether it begins and ends within one move, unless it gets stuck.
    pub fn is_decision(&self) -> bool {
        self.is_loop() || matches!(self, Self::Refuse | Self::Choose | Self::Until)
    }
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// With the names of the blocks around it, as in `lines[].reserve`.
    pub name: String,
    /// Steps of one stage run side by side.
    pub stage: usize,
    pub kind: Kind,
    pub action: Action,
    /// For a loop: whether any step inside it has one.
    pub has_undo: bool,
    pub reads_reply: bool,
    pub timeout: Duration,
    pub retries: u16,
    /// The first wait after a `failed` reply. `None` follows the relay's setting.
    pub backoff: Option<Duration>,
    pub lock_wait: Option<Duration>,
    /// The step that it is inside.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<usize>,
    /// For a `ForEach`, how many items run at once. For a `Repeat`, how many iterations it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limit: u32,
    /// It runs in a transaction of the orchestrator.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_local: bool,
    /// Silence uses no retries. Its command is only sent again, in case that or the reply was lost.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_patient: bool,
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
            parent: None,
            limit: 0,
            is_local: false,
            is_patient: false,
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

    /// The steps inside this one, at any depth.
    pub fn inside(&self, step: usize) -> Range<usize> {
        let later = self.steps.iter().skip(step + 1);
        let count = later.take_while(|other| other.parent >= Some(step)).count();
        step + 1..step + 1 + count
    }

    /// The steps directly inside this one.
    pub fn children(&self, step: usize) -> impl Iterator<Item = usize> {
        let inside = self.inside(step);
        inside.filter(move |other| self.steps[*other].parent == Some(step))
    }

    /// The steps that this one is inside, innermost first.
    pub fn around(&self, step: usize) -> impl Iterator<Item = usize> {
        let parent = |step: &usize| self.steps.get(*step)?.parent.filter(|parent| parent < step);
        std::iter::successors(parent(&step), parent)
    }

    /// Outermost first.
    pub fn loops_around(&self, step: usize) -> Vec<usize> {
        let is_loop = |other: &usize| self.steps[*other].action.is_loop();
        let mut loops = Vec::from_iter(self.around(step).filter(is_loop));
        loops.reverse();
        loops
    }

    /// The `FirstOf` that this step competes in, if it does.
    pub fn race_of(&self, step: usize) -> Option<usize> {
        let parent = self.around(step).next()?;
        (self.steps[parent].action == Action::FirstOf).then_some(parent)
    }

    /// The inbox name under which workers that have this plan run a local or external step.
    pub fn handler_name(&self, step: usize, undo: bool) -> String {
        let Self { name, version, .. } = self;
        let direction = if undo { ":undo" } else { "" };
        format!(
            "outbox.step:{name}:{version}:{}{direction}",
            self.steps[step].name
        )
    }

    /// What must stay the same for sagas that have begun to go on. Timings and limits may differ.
    pub fn shape(&self) -> String {
        let steps = self.steps.iter().map(|step| {
            let Step {
                name,
                stage,
                kind,
                action,
                has_undo,
                ..
            } = step;
            match step.parent {
                None => json!([name, stage, kind, action, has_undo]),
                Some(parent) => json!([name, stage, kind, action, has_undo, parent]),
            }
        });
        serde_json::Value::from_iter(steps).to_string()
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
