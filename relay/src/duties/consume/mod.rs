//! From the service's queue to its inbox: store in order, commit, then ack.

mod columns;
mod inbox;
mod prefetch;

use std::{cell::Cell, time::Duration};

use anyhow::{Result, bail};
use inbox::Inbox;
use outbox_core::policy::pace;
use prefetch::Prefetch;
use tokio::{
    select,
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use crate::{
    duties::{ownership, subscriptions, timers},
    term::{Intake, Term},
    transport::amqp::{Consumer, Deliveries, Delivery},
};

pub const NAME: &str = "consume";
/// How often a queue that gives nothing is asked whether it still has this consumer.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// The broker closes a channel that holds a delivery for too long, by default 30 minutes.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

pub async fn run(term: &Term) -> Result<()> {
    if !term.wait_for_ownership(&[]).await {
        return Ok(());
    }
    // A delivery that cannot be stored is only requeued, so take none without the database.
    let mut inbox = Inbox::connect(term).await?;
    let consumer = Consumer::connect(&term.relay.broker).await?;
    let ended = select! {
        ended = intake(term, &mut inbox, &consumer) => ended,
        ended = subscriptions::keep_bound(term, &consumer) => ended,
    };
    term.intake.set(Intake::Closed);
    ended?;
    consumer.close().await?;
    ownership::release(term).await
}

async fn intake(term: &Term, inbox: &mut Inbox<'_>, consumer: &Consumer) -> Result<()> {
    let mut prefetch = Prefetch::default();
    let mut was_paused = true;
    while !term.is_stopping() {
        let is_full = *term.inbox_is_full.borrow();
        if is_full {
            pause(term, inbox, consumer).await?;
        } else {
            let deliveries = subscribe(term, consumer, prefetch.next_count()).await?;
            if was_paused {
                tracing::info!("consuming");
            }
            consume(term, inbox, consumer, deliveries, &mut prefetch).await?;
        }
        was_paused = is_full;
    }
    Ok(())
}

async fn subscribe(term: &Term, consumer: &Consumer, prefetch: u16) -> Result<Deliveries> {
    let deliveries = consumer.start(prefetch).await?;
    term.intake.set(Intake::Subscribed);
    Ok(deliveries)
}

/// Returns once the inbox is full, or is not, or the relay is stopping.
async fn until_fullness_is(term: &Term, wanted: bool) {
    let mut is_full = term.inbox_is_full.subscribe();
    select! {
        _ = is_full.wait_for(|is_full| *is_full == wanted) => {}
        () = term.stopped() => {}
    }
}

/// Waits a while for the inbox to have room.
///
/// A queue with no consumer would look free to another database's relay: see `ownership`. So this
/// keeps one, which takes a single delivery and stores it at the end.
async fn pause(term: &Term, inbox: &mut Inbox<'_>, consumer: &Consumer) -> Result<()> {
    let mut deliveries = subscribe(term, consumer, 1).await?;
    crate::health::beat();
    let wait = async {
        drop(timeout(LONGEST_HOLD, until_fullness_is(term, false)).await);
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
        inbox.store(delivery.messages).await?;
        consumer.ack(delivery.receipt).await?;
    }
    Ok(())
}

/// Consumes until the inbox is full, or the prefetch must change. It ends with nothing unacked, so
/// that neither that nor a stop causes redeliveries.
async fn consume(
    term: &Term,
    inbox: &mut Inbox<'_>,
    consumer: &Consumer,
    mut deliveries: Deliveries,
    prefetch: &mut Prefetch,
) -> Result<()> {
    let (prefetch_changes, is_cancelled) = (Notify::new(), Cell::new(false));
    let cancel = async {
        select! {
            () = prefetch_changes.notified() => {}
            () = until_fullness_is(term, true) => {}
            () = term.queue_is_gone.notified() => bail!(consumer.lost()),
        }
        is_cancelled.set(true);
        consumer.cancel().await
    };
    let drain = async {
        while let Some(delivery) = next(term, consumer, &mut deliveries).await? {
            term.intake.set(Intake::Receiving);
            let messages = delivery.messages.iter();
            let messages = messages.filter(|message| !timers::is_marker(message));
            if prefetch.observe(messages.map(|message| message.payload.len())) {
                prefetch_changes.notify_one();
            }
            let linger = if delivery.is_full || delivery.messages.len() * 2 > prefetch.count() {
                Duration::ZERO
            } else {
                pace::linger(delivery.messages.len())
            };
            let next_batch = Instant::now() + linger;
            inbox.store(delivery.messages).await?;
            consumer.ack(delivery.receipt).await?;
            term.succeeded(NAME);
            if next_batch > Instant::now() {
                sleep_until(next_batch).await;
            }
        }
        if !is_cancelled.get() {
            bail!("the broker cancelled the consumer: the queue may have been deleted");
        }
        Ok(())
    };
    tokio::try_join!(cancel, drain).map(drop)
}

/// Waits for deliveries. The broker does not always tell a consumer that its queue has been
/// deleted, so a queue that stays silent is asked.
async fn next(
    term: &Term,
    consumer: &Consumer,
    deliveries: &mut Deliveries,
) -> Result<Option<Delivery>> {
    let watch = async {
        let mut was_missing = false;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            crate::health::beat();
            let is_missing = consumer.is_missing().await;
            // A queue also shows no consumer while it elects a leader, so one look is not enough.
            if std::mem::replace(&mut was_missing, is_missing) && is_missing {
                bail!(consumer.lost());
            }
            term.succeeded(NAME);
        }
    };
    select! {
        delivery = deliveries.next() => delivery,
        lost = watch => lost,
    }
}
