//! All that a saga's builder has gathered, with its types erased.

use std::sync::Arc;

use outbox_core::{
    database::{BoxFuture, Driver},
    saga::{code::Code, progress::Why},
};

use crate::{
    Error, Failure,
    handler::erased::{AppState, Handler, RuntimeType},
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

/// What a hook or a local step takes from its worker.
#[derive(Clone, Copy)]
pub struct Needs {
    pub connection: RuntimeType,
    pub state: RuntimeType,
}

#[derive(Clone)]
pub struct Definition {
    pub code: Code,
    pub on_completed: Option<Hook<()>>,
    pub on_compensated: Option<Hook<Why>>,
    pub local_steps: Vec<Handler>,
    pub needs: Vec<Needs>,
}

impl Definition {
    pub fn new(code: Code) -> Self {
        Self {
            code,
            on_completed: None,
            on_compensated: None,
            local_steps: Vec::new(),
            needs: Vec::new(),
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

    /// Checks that a worker can give the hooks and the local steps what they take.
    pub fn check_worker(&self, worker: Needs) -> Result<(), Error> {
        let name = self.name();
        for needs in &self.needs {
            if needs.connection != worker.connection {
                return Err(Error::Invalid(format!(
                    "a hook or local step of the saga {name:?} takes a {}, but this worker has a \
                     {}: \
                     write it for the worker's driver",
                    needs.connection.name, worker.connection.name
                )));
            }
            if needs.state != worker.state && !needs.state.is::<()>() {
                return Err(Error::Invalid(format!(
                    "a hook or local step of the saga {name:?} takes the state {}, but this \
                     worker has {}: \
                     pass that type to `Worker::state`",
                    needs.state.name, worker.state.name
                )));
            }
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
