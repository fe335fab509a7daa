//! Applies the difference between two JSON values to a third.

use std::{
    collections::{HashMap, HashSet},
    marker::PhantomData,
};

use super::{
    SagaData, aliases, lists,
    tree::{Fields, Node, Segment},
};

/// `stored`, with what changed from `before` to `after`.
///
/// A type can map JSON in any way, so the result is decoded again and checked. If it does not hold
/// the change, then the changed top-level fields are replaced whole, and failing that, all of the
/// data.
pub fn apply<Data: SagaData>(stored: &Node, before: &Node, after: &Node) -> Node {
    if stored.sorted() == before.sorted() {
        return after.clone();
    }
    for max_depth in [usize::MAX, 1] {
        let mut merge = Merge::<Data> {
            root: stored,
            path: Vec::new(),
            max_depth,
            aliases: HashMap::new(),
            tags: HashMap::new(),
            data: PhantomData,
        };
        let merged = merge.node(stored, before, after);
        let decoded = serde_json::from_str::<Data>(&merged.to_string());
        let read_back = decoded
            .and_then(|data| serde_json::to_string(&data))
            .and_then(|text| Node::parse(&text));
        if read_back.is_ok_and(|read_back| holds_change(&read_back, before, after)) {
            return merged;
        }
    }
    after.clone()
}

fn by_key(fields: &Fields) -> HashMap<&str, &Node> {
    fields
        .iter()
        .map(|(key, value)| (key.as_str(), value))
        .collect()
}

/// What did not change is not compared: a default such as the current time differs on each read.
fn holds_change(read_back: &Node, before: &Node, after: &Node) -> bool {
    match (read_back, before, after) {
        _ if before == after => true,
        (Node::Object(read_back), Node::Object(before), Node::Object(after)) => {
            let [read_back, before, after] = [read_back, before, after].map(by_key);
            before
                .keys()
                .chain(after.keys())
                .chain(read_back.keys())
                .all(
                    |key| match (read_back.get(key), before.get(key), after.get(key)) {
                        (Some(read_back), Some(before), Some(after)) => {
                            holds_change(read_back, before, after)
                        }
                        (read_back, _, after) => {
                            read_back.map(|node| node.sorted()) == after.map(|node| node.sorted())
                        }
                    },
                )
        }
        _ => read_back.sorted() == after.sorted(),
    }
}

struct Merge<'a, Data> {
    root: &'a Node,
    /// Where in `root` the merge is.
    path: Vec<Segment>,
    max_depth: usize,
    /// By a field's name and the unknown keys beside it. Each lookup decodes all of the data, and
    /// the items of a list all ask the same.
    aliases: HashMap<(String, Vec<String>), Option<String>>,
    /// Whether a field is an enum's tag, kept in the same way.
    tags: HashMap<(String, Vec<String>), bool>,
    data: PhantomData<Data>,
}

impl<Data: SagaData> Merge<'_, Data> {
    fn node(&mut self, stored: &Node, before: &Node, after: &Node) -> Node {
        match (stored, before, after) {
            _ if before == after => stored.clone(),
            _ if stored == before || !stored.has_object() || self.path.len() >= self.max_depth => {
                after.clone()
            }
            (Node::Object(stored), Node::Object(before), Node::Object(after)) => {
                Node::Object(self.object(stored, before, after))
            }
            (Node::Array(stored), Node::Array(before), Node::Array(after)) => {
                let as_stored = lists::as_stored(stored, before);
                let items =
                    after
                        .iter()
                        .zip(lists::before_closure(before, after))
                        .map(|(item, origin)| {
                            match origin
                                .and_then(|origin| Some((as_stored[origin]?, &before[origin])))
                            {
                                Some((index, before)) => {
                                    self.child(Segment::Index(index), &stored[index], before, item)
                                }
                                None => item.clone(),
                            }
                        });
                Node::Array(items.collect())
            }
            _ => after.clone(),
        }
    }

    fn child(&mut self, segment: Segment, stored: &Node, before: &Node, after: &Node) -> Node {
        self.path.push(segment);
        let merged = self.node(stored, before, after);
        self.path.pop();
        merged
    }

    fn object(&mut self, stored: &Fields, before: &Fields, after: &Fields) -> Fields {
        let [in_stored, in_before, in_after] = [stored, before, after].map(by_key);
        let unknown = stored
            .iter()
            .map(|(key, _)| key)
            .filter(|key| !in_before.contains_key(key.as_str()));
        let unknown = Vec::from_iter(unknown.cloned());
        let removed = before
            .iter()
            .filter(|(key, _)| !in_after.contains_key(key.as_str()));
        let changed = after
            .iter()
            .filter(|(key, value)| in_before.get(key.as_str()) != Some(&value));
        // The unknown fields of one variant of an enum mean nothing to another.
        if !unknown.is_empty()
            && changed
                .clone()
                .any(|(field, value)| value.is_text() && self.is_tag(field, &unknown))
        {
            return after.clone();
        }

        let (mut replaced, mut written) = (HashSet::new(), Fields::new());
        for (field, value) in removed.chain(changed) {
            let is_stored = in_stored.contains_key(field.as_str());
            let alias = if is_stored || unknown.is_empty() {
                None
            } else {
                self.alias_of(field, value, &unknown)
            };
            let key = alias.unwrap_or_else(|| field.clone());
            match (
                in_stored.get(key.as_str()),
                in_before.get(field.as_str()),
                in_after.get(field.as_str()),
            ) {
                (Some(stored), Some(before), Some(after)) => {
                    written.push((
                        key.clone(),
                        self.child(Segment::Key(key.clone()), stored, before, after),
                    ));
                }
                (_, _, Some(after)) => written.push((key.clone(), (*after).clone())),
                (_, _, None) => {}
            }
            replaced.insert(key);
        }
        // The changed keys go last: see `aliases::join_duplicates`.
        stored
            .iter()
            .filter(|(key, _)| !replaced.contains(key))
            .cloned()
            .chain(written)
            .collect()
    }

    /// Whether this is the field of `#[serde(tag)]`. serde's error for a value of the wrong type
    /// tells.
    fn is_tag(&mut self, field: &str, unknown: &[String]) -> bool {
        *self
            .tags
            .entry((field.into(), unknown.into()))
            .or_insert_with(|| {
                let mut probe = self.root.clone();
                let Some(value) =
                    probe.at(&[&self.path[..], &[Segment::Key(field.into())]].concat())
                else {
                    return false;
                };
                *value = Node::Array(Vec::new());
                serde_json::from_str::<Data>(&probe.to_string())
                    .is_err_and(|error| error.to_string().contains("variant identifier"))
            })
    }

    fn alias_of(&mut self, field: &str, value: &Node, unknown: &[String]) -> Option<String> {
        let look_up = || aliases::stored_name::<Data>(self.root, &self.path, field, value);
        self.aliases
            .entry((field.into(), unknown.into()))
            .or_insert_with(look_up)
            .clone()
    }
}
