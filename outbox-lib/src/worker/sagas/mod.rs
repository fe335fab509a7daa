//! The handlers that a saga gives its worker.

pub mod children;
pub mod moves;
pub mod steps;

use std::sync::Arc;

use super::registry::Registry;
use crate::saga::definition::Definition;

/// Returns the names of the handlers that run the saga's own code.
pub fn register(registry: &mut Registry, saga: &Arc<Definition>) -> Vec<String> {
    children::register(registry, saga);
    let mover = moves::handler(saga.clone());
    registry.sagas.insert(mover.name.clone(), saga.clone());
    let mut handlers = vec![mover];
    for own in &saga.own_steps {
        let handler = steps::handler(saga.clone(), own);
        registry
            .own_steps
            .insert(handler.name.clone(), (saga.clone(), own.clone()));
        handlers.push(handler);
    }
    let names = Vec::from_iter(handlers.iter().map(|handler| handler.name.clone()));
    handlers
        .into_iter()
        .for_each(|handler| registry.add(handler));
    names
}
