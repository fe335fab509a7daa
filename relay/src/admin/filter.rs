//! Which dead letters or sagas a command is about.

use std::time::Duration;

use outbox_core::Error;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::database::sql;

/// Which dead letters or sagas are meant. Whatever is set must match.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub name: Option<String>,
    pub key: Option<String>,
    pub reason: Option<String>,
    /// Part of the error.
    pub error: Option<String>,
    /// The error of one of a summary's groups.
    pub group: Option<String>,
    pub state: Option<String>,
    pub step: Option<String>,
    /// Part of a name, a key, an id or an error.
    pub search: Option<String>,
    /// Of a saga's plan.
    #[serde(skip_deserializing)]
    pub version: Option<u16>,
    #[serde(skip)]
    pub is_unfinished: bool,
    #[serde(skip)]
    pub older_than: Option<Duration>,
    #[serde(skip)]
    pub newer_than: Option<Duration>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn allows_state(&self, state: &str) -> bool {
        let is_finished = ["completed", "compensated"].contains(&state);
        self.state.as_deref().is_none_or(|wanted| wanted == state)
            && !(self.is_unfinished && is_finished)
    }

    pub(super) fn to_json(&self) -> Result<Value, Error> {
        let mut json = json!(self);
        // An unset shell variable must not widen the choice to everything.
        let is_empty = |(name, value): &(&String, &Value)| {
            *name != "group"
                && value
                    .as_str()
                    .is_some_and(|text| text.is_empty() || text.contains('\0'))
        };
        if let Some((name, _)) = json.as_object().into_iter().flatten().find(is_empty) {
            return Err(Error::Invalid(format!(
                "the filter {name} is empty or has a zero character: \
                 give it a value, or leave it out"
            )));
        }
        json["older_than"] = json!(self.older_than.map(sql::seconds));
        json["newer_than"] = json!(self.newer_than.map(sql::seconds));
        Ok(json)
    }
}
