//! Work that shares a statement or a transaction ends as it would have alone.

use std::sync::{
    Arc, RwLock,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use outbox_dev::Sandbox;
use outbox_dev::{
    drivers::{HooksOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{Error, Outgoing, Saga};
use serde_json::json;

use crate::{start, suite::sagas::Do};

on_each_driver!(
    in_turn:
    one_sagas_trouble_harms_none_that_move_with_it,
    a_bulk_enqueue_keeps_order_and_options_and_is_all_or_nothing,
    a_commit_that_fails_between_busy_handlers_fails_only_its_own_message,
    a_worker_whose_handlers_turn_slow_hands_back_what_it_has_not_begun,
);

fn one_sagas_trouble_harms_none_that_move_with_it() {
    let sandbox = Sandbox::new("orders");
    sandbox.run(
        "CREATE TABLE endings (n bigint CHECK (n <> 3));
         UPDATE outbox.service SET max_attempts = 1",
    );
    let saga = Saga::<i64>::named("trip")
        .step("a", |_| Do("a".into()))
        .on_reply(|n, _| assert_ne!(*n, 1, "a closure that panics"))
        .step("b", |_| Do("b".into()))
        .only_if(|n| *n > 5)
        .on_completed_any(|conn, n| conn.run(&format!("INSERT INTO endings VALUES ({n})")));
    let conn = &mut sandbox.conn();
    (0..40).for_each(|n| drop(saga.start_on(conn, n, &n).unwrap()));
    // Each is answered twice, and saga 2 with a reply that does not decode.
    sandbox.run(
        "SELECT outbox.post_reply(outbox.parse_call(call), 'ok', CASE key WHEN '2' THEN '{'
         ELSE '7' END::bytea)
         FROM outbox.saga_call JOIN outbox.saga ON id = saga_id, generate_series(1, 2)
             ORDER BY key::integer",
    );
    let mut busy = sandbox.conn();
    busy.run("BEGIN; SELECT FROM outbox.saga WHERE key = '6' FOR UPDATE")
        .unwrap();

    let _worker = start(sandbox.worker().slots(5).saga(&saga));
    sandbox.wait_for_count("outbox.saga WHERE step = 'b'", 33);
    busy.run("COMMIT").unwrap();
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(
        sandbox.column("SELECT n FROM endings ORDER BY n"),
        json!([0, 4, 5])
    );
    assert_eq!(
        sandbox.column("SELECT key FROM outbox.saga WHERE state = 'stuck' ORDER BY key"),
        json!(["1", "2", "3"])
    );
    assert_eq!(sandbox.count(r#"outbox.message WHERE payload = '"b"'"#), 34);
}

#[test]
fn an_event_whose_claim_has_passed_to_another_worker_is_not_marked_done() {
    let sandbox = Sandbox::new("orders");
    sandbox.run(
        "SELECT outbox.receive('', NULL, 'n', '', '', NULL, NULL, NULL, NULL, '')
         FROM generate_series(1, 2)",
    );
    let stale =
        "SELECT outbox.remove_all_from_inbox(array_agg(id), array_agg(CASE id WHEN 1 THEN claim
         ELSE gen_random_uuid() END))
        FROM outbox.claim('{n}', 2, protocol => 2)";
    assert!(
        sandbox
            .try_run(stale)
            .unwrap_err()
            .contains("claim has run out")
    );
}

#[test]
fn a_batch_of_deliveries_drops_its_duplicates_and_joins_each_keys_line() {
    let sandbox = Sandbox::new("orders");
    let deliver = |messages: &str| {
        sandbox.run(&format!(
            "SELECT outbox.receive_all(ARRAY(
                 SELECT ('s', id, 'n', '', '', key, NULL, NULL, NULL, body::bytea)::outbox.delivery
                 FROM (VALUES {messages}) m (id, key, body)), NULL, NULL)"
        ));
    };
    deliver("('1', 'a', 'a1'), ('2', NULL, 'free')");
    deliver(
        "('3', 'b', 'b1'), ('1', 'a', 'old'), ('4', 'a', 'a2'), ('3', 'b', 'again'), (NULL, 'b', \
         'b2'), ('', 'a', 'a3')",
    );
    let round = || {
        sandbox.column(
            "SELECT encode(payload, 'escape') FROM outbox.claim('{n}', 10, protocol => 2),
             outbox.complete(id, claim) ORDER BY 1",
        )
    };
    assert_eq!(
        json!([round(), round(), round(), round()]),
        json!([["a1", "b1", "free"], ["a2", "b2"], ["a3"], []])
    );
}

fn a_bulk_enqueue_keeps_order_and_options_and_is_all_or_nothing() {
    let sandbox = Sandbox::new("orders");
    let many = || {
        (0..2500).map(|n| {
            Outgoing::new("q", n.to_string())
                .ordered_by("k")
                .header("n", n)
        })
    };
    let refused = sandbox
        .conn()
        .enqueue_all(many().chain([Outgoing::new("q", "").id("")]));
    assert!(matches!(refused, Err(Error::Invalid(text)) if text.contains("message_id")));
    assert_eq!(sandbox.count("outbox.message"), 0);

    let later = Outgoing::new("q", "2500")
        .deliver_at("2100-01-01T00:00:00Z".parse().unwrap())
        .mandatory(false);
    let ids = sandbox.conn().enqueue_all(many().chain([later])).unwrap();
    assert_eq!(
        sandbox.column("SELECT message_id FROM outbox.message ORDER BY position"),
        json!(ids)
    );
    assert_eq!(
        sandbox.count(
            "outbox.message WHERE ordering_key = 'k'
             AND headers ->> 'n' = encode(payload, 'escape')"
        ),
        2500
    );
    assert_eq!(
        sandbox.count("outbox.message WHERE due = '2100-01-01 00:00Z' AND NOT mandatory"),
        1
    );
}

fn a_commit_that_fails_between_busy_handlers_fails_only_its_own_message() {
    let sandbox = crate::ticking();
    sandbox.run(
        "ALTER TABLE ticks ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED;
         UPDATE outbox.service SET max_attempts = 1;
         SELECT outbox.receive('', NULL, 'tick', '', '', NULL, NULL, NULL, NULL,
             (n - (n % 10 = 0)::integer)::text::bytea)
         FROM generate_series(1, 300) n",
    );
    let _worker = start(sandbox.worker().slots(1).event(super::record));
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(
        [
            sandbox.count("ticks"),
            sandbox.count("outbox.dead_letter WHERE error LIKE '%unique%'")
        ],
        [270, 30]
    );
    sandbox.wait_for_count(
        "pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'",
        0,
    );
}

#[test]
fn a_closure_that_hangs_holds_up_only_its_own_saga() {
    let (sandbox, gate) = (Sandbox::new("orders"), Arc::new(RwLock::new(())));
    let (closed, passing) = (gate.write().unwrap(), gate.clone());
    let saga = Saga::<i64>::named("trip").step("a", |_| Do("a".into()));
    let saga = saga
        .on_reply(move |n, _| drop((*n == 30).then(|| passing.read())))
        .finish();
    let conn = &mut sandbox.conn();
    (0..60).for_each(|n| drop(saga.start_on(conn, n, &n).unwrap()));
    sandbox
        .run("SELECT outbox.post_reply(outbox.parse_call(call), 'ok', '7') FROM outbox.saga_call");
    let _worker = start(sandbox.worker().saga(&saga));
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 59);
    drop(closed);
    sandbox.wait_in_history("'completed'", 60);
}

fn a_worker_whose_handlers_turn_slow_hands_back_what_it_has_not_begun() {
    let (sandbox, gate) = (crate::ticking(), Arc::new(RwLock::new(())));
    let (closed, passing) = (gate.write().unwrap(), gate.clone());
    sandbox.run(
        "SELECT outbox.receive('', NULL, 'tick', '', '', NULL, NULL, NULL, NULL, n::text::bytea)
         FROM generate_series(1, 600) n",
    );
    let calls = Arc::new(AtomicU32::new(1));
    let handler = move |conn: &mut outbox_dev::drivers::Conn,
                        tick: crate::Tick,
                        context: &outbox_lib::Context| {
        drop((calls.fetch_add(1, SeqCst) == 400).then(|| passing.read()));
        super::record(conn, tick, context)
    };
    let _slow = start(sandbox.worker().slots(1).event(handler.clone()));
    sandbox.wait_for_count("ticks", 399);
    let _other = start(sandbox.worker().event(handler));
    sandbox.wait_for_count("ticks", 599);
    drop(closed);
    sandbox.wait_for_count("ticks", 600);
}
