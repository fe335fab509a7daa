//! Keeps two workers of one process from having different handlers for one event.
//!
//! Each message goes to one worker, so the two handlers would each miss about half of the events.
//! Workers with the same handler are only replicas, and are fine.

use std::{
    any::TypeId,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use outbox_core::{
    Error,
    database::{self, Driver},
};

use super::{queue::Queue, registry::Registry};

struct Subscriber {
    database: String,
    name: String,
    code: TypeId,
    worker: Weak<Queue>,
}

static SUBSCRIBERS: Mutex<Vec<Subscriber>> = Mutex::new(Vec::new());

/// Adds a worker's handlers of events to those of the process, until that worker stops.
pub async fn join(
    conn: &mut dyn Driver,
    registry: &Registry,
    queue: &Arc<Queue>,
) -> Result<(), Error> {
    let database: String = database::one(conn, "SELECT outbox.database_identity()", &[]).await?;
    let subscribing = registry.handlers.values();
    let subscribing = subscribing.filter(|handler| !handler.routes.is_empty());
    let new = Vec::from_iter(subscribing.map(|handler| Subscriber {
        database: database.clone(),
        name: handler.name.clone(),
        code: handler.code,
        worker: Arc::downgrade(queue),
    }));
    let mut all = SUBSCRIBERS.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|old| {
        old.worker
            .upgrade()
            .is_some_and(|queue| !queue.lock().is_stopping)
    });
    let has_rival = |new: &&Subscriber| {
        all.iter()
            .any(|old| old.database == new.database && old.name == new.name && old.code != new.code)
    };
    if let Some(Subscriber { name, .. }) = new.iter().find(has_rival) {
        return Err(Error::Invalid(format!(
            "another worker in this process has another handler for {name:?}, so the two would \
             split its messages: add each with `listener`, under a name of its own"
        )));
    }
    all.extend(new);
    Ok(())
}
