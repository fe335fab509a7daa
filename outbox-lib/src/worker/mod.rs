//! The worker, which handles a service's inbox.
//!
//! ```text
//!  inbox --claim--> dispatcher --> queue --> slot --> attempt: middleware, handler, commit
//!                   1 connection            1 connection each
//! ```
//!
//! The dispatcher and each slot are one async loop. On blocking diesel each loop has a thread. On
//! sqlx and diesel-async each is a tokio task. An async external handler leaves its slot while it
//! waits, and its result comes back through the queue. A watchdog replaces any loop that hangs.

mod activity;
mod asynchronous;
pub(crate) mod attempt;
#[cfg(feature = "diesel")]
mod blocking;
mod builder;
mod dispatch;
mod health;
mod lifecycle;
mod neighbours;
mod queue;
mod rated;
pub(crate) mod registry;
mod sagas;
pub(crate) mod session;
mod slot;
mod subscriptions;
mod watchdog;

#[cfg(feature = "diesel")]
pub use blocking::Running;
pub use builder::Worker;
pub use health::{Health, Unhealthy};
