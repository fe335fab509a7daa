//! From the service's queue to its inbox: store in order, commit, then ack.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use outbox_core::{ErrorClass, policy::pace};
use serde_json::Value;
use tokio::{
    select,
    sync::Notify,
    time::{Instant, sleep_until},
};

use crate::{
    database::{Database, class_of, sql},
    duties::{ownership, subscriptions, timers},
    term::{Intake, Term},
    transport::{
        amqp::{Consumer, DLX, Deliveries},
        envelope::{Envelope, to_column},
        foreign::{self, Identity},
    },
};

/// Intake pauses when workers could run this many rows, and goes on at half as many.
const FULL: i32 = 20_000;
const CHECK_EVERY: Duration = Duration::from_millis(250);
const PREFETCH: u16 = 1000;
/// The broker closes a channel that holds a delivery for too long, by default 30 minutes.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

pub async fn run(term: &Term) -> Result<()> {
    if !term.wait_for_ownership(&[]).await {
        return Ok(());
    }
    let database = Database::new(&term.relay.address);
    // A delivery that cannot be stored is only requeued, so take none without the database.
    runnable(&database).await?;
    let consumer = Consumer::connect(&term.relay.broker).await?;
    let ended = select! {
        ended = intake(term, &database, &consumer) => ended,
        ended = subscriptions::keep_bound(term, &consumer) => ended,
    };
    term.intake.set(Intake::Closed);
    ended?;
    consumer.close().await?;
    ownership::release(term).await
}

async fn intake(term: &Term, database: &Database, consumer: &Consumer) -> Result<()> {
    while !term.is_stopping() {
        consume_until_full(term, database, consumer).await?;
        while !term.is_stopping() && is_crowded(database).await? {
            pause(term, database, consumer).await?;
        }
    }
    Ok(())
}

async fn subscribe(term: &Term, consumer: &Consumer, prefetch: u16) -> Result<Deliveries> {
    let deliveries = consumer.start(prefetch).await?;
    term.intake.set(Intake::Subscribed);
    Ok(deliveries)
}

/// Waits a while for the inbox to have room.
///
/// A queue with no consumer would look free to another database's relay: see `ownership`. So this
/// keeps one, which takes a single delivery and stores it at the end.
async fn pause(term: &Term, database: &Database, consumer: &Consumer) -> Result<()> {
    let (mut deliveries, began) = (subscribe(term, consumer, 1).await?, Instant::now());
    let wait = async {
        while began.elapsed() < LONGEST_HOLD
            && term.rest(CHECK_EVERY).await
            && is_crowded(database).await?
        {}
        consumer.cancel().await
    };
    let hold = async {
        let held = deliveries.next().await?;
        if held.is_some() {
            term.intake.set(Intake::Receiving);
        }
        Ok(held)
    };
    // A queue that is deleted meanwhile ends the deliveries, and the next subscription then fails.
    if let ((), Some(delivery)) = tokio::try_join!(wait, hold)? {
        store(term, database, delivery.messages).await?;
        consumer.ack(delivery.receipt).await?;
    }
    Ok(())
}

/// Ends with nothing unacked, so that pausing and stopping cause no redeliveries.
async fn consume_until_full(term: &Term, database: &Database, consumer: &Consumer) -> Result<()> {
    let mut deliveries = subscribe(term, consumer, PREFETCH).await?;
    tracing::info!("consuming");
    let (full, cancelled) = (Notify::new(), std::cell::Cell::new(false));
    let cancel = async {
        select! {
            () = full.notified() => {}
            () = term.stopped() => {}
            error = consumer.forgotten() => return Err(error),
        }
        cancelled.set(true);
        consumer.cancel().await
    };
    let drain = async {
        let mut next_check = Instant::now() + CHECK_EVERY;
        while let Some(delivery) = deliveries.next().await? {
            term.intake.set(Intake::Receiving);
            let linger = if delivery.is_full {
                Duration::ZERO
            } else {
                pace::linger(delivery.messages.len())
            };
            let next_batch = Instant::now() + linger;
            store(term, database, delivery.messages).await?;
            consumer.ack(delivery.receipt).await?;
            if next_batch > Instant::now() {
                sleep_until(next_batch).await;
            }
            let now = Instant::now();
            if now > next_check {
                if runnable(database).await? >= i64::from(FULL) {
                    full.notify_one();
                }
                // An old snapshot makes counting slow.
                next_check = now + CHECK_EVERY.max(now.elapsed() * 20);
            }
        }
        if !cancelled.get() {
            bail!("the broker cancelled the consumer: the queue may have been deleted");
        }
        Ok(())
    };
    tokio::try_join!(cancel, drain).map(drop)
}

async fn is_crowded(database: &Database) -> Result<bool> {
    Ok(runnable(database).await? > i64::from(FULL / 2))
}

async fn runnable(database: &Database) -> Result<i64> {
    database
        .call(|conn| sql::one(conn, "SELECT outbox.runnable($1)", &[&FULL]))
        .await
}

#[derive(Default)]
struct Columns {
    senders: Vec<String>,
    message_ids: Vec<Option<String>>,
    names: Vec<String>,
    exchanges: Vec<String>,
    routing_keys: Vec<String>,
    content_types: Vec<Option<String>>,
    headers: Vec<Option<Value>>,
    properties: Vec<Option<Value>>,
    payloads: Vec<Vec<u8>>,
    deaths: Vec<Option<String>>,
}

async fn store(term: &Term, database: &Database, messages: Vec<Envelope>) -> Result<()> {
    let (markers, messages): (Vec<_>, Vec<_>) = messages.into_iter().partition(timers::is_marker);
    let rejected = format!("rejected.{}", term.relay.broker.topology.service);
    let mut c = Columns::default();
    for mut message in messages {
        let death = if message.exchange == DLX && message.routing_key == rejected {
            address_back(&mut message)
        } else {
            None
        };
        // A message that goes back to a plain consumer stays as it was on the wire.
        let identity = if death.is_some() {
            Identity::on_the_wire(&message)
        } else {
            foreign::identify(&mut message)
        };
        c.senders.push(identity.sender);
        c.names.push(identity.name);
        c.message_ids.push(identity.id);
        c.exchanges.push(message.exchange);
        c.routing_keys.push(message.routing_key);
        c.content_types.push(message.content_type);
        c.headers.push(to_column(message.headers));
        c.properties.push(to_column(message.properties));
        c.payloads.push(message.payload);
        c.deaths.push(death);
    }
    let (fence, columns) = (term.fence, Arc::new(c));
    while !columns.names.is_empty() {
        let c = columns.clone();
        let stored = database.call(move |conn| {
            sql::run(
                conn,
                "SELECT outbox.store($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
                &[
                    &fence,
                    &c.senders,
                    &c.message_ids,
                    &c.names,
                    &c.exchanges,
                    &c.routing_keys,
                    &c.content_types,
                    &c.headers,
                    &c.properties,
                    &c.payloads,
                    &c.deaths,
                ],
            )
        });
        match stored.await {
            Ok(_) => break,
            Err(error) if class_of(&error) == Some(ErrorClass::Contention) => {}
            Err(error) => return Err(error),
        }
    }
    term.relay
        .metrics
        .received
        .inc_by(columns.names.len() as u64);
    markers
        .iter()
        .for_each(|marker| timers::heard(term, marker));
    Ok(())
}

/// Readdresses a message that a plain queue dead-lettered to that queue alone. Returns the
/// broker's reason, or `None` if the broker did not send it.
fn address_back(message: &mut Envelope) -> Option<String> {
    let death = message.headers.get("x-death")?.get(0)?.clone();
    let (queue, reason) = (death["queue"].as_str()?, death["reason"].as_str()?);
    if queue.len() > 255 || !["rejected", "expired", "maxlen", "delivery_limit"].contains(&reason) {
        return None;
    }
    // CC would copy it to other queues, and the broker's own notes would count against it.
    let stale = |name: &str| {
        [
            "CC",
            "BCC",
            "x-death",
            "x-delivery-count",
            "x-acquired-count",
        ]
        .contains(&name)
            || name.contains("-death-") && name.starts_with("x-")
    };
    message.headers.retain(|name, _| !stale(name));
    let first_key = message
        .headers
        .entry("outbox-routing-key")
        .or_insert(death["routing-keys"][0].clone())
        .clone();
    message
        .headers
        .entry("outbox-exchange")
        .or_insert(death["exchange"].clone());
    message.name = message.name.take().or(first_key.as_str().map(Into::into));
    message.properties.entry("app_id").or_insert("".into());
    message.routing_key = queue.into();
    Some(reason.into())
}
