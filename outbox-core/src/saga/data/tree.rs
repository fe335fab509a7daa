//! JSON that keeps its keys' order and its numbers' digits. `serde_json::Value` keeps neither.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// As deep as serde_json decodes. Anything deeper stays as its text.
const MAX_DEPTH: usize = 128;

pub type Fields = Vec<(String, Node)>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Node {
    Object(Fields),
    Array(Vec<Node>),
    /// Its JSON text.
    Scalar(String),
}

/// One step on the way from the root to a node.
#[derive(Clone)]
pub enum Segment {
    Key(String),
    Index(usize),
}

impl Node {
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        Self::from_raw(serde_json::from_str(text)?, 0)
    }

    fn from_raw(raw: &RawValue, depth: usize) -> serde_json::Result<Self> {
        let text = raw.get();
        Ok(match text.bytes().next() {
            Some(b'{') if depth < MAX_DEPTH => {
                let fields = serde_json::Deserializer::from_str(text)
                    .deserialize_map(RawFields)?
                    .into_iter();
                let fields =
                    fields.map(|(key, value)| Ok((key, Self::from_raw(value, depth + 1)?)));
                Self::Object(fields.collect::<serde_json::Result<_>>()?)
            }
            Some(b'[') if depth < MAX_DEPTH => {
                let items = serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter();
                Self::Array(
                    items
                        .map(|item| Self::from_raw(item, depth + 1))
                        .collect::<Result<_, _>>()?,
                )
            }
            _ => Self::Scalar(text.into()),
        })
    }

    /// Empty unless it is an object.
    pub fn fields(&self) -> &[(String, Self)] {
        match self {
            Self::Object(fields) => fields,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.fields()
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value)
    }

    pub fn children(&self) -> impl Iterator<Item = &Self> {
        let items = if let Self::Array(items) = self {
            items.as_slice()
        } else {
            &[]
        };
        self.fields().iter().map(|(_, value)| value).chain(items)
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Self::Scalar(json) if json.starts_with('"'))
    }

    /// Only an object can hold a field that the code does not know.
    pub fn has_object(&self) -> bool {
        matches!(self, Self::Object(_)) || self.children().any(Self::has_object)
    }

    pub fn at(&mut self, path: &[Segment]) -> Option<&mut Self> {
        path.iter()
            .try_fold(self, |node, segment| match (node, segment) {
                (Self::Object(fields), Segment::Key(key)) => fields
                    .iter_mut()
                    .find(|(name, _)| name == key)
                    .map(|(_, value)| value),
                (Self::Array(items), Segment::Index(index)) => items.get_mut(*index),
                _ => None,
            })
    }

    pub fn fields_at(&mut self, path: &[Segment]) -> Option<&mut Fields> {
        match self.at(path)? {
            Self::Object(fields) => Some(fields),
            _ => None,
        }
    }

    /// The same with every object and array sorted. A `HashMap` or a `HashSet` has another order
    /// each time.
    pub fn sorted(&self) -> Self {
        fn sort<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
            let mut items = Vec::from_iter(items);
            items.sort();
            items
        }
        match self {
            Self::Object(fields) => Self::Object(sort(
                fields
                    .iter()
                    .map(|(key, value)| (key.clone(), value.sorted())),
            )),
            Self::Array(items) => Self::Array(sort(items.iter().map(Self::sorted))),
            Self::Scalar(_) => self.clone(),
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index| if index == 0 { "" } else { "," };
        match self {
            Self::Object(fields) => {
                f.write_str("{")?;
                for (index, (key, value)) in fields.iter().enumerate() {
                    write!(
                        f,
                        "{}{}:{value}",
                        comma(index),
                        serde_json::Value::from(key.as_str())
                    )?;
                }
                f.write_str("}")
            }
            Self::Array(items) => {
                f.write_str("[")?;
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", comma(index))?;
                }
                f.write_str("]")
            }
            Self::Scalar(text) => f.write_str(text),
        }
    }
}

struct RawFields;

impl<'de> Visitor<'de> for RawFields {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
