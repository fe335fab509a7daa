//! What a release has stored opens whole in every later one.
//!
//! Each folder of `tests/formats` has a database and a queue as one schema version left them. Never
//! change a released one. For each release, record another, on the oldest PostgreSQL that
//! is supported: `./dev test --test promises formats -- --ignored`.

use std::{fs, path::PathBuf, time::Duration};

use diesel::{PgConnection, connection::SimpleConnection};
use outbox_dev::{
    Sandbox,
    process::output,
    servers::{Addresses, postgres_program},
    wait_until,
};
use outbox_lib::{Command, Context, Failure, Message, Saga, Worker, saga::State};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Tick, record, send, start, texts};

const LIFETIME: Duration = Duration::from_secs(50 * 365 * 86_400);

#[derive(Serialize, Deserialize)]
struct Pay(i64);

impl Message for Pay {
    const NAME: &str = "pay";
}

impl Command for Pay {
    const SERVICE: &str = "billing";
    type Reply = i64;
}

/// Another service's saga asks this of ours.
#[derive(Serialize, Deserialize)]
struct Serve;

impl Message for Serve {
    const NAME: &str = "serve";
}

impl Command for Serve {
    const SERVICE: &str = "orders";
    type Reply = i64;
}

fn purchase() -> Saga<i64> {
    let saga = Saga::<i64>::named("purchase")
        .pivot("pay", |cents| Pay(*cents))
        .timeout(LIFETIME)
        .retries(0);
    saga.on_reply(|cents, fee| *cents += fee).finish()
}

fn serve(conn: &mut PgConnection, _: Serve, context: &Context) -> Result<i64, Failure> {
    record(conn, Tick(100), context).map(|()| 42)
}

pub fn formats() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/formats")
}

pub fn definitions(sandbox: &Sandbox) -> Value {
    sandbox.column(
        "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace
         UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'outbox'
         UNION SELECT concat_ws(' ', attrelid::regclass, row_number() OVER (PARTITION BY attrelid
             ORDER BY attnum), attname,
                 format_type(atttypid, atttypmod), attcollation, attnotnull, attidentity,
                     pg_get_expr(adbin, adrelid), reloptions)
             FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid LEFT
                 JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
             WHERE relnamespace = 'outbox'::regnamespace AND relkind IN ('r', 'c') AND attnum > 0
                 AND NOT attisdropped
         UNION SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
             WHERE connamespace = 'outbox'::regnamespace AND contype <> 'n'
         UNION SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
             WHERE relnamespace = 'outbox'::regnamespace
         ORDER BY 1",
    )
}

#[test]
fn every_recorded_format_opens_and_its_work_goes_on() {
    outbox_dev::needs_a_broker();
    let fresh = Sandbox::new("orders");
    let current = fresh.schema_version();
    let is_released = env!("CARGO_PKG_VERSION_PRE").is_empty();
    assert!(
        !is_released || formats().join(current.to_string()).is_dir(),
        "record the format {current}"
    );
    for folder in fs::read_dir(formats())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
    {
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        let sandbox = Sandbox::empty(Addresses::shared(), "orders");
        sandbox
            .connect()
            .batch_execute(&read("database.sql"))
            .unwrap();
        sandbox.cli(&["migrate"]);
        assert!(
            definitions(&sandbox) == definitions(&fresh),
            "{folder:?} migrates to another schema than a new one has"
        );
        carry_on(&sandbox, serde_json::from_str(&read("queue.json")).unwrap());
    }
}

pub fn carry_on(sandbox: &Sandbox, queued: Vec<Value>) {
    let client = sandbox.client();
    client.queue("pending").queue("lost");
    let _relay = sandbox.relay_with(
        &["IDS", "STEPS", "SAGAS"]
            .map(|what| format!("OUTBOX_KEEP_{what}"))
            .each_ref()
            .map(|name| (name.as_str(), "99years")),
    );
    for service in ["billing", "other"] {
        client
            .queue(service)
            .bind(service, "outbox.commands", service);
    }
    for message in &queued {
        let exchange = message["exchange"]
            .as_str()
            .filter(|name| !name.is_empty())
            .unwrap_or("amq.default");
        let publish = format!("exchanges/{}/{exchange}/publish", sandbox.host.name);
        // This broker is new, so the relay may not have bound the subscriptions yet.
        wait_until("a route for the message", || {
            sandbox.host.manage("POST", &publish, message.clone())["routed"] == true
        });
    }
    let saga = purchase();
    let _worker = start(
        Worker::new(sandbox.pool())
            .saga(&saga)
            .event(record)
            .command(serve),
    );

    let pending = client.get("pending");
    assert_eq!(
        (pending.text(), pending.header_text("tenant"), pending.id()),
        ("now".into(), "acme".into(), "p-1")
    );
    assert_eq!(
        client.get("other").text(),
        "42",
        "the barrier repeats its reply"
    );
    let dead = sandbox.cli_json(&["dead", "list"]);
    assert_eq!(
        json!([0, 1, 2].map(|i| &dead[i]["reason"])),
        json!(["unroutable", "handler_failed", "saga_stuck"])
    );
    sandbox.wait_for_count("ticks", 3);
    sandbox.cli(&["dead", "replay", "--all", "--yes"]);
    assert_eq!(texts(client.take("lost", 2)), ["first", "second"]);
    sandbox.cli(&["saga", "retry", "--all", "--yes"]);
    let command = client.get("billing");
    assert_eq!(command.text(), "200");
    client.reply(&command, "ok", "2");

    let stands = |key| {
        sandbox
            .with_conn(|conn| saga.get(conn, key))
            .map(|saga| (saga.state, saga.data))
            .unwrap()
    };
    let ends = [101, 202, 303].map(|cents| (State::Completed, cents));
    wait_until("the sagas to end", || {
        ["ended", "stuck", "running"].map(stands) == ends
    });
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(crate::recorded(sandbox), json!([1, 100, 2, 13, 14]));
    assert_eq!(
        sandbox
            .with_conn(|conn| saga.history(conn, "ended"))
            .unwrap()
            .len(),
        3
    );
    assert_eq!(
        ["outbox.lock", "outbox.message WHERE payload = 'later'"].map(|from| sandbox.count(from)),
        [0, 1]
    );
}

#[test]
#[ignore = "writes into the checkout"]
fn record_the_current_format() {
    outbox_dev::needs_a_broker();
    let (sandbox, saga) = (Sandbox::new("orders"), purchase());
    let (other, client) = (sandbox.neighbour("other"), sandbox.client());
    sandbox.run("CREATE TABLE ticks (seq bigserial, n bigint CONSTRAINT lucky CHECK (n <> 13))");
    let worker = start(
        Worker::new(sandbox.pool())
            .saga(&saga)
            .event(record)
            .command(serve),
    );
    let (mut relay, _others_relay) = (
        sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]),
        other.relay(),
    );
    client
        .queue("billing")
        .bind("billing", "outbox.commands", "billing");
    let tick = |n: i64, key: &str| {
        other
            .with_conn(|conn| Tick(n).ordered_by(key).id(n.to_string()).enqueue(conn))
            .unwrap()
    };

    tick(1, "a");
    sandbox.wait_for_count("ticks", 1);
    let visit = Saga::<i64>::named("visit")
        .step("serve", |_| Serve)
        .finish();
    other.with_conn(|conn| visit.start(conn, 1, &0)).unwrap();
    other.wait_for_count("outbox.inbox", 1);
    ["first", "second"]
        .iter()
        .for_each(|body| send(&sandbox, "lost", body, ", ordering_key => 'k'"));
    sandbox.wait_for_count("outbox.parked", 2);
    sandbox.wait_for_count("outbox.dead_letter", 1);
    [13, 14].iter().for_each(|n| drop(tick(*n, "b")));
    sandbox.wait_for_count("outbox.dead_letter", 2);
    let [ended, stuck, running] =
        [("ended", 100), ("stuck", 200), ("running", 300)].map(|(key, cents)| {
            sandbox
                .with_conn(|conn| {
                    saga.start_with(conn, key, &cents, |conn| outbox_lib::lock(conn, key))
                })
                .unwrap();
            client.get("billing")
        });
    client.reply(&ended, "ok", "1");
    client.reply(&stuck, "failed", "the bank is closed");
    sandbox.wait_for_count("outbox.saga WHERE state IN ('completed', 'stuck')", 2);
    sandbox.wait_for_count("outbox.inbox", 2);
    sandbox.wait_for_count("outbox.message", 0);
    relay.stop();
    drop(worker);

    // The management API cannot read a queue that has a single active consumer.
    client.delete_queue("outbox.orders");
    client
        .listen("outbox.orders", "tick")
        .bind("outbox.orders", "outbox.commands", "orders");
    // These stay in the queue: a reply, a duplicate, a new event, and a command sent again.
    client.reply(&running, "ok", "3");
    [1, 2].iter().for_each(|n| drop(tick(*n, "a")));
    other.run("DELETE FROM outbox.inbox; UPDATE outbox.saga_call SET deadline = now()");
    wait_until("the queue to fill", || client.depth("outbox.orders") == 4);
    send(
        &sandbox,
        "pending",
        "now",
        r#", headers => '{"tenant": "acme"}', message_id => 'p-1'"#,
    );
    send(&sandbox, "pending", "later", ", deliver_at => '2100-01-01'");
    sandbox.run("ALTER TABLE ticks DROP CONSTRAINT lucky");

    let folder = formats().join(sandbox.schema_version().to_string());
    fs::create_dir_all(&folder).unwrap();
    let dump = output(postgres_program("pg_dump").args([
        "--inserts",
        "--no-owner",
        &sandbox.database_url,
    ]));
    let is_sql = |line: &&str| !line.starts_with('\\') && !line.starts_with("-- Dumped");
    fs::write(
        folder.join("database.sql"),
        Vec::from_iter(dump.lines().filter(is_sql)).join("\n"),
    )
    .unwrap();
    let get = json!({"count": 10, "ackmode": "ack_requeue_false", "encoding": "base64"});
    let queued = sandbox.host.manage(
        "POST",
        &format!("queues/{}/outbox.orders/get", sandbox.host.name),
        get,
    );
    fs::write(folder.join("queue.json"), format!("{queued:#}\n")).unwrap();
}
