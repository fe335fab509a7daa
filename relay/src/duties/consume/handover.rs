//! Keeps the queue's order from one subscription to the next.
//!
//! When a consumer goes, the broker requeues what it has not acked. A quorum queue delivers those
//! messages first, but it keeps them in the order of their return. That can reorder in two ways:
//!
//! - A consumer takes only some of them, and goes too. Say that 1 to 6 were requeued, and it takes
//!   1 and 2. The queue then has 3, 4, 5, 6, 1, 2. So a subscription's prefetch must have room for
//!   all that were requeued. The lease's row records how many that can be, for the next relay.
//! - A consumer that has cancelled gives up its turn at once, although it still holds deliveries. If
//!   it then goes, the next one has already taken later messages. So a subscription waits until the
//!   queue has no other consumer.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::{
    database::sql,
    term::{Intake, Term},
    transport::amqp::Consumer,
};

const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(200));
const EXPLAIN_AFTER: Duration = Duration::from_secs(1);
/// By then the broker has dropped a frozen predecessor, so a queue that stays slow is used anyway.
const SLOW_QUEUE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Handover<'a> {
    term: &'a Term,
    consumer: &'a Consumer,
    /// How many messages may have been requeued, or would be if the present subscription were lost.
    most_requeued: u16,
    /// Whether the queue has just answered this connection, and so has a leader.
    has_subscribed: bool,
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

    /// Waits until it is safe to subscribe, and returns the prefetch to use: `wanted` or more.
    pub async fn prepare(&mut self, wanted: u16) -> Result<u16> {
        // A queue with no leader also says that it is empty.
        let ready = self.wait_for_free_queue().await;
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
        Ok(self.most_requeued)
    }

    /// The subscription has been cancelled, with `unacked` deliveries in hand, all stored.
    ///
    /// The broker requeues those that it had not passed on yet. They fill the rest of the prefetch
    /// at most.
    pub fn note_cancelled(&mut self, unacked: usize) {
        self.has_subscribed = true;
        self.most_requeued = self
            .most_requeued
            .saturating_sub(unacked.try_into().unwrap_or(u16::MAX));
    }

    /// Returns how many messages are ready, if the broker tells.
    ///
    /// If the other consumer stays, `ownership` ends the term and raises an alert.
    async fn wait_for_free_queue(&self) -> Option<u32> {
        let (began, mut pause) = (Instant::now(), PAUSES.0);
        let mut has_explained = false;
        self.term.intake.set(Intake::Closed);
        while !self.term.is_stopping() || self.has_subscribed {
            crate::health::beat();
            // This user may not be allowed to look. Any other error also fails the subscription.
            let queue = self.consumer.look_at_queue().await.ok()?;
            if queue.consumers == 0 && !queue.was_slow {
                return Some(queue.messages);
            } else if queue.consumers == 0 && began.elapsed() > SLOW_QUEUE_PATIENCE {
                break;
            } else if began.elapsed() > EXPLAIN_AFTER
                && !std::mem::replace(&mut has_explained, true)
            {
                tracing::info!("intake waits for the queue's last consumer to go");
            }
            sleep(pause).await;
            pause = PAUSES.1.min(pause * 2);
        }
        None
    }
}
