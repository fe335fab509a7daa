//! Keeps the queue's bindings in step with `outbox.subscription`.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use anyhow::Result;
use diesel::PgConnection;
use tokio::time::{Instant, sleep};

use crate::{
    database::sql,
    term::Term,
    transport::amqp::{Consumer, Refusal},
};

const POLL: Duration = Duration::from_millis(250);
/// An exchange that is deleted takes its bindings along, and nobody is told.
const REBIND_EVERY: Duration = Duration::from_secs(30);
const RETRY_EVERY: Duration = Duration::from_secs(3);

/// Exchanges, patterns, and whether each is still wanted.
fn list(conn: &mut PgConnection) -> Result<Vec<(String, String, bool)>, outbox_core::Error> {
    sql::all(
        conn,
        "SELECT exchange, pattern, wanted FROM outbox.subscription ORDER BY 1, 2",
        &[],
    )
}

/// Exchanges and patterns.
pub fn wanted(conn: &mut PgConnection) -> Result<Vec<(String, String)>, outbox_core::Error> {
    Ok(list(conn)?
        .into_iter()
        .filter(|(.., wanted)| *wanted)
        .map(|(exchange, pattern, _)| (exchange, pattern))
        .collect())
}

/// Returns only with an error.
pub async fn keep_bound(term: &Term, consumer: &Consumer) -> Result<()> {
    let mut next_try = HashMap::new();
    loop {
        let subscriptions = term.database.call(list).await?;
        next_try.retain(|subscription, at| {
            *at > Instant::now() && subscriptions.contains(subscription)
        });
        for subscription in subscriptions {
            if let Entry::Vacant(entry) = next_try.entry(subscription.clone()) {
                let pause = apply(term, consumer, subscription).await?;
                entry.insert(Instant::now() + pause);
            }
        }
        term.subscribed.send_replace(true);
        sleep(POLL).await;
    }
}

/// Returns when to do it again.
async fn apply(
    term: &Term,
    consumer: &Consumer,
    (exchange, pattern, wanted): (String, String, bool),
) -> Result<Duration> {
    if term.relay.broker.topology.declares {
        match consumer.bind(&exchange, &pattern, wanted).await {
            Err(error) if error.is::<Refusal>() => {
                tracing::warn!(
                    exchange,
                    pattern,
                    error = error.to_string(),
                    "cannot apply a subscription; trying again"
                );
                return Ok(RETRY_EVERY);
            }
            bound => bound?,
        }
    }
    if !wanted {
        let forget =
            "DELETE FROM outbox.subscription WHERE exchange = $1 AND pattern = $2 AND NOT wanted";
        term.database
            .call(move |conn| sql::run(conn, forget, &[&exchange, &pattern]))
            .await?;
    }
    Ok(REBIND_EVERY)
}
