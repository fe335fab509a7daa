//! Withdrawing delayed messages.

use std::{collections::BTreeSet, thread, time::Duration};

use diesel::{Connection, PgConnection, connection::SimpleConnection};
use outbox_dev::{Sandbox, WAITING_FOR_A_LOCK, on_each_transport};
use outbox_lib::Error;
use serde_json::json;

use crate::{ticking, wait_until_sent};

on_each_transport!(a_message_is_delivered_unless_a_withdrawal_that_came_in_time_has_committed);

const AS_EVENT: &str = "'tick', ''";
const AS_OWN_COMMAND: &str = "'clock', '', 'outbox.commands'";

fn delay(message: &str, id: &str, time: &str) -> String {
    format!(
        "SELECT outbox.enqueue({message}, message_id => {id},
         deliver_at => clock_timestamp() + interval '{time}')"
    )
}

/// Races 50 messages at a time, and returns the ids of those that it has withdrawn for good.
fn race(conn: &mut PgConnection, ids: std::ops::Range<u64>, seed: u64) -> Vec<u64> {
    let (mut random, mut withdrawn) = (fastrand::Rng::with_seed(seed), Vec::new());
    for first in ids.step_by(50) {
        let message = [AS_EVENT, AS_EVENT, AS_OWN_COMMAND][random.usize(..3)];
        let enqueue = delay(message, "n::text", "60 ms");
        let ids = format!("generate_series({first}, {}) n", first + 49);
        conn.batch_execute(&format!("{enqueue} FROM {ids}"))
            .unwrap();
        // These sleeps place the transaction before, across or after the due time.
        thread::sleep(Duration::from_millis(random.u64(..70)));
        let committed = conn.transaction(|conn| {
            let mut in_time = Vec::new();
            for id in first..first + 50 {
                in_time.extend(outbox_lib::withdraw(conn, &id.to_string())?.then_some(id));
            }
            thread::sleep(Duration::from_millis(random.u64(..70)));
            if random.bool() {
                Ok(in_time)
            } else {
                Err(Error::NotFound)
            }
        });
        match committed {
            Err(Error::NotFound) => {}
            committed => withdrawn.extend(committed.unwrap()),
        }
    }
    withdrawn
}

fn a_message_is_delivered_unless_a_withdrawal_that_came_in_time_has_committed() {
    let sandbox = &ticking();
    let _relay = sandbox.relay();
    let withdrawn: BTreeSet<u64> = thread::scope(|scope| {
        let racer =
            |n| scope.spawn(move || race(&mut sandbox.connect(), n * 2500..(n + 1) * 2500, n));
        let racers = [0, 1, 2, 3].map(racer);
        racers
            .into_iter()
            .flat_map(|racer| racer.join().unwrap())
            .collect()
    });
    wait_until_sent(sandbox);
    let expected = Vec::from_iter((0..10_000).filter(|id| !withdrawn.contains(id)));
    sandbox.wait_for_count("outbox.inbox", expected.len() as i64);
    let delivered = sandbox.column("SELECT message_id::bigint FROM outbox.inbox ORDER BY 1");
    assert!(delivered == json!(expected));
    println!("{} were withdrawn", withdrawn.len());
    assert!(!withdrawn.is_empty());
    sandbox.wait_for_count("outbox.delayed", 0);
}

fn withdraw(sandbox: &Sandbox, id: &str) -> bool {
    outbox_lib::withdraw(&mut sandbox.connect(), id).unwrap()
}

#[test]
fn an_open_withdrawal_holds_up_nothing_else_and_its_rollback_delivers_the_message() {
    let sandbox = ticking();
    sandbox.run(&delay(AS_EVENT, "'held'", "100 ms"));
    let mut open = sandbox.hold("BEGIN; SELECT outbox.withdraw('held')");
    let _relay = sandbox.relay();
    sandbox.run(&delay(AS_EVENT, "'other'", "100 ms"));
    sandbox.wait_for_count("outbox.inbox WHERE message_id = 'other'", 1);
    assert_eq!(sandbox.count("outbox.inbox"), 1);
    open.batch_execute("ROLLBACK").unwrap();
    // The relay reads from the start only once a minute.
    outbox_dev::wait_up_to(Duration::from_secs(30), "the message", || {
        (sandbox.count("outbox.inbox") == 2).then_some(())
    });
    assert!(!withdraw(&sandbox, "held"));
}

#[test]
fn a_withdrawal_that_waits_for_a_rescheduling_takes_the_new_message() {
    let sandbox = ticking();
    let enqueue = delay(AS_EVENT, "'r'", "1 day");
    sandbox.run(&enqueue);
    let mut moving = sandbox.hold(&format!("BEGIN; SELECT outbox.withdraw('r'); {enqueue}"));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| withdraw(&sandbox, "r"));
        sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
        moving.batch_execute("COMMIT").unwrap();
        assert!(waiting.join().unwrap());
    });
    assert_eq!(sandbox.count("outbox.message"), 0);
}

#[test]
fn withdrawing_and_enqueueing_again_reschedules_and_status_counts_it_apart() {
    let sandbox = ticking();
    let counts = || {
        let status = sandbox.cli_json(&["status"]);
        json!([status["scheduled"], status["pending"], status["inbox"]])
    };
    let messages = [(AS_EVENT, "event"), (AS_OWN_COMMAND, "command")];
    for (message, id) in messages {
        sandbox.run(&delay(message, &format!("'{id}'"), "1 day"));
    }
    assert_eq!(counts(), json!([2, 0, 0]));
    for (message, id) in messages {
        assert_eq!(
            [id, id, "unknown"].map(|id| withdraw(&sandbox, id)),
            [true, false, false]
        );
        sandbox.run(&delay(message, &format!("'{id}'"), "0"));
        assert!(!withdraw(&sandbox, id), "it is no longer delayed");
    }
    assert_eq!(counts(), json!([0, 1, 1]));
}
