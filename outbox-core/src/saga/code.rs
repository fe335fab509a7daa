//! The closures of a saga that only compute, with their types erased.

use std::sync::Arc;

use super::{
    data::{Cache, Stored, UnknownFields},
    limits::{LONGEST_PATH, MOST_AT_ONCE, MOST_NESTED_BLOCKS, MOST_NESTED_LOOPS},
    plan::{Action, Plan},
};
use crate::Error;

/// What a step's closures see, as JSON.
#[derive(Clone)]
pub struct Input {
    pub data: Arc<Stored>,
    /// The item of the innermost `for_each` around the step.
    pub item: Option<String>,
}

impl Input {
    /// What the step's `on_reply` changes: the item, or else the saga's data.
    pub fn value(&self) -> &str {
        self.item.as_deref().unwrap_or(self.data.text())
    }
}

pub type OnInput<T> = Arc<dyn Fn(&Input) -> Result<T, Error> + Send + Sync>;
/// Takes the data or the item, and a reply. Gives the new data or item.
pub type Absorb = Arc<dyn Fn(&str, &[u8]) -> Result<String, Error> + Send + Sync>;
/// Tries to decode some JSON as the type that the closures take.
pub type Decodes = fn(&str) -> Result<(), Error>;

/// How to make a step's command.
#[derive(Clone)]
pub struct CommandBuilder {
    /// Where it goes, unless it chooses. `None` is the orchestrator itself.
    pub service: Option<&'static str>,
    pub name: String,
    pub content_type: &'static str,
    pub build: OnInput<Built>,
}

#[derive(Default)]
pub struct Built {
    pub payload: Vec<u8>,
    /// The service that it has chosen, in place of the usual one.
    pub destination: Option<String>,
}

#[derive(Clone)]
pub struct ItemsCode {
    pub list: OnInput<Vec<String>>,
    pub decodes: Decodes,
    /// It takes all items, as a JSON array.
    pub unknown_fields: fn(&str) -> Result<UnknownFields, Error>,
}

#[derive(Clone, Default)]
pub struct StepCode {
    /// That of `only_if`, of a branch, or of an `Until`.
    pub condition: Option<OnInput<bool>>,
    pub command: Option<CommandBuilder>,
    pub undo: Option<CommandBuilder>,
    pub absorb: Option<Absorb>,
    /// For a `ForEach`.
    pub items: Option<ItemsCode>,
    /// For a `Refuse`.
    pub reason: String,
}

#[derive(Clone)]
pub struct Code {
    pub plan: Arc<Plan>,
    /// One for each step of the plan.
    pub steps: Vec<StepCode>,
    pub data_decodes: Decodes,
    /// Makes a child saga's reply to its parent.
    pub reply: Option<OnInput<Vec<u8>>>,
    pub cache: Arc<Cache>,
    /// The first mistake in the definition. It is reported when the saga is first used.
    pub mistake: Option<String>,
}

impl Code {
    pub fn check(&self) -> Result<(), Error> {
        let in_steps = || (0..self.steps.len()).find_map(|step| mistake_in(&self.plan, step));
        let is_empty = || {
            self.steps
                .is_empty()
                .then(|| "it has no steps: add one".into())
        };
        match self.mistake.clone().or_else(in_steps).or_else(is_empty) {
            Some(mistake) => Err(Error::Invalid(format!(
                "the saga {:?} is not well defined: {mistake}",
                self.plan.name
            ))),
            None => Ok(()),
        }
    }
}

fn mistake_in(plan: &Plan, index: usize) -> Option<String> {
    /// More than any item's or iteration's number has.
    const DIGITS: usize = 6;
    let step = &plan.steps[index];
    let around = || plan.around(index).map(|other| &plan.steps[other]);
    let loops = around().filter(|other| other.action.is_loop()).count();
    let for_eaches = around().filter(|other| other.action == Action::ForEach);
    let at_once = for_eaches.fold(1_u32, |all, other| all.saturating_mul(other.limit));
    let problem = if step.lock_wait.is_some_and(|wait| wait >= step.timeout) {
        return Some(format!(
            "the `lock_wait` of {:?} must be shorter than its timeout",
            step.name
        ));
    } else if loops > MOST_NESTED_LOOPS {
        format!("is inside more than {MOST_NESTED_LOOPS} loops: move some into a child saga")
    } else if around().filter(|other| other.action.is_block()).count() > MOST_NESTED_BLOCKS {
        format!("is inside more than {MOST_NESTED_BLOCKS} blocks: move some into a child saga")
    } else if at_once > MOST_AT_ONCE {
        format!(
            "could run {at_once} times at once, over the limit of {MOST_AT_ONCE}: lower `at_once`"
        )
    } else if step.name.len() + loops * DIGITS > LONGEST_PATH {
        format!("has a path of more than {LONGEST_PATH} bytes: shorten the names in it")
    } else {
        return None;
    };
    Some(format!("the step {:?} {problem}", step.name))
}
