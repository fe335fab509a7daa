//! Real servers and real processes, for the tests, the demo, the benchmark and the soaks.
//!
//! Nothing here is shipped. Its helpers panic, as a failed test would.

pub mod browser;
pub mod client;
pub mod drivers;
pub mod http;
pub mod marketplace;
pub mod process;
pub mod proxy;
pub mod python;
pub mod release;
pub mod sandbox;
pub mod servers;
pub mod shop;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use sandbox::{Sandbox, WAITING_FOR_A_LOCK, needs_a_broker};

/// Polls until `check` gives a value, for up to a minute.
#[track_caller]
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    wait_up_to(Duration::from_secs(60), what, check)
}

#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

#[track_caller]
pub fn wait_up_to<T>(limit: Duration, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(
            start.elapsed() < limit,
            "waited {limit:?} in vain for: {what}"
        );
        thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

/// Compiles the manual's Rust examples.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident: $path:literal),*) => { $(
            #[doc = include_str!(concat!("../../", $path))]
            mod $page {}
        )* };
    }
    pages!(
        adopting: "docs/adopting.md",
        async_drivers: "docs/async.md",
        batches: "docs/batches.md",
        context: "docs/context.md",
        deployment: "docs/deployment.md",
        isolation: "docs/isolation.md",
        limits: "docs/limits.md",
        listeners: "docs/listeners.md",
        one_database: "docs/one-database.md",
        receiving: "docs/receiving.md",
        saga_trees: "docs/saga-trees.md",
        sagas: "docs/sagas.md",
        scheduling: "docs/scheduling.md",
        sending: "docs/sending.md",
        testing: "docs/testing.md"
    );
    // A program that follows a released manual keeps compiling.
    pages!(first_release: "tools/tests/released/0.1.0.md");
}
