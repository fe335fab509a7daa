//! What the active relay does. Each duty is one loop, which is started afresh after a failure.

pub mod alerts;
pub mod announce;
pub mod capacity;
pub mod consume;
pub mod lines;
pub mod notices;
pub mod ownership;
pub mod publish;
pub mod repairs;
pub mod retention;
pub mod schedules;
pub mod subscriptions;
pub mod timers;
pub mod troubles;
