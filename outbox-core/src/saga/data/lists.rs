//! Which item of a list is which. An item's unknown fields must follow it, and must not pass to
//! another.

use std::collections::{HashMap, HashSet, VecDeque};

use super::tree::Node;

/// For each item of one list, its index in another.
pub type Origins = Vec<Option<usize>>;

/// Pairs the items of two lists, one rule after another.
struct Pairing<'a> {
    from: &'a [Node],
    to: &'a [Node],
    origins: Origins,
    taken: HashSet<usize>,
}

impl<'a> Pairing<'a> {
    fn new(from: &'a [Node], to: &'a [Node]) -> Self {
        Self {
            from,
            to,
            origins: vec![None; to.len()],
            taken: HashSet::new(),
        }
    }

    /// Pairs the items that are left and have the same key, in their order.
    fn by_key(mut self, key: impl Fn(&Node) -> Option<Node>) -> Self {
        let mut free = HashMap::<Node, VecDeque<usize>>::new();
        for (index, item) in self
            .from
            .iter()
            .enumerate()
            .filter(|(index, _)| !self.taken.contains(index))
        {
            key(item)
                .into_iter()
                .for_each(|key| free.entry(key).or_default().push_back(index));
        }
        for (item, origin) in self
            .to
            .iter()
            .zip(&mut self.origins)
            .filter(|(_, origin)| origin.is_none())
        {
            *origin = key(item).and_then(|key| free.get_mut(&key)?.pop_front());
            self.taken.extend(*origin);
        }
        self
    }

    /// Pairs the items that are left and have the same place, if the lists have the same length.
    fn by_place(mut self, is_alike: impl Fn(&Node, &Node) -> bool) -> Origins {
        if self.from.len() == self.to.len() {
            for (index, origin) in self.origins.iter_mut().enumerate() {
                if origin.is_none()
                    && !self.taken.contains(&index)
                    && is_alike(&self.from[index], &self.to[index])
                {
                    *origin = Some(index);
                }
            }
        }
        self.origins
    }
}

/// For each decoded item, the stored item that it was read from. A set does not keep the stored
/// order.
pub fn as_stored(stored: &[Node], decoded: &[Node]) -> Origins {
    let [in_stored, in_decoded] = [stored, decoded].map(|items| {
        let mut keys = HashSet::new();
        items.iter().for_each(|item| collect_keys(item, &mut keys));
        keys
    });
    let shared = HashSet::from_iter(in_stored.intersection(&in_decoded).copied());
    Pairing::new(stored, decoded)
        .by_key(|item| Some(only_keys(item, &shared)))
        .by_key(|item| Some(only_keys(item, &shared).sorted()))
        .by_place(|_, _| true)
}

/// For each item after a closure, the item that it was before. A closure may add, remove, reorder
/// and edit.
///
/// An item is the same if it is unchanged; else if it has the same id; else if it has kept its
/// place and at least half of its scalar fields.
pub fn before_closure(before: &[Node], after: &[Node]) -> Origins {
    let id = id_field(before, after);
    Pairing::new(before, after)
        .by_key(|item| Some(item.clone()))
        .by_key(|item| item.get(id?).cloned())
        .by_place(|before, after| {
            let now = HashSet::<_>::from_iter(after.fields());
            let scalars = || {
                before
                    .fields()
                    .iter()
                    .filter(|(_, value)| matches!(value, Node::Scalar(_)))
            };
            scalars().filter(|field| now.contains(field)).count() >= scalars().count() / 2
        })
}

/// The field that most likely identifies the items: its values are unique in both lists, and some
/// are in both. A name such as `id` or `line_id` comes first, then text, and then the first such
/// field.
fn id_field<'a>(before: &'a [Node], after: &'a [Node]) -> Option<&'a str> {
    let [before_columns, after_columns] = [before, after].map(|items| {
        let mut columns = HashMap::<&str, HashSet<&Node>>::new();
        for (key, value) in items.iter().flat_map(Node::fields) {
            columns.entry(key).or_default().insert(value);
        }
        columns.retain(|_, values| values.len() == items.len());
        columns
    });
    let candidates = before.first()?.fields().iter().filter(|(key, _)| {
        let columns = before_columns
            .get(key.as_str())
            .zip(after_columns.get(key.as_str()));
        columns.is_some_and(|(before, after)| !before.is_disjoint(after))
    });
    let (key, _) = candidates
        .min_by_key(|(key, value)| (key != "id", !key.ends_with("_id"), !value.is_text()))?;
    Some(key)
}

fn collect_keys<'a>(node: &'a Node, keys: &mut HashSet<&'a str>) {
    keys.extend(node.fields().iter().map(|(key, _)| key.as_str()));
    node.children().for_each(|child| collect_keys(child, keys));
}

fn only_keys(node: &Node, keys: &HashSet<&str>) -> Node {
    match node {
        Node::Object(fields) => {
            let kept = fields.iter().filter(|(key, _)| keys.contains(key.as_str()));
            let mut kept =
                Vec::from_iter(kept.map(|(key, value)| (key.clone(), only_keys(value, keys))));
            kept.sort();
            Node::Object(kept)
        }
        Node::Array(items) => Node::Array(items.iter().map(|item| only_keys(item, keys)).collect()),
        Node::Scalar(_) => node.clone(),
    }
}
