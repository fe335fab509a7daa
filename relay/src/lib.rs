//! Moves a service's messages between its PostgreSQL database and RabbitMQ.
//!
//! The usual deployment is the program `outbox-relay`, as a sidecar. [`Relay`] runs the same code
//! inside a service or an integration test. For that, turn off the default feature `cli`, which
//! has the command line and the web console.
#![warn(missing_docs, missing_debug_implementations)]
// The shared modules have a few helpers that only the commands use.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod admin;
mod advice;
mod alert;
#[cfg(feature = "cli")]
mod cli;
mod clock;
mod connections;
#[cfg(feature = "cli")]
mod console;
mod daemon;
mod database;
#[cfg(feature = "cli")]
mod doctor;
mod duties;
mod embedded;
mod escalate;
mod failures;
mod health;
mod http;
mod inbox;
mod lease;
mod observe;
mod parser;
mod retry;
mod settings;
mod sign_of_life;
mod term;
mod transport;
mod webhook;

#[cfg(feature = "cli")]
pub use cli::main;
pub use embedded::{Error, Relay};
