//! How large a saga may be. `docs/saga-trees.md` lists these.

/// Items of one `for_each`, and iterations of one `repeat` before it gives up.
pub const MOST_ITEMS: u32 = 10_000;
/// Items and iterations of one saga, over all of its loops.
pub const MOST_ITEMS_IN_ALL: u32 = 100_000;
pub const DEFAULT_AT_ONCE: u32 = 10;
/// Items in flight in one saga. Their progress is in the saga's own row, which each move writes.
pub const MOST_AT_ONCE: u32 = 1000;
/// Blocks of any kind inside each other.
pub const MOST_NESTED_BLOCKS: usize = 8;
/// `for_each` and `repeat` blocks inside each other.
pub const MOST_NESTED_LOOPS: usize = 3;
/// A path is part of a correlation id, for which AMQP allows 255 bytes.
pub const LONGEST_PATH: usize = 190;
/// Child sagas inside each other.
pub const MOST_NESTED_CHILDREN: u64 = 8;
