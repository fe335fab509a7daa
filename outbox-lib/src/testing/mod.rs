//! Tests for your messages, handlers and sagas, with no broker, no relay and no sleeps.
//!
//! One database plays every service. Use an [`AsyncKit`] on sqlx and diesel-async, and a `Kit` on
//! blocking diesel. Either works inside the test's own transaction.

mod asynchronous;
#[cfg(feature = "diesel")]
mod blocking;
mod faults;
mod simulator;
mod sweep;

pub use asynchronous::AsyncKit;
#[cfg(feature = "diesel")]
pub use blocking::{Kit, worker};
pub use outbox_core::simulation::Sent;
pub use sweep::Broken;
