//! Questions to the broker that change nothing.

use anyhow::Result;
use lapin::{BasicProperties, options::*, types::FieldTable};

use super::{Publisher, convert::short, request};

pub struct QueueLook {
    pub messages: u32,
    pub consumers: u32,
}

impl Publisher {
    pub async fn look_at_queue(&self, name: &str) -> Result<QueueLook> {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let queue = request(self.spare_channel().await?.queue_declare(
            short(name),
            passive,
            FieldTable::default(),
        ))
        .await?;
        Ok(QueueLook {
            messages: queue.message_count(),
            consumers: queue.consumer_count(),
        })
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
        rolled_back.and(published.map(drop))
    }

    /// Whatever this is given goes back to the head of the queue.
    pub async fn try_consuming(&self, queue: &str) -> Result<()> {
        let channel = self.spare_channel().await?;
        request(channel.basic_qos(1, BasicQosOptions::default())).await?;
        request(channel.basic_consume(
            short(queue),
            "".into(),
            BasicConsumeOptions::default(),
            FieldTable::default(),
        ))
        .await?;
        request(channel.close(200, "done".into())).await
    }
}
