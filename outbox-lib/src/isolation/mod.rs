//! Keeps concurrent writers and unfinished sagas from overwriting each other.
//!
//! | To | On sqlx | On diesel and diesel-async |
//! |---|---|---|
//! | write a row only at the version that you read | `TableRow::at_version` | `AtVersion` |
//! | lock a row until the saga ends | `TableRow::lock` | `Lockable` |
//! | lock any name | [`lock_async`] | the same, or `lock` |
//! | try again after a conflict | [`retry_on_conflict_async`] | the same, or `retry_on_conflict` |

#[cfg(any(feature = "diesel", feature = "diesel-async"))]
mod diesel_locks;
#[cfg(any(feature = "diesel", feature = "diesel-async"))]
mod diesel_versions;
mod named_lock;
mod results;
mod retry;
#[cfg(feature = "sqlx")]
mod table_row;

#[cfg(any(feature = "diesel", feature = "diesel-async"))]
pub use diesel_locks::{Lockable, OnRow};
#[cfg(any(feature = "diesel", feature = "diesel-async"))]
pub use diesel_versions::{AtVersion, Counter, Expecting, Versioned};
#[cfg(feature = "diesel")]
pub use named_lock::lock;
pub use named_lock::lock_async;
#[cfg(feature = "diesel")]
pub use retry::retry_on_conflict;
pub use retry::retry_on_conflict_async;
#[cfg(feature = "sqlx")]
pub use table_row::{TableRow, VersionedWrite, Written};
