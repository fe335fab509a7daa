//! P12: a slow or failing key, name, queue, worker or saga does not stop unrelated work.

use std::{thread, time::Duration};

use diesel::connection::SimpleConnection;
use outbox_dev::{
    Sandbox,
    client::{table, text},
    proxy::Proxy,
    servers::{Addresses, RabbitMq},
    wait_until,
};
use outbox_lib::{Saga, Worker};
use serde_json::json;

use crate::{
    Tick, deliver_ticks, publish_tick, record, recorded, send, silence::Watched, start, texts,
    ticking, wait_until_sent,
};

fn send_many(sandbox: &Sandbox, count: u32, queue: &str, payload: &str, more: &str) {
    sandbox.run(&format!(
        "SELECT count(outbox.enqueue({queue}, {payload}, exchange => ''{more}))
         FROM generate_series(1, {count}) n"
    ));
}

/// Each of these needs a broker of its own, and starting one is slow.
#[test]
fn on_a_broker_with_faults() {
    let rabbitmq = RabbitMq::start_with("max_message_size = 20000");
    let sandbox = || {
        outbox_dev::needs_a_broker();
        Sandbox::on(Addresses::shared().through(&rabbitmq), "clock")
    };
    thread::scope(|scope| {
        scope.spawn(|| a_queue_that_confirms_nothing_holds_up_only_its_own(&rabbitmq, &sandbox()));
        scope.spawn(|| a_slow_queue_is_not_taken_for_a_deleted_one(&rabbitmq, &sandbox()));
        oversized_messages_cause_no_duplicates(&sandbox());
    });
}

fn a_queue_that_confirms_nothing_holds_up_only_its_own(rabbitmq: &RabbitMq, sandbox: &Sandbox) {
    let client = sandbox.client();
    client
        .queue("healthy")
        .queue_with("devices", table([("x-queue-type", text("quorum"))]))
        .queue_with("down", table([("x-queue-type", text("quorum"))]));
    let settings = [("OUTBOX_MAX_ATTEMPTS", "1"), ("OUTBOX_ALERT_AGE", "1s")];
    let _relay = sandbox.relay_with(&settings);
    let set_frozen = |is_frozen| {
        for queue in ["down", "devices"] {
            rabbitmq.set_queue_frozen(&sandbox.host.name, queue, is_frozen);
        }
    };
    set_frozen(true);
    // More than the relay can keep in memory, and mixed in every batch.
    let queue = "CASE n % 10 WHEN 0 THEN 'healthy' ELSE 'down' END";
    let key = ", ordering_key => CASE WHEN n % 10 = 1 THEN (n % 1000)::text END";
    send_many(sandbox, 12_000, queue, "n::text", key);
    sandbox.wait_for_count(
        "(SELECT routing_key FROM outbox.message UNION ALL SELECT routing_key FROM outbox.parked) m
         WHERE routing_key = 'healthy'",
        0,
    );
    sandbox.wait_for_trouble("duty_failing", "confirms nothing for \"down\"");
    // Each of these routes is a doubt of its own, and they may not keep a new one waiting.
    client
        .exchange("devices", lapin::ExchangeKind::Topic)
        .bind("devices", "devices", "#");
    sandbox.run(
        "SELECT count(outbox.enqueue('device.' || n, '', 'devices')) FROM generate_series(1, 300) n",
    );
    client.queue("new");
    send(sandbox, "new", "prompt", "");
    assert_eq!(client.get("new").text(), "prompt");

    set_frozen(false);
    wait_until_sent(sandbox);
    assert_eq!(sandbox.count("outbox.dead_letter"), 0);
    let mut first_arrivals = Vec::new();
    let mut has_arrived = vec![false; 12_001];
    for message in client.take("down", client.depth("down") as usize) {
        let n: usize = message.text().parse().unwrap();
        if !std::mem::replace(&mut has_arrived[n], true) {
            assert!(
                n % 10 != 1 || n < 1000 || has_arrived[n - 1000],
                "{n} came early"
            );
            first_arrivals.push(n);
        }
    }
    assert_eq!(first_arrivals.len(), 10_800);
}

fn a_slow_queue_is_not_taken_for_a_deleted_one(rabbitmq: &RabbitMq, sandbox: &Sandbox) {
    let mut relay = sandbox.relay_with(&[("OUTBOX_ALERT_AGE", "12s")]);
    relay.wait_for_log("consuming");
    rabbitmq.set_queue_frozen(&sandbox.host.name, "outbox.clock", true);
    // By then the relay has asked the queue twice.
    send(sandbox, "outbox.clock", "1", "");
    sandbox.wait_for_trouble("old_outbox", "outbox.clock");
    rabbitmq.set_queue_frozen(&sandbox.host.name, "outbox.clock", false);
    sandbox.wait_for_count("outbox.inbox", 1);
    assert!(!relay.log().contains("deleted"), "{}", relay.log());

    relay.stop();
    rabbitmq.set_queue_frozen(&sandbox.host.name, "outbox.clock", true);
    let relay = sandbox.relay();
    relay.wait_for_log("intake waits");
    rabbitmq.set_queue_frozen(&sandbox.host.name, "outbox.clock", false);
    assert!(!relay.log().contains("other consumer"), "{}", relay.log());
}

fn oversized_messages_cause_no_duplicates(sandbox: &Sandbox) {
    let client = sandbox.client();
    client.queue("q");
    let payload = "repeat('x', CASE n % 500 WHEN 0 THEN 40000 - n ELSE 10 END)";
    send_many(sandbox, 10_000, "'q'", payload, "");
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "2")]);
    wait_until_sent(sandbox);
    assert_eq!(
        sandbox.count("outbox.dead_letter WHERE reason = 'refused'"),
        20
    );
    assert_eq!(client.depth("q"), 9980);
}

#[test]
fn the_brokers_channel_limit_makes_no_dead_letters() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let (host, client) = (&sandbox.host, sandbox.client());
    let user = &host.name;
    let url = host.add_user();
    host.permit_everything(user);
    host.manage(
        "PUT",
        &format!("user-limits/{user}/max-channels"),
        json!({"value": 2}),
    );
    client.queue("q");
    send_many(&sandbox, 10_000, "'q'", "''", "");
    let _relay = sandbox.relay_with(&[("AMQP_URL", &url), ("OUTBOX_MAX_ATTEMPTS", "1")]);
    wait_until_sent(&sandbox);
    assert_eq!(sandbox.count("outbox.dead_letter"), 0);
    assert!(client.depth("q") >= 10_000);
}

#[test]
fn a_worker_that_pauses_before_its_commit_holds_up_only_its_own_key() {
    outbox_dev::needs_a_broker();
    for end in ["COMMIT", "ROLLBACK"] {
        let sandbox = ticking();
        let (_relay, client) = (sandbox.relay(), sandbox.client());
        publish_tick(&client, 1, "paused");
        sandbox.wait_for_count("outbox.inbox", 1);
        sandbox.run("SELECT outbox.claim('{tick}', hold => '1ms', protocol => 2)");
        let mut paused = sandbox.hold(
            "BEGIN; INSERT INTO ticks (n) VALUES (1);
             SELECT outbox.complete(id, claim) FROM outbox.inbox",
        );
        let _worker = start(Worker::new(sandbox.pool()).event(record));
        for (count, n) in (1..).zip([2, 3]) {
            publish_tick(&client, n, "paused");
            publish_tick(&client, -n, "other");
            sandbox.wait_for_count("ticks", count);
        }
        assert_eq!(recorded(&sandbox), json!([-2, -3]));
        paused.batch_execute(end).unwrap();
        sandbox.wait_for_count("ticks", 5);
        assert_eq!(
            sandbox.column("SELECT n FROM ticks WHERE n > 0 ORDER BY seq"),
            json!([1, 2, 3])
        );
    }
}

#[test]
fn a_backlog_for_one_slow_handler_does_not_pause_intake() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    deliver_ticks(&sandbox, 40_000, "NULL");
    let (_relay, client) = (sandbox.relay(), sandbox.client());
    let _worker = start(
        Worker::new(sandbox.pool())
            .threads(1)
            .event(|conn, tick: Tick, cx| {
                conn.batch_execute("SELECT pg_sleep(0.1)")?;
                record(conn, tick, cx)
            }),
    );
    for round in 1..=10 {
        wait_until("the handler to go on", || sandbox.count("ticks") > round);
        assert!(client.publish("", "outbox.clock", Default::default(), b"other"));
        sandbox.wait_for_count("outbox.inbox WHERE name <> 'tick'", round);
    }
}

#[test]
fn deadlines_that_cannot_fire_do_not_delay_one_that_can() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let link = Proxy::to(&sandbox.amqp_url);
    let _relay = sandbox.relay_with(&[("AMQP_URL", &link.url)]);
    link.cut();
    // Some wait for the broker, and the others for a worker to read an event.
    sandbox.run(
        "WITH waiting AS (
             INSERT INTO outbox.saga_call (saga_id, step, deadline, position, held_since)
             SELECT gen_random_uuid(), 's', now() - interval '1 minute',
                 CASE WHEN n <= 500 THEN -n END, CASE WHEN n > 500 THEN now() END
             FROM generate_series(1, 5000) n RETURNING saga_id, position)
         INSERT INTO outbox.inbox (saga_id, sender, message_id, name, exchange, routing_key, payload)
         SELECT saga_id, '', '', 'event', '', '', '' FROM waiting WHERE position IS NULL",
    );
    let saga = Saga::<i64>::named("nap")
        .sleep("wait", Duration::from_millis(1))
        .on_completed(|_, _| Ok::<_, outbox_lib::Error>(()));
    let _worker = start(Worker::new(sandbox.pool()).saga(&saga));
    sandbox.with_conn(|conn| saga.start(conn, 1, &1)).unwrap();
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 1);

    sandbox.run(
        "BEGIN; UPDATE outbox.saga_call SET deadline = now() - interval '1 minute';
         INSERT INTO outbox.saga_call (saga_id, step, deadline)
         VALUES (gen_random_uuid(), 'fresh', now())",
    );
    let first_look = sandbox.count("outbox.due_calls(10) WHERE step_name = 'fresh'");
    sandbox.run("ROLLBACK");
    assert_eq!(first_look, 1);
}

#[test]
fn publishing_waits_while_it_cannot_record() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q");
    sandbox.run(
        "CREATE SEQUENCE tries;
         CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
             PERFORM nextval(''tries''); RAISE ''no space left'' USING ERRCODE = ''disk_full''; END';
         CREATE TRIGGER full_disk BEFORE INSERT ON outbox.parked EXECUTE FUNCTION full_disk()",
    );
    send_many(
        &sandbox,
        12_000,
        "CASE n % 100 WHEN 0 THEN 'nowhere' ELSE 'q' END",
        "''",
        "",
    );
    let watched = Watched::start(&sandbox, &[("OUTBOX_MAX_ATTEMPTS", "1")]);
    watched.expect(&sandbox, "duty_failing", "publish: no space left");
    sandbox.wait_for_count("tries WHERE last_value > 8", 1);
    sandbox.run("DROP TRIGGER full_disk ON outbox.parked");
    wait_until_sent(&sandbox);
    assert_eq!(
        (client.depth("q"), sandbox.count("outbox.dead_letter")),
        (11_880, 120)
    );
}

/// What a statement costs: its buffers, and its WAL records.
fn cost(sandbox: &Sandbox, statement: &str) -> (i64, i64) {
    sandbox.run(
        "CREATE OR REPLACE FUNCTION pg_temp.plan_of(statement text, OUT plan jsonb) LANGUAGE plpgsql
         AS 'BEGIN EXECUTE ''EXPLAIN (ANALYZE, BUFFERS, WAL, FORMAT JSON) '' || statement INTO plan; END'",
    );
    let plan = &sandbox.value(&format!("pg_temp.plan_of($${statement}$$)"))[0]["Plan"];
    let number = |name| plan[name].as_i64().unwrap();
    (
        number("Shared Hit Blocks") + number("Shared Read Blocks"),
        number("WAL Records"),
    )
}

#[test]
fn a_claim_writes_as_little_for_many_names_as_for_one() {
    let [one, many] = [1, 300].map(|names| {
        let sandbox = Sandbox::new("orders");
        let all = format!("ARRAY(SELECT generate_series(0, {names} - 1)::text)");
        sandbox.run(&format!(
            "INSERT INTO outbox.inbox (run_at, sender, message_id, name, exchange, routing_key, payload)
             SELECT now(), '', n, n % {names}, '', '', '' FROM generate_series(1, 20000) n;
             BEGIN; SELECT outbox.heartbeat({all})"
        ));
        let (_, records) = cost(&sandbox, &format!("SELECT outbox.claim({all}, 256, protocol => 2)"));
        assert_eq!(sandbox.count("outbox.inbox WHERE claim IS NOT NULL"), 256);
        records
    });
    assert!(many < one * 3 / 2, "{many} WAL records against {one}");
}

#[test]
fn a_claim_is_full_whenever_enough_is_ready_and_names_take_turns() {
    let sandbox = Sandbox::new("orders");
    let mut random = fastrand::Rng::with_seed(14);
    for _ in 0..40 {
        let depths = Vec::from_iter((0..random.usize(1..12)).map(|_| random.i64(0..6).pow(2)));
        let most = random.i64(1..60);
        sandbox.run(&format!(
            "TRUNCATE outbox.inbox;
             INSERT INTO outbox.inbox (run_at, sender, message_id, name, exchange, routing_key, payload)
             SELECT now(), '', '', name, '', '', ''
             FROM unnest(ARRAY{depths:?}) WITH ORDINALITY d (depth, name), generate_series(1, depth);
             SELECT outbox.claim(ARRAY(SELECT generate_series(1, 12)::text), {most}, protocol => 2)"
        ));
        let taken = Vec::from_iter((1..=depths.len()).map(|name| {
            sandbox.count(&format!(
                "outbox.inbox WHERE claim IS NOT NULL AND name = '{name}'"
            ))
        }));
        assert_eq!(taken.iter().sum::<i64>(), most.min(depths.iter().sum()));
        let largest = *taken.iter().max().unwrap();
        let is_fair = |(taken, depth): (&i64, &i64)| taken == depth || *taken >= largest - 1;
        assert!(
            taken.iter().zip(&depths).all(is_fair),
            "{taken:?} of {depths:?}"
        );
    }
}

/// How many entries have been read from these indexes. A session reports its counts as it ends.
fn entries_read(sandbox: &Sandbox, indexes: &str) -> i64 {
    sandbox.wait_for_count(
        "pg_stat_activity WHERE datname = current_database()
         AND application_name LIKE 'outbox-relay%'",
        0,
    );
    let read = format!("SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE {indexes}");
    sandbox.value(&read).as_i64().unwrap()
}

#[test]
fn storing_a_keyed_message_does_not_wade_through_what_an_old_snapshot_keeps() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let _report = sandbox.hold("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    deliver_ticks(&sandbox, 3000, "'k'");
    sandbox.run("UPDATE outbox.inbox SET sender = '', next = NULL; DELETE FROM outbox.inbox");
    let (mut relay, client) = (sandbox.relay(), sandbox.client());
    for n in 0..20 {
        publish_tick(&client, n, "k");
        sandbox.wait_for_count("outbox.inbox", 1);
        sandbox.run("DELETE FROM outbox.inbox");
    }
    relay.stop();
    let read = entries_read(&sandbox, "indexrelname = 'inbox_key_tail'");
    assert!(
        (3000..6000).contains(&read),
        "{read} index entries were read"
    );
}

#[test]
fn an_open_transactions_messages_are_passed_over_a_few_times_and_not_on_every_poll() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q").queue("late");
    let mut relay = sandbox.relay();
    let mut open = sandbox.hold(
        "BEGIN; INSERT INTO outbox.message (exchange, routing_key, payload)
         SELECT '', 'late', '' FROM generate_series(1, 20000)",
    );
    for n in 0..100 {
        send(&sandbox, "q", &n.to_string(), "");
        assert_eq!(client.get("q").text(), n.to_string());
    }
    relay.stop();
    let read = entries_read(&sandbox, "relname = 'message'");
    assert!(read < 20_000 * 30, "{read} index entries were read");
    let _relay = sandbox.relay();
    send(&sandbox, "q", "past them", "");
    assert_eq!(texts(client.take("q", 1)), ["past them"]);
    open.batch_execute("COMMIT").unwrap();
    wait_until_sent(&sandbox);
    assert_eq!(client.depth("late"), 20_000);
}

#[test]
fn no_read_passes_over_all_of_a_busy_keys_backlog() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("busy").queue("q");
    let _relay = sandbox.relay();
    let before = sandbox.value("SELECT pg_current_snapshot()::text");
    let before = before.as_str().unwrap();
    sandbox.run(
        "INSERT INTO outbox.message (exchange, routing_key, ordering_key, payload)
         SELECT '', 'busy', 'busy', '' FROM generate_series(1, 150000)",
    );
    send(&sandbox, "q", "other", ", ordering_key => 'other'");
    assert_eq!(client.get("q").text(), "other");
    for (seen, route) in [("NULL".into(), "e"), (format!("'{before}'"), "r")] {
        let read = format!(
            "SELECT route FROM outbox.read_page('{{-infinity,2020-01-01}}', '{{0,0}}', '{{10,10}}',
             9999, {seen}, now(), skip_keys => '{{busy}}')"
        );
        assert_eq!(sandbox.column(&read), json!([route]));
    }
}
