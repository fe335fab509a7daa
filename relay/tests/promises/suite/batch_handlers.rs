//! Handlers that take many messages in one transaction.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use outbox_dev::{
    Sandbox, WAITING_FOR_A_LOCK,
    drivers::{AnyWorker, Conn},
    on_each_driver, wait_until,
};
use outbox_lib::{Context, Done, Failure, Next, Worker};
use serde_json::json;

use crate::{Tick, deliver_ticks, recorded, start, ticking};

on_each_driver!(each_keys_messages_take_effect_once_and_in_order);
on_each_driver!(
    in_turn: only_the_message_at_fault_uses_attempts,
    a_batch_that_hangs_is_split_until_the_slow_message_is_alone,
    a_batch_that_ends_its_own_transaction_never_runs_again,
    messages_with_different_contexts_never_share_a_transaction,
    a_limit_counts_a_keys_later_messages_too,
    a_batch_whose_claim_has_passed_on_changes_nothing,
    a_slow_batch_holds_up_no_other_name_and_a_stop_hands_back_the_rest,
);

fn numbers(ticks: &[Tick]) -> Vec<i64> {
    Vec::from_iter(ticks.iter().map(|tick| tick.0))
}

fn record_all(conn: &mut Conn, ticks: Vec<Tick>, _: &[&Context]) -> Result<(), Failure> {
    let numbers = numbers(&ticks);
    Ok(conn.run(&format!(
        "INSERT INTO ticks (n) SELECT unnest(ARRAY{numbers:?})"
    ))?)
}

fn batches_of(sandbox: &Sandbox) -> i64 {
    sandbox.count("(SELECT DISTINCT xmin::text FROM ticks) transactions")
}

fn out_of_order(sandbox: &Sandbox, keys: i64) -> i64 {
    sandbox.count(&format!(
        "(SELECT n - lag(n) OVER (PARTITION BY n % {keys} ORDER BY seq) AS gap FROM ticks) t
         WHERE gap <> {keys}"
    ))
}

fn each_keys_messages_take_effect_once_and_in_order() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 3000, "n % 3");
    let worker = || {
        sandbox
            .worker()
            .event_batch(100, |conn, ticks: Vec<Tick>, contexts| {
                assert!(ticks.len() <= 100);
                for (tick, cx) in ticks.iter().zip(contexts) {
                    assert_eq!(cx.ordering_key(), Some(&*(tick.0 % 3).to_string()));
                    assert_eq!(cx.idempotency_key(), format!("s:tick:{}", cx.message_id()));
                }
                record_all(conn, ticks, contexts)
            })
    };
    let _workers = [start(worker()), start(worker().concurrency(2))];
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(sandbox.count("ticks"), 3000);
    assert_eq!(out_of_order(&sandbox, 3), 0);
    assert!(batches_of(&sandbox) < 100);
}

fn only_the_message_at_fault_uses_attempts() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 600, "CASE WHEN n > 300 THEN n % 2 END");
    sandbox.run("UPDATE outbox.inbox SET payload = 'no number' WHERE payload = '7'");
    let worker = sandbox
        .worker()
        .event_batch(64, |conn, ticks: Vec<Tick>, contexts| {
            let numbers = numbers(&ticks);
            let is_at_fault = |n: &i64| [100, 200, 500].contains(n);
            let mut tries = numbers.iter().zip(contexts);
            assert!(tries.all(|(n, cx)| is_at_fault(n) || cx.attempt() == 1));
            record_all(conn, ticks, contexts)?;
            assert!(!numbers.contains(&200));
            if numbers.iter().any(is_at_fault) {
                Err("no".into())
            } else {
                Ok(())
            }
        });
    let _worker = start(worker.max_attempts(2).retry_base(Duration::from_millis(1)));
    sandbox.wait_for_count("outbox.dead_letter WHERE attempts = 2", 4);
    // The 50 even numbers after 500 wait behind it.
    sandbox.wait_for_count("outbox.inbox", 4 + 50);
    assert_eq!(
        sandbox.column("SELECT encode(payload, 'escape') FROM outbox.dead_letter ORDER BY 1"),
        json!(["100", "200", "500", "no number"])
    );
    assert_eq!(sandbox.count("(SELECT DISTINCT n FROM ticks) t"), 546);
    assert_eq!(sandbox.count("ticks"), 546);
    assert!(batches_of(&sandbox) < 100);
}

fn a_batch_that_hangs_is_split_until_the_slow_message_is_alone() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 4, "NULL");
    let _lock = sandbox.hold("SELECT pg_advisory_lock(2)");
    let worker = sandbox
        .worker()
        .event_batch(4, |conn, ticks: Vec<Tick>, contexts| {
            for Tick(n) in &ticks {
                conn.run(&format!(
                    "SET LOCAL lock_timeout = '3s'; SELECT pg_advisory_xact_lock({n})"
                ))?;
            }
            record_all(conn, ticks, contexts)
        });
    let _worker = start(worker.timeout(Duration::from_secs(1)).max_attempts(1));
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(recorded(&sandbox), json!([1, 3, 4]));
    assert_eq!(sandbox.count("outbox.dead_letter WHERE payload = '2'"), 1);
}

fn a_batch_that_ends_its_own_transaction_never_runs_again() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 9, "'k'");
    let worker = sandbox
        .worker()
        .event_batch(10, |conn, ticks: Vec<Tick>, contexts| {
            let commits = numbers(&ticks) == [4, 5, 6, 7];
            record_all(conn, ticks, contexts)?;
            Ok(conn.run(if commits { "COMMIT" } else { "SELECT" })?)
        });
    let _worker = start(worker);
    for n in 4..=7 {
        sandbox.wait_for_count(&format!("outbox.dead_letter WHERE payload = '{n}'"), 1);
        sandbox.run("SELECT outbox.close_dead_letter(id, replay => false) FROM outbox.dead_letter");
    }
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(recorded(&sandbox), json!(Vec::from_iter(1..=9)));
}

/// Runs of ten ticks have the same `tenant`.
fn deliver_tenants(sandbox: &Sandbox, is_context: bool) {
    deliver_ticks(sandbox, 200, "CASE WHEN n > 100 THEN 'k' END");
    sandbox.run(&format!(
        "UPDATE outbox.inbox SET headers = jsonb_strip_nulls(jsonb_build_object('tenant',
         id / 10 % 3, 'outbox-context', CASE WHEN {is_context} THEN 'tenant' END))"
    ));
}

fn messages_with_different_contexts_never_share_a_transaction() {
    let sandbox = ticking();
    deliver_tenants(&sandbox, true);
    let _worker = start(
        sandbox
            .worker()
            .event_batch(50, |conn, ticks: Vec<Tick>, contexts| {
                let numbers = numbers(&ticks);
                conn.run(&format!(
                    "SELECT outbox.enqueue('tock', n::text) FROM unnest(ARRAY{numbers:?}) n"
                ))?;
                record_all(conn, ticks, contexts)
            }),
    );
    sandbox.wait_for_count("outbox.inbox", 0);
    let right = "outbox.message
        WHERE (headers ->> 'tenant')::int = encode(payload, 'escape')::int / 10 % 3";
    assert_eq!(sandbox.count(right), 200);
    assert!(batches_of(&sandbox) < 50);
}

#[test]
fn what_middleware_reads_from_a_batchs_first_message_holds_for_all() {
    let sandbox = ticking();
    deliver_tenants(&sandbox, false);
    sandbox.run(
        "ALTER TABLE ticks ADD tenant int,
         ALTER tenant SET DEFAULT current_setting('app.tenant')::int",
    );
    let as_tenant = |mut next: Next<'_>, cx: &Context| -> Result<Done, Failure> {
        let set = format!("SET LOCAL app.tenant = {}", cx.header("tenant").unwrap());
        Conn::from(next.connection().unwrap()).run(&set)?;
        next.run()
    };
    let worker = AnyWorker::from(Worker::new(sandbox.pool()).middleware(as_tenant));
    let _worker = start(worker.event_batch(50, record_all));
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(sandbox.count("ticks WHERE tenant = n / 10 % 3"), 200);
    assert!(batches_of(&sandbox) < 50);
}

fn a_limit_counts_a_keys_later_messages_too() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 20, "'k'");
    let followers = "outbox.followers('{1}', 'tick', 5)";
    assert_eq!(sandbox.count(followers), 5);
    sandbox.run("SELECT outbox.set_limit('tick', concurrency => 1)");
    let _worker = start(sandbox.worker().event_batch(10, record_all));
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(batches_of(&sandbox), 20);
}

fn a_batch_whose_claim_has_passed_on_changes_nothing() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 5, "NULL");
    let lock = sandbox.hold("SELECT pg_advisory_lock(1)");
    let _worker = start(sandbox.worker().event_batch(5, |conn, ticks, contexts| {
        conn.run("SELECT pg_advisory_xact_lock(1)")?;
        record_all(conn, ticks, contexts)
    }));
    sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
    sandbox
        .run("UPDATE outbox.inbox SET claim = gen_random_uuid(), run_at = 'infinity' WHERE id = 3");
    drop(lock);
    sandbox.wait_for_count("outbox.inbox", 1);
    assert_eq!(recorded(&sandbox), json!([1, 2, 4, 5]));
}

fn a_slow_batch_holds_up_no_other_name_and_a_stop_hands_back_the_rest() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 500, "NULL");
    let (lock, sizes) = (
        sandbox.hold("SELECT pg_advisory_lock(1)"),
        Arc::new(Mutex::new(vec![])),
    );
    let seen = sizes.clone();
    let worker = sandbox
        .worker()
        .event_batch(100, move |conn, ticks: Vec<Tick>, contexts| {
            seen.lock().unwrap().push(ticks.len());
            if seen.lock().unwrap().len() == 2 {
                conn.run("SELECT pg_advisory_xact_lock(1)")?;
            }
            record_all(conn, ticks, contexts)
        });
    let mut worker = start(worker.event(|_, _: crate::everyday::Placed, _| Ok(())));
    sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
    sandbox.run(
        "SELECT outbox.receive('s', NULL, 'order.placed', '', '', NULL, NULL, NULL, NULL, '1')",
    );
    sandbox.wait_for_count("outbox.inbox WHERE name = 'order.placed'", 0);
    assert!(!worker.stop(Duration::from_millis(1)));
    sandbox.wait_for_count("outbox.inbox WHERE claim IS NOT NULL", 100);
    drop(lock);
    wait_until("the batch to commit", || sandbox.count("ticks") == 200);
    assert_eq!(
        sandbox.count("outbox.inbox WHERE claim IS NULL AND attempts = 0"),
        300
    );
    assert_eq!(*sizes.lock().unwrap(), [100, 100]);
}

#[test]
fn a_batch_listener_takes_a_pattern_and_mistakes_are_named() {
    let sandbox = ticking();
    let error = |worker: Worker| worker.start().unwrap_err().to_string();
    let worker = || Worker::new(sandbox.pool());
    let nothing = |_: &mut _, _: Vec<Tick>, _: &[&Context]| Ok(());
    assert!(error(worker().event_batch(0, nothing)).contains("give one from 1 to 10000"));
    let both = worker().listener_batch("l", 5, nothing);
    let both = both.listener("l", |_, _: crate::everyday::Placed, _| Ok(()));
    assert!(error(both).contains("has a batch handler and another"));

    let _worker = start(worker().listener_batch(
        "search",
        10,
        |conn, events: Vec<crate::everyday::AnyOrderEvent>, contexts| {
            let names = contexts.iter().map(|cx| cx.name());
            let ticks = events
                .iter()
                .zip(names)
                .map(|(event, name)| Tick(event.0 * name.len() as i64));
            record_all(&mut conn.into(), ticks.collect(), contexts)
        },
    ));
    sandbox.run(
        "SELECT outbox.receive_all(ARRAY(
            SELECT ('s', NULL, name, 'outbox.events', name, 'k', NULL, NULL, NULL, '10')::outbox.delivery
            FROM unnest('{order.a,order.bb,order.ccc}'::text[]) name), NULL, NULL)",
    );
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(recorded(&sandbox), json!([70, 80, 90]));
    assert_eq!(batches_of(&sandbox), 2);
}

#[test]
fn middleware_that_checks_a_property_decides_for_each_message() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 10, "NULL");
    sandbox
        .run("UPDATE outbox.inbox SET properties = jsonb_build_object('user_id', (id = 1)::text)");
    let worker = Worker::new(sandbox.pool()).middleware(|next, cx| match cx.property("user_id") {
        Some(user) if user == "true" => next.run(),
        _ => Err(Failure::never("who is that")),
    });
    let _worker = start(AnyWorker::from(worker).event_batch(10, record_all));
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(recorded(&sandbox), json!([1]));
}
