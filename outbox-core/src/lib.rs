//! What `outbox-lib` and `outbox-relay` share. **It has no stable API**: depend on those instead.
//!
//! There is no database driver and no async runtime in here. Each statement is written once, as
//! async code over [`database::Driver`]. A blocking driver's futures are always ready, so a plain
//! thread can run the same code.

pub mod context;
pub mod database;
mod error;
pub mod inbox;
pub mod json;
pub mod limits;
pub mod locks;
pub mod outbox;
pub mod policy;
pub mod saga;
pub mod schedules;
pub mod schema;
pub mod simulation;
pub mod subscriptions;

pub use error::{BoxError, DatabaseError, Error, ErrorClass, Objection, ServerReport};
