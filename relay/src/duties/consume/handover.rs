//! Keeps the queue's order from one subscription to the next.
//!
//! When a consumer goes, the broker requeues what it has not acked, in order. A quorum queue
//! delivers those messages first, but it keeps them in the order of their return. So:
//!
//! 1. **A subscription's prefetch has room for all that were requeued.** Say that 1 to 6 were, and a
//!    consumer takes 1 and 2 and goes too. The queue would then have 3, 4, 5, 6, 1, 2. The lease's
//!    row records how many there can be, for the next relay.
//! 2. **A subscription ends by closing its channel, and not by a cancel.** At a cancel, the broker
//!    requeues the deliveries that are on their way, ahead of the earlier ones that we hold. There is
//!    one exception: if we have stored a whole prefetch and acked none of it, none is on its way.
//!    Nothing is requeued then, which is how the prefetch can fall under a backlog.
//! 3. **A subscription waits until the queue has no other consumer.** Release 0.1.0 did cancel. Such
//!    a consumer gives up its turn at once, although it may still hold deliveries.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::NAME;
use crate::{
    database::sql,
    term::{Intake, Term},
    transport::amqp::{Consumer, Subscription, is_access_refused},
};

const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));
const QUEUE_IS_SLOW: &str = "intake waits for the queue, which is slow to answer: \
    it may have no leader";
const QUEUE_IS_TAKEN: &str = "intake waits for the queue's other consumer to go: \
    a frozen relay, or the relay of another database with this service's name";
const EXPLAIN_AFTER: Duration = Duration::from_secs(1);
/// By then the broker has dropped a frozen predecessor, so a queue that stays slow is used anyway.
const SLOW_QUEUE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Handover<'a> {
    term: &'a Term,
    consumer: &'a Consumer,
    /// How many messages may have been requeued, or would be if the present subscription ended.
    most_requeued: u16,
    /// Whether the queue has just answered this connection, and so has a leader.
    has_subscribed: bool,
}

/// How many deliveries the next subscription may have unacked.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub prefetch: u16,
    /// The prefetch is higher than was wanted, because of a backlog. Only the exception to the
    /// second rule can lower it.
    pub is_forced: bool,
}

impl<'a> Handover<'a> {
    pub async fn load(term: &'a Term, consumer: &'a Consumer) -> Result<Self> {
        let read = "SELECT most_requeued FROM outbox.lease";
        let recorded: i32 = term.database.call(|conn| sql::one(conn, read, &[])).await?;
        Ok(Self {
            term,
            consumer,
            most_requeued: recorded.try_into().unwrap_or(u16::MAX),
            has_subscribed: false,
        })
    }

    /// Waits until it is safe to subscribe with the `wanted` prefetch, or with a higher one.
    pub async fn prepare(&mut self, wanted: u16) -> Result<Allowance> {
        let ready = self.wait_for_free_queue().await?;
        // A queue with no leader also says that it is empty.
        if let Some(ready) = ready.filter(|ready| *ready > 0 || self.has_subscribed) {
            self.most_requeued = self.most_requeued.min(ready.try_into().unwrap_or(u16::MAX));
        }
        self.most_requeued = self.most_requeued.max(wanted);
        let record = "SELECT outbox.record_most_requeued($1, $2)";
        let (fence, count) = (self.term.fence, i32::from(self.most_requeued));
        self.term
            .database
            .call(move |conn| sql::run(conn, record, &[&fence, &count]))
            .await?;
        Ok(Allowance {
            prefetch: self.most_requeued,
            is_forced: self.most_requeued > wanted && ready != Some(0),
        })
    }

    /// Ends a subscription whose last `unacked` deliveries have been stored.
    pub async fn end(&mut self, subscription: Subscription<'_>, unacked: usize) -> Result<()> {
        if unacked == usize::from(self.most_requeued) {
            subscription.cancel().await?;
            self.most_requeued = 0;
        }
        if unacked > 0 {
            subscription.ack().await?;
        }
        self.has_subscribed = true;
        subscription.close().await
    }

    /// Returns how many messages are ready, if the broker tells.
    ///
    /// If the other consumer stays, `ownership` ends the term and raises an alert.
    async fn wait_for_free_queue(&self) -> Result<Option<u32>> {
        let (began, mut pause) = (Instant::now(), PAUSES.0);
        let mut has_explained = false;
        self.term.intake.set(Intake::Closed);
        while !self.term.is_stopping() || self.has_subscribed {
            crate::health::beat();
            let queue = match self.consumer.look_at_queue().await {
                Err(error) if is_access_refused(&error) => break,
                look => look?,
            };
            if queue.consumers == 0 && !queue.was_slow {
                return Ok(Some(queue.messages));
            } else if queue.consumers == 0 && began.elapsed() > SLOW_QUEUE_PATIENCE {
                break;
            } else if began.elapsed() > EXPLAIN_AFTER {
                let cause = match queue.consumers {
                    0 => QUEUE_IS_SLOW,
                    _ => QUEUE_IS_TAKEN,
                };
                self.term.relay.failures.note(NAME, cause);
                if !std::mem::replace(&mut has_explained, true) {
                    tracing::info!("{cause}");
                }
            }
            sleep(pause).await;
            pause = PAUSES.1.min(pause * 2);
        }
        Ok(None)
    }
}
