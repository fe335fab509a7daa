//! Writing to the outbox, in the caller's transaction. See `sql/enqueue.sql`.

use chrono::{DateTime, Utc};
use serde_json::{Map, Value};

use crate::{
    Error,
    database::{self, Driver, Transaction},
};

/// One statement takes up to this many messages, and stops taking more at this many bytes.
const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;

/// The arguments of `outbox.put`.
pub struct NewMessage {
    pub id: String,
    pub routing_key: String,
    pub payload: Vec<u8>,
    pub content_type: String,
    pub exchange: String,
    pub ordering_key: Option<String>,
    pub headers: Map<String, Value>,
    pub properties: Map<String, Value>,
    pub deliver_at: Option<DateTime<Utc>>,
    pub mandatory: bool,
}

/// Ids that follow the clock keep the newest pages of each index hot.
pub fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

pub fn is_id(text: &str) -> bool {
    uuid::Uuid::parse_str(text).is_ok_and(|id| id.to_string() == text)
}

/// Returns the message's id.
pub async fn enqueue(conn: &mut dyn Driver, m: NewMessage) -> Result<String, Error> {
    m.check_text()?;
    // Each parameter costs the writer a little, and most messages have no more than these.
    if m.headers.is_empty() && m.properties.is_empty() && m.deliver_at.is_none() && m.mandatory {
        database::run(
            conn,
            "SELECT outbox.put($1, $2, $3, $4, $5, NULL, NULL, NULL, $6, true)",
            &[
                &m.routing_key,
                &m.payload,
                &m.content_type,
                &m.exchange,
                &m.ordering_key,
                &m.id,
            ],
        )
        .await?;
        return Ok(m.id);
    }
    database::run(
        conn,
        "SELECT outbox.put($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        &[
            &m.routing_key,
            &m.payload,
            &m.content_type,
            &m.exchange,
            &m.ordering_key,
            &unless_empty(m.headers),
            &unless_empty(m.properties),
            &m.deliver_at,
            &m.id,
            &m.mandatory,
        ],
    )
    .await?;
    Ok(m.id)
}

/// Enqueues all of them or none, in order, and returns their ids. It holds one batch at a time.
pub async fn enqueue_all(
    conn: &mut dyn Driver,
    mut messages: impl Iterator<Item = Result<NewMessage, Error>>,
) -> Result<Vec<String>, Error> {
    let transaction = Transaction::join_or_begin(conn).await?;
    let work = async {
        let mut ids = Vec::new();
        loop {
            let batch = Batch::take_from(&mut messages)?;
            if batch.ids.is_empty() {
                return Ok(ids);
            }
            batch.enqueue(conn).await?;
            ids.extend(batch.ids);
        }
    };
    let result = work.await;
    transaction.end(conn, result).await
}

/// Returns whether the delayed message with this id will never be delivered.
pub async fn withdraw(conn: &mut dyn Driver, id: &str) -> Result<bool, Error> {
    let id = database::storable(id);
    database::one(conn, "SELECT outbox.withdraw($1)", &[&id]).await
}

/// Messages as one array for each column.
#[derive(Default)]
struct Batch {
    routing_keys: Vec<String>,
    payloads: Vec<Vec<u8>>,
    content_types: Vec<String>,
    exchanges: Vec<String>,
    ordering_keys: Vec<Option<String>>,
    headers: Vec<Option<Value>>,
    properties: Vec<Option<Value>>,
    deliver_at: Vec<Option<DateTime<Utc>>>,
    ids: Vec<String>,
    mandatory: Vec<bool>,
}

impl Batch {
    fn take_from(
        messages: &mut impl Iterator<Item = Result<NewMessage, Error>>,
    ) -> Result<Self, Error> {
        let (mut batch, mut bytes) = (Self::default(), 0);
        while batch.ids.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some(message) = messages.next().transpose()?
        {
            message.check_text()?;
            bytes += message.payload.len();
            batch.routing_keys.push(message.routing_key);
            batch.payloads.push(message.payload);
            batch.content_types.push(message.content_type);
            batch.exchanges.push(message.exchange);
            batch.ordering_keys.push(message.ordering_key);
            batch.headers.push(unless_empty(message.headers));
            batch.properties.push(unless_empty(message.properties));
            batch.deliver_at.push(message.deliver_at);
            batch.ids.push(message.id);
            batch.mandatory.push(message.mandatory);
        }
        Ok(batch)
    }

    async fn enqueue(&self, conn: &mut dyn Driver) -> Result<(), Error> {
        database::run(
            conn,
            "SELECT count(outbox.put(routing_key, payload, content_type, exchange, ordering_key,
                 headers, properties, deliver_at, id, mandatory))
             FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
                 m (routing_key, payload, content_type, exchange, ordering_key,
                    headers, properties, deliver_at, id, mandatory)",
            &[
                &self.routing_keys,
                &self.payloads,
                &self.content_types,
                &self.exchanges,
                &self.ordering_keys,
                &self.headers,
                &self.properties,
                &self.deliver_at,
                &self.ids,
                &self.mandatory,
            ],
        )
        .await
    }
}

fn unless_empty(object: Map<String, Value>) -> Option<Value> {
    (!object.is_empty()).then_some(Value::Object(object))
}

impl NewMessage {
    /// The checks that SQL cannot make: PostgreSQL refuses a zero character before it sees the
    /// field, and its own forms of `enqueue` have a fixed content type.
    pub(crate) fn check_text(&self) -> Result<(), Error> {
        if self.content_type.len() > 255 {
            return Err(Error::Invalid(
                "outbox: content_type is too long: shorten it to 255 bytes or fewer".into(),
            ));
        }
        let zero = |text: &String| text.contains('\0');
        let fields = [
            ("routing_key", zero(&self.routing_key)),
            ("exchange", zero(&self.exchange)),
            ("content_type", zero(&self.content_type)),
            ("ordering_key", self.ordering_key.iter().any(zero)),
            ("message_id", zero(&self.id)),
            ("headers", has_zero(&self.headers)),
            ("properties", has_zero(&self.properties)),
        ];
        match fields.into_iter().find(|(_, bad)| *bad) {
            Some((field, _)) => Err(Error::Invalid(format!(
                "outbox: {field} has a zero character, which only the payload may have: \
                 remove or encode it"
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
    object
        .iter()
        .any(|(name, value)| name.contains('\0') || in_value(value))
}
