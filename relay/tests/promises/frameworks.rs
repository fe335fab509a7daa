//! Messages as MassTransit, NServiceBus, Spring AMQP, Celery and CloudEvents senders put them on
//! the wire.

use lapin::{BasicProperties, ExchangeKind};
use outbox_dev::{
    Sandbox,
    client::{table, text},
};
use outbox_lib::{Command, Message, Saga, Worker, saga::State};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Tick,
    identity::counting_relay,
    record, recorded, start,
    suite::sagas::{Stage, says},
    ticking,
};

#[derive(Serialize, Deserialize)]
struct Double(i64);

impl Message for Double {
    const NAME: &str = "double";
}

impl Command for Double {
    const SERVICE: &str = "clock";
    type Reply = i64;
}

#[test]
fn an_event_with_no_type_and_no_routing_key_is_named_after_its_exchange() {
    #[derive(Serialize, Deserialize)]
    struct Submitted(i64);
    impl Message for Submitted {
        const NAME: &str = "Shop.Contracts:OrderSubmitted";
        const EXCHANGE: &str = Self::NAME;
    }
    let sandbox = ticking();
    let client = sandbox.client();
    client.exchange(Submitted::EXCHANGE, ExchangeKind::Fanout);
    let _worker = start(
        Worker::new(sandbox.pool())
            .event(|conn, order: Submitted, context| record(conn, Tick(order.0), context)),
    );
    let _relay = sandbox.relay();
    outbox_dev::wait_until("the binding", || {
        client.publish(Submitted::EXCHANGE, "", BasicProperties::default(), b"7")
    });
    sandbox.wait_for_count("ticks", 1);
}

#[test]
fn json_may_start_with_a_byte_order_mark() {
    let saga = Saga::<Vec<i64>>::named("trip")
        .step("a", says("a"))
        .on_reply(|data, reply| data.push(reply));
    let stage = Stage::new(
        saga.wait_for::<Tick>("tick")
            .on_reply(|data, tick| data.push(tick.0))
            .finish(),
    );
    stage
        .sandbox
        .run("CREATE TABLE ticks (seq bigserial, n bigint)");
    let _worker = start(Worker::new(stage.sandbox.pool()).event(record));
    let typed = BasicProperties::default().with_type("tick".into());
    assert!(
        stage
            .client
            .publish("", "outbox.orders", typed, "\u{feff}1".as_bytes())
    );
    stage.sandbox.wait_for_count("ticks", 1);
    stage.client.reply(&stage.expect("a"), "ok", "\u{feff}2");
    stage
        .sandbox
        .run("SELECT outbox.signal('trip', '1', 'tick', '\\xefbbbf33')");
    assert_eq!(stage.reaches(State::Completed).data, [2, 3]);
}

#[test]
fn a_request_is_answered_where_its_sender_waits_or_is_counted() {
    let sandbox = ticking();
    let client = sandbox.client();
    client
        .exchange("rpc", ExchangeKind::Direct)
        .queue("replies")
        .bind("replies", "rpc", "back")
        .queue("a/b");
    sandbox.run("SELECT outbox.subscribe('rpc', 'double')");
    let _worker = start(
        Worker::new(sandbox.pool())
            .command(|_, n: Double, _| Ok(n.0 * 2))
            .event(record),
    );
    let (_relay, has_dropped) = counting_relay(&sandbox);
    let request = |reply_to: &str| {
        BasicProperties::default()
            .with_reply_to(reply_to.into())
            .with_priority(0)
    };
    let ask = |request: BasicProperties| {
        outbox_dev::wait_until("the binding", || {
            client.publish("rpc", "double", request.clone(), b"21")
        })
    };

    // Spring AMQP sends through the application's own exchange, and its reply address may name one.
    for (reply_to, queue) in [
        ("replies", "replies"),
        ("rpc/back", "replies"),
        ("/replies", "replies"),
        ("a/b", "a/b"),
    ] {
        ask(request(reply_to).with_correlation_id("c1".into()));
        let reply = client.get(queue);
        assert_eq!(
            (reply.text().as_str(), reply.correlation_id()),
            ("42", "c1"),
            "{reply_to}"
        );
    }
    ask(request("replies").with_message_id("m1".into()));
    assert_eq!(client.get("replies").correlation_id(), "m1");
    let mut direct = client.stream("amq.rabbitmq.reply-to", std::time::Duration::from_secs(60));
    ask(request("amq.rabbitmq.reply-to"));
    assert_eq!(direct.next().unwrap().text(), "42");

    // NServiceBus puts its own queue on every event, and expects no answer.
    assert!(client.publish("outbox.events", "tick", request("replies"), b"1"));
    sandbox.wait_for_count("ticks", 1);
    // Celery names a reply queue even if it has declared none.
    ask(request("2f0c7a3e-never-declared"));
    has_dropped("unroutable_reply", 1);
    crate::wait_until_sent(&sandbox);
    assert_eq!(
        (client.depth("replies"), sandbox.count("outbox.dead_letter")),
        (0, 0)
    );
}

#[test]
fn a_celery_task_that_is_retried_under_its_id_is_not_a_duplicate() {
    let sandbox = ticking();
    let (_relay, _worker) = (
        sandbox.relay(),
        start(Worker::new(sandbox.pool()).event(record)),
    );
    let client = sandbox.client();
    for retries in [0, 1] {
        let headers = table([
            ("task", text("tasks.add")),
            ("id", text("t1")),
            ("retries", retries.into()),
        ]);
        let task = BasicProperties::default()
            .with_correlation_id("t1".into())
            .with_headers(headers);
        assert!(client.publish(
            "outbox.events",
            "tick",
            task,
            retries.to_string().as_bytes()
        ));
    }
    sandbox.wait_for_count("ticks", 2);
    assert_eq!(recorded(&sandbox).as_array().unwrap().len(), 2);
}

#[test]
fn cloud_events_are_told_apart_by_their_source_and_id() {
    let sandbox = Sandbox::new("sink");
    let (_relay, client) = (sandbox.relay(), sandbox.client());
    // Release 0.1.0 read only AMQP's own ids, and took a sender only from `app_id`.
    sandbox.run(
        "INSERT INTO outbox.seen (sender, message_id, name) VALUES ('', '1', ''), ('', 'old', '')",
    );
    client
        .exchange("all", ExchangeKind::Fanout)
        .bind("outbox.sink", "all", "");
    let binary = |prefix: &str, source: &str| {
        let names = ["source", "id", "type"].map(|name| format!("{prefix}{name}"));
        let headers = table([
            (&names[0], text(source)),
            (&names[1], text("1")),
            (&names[2], text("com.shop.placed")),
        ]);
        (
            BasicProperties::default().with_headers(headers),
            String::new(),
        )
    };
    let structured = |source: &str| {
        let properties = BasicProperties::default()
            .with_content_type("application/cloudevents+json; charset=utf-8".into());
        (
            properties.with_message_id(if source == "/seen" { "old" } else { "2" }.into()),
            json!({"source": source, "id": "1", "type": "com.shop.placed"}).to_string(),
        )
    };
    let events = [
        binary("cloudEvents_", "/a"),
        binary("cloudEvents:", "/b"),
        binary("ce-", "/a"),
        structured("/seen"),
        structured("/c"),
        structured("/d"),
    ];
    for (properties, body) in events {
        assert!(client.publish("all", "", properties, body.as_bytes()));
    }
    sandbox.wait_for_count("outbox.inbox", 4);
    assert_eq!(
        sandbox.column(
            "SELECT concat_ws(' ', sender, message_id, name) FROM outbox.inbox ORDER BY id"
        ),
        json!(["/a 1", "/b 1", "/c 2", "/d 2"].map(|event| format!("{event} com.shop.placed")))
    );
}
