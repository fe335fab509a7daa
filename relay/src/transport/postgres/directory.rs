//! The services in this database, and which messages each takes. See `sql/neighbours.sql`.

use std::time::Duration;

use anyhow::Result;
use outbox_core::{row, subscriptions::topic_matches};
use tokio::time::Instant;

use crate::{
    database::{Database, sql},
    transport::{amqp::COMMANDS, envelope::Envelope},
};

/// A new subscription counts after this long at most.
const READ_EVERY: Duration = Duration::from_millis(100);

row! {
    /// What a broker would know of a service.
    struct Bindings {
        service: String,
        queue: String,
        /// Whether its last relay used one.
        has_broker: bool,
        exchanges: Vec<String>,
        patterns: Vec<String>,
    }
}

impl Bindings {
    fn take(&self, exchange: &str, routing_key: &str) -> bool {
        let mut subscriptions = self.exchanges.iter().zip(&self.patterns);
        match exchange {
            "" => routing_key == self.queue,
            COMMANDS if routing_key == self.service => true,
            _ => subscriptions
                .any(|(bound, pattern)| bound == exchange && topic_matches(pattern, routing_key)),
        }
    }
}

row! {
    struct Neighbour {
        schema: String,
        is_trusted: bool,
        /// Why its bindings could not be read.
        error: Option<String>,
        bindings: Option<Bindings>,
    }
}

#[derive(Default)]
pub struct Directory {
    neighbours: Vec<Neighbour>,
    read_at: Option<Instant>,
}

/// Where a message goes.
#[derive(Default)]
pub struct Route<'a> {
    pub schemas: Vec<&'a str>,
    /// Another service may want it too, so it must be sent again.
    pub is_in_doubt: bool,
}

impl Directory {
    pub async fn refresh(&mut self, database: &Database) -> Result<()> {
        if self.read_at.is_some_and(|time| time.elapsed() < READ_EVERY) {
            return Ok(());
        }
        let read = |conn: &mut _| sql::all(conn, "SELECT * FROM outbox.neighbours()", &[]);
        self.neighbours = database.call(read).await?;
        self.read_at = Some(Instant::now());
        Ok(())
    }

    pub fn route(&self, message: &Envelope) -> Route<'_> {
        let copies = ["CC", "BCC"].into_iter();
        let copies = copies.filter_map(|name| message.headers.get(name)?.as_array());
        let keys = copies.flatten().filter_map(|key| key.as_str());
        let keys = Vec::from_iter(keys.chain([message.routing_key.as_str()]));
        let mut route = Route::default();
        let mut has_unknown = false;
        for neighbour in &self.neighbours {
            let Some(bindings) = &neighbour.bindings else {
                has_unknown = true;
                continue;
            };
            if !keys.iter().any(|key| bindings.take(&message.exchange, key)) {
                continue;
            } else if self.namesake_of(neighbour).is_some() {
                route.is_in_doubt = true;
            } else {
                route.schemas.push(&neighbour.schema);
            }
        }
        let has_one_receiver = ["", COMMANDS].contains(&message.exchange.as_str());
        route.is_in_doubt |= has_unknown && (route.schemas.is_empty() || !has_one_receiver);
        route
    }

    /// Another schema with the same service's name, as a copy would have.
    fn namesake_of(&self, neighbour: &Neighbour) -> Option<&str> {
        let name = &neighbour.bindings.as_ref()?.service;
        let has_name = |other: &&Neighbour| {
            other.schema != neighbour.schema
                && other
                    .bindings
                    .as_ref()
                    .is_some_and(|other| other.service == *name)
        };
        Some(&self.neighbours.iter().find(has_name)?.schema)
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.neighbours.iter().filter_map(|neighbour| {
            let schema = &neighbour.schema;
            if !neighbour.is_trusted {
                return Some(format!(
                    "messages for the schema {schema} wait, since its owner has no right to write \
                     this service's inbox"
                ));
            } else if let Some(error) = &neighbour.error {
                return Some(format!(
                    "messages for the schema {schema} wait, since it cannot be read: {error}"
                ));
            } else if neighbour.bindings.as_ref()?.has_broker {
                return Some(format!(
                    "the relay of the schema {schema} uses a broker, and this one does not"
                ));
            }
            let other = self.namesake_of(neighbour)?;
            Some(format!(
                "the schemas {schema} and {other} have one service's name: drop the copy"
            ))
        })
    }
}
