//! Typed messages.

use serde::{Serialize, de::DeserializeOwned};

use super::Outgoing;
use crate::{AsyncLink, BoxError, Error};

/// A type that can be sent and received. It needs only a name.
///
/// ```
/// use outbox_lib::{Error, Message};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct OrderPlaced {
///     id: i64,
/// }
///
/// impl Message for OrderPlaced {
///     const NAME: &str = "order.placed";
/// }
///
/// async fn place(pool: &sqlx::PgPool, id: i64) -> Result<(), Error> {
///     let mut tx = pool.begin().await?;
///     sqlx::query("INSERT INTO orders (id) VALUES ($1)").bind(id).execute(&mut *tx).await?;
///     OrderPlaced { id }.enqueue_async(&mut tx).await?;
///     Ok(tx.commit().await?)
/// }
/// ```
pub trait Message: Serialize + DeserializeOwned {
    /// The AMQP `type`, and an event's routing key.
    const NAME: &'static str;
    /// Where the event is published, and where a [`Worker`](crate::Worker) subscribes to it.
    const EXCHANGE: &'static str = "outbox.events";
    /// The AMQP `content_type`. Change it together with `encode` and `decode`.
    const CONTENT_TYPE: &'static str = "application/json";

    /// Makes the payload: JSON by default.
    fn encode(&self) -> Result<Vec<u8>, BoxError> {
        Ok(serde_json::to_vec(self)?)
    }

    /// Reads a payload: JSON by default, with or without a byte order mark.
    fn decode(payload: &[u8]) -> Result<Self, BoxError> {
        outbox_core::json::decode(payload)
    }

    /// [`enqueue_async`](Self::enqueue_async), on a blocking connection.
    #[cfg(feature = "diesel")]
    fn enqueue(&self, conn: &mut diesel::PgConnection) -> Result<String, Error> {
        self.outgoing().enqueue(conn)
    }

    /// Publishes this event if, and only if, the transaction commits. Returns the message's id.
    fn enqueue_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
    ) -> impl Future<Output = Result<String, Error>> + Send {
        self.outgoing().enqueue_async(conn)
    }

    /// Keeps this event in order with all other messages that have the same key.
    fn ordered_by(&self, key: impl ToString) -> Outgoing {
        self.outgoing().ordered_by(key)
    }

    /// Starts a message with more options, such as headers or a delay.
    fn outgoing(&self) -> Outgoing {
        Outgoing::encoded(Self::NAME, self.encode())
            .exchange(Self::EXCHANGE)
            .content_type(Self::CONTENT_TYPE)
    }
}

/// A message for one service. Sagas are made of these.
///
/// ```
/// use outbox_lib::{Command, Message};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Charge {
///     cents: i64,
/// }
///
/// impl Message for Charge {
///     const NAME: &str = "billing.charge";
/// }
///
/// impl Command for Charge {
///     const SERVICE: &str = "billing";
///     type Reply = String;
/// }
/// ```
pub trait Command: Message {
    /// The service that handles it.
    const SERVICE: &'static str;
    /// What its handler answers, as JSON.
    type Reply: Serialize + DeserializeOwned + 'static;

    /// The service that this very command goes to; [`SERVICE`](Self::SERVICE) by default. Choose it
    /// from the command's fields to address a shard.
    ///
    /// A saga stores it at a step's first send. Resends and the undo then go there too.
    fn destination(&self) -> String {
        Self::SERVICE.into()
    }

    /// [`send_async`](Self::send_async), on a blocking connection.
    #[cfg(feature = "diesel")]
    fn send(&self, conn: &mut diesel::PgConnection) -> Result<String, Error> {
        self.outgoing().to_service(self.destination()).enqueue(conn)
    }

    /// Sends this command outside any saga, if the transaction commits. Nobody hears its reply.
    fn send_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
    ) -> impl Future<Output = Result<String, Error>> + Send {
        self.outgoing()
            .to_service(self.destination())
            .enqueue_async(conn)
    }
}
