//! A transactional outbox, inbox and sagas for diesel and PostgreSQL.
//!
//! A service talks only to its own database. The `outbox-relay` sidecar moves messages between
//! that database and RabbitMQ.
//!
//! - Send: implement [`Message`], and call [`Message::enqueue`] inside your transaction.
//! - Update without losing anyone's change: [`versioned!`] and [`AtVersion::at_version`].
//! - Receive: give handlers to a [`Worker`].
//! - Coordinate services: define a [`Saga`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `diesel-async` | `enqueue_async`, `start_async` and the like, and `update_async` |
//! | `sqlx` | the same, but for versioned writes |
//! | `opentelemetry` | W3C trace context, from the sender's span to the handler's |
#![warn(missing_docs)]

#[doc(hidden)]
#[allow(missing_docs)]
pub mod admin;
#[cfg(any(feature = "diesel-async", feature = "sqlx"))]
mod asynchronous;
mod error;
mod inbox;
#[doc(hidden)]
pub mod json;
mod lock;
mod message;
mod outbox;
#[doc(hidden)]
pub mod pace;
mod reply;
mod request;
pub mod saga;
#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod sql;
pub mod testing;
mod trace;
mod version;
mod worker;

#[cfg(any(feature = "diesel-async", feature = "sqlx"))]
pub use asynchronous::{AsyncLink, refuse_async, reply_async};
pub use error::{BoxError, Error};
pub use inbox::Context;
pub use lock::{Lockable, lock};
pub use message::{Command, Message};
pub use outbox::Outgoing;
pub use reply::{refuse, reply};
pub use saga::Saga;
pub use schema::migrate;
pub use version::{AtVersion, Expecting, Versioned, retry_on_conflict};
pub use worker::{Answer, Failure, Pool, Running, Worker};

/// The traits and macros that most programs need.
pub mod prelude {
    pub use crate::{AtVersion, Command, Lockable, Message, versioned};
}
