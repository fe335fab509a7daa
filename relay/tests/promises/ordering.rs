//! P3 and P4: a key keeps its order, and holds up only itself.

use std::{collections::HashMap, thread};

use diesel::connection::SimpleConnection;
use outbox_dev::{Sandbox, wait_until};
use outbox_lib::{Failure, Worker};
use serde_json::json;

use crate::{Tick, record, recorded, send, start, texts, ticking, wait_until_sent};

fn close_first(sandbox: &Sandbox, action: &str) {
    sandbox.cli(&[
        "dead",
        action,
        &sandbox.cli_json(&["dead", "list"])[0]["id"].to_string(),
        "--yes",
    ]);
}

#[test]
fn an_outgoing_dead_letter_holds_its_key_until_it_is_replayed_or_discarded() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client
        .exchange("x", lapin::ExchangeKind::Direct)
        .queue("q")
        .bind("q", "x", "open");
    let mut relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "2")]);
    let enqueue = |route: &str, body: &str, key: &str| {
        sandbox.run(&format!(
            "SELECT outbox.enqueue('{route}', '{body}', 'x', '{key}')"
        ))
    };
    for (route, body, key) in [
        ("shut", "a1", "a"),
        ("open", "a2", "a"),
        ("never", "a3", "a"),
        ("open", "a4", "a"),
        ("open", "b1", "b"),
    ] {
        enqueue(route, body, key);
    }
    sandbox.wait_for_count("outbox.dead_letter", 1);
    relay.stop();
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "2")]);
    enqueue("open", "a5", "a");
    enqueue("open", "b2", "b");
    assert_eq!(
        [client.get("q").text(), client.get("q").text()],
        ["b1", "b2"]
    );

    client.bind("q", "x", "shut");
    close_first(&sandbox, "replay");
    sandbox.wait_for_count("outbox.dead_letter WHERE payload = 'a3'", 1);
    close_first(&sandbox, "discard");
    assert_eq!(texts(client.take("q", 4)), ["a1", "a2", "a4", "a5"]);
    wait_until_sent(&sandbox);
    assert_eq!(sandbox.count("outbox.blocked_key"), 0);
}

outbox_dev::on_each_transport!(
    an_incoming_dead_letter_holds_its_key_until_it_is_replayed_or_discarded
);

fn an_incoming_dead_letter_holds_its_key_until_it_is_replayed_or_discarded() {
    let sandbox = ticking();
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "2")]);
    sandbox.run("ALTER TABLE ticks ADD CONSTRAINT not_1 CHECK (n <> 1), ADD CHECK (n <> 3)");
    let _worker = start(Worker::new(sandbox.pool()).event(record));
    sandbox.run(
        "SELECT outbox.enqueue('tick', n::text, ordering_key => (n / 10)::text)
         FROM unnest('{1,2,3,4,10}'::int[]) n",
    );
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE reason = 'handler_failed' AND attempts = 2",
        1,
    );
    sandbox.wait_for_count("outbox.inbox", 4);
    assert_eq!(recorded(&sandbox), json!([10]));

    sandbox.run("ALTER TABLE ticks DROP CONSTRAINT not_1");
    close_first(&sandbox, "replay");
    sandbox.wait_for_count("outbox.dead_letter WHERE payload = '3'", 1);
    close_first(&sandbox, "discard");
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(recorded(&sandbox), json!([10, 1, 2, 4]));
}

#[test]
fn a_delayed_message_takes_its_place_when_it_falls_due_even_with_no_relay() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q");
    sandbox.run(
        "SELECT outbox.enqueue('q', n::text, '', 'k', deliver_at => now() + '2 seconds')
         FROM generate_series(1201, 2400) n;
         SELECT outbox.enqueue('q', n::text, '', 'k') FROM generate_series(1, 1200) n",
    );
    // On a slow machine, move the time rather than count on it.
    sandbox.run("UPDATE outbox.message SET due = now() WHERE due > '-infinity'");
    send(&sandbox, "q", "2401", ", ordering_key => 'k'");
    let _relay = sandbox.relay();
    assert_eq!(
        texts(client.take("q", 2401)),
        Vec::from_iter((1..=2401).map(|n| n.to_string()))
    );
}

#[test]
fn a_busy_key_and_a_blocked_one_are_read_past() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("busy").queue("other");
    sandbox.run(
        "INSERT INTO outbox.message (exchange, routing_key, ordering_key, payload)
         SELECT '', key, key, '' FROM unnest('{busy,blocked}'::text[]) key, generate_series(1,
             50000)",
    );
    send(&sandbox, "other", "last", ", ordering_key => 'other'");
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    assert_eq!(client.get("other").text(), "last");
    assert!(client.depth("busy") < 25_000 && sandbox.count("outbox.parked") < 25_000);
}

#[test]
fn order_survives_racing_writers_failing_handlers_and_killed_relays() {
    outbox_dev::needs_a_broker();
    const KEYS: i64 = 7;
    let sandbox = ticking();
    sandbox.run(&format!(
        "CREATE TABLE counters AS SELECT generate_series(0, {KEYS} - 1) AS key, 0 AS n"
    ));
    let client = sandbox.client();
    client.listen("tap", "tick");
    let mut relay = sandbox.relay();
    let flaky = |conn: &mut _, tick: Tick, context: &outbox_lib::Context| match (
        tick.0 % 97,
        context.attempt(),
    ) {
        (0, 1) => Err(Failure::from("the first try fails")),
        _ => record(conn, tick, context),
    };
    let _workers = [(); 2].map(|()| start(Worker::new(sandbox.pool()).event(flaky)));
    thread::scope(|scope| {
        for seed in 0..4 {
            let mut conn = sandbox.connect();
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in 0..60 {
                    let (key, count) = (
                        random.i64(0..KEYS),
                        if random.u8(0..30) == 0 {
                            300
                        } else {
                            random.i64(1..5)
                        },
                    );
                    let end = if random.u8(0..5) == 0 {
                        "ROLLBACK"
                    } else {
                        "COMMIT"
                    };
                    conn.batch_execute(&format!(
                        "BEGIN; UPDATE counters SET n = n + {count} WHERE key = {key};
                         SELECT outbox.enqueue('tick', (i * {KEYS} + key)::text,
                             ordering_key => key::text)
                         FROM counters, generate_series(n - {count}, n - 1) i WHERE key = {key};
                         SELECT pg_sleep({}); {end}",
                        random.f64() / 50.0
                    ))
                    .unwrap();
                }
            });
        }
        wait_until("some traffic", || sandbox.count("ticks") > 20);
        relay.signal(outbox_dev::process::Signal::SIGKILL);
        relay = sandbox.relay();
    });
    let total = sandbox
        .value("SELECT sum(n) FROM counters")
        .as_i64()
        .unwrap();
    // Each message of a key waits for several commits, so a busy disk makes the whole slow. Only a
    // stall may fail.
    (0..total)
        .step_by(200)
        .for_each(|done| wait_until("more ticks", || sandbox.count("ticks") > done));
    sandbox.wait_for_count("ticks", total);
    wait_until_sent(&sandbox);
    let check = |numbers: Vec<i64>, repeats_allowed| {
        let mut next = HashMap::new();
        for number in numbers {
            let expected = next.entry(number % KEYS).or_insert(0);
            assert!(
                number / KEYS == *expected || repeats_allowed && number / KEYS < *expected,
                "{number} is out of order"
            );
            *expected = (number / KEYS + 1).max(*expected);
        }
        assert_eq!(next.values().sum::<i64>(), total);
    };
    check(serde_json::from_value(recorded(&sandbox)).unwrap(), false);
    check(
        texts(client.take("tap", client.depth("tap") as usize))
            .iter()
            .map(|n| n.parse().unwrap())
            .collect(),
        true,
    );
}
