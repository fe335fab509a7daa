//! Publishers and consumers that know nothing of us.

use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable},
};
use outbox_dev::{
    Sandbox,
    client::{Client, table, text},
    proxy::Proxy,
};
use serde_json::json;

use crate::send;

#[test]
fn nothing_that_a_foreign_publisher_sends_stops_intake_or_is_lost() {
    let sandbox = Sandbox::new("sink");
    let _relay = sandbox.relay();
    // lapin sends only UTF-8, so the bytes are changed on the way.
    let proxy = Proxy::rewriting(&sandbox.amqp_url, b"~~~~", b"\xff\x00\xfe\xfd");
    let client = Client::connect(&proxy.url);
    let plain = BasicProperties::default;
    let with_header = |name, value| plain().with_headers(table([(name, value)]));
    let cases = [
        (plain(), b"no id".to_vec()),
        (plain(), b"no id".to_vec()),
        (plain().with_message_id("".into()), Vec::new()),
        (plain(), vec![0; 15 << 20]),
        (
            plain()
                .with_message_id("~~~~".into())
                .with_correlation_id("~~~~".repeat(63).into()),
            b"binary ids".to_vec(),
        ),
        (
            with_header("bytes", AMQPValue::ByteArray(vec![0, 255].into())),
            b"bytes".to_vec(),
        ),
        (with_header("text", text("a\0b~~~~")), b"zero".to_vec()),
        (with_header("~~~~", text("v")), b"binary name".to_vec()),
        (
            with_header(
                "outbox-ordering-key",
                text(&String::from_iter(
                    (0..9000).map(|_| fastrand::alphanumeric()),
                )),
            ),
            b"long key".to_vec(),
        ),
        (
            with_header("outbox-ordering-key", AMQPValue::LongInt(7)).with_timestamp(1 << 62),
            b"odd key".to_vec(),
        ),
        (
            plain()
                .with_correlation_id("saga:x:y".into())
                .with_reply_to("nowhere".into())
                .with_type("outbox.saga:x:1".into()),
            b"odd call".to_vec(),
        ),
        (plain(), b"the end".to_vec()),
    ];
    for (properties, body) in &cases {
        assert!(client.publish("outbox.commands", "sink", properties.clone(), body));
    }
    sandbox.wait_for_count("outbox.inbox", cases.len() as i64);
    assert_eq!(
        sandbox.column("SELECT octet_length(payload) FROM outbox.inbox ORDER BY id"),
        json!(cases.map(|(_, body)| body.len()))
    );
    let field = |body, field| {
        sandbox.value(&format!(
            "SELECT {field} FROM outbox.inbox WHERE payload = '{body}'"
        ))
    };
    assert_eq!(field("binary ids", "message_id"), "%FF%00%FE%FD");
    assert_eq!(field("bytes", "headers -> 'bytes'"), "AP8=");
    assert_eq!(field("zero", "headers -> 'text'"), "a%00b%FF%00%FE%FD");
    assert_eq!(field("the end", "name"), "sink");
    assert_eq!(
        field("binary name", "headers ? 'outbox-unreadable-headers'"),
        true
    );
}

fn retrying_queue(more: &[(&str, AMQPValue)]) -> FieldTable {
    let mut arguments = table([
        ("x-dead-letter-exchange", text("outbox.dlx")),
        ("x-dead-letter-routing-key", text("rejected.orders")),
    ]);
    more.iter()
        .for_each(|(name, value)| _ = arguments.insert((*name).into(), value.clone()));
    arguments
}

#[test]
fn a_plain_consumer_gets_retries_and_then_a_dead_letter() {
    let sandbox = Sandbox::new("orders");
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "3")]);
    let client = sandbox.client();
    client
        .listen("bystander", "job")
        .queue_with("plain", retrying_queue(&[]))
        .bind("plain", "outbox.events", "job");
    let headers = table([
        ("narrow", AMQPValue::LongInt(7)),
        ("bytes", AMQPValue::ByteArray(vec![0, 255].into())),
    ]);
    let properties = BasicProperties::default()
        .with_message_id("m".into())
        .with_app_id("legacy".into())
        .with_headers(headers.clone());
    assert!(client.publish("outbox.events", "job", properties, b"work"));

    for attempt in [None, Some(1), Some(2)] {
        let message = client.reject_next("plain");
        assert_eq!(
            message
                .header("outbox-attempt")
                .and_then(AMQPValue::as_long_long_int),
            attempt
        );
        assert_eq!(
            (message.id(), message.0.properties.app_id()),
            ("m", &Some("legacy".into()))
        );
        headers
            .inner()
            .iter()
            .for_each(|(name, value)| assert_eq!(message.header(name.as_str()), Some(value)));
    }
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE reason = 'rejected' AND attempts = 3 AND name = 'job'",
        1,
    );
    sandbox.cli(&["dead", "replay", "--all", "--yes"]);
    assert_eq!(client.get("plain").text(), "work");
    assert_eq!(client.depth("bystander"), 1);
}

#[test]
fn a_message_that_expires_or_overflows_is_a_dead_letter_at_once() {
    let sandbox = Sandbox::new("orders");
    let _relay = sandbox.relay();
    let client = sandbox.client();
    client.queue_with(
        "brief",
        retrying_queue(&[("x-message-ttl", AMQPValue::LongInt(1))]),
    );
    client.queue_with(
        "tiny",
        retrying_queue(&[("x-max-length", AMQPValue::LongInt(0))]),
    );
    send(&sandbox, "brief", "a", "");
    send(&sandbox, "tiny", "b", "");
    sandbox.wait_for_count("outbox.dead_letter", 2);
    assert_eq!(
        sandbox.column("SELECT reason || attempts FROM outbox.dead_letter ORDER BY payload"),
        json!(["expired1", "maxlen1"])
    );
}

#[test]
fn a_nameless_message_goes_back_to_its_plain_consumer_with_no_name() {
    let sandbox = Sandbox::new("orders");
    let (_relay, client) = (sandbox.relay(), sandbox.client());
    client
        .exchange("all", lapin::ExchangeKind::Fanout)
        .queue_with("plain", retrying_queue(&[]))
        .bind("plain", "all", "");
    assert!(client.publish("all", "", BasicProperties::default(), b"work"));
    client.reject_next("plain");
    assert_eq!(client.get("plain").name(), "");
}
