//! Between AMQP's properties and an [`Envelope`].

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::{
    BasicProperties,
    types::{
        AMQPValue, FieldTable, ShortString, generation::gen_field_table, parsing::parse_field_table,
    },
};
use serde_json::{Map, Value};

use crate::transport::envelope::{Envelope, RAW_HEADERS};

const PERSISTENT: u8 = 2;
const ORDERING_KEY: &str = "outbox-ordering-key";
/// Carries the priority of a message that has an ordering key. As a property, it would let the
/// message overtake earlier ones of its key, since quorum queues honour priorities from RabbitMQ
/// 4.0 on.
const PRIORITY: &str = "outbox-priority";

/// The database checks lengths on the way in. Only escaped foreign text can be longer.
pub fn short(text: &str) -> ShortString {
    ShortString::truncated(text)
}

pub fn to_properties(message: &Envelope, service: &str) -> BasicProperties {
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_message_id(short(&message.message_id))
        .with_type(short(message.name()))
        .with_timestamp(message.timestamp);
    if let Some(content_type) = &message.content_type {
        properties = properties.with_content_type(short(content_type));
    }
    // A message that a plain consumer gave back keeps its sender, even if that was nobody.
    if let Some(sender) =
        Some(message.property("app_id").unwrap_or(service)).filter(|sender| !sender.is_empty())
    {
        properties = properties.with_app_id(short(sender));
    }
    let is_keyed = message.ordering_key.is_some();
    for (name, value) in &message.properties {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        properties = match (name.as_str(), text.parse::<u64>()) {
            ("content_encoding", _) => properties.with_content_encoding(short(&text)),
            ("correlation_id", _) => properties.with_correlation_id(short(&text)),
            ("reply_to", _) => properties.with_reply_to(short(&text)),
            ("expiration", _) => properties.with_expiration(short(&text)),
            ("priority", Ok(priority)) if !is_keyed => {
                properties.with_priority(priority.try_into().unwrap_or(u8::MAX))
            }
            ("timestamp", Ok(seconds)) => properties.with_timestamp(seconds),
            _ => properties,
        };
    }
    let headers = headers(message);
    if headers.inner().is_empty() {
        properties
    } else {
        properties.with_headers(headers)
    }
}

fn headers(message: &Envelope) -> FieldTable {
    let mut table = to_table(&message.headers);
    let raw = message
        .property(RAW_HEADERS)
        .and_then(|raw| BASE64_STANDARD.decode(raw).ok());
    if let Some((_, exact)) = raw.as_deref().and_then(|raw| parse_field_table(raw).ok()) {
        // A header that nobody has changed since it came keeps its exact type.
        for (name, value) in &exact {
            if message.headers.get(&escape(name.as_str().as_bytes())) == Some(&to_json(value)) {
                table.insert(name.clone(), value.clone());
            }
        }
    }
    if let Some(key) = &message.ordering_key {
        table.insert(
            ORDERING_KEY.into(),
            AMQPValue::LongString(key.as_str().into()),
        );
        if let Some(priority) = message
            .properties
            .get("priority")
            .filter(|priority| !priority.is_null())
        {
            table.insert(PRIORITY.into(), to_amqp(priority));
        }
    }
    table
}

pub fn to_table(object: &Map<String, Value>) -> FieldTable {
    std::collections::BTreeMap::from_iter(
        object
            .iter()
            .map(|(name, value)| (short(name), to_amqp(value))),
    )
    .into()
}

fn to_amqp(value: &Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => AMQPValue::LongLongInt(whole),
            None => number.as_f64().map_or(AMQPValue::Void, AMQPValue::Double),
        },
        Value::String(text) => AMQPValue::LongString(text.as_str().into()),
        Value::Array(items) => {
            AMQPValue::FieldArray(Vec::from_iter(items.iter().map(to_amqp)).into())
        }
        Value::Object(object) => AMQPValue::FieldTable(to_table(object)),
    }
}

pub fn to_envelope(
    exchange: &ShortString,
    routing_key: &ShortString,
    from: &BasicProperties,
    payload: Vec<u8>,
) -> Envelope {
    let text = |text: &ShortString| escape(text.as_str().as_bytes());
    let texts = [
        ("app_id", from.app_id()),
        ("content_encoding", from.content_encoding()),
        ("correlation_id", from.correlation_id()),
        ("reply_to", from.reply_to()),
        ("expiration", from.expiration()),
        ("user_id", from.user_id()),
    ];
    let mut properties = Map::from_iter(
        texts
            .iter()
            .filter_map(|(name, value)| Some(((*name).into(), text(value.as_ref()?).into()))),
    );
    properties.extend(
        from.priority()
            .map(|priority| ("priority".into(), priority.into())),
    );
    properties.extend(
        from.timestamp()
            .map(|seconds| ("timestamp".into(), seconds.into())),
    );
    let headers = from.headers().as_ref().map(to_object).unwrap_or_default();
    if let Some(priority) = headers
        .get(PRIORITY)
        .filter(|_| headers.contains_key(ORDERING_KEY))
    {
        properties.entry("priority").or_insert(priority.clone());
    }
    if let Some(exact) = from
        .headers()
        .as_ref()
        .filter(|exact| to_table(&headers) != **exact)
        && let Ok(raw) = gen_field_table(exact)(Vec::new().into())
    {
        properties.insert(RAW_HEADERS.into(), BASE64_STANDARD.encode(raw.write).into());
    }
    Envelope {
        message_id: from.message_id().as_ref().map(text).unwrap_or_default(),
        name: from
            .kind()
            .as_ref()
            .filter(|kind| !kind.is_empty())
            .map(text),
        exchange: text(exchange),
        routing_key: text(routing_key),
        content_type: from.content_type().as_ref().map(text),
        headers,
        properties,
        payload,
        ..Envelope::default()
    }
}

/// A message as a consumer would get it, once it has been through the broker.
pub fn as_delivered(message: &Envelope, service: &str) -> Envelope {
    let mut delivered = to_envelope(
        &short(&message.exchange),
        &short(&message.routing_key),
        &to_properties(message, service),
        message.payload.clone(),
    );
    delivered.headers.remove("BCC");
    delivered
}

fn to_object(table: &FieldTable) -> Map<String, Value> {
    table
        .into_iter()
        .map(|(name, value)| (escape(name.as_str().as_bytes()), to_json(value)))
        .collect()
}

fn to_json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortShortUInt(number) => (*number).into(),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::ShortUInt(number) => (*number).into(),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongUInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(seconds) => (*seconds).into(),
        AMQPValue::Float(number) => (*number).into(),
        AMQPValue::Double(number) => (*number).into(),
        AMQPValue::DecimalValue(decimal) => {
            (f64::from(decimal.value) / 10f64.powi(decimal.scale.into())).into()
        }
        AMQPValue::ShortString(text) => escape(text.as_str().as_bytes()).into(),
        AMQPValue::LongString(text) => escape(text.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => BASE64_STANDARD.encode(bytes.as_slice()).into(),
        AMQPValue::FieldArray(items) => items.into_iter().map(to_json).collect(),
        AMQPValue::FieldTable(table) => to_object(table).into(),
    }
}

/// Text that PostgreSQL accepts: zero bytes and invalid UTF-8 become `%00`, `%FF` and so on.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text += &chunk.valid().replace('\0', "%00");
        for byte in chunk.invalid() {
            let _ = write!(text, "%{byte:02X}");
        }
    }
    text
}
