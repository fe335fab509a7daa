//! All that a saga's builder has gathered, with its types erased.

use std::sync::Arc;

use outbox_core::{
    database::{BoxFuture, Driver},
    saga::{
        code::{Code, Decodes, Input},
        plan::Plan,
        progress::Why,
    },
    schema::{PLAIN_NAME, is_plain_name},
};

use crate::{
    Context, Error, Failure,
    handler::erased::{AppState, Handling, RuntimeType},
};

/// It takes the saga's data as JSON.
pub type Hook<Extra> = Arc<
    dyn for<'a> Fn(
            &'a mut dyn Driver,
            &'a str,
            &'a Extra,
            &'a AppState,
        ) -> BoxFuture<'a, Result<(), Failure>>
        + Send
        + Sync,
>;
pub type LocalWork =
    Arc<dyn for<'a> Fn(&'a mut dyn Driver, &'a Input, &'a AppState) -> Handling<'a> + Send + Sync>;
pub type ExternalWork =
    Arc<dyn for<'a> Fn(&'a Input, &'a Context, &'a AppState) -> Handling<'a> + Send + Sync>;
/// Makes a child saga's data, as JSON, from the command that starts it.
pub type FromCommand = Arc<dyn Fn(&Context) -> Result<String, Failure> + Send + Sync>;

/// A step or an undo that the orchestrator runs itself.
#[derive(Clone)]
pub struct OwnStep {
    pub step: usize,
    pub undo: bool,
    pub work: Work,
    /// Tries to decode what the work takes.
    pub decodes: fn(&Input) -> Result<(), outbox_core::Error>,
}

#[derive(Clone)]
pub enum Work {
    Local(LocalWork),
    External(ExternalWork),
}

/// What a hook or one of the saga's own steps takes from its worker.
#[derive(Clone, Copy)]
pub struct Needs {
    /// `None` is that of any async driver.
    pub connection: Option<RuntimeType>,
    pub state: RuntimeType,
}

#[derive(Clone)]
pub struct Definition {
    pub code: Code,
    pub on_completed: Option<Hook<()>>,
    pub on_compensated: Option<Hook<Why>>,
    pub own_steps: Vec<OwnStep>,
    pub needs: Vec<Needs>,
    /// The name of the command that starts it as a child.
    pub started_by: Option<(&'static str, FromCommand)>,
    /// While it is being defined: the step that new steps go inside.
    pub(super) parent: Option<usize>,
    /// While it is being defined: the step that `timeout` and the like tune.
    pub(super) last: Option<usize>,
}

impl Definition {
    pub fn new(name: &str, data_decodes: Decodes) -> Self {
        let plan = Plan {
            name: name.into(),
            version: 1,
            steps: Vec::new(),
            deadline: None,
        };
        let code = Code {
            plan: Arc::new(plan),
            steps: Vec::new(),
            data_decodes,
            reply: None,
            cache: Arc::default(),
            mistake: (!is_plain_name(name)).then(|| format!("its name must be {PLAIN_NAME}")),
        };
        Self {
            code,
            on_completed: None,
            on_compensated: None,
            own_steps: Vec::new(),
            needs: Vec::new(),
            started_by: None,
            parent: None,
            last: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.code.plan.name
    }

    /// Whether a hook runs when a saga ends, after turning back for this reason or for none.
    pub fn has_hook_for(&self, undoing: Option<&Why>) -> bool {
        match undoing {
            None => self.on_completed.is_some(),
            Some(_) => self.on_compensated.is_some(),
        }
    }

    /// Checks that a worker can give the hooks and the saga's own steps what they take.
    pub fn check_worker(
        &self,
        connection: RuntimeType,
        is_async: bool,
        state: RuntimeType,
    ) -> Result<(), Error> {
        for needs in &self.needs {
            let problem = match needs.connection {
                Some(wanted) if wanted != connection => format!(
                    "takes a {}, but this worker has a {}: write it for the worker's driver",
                    wanted.name, connection.name
                ),
                None if !is_async => "is async, but this worker blocks: use `external`".into(),
                _ if needs.state != state && !needs.state.is::<()>() => format!(
                    "takes the state {}, but this worker has {}: pass that type to `Worker::state`",
                    needs.state.name, state.name
                ),
                _ => continue,
            };
            let name = self.name();
            return Err(Error::Invalid(format!(
                "a hook or step of the saga {name:?} {problem}"
            )));
        }
        Ok(())
    }

    /// Names the saga in an error that says that it is missing.
    pub fn naming(&self, key: &str) -> impl FnOnce(outbox_core::Error) -> Error {
        move |error| match error {
            outbox_core::Error::NoRow => Error::SagaNotFound {
                saga: self.name().into(),
                key: key.into(),
            },
            other => other.into(),
        }
    }
}
