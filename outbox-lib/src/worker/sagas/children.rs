//! The handlers of a saga that is started by a command. See `outbox_core::saga::children`.

use std::sync::Arc;

use outbox_core::{
    Error,
    saga::children::{self, Undo},
};

use crate::{
    Answer, Context, Failure,
    handler::erased::{Handler, encode},
    saga::definition::{Definition, FromCommand},
    trace,
    worker::registry::Registry,
};

/// Of several versions of one saga, the newest takes the command.
pub fn register(registry: &mut Registry, saga: &Arc<Definition>) {
    let Some((command, data_of)) = saga.started_by.clone() else {
        return;
    };
    let is_version = |other: &&Arc<Definition>| {
        other.name() == saga.name()
            && other
                .started_by
                .as_ref()
                .is_some_and(|(name, _)| *name == command)
    };
    let versions = registry.sagas.values().filter(is_version);
    let starter = starter(saga.clone(), command, data_of);
    match versions.map(|other| other.code.plan.version).max() {
        Some(newest) if newest > saga.code.plan.version => {}
        Some(_) => drop(registry.handlers.insert(command.into(), starter)),
        None => [starter, undoer(command), verdict_reader(command)]
            .into_iter()
            .for_each(|handler| registry.add(handler)),
    }
}

/// A parent would later send an undo that only a saga can handle. So any other handler must not
/// run.
pub fn refuse_unless_child(registry: &Registry, cx: &Context) -> Result<(), Failure> {
    let is_for_child = cx.header(children::UNDOABLE).is_some() && cx.undone_key().is_none();
    if is_for_child
        && cx.0.awaited.is_some()
        && !registry
            .handlers
            .contains_key(&children::undo_name(cx.name()))
    {
        let name = cx.name();
        return Err(Failure::refused(format!(
            "no saga is `started_by` {name}: use `step` in place of `child`"
        )));
    }
    Ok(())
}

fn starter(saga: Arc<Definition>, command: &str, data_of: FromCommand) -> Handler {
    let handler = Handler::transactional(command, move |conn, cx, _| {
        let (saga, data) = (saga.clone(), data_of(cx));
        Box::pin(async move {
            match children::start(conn, &saga.code, &cx.0, data?, trace::current()).await {
                Ok(()) if cx.0.awaited.is_some() => encode(Answer::<()>::Deferred),
                Ok(()) => encode(Answer::Now(())),
                Err(Error::Invalid(problem)) => Err(Failure::refused(problem)),
                Err(error) => Err(Failure::of_ours(error)),
            }
        })
    });
    handler.answering()
}

fn undoer(command: &str) -> Handler {
    Handler::transactional(&children::undo_name(command), |conn, cx, _| {
        Box::pin(async move {
            let call = cx.undone_key().unwrap_or_default();
            match children::undo(conn, &call)
                .await
                .map_err(Failure::of_ours)?
            {
                Undo::Done => encode(Answer::Now(())),
                Undo::Begun => encode(Answer::<()>::Deferred),
                Undo::Impossible => {
                    Err(Failure::refused("a person has let the child saga complete"))
                }
            }
        })
    })
}

fn verdict_reader(command: &str) -> Handler {
    Handler::transactional(&children::verdict_name(command), |conn, cx, _| {
        Box::pin(async move {
            children::hear_verdict(conn, &cx.0.payload)
                .await
                .map_err(Failure::of_ours)?;
            encode(Answer::Now(()))
        })
    })
}
