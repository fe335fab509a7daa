//! Applies the difference between two JSON values to a third.

use std::{
    collections::{HashMap, HashSet},
    marker::PhantomData,
};

use super::{
    SagaData, aliases,
    tree::{Fields, Node, Segment},
};

/// `stored`, with what changed from `before` to `after`.
///
/// A type can map JSON in any way, so the result is decoded again and checked. If it does not hold the
/// change, then the changed top-level fields are replaced whole, and failing that, all of the data.
pub fn apply<Data: SagaData>(stored: &Node, before: &Node, after: &Node) -> Node {
    for max_depth in [usize::MAX, 1] {
        let mut merge =
            Merge::<Data> { root: stored, path: Vec::new(), max_depth, aliases: HashMap::new(), data: PhantomData };
        let merged = merge.node(stored, before, after);
        let decoded = serde_json::from_str::<Data>(&merged.to_string());
        let read_back = decoded.and_then(|data| serde_json::to_string(&data)).and_then(|text| Node::parse(&text));
        if read_back.is_ok_and(|read_back| holds_change(&read_back, before, after)) {
            return merged;
        }
    }
    after.clone()
}

fn by_key(fields: &Fields) -> HashMap<&str, &Node> {
    fields.iter().map(|(key, value)| (key.as_str(), value)).collect()
}

/// What did not change is not compared: a default such as the current time differs on each read.
fn holds_change(read_back: &Node, before: &Node, after: &Node) -> bool {
    match (read_back, before, after) {
        _ if before == after => true,
        (Node::Object(read_back), Node::Object(before), Node::Object(after)) => {
            let [read_back, before, after] = [read_back, before, after].map(by_key);
            before.keys().chain(after.keys()).chain(read_back.keys()).all(|key| {
                match (read_back.get(key), before.get(key), after.get(key)) {
                    (Some(read_back), Some(before), Some(after)) => holds_change(read_back, before, after),
                    (read_back, _, after) => read_back.map(|node| node.sorted()) == after.map(|node| node.sorted()),
                }
            })
        }
        _ => read_back.sorted() == after.sorted(),
    }
}

struct Merge<'a, Data> {
    root: &'a Node,
    /// Where in `root` the merge is.
    path: Vec<Segment>,
    max_depth: usize,
    /// By a field's name and the unknown keys beside it. Each lookup decodes all of the data, and the
    /// items of a list all ask the same.
    aliases: HashMap<(String, Vec<String>), Option<String>>,
    data: PhantomData<Data>,
}

impl<Data: SagaData> Merge<'_, Data> {
    fn node(&mut self, stored: &Node, before: &Node, after: &Node) -> Node {
        match (stored, before, after) {
            _ if before == after => stored.clone(),
            _ if stored == before || self.path.len() >= self.max_depth => after.clone(),
            (Node::Object(stored), Node::Object(before), Node::Object(after)) => {
                Node::Object(self.object(stored, before, after))
            }
            (Node::Array(stored), Node::Array(before), Node::Array(after)) if stored.len() == before.len() => {
                let items = after.iter().zip(origins(before, after)).map(|(item, origin)| match origin {
                    Some(index) => self.child(Segment::Index(index), &stored[index], &before[index], item),
                    None => item.clone(),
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
        let unknown = stored.iter().map(|(key, _)| key).filter(|key| !in_before.contains_key(key.as_str()));
        let unknown = Vec::from_iter(unknown.cloned());
        let removed = before.iter().filter(|(key, _)| !in_after.contains_key(key.as_str()));
        let changed = after.iter().filter(|(key, value)| in_before.get(key.as_str()) != Some(&value));

        let (mut replaced, mut written) = (HashSet::new(), Fields::new());
        for (field, value) in removed.chain(changed) {
            let is_stored = in_stored.contains_key(field.as_str());
            let alias = if is_stored || unknown.is_empty() { None } else { self.alias_of(field, value, &unknown) };
            let key = alias.unwrap_or_else(|| field.clone());
            match (in_stored.get(key.as_str()), in_before.get(field.as_str()), in_after.get(field.as_str())) {
                (Some(stored), Some(before), Some(after)) => {
                    written.push((key.clone(), self.child(Segment::Key(key.clone()), stored, before, after)));
                }
                (_, _, Some(after)) => written.push((key.clone(), (*after).clone())),
                (_, _, None) => {}
            }
            replaced.insert(key);
        }
        // The changed keys go last: see `aliases::join_duplicates`.
        stored.iter().filter(|(key, _)| !replaced.contains(key)).cloned().chain(written).collect()
    }

    fn alias_of(&mut self, field: &str, value: &Node, unknown: &[String]) -> Option<String> {
        let look_up = || aliases::stored_name::<Data>(self.root, &self.path, field, value);
        self.aliases.entry((field.into(), unknown.into())).or_insert_with(look_up).clone()
    }
}

/// For each item of `after`, which item of `before` it comes from, if any.
///
/// A closure may add, remove, reorder and edit items. An item's unknown fields must follow it, and must
/// never pass to another. So an item is matched by being equal; else by the values that only one earlier
/// item had, such as an id; else by its place, if the list has kept its length.
fn origins(before: &[Node], after: &[Node]) -> Vec<Option<usize>> {
    let mut equal = HashMap::<&Node, Vec<usize>>::new();
    let mut only_holder = HashMap::<&(String, Node), Option<usize>>::new();
    for (index, item) in before.iter().enumerate().rev() {
        equal.entry(item).or_default().push(index);
        for field in fields_of(item) {
            only_holder.entry(field).and_modify(|holder| *holder = None).or_insert(Some(index));
        }
    }
    let mut origins = Vec::from_iter(after.iter().map(|item| equal.get_mut(item)?.pop()));
    let mut taken = HashSet::<usize>::from_iter(origins.iter().flatten().copied());

    // The best matches choose first.
    let mut matches = Vec::new();
    for (index, item) in after.iter().enumerate().filter(|(index, _)| origins[*index].is_none()) {
        let mut shared = HashMap::<usize, usize>::new();
        for holder in fields_of(item).iter().filter_map(|field| *only_holder.get(field)?) {
            *shared.entry(holder).or_default() += 1;
        }
        if before.len() == after.len() {
            shared.entry(index).or_default();
        }
        matches.extend(
            shared.into_iter().map(|(origin, count)| (std::cmp::Reverse(count), origin != index, index, origin)),
        );
    }
    matches.sort_unstable();
    for (_, _, index, origin) in matches {
        if origins[index].is_none() && taken.insert(origin) {
            origins[index] = Some(origin);
        }
    }
    origins
}

fn fields_of(node: &Node) -> &[(String, Node)] {
    match node {
        Node::Object(fields) => fields,
        _ => &[],
    }
}
