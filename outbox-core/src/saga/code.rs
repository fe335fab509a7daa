//! The closures of a saga that only compute, with their types erased.
//!
//! They take the saga's data as JSON.

use std::sync::Arc;

use super::plan::Plan;
use crate::Error;

pub type OnData<T> = Arc<dyn Fn(&str) -> Result<T, Error> + Send + Sync>;
/// Takes the data and a reply, and gives the new data.
pub type Absorb = Arc<dyn Fn(&str, &[u8]) -> Result<String, Error> + Send + Sync>;

/// How to make a step's command.
#[derive(Clone)]
pub struct CommandBuilder {
    /// `None` is the orchestrator itself.
    pub service: Option<&'static str>,
    pub name: String,
    pub content_type: &'static str,
    pub payload: OnData<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct StepCode {
    pub condition: Option<OnData<bool>>,
    pub command: Option<CommandBuilder>,
    pub undo: Option<CommandBuilder>,
    pub absorb: Option<Absorb>,
}

#[derive(Clone)]
pub struct Code {
    pub plan: Arc<Plan>,
    /// One for each step of the plan.
    pub steps: Vec<StepCode>,
    /// The first mistake in the definition. It is reported when the saga is first used.
    pub mistake: Option<String>,
}

impl Code {
    pub fn check(&self) -> Result<(), Error> {
        let impatient = self
            .plan
            .steps
            .iter()
            .find(|step| step.lock_wait.is_some_and(|wait| wait >= step.timeout));
        let impatient = impatient.map(|step| {
            format!(
                "the `lock_wait` of {:?} must be shorter than its timeout",
                step.name
            )
        });
        match self.mistake.clone().or(impatient).or(self
            .steps
            .is_empty()
            .then(|| "it has no steps: add one".into()))
        {
            Some(mistake) => Err(Error::Invalid(format!(
                "the saga {:?} is not well defined: {mistake}",
                self.plan.name
            ))),
            None => Ok(()),
        }
    }
}
