//! From the service's queue to its inbox: store in order, commit, then ack.

mod handover;
mod inbox;
mod prefetch;

use std::{pin::pin, rc::Rc, time::Duration};

use anyhow::{Result, bail};
use handover::{Allowance, Handover};
use inbox::OwnInbox;
use outbox_core::policy::pace;
use prefetch::Prefetch;
use tokio::{
    select,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    duties::{ownership, subscriptions, timers},
    term::{Intake, Term},
    transport::amqp::{Broker, Consumer, Delivery, Subscription},
};

pub const NAME: &str = "consume";
/// How often a queue that gives nothing is asked whether it still has this consumer.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// The broker closes a channel that holds a delivery for too long, by default 30 minutes.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

pub async fn run(term: &Term, broker: &Rc<Broker>) -> Result<()> {
    if !term.wait_for_ownership(&[]).await {
        return Ok(());
    }
    // A delivery that cannot be stored is only requeued, so take none without the database.
    let mut inbox = OwnInbox::connect(term).await?;
    let consumer = Consumer::connect(broker).await?;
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
async fn intake(term: &Term, inbox: &mut OwnInbox<'_>, consumer: &Consumer) -> Result<()> {
    let mut handover = Handover::load(term, consumer).await?;
    let mut prefetch = Prefetch::default();
    let mut was_paused = true;
    while !term.is_stopping() {
        let is_paused = *term.inbox_is_full.borrow();
        let wanted = if is_paused { 1 } else { prefetch.wanted() };
        let allowance = handover.prepare(wanted).await?;
        if term.is_stopping() {
            break;
        }
        let mut subscription = consumer.subscribe(allowance.prefetch).await?;
        term.intake.set(Intake::Subscribed);
        let unacked = if is_paused {
            pause(term, inbox, &mut subscription, allowance).await?
        } else {
            if was_paused {
                tracing::info!("consuming");
            }
            prefetch.begin(allowance.prefetch);
            consume(term, inbox, &mut subscription, allowance, &mut prefetch).await?
        };
        handover.end(subscription, unacked).await?;
        was_paused = is_paused;
    }
    // If little has been requeued, the next relay may start with a low prefetch.
    handover.prepare(0).await.map(drop)
}

/// Returns once the inbox is full, or is not, or the relay is stopping.
async fn until_fullness_is(term: &Term, wanted: bool) {
    let mut is_full = term.inbox_is_full.subscribe();
    select! {
        _ = is_full.wait_for(|is_full| *is_full == wanted) => {}
        () = term.stopped() => {}
    }
}

/// Consumes until the inbox is full, or the prefetch must change. Returns how many deliveries it has
/// stored and not acked.
async fn consume(
    term: &Term,
    inbox: &mut OwnInbox<'_>,
    subscription: &mut Subscription<'_>,
    allowance: Allowance,
    prefetch: &mut Prefetch,
) -> Result<usize> {
    let mut must_end = pin!(until_fullness_is(term, true));
    // Once some are acked, the backlog that forced the prefetch may be gone.
    let mut is_forced = allowance.is_forced;
    while prefetch.wanted() == allowance.prefetch {
        let delivery = select! {
            biased;
            () = &mut must_end => return Ok(0),
            delivery = next(term, subscription) => delivery?,
        };
        let messages = delivery.messages.iter();
        let messages = messages.filter(|message| !timers::is_marker(message));
        prefetch.observe(messages.map(|message| message.payload.len()));
        let count = delivery.messages.len();
        let linger = if delivery.is_full || count * 2 > allowance.prefetch.into() {
            Duration::ZERO
        } else {
            pace::linger(count)
        };
        let next_batch = Instant::now() + linger;
        store(term, inbox, subscription, delivery).await?;
        if std::mem::take(&mut is_forced) && prefetch.wanted() < allowance.prefetch {
            return store_whole_prefetch(term, inbox, subscription, allowance, count).await;
        }
        subscription.ack().await?;
        if next_batch > Instant::now() {
            sleep_until(next_batch).await;
        }
    }
    Ok(0)
}

/// Waits a while for the inbox to have room. It takes one delivery meanwhile, and stores it at the end.
async fn pause(
    term: &Term,
    inbox: &mut OwnInbox<'_>,
    subscription: &mut Subscription<'_>,
    allowance: Allowance,
) -> Result<usize> {
    if allowance.is_forced {
        return store_whole_prefetch(term, inbox, subscription, allowance, 0).await;
    } else if allowance.prefetch > 1 {
        // The queue was empty, so the next subscription can have less.
        return Ok(0);
    }
    let mut must_end = pin!(timeout(LONGEST_HOLD, until_fullness_is(term, false)));
    let delivery = select! {
        _ = &mut must_end => return Ok(0),
        delivery = next(term, subscription) => delivery?,
    };
    crate::health::beat();
    drop(must_end.await);
    store(term, inbox, subscription, delivery).await
}

/// Goes on storing with no ack, until the broker may send no more. Returns how many are `unacked` then.
async fn store_whole_prefetch(
    term: &Term,
    inbox: &mut OwnInbox<'_>,
    subscription: &mut Subscription<'_>,
    allowance: Allowance,
    mut unacked: usize,
) -> Result<usize> {
    let mut must_end = pin!(timeout(LONGEST_HOLD, term.stopped()));
    while unacked < allowance.prefetch.into() {
        let delivery = select! {
            biased;
            _ = &mut must_end => break,
            delivery = next(term, subscription) => delivery?,
        };
        unacked += store(term, inbox, subscription, delivery).await?;
    }
    Ok(unacked)
}

/// Returns how many messages that was.
async fn store(
    term: &Term,
    inbox: &mut OwnInbox<'_>,
    subscription: &Subscription<'_>,
    delivery: Delivery,
) -> Result<usize> {
    let count = delivery.messages.len();
    inbox.store(delivery.messages).await?;
    subscription.note_stored(count);
    term.succeeded(NAME);
    Ok(count)
}

/// Waits for deliveries. The broker does not always tell a consumer that its queue has been
/// deleted, so a queue that stays silent is asked.
async fn next(term: &Term, subscription: &mut Subscription<'_>) -> Result<Delivery> {
    let consumer = subscription.consumer;
    let is_gone = async {
        let mut was_missing = false;
        loop {
            sleep(LOOK_EVERY).await;
            crate::health::beat();
            let is_missing = consumer.is_missing().await;
            // A queue also shows no consumer while it elects a leader, so one look is not enough.
            if std::mem::replace(&mut was_missing, is_missing) && is_missing {
                return;
            }
            term.succeeded(NAME);
        }
    };
    select! {
        delivery = subscription.next() => {
            term.intake.set(Intake::Receiving);
            return delivery;
        }
        () = is_gone => {}
        () = term.queue_is_gone.notified() => {}
    }
    bail!(consumer.lost())
}
