//! Subscribes a worker's handlers and listeners, unless an event would then be lost or repeated.

use std::collections::HashMap;

use outbox_core::{
    Error,
    database::Driver,
    subscriptions::{Subscription, successor_of},
};

use crate::handler::erased::Handler;

/// Call it in a transaction, and roll that back if it fails.
pub async fn record(
    conn: &mut dyn Driver,
    handlers: &HashMap<String, Handler>,
) -> Result<(), Error> {
    let mut all = Vec::from_iter(handlers.values().flat_map(Handler::subscriptions));
    // A listener that replaces a handler settles the doubt about the others. Beyond that, the order
    // only has to be the same in all processes, so that they cannot deadlock.
    all.sort_by_key(|one| {
        (
            !one.replaces_handler,
            one.exchange,
            one.pattern,
            one.listener,
        )
    });
    let plain = all.iter().filter(|one| one.listener.is_none());
    let handled = Vec::from_iter(plain.map(|one| one.pattern.to_owned()));
    for subscription in all {
        match subscription.listener {
            None => check_handler(conn, subscription.pattern, handlers).await?,
            Some(_) if subscription.replaces_handler => {}
            Some(listener) => check_listener(conn, subscription, listener, &handled).await?,
        }
        subscription.record(conn).await?;
    }
    Ok(())
}

/// A handler shares its events with the listener that has replaced it. That is meant for old code.
async fn check_handler(
    conn: &mut dyn Driver,
    event: &str,
    handlers: &HashMap<String, Handler>,
) -> Result<(), Error> {
    match successor_of(conn, event).await? {
        Some(listener) if handlers.contains_key(&listener) => Err(Error::Invalid(format!(
            "the listener {listener:?} has replaced the handler of {event:?}, so the two would \
             split its messages: make this handler a listener too"
        ))),
        Some(listener) => {
            tracing::warn!(
                event,
                listener,
                "a listener has replaced this handler, and each message goes to only one of the \
                 two; unless this is the older code, make the handler a listener too"
            );
            Ok(())
        }
        None => Ok(()),
    }
}

/// If a new listener is an old handler under another name, both would handle each event during the
/// deploy. Only the user knows whether it is.
async fn check_listener(
    conn: &mut dyn Driver,
    subscription: Subscription<'_>,
    listener: &str,
    handled: &[String],
) -> Result<(), Error> {
    let Some(event) = subscription.handler_in_doubt(conn, handled).await? else {
        return Ok(());
    };
    let Subscription {
        exchange, pattern, ..
    } = subscription;
    Err(Error::Invalid(format!(
        "the listener {listener:?} is new, and {event:?} has a handler that this worker lacks. \
         If a listener takes that handler's place, put `.replaces_handler()` after it. \
         Otherwise run this once: SELECT outbox.subscribe('{exchange}', '{pattern}', '{listener}')"
    )))
}
