//! Other shapes of work. They have no goals, and are here to show the worst gaps.

use std::time::{Duration, Instant};

use diesel::Connection;
use lapin::types::FieldTable;
use outbox_dev::{
    client::{table, text},
    proxy::Proxy,
};
use outbox_lib::Outgoing;

use super::{
    Bench,
    drain::{self, Backlog},
    handling::{Sagas, inbox_rate},
    latency::{every, probe},
    report::{Report, Series},
};

pub fn run(bench: &Bench, _: &mut Report) {
    for (label, count, bytes, keys) in [
        ("drain, 100 B", 100_000, 100, 10_000),
        ("drain, 10 KiB", 20_000, 10 << 10, 10_000),
        ("drain, 1 MiB", 300, 1 << 20, 10_000),
        ("drain, one key", 5000, 256, 1),
        ("drain, 100 keys", 100_000, 256, 100),
        ("drain, a key for each message", 100_000, 256, 1_000_000),
    ] {
        drain::show(label, &[drain::drain(bench, Backlog { count, bytes, keys })]);
    }
    let shaped = |label, backlog: Backlog, prepare: &str, queue: FieldTable, delay: Duration| {
        let sandbox = bench.sandbox("orders");
        backlog.enqueue(&sandbox);
        sandbox.run(prepare);
        let links = [&sandbox.database_url, &sandbox.amqp_url].map(|url| Proxy::with_delay(url, delay));
        let settings = [("DATABASE_URL", links[0].url.as_str()), ("AMQP_URL", &links[1].url)];
        drain::show(
            label,
            &[drain::time(bench, &sandbox, backlog.count, queue, if delay.is_zero() { &[] } else { &settings })],
        );
        drain::check_arrivals(&sandbox, backlog);
        if !delay.is_zero() {
            let _relay = sandbox.relay_with(&settings);
            probe(&sandbox, 200, every(5)).show("    commit to consumer", "ms");
        }
    };
    let (classic, direct) = (FieldTable::default, Duration::ZERO);
    shaped("drain, to a quorum queue", Backlog::USUAL, "SELECT", table([("x-queue-type", text("quorum"))]), direct);
    shaped(
        "drain, delayed messages that fall due",
        Backlog::USUAL,
        "UPDATE outbox.message SET due = now()",
        classic(),
        direct,
    );
    let tomorrow = "INSERT INTO outbox.message (due, exchange, routing_key, payload) SELECT now() + '1 day', '', '', '' FROM generate_series(1, 1000000)";
    shaped("drain, beside 1 million delayed", Backlog::USUAL, tomorrow, classic(), direct);
    shaped("drain, 1 ms each way on both links", Backlog::USUAL, "SELECT", classic(), Duration::from_millis(1));

    let show = |label: &str, rate: f64| Series::from_iter([rate]).show(label, "/s");
    let (sandbox, start) = (bench.sandbox("orders"), Instant::now());
    let many = |conn: &mut _| (0..20_000).try_for_each(|_| Outgoing::new("drain", [b' '; 256]).enqueue(conn).map(drop));
    sandbox.connect().transaction(many).expect("to enqueue");
    show("enqueue from Rust, 20,000 in one transaction", 20_000.0 / start.elapsed().as_secs_f64());
    for threads in [1, 8, 64] {
        show(&format!("queue to handler, {threads} threads"), inbox_rate(bench, 10_000, Some(threads)));
    }
    for (steps, count) in [(1, 2000), (20, 200)] {
        show(&format!("sagas across two services, {steps} steps"), Sagas::new::<true>(bench, steps).rate(count));
    }
}
