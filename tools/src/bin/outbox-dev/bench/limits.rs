//! A rate limit across three processes, and what it costs the other names.

use std::{thread, time::Duration, time::Instant};

use diesel::{PgConnection, RunQueryDsl};
use outbox_dev::{Sandbox, sandbox::pool, wait_up_to};
use outbox_lib::{Context, Failure, Message, Worker};
use serde::{Deserialize, Serialize};

use super::{
    Bench,
    report::{Report, Series},
    service::PATIENCE,
};

const OTHERS: u32 = 20_000;
const WATCH: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Job<const IS_LIMITED: bool>;

impl<const IS_LIMITED: bool> Message for Job<IS_LIMITED> {
    const NAME: &str = if IS_LIMITED { "limited" } else { "free" };
}

/// One of the three processes.
pub fn worker() -> bool {
    let limited = |conn: &mut PgConnection, _: Job<true>, _: &Context| -> Result<(), Failure> {
        diesel::sql_query("INSERT INTO starts VALUES (clock_timestamp())").execute(conn)?;
        Ok(())
    };
    let url = std::env::var("DATABASE_URL").expect("DATABASE_URL");
    let worker = Worker::new(pool(&url, 5)).event(|_, _: Job<false>, _| Ok(()));
    let worker = worker.event(limited).rate_limit(10, Duration::from_secs(1));
    worker.start().expect("a worker").wait()
}

fn fill(sandbox: &Sandbox, name: &str, count: u32) {
    sandbox.run(&format!(
        "INSERT INTO outbox.inbox (run_at, sender, message_id, name, exchange, routing_key, payload)
         SELECT now(), '', n, '{name}', '', '', 'null' FROM generate_series(1, {count}) n"
    ));
}

/// Returns the rate of the name with no limit.
fn drain_others(sandbox: &Sandbox) -> f64 {
    sandbox.run("VACUUM outbox.inbox");
    fill(sandbox, "free", OTHERS);
    let began = Instant::now();
    wait_up_to(PATIENCE, "the other name", || {
        (sandbox.count("(SELECT FROM outbox.inbox WHERE name = 'free' LIMIT 1) t") == 0)
            .then_some(())
    });
    f64::from(OTHERS) / began.elapsed().as_secs_f64()
}

fn limited_rate(sandbox: &Sandbox) -> f64 {
    let rate = "SELECT (count(*) - 1) / extract(epoch FROM max(at) - min(at)) FROM starts";
    let rate = sandbox.value(rate).as_f64().unwrap_or_default();
    sandbox.run("DELETE FROM starts");
    rate
}

fn round(bench: &Bench) -> [f64; 4] {
    let sandbox = bench.sandbox("orders");
    sandbox.run("CREATE TABLE starts (at timestamptz)");
    let _relay = bench.relay(&sandbox);
    let _workers = [(); 3].map(|()| {
        let mut command = outbox_dev::process::program("outbox-dev");
        command
            .arg("limited-worker")
            .env("DATABASE_URL", &sandbox.database_url);
        outbox_dev::process::Process::spawn(&mut command)
    });
    sandbox.wait_for_count("outbox.handler", 2);
    let alone_before = drain_others(&sandbox);
    fill(&sandbox, "limited", 2000);
    thread::sleep(WATCH);
    let when_idle = limited_rate(&sandbox);
    let beside = drain_others(&sandbox);
    let when_busy = limited_rate(&sandbox);
    // Once on each side, so that a machine that speeds up or slows down favours neither.
    sandbox.run("DELETE FROM outbox.inbox");
    let alone = alone_before.midpoint(drain_others(&sandbox));
    [when_idle, when_busy, alone, beside]
}

pub fn run(bench: &Bench, report: &mut Report) {
    let rounds = Vec::from_iter((0..bench.rounds).map(|_| round(bench)));
    let show = |index: usize, label| {
        Series::from_iter(rounds.iter().map(|round| round[index])).show(label, "/s")
    };
    for (index, label) in ["a name limited to 10", "the same, beside a flood"]
        .into_iter()
        .enumerate()
    {
        let rate = show(index, label);
        report.at_least(label, rate, 9.0);
        report.at_most(label, rate, 10.0);
    }
    show(2, "another name, alone");
    show(3, "the same, beside the limited one");
    let ratios = Series::from_iter(rounds.iter().map(|[.., alone, beside]| beside / alone));
    report.at_least("another name, beside a limited one", ratios.median(), 0.9);
}
