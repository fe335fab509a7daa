//! What the relay's commands do. Not part of the public API.

pub mod dead_letters;
pub mod locks;
pub mod sagas;
pub mod status;

use serde_json::Value;

/// A payload for people: its JSON, or else its text. `None` if it is binary.
fn readable(payload: &[u8]) -> Option<Value> {
    serde_json::from_slice(payload).ok().or_else(|| Some(str::from_utf8(payload).ok()?.into()))
}
