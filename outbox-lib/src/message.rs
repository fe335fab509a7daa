//! Typed messages.

use diesel::PgConnection;
use serde::{Serialize, de::DeserializeOwned};

use crate::{BoxError, Error, Outgoing};

/// A type that can be sent and received. It needs only a name.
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
        crate::json::decode(payload)
    }

    /// Publishes this event if, and only if, the transaction commits. Returns the message's id.
    fn enqueue(&self, conn: &mut PgConnection) -> Result<String, Error> {
        self.outgoing().enqueue(conn)
    }

    /// [`enqueue`](Self::enqueue), on an async connection.
    #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
    fn enqueue_async<D>(
        &self,
        conn: &mut impl crate::AsyncLink<D>,
    ) -> impl Future<Output = Result<String, Error>> + Send {
        self.outgoing().enqueue_async(conn)
    }

    /// Keeps this event in order with all other messages that have the same key.
    fn ordered_by(&self, key: impl ToString) -> Outgoing {
        self.outgoing().ordered_by(key)
    }

    /// Starts a message with more options, such as headers or a delay.
    fn outgoing(&self) -> Outgoing {
        Outgoing::encoded(Self::NAME, self.encode()).exchange(Self::EXCHANGE).content_type(Self::CONTENT_TYPE)
    }
}

/// A message for one service. Sagas are made of these.
pub trait Command: Message {
    /// The service that handles it.
    const SERVICE: &'static str;
    /// What its handler answers, as JSON.
    type Reply: Serialize + DeserializeOwned + 'static;

    /// Sends this command outside any saga, if the transaction commits. Nobody hears its reply.
    fn send(&self, conn: &mut PgConnection) -> Result<String, Error> {
        self.outgoing().to_service(Self::SERVICE).enqueue(conn)
    }

    /// [`send`](Self::send), on an async connection.
    #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
    fn send_async<D>(&self, conn: &mut impl crate::AsyncLink<D>) -> impl Future<Output = Result<String, Error>> + Send {
        self.outgoing().to_service(Self::SERVICE).enqueue_async(conn)
    }
}
