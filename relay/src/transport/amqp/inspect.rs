//! Questions to the broker that change nothing.

use std::time::Duration;

use anyhow::Result;
use lapin::{
    BasicProperties, Channel,
    options::*,
    types::{AMQPValue, FieldTable},
};
use tokio::time::Instant;

use super::{PRECONDITION_FAILED, Publisher, Refusal, code_of, convert::short, request};

/// The broker gives a quorum queue this long to answer, and then reports no consumers.
const QUEUE_PATIENCE: Duration = Duration::from_millis(250);

pub struct QueueLook {
    pub messages: u32,
    pub consumers: u32,
    /// If so, a count of zero means nothing.
    pub was_slow: bool,
}

pub(super) async fn look_at_queue(channel: &Channel, name: &str) -> Result<QueueLook> {
    let passive = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    let began = Instant::now();
    let queue = request(channel.queue_declare(short(name), passive, FieldTable::default())).await?;
    Ok(QueueLook {
        messages: queue.message_count(),
        consumers: queue.consumer_count(),
        was_slow: began.elapsed() >= QUEUE_PATIENCE,
    })
}

impl Publisher {
    pub async fn look_at_queue(&self, name: &str) -> Result<QueueLook> {
        look_at_queue(&self.spare_channel().await?, name).await
    }

    /// The broker checks the exchange and the permission at once, and the rollback delivers
    /// nothing.
    pub async fn try_exchange(&self, name: &str) -> Result<()> {
        let channel = self.spare_channel().await?;
        request(channel.tx_select()).await?;
        let options = BasicPublishOptions::default();
        let (published, rolled_back) = tokio::join!(
            request(channel.basic_publish(
                short(name),
                "outbox.doctor".into(),
                options,
                &[],
                BasicProperties::default()
            )),
            request(channel.tx_rollback())
        );
        match rolled_back.and(published.map(drop)) {
            // Topic permissions are checked last, and need not allow this routing key.
            Err(error) if error.downcast_ref().is_some_and(Refusal::is_about_a_topic) => Ok(()),
            tried => tried,
        }
    }

    /// This must take no delivery: giving one back could reorder the queue. The broker checks the
    /// permission and the queue first, and then refuses the argument.
    pub async fn try_consuming(&self, queue: &str) -> Result<()> {
        let channel = self.spare_channel().await?;
        let mut invalid = FieldTable::default();
        invalid.insert("x-priority".into(), AMQPValue::LongString("none".into()));
        let options = BasicConsumeOptions::default();
        match request(channel.basic_consume(short(queue), "".into(), options, invalid)).await {
            Err(error) if code_of(&error) == Some(PRECONDITION_FAILED) => Ok(()),
            tried => tried.map(drop),
        }
    }
}
