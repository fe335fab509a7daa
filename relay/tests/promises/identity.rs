//! What makes two messages the same, what puts them in one line, and what is dropped on purpose.

use std::sync::mpsc;

use lapin::BasicProperties;
use outbox_dev::{
    Sandbox,
    client::{table, text},
    http,
    process::{Process, free_port},
    wait_until,
};
use outbox_lib::{Context, Failure, Message, Outgoing, Saga, Worker};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Tick, record, recorded, start,
    suite::sagas::{Stage, says},
    ticking,
};

/// A relay, and a wait for its count of dropped messages.
pub fn counting_relay(sandbox: &Sandbox) -> (Process, impl Fn(&str, u64) + use<>) {
    let address = format!("127.0.0.1:{}", free_port());
    let relay = sandbox.relay_with(&[("OUTBOX_HTTP", &address)]);
    let has_dropped = move |reason: &str, count: u64| {
        wait_until(&format!("{count} dropped as {reason}"), || {
            let (_, page) = http::request("GET", &format!("http://{address}/metrics"), "").unwrap();
            page.lines().any(|line| {
                line.starts_with("outbox_dropped_total")
                    && line.ends_with(&format!("\"{reason}\"}} {count}"))
            })
        });
    };
    (relay, has_dropped)
}

#[test]
fn a_priority_does_not_change_the_order_of_a_key() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    sandbox.relay().stop();
    let sender = sandbox.neighbour("sender");
    for n in 1..=6 {
        let tick = Tick(n)
            .ordered_by("k")
            .property("priority", if n > 4 { 5 } else { 0 });
        sender.with_conn(|conn| tick.enqueue(conn)).unwrap();
    }
    let client = sandbox.client();
    client.listen("plain", "urgent");
    sender
        .with_conn(|conn| {
            Outgoing::new("urgent", "")
                .property("priority", 5)
                .enqueue(conn)
        })
        .unwrap();
    let _senders_relay = sender.relay();
    crate::wait_until_sent(&sender);
    assert_eq!(
        *client.get("plain").0.properties.priority(),
        Some(5),
        "with no key, the broker gets it"
    );

    let handler = |conn: &mut _, tick: Tick, context: &Context| {
        record(
            conn,
            Tick(tick.0 * 10 + context.property("priority").unwrap().as_i64().unwrap()),
            context,
        )
    };
    let (_relay, _worker) = (
        sandbox.relay(),
        start(Worker::new(sandbox.pool()).event(handler)),
    );
    sandbox.wait_for_count("ticks", 6);
    assert_eq!(recorded(&sandbox), json!([10, 20, 30, 40, 55, 65]));
}

/// No version of RabbitMQ lets a message of the lowest priority overtake an earlier one.
#[test]
fn the_timers_marker_has_the_lowest_priority() {
    let stage = Stage::new(
        Saga::<Vec<i64>>::named("trip")
            .step("a", says("a"))
            .finish(),
    );
    stage.expect("a");
    stage
        .client
        .queue("copies")
        .bind("copies", "outbox.commands", "orders");
    stage.time_out();
    let marker = stage.client.get("copies");
    assert_eq!(
        (marker.name(), *marker.0.properties.priority()),
        ("outbox.marker", Some(0))
    );
}

#[test]
fn one_senders_dead_letter_does_not_block_anothers_key() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    sandbox.run("ALTER TABLE ticks ADD CHECK (n <> 13)");
    let (_relay, _worker) = (
        sandbox.relay(),
        start(Worker::new(sandbox.pool()).event(record).max_attempts(1)),
    );
    let client = sandbox.client();
    for (sender, n) in [("a", "13"), ("b", "1"), ("a", "14"), ("b", "2")] {
        let keyed =
            BasicProperties::default().with_headers(table([("outbox-ordering-key", text("7"))]));
        assert!(client.publish(
            "outbox.events",
            "tick",
            keyed.with_app_id(sender.into()),
            n.as_bytes()
        ));
    }
    sandbox.wait_for_count("ticks", 2);
    sandbox.wait_for_count("outbox.dead_letter", 1);
    assert_eq!(
        (
            recorded(&sandbox),
            &sandbox.cli_json(&["dead", "summary"])[0]["held"]
        ),
        (json!([1, 2]), &json!(1))
    );
}

outbox_dev::on_each_transport!(
    one_id_under_two_names_is_two_messages_and_real_duplicates_are_counted
);

fn one_id_under_two_names_is_two_messages_and_real_duplicates_are_counted() {
    #[derive(Serialize, Deserialize)]
    struct Named<const N: usize>;
    impl<const N: usize> Message for Named<N> {
        const NAME: &str = ["order", "order:placed"][N];
    }
    let (sandbox, (keys, handled)) = (Sandbox::new("orders"), mpsc::channel());
    let report =
        move |context: &Context| Ok::<_, Failure>(keys.send(context.idempotency_key().to_owned())?);
    let report_too = report.clone();
    let worker =
        Worker::new(sandbox.pool()).external_event(move |_: Named<0>, context| report(context));
    let _worker = start(worker.external_event(move |_: Named<1>, context| report_too(context)));
    let (_relay, has_dropped) = counting_relay(&sandbox);
    let conn = &mut sandbox.connect();
    for _ in 0..2 {
        let messages = [
            Named::<0>.outgoing().id("7"),
            Named::<1>.outgoing().id("7"),
            Named::<0>.outgoing().id("placed:7"),
        ];
        Outgoing::enqueue_all(conn, messages).unwrap();
    }
    // A command to the service itself is dropped in the sender's own transaction.
    Named::<0>
        .outgoing()
        .id("7")
        .to_service("orders")
        .enqueue(conn)
        .unwrap();

    let mut keys = [(); 3].map(|()| {
        handled
            .recv_timeout(std::time::Duration::from_secs(20))
            .unwrap()
    });
    keys.sort();
    assert_eq!(
        keys,
        [
            "orders:order%3Aplaced:7",
            "orders:order:7",
            "orders:order:placed:7"
        ]
    );
    has_dropped("duplicate", 4);
    assert!(handled.try_recv().is_err());
}

#[test]
fn a_reply_for_a_forgotten_saga_is_dropped_and_counted_but_a_command_is_kept() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let (_relay, has_dropped) = counting_relay(&sandbox);
    let _worker = start(Worker::new(sandbox.pool()).event(record));
    let client = sandbox.client();
    let about = |saga: &str| {
        BasicProperties::default().with_correlation_id(format!("saga:{saga}:a:do:0").into())
    };
    let forgotten = about("00000000-0000-0000-0000-000000000001");
    for reply in [
        forgotten
            .clone()
            .with_headers(table([("outbox-outcome", text("ok"))])),
        forgotten.clone(),
    ] {
        assert!(client.publish("outbox.commands", "clock", reply, b"1"));
    }
    // A participant's own commands may pass its correlation id along, to the orchestrator too.
    let running = Saga::<i64>::named("trip").sleep("a", std::time::Duration::from_secs(600));
    let running = sandbox
        .with_conn(|conn| running.start(conn, 1, &0))
        .unwrap();
    sandbox.wait_for_count("outbox.handler WHERE name = 'tick'", 1);
    for command in [forgotten, about(&running)] {
        assert!(client.publish(
            "outbox.commands",
            "clock",
            command.with_type("tick".into()),
            b"2"
        ));
    }
    sandbox.wait_for_count("ticks", 2);
    sandbox.wait_for_count("outbox.inbox", 0);
    has_dropped("late_reply", 2);
}
