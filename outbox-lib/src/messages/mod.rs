//! Sending events, commands and late replies.

mod context;
pub(crate) mod inherited;
mod later;
mod message;
mod outgoing;
pub(crate) mod reply;

#[cfg(feature = "diesel")]
pub use context::set_context;
pub use context::set_context_async;
#[cfg(feature = "diesel")]
pub use later::{unschedule, withdraw};
pub use later::{unschedule_async, withdraw_async};
pub use message::{Command, Message};
pub use outgoing::Outgoing;
#[cfg(feature = "diesel")]
pub use reply::{refuse, reply};
pub use reply::{refuse_async, reply_async};
