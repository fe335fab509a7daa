//! How soon a committed message reaches a plain consumer.

use std::{
    thread,
    time::{Duration, Instant},
};

use diesel::connection::SimpleConnection;
use outbox_dev::{Sandbox, process::Signal, proxy::Proxy, wait_until};

use super::{
    Bench,
    drain::cpu_time,
    peers,
    report::{Report, Series},
};

/// Commits `count` messages, each with a key of its own, and returns their milliseconds on the way.
pub fn probe(sandbox: &Sandbox, count: usize, mut pause: impl FnMut() -> Duration) -> Series {
    let (client, mut conn) = (sandbox.client(), sandbox.connect());
    let arrivals = client
        .queue("probe")
        .stream("probe", Duration::from_secs(120));
    thread::scope(|scope| {
        let consumer = scope.spawn(|| {
            Vec::from_iter(
                arrivals
                    .take(count)
                    .map(|message| (Instant::now(), message.text())),
            )
        });
        let mut due = Instant::now();
        let commits = Vec::from_iter((0..count).map(|number| {
            due += pause();
            thread::sleep(due.saturating_duration_since(Instant::now()));
            conn.batch_execute(&format!(
                "SELECT outbox.enqueue('probe', '{number:<256}', '', 'probe {number}')"
            ))
            .expect("to enqueue");
            Instant::now()
        }));
        let arrivals = consumer.join().expect("the consumer");
        assert_eq!(arrivals.len(), count);
        let wait = |(at, text): &(Instant, String)| {
            at.saturating_duration_since(commits[text.trim().parse::<usize>().expect("a number")])
        };
        arrivals
            .iter()
            .map(|arrival| wait(arrival).as_secs_f64() * 1000.0)
            .collect()
    })
}

pub fn every(milliseconds: u64) -> impl FnMut() -> Duration {
    move || Duration::from_millis(milliseconds)
}

pub fn steady(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("orders");
    let _relay = bench.relay(&sandbox);
    let rounds = Vec::from_iter((0..bench.rounds).map(|_| probe(&sandbox, 4000, every(1))));
    Series::from_iter(rounds.iter().map(Series::median))
        .show("commit to consumer at 1,000/s, median", "ms");
    let p99 = Series::from_iter(rounds.iter().map(|round| round.quantile(0.99)))
        .show("commit to consumer at 1,000/s, p99", "ms");
    report.at_most("p99 from commit to consumer, ms", p99, 10.0);
}

pub fn idle(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("orders");
    let relay = bench.relay(&sandbox);
    let cpu = || cpu_time(Some(relay.id())) + cpu_time(bench.postgres_pid());
    thread::sleep(Duration::from_secs(5));
    let before = cpu();
    thread::sleep(Duration::from_secs(55));
    report.at_most(
        "the idle relay with PostgreSQL, % of a core",
        (cpu() - before) / 55e4,
        3.0,
    );
    report.at_most(
        "the idle relay's memory, MiB",
        relay.peak_memory().unwrap_or(f64::NAN),
        30.0,
    );
    // With the pauses that the peer's script makes.
    let ours = probe(&sandbox, 20, || {
        Duration::from_millis(fastrand::u64(500..1000))
    })
    .show("outbox-relay, after an idle minute", "ms");
    drop(relay);
    let peer = peers::mq_bridge(&bench.sandbox("peer"), &["idle", "20"]).get("median_ms");
    Series::from_iter([peer]).show("mq-bridge, idle", "ms");
    report.at_least("from idle, × sooner than mq-bridge", peer / ours, 3.0);
}

/// What a busy key and a blocked one do to the others.
pub fn neighbours(bench: &Bench, report: &mut Report) {
    for (label, rows, bytes) in [
        ("1 million rows each", 1_000_000, 256),
        ("400 rows of 1 MiB each", 400, 1 << 20),
    ] {
        let sandbox = bench.sandbox("orders");
        sandbox.client().queue("busy");
        sandbox.run(&format!(
            "INSERT INTO outbox.message (exchange, routing_key, ordering_key, payload)
             SELECT '', key, key, body FROM unnest('{{busy,blocked}}'::text[]) key,
                 generate_series(1, {rows}), convert_to(repeat('x', {bytes}), 'UTF8') body"
        ));
        let relay = bench.relay(&sandbox);
        println!("behind a busy key and a blocked one, {label}:");
        probe(&sandbox, 1, every(0)).show(
            "    another key's first message, from the relay's start",
            "ms",
        );
        let waits = probe(&sandbox, 200, every(10));
        waits.show("    other keys' messages after that", "ms");
        report.at_most(
            &format!("other keys' median behind {label}, ms"),
            waits.median(),
            100.0,
        );
        report.at_most(
            &format!("the relay's memory behind {label}, MiB"),
            relay.peak_memory().unwrap_or(f64::NAN),
            150.0,
        );
    }
}

pub fn failover(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("orders");
    let mut active = bench.relay(&sandbox);
    for (label, signal) in [
        ("a crash", Signal::SIGKILL),
        ("a freeze", Signal::SIGSTOP),
        ("a clean stop", Signal::SIGTERM),
    ] {
        let waits = Series::from_iter((0..bench.rounds).map(|_| {
            let standby = sandbox.spawn_relay(&[]);
            standby.wait_for_log("standing by");
            let since = Instant::now();
            active.signal(signal);
            wait_until("a takeover", || standby.log().contains("is active"));
            probe(&sandbox, 1, every(0));
            let seconds = since.elapsed().as_secs_f64();
            wait_until("the delete", || sandbox.count("outbox.message") == 0);
            active = standby;
            seconds
        }));
        waits.show(&format!("a standby publishes after {label}"), "s");
        report.at_most(
            &format!("the slowest takeover after {label}, s"),
            waits.quantile(1.0),
            3.0,
        );
    }
    drop(active);
    for (variable, url) in [
        ("DATABASE_URL", &sandbox.database_url),
        ("AMQP_URL", &sandbox.amqp_url),
    ] {
        let link = Proxy::to(url);
        let _relay = sandbox.relay_with(&[(variable, &link.url)]);
        link.freeze();
        report.at_most(
            &format!("a silent {variable} is replaced after, s"),
            probe(&sandbox, 1, every(0)).median() / 1000.0,
            30.0,
        );
        wait_until("the delete", || sandbox.count("outbox.message") == 0);
    }
}
