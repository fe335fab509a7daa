//! Lets one blocking test run on each driver.
//!
//! On an async driver, each call here goes through the library's async API and waits for it. Each
//! handler is an async function that runs the test's closure in place.

mod connection;
mod saga;
mod worker;

use std::cell::Cell;

pub use connection::{AnyPool, Conn};
pub use saga::{DefineEachOnAny, DefineOnAny, HooksOnAny, SagaOnAny};
pub use worker::{AnyWorker, Working};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Driver {
    Diesel,
    DieselAsync,
    Sqlx,
}

thread_local! {
    static CURRENT: Cell<Driver> = const { Cell::new(Driver::Diesel) };
}

impl Driver {
    pub const ALL: [Self; 3] = [Self::Diesel, Self::DieselAsync, Self::Sqlx];

    /// The driver that this thread's test runs on.
    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn make_current(self) {
        CURRENT.set(self);
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Diesel => "diesel",
            Self::DieselAsync => "diesel-async",
            Self::Sqlx => "sqlx",
        }
    }
}

/// Makes three tests of each function, one on each driver.
#[macro_export]
macro_rules! on_each_driver {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            $crate::on_each_driver!(@test $test, diesel, Diesel);
            $crate::on_each_driver!(@test $test, diesel_async, DieselAsync);
            $crate::on_each_driver!(@test $test, sqlx, Sqlx);
        })*
    };
    (@test $test:ident, $name:ident, $driver:ident) => {
        #[test]
        fn $name() {
            $crate::drivers::Driver::$driver.make_current();
            super::$test();
        }
    };
}

/// Waits for async code, on a test's thread or inside a handler's closure.
pub fn wait<T>(work: impl Future<Output = T>) -> T {
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => runtime.block_on(work),
        Err(_) => crate::client::block_on(work),
    }
}

/// Runs a test's blocking closure as the body of an async handler.
fn in_place<T>(body: impl FnOnce() -> T) -> std::future::Ready<T> {
    std::future::ready(tokio::task::block_in_place(body))
}
