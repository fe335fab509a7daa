//! Sagas, with no user's SQL in them.
//!
//! A move goes through three layers:
//!
//! 1. [`transition`] is a pure function from a saga's [`progress`] and an event to effects.
//! 2. [`moves`] runs the closures that those effects need, and gives the rows to write.
//! 3. [`store`] locks the saga and writes those rows.
//!
//! [`requests`] has what a service asks by key, [`operate`] what a person or a timer does, and
//! [`events`] what a worker does with a reply.

pub mod code;
pub mod data;
pub mod events;
#[cfg(test)]
mod exploration;
pub mod moves;
pub mod operate;
pub mod plan;
pub mod progress;
pub mod requests;
pub mod store;
pub mod transition;
