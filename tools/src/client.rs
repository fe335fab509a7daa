//! A plain AMQP client, as any other program would be. It shares no code with the relay.

use std::{ops::RangeInclusive, sync::LazyLock, time::Duration};

use futures_util::{StreamExt, stream};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, ExchangeKind,
    message::Delivery,
    options::*,
    types::{AMQPValue, FieldTable},
};
use serde_json::Value;
use tokio::runtime::Runtime;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .expect("a runtime")
});

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    std::collections::BTreeMap::from(fields.map(|(name, value)| (name.into(), value))).into()
}

pub struct Client {
    pub channel: Channel,
    _connection: Connection,
}

impl Client {
    #[track_caller]
    pub fn connect(url: &str) -> Self {
        Self::try_connect(url).expect("to reach the broker")
    }

    pub fn try_connect(url: &str) -> Result<Self, outbox_lib::BoxError> {
        let connect = async {
            let connection = Connection::connect(url, ConnectionProperties::default()).await?;
            let channel = connection.create_channel().await?;
            channel
                .confirm_select(ConfirmSelectOptions::default())
                .await?;
            Ok(Self {
                channel,
                _connection: connection,
            })
        };
        // A node that crashes meanwhile may never answer.
        block_on(async { tokio::time::timeout(Duration::from_secs(20), connect).await? })
    }

    pub fn queue(&self, name: &str) -> &Self {
        self.queue_with(name, FieldTable::default())
    }

    #[track_caller]
    pub fn queue_with(&self, name: &str, arguments: FieldTable) -> &Self {
        let durable = QueueDeclareOptions {
            durable: true,
            ..Default::default()
        };
        block_on(self.channel.queue_declare(name.into(), durable, arguments))
            .expect("to declare a queue");
        self
    }

    pub fn exchange(&self, name: &str, kind: ExchangeKind) -> &Self {
        let durable = ExchangeDeclareOptions {
            durable: true,
            ..Default::default()
        };
        block_on(
            self.channel
                .exchange_declare(name.into(), kind, durable, FieldTable::default()),
        )
        .expect("to declare an exchange");
        self
    }

    pub fn bind(&self, queue: &str, exchange: &str, pattern: &str) -> &Self {
        let bind = self.channel.queue_bind(
            queue.into(),
            exchange.into(),
            pattern.into(),
            QueueBindOptions::default(),
            FieldTable::default(),
        );
        block_on(bind).expect("to bind a queue");
        self
    }

    /// Declares a queue that gets the events which match.
    pub fn listen(&self, queue: &str, pattern: &str) -> &Self {
        self.exchange("outbox.events", ExchangeKind::Topic)
            .queue(queue)
            .bind(queue, "outbox.events", pattern)
    }

    pub fn delete_queue(&self, name: &str) {
        block_on(
            self.channel
                .queue_delete(name.into(), QueueDeleteOptions::default()),
        )
        .expect("to delete a queue");
    }

    /// How many messages are ready.
    pub fn depth(&self, queue: &str) -> u32 {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        block_on(
            self.channel
                .queue_declare(queue.into(), passive, FieldTable::default()),
        )
        .expect("the queue to exist")
        .message_count()
    }

    /// Returns whether a queue took it.
    pub fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        properties: BasicProperties,
        body: &[u8],
    ) -> bool {
        let mandatory = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let confirm = block_on(async {
            self.channel
                .basic_publish(
                    exchange.into(),
                    routing_key.into(),
                    mandatory,
                    body,
                    properties,
                )
                .await?
                .await
        });
        confirm.expect("to publish") == lapin::Confirmation::Ack(None)
    }

    /// Publishes each number to a queue, in order, padded with spaces to `size` bytes.
    pub fn publish_numbers(&self, queue: &str, numbers: RangeInclusive<i64>, size: usize) {
        let publish = async |number: i64| {
            let mut body = number.to_string().into_bytes();
            body.resize(size, b' ');
            let properties = BasicProperties::default().with_message_id(number.to_string().into());
            let options = BasicPublishOptions::default();
            let sent =
                self.channel
                    .basic_publish("".into(), queue.into(), options, &body, properties);
            sent.await
        };
        block_on(async {
            let confirms: Vec<_> = stream::iter(numbers).then(publish).collect().await;
            for confirm in confirms {
                let confirm = confirm.expect("to publish");
                assert!(confirm.await.expect("a confirm").is_ack());
            }
        });
    }

    /// Takes the next message, if there is one.
    pub fn try_get(&self, queue: &str) -> Option<Received> {
        let got = block_on(
            self.channel
                .basic_get(queue.into(), BasicGetOptions { no_ack: true }),
        )
        .expect("to get a message");
        got.map(|message| Received(message.delivery))
    }

    #[track_caller]
    pub fn get(&self, queue: &str) -> Received {
        crate::wait_for(&format!("a message in {queue}"), || self.try_get(queue))
    }

    /// Takes the next message, and rejects it.
    #[track_caller]
    pub fn reject_next(&self, queue: &str) -> Received {
        let message = crate::wait_for(&format!("a message in {queue}"), || {
            block_on(
                self.channel
                    .basic_get(queue.into(), BasicGetOptions::default()),
            )
            .expect("to get")
        });
        block_on(message.reject(BasicRejectOptions { requeue: false })).expect("to reject");
        Received(message.delivery)
    }

    /// Takes all that arrives, until the queue has been silent for `patience`.
    pub fn stream(
        &self,
        queue: &str,
        patience: Duration,
    ) -> impl Iterator<Item = Received> + use<> {
        let options = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let mut consumer = block_on(self.channel.basic_consume(
            queue.into(),
            "".into(),
            options,
            FieldTable::default(),
        ))
        .expect("to consume");
        std::iter::from_fn(move || {
            block_on(async {
                tokio::time::timeout(patience, consumer.next())
                    .await
                    .ok()??
                    .ok()
            })
            .map(Received)
        })
    }

    /// Takes exactly this many.
    #[track_caller]
    pub fn take(&self, queue: &str, count: usize) -> Vec<Received> {
        let messages = Vec::from_iter(self.stream(queue, Duration::from_secs(60)).take(count));
        assert_eq!(messages.len(), count, "messages in {queue}");
        messages
    }

    /// Answers a saga's command, as a plain participant would.
    pub fn reply(&self, command: &Received, outcome: &str, body: &str) {
        let properties = BasicProperties::default()
            .with_correlation_id(command.correlation_id().into())
            .with_headers(table([("outbox-outcome", text(outcome))]));
        let reply_to = command
            .0
            .properties
            .reply_to()
            .as_ref()
            .expect("a reply_to");
        assert!(
            self.publish("", reply_to.as_str(), properties, body.as_bytes()),
            "the reply was not routed"
        );
    }
}

#[derive(Debug)]
pub struct Received(pub Delivery);

impl Received {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.data).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.0.data).expect("a JSON body")
    }

    pub fn id(&self) -> &str {
        self.0
            .properties
            .message_id()
            .as_ref()
            .map_or("", |id| id.as_str())
    }

    pub fn name(&self) -> &str {
        self.0
            .properties
            .kind()
            .as_ref()
            .map_or("", |name| name.as_str())
    }

    pub fn correlation_id(&self) -> &str {
        self.0
            .properties
            .correlation_id()
            .as_ref()
            .map_or("", |id| id.as_str())
    }

    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.0.properties.headers().as_ref()?.inner().get(name)
    }

    pub fn header_text(&self, name: &str) -> String {
        self.header(name)
            .and_then(AMQPValue::as_long_string)
            .map(ToString::to_string)
            .unwrap_or_default()
    }
}
