//! Keeps two databases from working under one service name, as a staging clone of production would.
//!
//! The lease chooses one relay for each database, but a copy has a lease of its own. The only thing
//! that the two share is the broker. So the name belongs to whichever relay has a consumer on the
//! service's queue, and a relay keeps one there for its whole term, also while its intake is
//! paused.
//!
//! - A relay that finds another consumer there does not consume, publish or fire timers.
//! - It starts by itself once that consumer has gone. It first waits for as long as it had seen it,
//!   from 5 s to a minute, so that the other database's own standby or restart comes first.
//! - A relay whose database had the name a moment ago starts at once. The consumer that it finds is
//!   most likely its frozen predecessor's, which the broker is about to drop. If that stays, it
//!   gives way.
//! - A relay that cannot store deliveries cannot keep a consumer, since that would block its own
//!   successor. It keeps an exclusive queue instead, as a sign of life. That holds off any relay
//!   which has not seen its own database have the name.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout};

use crate::{
    database::sql,
    duties::timers,
    term::{Intake, Ownership, Term},
    transport::{amqp::Outcome, envelope::Envelope},
};

pub const NAME: &str = "ownership";
const LOOK_EVERY: Duration = Duration::from_secs(3);
const LOOK_WHILE_WAITING: Duration = Duration::from_millis(200);
const LOOK_DEADLINE: Duration = Duration::from_secs(3);
/// A relay that is just stopping has closed its consumer by then.
const RIVAL_AFTER: Duration = Duration::from_millis(1500);
/// For how long after the last look a database still counts as having the name.
const STILL_OURS: Duration = Duration::from_secs(30);
/// The broker drops a frozen relay's consumer after about 15 s.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(45);

/// Runs for the whole term, unless the name turns out to be another's. Then it returns, which ends
/// the term.
pub async fn run(term: &Term) -> Result<()> {
    let inherited = "SELECT (owner = outbox.database_identity()
         AND owned_at > now() - make_interval(secs => $1)) IS TRUE
        FROM outbox.lease";
    if term
        .database
        .call(|conn| sql::one(conn, inherited, &[&STILL_OURS.as_secs_f64()]))
        .await?
    {
        term.relay.has_name.set(true);
        term.ownership.send_replace(Ownership::Ours);
    }
    while !term.is_stopping() {
        if *term.ownership.borrow() != Ownership::Ours {
            acquire(term).await?;
        } else if !keep(term).await? {
            break;
        }
    }
    Ok(())
}

/// Whether the queue has a consumer, or `None` if the broker is out of reach.
async fn has_consumer(term: &Term) -> Option<bool> {
    let publisher = term.transport.amqp()?;
    publisher.connect().await.ok()?;
    let look = timeout(
        LOOK_DEADLINE,
        publisher.look_at_queue(&term.relay.topology.queue),
    )
    .await;
    match look {
        Ok(Ok(queue)) if queue.consumers > 0 || !queue.was_slow => Some(queue.consumers > 0),
        // A queue that is missing, or may not be looked at, shows no rival. It must not stop
        // publishing.
        Ok(Err(_)) => Some(false),
        // A slow queue says nothing, so what was last known stands.
        _ => has_rival(term).await.ok(),
    }
}

/// A relay that knows its database to have the name takes any sign of life for a fellow relay's.
async fn sees_rivals_sign(term: &Term) -> bool {
    let name = term.relay.topology.sign_of_life();
    match term.transport.amqp() {
        Some(publisher) if !term.relay.has_name.get() => publisher.sees_sign_of_life(&name).await,
        _ => false,
    }
}

async fn has_rival(term: &Term) -> Result<bool> {
    let has_rival = "SELECT rival_since IS NOT NULL FROM outbox.lease";
    term.database
        .call(|conn| sql::one(conn, has_rival, &[]))
        .await
}

/// Whether another consumer may be getting the queue's messages, or `None` if the broker is out of
/// reach.
async fn is_in_doubt(term: &Term) -> Option<bool> {
    match term.intake.get() {
        Intake::Receiving => Some(false),
        Intake::Closed => {
            let is_taken = has_consumer(term).await? || sees_rivals_sign(term).await;
            Some(is_taken && term.intake.get() == Intake::Closed)
        }
        // The broker does not count consumers that wait behind the active one. So send the queue a
        // message: if ours is the active one, the next look finds it receiving.
        Intake::Subscribed => {
            let publisher = term.transport.amqp()?;
            publisher.connect().await.ok()?;
            let probe = Envelope {
                name: Some(timers::MARKER.into()),
                routing_key: term.relay.topology.queue.clone(),
                mandatory: true,
                ..Envelope::default()
            };
            let sent = if publisher.is_blocked() {
                None
            } else {
                timeout(LOOK_DEADLINE, publisher.send(&[&probe])).await.ok()
            };
            let outcome = sent.and_then(Result::ok).and_then(|mut all| all.pop());
            if let Some(Outcome::Failed {
                reason: "unroutable",
                ..
            }) = outcome
            {
                term.queue_is_gone.notify_waiters();
            }
            Some(matches!(outcome, Some(Outcome::Sent)))
        }
    }
}

async fn acquire(term: &Term) -> Result<()> {
    let mut taken_since = None;
    let mut has_explained = false;
    while !term.is_stopping() {
        match is_in_doubt(term).await {
            None => {
                if !has_rival(term).await? {
                    term.ownership.send_replace(Ownership::BrokerUnreachable);
                }
                // The other relay has lost the broker too, and must get its chance once that is
                // back.
                let keep_waiting =
                    "UPDATE outbox.lease SET rival_seen_at = now() WHERE rival_since IS NOT NULL";
                term.database
                    .call(|conn| sql::run(conn, keep_waiting, &[]))
                    .await?;
                term.rest(LOOK_WHILE_WAITING).await;
            }
            Some(false) if take(term).await? => return Ok(()),
            Some(false) => taken_since = None,
            Some(true) => {
                term.ownership.send_replace(Ownership::Waiting);
                if taken_since.get_or_insert_with(Instant::now).elapsed() > RIVAL_AFTER {
                    record_rival(term).await?;
                    if !std::mem::replace(&mut has_explained, true) {
                        explain(term);
                    }
                    term.rest(LOOK_WHILE_WAITING * 4).await;
                }
            }
        }
        term.succeeded(NAME);
        term.rest(LOOK_WHILE_WAITING).await;
    }
    Ok(())
}

/// Records that the name is ours, unless a rival has left it too recently. Returns whether it is.
async fn take(term: &Term) -> Result<bool> {
    let take = "UPDATE outbox.lease
        SET owner = outbox.database_identity(), owned_at = now(), rival_since = NULL,
            rival_seen_at = NULL
        WHERE fence = $1 AND (rival_since IS NULL
            OR now() - rival_seen_at > least(greatest(rival_seen_at - rival_since, '5 seconds'),
                '1 minute'))";
    let fence = term.fence;
    let is_ours = term
        .database
        .call(move |conn| sql::run(conn, take, &[&fence]))
        .await?
        == 1;
    if is_ours {
        term.relay.has_name.set(true);
        term.ownership.send_if_modified(|ownership| {
            std::mem::replace(ownership, Ownership::Ours) != Ownership::Ours
        });
    }
    Ok(is_ours)
}

async fn record_rival(term: &Term) -> Result<()> {
    term.relay.has_name.set(false);
    let record = "UPDATE outbox.lease SET owner = NULL, rival_since = coalesce(rival_since, now()),
         rival_seen_at = now()
        WHERE fence = $1";
    let fence = term.fence;
    term.database
        .call(move |conn| sql::run(conn, record, &[&fence]))
        .await
        .map(drop)
}

fn explain(term: &Term) {
    let topology = &term.relay.topology;
    tracing::error!(
        service = topology.service,
        queue = topology.queue,
        "the service's queue has another consumer, most likely the relay of another database with \
         the same \
         service name. This relay waits until that has gone. \
         If this database is a copy, give it its own broker \
         or virtual host in AMQP_URL"
    );
}

/// Watches the name while it is ours. Returns false if it has turned out to be another's.
async fn keep(term: &Term) -> Result<bool> {
    let (mut last_look, mut doubted_since) = (Instant::now(), None);
    while term.rest(LOOK_EVERY).await {
        let Some(is_in_doubt) = is_in_doubt(term).await else {
            // Another database may take the name during a long outage, so ask again before going
            // on.
            if last_look.elapsed() > STILL_OURS {
                term.ownership.send_replace(Ownership::BrokerUnreachable);
                break;
            }
            continue;
        };
        last_look = Instant::now();
        if !is_in_doubt {
            doubted_since = None;
            take(term).await?;
        } else if doubted_since.get_or_insert_with(Instant::now).elapsed() > GIVE_WAY_AFTER {
            record_rival(term).await?;
            return Ok(false);
        }
        term.succeeded(NAME);
    }
    Ok(true)
}

/// Records that this relay has closed its consumer. Any that its successor finds is then a rival's.
pub async fn release(term: &Term) -> Result<()> {
    let fence = term.fence;
    let release = "UPDATE outbox.lease SET owner = NULL WHERE fence = $1";
    term.database
        .call(move |conn| sql::run(conn, release, &[&fence]))
        .await
        .map(drop)
}
