//! P1 and P2: a message exists if and only if it committed, and reaches a queue or a person.

use diesel::{Connection, connection::SimpleConnection};
use lapin::{ExchangeKind, options::ExchangeDeclareOptions, types::AMQPValue};
use outbox_dev::{
    Sandbox,
    client::{block_on, table, text},
    http::Webhook,
    wait_until,
};
use outbox_lib::{Error, Message, Outgoing};
use serde_json::json;

use crate::{Tick, send, texts, wait_until_sent};

#[test]
fn only_committed_messages_are_published() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.listen("q", "tick");
    let _relay = sandbox.relay();
    let mut pooled = sandbox.pool().get().unwrap();
    let rolled_back =
        pooled.transaction(|conn| Tick(1).enqueue(conn).and(Err::<(), _>(Error::NotFound)));
    assert!(rolled_back.is_err());
    let id = pooled.transaction(|conn| Tick(2).enqueue(conn)).unwrap();
    wait_until_sent(&sandbox);
    let message = client.get("q");
    assert_eq!(
        (message.text().as_str(), message.id(), client.depth("q")),
        ("2", id.as_str(), 0)
    );
}

#[test]
fn a_late_commit_is_published_and_delays_nobody() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q");
    let _relay = sandbox.relay();
    let mut slow = sandbox.connect();
    slow.batch_execute(
        "BEGIN; SELECT outbox.enqueue('q', n::text, '', 'k' || n % 2)
         FROM generate_series(1, 2500) n",
    )
    .unwrap();
    send(&sandbox, "q", "early", "");
    assert_eq!(client.get("q").text(), "early");
    slow.batch_execute("COMMIT").unwrap();
    // No stall is long enough for the sweep from the start to be what finds them.
    for count in (100..=2500).step_by(100) {
        outbox_dev::wait_up_to(std::time::Duration::from_secs(25), "the late ones", || {
            (client.depth("q") >= count).then_some(())
        });
    }
    let odd = texts(client.take("q", 2500))
        .into_iter()
        .map(|n| n.parse::<i32>().unwrap())
        .filter(|n| n % 2 == 1);
    assert!(odd.eq((1..2500).step_by(2)));
}

#[test]
fn the_wire_has_the_payload_and_its_properties() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.listen("q", "order.*");
    let _relay = sandbox.relay();
    sandbox.run(
        r#"SELECT outbox.enqueue(routing_key => 'order.placed', payload => '\x00ff'::bytea,
         ordering_key => 'order:7',
            headers => '{"tenant": "acme", "n": 3, "deep": {"list": [true, 1.5, null]}}',
                message_id => 'order-7-placed',
            properties => '{"content_type": "application/x-protobuf", "priority": 5, "correlation_id": "r1", "expiration": 60000}')"#,
    );
    let message = client.get("q");
    let properties = &message.0.properties;
    assert_eq!(message.0.data, [0, 255]);
    assert_eq!(
        (message.id(), message.name(), message.correlation_id()),
        ("order-7-placed", "order.placed", "r1")
    );
    assert_eq!(
        (*properties.delivery_mode(), *properties.priority()),
        (Some(2), None)
    );
    assert_eq!(
        message.header("outbox-priority"),
        Some(&5_i64.into()),
        "a message with a key has it as a header"
    );
    assert_eq!(properties.app_id(), &Some("orders".into()));
    assert_eq!(properties.expiration(), &Some("60000".into()));
    assert_eq!(
        properties.content_type(),
        &Some("application/x-protobuf".into())
    );
    assert!(
        properties
            .timestamp()
            .unwrap()
            .abs_diff(chrono::Utc::now().timestamp() as u64)
            < 600
    );
    assert_eq!(
        (
            message.header_text("tenant"),
            message.header_text("outbox-ordering-key")
        ),
        ("acme".into(), "order:7".into())
    );
    let list = AMQPValue::FieldArray(
        vec![
            AMQPValue::Boolean(true),
            AMQPValue::Double(1.5),
            AMQPValue::Void,
        ]
        .into(),
    );
    assert_eq!(
        message.header("deep"),
        Some(&AMQPValue::FieldTable(table([("list", list)])))
    );

    for (payload, body, content_type) in [
        ("'{\"id\": 7}'::jsonb", "{\"id\": 7}", "application/json"),
        ("' é '", " é ", "text/plain"),
    ] {
        sandbox.run(&format!("SELECT outbox.enqueue('order.placed', {payload})"));
        let message = client.get("q");
        assert_eq!(
            (message.text(), message.0.properties.content_type()),
            (body.into(), &Some(content_type.into()))
        );
    }
}

#[test]
fn an_unroutable_message_is_retried_until_a_queue_listens() {
    let sandbox = Sandbox::new("orders");
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1000")]);
    send(&sandbox, "nobody", "optional", ", mandatory => false");
    send(&sandbox, "q", "wanted", "");
    sandbox.wait_for_count("outbox.parked WHERE attempts >= 2", 1);
    assert_eq!(sandbox.cli_json(&["status"])["pending"], 1);
    assert_eq!(sandbox.client().queue("q").get("q").text(), "wanted");
    wait_until_sent(&sandbox);
}

#[test]
fn a_dead_letter_is_kept_announced_alerted_and_replayed() {
    let (sandbox, webhook) = (Sandbox::new("orders"), Webhook::start());
    webhook.set_failing(true);
    let relay = sandbox.relay_with(&[
        ("OUTBOX_MAX_ATTEMPTS", "3"),
        ("OUTBOX_ALERT_URL", &webhook.url),
    ]);
    let body = "secret-payload".repeat(10_000);
    sandbox
        .with_conn(|conn| {
            Outgoing::new("q", body.clone())
                .exchange("")
                .id("m1")
                .header("tenant", "acme")
                .header("CC", json!(["x"]))
                .enqueue(conn)
        })
        .unwrap();

    let client = sandbox.client();
    let announced = client.get("outbox.dead");
    assert_eq!(
        (announced.id(), announced.0.routing_key.as_str()),
        ("m1", "dead.orders.unroutable")
    );
    assert_eq!(
        (
            announced.header_text("tenant"),
            announced.header_text("outbox-reason")
        ),
        ("acme".into(), "unroutable".into())
    );
    assert_eq!(announced.0.data, body.as_bytes()[..65536]);
    let letter = sandbox.cli_json(&["dead", "list"])[0].clone();
    assert_eq!(
        (
            &letter["message_id"],
            &letter["reason"],
            &letter["attempts"]
        ),
        (&json!("m1"), &json!("unroutable"), &json!(3))
    );
    let status = sandbox.cli_json(&["status"]);
    assert_eq!(
        (&status["dead"], &status["pending"]),
        (&json!(1), &json!(0))
    );

    relay.wait_for_log("webhook answered 500");
    webhook.set_failing(false);
    assert!(
        !webhook.wait_for("unroutable").contains("secret-payload")
            && !relay.log().contains("secret-payload")
    );

    client.queue("q");
    sandbox.cli(&["dead", "replay", &letter["id"].to_string()]);
    assert_eq!(client.get("q").text(), body);
    assert_eq!(sandbox.count("outbox.dead_letter"), 0);
}

#[test]
#[ignore = "part of --long"]
fn among_60_000_exactly_the_undeliverable_become_dead_letters() {
    let (sandbox, webhook) = (Sandbox::new("orders"), Webhook::start());
    let client = sandbox.client();
    client
        .queue("classic")
        .queue_with("quorum", table([("x-queue-type", text("quorum"))]));
    sandbox.run(
        "SELECT count(outbox.enqueue(CASE WHEN n % 10 = 0 THEN 'nowhere' WHEN n % 2 = 0
         THEN 'quorum' ELSE 'classic' END, n::text,
             CASE WHEN n % 10007 = 0 THEN 'missing' ELSE '' END, message_id => n::text))
                 FROM generate_series(1, 60000) n",
    );
    let _relay = sandbox.relay_with(&[
        ("OUTBOX_MAX_ATTEMPTS", "1"),
        ("OUTBOX_ALERT_URL", &webhook.url),
    ]);
    wait_until_sent(&sandbox);
    assert_eq!(
        sandbox
            .count("outbox.dead_letter WHERE reason = 'unroutable' AND message_id::int % 10 = 0"),
        6000
    );
    assert_eq!(
        sandbox
            .count("outbox.dead_letter WHERE reason = 'refused' AND message_id::int % 10007 = 0"),
        5
    );
    assert_eq!(sandbox.count("outbox.dead_letter"), 6005);
    assert_eq!(
        client.depth("classic") + client.depth("quorum"),
        60_000 - 6005
    );
    sandbox.wait_for_count("outbox.alert", 0);
    assert!(webhook.posts().len() <= 10);
}

#[test]
fn a_return_is_not_mistaken_for_another_message_with_the_same_id() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client
        .queue("q")
        .exchange("by-header", ExchangeKind::Headers);
    block_on(client.channel.queue_bind(
        "q".into(),
        "by-header".into(),
        "".into(),
        Default::default(),
        table([("wanted", text("true"))]),
    ))
    .unwrap();
    sandbox.run(
        "SELECT outbox.enqueue('same', 'same', 'by-header', message_id => 'same',
         headers => jsonb_build_object('wanted', (n % 2 = 0)::text, 'n', n))
         FROM generate_series(1, 20) n",
    );
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    wait_until_sent(&sandbox);
    assert_eq!(
        sandbox.column("SELECT headers -> 'n' FROM outbox.dead_letter ORDER BY 1"),
        json!(Vec::from_iter((1..20).step_by(2)))
    );
}

#[test]
fn a_full_queue_makes_nacked_dead_letters() {
    let sandbox = Sandbox::new("orders");
    sandbox.client().queue_with(
        "q",
        table([
            ("x-max-length", AMQPValue::LongInt(1)),
            ("x-overflow", text("reject-publish")),
        ]),
    );
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "2")]);
    send(&sandbox, "q", "fits", ", ordering_key => 'k'");
    send(&sandbox, "q", "overflows", ", ordering_key => 'k'");
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE reason = 'nacked' AND payload = 'overflows' AND attempts = 2",
        1,
    );
}

#[test]
fn a_message_that_closes_the_channel_costs_its_neighbours_nothing() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    let internal = ExchangeDeclareOptions {
        internal: true,
        ..Default::default()
    };
    block_on(client.queue("q").channel.exchange_declare(
        "internal".into(),
        ExchangeKind::Topic,
        internal,
        Default::default(),
    ))
    .unwrap();
    sandbox.run(
        "SELECT outbox.enqueue('q', n::text, '', message_id => n::text)
         FROM generate_series(1, 200) n",
    );
    // What enqueue would refuse stands in for whatever a broker may dislike.
    sandbox.run(
        r#"UPDATE outbox.message SET exchange = 'internal' WHERE message_id = '50';
           UPDATE outbox.message SET headers = '{"CC": 1}' WHERE message_id = '100';
           UPDATE outbox.message SET properties = '{"expiration": "soon"}' WHERE message_id = '150';
           UPDATE outbox.message SET headers = jsonb_build_object('big', repeat('x', 200000))
               WHERE message_id = '170'"#,
    );
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    wait_until_sent(&sandbox);
    assert_eq!(
        sandbox.column(
            "SELECT message_id::int FROM outbox.dead_letter WHERE reason = 'refused' ORDER BY 1"
        ),
        json!([50, 100, 150, 170])
    );
    assert_eq!(sandbox.count("outbox.dead_letter"), 4);
    let arrived = std::collections::HashSet::<_>::from_iter(texts(
        client.take("q", client.depth("q") as usize),
    ));
    assert_eq!(arrived.len(), 196);
    wait_until("all four to be announced", || {
        client.depth("outbox.dead") >= 4
    });
}

#[test]
fn an_idle_relay_is_told_when_its_next_read_is_worth_making() {
    let sandbox = Sandbox::new("orders");
    let read_at = |seen: &str, wanted: &str| {
        sandbox.value(&format!(
            "SELECT outbox.next_read_at({seen}, '-infinity', 9223372036854775807) = {wanted}"
        ))
    };
    // No transaction of another test can end within this snapshot.
    let all_seen = "'9000000000:9000000000:'";
    sandbox.run("SELECT outbox.enqueue('q', '', deliver_at => now() + '1 day')");
    assert_eq!(read_at("'3:3:'", "'-infinity'"), true);
    assert_eq!(read_at(all_seen, "statement_timestamp() + '1 s'"), true);
    sandbox.run("UPDATE outbox.message SET due = '2001-02-03'");
    assert_eq!(read_at(all_seen, "'2001-02-03'"), true);
}

#[test]
fn a_delayed_message_waits_for_its_time() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q");
    let _relay = sandbox.relay();
    send(&sandbox, "q", "tomorrow", ", deliver_at => now() + '1 day'");
    let due = chrono::Utc::now() + chrono::TimeDelta::seconds(1);
    sandbox
        .with_conn(|conn| {
            Outgoing::new("q", "soon")
                .exchange("")
                .deliver_at(due)
                .enqueue(conn)
        })
        .unwrap();
    assert_eq!(client.get("q").text(), "soon");
    assert!(chrono::Utc::now() >= due);
    sandbox.wait_for_count("outbox.message", 1);
}

#[test]
fn a_clean_stop_in_the_middle_of_a_drain_sends_nothing_twice() {
    let sandbox = Sandbox::new("orders");
    let client = sandbox.client();
    client.queue("q");
    sandbox.run("SELECT count(outbox.enqueue('q', n::text, '')) FROM generate_series(1, 20000) n");
    let mut relay = sandbox.relay();
    wait_until("the drain to begin", || client.depth("q") > 0);
    assert!(relay.stop().success());
    assert_eq!(
        i64::from(client.depth("q")) + sandbox.count("outbox.message"),
        20_000
    );
    assert_eq!(sandbox.count("outbox.lease WHERE expires_at > now()"), 0);
}
