//! The promises, on real PostgreSQL and RabbitMQ. Each test has its own database and virtual host.

mod async_handlers;
mod backups;
mod barrier;
mod cancellation;
mod cli;
mod clocks;
mod clones;
mod containment;
mod deploys;
mod embedded;
mod everyday;
mod foreign;
mod formats;
mod frameworks;
mod growth;
mod guard;
mod guest;
mod identity;
mod infrastructure;
mod limits;
mod night;
mod operators;
mod ordering;
mod outages;
mod publishing;
mod released_sagas;
mod requeues;
mod silence;
mod suite;
mod trees;
mod upgrades;
mod version;
mod watching;

use diesel::{PgConnection, RunQueryDsl, sql_types::BigInt};
use lapin::BasicProperties;
use outbox_dev::{
    Sandbox,
    client::{Client, table, text},
    drivers::{AnyWorker, Working},
};
use outbox_lib::{Context, Failure, Message};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Tick(i64);

impl Message for Tick {
    const NAME: &str = "tick";
}

/// A service that hears its own ticks, with a table to record them in.
fn ticking() -> Sandbox {
    let sandbox = Sandbox::new("clock");
    sandbox.run(
        "CREATE TABLE ticks (seq bigserial, n bigint); SELECT outbox.subscribe(pattern => 'tick')",
    );
    sandbox
}

fn record(conn: &mut PgConnection, tick: Tick, _: &Context) -> Result<(), Failure> {
    diesel::sql_query("INSERT INTO ticks (n) VALUES ($1)")
        .bind::<BigInt, _>(tick.0)
        .execute(conn)?;
    Ok(())
}

fn recorded(sandbox: &Sandbox) -> serde_json::Value {
    sandbox.column("SELECT n FROM ticks ORDER BY seq")
}

/// Enqueues a text for the queue of this name.
fn send(sandbox: &Sandbox, queue: &str, body: &str, more: &str) {
    sandbox.run(&format!(
        "SELECT outbox.enqueue('{queue}', '{body}', exchange => ''{more})"
    ));
}

/// Puts ticks with the numbers 1 to `count` straight into the inbox.
fn deliver_ticks(sandbox: &Sandbox, count: i64, key: &str) {
    sandbox.run(&format!(
        "SELECT outbox.receive_all(ARRAY(
            SELECT ('s', NULL, 'tick', '', '', {key}, NULL, NULL, NULL, n::text::bytea)
                ::outbox.delivery
            FROM generate_series(1, {count}) n), NULL, NULL)"
    ));
}

/// Publishes a tick to the service's queue, as another service would.
fn publish_tick(client: &Client, n: i64, key: &str) {
    let properties = BasicProperties::default()
        .with_type("tick".into())
        .with_message_id(format!("{key}:{n}").into())
        .with_headers(table([("outbox-ordering-key", text(key))]));
    assert!(client.publish("", "outbox.clock", properties, n.to_string().as_bytes()));
}

fn texts(messages: Vec<outbox_dev::client::Received>) -> Vec<String> {
    messages
        .iter()
        .map(outbox_dev::client::Received::text)
        .collect()
}

/// Beside other tests a backlog takes long, so only a stall may fail this.
#[track_caller]
fn wait_until_sent(sandbox: &Sandbox) {
    let unsent =
        "(SELECT FROM outbox.message UNION ALL SELECT FROM outbox.parked WHERE state <> 'dead') t";
    let mut least = sandbox.count(unsent);
    while least > 0 {
        let fewer = || Some(sandbox.count(unsent)).filter(|count| *count <= least * 9 / 10);
        least = outbox_dev::wait_for("more messages to be sent", fewer);
    }
}

/// It stops at the end of the test, before the database goes.
fn start(worker: impl Into<AnyWorker>) -> Working {
    worker.into().start().unwrap()
}
