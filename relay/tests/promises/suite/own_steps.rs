//! The steps that an orchestrator runs itself: external ones, and local ones that commit with their
//! saga's move.

use std::sync::{Mutex, mpsc};

use outbox_dev::{
    Sandbox,
    drivers::{Conn, DefineEachOnAny, DefineOnAny, HooksOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Answer, Failure,
    saga::{Resolution, State, Why},
};
use serde_json::json;

use super::steps::{DAY, PATIENCE, named};
use crate::start;

on_each_driver!(
    an_external_step_keeps_its_key_and_is_undone_if_it_was_only_tried,
    a_local_step_that_is_cancelled_while_it_runs_commits_nothing_and_is_not_undone,
    local_steps_that_fail_or_end_their_transaction_are_never_undone_on_a_guess,
);

fn with_effects() -> Sandbox {
    let sandbox = Sandbox::new("orders");
    sandbox.run(
        "CREATE TABLE effects (seq serial, what text);
         UPDATE outbox.service SET retry_base = '10 milliseconds'",
    );
    sandbox
}

fn note(what: &'static str) -> impl Fn(&mut Conn, &Vec<i64>) -> Result<(), Failure> {
    move |conn, _| Ok(conn.run(&format!("INSERT INTO effects (what) VALUES ('{what}')"))?)
}

fn effects(sandbox: &Sandbox) -> serde_json::Value {
    sandbox.column("SELECT what FROM effects ORDER BY seq")
}

fn an_external_step_keeps_its_key_and_is_undone_if_it_was_only_tried() {
    let sandbox = with_effects();
    let ((called, calls), (undone, undos)) = (mpsc::channel(), mpsc::channel());
    let saga = named().for_each("cards", Vec::clone, |each| {
        each.external_any("charge", move |all, n, cx| {
            called
                .send((all.len(), *n, cx.idempotency_key().to_owned()))
                .unwrap();
            match (n, cx.attempt()) {
                (1, 1) => Err("the provider is down".into()),
                (1, _) => Ok(Answer::Now(100)),
                _ => Ok(Answer::Deferred),
            }
        })
        .on_reply(|n, reply| *n = reply)
        .undo_external_any(move |_, n, cx| Ok(undone.send((*n, cx.undone_key().unwrap()))?))
    });
    let saga = saga.at_once(1).finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.conn();
    let id = saga.start_on(conn, 1, &vec![1, 2, 3, 4]).unwrap();
    let key = |item: usize| format!("saga:{id}:cards[{item}].charge:do:0");
    let next_call = || calls.recv_timeout(PATIENCE).unwrap();
    assert_eq!(
        [(); 3].map(|()| next_call()),
        [(4, 1, key(0)), (4, 1, key(0)), (4, 2, key(1))]
    );
    assert!(conn.reply(&key(1), &200).unwrap());
    assert_eq!(next_call(), (4, 3, key(2)));
    saga.cancel_on(conn, 1).unwrap();
    assert_eq!(
        saga.wait_on(&sandbox.any_pool(), 1, PATIENCE)
            .unwrap()
            .state,
        State::Compensated
    );
    assert_eq!(
        Vec::from_iter(undos.try_iter()),
        [(3, key(2)), (200, key(1)), (100, key(0))]
    );
}

fn a_local_step_that_is_cancelled_while_it_runs_commits_nothing_and_is_not_undone() {
    let sandbox = with_effects();
    let ((ran, has_run), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
    let may_go_on = Mutex::new(may_go_on);
    let saga = named()
        .local_any("a", note("a"))
        .undo_local_any(note("undo a"));
    let saga = saga.local_any("b", move |conn, data| {
        note("b")(conn, data)?;
        let _ = (ran.send(()), may_go_on.lock().unwrap().recv());
        Ok(())
    });
    let saga = saga.undo_local_any(note("undo b")).finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &vec![]).unwrap();
    has_run.recv().unwrap();
    saga.cancel_on(conn, 1).unwrap();
    drop(go_on);
    assert_eq!(
        saga.wait_on(&sandbox.any_pool(), 1, PATIENCE)
            .unwrap()
            .state,
        State::Compensated
    );
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(effects(&sandbox), json!(["a", "undo a"]));
}

fn local_steps_that_fail_or_end_their_transaction_are_never_undone_on_a_guess() {
    super::vary_the_transport();
    let sandbox = with_effects();
    let saga = named().local_any("a", |conn, data| {
        note("a")(conn, data)?;
        match data[0] {
            1 => Err(Failure::never("it is broken")),
            _ => Ok(conn.run("COMMIT")?),
        }
    });
    let saga = saga.undo_local_any(note("undo a")).retries(1).finish();
    let (_worker, _relay) = (start(sandbox.worker().saga(&saga)), sandbox.relay());
    let (conn, pool) = (&mut sandbox.conn(), &sandbox.any_pool());
    saga.start_on(conn, 1, &vec![1]).unwrap();
    assert_eq!(
        saga.wait_on(pool, 1, PATIENCE).unwrap().why,
        Some(Why::GaveUp { step: "a".into() })
    );
    assert_eq!(
        (sandbox.count_in_history("'failed'"), effects(&sandbox)),
        (2, json!([]))
    );

    saga.start_on(conn, 2, &vec![2]).unwrap();
    assert_eq!(saga.wait_on(pool, 2, PATIENCE).unwrap().state, State::Stuck);
    saga.resolve_on(conn, 2, Resolution::Ok(None)).unwrap();
    assert_eq!(
        saga.wait_on(pool, 2, PATIENCE).unwrap().state,
        State::Completed
    );
    assert_eq!(effects(&sandbox), json!(["a"]));
}

#[test]
fn local_steps_write_one_row_of_history_each_and_a_failing_hook_leaves_them_done() {
    let sandbox = with_effects();
    sandbox.run("UPDATE outbox.service SET max_attempts = 1");
    let saga = named()
        .local_any("a", note("a"))
        .local_any("b", note("b"))
        .local_any("c", note("c"));
    let saga = saga.on_completed_any(|conn, _| conn.run("SELECT FROM mended"));
    let _worker = start(sandbox.worker().saga(&saga));
    let (conn, pool) = (&mut sandbox.conn(), &sandbox.any_pool());
    saga.start_on(conn, 1, &vec![]).unwrap();
    assert_eq!(saga.wait_on(pool, 1, PATIENCE).unwrap().state, State::Stuck);
    let rows = [
        "saga_history WHERE event <> 'stuck'",
        "barrier",
        "saga_call",
    ];
    assert_eq!(
        rows.map(|table| sandbox.count(&format!("outbox.{table}"))),
        [4, 0, 0]
    );
    sandbox.run("CREATE TABLE mended ()");
    saga.retry_on(conn, 1).unwrap();
    assert_eq!(
        saga.wait_on(pool, 1, PATIENCE).unwrap().state,
        State::Completed
    );
    assert_eq!(effects(&sandbox), json!(["a", "b", "c"]));
}

#[test]
fn a_local_step_waits_in_line_for_a_lock() {
    let sandbox = with_effects();
    let saga = named()
        .local_any("take", |conn, _| Ok(conn.lock("the till")?))
        .lock_wait(DAY)
        .timeout(2 * DAY);
    let saga = saga.wait_for::<crate::Tick>("go").finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.conn();
    for key in 0..3 {
        saga.start_on(conn, key, &vec![]).unwrap();
        sandbox.wait_for_count("outbox.lock", 1);
        sandbox.wait_for_count("outbox.inbox WHERE waits_for IS NOT NULL", key);
    }
    for key in 0..3 {
        sandbox.wait_for_count(
            &format!("outbox.saga WHERE step = 'go' AND key = '{key}'"),
            1,
        );
        saga.signal_on(conn, key, &crate::Tick(1)).unwrap();
    }
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 3);
    assert_eq!(sandbox.count("outbox.lock"), 0);
}
