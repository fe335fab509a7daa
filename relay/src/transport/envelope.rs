//! A message on its way to or from the broker, in the terms that the database uses.

use serde_json::{Map, Value};

/// The property that holds a foreign publisher's headers exactly, where JSON cannot.
pub const RAW_HEADERS: &str = "raw_headers";

#[derive(Default)]
pub struct Envelope {
    pub message_id: String,
    /// The AMQP `type`. By default, the routing key.
    pub name: Option<String>,
    pub exchange: String,
    pub routing_key: String,
    pub ordering_key: Option<String>,
    pub content_type: Option<String>,
    pub headers: Map<String, Value>,
    /// The other AMQP properties, by name.
    pub properties: Map<String, Value>,
    /// Seconds since 1970.
    pub timestamp: u64,
    pub mandatory: bool,
    pub payload: Vec<u8>,
}

impl Envelope {
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.routing_key)
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.properties.get(name)?.as_str()
    }
}

pub fn from_column(column: Option<Value>) -> Map<String, Value> {
    match column {
        Some(Value::Object(map)) => map,
        _ => Map::new(),
    }
}

pub fn to_column(map: Map<String, Value>) -> Option<Value> {
    (!map.is_empty()).then_some(Value::Object(map))
}
