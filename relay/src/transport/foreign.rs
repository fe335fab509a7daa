//! Who sent a delivery, and what its name and id are. Other frameworks leave some of AMQP's fields
//! empty.

use serde::Deserialize;

use crate::transport::{amqp::escape, envelope::Envelope};

/// Our indexes hold what AMQP's short strings do.
const LONGEST: usize = 255;
/// How CloudEvents' bindings and libraries spell an attribute as a header.
const CLOUD_EVENT_PREFIXES: [&str; 4] = ["cloudEvents_", "cloudEvents:", "ce-", "ce_"];

/// What tells one message from another.
pub struct Identity {
    pub sender: String,
    pub name: String,
    pub id: Option<String>,
}

impl Identity {
    /// By AMQP's own fields alone.
    pub fn on_the_wire(message: &Envelope) -> Self {
        Self {
            sender: message.property("app_id").unwrap_or_default().into(),
            name: message.name().into(),
            id: Some(message.message_id.clone()).filter(|id| !id.is_empty()),
        }
    }
}

#[derive(Default, Deserialize)]
struct CloudEvent {
    source: Option<String>,
    id: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
}

impl CloudEvent {
    /// From the body in structured mode, and from the headers in binary mode.
    fn of(message: &Envelope) -> Self {
        if message
            .content_type
            .as_deref()
            .is_some_and(|kind| kind.starts_with("application/cloudevents+json"))
        {
            return outbox_core::json::decode(&message.payload).unwrap_or_default();
        }
        let attribute = |name: &str| {
            let mut headers = message.headers.iter();
            let is_it = |header: &str| {
                header
                    .strip_suffix(name)
                    .is_some_and(|prefix| CLOUD_EVENT_PREFIXES.contains(&prefix))
            };
            Some(
                headers
                    .find(|(header, _)| is_it(header))?
                    .1
                    .as_str()?
                    .to_owned(),
            )
        };
        Self {
            source: attribute("source"),
            id: attribute("id"),
            kind: attribute("type"),
        }
    }
}

/// AMQP's own fields come first. A CloudEvent's id is unique only for its source, so that stands in
/// for the sender.
pub fn identify(message: &mut Envelope) -> Identity {
    let Identity { sender, name, id } = Identity::on_the_wire(message);
    let [sender, name] = [sender, name].map(|text| Some(text).filter(|text| !text.is_empty()));
    let event = if sender.is_none() || name.is_none() || id.is_none() {
        CloudEvent::of(message)
    } else {
        CloudEvent::default()
    };
    let usable = |text: Option<String>| {
        text.map(|text| escape(text.as_bytes()))
            .filter(|text| (1..=LONGEST).contains(&text.len()))
    };
    let source = usable(event.source);
    // Release 0.1.0 recorded such a message's id under no sender, and a redelivery must still match
    // that.
    if sender.is_none() && source.is_some() && id.is_some() {
        message
            .properties
            .insert("sender_is_source".into(), true.into());
    }
    Identity {
        // Under an `app_id`, several sources may use one id.
        id: id.or(usable(event.id).filter(|_| sender.is_none() && source.is_some())),
        sender: sender.or(source).unwrap_or_default(),
        name: name
            .or(usable(event.kind))
            .unwrap_or_else(|| message.exchange.clone()),
    }
}
