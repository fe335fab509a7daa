//! Pure decisions about what to claim and when to poll.

pub mod claim;
pub mod pace;
pub mod turns;
