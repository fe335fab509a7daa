//! The relay as a task inside another program.

use outbox_dev::{Sandbox, client::block_on, servers::Addresses, wait_until};
use outbox_lib::{Message, Worker};
use outbox_relay::Relay;
use tokio_util::sync::CancellationToken;

use crate::{Tick, record, start, ticking};

const HAS_THE_LEASE: &str = "outbox.lease WHERE expires_at > now()";

fn relay(sandbox: &Sandbox) -> Relay {
    Relay::new(&sandbox.database_url, &sandbox.amqp_url)
}

#[test]
fn it_migrates_delivers_and_stops_cleanly() {
    let sandbox = Sandbox::empty(Addresses::shared(), "clock");
    sandbox.run("CREATE TABLE ticks (n bigint)");
    let shutdown = CancellationToken::new();
    let relay = relay(&sandbox)
        .set("OUTBOX_SERVICE", "clock")
        .set("OUTBOX_MAX_ATTEMPTS", 7);
    let run = relay
        .set("OUTBOX_PUBLISH_ONLY", false)
        .run_until(shutdown.clone().cancelled_owned());
    let task = block_on(async { Some(tokio::spawn(run)) }).unwrap();
    let _worker = start(Worker::new(sandbox.pool()).event(record).wait_for_schema());
    sandbox.conn().enqueue(Tick(1).outgoing()).unwrap();
    sandbox.wait_for_count("ticks", 1);
    assert_eq!(
        sandbox.count("outbox.service WHERE name = 'clock' AND max_attempts = 7"),
        1
    );

    shutdown.cancel();
    block_on(task).unwrap().unwrap();
    assert_eq!(
        sandbox.count(HAS_THE_LEASE),
        0,
        "a standby can take over at once"
    );
}

#[test]
fn aborting_its_task_stops_it() {
    let sandbox = ticking();
    let run = relay(&sandbox).run_until(std::future::pending::<()>());
    let task = block_on(async { Some(tokio::spawn(run)) }).unwrap();
    // By then it knows that it has the lease, and so can give it back.
    sandbox.wait_for_count(&format!("{HAS_THE_LEASE} AND owner IS NOT NULL"), 1);
    task.abort();
    let connections = "pg_stat_activity WHERE datname = current_database() 
        AND application_name LIKE 'outbox-relay%'";
    wait_until("its connections to close", || {
        sandbox.count(connections) == 0
    });
    assert_eq!(sandbox.count(HAS_THE_LEASE), 0);
}

#[test]
fn a_wrong_setting_is_named_and_no_password_is_shown() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let with_password = || {
        Relay::new(
            "postgres://me:s3cret@127.0.0.1:1/db",
            "amqp://me:s3cret@127.0.0.1:1",
        )
    };
    for (relay, words) in [
        (
            with_password().set("OUTBOX_MAX_ATTEMPT", 3),
            "OUTBOX_MAX_ATTEMPT is not a setting",
        ),
        (
            with_password().set("OUTBOX_RETRY_BASE", "soon"),
            "for OUTBOX_RETRY_BASE",
        ),
        (
            with_password().set("OUTBOX_KEEP_IDS", "amqp://me:s3cret@127.0.0.1:1"),
            "invalid value",
        ),
        (with_password().set("AMQP_URL", ""), "AMQP_URL is not set"),
        (
            relay(&sandbox).set("OUTBOX_SERVICE", "other"),
            "belongs to the service",
        ),
    ] {
        let shown = format!("{relay:?}");
        let error = block_on(relay.run_until(std::future::pending::<()>()))
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
        assert!(!(error + &shown).contains("s3cret"));
    }
}
