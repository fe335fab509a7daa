//! The connection to the service's queue. It publishes nothing.

use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use lapin::{
    AsyncTcpStream, Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions},
    tcp::AMQPUriTcpExt,
    types::FieldTable,
};

use super::{
    Broker, NOT_FOUND, Subscription, Topology, code_of, convert,
    filter::FrameFilter,
    inspect::{self, QueueLook},
    is_access_refused, request,
};

/// Dropping it requeues whatever it has not acked.
pub struct Consumer {
    connection: Connection,
    queue: String,
    pub(super) filter: FrameFilter,
}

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
        Ok(Self {
            connection,
            queue: broker.topology.queue.clone(),
            filter,
        })
    }

    /// Subscribes, with at most `prefetch` deliveries unacked.
    pub async fn subscribe(&self, prefetch: u16) -> Result<Subscription<'_>> {
        let channel = request(self.connection.create_channel()).await?;
        Subscription::start(self, channel, &self.queue, prefetch)
            .await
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
            Err(error) if is_access_refused(&error) => Ok(()),
            looked => looked,
        }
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
