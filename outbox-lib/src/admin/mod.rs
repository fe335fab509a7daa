//! What the relay's commands and its console do. Not part of the public API.

pub mod audit;
pub mod dead_letters;
pub mod locks;
pub mod sagas;
pub mod status;
pub mod timeline;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::sql;

/// Which dead letters or sagas are meant. Whatever is set must match.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub name: Option<String>,
    pub key: Option<String>,
    pub reason: Option<String>,
    /// Part of the error, or a summary's gist of it.
    pub error: Option<String>,
    pub state: Option<String>,
    pub step: Option<String>,
    /// Part of a name, a key, an id or an error.
    pub search: Option<String>,
    #[serde(skip)]
    pub older_than: Option<Duration>,
    #[serde(skip)]
    pub newer_than: Option<Duration>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// For the queries, and for the audit log.
    fn to_json(&self) -> Value {
        let mut json = json!(self);
        json["older_than"] = json!(self.older_than.map(sql::seconds));
        json["newer_than"] = json!(self.newer_than.map(sql::seconds));
        if let Value::Object(fields) = &mut json {
            fields.retain(|_, value| !value.is_null() && value != "");
            fields.values_mut().for_each(|value| {
                if let Value::String(text) = value {
                    *text = sql::storable(text)
                }
            });
        }
        json
    }
}

/// A payload for people: its JSON, or else its text. `None` if it is binary.
fn readable(payload: &[u8]) -> Option<Value> {
    serde_json::from_slice(payload).ok().or_else(|| Some(str::from_utf8(payload).ok()?.into()))
}
