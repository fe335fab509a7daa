//! Who sent a delivery, and what its name and id are. Other frameworks leave some of AMQP's fields empty.

use serde::Deserialize;

use crate::{amqp::escape, envelope::Envelope};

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
        if message.content_type.as_deref().is_some_and(|kind| kind.starts_with("application/cloudevents+json")) {
            return outbox_lib::json::decode(&message.payload).unwrap_or_default();
        }
        let attribute = |name: &str| {
            let mut headers = message.headers.iter();
            let is_it =
                |header: &str| header.strip_suffix(name).is_some_and(|prefix| CLOUD_EVENT_PREFIXES.contains(&prefix));
            Some(headers.find(|(header, _)| is_it(header))?.1.as_str()?.to_owned())
        };
        Self { source: attribute("source"), id: attribute("id"), kind: attribute("type") }
    }
}

/// AMQP's own fields come first. A CloudEvent's id is unique only for its source, so that stands in for the sender.
pub fn identify(message: &mut Envelope) -> Identity {
    let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let (sender, name, id) =
        (message.property("app_id").and_then(given), given(message.name()), given(&message.message_id));
    let event = if sender.is_none() || name.is_none() || id.is_none() {
        CloudEvent::of(message)
    } else {
        CloudEvent::default()
    };
    let usable = |text: Option<String>| {
        text.map(|text| escape(text.as_bytes())).filter(|text| (1..=LONGEST).contains(&text.len()))
    };
    let source = usable(event.source);
    if let (None, Some(source)) = (&sender, &source) {
        message.properties.insert("source".into(), source.as_str().into());
    }
    Identity {
        // Under an `app_id`, several sources may use one id.
        id: id.or(usable(event.id).filter(|_| sender.is_none() && source.is_some())),
        sender: sender.or(source).unwrap_or_default(),
        name: name.or(usable(event.kind)).unwrap_or_else(|| message.exchange.clone()),
    }
}
