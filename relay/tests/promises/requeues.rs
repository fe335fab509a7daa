//! P3: the service's queue keeps its order when deliveries go back to it.

use std::time::Duration;

use diesel::connection::SimpleConnection;
use futures_util::StreamExt;
use lapin::{options::BasicQosOptions, types::FieldTable};
use outbox_dev::{Sandbox, client::block_on, proxy::Proxy, wait_until};
use serde_json::json;

use crate::{deliver_ticks, publish_tick, ticking};

#[track_caller]
fn assert_stored_in_order(sandbox: &Sandbox, count: i64) {
    sandbox.wait_for_count("outbox.inbox", count);
    let stored =
        "SELECT convert_from(substr(payload, 1, 10), 'UTF8')::bigint FROM outbox.inbox ORDER BY id";
    assert_eq!(sandbox.column(stored), json!(Vec::from_iter(1..=count)));
}

/// Makes each try to store fail, and counts them in the sequence `tries`.
pub const REFUSE_TO_STORE: &str = "CREATE SEQUENCE tries;
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM nextval(''tries''); RAISE ''refused''; END';
    CREATE TRIGGER refuse BEFORE INSERT ON outbox.inbox EXECUTE FUNCTION refuse()";

#[test]
fn order_holds_through_failed_stores_a_lost_database_the_doctor_and_a_pause() {
    for mishap in ["failed stores", "lost database", "doctor", "pause"] {
        let sandbox = ticking();
        let (link, client) = (Proxy::to(&sandbox.database_url), sandbox.client());
        let relay = sandbox.relay_with(&[("DATABASE_URL", &link.url)]);
        // These raise the prefetch to 64.
        for n in 1..=40 {
            publish_tick(&client, n, "k");
            sandbox.wait_for_count("outbox.inbox", n);
        }
        let mut lock = sandbox.hold("BEGIN; LOCK outbox.inbox IN EXCLUSIVE MODE");
        (41..=99).for_each(|n| publish_tick(&client, n, "k"));
        wait_until("the relay to have all", || {
            client.depth("outbox.clock") == 0
        });
        let wait_for_requeue = || wait_until("the requeue", || client.depth("outbox.clock") >= 59);
        let _relay = match mishap {
            "failed stores" => {
                lock.batch_execute(&format!("{REFUSE_TO_STORE}; COMMIT"))
                    .unwrap();
                sandbox.wait_for_count("tries WHERE last_value > 2", 1);
                sandbox.run("DROP TRIGGER refuse ON outbox.inbox");
                relay
            }
            "lost database" => {
                link.cut();
                relay.wait_for_log("duty=\"lease\"");
                let queues = format!("queues/{}", sandbox.host.name);
                wait_until("its sign of life", || {
                    let queues = sandbox.host.manage("GET", &queues, json!({}));
                    queues.to_string().contains("outbox.clock:alive")
                });
                drop(lock);
                link.mend();
                relay
            }
            "doctor" => {
                drop((relay, lock));
                wait_for_requeue();
                let report = sandbox.command(&["doctor"]).output().unwrap().stdout;
                assert!(String::from_utf8_lossy(&report).contains("this user may use them"));
                sandbox.relay()
            }
            _ => {
                drop((relay, lock));
                wait_for_requeue();
                let mut lock = sandbox.hold("BEGIN; LOCK outbox.inbox IN EXCLUSIVE MODE");
                let paused = sandbox.relay_with(&[("OUTBOX_MAX_INBOX", "5")]);
                wait_until("it to take some", || client.depth("outbox.clock") < 59);
                drop(paused);
                lock.batch_execute("COMMIT").unwrap();
                sandbox.relay()
            }
        };
        assert_stored_in_order(&sandbox, 99);
    }
}

#[test]
fn intake_waits_for_a_predecessor_that_cancelled_and_still_holds_deliveries() {
    let sandbox = ticking();
    sandbox.relay().stop();
    let (client, frozen) = (sandbox.client(), sandbox.client());
    (1..=6).for_each(|n| publish_tick(&client, n, "k"));
    block_on(async {
        let channel = &frozen.channel;
        channel.basic_qos(3, BasicQosOptions::default()).await?;
        let (queue, options) = ("outbox.clock".into(), Default::default());
        let consume = channel.basic_consume(queue, "old".into(), options, FieldTable::default());
        let mut deliveries = consume.await?;
        assert_eq!(deliveries.by_ref().take(3).count().await, 3);
        channel.basic_cancel("old".into(), Default::default()).await
    })
    .unwrap();
    sandbox.run("UPDATE outbox.lease SET owner = outbox.database_identity(), owned_at = now()");
    let relay = sandbox.relay();
    wait_until("the relay to act or to wait", || {
        sandbox.count("outbox.inbox") > 0 || relay.log().contains("intake waits")
    });
    block_on(frozen.channel.close(200, "".into())).unwrap();
    assert_stored_in_order(&sandbox, 6);
}

#[test]
fn stops_under_a_backlog_keep_its_order_also_while_the_database_stalls() {
    let sandbox = ticking();
    sandbox.relay().stop();
    let client = sandbox.client();
    client.publish_numbers("outbox.clock", 1..=12_000, 10);
    for stalls in [false, true, false] {
        let before = sandbox.count("outbox.inbox");
        let mut relay = sandbox.relay();
        wait_until("progress", || {
            sandbox.count("outbox.inbox") >= 12_000.min(before + 1500)
        });
        let _lock = stalls.then(|| sandbox.hold("BEGIN; LOCK outbox.inbox IN EXCLUSIVE MODE"));
        relay.stop();
    }
    let _relay = sandbox.relay();
    assert_stored_in_order(&sandbox, 12_000);
}

#[test]
fn after_a_crash_the_prefetch_falls_under_large_messages_and_for_a_pause() {
    for (size, settings, count, stored, prefetch) in [
        (4 << 20, &[][..], 50, 50, 16),
        (400_000, &[("OUTBOX_MAX_INBOX", "1")], 60, 40, 1),
    ] {
        let sandbox = ticking();
        sandbox.relay().stop();
        deliver_ticks(&sandbox, 1, "NULL");
        sandbox
            .client()
            .publish_numbers("outbox.clock", 2..=count, size);
        sandbox.run("UPDATE outbox.lease SET most_requeued = 39");
        let mut relay = sandbox.relay_with(settings);
        sandbox.wait_for_count(&format!("outbox.lease WHERE most_requeued = {prefetch}"), 1);
        wait_until("intake", || sandbox.count("outbox.inbox") >= stored);
        relay.stop();
        assert!(!relay.log().contains("trying again"), "{}", relay.log());
        let _relay = sandbox.relay();
        assert_stored_in_order(&sandbox, count);
    }
}

#[test]
fn after_a_clean_stop_the_next_relay_may_start_with_a_low_prefetch() {
    let sandbox = ticking();
    let mut relay = sandbox.relay();
    sandbox
        .client()
        .publish_numbers("outbox.clock", 1..=100, 10);
    assert_stored_in_order(&sandbox, 100);
    sandbox.wait_for_count("outbox.lease WHERE most_requeued >= 16", 1);
    relay.stop();
    assert_eq!(sandbox.value("SELECT most_requeued FROM outbox.lease"), 0);
}

#[test]
fn once_a_crashs_backlog_is_stored_a_large_message_lowers_the_prefetch_at_once() {
    let sandbox = ticking();
    sandbox.relay().stop();
    let client = sandbox.client();
    client.publish_numbers("outbox.clock", 1..=1000, 10);
    sandbox.run("UPDATE outbox.lease SET most_requeued = 1000");
    let _relay = sandbox.relay();
    sandbox.wait_for_count("outbox.inbox", 1000);
    client.publish_numbers("outbox.clock", 1001..=1001, 4 << 20);
    outbox_dev::wait_up_to(Duration::from_secs(30), "a lower prefetch", || {
        (sandbox.count("outbox.lease WHERE most_requeued < 1000") == 1).then_some(())
    });
    assert_stored_in_order(&sandbox, 1001);
}
