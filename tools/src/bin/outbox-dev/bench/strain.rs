//! Work that is extreme in one way, and what it costs the rest.

use std::{
    thread,
    time::{Duration, Instant},
};

use outbox_dev::{Sandbox, process::peak_memory_of, servers::RabbitMq, wait_up_to};

use super::{
    Bench,
    drain::cpu_time,
    latency::{every, probe},
    report::{Report, Series},
};

const PATIENCE: Duration = Duration::from_secs(600);

fn show(label: &str, value: f64, unit: &str) -> f64 {
    Series::from_iter([value]).show(label, unit)
}

fn wait_until_empty(sandbox: &Sandbox, from: &str) {
    wait_up_to(PATIENCE, from, || (sandbox.count(from) == 0).then_some(()));
}

/// Payloads of 16 MiB go out, fail, fall due and come in, all at once.
pub fn large_payloads(bench: &Bench, report: &mut Report) {
    let rabbitmq = RabbitMq::start();
    let sandbox = Sandbox::on(bench.servers.addresses.clone().through(&rabbitmq), "orders");
    bench.relay(&sandbox).stop();
    let enqueue = |count: u32, queue: &str, more: &str| {
        sandbox.run(&format!(
            "SELECT count(outbox.enqueue('{queue}', repeat('x', 16 << 20), exchange => ''{more}))
             FROM generate_series(1, {count}) n"
        ));
    };
    enqueue(100, "outbox.orders", "");
    let mut sender = sandbox.spawn_relay(&[("OUTBOX_PUBLISH_ONLY", "true")]);
    wait_until_empty(&sandbox, "outbox.message");
    sender.stop();
    let broker_memory = || rabbitmq.pid().and_then(peak_memory_of).unwrap_or(f64::NAN);
    show(
        "the broker's memory, having taken 100",
        broker_memory(),
        "MiB",
    );

    enqueue(10, "nowhere", "");
    enqueue(10, "outbox.orders", ", deliver_at => now() + '1 second'");
    enqueue(20, "outbox.orders", ", ordering_key => (n % 2)::text");
    let relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "5")]);
    let began = Instant::now();
    wait_up_to(PATIENCE, "all to end", || {
        (sandbox.count("outbox.inbox") + sandbox.count("outbox.dead_letter") == 140).then_some(())
    });
    show("140 messages of 16 MiB", began.elapsed().as_secs_f64(), "s");
    show(
        "the broker's memory, having delivered them",
        broker_memory(),
        "MiB",
    );
    let memory = relay.peak_memory().unwrap_or(f64::NAN);
    report.at_most(
        "the relay's memory with 16 MiB payloads, MiB",
        memory,
        200.0,
    );
}

pub fn run(bench: &Bench, report: &mut Report) {
    oversized(bench, report);
    open_transaction(bench, report);
    huge_key(bench, report);
}

fn oversized(bench: &Bench, report: &mut Report) {
    let rabbitmq = RabbitMq::start_with("max_message_size = 20000");
    let [usual, mixed] = [256, 30_000].map(|size| {
        let sandbox = Sandbox::on(bench.servers.addresses.clone().through(&rabbitmq), "orders");
        let client = sandbox.client();
        client.queue("q");
        sandbox.run(&format!(
            "SELECT count(outbox.enqueue('q', rpad('', CASE n % 1000 WHEN 0 THEN {size} ELSE 256 END), ''))
             FROM generate_series(1, 50000) n"
        ));
        let (_relay, began) = (bench.relay(&sandbox), Instant::now());
        wait_until_empty(&sandbox, "(SELECT FROM outbox.message LIMIT 1) m");
        let label = format!("50,000 messages, of which 50 have {size} bytes");
        let seconds = show(&label, began.elapsed().as_secs_f64(), "s");
        let taken = 50_000 - sandbox.count("outbox.parked");
        show("    duplicates", f64::from(client.depth("q")) - taken as f64, "");
        seconds
    });
    report.at_most(
        "a drain with oversized messages, × the usual time",
        mixed / usual,
        2.0,
    );
}

fn open_transaction(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("orders");
    let relay = bench.relay(&sandbox);
    let _open = sandbox.hold(
        "BEGIN; INSERT INTO outbox.message (exchange, routing_key, payload)
         SELECT '', 'q', '' FROM generate_series(1, 500000)",
    );
    thread::sleep(Duration::from_secs(5));
    let cpu = || cpu_time(Some(relay.id())) + cpu_time(bench.postgres_pid());
    let before = cpu();
    thread::sleep(Duration::from_secs(20));
    let label = "idle beside 500,000 uncommitted messages, % of a core";
    report.at_most(label, (cpu() - before) / 20e4, 10.0);
}

fn huge_key(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("orders");
    sandbox.client().queue("busy");
    sandbox.run(&format!(
        "INSERT INTO outbox.message (message_id, exchange, routing_key, ordering_key, payload)
         SELECT 'id', '', 'busy', 'busy', '' FROM generate_series(1, 10000000);
         ALTER DATABASE {} SET statement_timeout = '1s'",
        sandbox.database
    ));
    let relay = bench.relay(&sandbox);
    println!("behind one key with 10 million rows, with a statement_timeout of 1 s:");
    probe(&sandbox, 1, every(0)).show("    another key's first message", "ms");
    let waits = probe(&sandbox, 200, every(10));
    waits.show("    other keys' messages after that", "ms");
    report.at_most(
        "other keys' median behind 10 million rows, ms",
        waits.median(),
        100.0,
    );
    let timeouts = relay.log().matches("statement timeout").count();
    report.at_most("statements that timed out there", timeouts as f64, 0.0);
}
