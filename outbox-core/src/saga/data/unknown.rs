//! Lets the fields that this release does not know follow an object that a closure copies.
//!
//! A `for_each` copies its items out of the saga's data, and its `on_reply` copies them back. Both
//! go through this release's types. So where a copy equals an object as this release sees it, it
//! gets that object's other fields too.

use std::collections::{HashMap, VecDeque};

use super::{
    SagaData, WHAT, lists, load,
    tree::{Fields, Node},
};
use crate::Error;

/// For each object as this release sees it: what else it has in storage. Equal ones keep their
/// order.
#[derive(Default)]
pub struct UnknownFields(HashMap<Node, VecDeque<Fields>>);

impl UnknownFields {
    pub fn of<Source: SagaData>(stored: &str) -> Result<Self, Error> {
        let mut unknown = Self::default();
        let seen = rewritten::<Source>(stored)?;
        if seen != stored {
            walk(&mut parse(stored)?, &parse(&seen)?, &mut |stored, seen| {
                let others = stored.iter().filter(|(key, _)| seen.get(key).is_none());
                unknown
                    .0
                    .entry(seen.sorted())
                    .or_default()
                    .push_back(others.cloned().collect());
            });
            unknown
                .0
                .retain(|_, others| others.iter().any(|fields| !fields.is_empty()));
        }
        Ok(unknown)
    }

    pub fn add_to<Target: SagaData>(&mut self, copy: String) -> Result<String, Error> {
        if self.0.is_empty() {
            return Ok(copy);
        }
        let mut whole = parse(&copy)?;
        walk(
            &mut whole,
            &parse(&rewritten::<Target>(&copy)?)?,
            &mut |fields, seen| {
                let Some(originals) = self.0.get_mut(&seen.sorted()) else {
                    return;
                };
                // They are taken in turn, since one object may be copied many times.
                let others = originals.front().cloned().unwrap_or_default();
                originals.rotate_left(1);
                fields.retain(|(key, _)| others.iter().all(|(other, _)| other != key));
                fields.extend(others);
            },
        );
        // The type may forbid unknown fields, or take one for an alias of a field that it has.
        let whole = whole.to_string();
        Ok(if serde_json::from_str::<Target>(&whole).is_ok() {
            whole
        } else {
            copy
        })
    }
}

fn rewritten<Data: SagaData>(stored: &str) -> Result<String, Error> {
    serde_json::to_string(&load::<Data>(stored)?).map_err(Error::encode(WHAT))
}

fn parse(text: &str) -> Result<Node, Error> {
    Node::parse(text).map_err(Error::decode(WHAT))
}

/// Visits each stored object, together with what this release has made of it.
fn walk(stored: &mut Node, seen: &Node, visit: &mut impl FnMut(&mut Fields, &Node)) {
    match (stored, seen) {
        (Node::Object(fields), Node::Object(known)) => {
            let known = HashMap::<_, _>::from_iter(known.iter().map(|(key, value)| (key, value)));
            for (key, value) in fields.iter_mut() {
                known
                    .get(&*key)
                    .into_iter()
                    .for_each(|seen| walk(value, seen, visit));
            }
            visit(fields, seen);
        }
        (Node::Array(items), Node::Array(seen)) => {
            for (origin, seen) in lists::as_stored(items, seen).into_iter().zip(seen) {
                origin
                    .into_iter()
                    .for_each(|index| walk(&mut items[index], seen, visit));
            }
        }
        _ => {}
    }
}
