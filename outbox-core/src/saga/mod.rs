//! Sagas, with no user's SQL in them.
//!
//! A saga follows a [`plan`], which is a tree of steps. A move goes through three layers:
//!
//! 1. [`transition`] is a pure function from a saga's [`progress`] and an event to effects.
//! 2. [`moving`] runs the closures that those effects need, and gives the [`moves`] to write.
//! 3. [`store`] locks the saga and writes those rows.
//!
//! [`requests`] has what a service asks by key, [`operate`] what a person or a timer does, and
//! [`events`] what a worker does with a reply. [`children`] has the sagas that handle a command.

pub mod check;
pub mod children;
pub mod code;
pub mod data;
pub mod events;
#[cfg(test)]
mod exploration;
pub mod items;
pub mod limits;
pub mod moves;
pub mod moving;
pub mod operate;
pub mod path;
pub mod plan;
pub mod progress;
pub mod record;
pub mod requests;
pub mod store;
pub mod transition;
