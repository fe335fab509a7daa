//! What enqueue refuses, in the caller's transaction, naming the field.

use outbox_dev::Sandbox;
use outbox_lib::{Error, Outgoing};

#[test]
fn each_bad_argument_is_refused_by_name() {
    let sandbox = Sandbox::new("orders");
    let cases = [
        ("routing_key", "repeat('é', 128), ''"),
        ("routing_key", "NULL, ''"),
        ("payload", "'k', NULL::text"),
        ("payload", "'k', repeat('x', 16777217)"),
        ("exchange", "'k', '', exchange => repeat('x', 256)"),
        ("exchange", "'k', '', exchange => NULL"),
        ("ordering_key", "'k', '', ordering_key => repeat('x', 256)"),
        ("message_id", "'k', '', message_id => repeat('x', 256)"),
        ("message_id", "'k', '', message_id => ''"),
        ("deliver_at", "'k', '', deliver_at => 'infinity'"),
        ("headers", "'k', '', headers => '[1]'"),
        (
            "headers",
            "'k', '', headers => jsonb_build_object('h', repeat('x', 40000))",
        ),
        (
            "headers",
            "'k', '', headers => jsonb_build_object('h', jsonb_build_object(repeat('x', 256), 1))",
        ),
        (
            "headers",
            "'k', '', headers => '{\"h\": [[[[[[[[1]]]]]]]]}'",
        ),
        ("headers", "'k', '', headers => '{\"h\": [1e30]}'"),
        ("headers", "'k', '', headers => '{\"CC\": \"q\"}'"),
        ("headers", "'k', '', headers => '{\"BCC\": [\"q\", 1]}'"),
        (
            "headers",
            "'k', '', headers => '{\"outbox-ordering-key\": \"k\"}'",
        ),
        ("properties", "'k', '', properties => '3'"),
        (
            "properties.colour",
            "'k', '', properties => '{\"colour\": 1}'",
        ),
        (
            "properties.user_id",
            "'k', '', properties => '{\"user_id\": \"root\"}'",
        ),
        (
            "properties.priority",
            "'k', '', properties => '{\"priority\": 256}'",
        ),
        (
            "properties.priority",
            "'k', '', properties => '{\"priority\": 1.5}'",
        ),
        (
            "properties.expiration",
            "'k', '', properties => '{\"expiration\": \"soon\"}'",
        ),
        (
            "properties.expiration",
            "'k', '', properties => '{\"expiration\": -1}'",
        ),
        (
            "properties.reply_to",
            "'k', '', properties => '{\"reply_to\": 1}'",
        ),
        (
            "properties.type",
            "'k', '', properties => jsonb_build_object('type', repeat('x', 256))",
        ),
    ];
    for (field, arguments) in cases {
        let error = sandbox
            .try_run(&format!("SELECT outbox.enqueue({arguments})"))
            .expect_err(arguments);
        assert!(
            error.starts_with("outbox: ") && error.contains(field),
            "{arguments}: {error}"
        );
    }
    let error = sandbox
        .with_conn(|conn| Outgoing::new("k", "").header("h", "a\0").enqueue(conn))
        .unwrap_err();
    assert!(
        matches!(&error, Error::Invalid(text) if text.contains("headers")),
        "{error}"
    );
    assert_eq!(sandbox.count("outbox.message"), 0);
}

#[test]
fn whatever_is_just_within_the_limits_is_delivered() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let (client, queue) = (sandbox.client(), "q".repeat(255));
    client.queue(&queue);
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    sandbox.run(&format!(
        "SELECT outbox.enqueue('{queue}', repeat('x', 16777216), '', repeat('k', 255),
         message_id => repeat('i', 255),
            properties => '{{\"priority\": 255, \"expiration\": 4294967295, \"reply_to\": null}}',
            headers => jsonb_build_object(repeat('n', 255), '[[[[[[[1]]]]]]]'::jsonb, 'CC',
                '[\"other\"]'::jsonb,
                'dense', (SELECT jsonb_agg(1) FROM generate_series(1, 10700))))"
    ));
    assert_eq!(client.get(&queue).0.data.len(), 16 << 20);
}

#[test]
fn a_large_payload_arrives_whole_also_after_a_retry() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let (_relay, client) = (
        sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1000")]),
        sandbox.client(),
    );
    let payload = Vec::from_iter((0..800_001_u32).flat_map(u32::to_be_bytes));
    client.queue("there");
    for queue in ["there", "later"] {
        sandbox.run(&format!(
            "SELECT outbox.enqueue('{queue}', string_agg(int4send(n), '' ORDER BY n), '')
             FROM generate_series(0, 800000) n"
        ));
    }
    sandbox.wait_for_count("outbox.parked WHERE attempts > 0", 1);
    client.queue("later");
    assert!(
        ["there", "later"]
            .iter()
            .all(|queue| client.get(queue).0.data == payload)
    );
}

#[test]
fn enqueue_uses_no_savepoint() {
    let sandbox = Sandbox::new("orders");
    sandbox.run(
        "SELECT outbox.enqueue('k', '', headers => '{\"a\": 1}',
         properties => '{\"priority\": 1}') FROM generate_series(1, 100)",
    );
    assert_eq!(
        sandbox.value("SELECT count(DISTINCT xmin::text) FROM outbox.message"),
        1
    );
}
