//! All of the user's code that a worker runs.

use std::{collections::HashMap, sync::Arc};

use outbox_core::{
    database::{Driver, Transaction},
    limits,
    saga::store,
    schema,
};

use super::{queue::Alike, session::IDLE_LIMIT, subscriptions};
use crate::{
    Error,
    drivers::runtime::Runtime,
    handler::{
        erased::{AppState, Handler, Route, RuntimeType},
        middleware::Layer,
    },
    saga::definition::{Definition, OwnStep},
};

const MAX_BATCH_SIZE: usize = 10_000;

pub struct Registry {
    pub runtime: Runtime,
    connection: RuntimeType,
    pub handlers: HashMap<String, Handler>,
    /// By the name of the handler that moves each.
    pub sagas: HashMap<String, Arc<Definition>>,
    /// The saga and the place in its plan, by the name of each local or external step's handler.
    pub own_steps: HashMap<String, (Arc<Definition>, OwnStep)>,
    pub middleware: Vec<Layer>,
    pub state: AppState,
    /// The first mistake in the worker's definition. It is reported when the worker starts.
    mistake: Option<String>,
}

impl Registry {
    pub fn new(runtime: Runtime, connection: RuntimeType) -> Self {
        Self {
            runtime,
            connection,
            handlers: HashMap::new(),
            sagas: HashMap::new(),
            own_steps: HashMap::new(),
            middleware: Vec::new(),
            state: AppState::new(()),
            mistake: None,
        }
    }

    pub fn add(&mut self, handler: Handler) {
        let name = handler.name.clone();
        if let Some(size) = handler.batch_size()
            && !(1..=MAX_BATCH_SIZE).contains(&size)
        {
            self.note_mistake(format!(
                "the batches of {name:?} have the size {size}: give one from 1 to {MAX_BATCH_SIZE}"
            ));
        }
        let Some(first) = self.handlers.get_mut(&name) else {
            self.handlers.insert(name, handler);
            return;
        };
        let shares_pattern = |route: &Route| {
            let mut others = handler.routes.iter();
            others.any(|other| other.pattern == route.pattern)
        };
        let mistake = if first.is_listener != handler.is_listener {
            "is the name of a message and of a listener: rename the listener"
        } else if first.routes.is_empty() || handler.routes.is_empty() {
            "has two handlers: one name has one, so remove the other"
        } else if !first.is_listener {
            "has two handlers: add the second with `listener`, which gives it a copy of its own"
        } else if first.routes.iter().any(shares_pattern) {
            "has two handlers for one event: give each listener a name of its own"
        } else if first.batch_size().or(handler.batch_size()).is_some() {
            "has a batch handler and another: use a pattern, or give each a listener of its own"
        } else if first.is_external() != handler.is_external() {
            "has a transactional and an external handler: give each kind a listener of its own"
        } else {
            return first.routes.extend(handler.routes);
        };
        self.note_mistake(format!("{name:?} {mistake}"));
    }

    /// What the messages of a batch must have in common.
    pub(super) fn alike(&self) -> Alike {
        if self.middleware.is_empty() {
            Alike::Context
        } else {
            Alike::SenderAndHeaders
        }
    }

    pub fn note_mistake(&mut self, mistake: impl Into<String>) {
        self.mistake.get_or_insert_with(|| mistake.into());
    }

    /// The checks that need no database.
    pub fn check(&self) -> Result<(), Error> {
        if let Some(mistake) = &self.mistake {
            return Err(Error::Invalid(mistake.clone()));
        }
        for saga in self.sagas.values() {
            saga.code.check()?;
            saga.check_worker(self.connection, self.runtime.is_async(), self.state.of_type)?;
        }
        Ok(())
    }

    /// Checks the schema, and records the sagas' plans, the subscriptions and the limits.
    pub async fn record(&self, conn: &mut dyn Driver) -> Result<(), outbox_core::Error> {
        schema::check(conn, None).await?;
        for saga in self.sagas.values() {
            let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
            let result = store::register(conn, &saga.code).await;
            transaction.end(conn, result).await?;
        }
        let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
        let result = self.record_handlers(conn).await;
        transaction.end(conn, result).await
    }

    async fn record_handlers(&self, conn: &mut dyn Driver) -> Result<(), outbox_core::Error> {
        subscriptions::record(conn, &self.handlers).await?;
        // A saga's moves only compute, so a limit after `saga` is for its steps alone.
        let limited = self.handlers.values();
        let limited = limited.filter(|handler| !self.sagas.contains_key(&handler.name));
        let limits = Vec::from_iter(limited.map(|handler| (handler.name.clone(), handler.limits)));
        limits::record_from_code(conn, limits).await
    }
}
