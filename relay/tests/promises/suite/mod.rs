//! The tests of workers, the barrier, sagas and locks. Each can run on all three drivers.
//!
//! `outbox_dev::drivers` explains how. A test that is named in `on_each_driver!` has no `#[test]`.

mod accounts;
mod barrier;
mod batch_handlers;
mod batches;
mod blocks;
mod changes;
pub mod children;
mod everyday;
pub mod handlers;
mod hangs;
mod kit;
mod lifecycle;
mod locks;
mod middleware;
mod own_steps;
pub mod races;
mod requests;
pub mod sagas;
mod shared_work;
mod signals;
pub mod steps;
mod transactions;
mod wrapped_errors;

use outbox_dev::{
    drivers::{Conn, Driver},
    sandbox::HAS_BROKER,
};
use outbox_lib::{Context, Failure};

use crate::Tick;

/// For a test that does not concern the broker. Its run on one of the drivers then has none.
fn vary_the_transport() {
    HAS_BROKER.set(Driver::current() != Driver::DieselAsync);
}

fn record(conn: &mut Conn, tick: Tick, _: &Context) -> Result<(), Failure> {
    Ok(conn.run(&format!("INSERT INTO ticks (n) VALUES ({})", tick.0))?)
}
