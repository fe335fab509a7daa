//! Takes deliveries from the service's queue, on a connection that publishes nothing.

use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{FutureExt, StreamExt, stream::Fuse};
use lapin::{
    AsyncTcpStream, Channel, Connection, ExchangeKind,
    options::{
        BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicQosOptions,
        ExchangeDeclareOptions, QueueBindOptions,
    },
    tcp::AMQPUriTcpExt,
    types::FieldTable,
};

use super::{
    ACCESS_REFUSED, Broker, NOT_FOUND, Topology, code_of, convert,
    filter::FrameFilter,
    inspect::{self, QueueLook},
    request,
};
use crate::transport::envelope::Envelope;

const BATCH: usize = 500;
const LARGE: usize = 1 << 20;
const TAG: &str = "outbox-relay";

/// Dropping it requeues whatever it has not acked.
pub struct Consumer {
    connection: Connection,
    channel: Channel,
    queue: String,
    filter: FrameFilter,
}

/// Deliveries in the order they came.
pub struct Delivery {
    pub messages: Vec<Envelope>,
    /// More may be waiting.
    pub is_full: bool,
    pub last_tag: u64,
}

/// Fused, because lapin reports the end only once, and that may be while a batch is being gathered.
pub struct Deliveries(Fuse<lapin::Consumer>);

impl Consumer {
    pub async fn connect(broker: &Broker) -> Result<Self> {
        let (connection, filter) = broker
            .connect("consumer", async |node, properties| {
                let runtime = async_rs::Runtime::tokio_current();
                let (filter, socket) = FrameFilter::new(
                    node.uri
                        .connect_with_config_async(node.tls()?.as_ref(), &runtime)
                        .await?,
                )?;
                let socket = Mutex::new(Some(socket));
                let hand_over = async move |_, _| {
                    let socket = socket.lock().ok().and_then(|mut socket| socket.take());
                    Ok(AsyncTcpStream::Plain(socket.ok_or(
                        std::io::Error::from(std::io::ErrorKind::NotConnected),
                    )?))
                };
                Ok((
                    Connection::connector(node.uri.clone(), runtime, hand_over, properties).await?,
                    filter,
                ))
            })
            .await?;
        broker.topology.declare(&connection).await?;
        let channel = request(connection.create_channel()).await?;
        Ok(Self {
            connection,
            channel,
            queue: broker.topology.queue.clone(),
            filter,
        })
    }

    /// Subscribes, with at most `prefetch` deliveries unacked.
    pub async fn start(&self, prefetch: u16) -> Result<Deliveries> {
        request(self.channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        let consume = self.channel.basic_consume(
            self.queue.as_str().into(),
            TAG.into(),
            BasicConsumeOptions::default(),
            FieldTable::default(),
        );
        request(consume)
            .await
            .map(|consumer| Deliveries(consumer.fuse()))
            .with_context(|| format!("cannot consume the queue {:?}", self.queue))
    }

    pub async fn look_at_queue(&self) -> Result<QueueLook> {
        let channel = request(self.connection.create_channel()).await?;
        inspect::look_at_queue(&channel, &self.queue).await
    }

    /// Whether the queue is gone, or says that it has no consumer.
    pub async fn is_missing(&self) -> bool {
        match self.look_at_queue().await {
            Ok(queue) => queue.consumers == 0 && !queue.was_slow,
            // Other errors say nothing of the queue: this user may not be allowed to look.
            Err(error) => code_of(&error) == Some(NOT_FOUND),
        }
    }

    pub fn lost(&self) -> String {
        format!(
            "the queue {:?} has lost this consumer: it may have been deleted",
            self.queue
        )
    }

    /// Restores the relay's own exchanges and bindings, if it declares them.
    pub async fn rebind(&self, topology: &Topology) -> Result<()> {
        topology.rebind(&self.connection).await
    }

    /// Fails if the exchange does not exist.
    pub async fn check_exchange(&self, exchange: &str) -> Result<()> {
        let channel = request(self.connection.create_channel()).await?;
        let passive = ExchangeDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let (name, kind) = (convert::short(exchange), ExchangeKind::Topic);
        match request(channel.exchange_declare(name, kind, passive, FieldTable::default())).await {
            // Newer brokers want a permission even to look.
            Err(error) if code_of(&error) == Some(ACCESS_REFUSED) => Ok(()),
            looked => looked,
        }
    }

    /// Asks for no more. What is on its way still arrives, and then the deliveries end.
    pub async fn cancel(&self) -> Result<()> {
        request(
            self.channel
                .basic_cancel(TAG.into(), BasicCancelOptions::default()),
        )
        .await
    }

    /// The oldest `count` deliveries have left memory, so more may be read.
    pub fn note_stored(&self, count: usize) {
        self.filter.settle(count);
    }

    /// Acks every delivery up to this one.
    pub async fn ack(&self, last_tag: u64) -> Result<()> {
        request(
            self.channel
                .basic_ack(last_tag, BasicAckOptions { multiple: true }),
        )
        .await
    }

    /// Adds or removes a binding of the queue.
    pub async fn bind(&self, exchange: &str, pattern: &str, wanted: bool) -> Result<()> {
        // A refusal closes the channel, so this cannot share the deliveries' one.
        let channel = request(self.connection.create_channel()).await?;
        let (queue, exchange, pattern) = (
            self.queue.as_str().into(),
            convert::short(exchange),
            convert::short(pattern),
        );
        if wanted {
            request(channel.queue_bind(
                queue,
                exchange,
                pattern,
                QueueBindOptions::default(),
                FieldTable::default(),
            ))
            .await
        } else {
            request(channel.queue_unbind(queue, exchange, pattern, FieldTable::default())).await
        }
    }

    pub async fn close(&self) -> Result<()> {
        ensure!(
            self.connection.status().connected(),
            "the link to the broker is closed"
        );
        request(self.connection.close(200, "stopping".into())).await
    }
}

impl Deliveries {
    /// Waits for a delivery, and takes those that have come with it. `None` after a cancel.
    pub async fn next(&mut self) -> Result<Option<Delivery>> {
        let (mut messages, mut last_tag) = (Vec::new(), 0);
        let mut next = self.0.next().await;
        while let Some(delivery) = next {
            let delivery =
                delivery.map_err(|error| anyhow!("the link to the broker failed: {error}"))?;
            last_tag = delivery.delivery_tag;
            messages.push(convert::to_envelope(
                &delivery.exchange,
                &delivery.routing_key,
                &delivery.properties,
                delivery.data,
            ));
            next = if messages.len() < BATCH {
                self.0.next().now_or_never().flatten()
            } else {
                None
            };
        }
        let bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        Ok((!messages.is_empty()).then_some(Delivery {
            is_full: messages.len() == BATCH || bytes >= LARGE,
            messages,
            last_tag,
        }))
    }
}
