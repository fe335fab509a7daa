//! The exchanges, queues and bindings that a relay uses.

use anyhow::{Context, Result, bail};
use lapin::{
    Channel, Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions},
    types::FieldTable,
};
use serde_json::{Value, json};

use super::{NOT_FOUND, PRECONDITION_FAILED, code_of, convert, is_access_refused, request};
use crate::{settings, transport::envelope::from_column};

pub const EVENTS: &str = "outbox.events";
pub const COMMANDS: &str = "outbox.commands";
pub const DLX: &str = "outbox.dlx";
pub const DEAD: &str = "outbox.dead";
pub const EXCHANGES: [(&str, &str); 3] = [(EVENTS, "topic"), (COMMANDS, "direct"), (DLX, "topic")];

#[derive(Clone)]
pub struct Topology {
    pub service: String,
    pub queue: String,
    /// Whether the relay creates what it needs.
    pub declares: bool,
    /// Whether the queue is the one that the relay would declare.
    pub own_queue: bool,
    publish_only: bool,
}

impl Topology {
    pub fn new(service: &str, layout: &settings::Layout) -> Result<Self> {
        let queue = layout
            .queue()
            .map_or_else(|| format!("outbox.{service}"), Into::into);
        if queue.len() > 255 {
            bail!("OUTBOX_QUEUE is longer than a queue's name can be: check it");
        }
        Ok(Self {
            service: service.into(),
            queue,
            declares: layout.topology == settings::Topology::Declare && !layout.publish_only,
            own_queue: layout.queue().is_none(),
            publish_only: layout.publish_only,
        })
    }

    /// The name of a queue that exists only while a relay's intake fails. No service's name
    /// has a colon.
    pub fn sign_of_life(&self) -> String {
        format!("outbox.{}:alive", self.service)
    }

    /// Names and arguments.
    fn queues(&self) -> Vec<(&str, Value)> {
        let dead = json!({
            "x-queue-type": "quorum",
            "x-max-length": 10_000,
            "x-max-length-bytes": 100 << 20,
        });
        // With no limit, RabbitMQ 3.10 requeues to the back; with the default one, 4.x drops
        // messages.
        let own = json!({
            "x-queue-type": "quorum",
            "x-single-active-consumer": true,
            "x-delivery-limit": 1_000_000_000,
            // From 4.3 on, a consumer on a lost node keeps its turn this long, by default a minute.
            "x-consumer-disconnected-timeout": 10_000,
        });
        [(DEAD, dead)]
            .into_iter()
            .chain(self.own_queue.then_some((self.queue.as_str(), own)))
            .collect()
    }

    /// Exchanges, patterns and queues.
    pub fn bindings(&self) -> [(&str, String, &str); 3] {
        [
            (DLX, "dead.#".into(), DEAD),
            (COMMANDS, self.service.clone(), &self.queue),
            (DLX, format!("rejected.{}", self.service), &self.queue),
        ]
    }

    pub(super) async fn declare(&self, connection: &Connection) -> Result<()> {
        if !self.declares {
            return Ok(());
        }
        let declared = self.declare_all(connection).await;
        let denied = declared.as_ref().is_err_and(is_access_refused);
        declared.context(if denied {
            "this user may not declare: have `outbox-relay topology print` applied, and set \
             OUTBOX_TOPOLOGY=existing"
        } else {
            "cannot declare the exchanges and queues"
        })
    }

    async fn declare_all(&self, connection: &Connection) -> Result<()> {
        let mut channel = request(connection.create_channel()).await?;
        for (name, arguments) in self.queues() {
            let durable = QueueDeclareOptions {
                durable: true,
                ..Default::default()
            };
            match request(channel.queue_declare(
                name.into(),
                durable,
                convert::to_table(&from_column(Some(arguments))),
            ))
            .await
            {
                Err(error) if code_of(&error) == Some(PRECONDITION_FAILED) => {
                    tracing::warn!(
                        queue = name,
                        error = error.to_string(),
                        "the queue exists with other arguments; using it as it is"
                    );
                    channel = request(connection.create_channel()).await?;
                }
                declared => drop(declared?),
            }
        }
        self.declare_routing(&channel).await
    }

    /// An exchange that is deleted takes its bindings along, and nobody is told.
    pub(super) async fn rebind(&self, connection: &Connection) -> Result<()> {
        if !self.declares {
            return Ok(());
        }
        let channel = request(connection.create_channel()).await?;
        match self.declare_routing(&channel).await {
            Err(error) if code_of(&error) == Some(NOT_FOUND) => self.declare(connection).await,
            declared => declared,
        }
    }

    async fn declare_routing(&self, channel: &Channel) -> Result<()> {
        for (name, kind) in EXCHANGES {
            let durable = ExchangeDeclareOptions {
                durable: true,
                ..Default::default()
            };
            request(channel.exchange_declare(
                name.into(),
                ExchangeKind::Custom(kind.into()),
                durable,
                FieldTable::default(),
            ))
            .await?;
        }
        for (exchange, pattern, queue) in self.bindings() {
            request(channel.queue_bind(
                queue.into(),
                exchange.into(),
                pattern.into(),
                QueueBindOptions::default(),
                FieldTable::default(),
            ))
            .await?;
        }
        Ok(())
    }

    /// RabbitMQ's definitions format, with the least permissions for a user that declares nothing.
    pub fn definitions(
        &self,
        vhost: &str,
        user: &str,
        subscriptions: &[(String, String)],
        publishes_to: &[String],
    ) -> Value {
        let any_of = |names: Vec<&str>| {
            let escape = |name: &str| {
                String::from_iter(name.chars().flat_map(|c| {
                    c.is_ascii_punctuation()
                        .then_some('\\')
                        .into_iter()
                        .chain([c])
                }))
            };
            format!(
                "^({})$",
                Vec::from_iter(names.into_iter().map(escape)).join("|")
            )
        };
        let others = publishes_to
            .iter()
            .map(|name| if name.is_empty() { "amq.default" } else { name });
        let permissions = |configure, write, read| {
            json!([{
                "user": user,
                "vhost": vhost,
                "configure": configure,
                "write": write,
                "read": read
            }])
        };
        if self.publish_only {
            let (nothing, write) = (|| "^$".into(), any_of(others.collect()));
            return json!({"permissions": permissions(nothing(), write, nothing())});
        }
        let exchanges = EXCHANGES.map(|(name, kind)| {
            json!({
                "vhost": vhost,
                "name": name,
                "type": kind,
                "durable": true,
                "auto_delete": false,
                "internal": false,
                "arguments": {},
            })
        });
        let queues = self.queues().into_iter().map(|(name, arguments)| {
            json!({
                "vhost": vhost,
                "name": name,
                "durable": true,
                "auto_delete": false,
                "arguments": arguments,
            })
        });
        let subscribed = subscriptions
            .iter()
            .map(|(exchange, pattern)| (exchange.as_str(), pattern.clone(), self.queue.as_str()));
        let bindings =
            self.bindings()
                .into_iter()
                .chain(subscribed)
                .map(|(exchange, pattern, queue)| {
                    json!({
                        "vhost": vhost,
                        "source": exchange,
                        "routing_key": pattern,
                        "destination": queue,
                        "destination_type": "queue",
                        "arguments": {},
                    })
                });
        let write = any_of(
            [EVENTS, COMMANDS, DLX, "amq.default"]
                .into_iter()
                .chain(others)
                .collect(),
        );
        let configure = any_of(vec![&self.sign_of_life()]);
        json!({
            "exchanges": exchanges,
            "queues": Vec::from_iter(queues),
            "bindings": Vec::from_iter(bindings),
            "permissions": permissions(configure, write, any_of(vec![&self.queue])),
        })
    }
}
