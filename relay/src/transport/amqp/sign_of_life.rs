//! An exclusive queue, which shows other relays that its owner is alive. It carries no messages.

use std::rc::Rc;

use anyhow::Result;
use lapin::{Channel, options::QueueDeclareOptions, types::FieldTable};

use super::{
    Broker, Publisher, RESOURCE_LOCKED, code_of, convert::short, is_access_refused, request,
};

/// The queue lasts as long as this value's connection.
pub struct SignOfLife {
    name: String,
    publisher: Publisher,
    declared_on: Option<Channel>,
    /// The broker would log an error at each further try.
    is_forbidden: bool,
}

impl SignOfLife {
    pub fn new(broker: Rc<Broker>) -> Self {
        Self {
            name: broker.topology.sign_of_life(),
            publisher: Publisher::new(broker),
            declared_on: None,
            is_forbidden: false,
        }
    }

    /// Declares the queue, unless it is still there. Call it again and again: the broker may be away,
    /// or another relay of this database may have the queue for now.
    pub async fn show(&mut self) {
        let is_shown = self
            .declared_on
            .as_ref()
            .is_some_and(|channel| channel.status().connected());
        if is_shown || self.is_forbidden || self.publisher.connect().await.is_err() {
            return;
        }
        match self.declare().await {
            Ok(channel) => self.declared_on = Some(channel),
            Err(error) => self.is_forbidden = is_access_refused(&error),
        }
    }

    async fn declare(&self) -> Result<Channel> {
        let channel = self.publisher.spare_channel().await?;
        let exclusive = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        request(channel.queue_declare(short(&self.name), exclusive, FieldTable::default())).await?;
        Ok(channel)
    }
}

impl Publisher {
    /// Whether another connection has that queue.
    pub async fn sees_sign_of_life(&self, name: &str) -> bool {
        let look = self.look_at_queue(name).await;
        look.is_err_and(|error| code_of(&error) == Some(RESOURCE_LOCKED))
    }
}
