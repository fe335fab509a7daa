//! A transactional outbox, inbox and sagas for PostgreSQL, on sqlx, diesel or diesel-async.
//!
//! A service talks only to its own database. The `outbox-relay` sidecar moves messages between
//! that database and RabbitMQ.
//!
//! - Send: implement [`Message`], and enqueue it inside your transaction.
//! - Receive: give handlers to a [`Worker`].
//! - Coordinate services: define a [`Saga`].
//! - Update without losing anyone's change: see [`isolation`].
//! - Test all of that with no broker: see [`testing`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `diesel` (default) | the blocking API, on diesel and r2d2, with libpq and no tokio |
//! | `sqlx` | the async API on sqlx |
//! | `diesel-async` | the async API on diesel-async, with deadpool or bb8 |
//! | `opentelemetry` | W3C trace context, from the sender's span to the handler's |
//!
//! Each blocking call has an async twin, whose name ends in `_async`. A crate that only declares
//! messages needs no feature.
#![warn(missing_docs, missing_debug_implementations, unnameable_types)]
// With no driver, nothing can start a worker.
#![cfg_attr(
    not(any(feature = "diesel", feature = "diesel-async", feature = "sqlx")),
    allow(dead_code)
)]

pub mod drivers;
mod error;
pub mod handler;
pub mod isolation;
mod messages;
mod noted;
mod pause;
pub mod saga;
mod schema;
pub mod testing;
mod trace;
mod worker;

pub use drivers::AsyncLink;
#[cfg(feature = "diesel-async")]
pub use drivers::DieselAsync;
#[cfg(feature = "diesel")]
pub use drivers::Pool;
#[cfg(feature = "sqlx")]
pub use drivers::Sqlx;
pub use error::{BoxError, Error};
pub use handler::{Answer, Context, Done, Failure, FailureKind, Next, Refused};
#[cfg(feature = "sqlx")]
pub use isolation::TableRow;
#[cfg(any(feature = "diesel", feature = "diesel-async"))]
pub use isolation::{AtVersion, Expecting, Lockable, Versioned};
#[cfg(feature = "diesel")]
pub use isolation::{lock, retry_on_conflict};
pub use isolation::{lock_async, retry_on_conflict_async};
pub use messages::{
    Command, Message, Outgoing, refuse_async, reply_async, set_context_async, unschedule_async,
    withdraw_async,
};
#[cfg(feature = "diesel")]
pub use messages::{refuse, reply, set_context, unschedule, withdraw};
#[cfg(feature = "diesel")]
pub use pause::{pause, resume};
pub use pause::{pause_async, resume_async};
pub use saga::Saga;
#[cfg(feature = "diesel")]
pub use schema::migrate;
pub use schema::{migrate_async, set_schema};
#[cfg(feature = "diesel")]
pub use worker::Running;
pub use worker::{Health, Unhealthy, Worker};

/// The traits and macros that most programs need.
pub mod prelude {
    #[cfg(any(feature = "diesel", feature = "diesel-async"))]
    pub use crate::{AtVersion, Lockable, versioned};
    pub use crate::{Command, Message};
}
