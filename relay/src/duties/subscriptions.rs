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
    failures::DUTY_FAILING,
    term::Term,
    transport::amqp::{Consumer, Refusal},
};

const POLL: Duration = Duration::from_millis(250);
/// An exchange that is deleted takes its bindings along, and nobody is told.
const REBIND_EVERY: Duration = Duration::from_secs(15);
const RETRY_EVERY: Duration = Duration::from_secs(3);

/// An exchange, a pattern, and whether any handler or listener still wants it.
type Subscription = (String, String, bool);

fn list(conn: &mut PgConnection) -> Result<Vec<Subscription>, outbox_core::Error> {
    sql::all(
        conn,
        "SELECT exchange, pattern, bool_or(wanted) FROM outbox.subscription
         GROUP BY 1, 2 ORDER BY 1, 2",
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
    let mut tries = HashMap::<Subscription, Try>::new();
    let (mut next_repair, mut repair_error) = (Instant::now() + REBIND_EVERY, None);
    loop {
        let subscriptions = term.database.call(list).await?;
        tries.retain(|subscription, last| {
            last.again_at > Instant::now() && subscriptions.contains(subscription)
        });
        if Instant::now() >= next_repair {
            next_repair = Instant::now() + REBIND_EVERY;
            // The queue may be fine all the same, so this must not end its consumer.
            let rebound = consumer.rebind(&term.relay.topology).await;
            repair_error = rebound.err().map(|error| format!("{error:#}"));
        }
        for subscription in subscriptions {
            if let Entry::Vacant(entry) = tries.entry(subscription.clone()) {
                entry.insert(apply(term, consumer, subscription).await?);
            }
        }
        let error = tries.values().filter_map(|last| last.error.clone()).min();
        let error = error.or_else(|| repair_error.clone());
        term.relay.failures.set(DUTY_FAILING, "subscribe", error);
        term.subscribed.send_replace(true);
        sleep(POLL).await;
    }
}

/// How a subscription was last applied.
struct Try {
    error: Option<String>,
    again_at: Instant,
}

async fn apply(term: &Term, consumer: &Consumer, subscription: Subscription) -> Result<Try> {
    let (exchange, pattern, wanted) = subscription;
    let declares = term.relay.topology.declares;
    let applied = match (declares, wanted) {
        (true, _) => consumer.bind(&exchange, &pattern, wanted).await,
        (false, true) => consumer.check_exchange(&exchange).await,
        (false, false) => Ok(()),
    };
    match applied {
        Err(error) if error.is::<Refusal>() => {
            let error = format!("cannot apply the subscription to {pattern:?}: {error}");
            tracing::warn!(exchange, error, "trying again");
            return Ok(Try {
                error: Some(error),
                again_at: Instant::now() + RETRY_EVERY,
            });
        }
        applied => applied?,
    }
    if !wanted {
        // Importing definitions never removes a binding, so a person has to.
        let forget = "WITH forgotten AS (
                DELETE FROM outbox.subscription WHERE exchange = $1 AND pattern = $2 AND NOT wanted
                RETURNING exchange, pattern)
            INSERT INTO outbox.alert (reason, name, detail)
            SELECT DISTINCT 'still_bound', pattern, 'on the exchange ' || exchange FROM forgotten
            WHERE NOT $3";
        term.database
            .call(move |conn| sql::run(conn, forget, &[&exchange, &pattern, &declares]))
            .await?;
    }
    Ok(Try {
        error: None,
        again_at: Instant::now() + REBIND_EVERY,
    })
}
