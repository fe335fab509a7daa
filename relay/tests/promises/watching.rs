//! Alerts, probes, the doctor, logs and traces.

use opentelemetry::trace::{TraceContextExt, TracerProvider};
use outbox_dev::{
    Sandbox,
    http::{self, Webhook},
    process::free_port,
    proxy::Proxy,
    servers::Addresses,
    wait_for, wait_until,
};
use outbox_lib::{Message, Saga, Worker};
use serde_json::{Value, json};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

use crate::{
    Tick, send, start,
    suite::sagas::{Do, says},
};

fn get(address: &str, path: &str) -> Option<(u16, String)> {
    http::request("GET", &format!("http://{address}{path}"), "").ok()
}

#[test]
fn lasting_troubles_are_announced_when_they_begin_and_end_and_probes_stay_up() {
    outbox_dev::needs_a_broker();
    let (sandbox, webhook) = (Sandbox::new("orders"), Webhook::start());
    let (link, [address, standby_address]) = (
        Proxy::to(&sandbox.amqp_url),
        [(); 2].map(|()| format!("127.0.0.1:{}", free_port())),
    );
    let settings = |address| {
        [
            ("AMQP_URL", link.url.as_str()),
            ("OUTBOX_ALERT_URL", &webhook.url),
            ("OUTBOX_ALERT_AGE", "1s"),
            ("OUTBOX_HTTP", address),
        ]
    };
    let _relay = sandbox.relay_with(&settings(&address));
    let standby = sandbox.spawn_relay(&settings(&standby_address));
    standby.wait_for_log("standing by");
    link.cut();
    send(&sandbox, "outbox.orders", "1", "");
    ["old_outbox", "broker_unreachable"]
        .iter()
        .for_each(|reason| drop(webhook.wait_for(&format!("{reason}:"))));
    for (address, active) in [(&address, 1), (&standby_address, 0)] {
        assert_eq!(
            ["/healthz", "/readyz"].map(|path| get(address, path).unwrap().0),
            [200, 200]
        );
        let metrics = get(address, "/metrics").unwrap().1;
        assert!(
            metrics.contains(&format!(
                "outbox_relay_active{{outbox_service=\"orders\"}} {active}"
            )),
            "{metrics}"
        );
        assert!(
            metrics.contains("outbox_pending_messages{outbox_service=\"orders\"} 1"),
            "{metrics}"
        );
        sandbox.cli(&["probe", "--http", address]);
    }
    assert!(
        !sandbox.cli(&["status"]).contains("keeps failing"),
        "one cause is one trouble"
    );
    link.mend();
    [
        "`broker_unreachable` is over",
        "`old_outbox` is over",
        "old_inbox:",
    ]
    .iter()
    .for_each(|words| drop(webhook.wait_for(words)));
}

#[test]
fn an_alert_outlasts_a_crash_and_users_text_cannot_ping_or_link() {
    let (sandbox, webhook) = (Sandbox::new("orders"), Webhook::start());
    let settings = [
        ("OUTBOX_MAX_ATTEMPTS", "1"),
        ("OUTBOX_ALERT_URL", &webhook.url),
        ("OUTBOX_LOG_FORMAT", "json"),
    ];
    webhook.set_failing(true);
    let relay = sandbox.relay_with(&settings);
    send(&sandbox, "`<!channel> @here <http://x.test|y>", "", "");
    relay.wait_for_log("webhook answered");
    assert!(
        relay
            .log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok())
    );
    wait_until("status to tell", || {
        sandbox.cli(&["status"]).contains("do not get through")
    });
    drop(relay);
    webhook.set_failing(false);
    let _relay = sandbox.relay_with(&settings);
    assert!(
        webhook
            .wait_for("unroutable")
            .contains("`???channel? ?here ?http:??x.test?y?`")
    );
    sandbox.wait_for_count("outbox.trouble WHERE reason = 'dead_letters'", 1);
    sandbox.cli(&["dead", "discard", "--all", "--yes"]);
    webhook.wait_for("`dead_letters` is over");
}

#[test]
fn a_relay_is_unready_until_it_has_its_database_and_two_run_on_the_default_address() {
    let (sandbox, address) = (Sandbox::new("orders"), format!("127.0.0.1:{}", free_port()));
    let link = Proxy::to(&sandbox.database_url);
    link.cut();
    let _waiting = sandbox.spawn_relay(&[("DATABASE_URL", &link.url), ("OUTBOX_HTTP", &address)]);
    assert_eq!(wait_for("the probes", || get(&address, "/readyz")).0, 503);
    assert!(
        sandbox
            .cli_error(&["run", "--http", &address])
            .contains("OUTBOX_HTTP")
    );
    link.mend();
    wait_until("it to be ready", || {
        get(&address, "/readyz").unwrap().0 == 200
    });

    let neighbours = ["a", "b"].map(|name| sandbox.neighbour(name));
    let _relays = neighbours
        .each_ref()
        .map(|neighbour| neighbour.relay_with(&[("OUTBOX_HTTP", "")]));
}

fn diagnose(sandbox: &Sandbox) -> Vec<String> {
    let report = sandbox
        .command(&["doctor", "--json"])
        .env("OUTBOX_MANAGEMENT_URL", Addresses::shared().management)
        .output()
        .unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&report.stdout).unwrap();
    assert_eq!(
        report.status.success(),
        findings.iter().all(|finding| finding["level"] != "problem")
    );
    let bad = findings
        .iter()
        // The tests' own server may run without fsync.
        .filter(|finding| finding["level"] != "ok" && finding["check"] != "durability")
        .inspect(|finding| assert!(finding["remedy"].is_string()));
    bad.map(|finding| {
        format!(
            "{}: {}",
            finding["check"].as_str().unwrap(),
            finding["text"].as_str().unwrap()
        )
    })
    .collect()
}

#[test]
fn the_doctor_finds_what_defeats_a_promise_and_nothing_else() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let has = |findings: &[String], words: &str| {
        assert!(
            findings.iter().any(|finding| finding.contains(words)),
            "{words}: {findings:#?}"
        )
    };
    [
        "relay: none is active",
        "cannot publish to the exchange \"outbox.events\"",
        "cannot consume",
    ]
    .iter()
    .for_each(|words| has(&diagnose(&sandbox), words));
    let _relay = sandbox.relay();
    let client = sandbox.client();
    client.listen("everything", "#");
    assert_eq!(
        (diagnose(&sandbox), client.depth("everything")),
        (vec![], 0)
    );

    let policy = json!({
        "pattern": "^outbox",
        "definition": {"delivery-limit": 20, "message-ttl": 600_000, "max-length": 5},
    });
    sandbox.host.manage(
        "PUT",
        &format!("policies/{}/thrifty", sandbox.host.name),
        policy,
    );
    let mut report = sandbox.connect();
    diesel::connection::SimpleConnection::batch_execute(
        &mut report,
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1",
    )
    .unwrap();
    sandbox.run(
        "UPDATE outbox.service SET alert_age = '1 ms';
         ALTER SEQUENCE outbox.message_position_seq CACHE 10;
         SELECT outbox.subscribe('missing', '#'), outbox.enqueue('orders', '', 'outbox.commands',
             properties => '{\"type\": \"orphan\"}')",
    );
    let findings = diagnose(&sandbox);
    for words in [
        "message-ttl",
        "drops its oldest",
        "delivered again",
        "not bound to missing",
        "stopped vacuum",
        "caches 10",
        "named orphan",
    ] {
        has(&findings, words);
    }
}

#[test]
fn one_saga_is_one_trace_through_handlers_resends_and_the_events_they_send() {
    outbox_dev::needs_a_broker();
    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder()
        .build()
        .tracer("test");
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(tracer))
        .init();
    let orders = Sandbox::new("orders");
    let plain = orders.neighbour("plain");
    let (_relays, client) = ([orders.relay(), plain.relay()], orders.client());
    client.listen("ticks", "tick");
    let saga = Saga::<Vec<i64>>::named("traced")
        .step("a", says("a"))
        .step("b", says("b"))
        .on_completed(|conn, _| Tick(3).enqueue(conn));
    let failed_once = std::sync::atomic::AtomicBool::new(false);
    let participant = Worker::new(plain.pool()).command(move |conn, _: Do, _| {
        Tick(1).enqueue(conn)?;
        if failed_once.swap(true, std::sync::atomic::Ordering::SeqCst) {
            Ok(0)
        } else {
            Err(outbox_lib::Failure::never("send it again"))
        }
    });
    let _workers = [
        start(Worker::new(orders.pool()).saga(&saga)),
        start(participant),
    ];

    let request = tracing::info_span!("request");
    request
        .in_scope(|| orders.with_conn(|conn| saga.start(conn, 1, &vec![])))
        .unwrap();
    let trace = request
        .context()
        .span()
        .span_context()
        .trace_id()
        .to_string();
    let parents = Vec::from_iter(
        client
            .take("ticks", 3)
            .iter()
            .map(|tick| tick.header_text("traceparent")),
    );
    assert!(
        parents
            .iter()
            .all(|parent| parent.starts_with(&format!("00-{trace}-"))),
        "{trace}: {parents:?}"
    );
    assert_ne!(parents[0], parents[1], "each handler has a span of its own");
}
