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
///
/// With `in_turn:`, each function runs on one driver by default, and the drivers take turns. Its
/// other two tests are left to `./dev test --long`. That suits tests of the logic that the drivers
/// share.
#[macro_export]
macro_rules! on_each_driver {
    (in_turn: $($test:ident),* $(,)?) => {
        $crate::on_each_driver!(@turn (sqlx Sqlx) (diesel Diesel) (diesel_async DieselAsync) $($test)*);
    };
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            $crate::on_each_driver!(@test $test (diesel Diesel));
            $crate::on_each_driver!(@test $test (diesel_async DieselAsync));
            $crate::on_each_driver!(@test $test (sqlx Sqlx));
        })*
    };
    (@turn $first:tt $second:tt $third:tt) => {};
    (@turn $first:tt $second:tt $third:tt $test:ident $($rest:ident)*) => {
        mod $test {
            $crate::on_each_driver!(@test $test $first);
            $crate::on_each_driver!(@test $test $second #[ignore = "part of --long"]);
            $crate::on_each_driver!(@test $test $third #[ignore = "part of --long"]);
        }
        $crate::on_each_driver!(@turn $second $third $first $($rest)*);
    };
    (@test $test:ident ($name:ident $driver:ident) $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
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
