//! From the service's queue to its inbox: store in order, commit, then ack.

mod columns;
mod handover;
mod inbox;
mod prefetch;

use std::time::Duration;

use anyhow::{Result, bail};
use handover::Handover;
use inbox::Inbox;
use outbox_core::policy::pace;
use prefetch::Prefetch;
use tokio::{
    select,
    sync::watch,
    time::{Instant, sleep, sleep_until},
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

/// Subscribes again whenever the prefetch must change, or the inbox becomes full or has room.
///
/// A queue with no consumer would look free to another database's relay: see `ownership`. So a
/// paused intake keeps one too, with the least prefetch.
async fn intake(term: &Term, inbox: &mut Inbox<'_>, consumer: &Consumer) -> Result<()> {
    let mut handover = Handover::load(term, consumer).await?;
    let mut prefetch = Prefetch::default();
    let mut was_paused = true;
    while !term.is_stopping() {
        let is_paused = *term.inbox_is_full.borrow();
        let wanted = if is_paused { 1 } else { prefetch.next_count() };
        let count = handover.prepare(wanted).await?;
        if term.is_stopping() {
            break;
        }
        let subscription = Subscription {
            deliveries: consumer.start(count).await?,
            is_paused,
            is_oversized: count > wanted,
        };
        term.intake.set(Intake::Subscribed);
        if std::mem::replace(&mut was_paused, is_paused) && !is_paused {
            tracing::info!("consuming");
        }
        let unacked = consume(term, inbox, consumer, subscription, &mut prefetch).await?;
        handover.note_cancelled(unacked);
    }
    // Little or nothing has been requeued, so the next relay may start with a low prefetch.
    handover.prepare(0).await.map(drop)
}

struct Subscription {
    deliveries: Deliveries,
    /// It stores nothing until it ends.
    is_paused: bool,
    /// Its prefetch is larger than wanted, so it ends at its first delivery.
    is_oversized: bool,
}

/// Returns once the inbox is full, or is not, or the relay is stopping.
async fn until_fullness_is(term: &Term, wanted: bool) {
    let mut is_full = term.inbox_is_full.subscribe();
    select! {
        _ = is_full.wait_for(|is_full| *is_full == wanted) => {}
        () = term.stopped() => {}
    }
}

/// Consumes until the subscription must end, and then cancels it and stores what is on its way.
///
/// Those last deliveries are acked only after the cancel, so that the broker sends no others in
/// their place. Returns how many they were.
async fn consume(
    term: &Term,
    inbox: &mut Inbox<'_>,
    consumer: &Consumer,
    mut subscription: Subscription,
    prefetch: &mut Prefetch,
) -> Result<usize> {
    let is_paused = subscription.is_paused;
    let is_ending = watch::Sender::new(false);
    let until_ending = async || drop(is_ending.subscribe().wait_for(|is_ending| *is_ending).await);
    let cancel = async {
        select! {
            () = until_ending() => {}
            () = until_fullness_is(term, !is_paused) => {}
            () = sleep(LONGEST_HOLD), if is_paused => {}
            () = term.queue_is_gone.notified() => bail!(consumer.lost()),
        }
        is_ending.send_replace(true);
        consumer.cancel().await
    };
    let drain = async {
        let (mut unacked, mut last_tag) = (0, None);
        while let Some(delivery) = next(term, consumer, &mut subscription.deliveries).await? {
            term.intake.set(Intake::Receiving);
            if is_paused {
                until_ending().await;
            }
            let messages = delivery.messages.iter();
            let messages = messages.filter(|message| !timers::is_marker(message));
            if prefetch.observe(messages.map(|message| message.payload.len()))
                || subscription.is_oversized
            {
                is_ending.send_replace(true);
            }
            let count = delivery.messages.len();
            let linger = if delivery.is_full || count * 2 > prefetch.count() {
                Duration::ZERO
            } else {
                pace::linger(count)
            };
            let next_batch = Instant::now() + linger;
            inbox.store(delivery.messages).await?;
            consumer.note_stored(count);
            term.succeeded(NAME);
            if *is_ending.borrow() {
                (unacked, last_tag) = (unacked + count, Some(delivery.last_tag));
                continue;
            }
            consumer.ack(delivery.last_tag).await?;
            if next_batch > Instant::now() {
                sleep_until(next_batch).await;
            }
        }
        if !*is_ending.borrow() {
            bail!("the broker cancelled the consumer: the queue may have been deleted");
        }
        if let Some(tag) = last_tag {
            consumer.ack(tag).await?;
        }
        Ok(unacked)
    };
    tokio::try_join!(cancel, drain).map(|((), unacked)| unacked)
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
            sleep(LOOK_EVERY).await;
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
