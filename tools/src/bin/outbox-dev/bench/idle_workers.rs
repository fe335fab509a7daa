//! What idle workers cost the database, and how soon they notice a message.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use outbox_dev::drivers::{AnyPool, AnyWorker, Driver};
use outbox_lib::Message;
use serde::{Deserialize, Serialize};

use super::{
    Bench,
    drain::cpu_time,
    report::{Report, Rounds, Series},
    service::{DRIVERS, PATIENCE},
};

const MANY: usize = 20;
const SETTLING: Duration = Duration::from_secs(8);
const TIMED: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
struct Ping;

impl Message for Ping {
    const NAME: &str = "ping";
}

/// PostgreSQL's share of a core in percent, and the median milliseconds to a handler.
///
/// Each worker has a pool of its own. Workers of one process share nothing else that they poll with.
fn measure(bench: &Bench, driver: Driver, workers: usize) -> [f64; 2] {
    let (sandbox, (sender, handled)) = (bench.sandbox("orders"), mpsc::channel());
    let start_one = |_| {
        let (pool, sender) = (
            AnyPool::new(driver, &sandbox.database_url, 10),
            sender.clone(),
        );
        let worker = AnyWorker::new(pool).event(move |_, Ping, _| Ok(sender.send(Instant::now())?));
        worker.start().expect("a worker")
    };
    let _workers = Vec::from_iter((0..workers).map(start_one));
    thread::sleep(SETTLING);
    let before = cpu_time(bench.postgres_pid());
    thread::sleep(TIMED);
    let share = (cpu_time(bench.postgres_pid()) - before) / TIMED.as_secs_f64() / 1e4;
    let waits = (0..15).map(|_| {
        thread::sleep(Duration::from_millis(fastrand::u64(300..500)));
        sandbox.run(
            "SELECT outbox.receive('s', NULL, 'ping', '', '', NULL, NULL, NULL, NULL, 'null')",
        );
        let sent = Instant::now();
        let began = handled.recv_timeout(PATIENCE).expect("a handler");
        began.saturating_duration_since(sent).as_secs_f64() * 1000.0
    });
    [share, Series::from_iter(waits).median()]
}

pub fn run(bench: &Bench, report: &mut Report) {
    let mut rounds = Rounds::default();
    let label = |driver: Driver, workers| format!("{workers} idle on {}", driver.name());
    for driver in DRIVERS {
        for workers in [1, MANY] {
            let [share, wait] = measure(bench, driver, workers);
            rounds.add(&label(driver, workers), "% of a core", share);
            rounds.add(&label(driver, workers), "ms to a handler", wait);
        }
        let [many, one] = [MANY, 1].map(|workers| label(driver, workers));
        let ratio = rounds.ratio(&many, &one, "% of a core");
        report.at_most(
            &format!("the database's load from {many}, × one"),
            ratio,
            3.0,
        );
    }
    rounds.show();
}
