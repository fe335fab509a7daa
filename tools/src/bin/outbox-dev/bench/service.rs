//! A service's pool and worker, as the benchmarks set them up.

use std::{
    thread,
    time::{Duration, Instant},
};

use diesel::r2d2::ConnectionManager;
use outbox_dev::drivers::{AnyPool, AnyWorker, Driver};
use outbox_lib::Pool;

pub const PATIENCE: Duration = Duration::from_secs(600);
/// As many connections as the `dbos` crate gets.
const POOL_SIZE: usize = 20;
/// The drivers for which the goals hold.
pub const DRIVERS: [Driver; 2] = [Driver::Diesel, Driver::Sqlx];

/// r2d2 opens its connections now, as a running service has them. The others open theirs at once
/// when they are asked.
pub fn pool(driver: Driver, url: &str, size: usize) -> AnyPool {
    let size = size as u32;
    match driver {
        Driver::Diesel => AnyPool::Diesel(
            Pool::builder()
                .max_size(size)
                .build(ConnectionManager::new(url))
                .expect("a pool"),
        ),
        _ => AnyPool::new(driver, url, size),
    }
}

/// One with default settings.
pub fn worker(driver: Driver, url: &str) -> AnyWorker {
    AnyWorker::new(pool(driver, url, POOL_SIZE))
}

pub fn worker_with_slots(driver: Driver, url: &str, slots: usize) -> AnyWorker {
    AnyWorker::new(pool(driver, url, slots + 1)).slots(slots)
}

/// Looks as often as the peers' programs do, so that the end of a timed run is seen in time.
pub fn poll_until(what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while !check() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}
