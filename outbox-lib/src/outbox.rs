//! Writing to the outbox.

use chrono::{DateTime, Utc};
use diesel::{PgConnection, RunQueryDsl};
use serde_json::{Map, Value};

use crate::{
    BoxError, Error,
    request::{Param, Request},
    sql, trace,
};

/// A message about to be enqueued. Get one from [`Message::outgoing`](crate::Message::outgoing),
/// or make a raw one with [`Outgoing::new`].
#[must_use = "nothing is sent until `enqueue` is called"]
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

/// Those of `outbox.put`, in its order.
type PutArguments = (
    String,
    Vec<u8>,
    String,
    String,
    Option<String>,
    Option<Value>,
    Option<Value>,
    Option<DateTime<Utc>>,
    String,
    bool,
);

impl Outgoing {
    /// A message for `outbox.events`, whose body is exactly `payload`.
    pub fn new(routing_key: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self::encoded(routing_key, Ok(payload.into()))
    }

    pub(crate) fn encoded(routing_key: impl Into<String>, payload: Result<Vec<u8>, BoxError>) -> Self {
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

    /// Holds it back until this time, by the database's clock.
    pub fn deliver_at(mut self, time: DateTime<Utc>) -> Self {
        self.deliver_at = Some(time);
        self
    }

    /// Chooses its id, in place of a new UUID. Workers handle each id once for each sender and name.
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
    pub fn enqueue(self, conn: &mut PgConnection) -> Result<String, Error> {
        let (request, id) = self.request()?;
        request.execute(conn)?;
        Ok(id)
    }

    /// Like [`enqueue`](Self::enqueue) for each, in order, but with one round trip for up to a
    /// thousand. Returns their ids. If it fails inside your transaction, roll that back.
    pub fn enqueue_all(
        conn: &mut PgConnection,
        messages: impl IntoIterator<Item = Self>,
    ) -> Result<Vec<String>, Error> {
        let put = "SELECT count(outbox.put(routing_key, payload, content_type, exchange, ordering_key, headers, properties,
                deliver_at, id, mandatory))
            FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
                m (routing_key, payload, content_type, exchange, ordering_key, headers, properties, deliver_at, id, mandatory)";
        let (mut messages, mut ids) = (messages.into_iter().peekable(), Vec::new());
        sql::atomically(conn, |conn| {
            while messages.peek().is_some() {
                let (mut batch, mut bytes) = (Vec::new(), 0);
                while let Some(message) = messages.next_if(|_| batch.len() < 1000 && bytes < 4 << 20) {
                    let checked = message.check()?;
                    bytes += checked.1.len();
                    batch.push(checked);
                }
                let c: (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                    batch.into_iter().collect();
                sql::run(conn, put, &[&c.0, &c.1, &c.2, &c.3, &c.4, &c.5, &c.6, &c.7, &c.8, &c.9])?;
                ids.extend(c.8);
            }
            Ok(ids)
        })
    }

    /// Also gives the message's id.
    pub(crate) fn request(self) -> Result<(Request, String), Error> {
        let (routing_key, payload, content_type, exchange, key, headers, properties, deliver_at, id, mandatory) =
            self.check()?;
        let mut params = vec![
            Param::text(routing_key),
            Param::Bytes(payload),
            Param::text(content_type),
            Param::text(exchange),
            Param::Text(key),
            Param::text(&id),
        ];
        // Each parameter costs the writer a little, and most messages have no more than these.
        if headers.is_none() && properties.is_none() && deliver_at.is_none() && mandatory {
            let sql = "SELECT outbox.put($1, $2, $3, $4, $5, NULL, NULL, NULL, $6, true)";
            return Ok((Request { sql, params }, id));
        }
        params.extend([headers, properties].map(|object| Param::Text(object.as_ref().map(Value::to_string))));
        params.extend([Param::Time(deliver_at), Param::Flag(mandatory)]);
        Ok((Request { sql: "SELECT outbox.put($1, $2, $3, $4, $5, $7::jsonb, $8::jsonb, $9, $6, $10)", params }, id))
    }

    fn check(mut self) -> Result<PutArguments, Error> {
        if !self.headers.contains_key("traceparent") {
            self.headers.extend(trace::current());
        }
        self.check_text()?;
        let payload = self.payload.map_err(Error::encode(&self.routing_key))?;
        let id = self.message_id.unwrap_or_else(|| uuid::Uuid::now_v7().to_string());
        let [headers, properties] =
            [self.headers, self.properties].map(|map| (!map.is_empty()).then_some(Value::Object(map)));
        let Self { routing_key, content_type, exchange, ordering_key, deliver_at, mandatory, .. } = self;
        Ok((routing_key, payload, content_type, exchange, ordering_key, headers, properties, deliver_at, id, mandatory))
    }

    /// The checks that SQL cannot make: PostgreSQL refuses a zero character before it sees the
    /// field, and its own forms of `enqueue` have a fixed content type.
    fn check_text(&self) -> Result<(), Error> {
        if self.content_type.len() > 255 {
            return Err(Error::Invalid("outbox: content_type is too long: shorten it to 255 bytes or fewer".into()));
        }
        let zero = |text: &String| text.contains('\0');
        let fields = [
            ("routing_key", zero(&self.routing_key)),
            ("exchange", zero(&self.exchange)),
            ("content_type", zero(&self.content_type)),
            ("ordering_key", self.ordering_key.iter().any(zero)),
            ("message_id", self.message_id.iter().any(zero)),
            ("headers", has_zero(&self.headers)),
            ("properties", has_zero(&self.properties)),
        ];
        match fields.into_iter().find(|(_, bad)| *bad) {
            Some((field, _)) => Err(Error::Invalid(format!(
                "outbox: {field} has a zero character, which only the payload may have: remove or encode it"
            ))),
            None => Ok(()),
        }
    }
}

fn has_zero(object: &Map<String, Value>) -> bool {
    fn in_value(value: &Value) -> bool {
        match value {
            Value::String(text) => text.contains('\0'),
            Value::Array(items) => items.iter().any(in_value),
            Value::Object(object) => has_zero(object),
            _ => false,
        }
    }
    object.iter().any(|(name, value)| name.contains('\0') || in_value(value))
}
