//! A saga's closures, with their types erased. They take the saga's data as JSON.

use std::sync::Arc;

use diesel::PgConnection;

use super::{
    plan::Plan,
    progress::{Progress, Why},
};
use crate::{Error, worker::handler::Handler};

pub type OnData<T> = Arc<dyn Fn(&str) -> Result<T, Error> + Send + Sync>;
/// Takes the data and a reply, and gives the new data.
pub type Absorb = Arc<dyn Fn(&str, &[u8]) -> Result<String, Error> + Send + Sync>;
pub type Hook<Extra> = Arc<dyn Fn(&mut PgConnection, &str, &Extra) -> Result<(), Error> + Send + Sync>;

type Ending<'a> = dyn Fn(&mut PgConnection, &str) -> Result<(), Error> + 'a;

/// How to make a step's command.
#[derive(Clone)]
pub struct Builder {
    /// `None` is the orchestrator itself.
    pub service: Option<&'static str>,
    pub name: String,
    pub content_type: &'static str,
    pub payload: OnData<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct StepCode {
    pub condition: Option<OnData<bool>>,
    pub command: Option<Builder>,
    pub undo: Option<Builder>,
    pub absorb: Option<Absorb>,
}

#[derive(Clone)]
pub struct Code {
    pub plan: Arc<Plan>,
    /// One for each step of the plan.
    pub steps: Vec<StepCode>,
    pub on_completed: Option<Hook<()>>,
    pub on_compensated: Option<Hook<Why>>,
    pub local_handlers: Vec<Handler>,
    /// The first mistake in the definition. It is reported when the saga is first used.
    pub mistake: Option<String>,
}

impl Code {
    pub fn has_hook(&self) -> bool {
        self.on_completed.is_some() || self.on_compensated.is_some()
    }

    /// What to run, on the saga's data, as a saga in this state ends.
    pub fn hook<'a>(&'a self, progress: &'a Progress) -> Option<Box<Ending<'a>>> {
        match (&progress.undoing, &self.on_completed, &self.on_compensated) {
            (None, Some(hook), _) => Some(Box::new(|conn, data| hook(conn, data, &()))),
            (Some(why), _, Some(hook)) => Some(Box::new(|conn, data| hook(conn, data, why))),
            _ => None,
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        let impatient = self.plan.steps.iter().find(|step| step.lock_wait.is_some_and(|wait| wait >= step.timeout));
        let impatient =
            impatient.map(|step| format!("the `lock_wait` of {:?} must be shorter than its timeout", step.name));
        match self.mistake.clone().or(impatient).or(self.steps.is_empty().then(|| "it has no steps: add one".into())) {
            Some(mistake) => {
                Err(Error::Invalid(format!("the saga {:?} is not well defined: {mistake}", self.plan.name)))
            }
            None => Ok(()),
        }
    }
}
