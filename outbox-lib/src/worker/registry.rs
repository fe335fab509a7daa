//! All of the user's code that a worker runs.

use std::{collections::HashMap, sync::Arc};

use outbox_core::{
    database::{Driver, Transaction},
    inbox,
    saga::store,
    schema,
};

use super::session::IDLE_LIMIT;
use crate::{
    Error,
    drivers::runtime::Runtime,
    handler::{
        erased::{AppState, Handler, RuntimeType},
        middleware::Layer,
    },
    saga::definition::{Definition, OwnStep},
};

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
        if let Some(Handler { name, .. }) = self.handlers.insert(handler.name.clone(), handler) {
            self.note_mistake(format!(
                "{name:?} has two handlers: one name has one, so remove the other"
            ));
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

    /// Checks the schema, and records the sagas' plans and the subscriptions.
    pub async fn record(&self, conn: &mut dyn Driver) -> Result<(), outbox_core::Error> {
        schema::check(conn, None).await?;
        for saga in self.sagas.values() {
            let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
            let result = store::register(conn, &saga.code).await;
            transaction.end(conn, result).await?;
        }
        for handler in self.handlers.values() {
            let Some(exchange) = handler.exchange else {
                continue;
            };
            let transaction = Transaction::begin(conn, IDLE_LIMIT).await?;
            let result = inbox::subscribe(conn, exchange, &handler.name).await;
            transaction.end(conn, result).await?;
        }
        Ok(())
    }
}
