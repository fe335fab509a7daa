//! A message with all of its options.

use std::fmt;

use chrono::{DateTime, Utc};
use outbox_core::{
    outbox::{self, NewMessage},
    schedules,
};
use serde_json::{Map, Value};

use super::inherited;
#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, BoxError, Error};

/// A message about to be enqueued. Get one from [`Message::outgoing`](crate::Message::outgoing),
/// or make a raw one with [`Outgoing::new`].
///
/// ```no_run
/// # async fn example(tx: &mut sqlx::PgConnection) -> Result<(), outbox_lib::Error> {
/// outbox_lib::Outgoing::new("order.placed", r#"{"id": 7}"#)
///     .content_type("application/json")
///     .ordered_by("order:7")
///     .header("tenant", "acme")
///     .enqueue_async(tx)
///     .await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing is sent until it is enqueued"]
pub struct Outgoing {
    routing_key: String,
    payload: Result<Vec<u8>, BoxError>,
    content_type: String,
    exchange: String,
    ordering_key: Option<String>,
    headers: Map<String, Value>,
    properties: Map<String, Value>,
    deliver_at: Option<DateTime<Utc>>,
    message_id: Option<String>,
    mandatory: bool,
}

impl Outgoing {
    /// A message for `outbox.events`, whose body is exactly `payload`.
    pub fn new(routing_key: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self::encoded(routing_key, Ok(payload.into()))
    }

    pub(crate) fn encoded(
        routing_key: impl Into<String>,
        payload: Result<Vec<u8>, BoxError>,
    ) -> Self {
        Self {
            routing_key: routing_key.into(),
            payload,
            content_type: "application/octet-stream".into(),
            exchange: "outbox.events".into(),
            ordering_key: None,
            headers: Map::new(),
            properties: Map::new(),
            deliver_at: None,
            message_id: None,
            mandatory: true,
        }
    }

    /// Publishes to another exchange. `""` sends to the queue named by the routing key.
    pub fn exchange(mut self, exchange: impl Into<String>) -> Self {
        self.exchange = exchange.into();
        self
    }

    /// Sends it to one service, as a command. It keeps its name.
    pub fn to_service(mut self, service: impl Into<String>) -> Self {
        let name = std::mem::replace(&mut self.routing_key, service.into());
        self.properties.entry("type").or_insert(name.into());
        self.exchange("outbox.commands")
    }

    /// Keeps it in order with all other messages that have the same key.
    pub fn ordered_by(mut self, key: impl ToString) -> Self {
        self.ordering_key = Some(key.to_string());
        self
    }

    /// Sets the AMQP `content_type`.
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.content_type = content_type.into();
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Sets an AMQP property: `content_encoding`, `correlation_id`, `reply_to`, `type`,
    /// `priority` or `expiration`. With an ordering key, a priority does not change the order.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// Holds it back until this time, by the database's clock. Meanwhile it can be
    /// [withdrawn](crate::withdraw_async).
    pub fn deliver_at(mut self, time: DateTime<Utc>) -> Self {
        self.deliver_at = Some(time);
        self
    }

    /// Chooses its id, in place of a new UUID. Workers handle each id once for each sender and
    /// name.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.message_id = Some(id.into());
        self
    }

    /// With `false`, it is fine that no queue listens. By default that is a failure.
    pub fn mandatory(mut self, mandatory: bool) -> Self {
        self.mandatory = mandatory;
        self
    }

    /// Publishes it if, and only if, the transaction commits. Returns the message's id.
    pub async fn enqueue_async<D>(self, conn: &mut impl AsyncLink<D>) -> Result<String, Error> {
        Ok(outbox::enqueue(&mut *conn.driver(), self.finish()?).await?)
    }

    /// Like [`enqueue_async`](Self::enqueue_async) for each, in order, but with one round trip for
    /// up to a thousand. Returns their ids. If it fails inside your transaction, roll that back.
    pub fn enqueue_all_async<D, Link: AsyncLink<D>, Messages: IntoIterator<Item = Self>>(
        conn: &mut Link,
        messages: Messages,
    ) -> impl Future<Output = Result<Vec<String>, Error>> + Send + use<'_, D, Link, Messages> {
        // Collected first, since rustc often cannot prove that an iterator with a closure is
        // `Send`.
        let messages = Vec::from_iter(messages.into_iter().map(Self::finish));
        async { Ok(outbox::enqueue_all(&mut *conn.driver(), messages.into_iter()).await?) }
    }

    /// [`enqueue_async`](Self::enqueue_async), on a blocking connection.
    #[cfg(feature = "diesel")]
    pub fn enqueue(self, conn: &mut diesel::PgConnection) -> Result<String, Error> {
        Ok(blocking(conn, async |conn| {
            outbox::enqueue(conn, self.finish()?).await
        })?)
    }

    /// [`enqueue_all_async`](Self::enqueue_all_async), on a blocking connection.
    #[cfg(feature = "diesel")]
    pub fn enqueue_all(
        conn: &mut diesel::PgConnection,
        messages: impl IntoIterator<Item = Self>,
    ) -> Result<Vec<String>, Error> {
        let messages = messages.into_iter().map(Self::finish);
        Ok(blocking(conn, async |conn| {
            outbox::enqueue_all(conn, messages).await
        })?)
    }

    /// Sends it at each tick of a cron expression, in an IANA time zone, once the transaction has
    /// committed. Each tick is sent once, and ticks that were missed collapse into one.
    ///
    /// It replaces the schedule with the same `name`, so every process may call it at its start.
    ///
    /// ```no_run
    /// # async fn example(conn: &mut sqlx::PgConnection) -> Result<(), outbox_lib::Error> {
    /// outbox_lib::Outgoing::new("report.due", "")
    ///     .schedule_async(conn, "nightly-report", "30 2 * * *", "Europe/Warsaw")
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub async fn schedule_async<D>(
        self,
        conn: &mut impl AsyncLink<D>,
        name: &str,
        cron: &str,
        time_zone: &str,
    ) -> Result<(), Error> {
        let message = self.finish_recurring()?;
        Ok(schedules::save(&mut *conn.driver(), name, cron, time_zone, message).await?)
    }

    /// [`schedule_async`](Self::schedule_async), on a blocking connection.
    #[cfg(feature = "diesel")]
    pub fn schedule(
        self,
        conn: &mut diesel::PgConnection,
        name: &str,
        cron: &str,
        time_zone: &str,
    ) -> Result<(), Error> {
        Ok(blocking(conn, async |conn| {
            schedules::save(conn, name, cron, time_zone, self.finish_recurring()?).await
        })?)
    }

    fn finish_recurring(self) -> Result<NewMessage, outbox_core::Error> {
        if self.deliver_at.is_some() || self.message_id.is_some() {
            return Err(outbox_core::Error::Invalid(
                "each tick has its own time and id: leave out `deliver_at` and `id`".into(),
            ));
        }
        let mut message = self.finish()?;
        // The trace that saves a schedule must not go on for ever.
        let headers = &mut message.headers;
        headers.retain(|name, _| name != "traceparent" && name != "tracestate");
        Ok(message)
    }

    fn finish(self) -> Result<NewMessage, outbox_core::Error> {
        Ok(NewMessage {
            id: self.message_id.unwrap_or_else(outbox::new_id),
            payload: self
                .payload
                .map_err(outbox_core::Error::encode(&self.routing_key))?,
            routing_key: self.routing_key,
            content_type: self.content_type,
            exchange: self.exchange,
            ordering_key: self.ordering_key,
            headers: inherited::add_to(self.headers),
            properties: self.properties,
            deliver_at: self.deliver_at,
            mandatory: self.mandatory,
        })
    }
}

/// It leaves out the payload and the headers, which must not reach a log.
impl fmt::Debug for Outgoing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outgoing")
            .field("exchange", &self.exchange)
            .field("routing_key", &self.routing_key)
            .field("id", &self.message_id)
            .finish_non_exhaustive()
    }
}
