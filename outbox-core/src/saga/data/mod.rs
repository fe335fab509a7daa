//! A saga's data as JSON, shared by the old and the new code of a rolling deploy.
//!
//! Each release has its own Rust type for the data, and writing that type back would erase the
//! fields that it does not know. So a closure changes only what it changed: the type is serialised
//! before and after the closure, and the difference is applied to the stored JSON.
//!
//! ```text
//! stored   {"id": 7, "coupon": "A", "receipt": null}    written by the new code
//! before   {"id": 7, "receipt": null}                   as the old code sees it
//! after    {"id": 7, "receipt": "r1"}
//! result   {"id": 7, "coupon": "A", "receipt": "r1"}
//! ```

mod aliases;
mod lists;
mod merge;
mod stored;
#[cfg(test)]
mod tests;
mod tree;
mod unknown;

use serde::{Serialize, de::DeserializeOwned};
pub use stored::{Cache, Stored, Version};
use tree::Node;
pub use unknown::UnknownFields;

use crate::Error;

pub const WHAT: &str = "the saga's data";

/// What a saga's data must be.
pub trait SagaData: Serialize + DeserializeOwned + 'static {}
impl<T: Serialize + DeserializeOwned + 'static> SagaData for T {}

pub fn load<Data: SagaData>(stored: &str) -> Result<Data, Error> {
    read(stored).map(|(data, _)| data)
}

/// Also gives the JSON that was decoded, if that is not the stored one.
fn read<Data: SagaData>(stored: &str) -> Result<(Data, Option<Node>), Error> {
    serde_json::from_str(stored)
        .map(|data| (data, None))
        .or_else(|error| {
            let repaired = Node::parse(stored)
                .ok()
                .and_then(aliases::join_duplicates::<Data>);
            repaired
                .map(|(data, tree)| (data, Some(tree)))
                .ok_or_else(|| Error::decode(WHAT)(error))
        })
}

/// Checks that the data reads back: JSON has no NaN, for one.
pub fn save<Data: SagaData>(data: &Data) -> Result<String, Error> {
    let text = serde_json::to_string(data).map_err(Error::encode(WHAT))?;
    serde_json::from_str::<Data>(&text)
        .map_err(Error::encode("the saga's data so that it reads back"))?;
    Ok(text)
}

/// Runs `change` on the stored data, and returns the JSON to store.
pub fn update<Data: SagaData>(
    stored: &str,
    change: impl FnOnce(&mut Data),
) -> Result<String, Error> {
    let (mut data, repaired) = read::<Data>(stored)?;
    let before = serde_json::to_string(&data).map_err(Error::encode(WHAT))?;
    change(&mut data);
    let after = save(&data)?;
    if stored == before {
        return Ok(after);
    }
    let parse = |text: &str| Node::parse(text).map_err(Error::decode(WHAT));
    let stored = repaired.map_or_else(|| parse(stored), Ok)?;
    Ok(merge::apply::<Data>(&stored, &parse(&before)?, &parse(&after)?).to_string())
}

/// Whether a saga is started again with the data that it was first started with.
///
/// They are compared as values, since a map's order may differ. Another release may have written
/// the first, so that is also compared as this release would write it.
pub fn is_same_input<Data: SagaData>(first: &str, second: &str) -> bool {
    let equals_second = |other: &str| load::<serde_json::Value>(other).ok() == load(second).ok();
    let rewritten = || load::<Data>(first).and_then(|data| save(&data));
    first == second || equals_second(first) || rewritten().is_ok_and(|text| equals_second(&text))
}
