//! Sending events, commands and late replies.

mod message;
mod outgoing;
pub(crate) mod reply;

pub use message::{Command, Message};
pub use outgoing::Outgoing;
#[cfg(feature = "diesel")]
pub use reply::{refuse, reply};
pub use reply::{refuse_async, reply_async};
