//! Two databases with one service name, as a staging clone of production has.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use lapin::BasicProperties;
use outbox_dev::{
    Sandbox,
    process::{Folder, Signal, output},
    proxy::Proxy,
    servers::postgres_program,
    wait_until,
};
use outbox_lib::Saga;

use crate::{publish_tick, requeues::REFUSE_TO_STORE, send, silence::Watched, ticking};

/// A copy of the database, on the same broker.
fn clone_of(original: &Sandbox) -> Sandbox {
    let (clone, folder) = (original.neighbour(&original.service), Folder::create());
    let dump = folder.path().join("dump");
    output(
        postgres_program("pg_dump")
            .args(["--format=custom", &original.database_url, "--file"])
            .arg(&dump),
    );
    clone.run("DROP SCHEMA outbox CASCADE");
    output(
        postgres_program("pg_restore")
            .args(["--exit-on-error", "--dbname", &clone.database_url])
            .arg(&dump),
    );
    clone
}

fn says_the_name_is_in_use(sandbox: &Sandbox) -> bool {
    sandbox
        .cli(&["status"])
        .contains("Another consumer has the service's queue")
}

#[test]
fn a_clone_waits_and_says_why_through_a_failover_and_takes_over_once_the_original_is_gone() {
    let original = ticking();
    let (active, client) = (original.relay(), original.client());
    active.wait_for_log("consuming");
    let mut standby = original.spawn_relay(&[]);
    client.queue("q");
    let tick =
        || assert!(client.publish("outbox.events", "tick", BasicProperties::default(), b"1"));

    let clone = clone_of(&original);
    send(&clone, "q", "from the clone", "");
    let nap = Saga::<i64>::named("nap").sleep("nap", Duration::from_millis(1));
    clone.with_conn(|conn| nap.start(conn, 1, &0)).unwrap();
    let newcomer = clone.spawn_relay(&[]);
    wait_until("the clone to act or to object", || {
        client.depth("q") > 0 || says_the_name_is_in_use(&clone)
    });
    assert_eq!(client.depth("q"), 0);
    newcomer.wait_for_log("another database with the same service name");
    newcomer.wait_for_log("ALERT name_in_use");
    assert!(!says_the_name_is_in_use(&original));

    active.signal(Signal::SIGKILL);
    tick();
    original.wait_for_count("outbox.inbox", 1);
    assert_eq!(
        [
            clone.count("outbox.message"),
            clone.count("outbox.inbox"),
            clone.count("outbox.saga WHERE step = 'nap'")
        ],
        [1, 0, 1]
    );

    // This is also how a restore looks.
    standby.stop();
    tick();
    assert_eq!(client.get("q").text(), "from the clone");
    clone.wait_for_count("outbox.inbox WHERE name = 'tick'", 1);
    clone.wait_for_count("outbox.saga WHERE step = 'nap'", 0);
    assert!(!says_the_name_is_in_use(&clone));

    let _returning = original.spawn_relay(&[]);
    wait_until("the original to object in its turn", || {
        says_the_name_is_in_use(&original)
    });
}

#[test]
fn a_relay_whose_intake_is_paused_still_has_its_name() {
    let original = ticking();
    let clone = clone_of(&original);
    let (_relay, client) = (
        original.relay_with(&[("OUTBOX_MAX_INBOX", "5")]),
        original.client(),
    );
    wait_until("intake to pause", || {
        client.publish("outbox.events", "tick", BasicProperties::default(), b"1")
            && client.depth("outbox.clock") > 20
    });
    let _newcomer = clone.spawn_relay(&[]);
    wait_until("the clone to act or to object", || {
        clone.count("outbox.inbox") > 0 || says_the_name_is_in_use(&clone)
    });
    assert_eq!(clone.count("outbox.inbox"), 0);
}

#[test]
fn a_relay_that_took_anothers_consumer_for_its_predecessors_gives_way() {
    let original = ticking();
    let clone = clone_of(&original);
    let relay = original.relay();
    relay.wait_for_log("consuming");
    clone.run("UPDATE outbox.lease SET owner = outbox.database_identity(), owned_at = now()");
    let _newcomer = clone.relay();
    outbox_dev::wait_up_to(Duration::from_secs(120), "it to give way", || {
        says_the_name_is_in_use(&clone).then_some(())
    });
    assert!(!says_the_name_is_in_use(&original));
}

#[test]
fn a_relay_that_has_lost_its_database_still_has_its_name() {
    keeps_its_name(|_, link| link.cut(), |_, link| link.mend());
}

#[test]
fn a_relay_whose_database_refuses_deliveries_still_has_its_name() {
    keeps_its_name(
        |original, _| original.run(REFUSE_TO_STORE),
        |original, _| original.run("DROP TRIGGER refuse ON outbox.inbox"),
    );
}

fn keeps_its_name(harm: fn(&Sandbox, &Proxy), mend: fn(&Sandbox, &Proxy)) {
    let original = ticking();
    let (clone, link, client) = (
        clone_of(&original),
        Proxy::to(&original.database_url),
        original.client(),
    );
    let relay = original.relay_with(&[("DATABASE_URL", &link.url)]);
    relay.wait_for_log("consuming");
    let _newcomer = clone.spawn_relay(&[]);
    wait_until("the clone to object", || says_the_name_is_in_use(&clone));
    clone.run("UPDATE outbox.lease SET rival_since = now() - interval '1 hour'");

    harm(&original, &link);
    assert!(client.publish("outbox.events", "tick", BasicProperties::default(), b"1"));
    relay.wait_for_log("trying again");
    let lost_at = clone.value("SELECT now() + interval '8 seconds'");
    clone.wait_for_count(
        &format!(
            "outbox.lease WHERE rival_seen_at > '{}'",
            lost_at.as_str().unwrap()
        ),
        1,
    );
    mend(&original, &link);
    original.wait_for_count("outbox.inbox", 1);
}

#[test]
fn a_clone_that_starts_during_the_originals_outage_waits_but_its_standby_does_not() {
    let original = ticking();
    let (clone, link) = (clone_of(&original), Proxy::to(&original.database_url));
    let relay = original.relay_with(&[("DATABASE_URL", &link.url)]);
    relay.wait_for_log("consuming");
    let mut standby = original.spawn_relay(&[]);
    standby.wait_for_log("standing by");
    standby.signal(Signal::SIGSTOP);
    link.cut();
    let queues = format!("queues/{}", original.host.name);
    wait_until("the sign of life", || {
        let queues = original.host.manage("GET", &queues, serde_json::json!({}));
        queues.to_string().contains("outbox.clock:alive")
    });

    let _newcomer = clone.spawn_relay(&[]);
    publish_tick(&original.client(), 1, "k");
    wait_until("the clone to act or to object", || {
        clone.count("outbox.inbox") > 0 || says_the_name_is_in_use(&clone)
    });
    assert_eq!(clone.count("outbox.inbox"), 0);
    // As after a failover, which gives the database another identity.
    original.run("UPDATE outbox.lease SET owner = NULL");
    standby.signal(Signal::SIGCONT);
    original.wait_for_count("outbox.inbox", 1);
    standby.stop();
}

#[test]
fn a_sign_of_life_is_declared_once_and_never_by_a_relay_that_only_publishes() {
    static DECLARED: AtomicUsize = AtomicUsize::new(0);
    for (only_publishes, expected) in [("true", 0), ("false", 1)] {
        let sandbox = ticking();
        sandbox.relay().stop();
        sandbox.run("UPDATE outbox.lease SET owner = outbox.database_identity(), owned_at = now()");
        let database = Proxy::to(&sandbox.database_url);
        let broker = Proxy::counting(&sandbox.amqp_url, b":alive", &DECLARED);
        let settings = [
            ("DATABASE_URL", database.url.as_str()),
            ("AMQP_URL", &broker.url),
            ("OUTBOX_PUBLISH_ONLY", only_publishes),
        ];
        let watched = Watched::start(&sandbox, &settings);
        database.cut();
        wait_until("the lease to fail for 3 s", || {
            watched.metrics().lines().any(|line| {
                let seconds = line
                    .split_once("\"lease\"} ")
                    .map(|(_, value)| value.parse());
                matches!(seconds, Some(Ok(3_u32..)))
            })
        });
        assert_eq!(DECLARED.load(SeqCst), expected);
    }
}
