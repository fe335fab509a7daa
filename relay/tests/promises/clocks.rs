//! The database's clock jumps. libfaketime moves it, for the server alone.

use std::time::Duration;

use outbox_dev::{
    Sandbox,
    servers::{Addresses, Postgres},
};
use outbox_lib::{Saga, Worker};

use crate::{
    deliver_ticks, record, send, start,
    suite::sagas::{Do, says},
};

const YEAR: i64 = 365 * 86_400;

fn on_a_shiftable_clock() -> Option<(Postgres, Sandbox)> {
    let postgres = Postgres::start_with_shiftable_clock()?;
    let sandbox = Sandbox::on(Addresses::shared().on(&postgres), "plain");
    sandbox.run("CREATE TABLE ticks (seq bigserial, n bigint)");
    Some((postgres, sandbox))
}

fn nap(name: &str, length: Duration) -> Saga<i64, impl Sized + use<>> {
    Saga::<i64>::named(name)
        .sleep("wait", length)
        .on_completed(|_, _| Ok::<_, outbox_lib::Error>(()))
}

#[test]
fn a_short_jump_ahead_fires_nothing_deletes_nothing_and_leaves_nothing_waiting() {
    outbox_dev::needs_a_broker();
    let Some((postgres, sandbox)) = on_a_shiftable_clock() else {
        return;
    };
    let (_relay, client) = (sandbox.relay(), sandbox.client());
    client.queue("q");
    let steps = Saga::<Vec<i64>>::named("steps").step("a", says("a"));
    let (long, short) = (
        nap("long", Duration::from_secs(3600)),
        nap("short", Duration::from_secs(1)),
    );
    let worker = Worker::new(sandbox.pool())
        .saga(&steps)
        .saga(&long)
        .saga(&short);
    let _worker = start(worker.command(|_, _: Do, _| Ok(0)));
    let completed = "outbox.saga WHERE state = 'completed'";
    sandbox
        .with_conn(|conn| steps.start(conn, 1, &vec![]))
        .unwrap();
    sandbox.with_conn(|conn| long.start(conn, 1, &1)).unwrap();
    send(&sandbox, "q", "tomorrow", ", deliver_at => now() + '1 day'");
    sandbox.wait_for_count(completed, 1);

    postgres.shift_clock(YEAR);
    sandbox.wait_for_trouble("clock_jumped", "ahead");
    send(&sandbox, "q", "during the jump", "");
    assert_eq!(client.get("q").text(), "during the jump");
    deliver_ticks(&sandbox, 2, "'k'");
    sandbox.with_conn(|conn| short.start(conn, 1, &1)).unwrap();
    // Retention has had a turn by then.
    sandbox.wait_for_count(
        "outbox.failure WHERE seen_at > since + interval '6 seconds'",
        1,
    );
    postgres.shift_clock(0);

    let _ticks = start(Worker::new(sandbox.pool()).event(record));
    sandbox.wait_for_count("ticks", 2);
    sandbox
        .with_conn(|conn| steps.start(conn, 2, &vec![]))
        .unwrap();
    sandbox.wait_for_count(completed, 3);
    assert_eq!(
        sandbox.count("outbox.saga WHERE name = 'long' AND state = 'running'"),
        1
    );
    assert_eq!((sandbox.count("outbox.barrier"), client.depth("q")), (2, 0));
}

#[test]
fn a_barrier_horizon_from_a_wrong_clock_is_put_right() {
    let sandbox = Sandbox::new("plain");
    sandbox.run("UPDATE outbox.service SET barrier_horizon = now() + '9 months'");
    let _relay = sandbox.relay();
    sandbox.wait_for_count(
        "outbox.service WHERE barrier_horizon BETWEEN now() - interval '1 minute' AND now()",
        1,
    );
}

#[test]
fn after_a_step_back_a_delayed_message_waits_and_a_standby_takes_over() {
    outbox_dev::needs_a_broker();
    let Some((postgres, sandbox)) = on_a_shiftable_clock() else {
        return;
    };
    let (active, client) = (sandbox.relay(), sandbox.client());
    client.queue("q");
    send(
        &sandbox,
        "q",
        "soon",
        ", deliver_at => clock_timestamp() + '100 ms'",
    );
    assert_eq!(client.get("q").text(), "soon");
    postgres.shift_clock(-600);
    send(
        &sandbox,
        "q",
        "in five minutes",
        ", deliver_at => now() + '5 minutes'",
    );
    send(
        &sandbox,
        "q",
        "soon again",
        ", deliver_at => clock_timestamp() + '100 ms'",
    );
    assert_eq!(client.get("q").text(), "soon again");
    assert_eq!(sandbox.count("outbox.message WHERE due > now()"), 1);

    drop(active);
    postgres.shift_clock(-1200);
    let _standby = sandbox.relay();
    send(&sandbox, "q", "from the standby", "");
    assert_eq!(client.get("q").text(), "from the standby");
}

#[test]
fn the_repair_moves_only_what_was_set_during_the_jump_and_waits_for_a_locked_saga() {
    let Some((postgres, sandbox)) = on_a_shiftable_clock() else {
        return;
    };
    let _relay = sandbox.relay();
    let saga = nap("nap", Duration::from_secs(1));
    let _worker = start(Worker::new(sandbox.pool()).saga(&saga));
    deliver_ticks(&sandbox, 3, "NULL");
    sandbox.run("SELECT outbox.claim('{tick}', protocol => 2)");
    postgres.shift_clock(YEAR);
    sandbox.wait_for_trouble("clock_jumped", "ahead");
    sandbox.run(
        "SELECT outbox.postpone(id, claim, '1 hour') FROM outbox.inbox WHERE payload = '1';
         SELECT outbox.claim('{tick}', 2, protocol => 2)",
    );
    sandbox.with_conn(|conn| saga.start(conn, 1, &1)).unwrap();
    let mut lock = sandbox.hold("BEGIN; SELECT FROM outbox.saga FOR UPDATE");
    postgres.shift_clock(0);
    sandbox.run(
        "SELECT outbox.renew(ARRAY[id], ARRAY[claim]) FROM outbox.inbox WHERE payload = '2';
         SELECT outbox.postpone(id, claim, '1 day') FROM outbox.inbox WHERE payload = '3'",
    );
    sandbox.wait_for_count("outbox.failure WHERE name = 'repair'", 1);
    diesel::connection::SimpleConnection::batch_execute(&mut lock, "COMMIT").unwrap();
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 1);
    let hours =
        "SELECT round(extract(epoch FROM run_at - now()) / 3600) FROM outbox.inbox ORDER BY id";
    assert_eq!(sandbox.column(hours), serde_json::json!([1, 0, 24]));
}

#[test]
fn a_claim_that_ran_out_with_no_worker_looking_gets_one_chance_to_be_renewed() {
    let sandbox = Sandbox::new("plain");
    deliver_ticks(&sandbox, 1, "NULL");
    sandbox.run("SELECT outbox.claim('{tick}', protocol => 2)");
    for claims_left in [1, 0] {
        // To these rows, it is as if the clock had jumped an hour ahead.
        sandbox.run(
            "UPDATE outbox.handler SET seen_at = seen_at - interval '1 hour';
             UPDATE outbox.inbox SET run_at = run_at - interval '1 hour';
             SELECT outbox.heartbeat('{tick}'), outbox.heartbeat('{tick}')",
        );
        assert_eq!(
            sandbox.count("outbox.inbox WHERE claim IS NOT NULL"),
            claims_left
        );
    }
}
