//! P5 and P9: outages cost nothing, and any process may die or pause.

use std::time::{Duration, Instant};

use outbox_dev::{
    Sandbox,
    client::block_on,
    process::{Signal, free_port},
    proxy::Proxy,
    sandbox::pool,
    servers::{Addresses, Postgres, RabbitMq},
    wait_until, wait_up_to,
};
use outbox_lib::Worker;

use crate::{record, send, start, ticking, wait_until_sent};

fn tick(sandbox: &Sandbox, count: i64) {
    sandbox.run(&format!(
        "SELECT count(outbox.enqueue('tick', n::text, ordering_key => (n % 50)::text))
         FROM generate_series(1, {count}) n"
    ));
}

#[test]
fn cut_links_use_no_attempts() {
    let sandbox = ticking();
    let (database, broker) = (
        Proxy::to(&sandbox.database_url),
        Proxy::to(&sandbox.amqp_url),
    );
    let _relay = sandbox.relay_with(&[
        ("OUTBOX_MAX_ATTEMPTS", "1"),
        ("DATABASE_URL", &database.url),
        ("AMQP_URL", &broker.url),
    ]);
    let _worker = start(Worker::new(pool(&database.url, 5)).event(record));
    for (round, link) in (1..).zip([&broker, &database, &broker, &database]) {
        tick(&sandbox, 1000);
        wait_until("traffic", || sandbox.count("ticks") > (round - 1) * 1000);
        link.cut();
        link.mend();
        sandbox.wait_for_count("ticks", round * 1000);
    }
    assert_eq!(sandbox.count("outbox.dead_letter"), 0);
}

#[test]
fn a_link_that_goes_silent_is_replaced() {
    std::thread::scope(|scope| {
        for variable in ["DATABASE_URL", "AMQP_URL"] {
            scope.spawn(move || {
                let sandbox = ticking();
                let link = Proxy::to(if variable == "AMQP_URL" {
                    &sandbox.amqp_url
                } else {
                    &sandbox.database_url
                });
                let _relay =
                    sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1"), (variable, &link.url)]);
                // With one attempt, a tick must not come before the relay has bound its queue.
                let client = sandbox.client();
                wait_until("a route for ticks", || {
                    let first = lapin::BasicProperties::default().with_message_id("first".into());
                    client.publish("outbox.events", "tick", first, b"1")
                });
                sandbox.wait_for_count("outbox.inbox", 1);
                link.freeze();
                tick(&sandbox, 1);
                wait_up_to(Duration::from_secs(30), variable, || {
                    (sandbox.count("outbox.inbox") == 2).then_some(())
                });
                assert_eq!(sandbox.count("outbox.dead_letter"), 0);
            });
        }
    });
}

#[test]
fn a_standby_takes_over_from_a_dead_or_frozen_relay_which_can_then_do_no_harm() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q");
    let mut active = sandbox.relay();
    for signal in [Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGTERM] {
        let standby = sandbox.spawn_relay(&[]);
        standby.wait_for_log("standing by");
        let old_fence = sandbox.value("SELECT fence FROM outbox.lease");
        active.signal(signal);
        let since = Instant::now();
        standby.wait_for_log("publishing");
        send(&sandbox, "q", signal.as_str(), "");
        assert_eq!(client.get("q").text(), signal.as_str());
        println!("after {signal}: {:?}", since.elapsed());
        let refusal = sandbox
            .try_run(&format!(
                "SELECT outbox.remove_sent({old_fence}, '{{}}', '{{}}', '{{}}')"
            ))
            .unwrap_err();
        assert!(refusal.contains("taken over"));
        assert!(
            sandbox
                .try_run(&format!("SELECT outbox.snapshot_for({old_fence})"))
                .unwrap_err()
                .contains("taken over")
        );
        if signal == Signal::SIGSTOP {
            active.signal(Signal::SIGCONT);
            active.wait_for_log("standing by");
        }
        wait_until_sent(&sandbox);
        active = standby;
    }
}

#[test]
fn a_standby_that_reaches_the_broker_takes_over_from_a_relay_that_does_not() {
    let sandbox = ticking();
    let cut_off = sandbox.spawn_relay(&[("AMQP_URL", &format!("{}-mistyped", sandbox.amqp_url))]);
    wait_until("status to tell", || {
        sandbox
            .cli(&["status"])
            .contains("cannot connect to AMQP_URL")
    });
    let _standby = sandbox.spawn_relay(&[]);
    tick(&sandbox, 1);
    sandbox.wait_for_count("outbox.inbox", 1);
    cut_off.wait_for_log("standing by");
}

#[test]
fn a_deleted_queue_and_exchange_come_back_with_their_bindings() {
    let sandbox = ticking();
    let relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "100")]);
    sandbox.host.manage(
        "DELETE",
        &format!("exchanges/{}/outbox.events", sandbox.host.name),
        serde_json::json!({}),
    );
    sandbox.client().delete_queue("outbox.clock");
    relay.wait_for_log("cancelled the consumer");
    tick(&sandbox, 10);
    sandbox.wait_for_count("outbox.inbox", 10);
}

#[test]
fn a_queue_that_is_deleted_with_no_word_to_its_consumer_comes_back() {
    let sandbox = Sandbox::new("clock");
    // A client without this capability is not told.
    let link = outbox_dev::proxy::Proxy::rewriting(
        &sandbox.amqp_url,
        b"consumer_cancel_notify",
        b"consumer_cancel_unsaid",
    );
    let (relay, client) = (
        sandbox.relay_with(&[("AMQP_URL", &link.url)]),
        sandbox.client(),
    );
    relay.wait_for_log("consuming");
    client.delete_queue("outbox.clock");
    relay.wait_for_log("has lost this consumer");
    wait_until("the queue to be back", || {
        client.publish("outbox.commands", "clock", Default::default(), b"1")
    });
    sandbox.wait_for_count("outbox.inbox", 1);
}

#[test]
fn a_message_that_is_requeued_again_and_again_is_neither_dropped_nor_overtaken() {
    let sandbox = ticking();
    sandbox.relay().stop();
    let client = sandbox.client();
    ["1", "2"].iter().for_each(|body| {
        assert!(client.publish("", "outbox.clock", Default::default(), body.as_bytes()))
    });
    for _ in 0..25 {
        // As a relay that dies before its ack.
        let doomed = sandbox.client();
        let mut deliveries = block_on(doomed.channel.basic_consume(
            "outbox.clock".into(),
            "".into(),
            Default::default(),
            Default::default(),
        ))
        .unwrap();
        assert_eq!(
            block_on(futures_util::StreamExt::next(&mut deliveries))
                .unwrap()
                .unwrap()
                .data,
            b"1"
        );
        block_on(doomed.channel.close(200, "".into())).unwrap();
        wait_until("the requeue", || client.depth("outbox.clock") == 2);
    }
    let _relay = sandbox.relay();
    sandbox.wait_for_count("outbox.inbox", 2);
    assert_eq!(
        sandbox.column("SELECT encode(payload, 'escape') FROM outbox.inbox ORDER BY id"),
        serde_json::json!(["1", "2"])
    );
}

#[test]
fn a_read_only_database_is_an_outage() {
    let sandbox = ticking();
    sandbox.run("UPDATE outbox.service SET max_attempts = 1");
    let tries = std::sync::Arc::new(std::sync::atomic::AtomicU8::new(0));
    let _worker = start(
        Worker::new(sandbox.pool()).event(move |conn, tick, context| {
            if tries.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0 {
                diesel::connection::SimpleConnection::batch_execute(
                    conn,
                    "SET TRANSACTION READ ONLY",
                )?;
            }
            record(conn, tick, context)
        }),
    );
    sandbox.run(
        "SELECT outbox.enqueue('clock', '1', 'outbox.commands',
         properties => '{\"type\": \"tick\"}')",
    );
    sandbox.wait_for_count("ticks", 1);
}

#[test]
fn a_memory_alarm_and_a_crash_of_the_broker_use_no_attempts() {
    let mut rabbitmq = RabbitMq::start();
    let sandbox = Sandbox::on(Addresses::shared().through(&rabbitmq), "clock");
    sandbox.run("SELECT outbox.subscribe(pattern => 'tick')");
    let relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    rabbitmq.set_memory_alarm(true);
    tick(&sandbox, 500);
    wait_until("the relay to be blocked", || {
        rabbitmq
            .control(&["list_connections", "state"])
            .contains("blocked")
    });
    rabbitmq.set_memory_alarm(false);
    sandbox.wait_for_count("outbox.inbox", 500);

    rabbitmq.crash();
    tick(&sandbox, 500);
    relay.wait_for_log("cannot connect to AMQP_URL");
    rabbitmq.boot();
    sandbox.wait_for_count("outbox.inbox", 1000);
    assert_eq!(sandbox.count("outbox.dead_letter"), 0);
}

#[test]
fn a_promoted_standby_that_issues_the_same_positions_again_loses_nothing() {
    let mut primary = Postgres::start();
    let mut sandbox = Sandbox::on(Addresses::shared().on(&primary), "orders");
    let client = sandbox.client();
    client.queue("q");
    let mut standby = primary.standby(free_port());
    standby.crash();
    let (old, new) = (
        format!("127.0.0.1:{}", primary.port),
        format!("127.0.0.1:{}", standby.port),
    );
    let _relay = sandbox.relay_with(&[(
        "DATABASE_URL",
        &sandbox.database_url.replace(&old, &format!("{old},{new}")),
    )]);
    send(&sandbox, "q", "on the old primary", "");
    assert_eq!(client.get("q").text(), "on the old primary");

    primary.crash();
    standby.boot();
    standby.promote();
    sandbox.database_url = sandbox.database_url.replace(&old, &new);
    send(&sandbox, "q", "on the new one", "");
    assert_eq!(client.get("q").text(), "on the new one");
}

#[test]
fn a_host_that_accepts_and_hangs_up_does_not_hide_the_next_one() {
    let sandbox = ticking();
    let dead = Proxy::to(&sandbox.database_url);
    dead.cut();
    let _relay = sandbox.relay_with(&[(
        "DATABASE_URL",
        &sandbox
            .database_url
            .replace('@', &format!("@127.0.0.1:{},", dead.port)),
    )]);
    tick(&sandbox, 1);
    sandbox.wait_for_count("outbox.inbox", 1);
}

#[test]
fn a_row_is_deleted_only_by_position_and_identity() {
    let sandbox = Sandbox::new("orders");
    send(&sandbox, "q", "kept", "");
    sandbox.run(
        "SELECT outbox.remove_sent(0, ARRAY[due], ARRAY[position],
         ARRAY[created_at - interval '1 second']) FROM outbox.message",
    );
    assert_eq!(sandbox.count("outbox.message"), 1);
}
