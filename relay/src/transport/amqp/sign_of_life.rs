//! An exclusive queue, which shows other relays that its owner is alive. It carries no messages.

use anyhow::Result;
use lapin::{options::QueueDeclareOptions, types::FieldTable};

use super::{Publisher, RESOURCE_LOCKED, code_of, convert::short, request};

impl Publisher {
    /// The queue lasts as long as this publisher's connection.
    pub async fn declare_sign_of_life(&self, name: &str) -> Result<()> {
        let channel = self.spare_channel().await?;
        let exclusive = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        let declare = channel.queue_declare(short(name), exclusive, FieldTable::default());
        request(declare).await.map(drop)
    }

    /// Whether another connection has that queue.
    pub async fn sees_sign_of_life(&self, name: &str) -> bool {
        let look = self.look_at_queue(name).await;
        look.is_err_and(|error| code_of(&error) == Some(RESOURCE_LOCKED))
    }
}
