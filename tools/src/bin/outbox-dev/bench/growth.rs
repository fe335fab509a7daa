//! Whether rates and answers stay the same when the tables are huge.

use std::{thread, time::Instant};

use diesel::connection::SimpleConnection;
use lapin::types::{AMQPValue, FieldTable};
use outbox_dev::{
    Sandbox,
    client::table,
    drivers::Driver,
    http,
    process::{Process, free_port},
    wait_until,
};

use super::{
    Bench, drain,
    latency::{every, probe},
    report::{Report, Series},
    sagas::{Sagas, Services, Steps},
};

/// Quicker than enqueueing, for millions.
fn fill_outbox(sandbox: &Sandbox, count: u32) {
    sandbox.run(&format!(
        "INSERT INTO outbox.message (message_id, exchange, routing_key, ordering_key,
         content_type, payload)
         SELECT lpad(n::text, 36, '0'), '', 'drain', n % 10000, 'application/octet-stream',
             convert_to(rpad(n::text, 256), 'UTF8')
         FROM generate_series(1, {count}) n"
    ));
}

/// Sagas that wait for an answer, on a plan of their own.
fn fill_sagas(sandbox: &Sandbox) {
    let saga = outbox_lib::Saga::<i64>::named("waiting")
        .sleep("nap", std::time::Duration::from_secs(86_400));
    sandbox
        .with_conn(|conn| saga.start(conn, "first", &0))
        .expect("a saga");
    sandbox.run(
        "WITH more AS (
             INSERT INTO outbox.saga (id, version, name, key, state, step, progress, input, data)
             SELECT lpad(to_hex(n), 32, '0')::uuid, version, name, n, CASE WHEN n % 1000 = 0
                 THEN 'stuck' ELSE state END, step, progress, input, data
             FROM outbox.saga, generate_series(1, 1000000) n WHERE name = 'waiting' RETURNING id)
         INSERT INTO outbox.saga_call (saga_id, step, deadline) SELECT id, 'nap', now() + '1 day'
             FROM more",
    );
}

/// Lets the writing that the filling caused end before anything is timed.
fn settle(sandbox: &Sandbox) {
    ["VACUUM ANALYZE", "CHECKPOINT"]
        .iter()
        .for_each(|statement| sandbox.run(statement));
}

pub fn rates(bench: &Bench, report: &mut Report) {
    // Each of these lasts many seconds, so one round is enough.
    let rate = |label: &str, backlog: u32, timed: u32, snapshot: bool| {
        let sandbox = bench.sandbox("orders");
        fill_outbox(&sandbox, backlog);
        settle(&sandbox);
        let mut report = sandbox.connect();
        report
            .batch_execute(if snapshot {
                "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"
            } else {
                "SELECT 1"
            })
            .expect("a snapshot");
        let drained = drain::time(bench, &sandbox, timed, FieldTable::default(), &[]);
        (drained.memory, drain::show(label, &[drained]))
    };
    let (_, usual) = rate("drain of 1 million", 1_000_000, 1_000_000, false);
    let (_, held) = rate(
        "the same, under an old snapshot",
        1_000_000,
        1_000_000,
        true,
    );
    let (memory, deep) = rate(
        "the first million of 5 million",
        5_000_000,
        1_000_000,
        false,
    );
    report.at_least("the rate under an old snapshot, × usual", held / usual, 0.8);
    report.at_least(
        "the rate under a backlog of 5 million, × usual",
        deep / usual,
        0.8,
    );
    report.at_most("the relay's memory under it, MiB", memory, 150.0);

    let rate = |sagas: &Services, label| {
        Series::from_iter((0..bench.rounds).map(|_| sagas.rate(1000))).show(label, "/s")
    };
    let usual = rate(
        &Sagas::new(Driver::Diesel, Steps::Remote).start(bench),
        "sagas across two services",
    );
    let sagas = Sagas::new(Driver::Diesel, Steps::Remote).start(bench);
    fill_sagas(&sagas.orders);
    settle(&sagas.orders);
    report.at_least(
        "the sagas' rate with 1 million waiting, × usual",
        rate(&sagas, "the same, with 1 million waiting") / usual,
        0.8,
    );
}

/// The commands and pages, with 1 million dead letters, 1 million sagas and 5 million pending
/// messages.
pub fn operator(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("orders");
    sandbox.run(
        "WITH letters AS (
             INSERT INTO outbox.parked (due, position, xact, created_at, mandatory, message_id,
                 exchange, routing_key, payload, turn, attempts, state)
             SELECT '-infinity', -n, '1', now(), true, lpad(n::text, 36, '0'), '', 'replayed',
                 '', n, 10, 'dead' FROM generate_series(1, 1000000) n
             RETURNING *)
         INSERT INTO outbox.dead_letter (announce_at, origin, place, attempts, reason, error,
             message_id, name, exchange, routing_key, payload)
         SELECT NULL, 'outbox', position, 10, 'unroutable', 'no queue is bound, on try ' || turn,
             message_id, 'kind.' || turn % 3, '', 'replayed',
             convert_to(rpad('x', 256), 'UTF8') FROM letters",
    );
    fill_sagas(&sandbox);
    fill_outbox(&sandbox, 5_000_000);
    settle(&sandbox);

    // With no broker, the backlog stays.
    let [metrics, pages, nowhere] = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
    let mut relay = sandbox.spawn_relay(&[
        ("OUTBOX_HTTP", &metrics),
        ("AMQP_URL", &format!("amqp://{nowhere}")),
    ]);
    let console = Process::spawn(&mut sandbox.command(&["console", "--listen", &pages]));
    console.wait_for_log("the console is at");
    relay.wait_for_log("is active");
    let saga = "00000000-0000-0000-0000-0000000003e8";
    let mut slowest: f64 = 0.0;
    let mut time = |label: &str, ask: &dyn Fn()| {
        let waits = Series::from_iter((0..bench.rounds).map(|_| {
            // Past the second for which a scrape is cached.
            thread::sleep(std::time::Duration::from_millis(
                if label.contains("metrics") { 1100 } else { 0 },
            ));
            let start = Instant::now();
            ask();
            start.elapsed().as_secs_f64() * 1000.0
        }));
        slowest = slowest.max(waits.show(label, "ms"));
    };
    let show_saga = format!("saga show {saga}");
    for command in [
        "status",
        "dead summary",
        "dead list",
        "dead list --name none",
        "saga list",
        "saga list --key 77",
        "saga list --step none",
        &show_saga,
        "lock list",
    ] {
        time(&command[..command.len().min(30)], &|| {
            drop(sandbox.cli(&Vec::from_iter(command.split(' '))))
        });
    }
    let paths = [
        "/",
        "/dead",
        "/dead?name=kind.1",
        "/dead/7",
        "/sagas",
        "/sagas?state=stuck",
        &format!("/sagas/{saga}"),
        "/search?q=none",
    ];
    for (address, path) in paths
        .map(|path| (&pages, path))
        .into_iter()
        .chain([(&metrics, "/metrics")])
    {
        time(&path[..path.len().min(30)], &|| {
            assert_eq!(
                http::request("GET", &format!("http://{address}{path}"), "")
                    .expect("a page")
                    .0,
                200
            )
        });
    }
    report.at_most("the slowest command or page, ms", slowest, 1000.0);

    relay.stop();
    sandbox.run("TRUNCATE outbox.message");
    let client = sandbox.client();
    client.queue_with(
        "replayed",
        table([("x-max-length", AMQPValue::LongInt(100_000))]),
    );
    let _relay = bench.relay(&sandbox);
    let _replay = Process::spawn(&mut sandbox.command(&["dead", "replay", "--all", "--yes"]));
    wait_until("the replay to begin", || client.depth("replayed") > 5000);
    let waits = probe(&sandbox, 500, every(10));
    waits.show("new messages, during a replay of 1 million", "ms");
    report.at_most("their p99, ms", waits.quantile(0.99), 1000.0);
}
