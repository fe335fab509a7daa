//! A batch of deliveries, as the arguments of `outbox.store`.

use serde_json::Value;

use crate::transport::{
    amqp::DLX,
    envelope::{Envelope, to_column},
    foreign::{self, Identity},
};

#[derive(Default)]
pub struct Columns {
    pub senders: Vec<String>,
    pub message_ids: Vec<Option<String>>,
    pub names: Vec<String>,
    pub exchanges: Vec<String>,
    pub routing_keys: Vec<String>,
    pub content_types: Vec<Option<String>>,
    pub headers: Vec<Option<Value>>,
    pub properties: Vec<Option<Value>>,
    pub payloads: Vec<Vec<u8>>,
    pub deaths: Vec<Option<String>>,
}

impl Columns {
    pub fn new(service: &str, messages: Vec<Envelope>) -> Self {
        let rejected = format!("rejected.{service}");
        let mut c = Columns::default();
        for mut message in messages {
            let death = if message.exchange == DLX && message.routing_key == rejected {
                address_back(&mut message)
            } else {
                None
            };
            // A message that goes back to a plain consumer stays as it was on the wire.
            let identity = if death.is_some() {
                Identity::on_the_wire(&message)
            } else {
                foreign::identify(&mut message)
            };
            c.senders.push(identity.sender);
            c.names.push(identity.name);
            c.message_ids.push(identity.id);
            c.exchanges.push(message.exchange);
            c.routing_keys.push(message.routing_key);
            c.content_types.push(message.content_type);
            c.headers.push(to_column(message.headers));
            c.properties.push(to_column(message.properties));
            c.payloads.push(message.payload);
            c.deaths.push(death);
        }
        c
    }

    /// The sender and the ordering key of each delivery that goes to the inbox.
    pub fn lines(&self) -> impl Iterator<Item = Option<(&str, &str)>> {
        let rows = self.senders.iter().zip(&self.headers).zip(&self.deaths);
        rows.filter(|(_, death)| death.is_none())
            .map(|((sender, headers), _)| {
                let key = headers.as_ref()?.get("outbox-ordering-key")?.as_str()?;
                Some((sender.as_str(), key))
            })
    }

    /// Lets `change` replace any text but the payloads.
    pub fn change_texts(&mut self, change: &mut impl FnMut(&mut String)) {
        let required = [
            &mut self.senders,
            &mut self.names,
            &mut self.exchanges,
            &mut self.routing_keys,
        ];
        required.into_iter().flatten().for_each(&mut *change);
        let optional = [&mut self.message_ids, &mut self.content_types];
        optional
            .into_iter()
            .flatten()
            .flatten()
            .for_each(&mut *change);
        for value in self
            .headers
            .iter_mut()
            .chain(&mut self.properties)
            .flatten()
        {
            change_texts_in(value, change);
        }
    }
}

fn change_texts_in(value: &mut Value, change: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => change(text),
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| change_texts_in(item, change)),
        Value::Object(fields) => {
            for (mut name, mut field) in std::mem::take(fields) {
                change(&mut name);
                change_texts_in(&mut field, change);
                fields.insert(name, field);
            }
        }
        _ => {}
    }
}

/// Readdresses a message that a plain queue dead-lettered to that queue alone. Returns the
/// broker's reason, or `None` if the broker did not send it.
fn address_back(message: &mut Envelope) -> Option<String> {
    let death = message.headers.get("x-death")?.get(0)?.clone();
    let (queue, reason) = (death["queue"].as_str()?, death["reason"].as_str()?);
    if queue.len() > 255 || !["rejected", "expired", "maxlen", "delivery_limit"].contains(&reason) {
        return None;
    }
    // CC would copy it to other queues, and the broker's own notes would count against it.
    let stale = |name: &str| {
        [
            "CC",
            "BCC",
            "x-death",
            "x-delivery-count",
            "x-acquired-count",
        ]
        .contains(&name)
            || name.contains("-death-") && name.starts_with("x-")
    };
    message.headers.retain(|name, _| !stale(name));
    let first_key = message
        .headers
        .entry("outbox-routing-key")
        .or_insert(death["routing-keys"][0].clone())
        .clone();
    message
        .headers
        .entry("outbox-exchange")
        .or_insert(death["exchange"].clone());
    message.name = message.name.take().or(first_key.as_str().map(Into::into));
    message.properties.entry("app_id").or_insert("".into());
    message.routing_key = queue.into();
    Some(reason.into())
}
