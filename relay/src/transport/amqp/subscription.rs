//! One consumer on the service's queue, with a channel to itself.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures_util::{FutureExt, StreamExt, stream::Fuse};
use lapin::{
    Channel,
    options::{BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicQosOptions},
    types::FieldTable,
};
use tokio::{select, time::sleep};

use super::{Consumer, convert, request};
use crate::transport::envelope::Envelope;

const BATCH: usize = 500;
const LARGE: usize = 1 << 20;
const TAG: &str = "outbox-relay";
const DISCARD_EVERY: Duration = Duration::from_millis(2);

pub struct Subscription<'a> {
    pub consumer: &'a Consumer,
    channel: Channel,
    /// Fused, because lapin reports the end only once, and that may be while a batch is gathered.
    deliveries: Fuse<lapin::Consumer>,
    last_tag: u64,
}

/// Deliveries in the order they came.
pub struct Delivery {
    pub messages: Vec<Envelope>,
    /// More may be waiting.
    pub is_full: bool,
}

impl<'a> Subscription<'a> {
    pub(super) async fn start(
        consumer: &'a Consumer,
        channel: Channel,
        queue: &str,
        prefetch: u16,
    ) -> Result<Self> {
        request(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        let (options, arguments) = (BasicConsumeOptions::default(), FieldTable::default());
        let consume = channel.basic_consume(queue.into(), TAG.into(), options, arguments);
        let deliveries = request(consume).await?.fuse();
        Ok(Self {
            consumer,
            channel,
            deliveries,
            last_tag: 0,
        })
    }

    /// Waits for a delivery, and takes those that have come with it.
    pub async fn next(&mut self) -> Result<Delivery> {
        let mut messages = Vec::new();
        let mut next = self.deliveries.next().await;
        while let Some(delivery) = next {
            let delivery =
                delivery.map_err(|error| anyhow!("the link to the broker failed: {error}"))?;
            self.last_tag = delivery.delivery_tag;
            messages.push(convert::to_envelope(
                &delivery.exchange,
                &delivery.routing_key,
                &delivery.properties,
                delivery.data,
            ));
            next = if messages.len() < BATCH {
                self.deliveries.next().now_or_never().flatten()
            } else {
                None
            };
        }
        ensure!(
            !messages.is_empty(),
            "the broker cancelled the consumer: the queue may have been deleted"
        );
        let bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        Ok(Delivery {
            is_full: messages.len() == BATCH || bytes >= LARGE,
            messages,
        })
    }

    /// The oldest `count` deliveries have left memory, so more may be read.
    pub fn note_stored(&self, count: usize) {
        self.consumer.filter.settle(count);
    }

    /// Acks all that [`next`](Self::next) has given.
    pub async fn ack(&self) -> Result<()> {
        let all = BasicAckOptions { multiple: true };
        request(self.channel.basic_ack(self.last_tag, all)).await
    }

    /// This can reorder the queue if any delivery is on its way.
    pub async fn cancel(&self) -> Result<()> {
        let options = BasicCancelOptions::default();
        request(self.channel.basic_cancel(TAG.into(), options)).await
    }

    /// The broker requeues all that is unacked, in order.
    pub async fn close(mut self) -> Result<()> {
        let filter = &self.consumer.filter;
        // The broker's answer comes behind the deliveries that it has sent.
        let discard = async {
            loop {
                while let Some(Some(_)) = self.deliveries.next().now_or_never() {}
                filter.settle(usize::MAX);
                sleep(DISCARD_EVERY).await;
            }
        };
        let closed = select! {
            closed = request(self.channel.close(200, "done".into())) => closed,
            never = discard => never,
        };
        filter.settle(usize::MAX);
        closed
    }
}
