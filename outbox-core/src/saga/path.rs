//! Names one run of a step.
//!
//! A step inside a loop runs once for each item or iteration. The plan calls it `lines[].reserve`,
//! and one run of it has the path `lines[3].reserve`. Correlation ids, deadlines and history all
//! use the path.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use super::{limits::MOST_NESTED_LOOPS, plan::Plan};

/// The item or iteration of each loop around a step, outermost first.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(from = "Vec<u32>", into = "Vec<u32>")]
pub struct Indexes {
    values: [u32; MOST_NESTED_LOOPS],
    len: usize,
}

impl Indexes {
    /// One loop deeper. A checked plan has no more loops than fit.
    pub fn and(mut self, index: u32) -> Self {
        if let Some(free) = self.values.get_mut(self.len) {
            *free = index;
            self.len += 1;
        }
        self
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Deref for Indexes {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.values[..self.len]
    }
}

impl From<Vec<u32>> for Indexes {
    fn from(indexes: Vec<u32>) -> Self {
        indexes.into_iter().fold(Self::default(), Self::and)
    }
}

impl From<Indexes> for Vec<u32> {
    fn from(indexes: Indexes) -> Self {
        indexes.to_vec()
    }
}

/// One run of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StepId {
    /// Its place in the plan's list of steps.
    pub step: usize,
    pub indexes: Indexes,
}

impl StepId {
    pub const FIRST: Self = Self {
        step: 0,
        indexes: Indexes {
            values: [0; MOST_NESTED_LOOPS],
            len: 0,
        },
    };

    /// Another step of the same item.
    pub fn at(self, step: usize) -> Self {
        Self { step, ..self }
    }
}

/// One item of a `for_each`, or one iteration of a `repeat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ItemId {
    pub of_loop: StepId,
    pub index: u32,
}

impl ItemId {
    /// A step of the loop's body, for this item.
    pub fn step(self, step: usize) -> StepId {
        let indexes = self.of_loop.indexes.and(self.index);
        StepId { step, indexes }
    }
}

impl Plan {
    /// A loop that `id` has no index for keeps its `[]`.
    pub fn path(&self, id: StepId) -> String {
        let mut parts = self.steps[id.step].name.splitn(id.indexes.len() + 1, "[]");
        let first = parts.next().unwrap_or_default().to_owned();
        let rest = id.indexes.iter().zip(parts);
        rest.fold(first, |path, (index, part)| {
            format!("{path}[{index}]{part}")
        })
    }

    /// `None` if the plan has no such step.
    pub fn parse_path(&self, path: &str) -> Option<StepId> {
        let mut parts = path.split('[');
        let (mut name, mut indexes) = (parts.next()?.to_owned(), Indexes::default());
        for part in parts {
            let (index, rest) = part.split_once(']')?;
            indexes = indexes.and(index.parse().ok()?);
            name = format!("{name}[]{rest}");
        }
        let step = self.step_named(&name)?;
        Some(StepId { step, indexes })
    }

    /// The items that a step runs in, outermost first.
    pub fn items_around(&self, id: StepId) -> Vec<ItemId> {
        let mut indexes = Indexes::default();
        let loops = self.loops_around(id.step).into_iter();
        let items = loops.zip(&*id.indexes).map(|(step, &index)| {
            let of_loop = StepId { step, indexes };
            indexes = indexes.and(index);
            ItemId { of_loop, index }
        });
        items.collect()
    }
}
