//! Messages on the wire, and the two ways to carry them: RabbitMQ, or PostgreSQL alone.

pub mod amqp;
pub mod envelope;
pub mod foreign;
pub mod postgres;

use std::rc::Rc;

use amqp::{Outcome, Publisher};
use anyhow::Result;
use envelope::Envelope;
use postgres::Router;

/// Where a relay sends messages.
pub enum Transport {
    Amqp(Box<Publisher>),
    Postgres(Rc<Router>),
}

impl Transport {
    /// One that a queue which does not confirm cannot block together with this one.
    pub fn separate(&self) -> Self {
        match self {
            Self::Amqp(publisher) => Self::Amqp(Box::new(publisher.separate())),
            // A key's line in an inbox must have only one writer.
            Self::Postgres(router) => Self::Postgres(router.clone()),
        }
    }

    /// For what only a broker can do.
    pub fn amqp(&self) -> Option<&Publisher> {
        match self {
            Self::Amqp(publisher) => Some(publisher),
            Self::Postgres(_) => None,
        }
    }

    pub async fn connect(&self) -> Result<()> {
        match self {
            Self::Amqp(publisher) => publisher.connect().await,
            Self::Postgres(_) => Ok(()),
        }
    }

    /// Sends messages that all go to one exchange, and have gone unconfirmed so many `times`.
    /// `Err` is an outage, and nobody's fault.
    pub async fn send(&self, times: u32, batch: &[&Envelope]) -> Result<Vec<Outcome>> {
        match self {
            Self::Amqp(publisher) => publisher.send_after(times, batch).await,
            Self::Postgres(router) => router.send(batch).await,
        }
    }
}
