//! Fields that a release has renamed, keeping the old name with `#[serde(alias)]`.
//!
//! serde cannot be asked for a type's aliases. But it reports a "duplicate field" when an object
//! has a field under two of its names. So two keys name the same field if removing one of them ends
//! that error.
//!
//! Where there is a choice, the value is kept under the alias, since both releases can read that.

use serde_path_to_error::Segment as ErrorSegment;

use super::{
    SagaData,
    tree::{Node, Segment},
};

/// serde's complaint about a field that is given twice.
struct Duplicate {
    /// The field's own name, never an alias.
    field: String,
    /// The object that has it. Below a tagged enum or a flattened struct, serde knows only an
    /// ancestor.
    path: Vec<Segment>,
    path_text: String,
}

/// The inner error is `None` for any failure other than a duplicate.
fn decode<Data: SagaData>(tree: &Node) -> Result<Data, Option<Duplicate>> {
    let text = tree.to_string();
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text)).map_err(
        |error| {
            let message = error.inner().to_string();
            let (field, _) = message
                .strip_prefix("duplicate field `")?
                .rsplit_once('`')?;
            let path = error.path().iter().map_while(|segment| match segment {
                ErrorSegment::Seq { index } => Some(Segment::Index(*index)),
                ErrorSegment::Map { key } | ErrorSegment::Enum { variant: key } => {
                    Some(Segment::Key(key.clone()))
                }
                ErrorSegment::Unknown => None,
            });
            Some(Duplicate {
                field: field.into(),
                path: path.collect(),
                path_text: error.path().to_string(),
            })
        },
    )
}

fn has_duplicate<Data: SagaData>(tree: &Node, known: &Duplicate) -> bool {
    matches!(decode::<Data>(tree), Err(Some(other))
        if other.field == known.field && other.path_text == known.path_text)
}

/// The other key of the object at `path` that causes the duplicate.
fn find_twin<Data: SagaData>(
    tree: &mut Node,
    path: &[Segment],
    duplicate: &Duplicate,
) -> Option<String> {
    for index in 0..tree.fields_at(path)?.len() {
        let (key, value) = tree.fields_at(path)?.remove(index);
        let is_twin = key != duplicate.field && !has_duplicate::<Data>(tree, duplicate);
        tree.fields_at(path)?.insert(index, (key.clone(), value));
        if is_twin {
            return Some(key);
        }
    }
    None
}

/// The key under which the stored object at `path` has `field`, if it has it under an alias.
/// `value` is any valid value of the field.
pub fn stored_name<Data: SagaData>(
    stored: &Node,
    path: &[Segment],
    field: &str,
    value: &Node,
) -> Option<String> {
    let mut probe = stored.clone();
    probe.fields_at(path)?.push((field.into(), value.clone()));
    let duplicate = decode::<Data>(&probe).err()??;
    find_twin::<Data>(&mut probe, path, &duplicate)
}

/// Decodes data that has some fields under two names.
///
/// That happens when old code sets a field which new code has stored under its new name. The old
/// code cannot know that the two are one. A changed key moves to the end of its object, so the
/// later value wins.
pub fn join_duplicates<Data: SagaData>(mut tree: Node) -> Option<(Data, Node)> {
    loop {
        let duplicate = match decode(&tree) {
            Ok(data) => return Some((data, tree)),
            Err(duplicate) => duplicate?,
        };
        let mut holders = Vec::new();
        let mut path = duplicate.path.clone();
        while tree.at(&path).is_none() {
            path.pop();
        }
        objects_with(tree.at(&path)?, &duplicate.field, &mut path, &mut holders);
        let (path, alias) = holders.into_iter().find_map(|path| {
            find_twin::<Data>(&mut tree, &path, &duplicate).map(|alias| (path, alias))
        })?;
        let fields = tree.fields_at(&path)?;
        let (_, latest) = fields
            .extract_if(.., |(key, _)| *key == alias || *key == duplicate.field)
            .last()?;
        fields.push((alias, latest));
    }
}

/// Collects the paths of the objects that have this key, deepest first. Removing a whole child
/// would also end an error inside it, so a child must be looked at before its parent.
fn objects_with(node: &Node, key: &str, path: &mut Vec<Segment>, found: &mut Vec<Vec<Segment>>) {
    let mut visit = |segment, child| {
        path.push(segment);
        objects_with(child, key, path, found);
        path.pop();
    };
    match node {
        Node::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, child)| visit(Segment::Key(name.clone()), child));
            if fields.iter().any(|(name, _)| name == key) {
                found.push(path.clone());
            }
        }
        Node::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(index, child)| visit(Segment::Index(index), child)),
        Node::Scalar(_) => {}
    }
}
