//! What a service's own transactions do to a saga: signals, and the order of locks.

use std::{
    sync::{Mutex, mpsc},
    time::Duration,
};

use outbox_dev::{
    Sandbox, WAITING_FOR_A_LOCK,
    drivers::{Conn, HooksOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Answer, Context, Error, Failure, Message, Saga,
    saga::{Objection, State},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Tick, start};

on_each_driver!(
    in_turn:
    the_first_signal_wins_and_the_second_caller_is_told,
    a_repeated_signal_is_fine_after_its_saga_has_turned_back,
    updating_an_order_and_then_moving_its_saga_does_not_deadlock_with_the_hook,
    moving_a_saga_and_then_updating_its_order_does_not_deadlock_with_the_hook,
    a_hook_cannot_move_its_own_saga,
    a_steps_name_cannot_pass_for_its_direction,
    updating_an_order_and_then_answering_its_step_does_not_deadlock_with_the_undo,
);

const LONG: Duration = Duration::from_secs(60);

fn approval() -> Saga<i64> {
    Saga::<i64>::named("approval")
        .wait_for::<Tick>("tick")
        .on_reply(|n, tick| *n = tick.0)
        .finish()
}

fn the_first_signal_wins_and_the_second_caller_is_told() {
    let (sandbox, saga) = (Sandbox::new("orders"), approval());
    let _workers = [(); 2].map(|()| start(sandbox.worker().saga(&saga)));
    let conn = &mut sandbox.conn();
    for key in 0..150 {
        saga.start_on(conn, key, &0).unwrap();
        saga.signal_on(conn, key, &Tick(1)).unwrap();
        assert!(matches!(
            saga.signal_on(conn, key, &Tick(2)),
            Err(Error::NotAllowed {
                reason: Objection::AlreadySignalled,
                ..
            })
        ));
        saga.signal_on(conn, key, &Tick(1)).expect("a repeat");
    }
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 150);
    assert_eq!(sandbox.count("outbox.saga WHERE data = '1'"), 150);

    let from_sql = |body: &str| {
        sandbox.value(&format!(
            "SELECT outbox.signal('approval', '7', 'tick', '{body}')"
        ))
    };
    assert_eq!(
        [" 1 ", "2", "\\xff"].map(from_sql),
        ["ok", "already signalled", "already signalled"],
        "after the end"
    );
    saga.forget_on(conn, 7).unwrap();
    assert_eq!(sandbox.count("outbox.saga_call"), 149);
}

fn a_repeated_signal_is_fine_after_its_saga_has_turned_back() {
    let (sandbox, saga) = (Sandbox::new("orders"), approval());
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &0).unwrap();
    saga.signal_on(conn, 1, &Tick(1)).unwrap();
    saga.cancel_on(conn, 1).unwrap();
    saga.signal_on(conn, 1, &Tick(1)).unwrap();
    assert!(
        saga.signal_on(conn, 1, &Tick(2))
            .unwrap_err()
            .to_string()
            .contains("turned back")
    );
}

/// `HOOK` and the user's transaction both update the one order.
const HOOK: &str = "UPDATE orders SET closed = closed + 1";
const USER: &str = "UPDATE orders SET edits = edits + 1";

fn with_an_order() -> Sandbox {
    let sandbox = Sandbox::new("orders");
    sandbox.run(
        "CREATE TABLE orders (id int PRIMARY KEY, closed int, edits int);
         INSERT INTO orders VALUES (1, 0, 0);
         CREATE TABLE receipts (order_id int REFERENCES orders DEFERRABLE INITIALLY DEFERRED);
         UPDATE outbox.service SET max_attempts = 1",
    );
    sandbox
}

fn updating_an_order_and_then_moving_its_saga_does_not_deadlock_with_the_hook() {
    // The second hook waits for the order only in its deferred foreign key check.
    for (hook, user) in [
        (HOOK, USER),
        (
            "INSERT INTO receipts VALUES (1)",
            "SELECT FROM orders FOR UPDATE",
        ),
    ] {
        for cancels in [false, true] {
            let sandbox = with_an_order();
            let saga = approval().on_completed_any(move |conn, _| conn.run(hook));
            let conn = &mut sandbox.conn();
            saga.start_on(conn, 1, &0).unwrap();
            saga.signal_on(conn, 1, &Tick(1)).unwrap();
            // The victim is whoever looks for the deadlock first.
            conn.run("SET deadlock_timeout = '10ms'").unwrap();
            let mut worker = None;
            conn.transaction(|conn| {
                conn.run(user)?;
                worker = Some(start(sandbox.worker().saga(&saga)));
                sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
                if cancels {
                    saga.cancel_on(conn, 1)
                } else {
                    saga.signal_on(conn, 1, &Tick(1))
                }
            })
            .unwrap();
            let end = if cancels {
                State::Compensated
            } else {
                State::Completed
            };
            assert_eq!(
                saga.wait_on(&sandbox.any_pool(), 1, LONG).unwrap().state,
                end
            );
            let hooks =
                sandbox.value("SELECT closed + (SELECT count(*) FROM receipts) FROM orders");
            assert_eq!(
                hooks,
                i64::from(!cancels),
                "the hook commits only with its own ending"
            );
        }
    }
}

fn moving_a_saga_and_then_updating_its_order_does_not_deadlock_with_the_hook() {
    let sandbox = with_an_order();
    let ((ran, has_run), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
    let may_go_on = Mutex::new(may_go_on);
    let saga = approval().on_completed_any(move |conn, _| {
        conn.run(HOOK)?;
        let _ = (ran.send(()), may_go_on.lock().unwrap().recv());
        Ok::<_, Error>(())
    });
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &0).unwrap();
    saga.signal_on(conn, 1, &Tick(1)).unwrap();
    let _worker = start(sandbox.worker().saga(&saga));
    has_run.recv().unwrap();
    conn.run("SET deadlock_timeout = '10ms'; SET lock_timeout = '10s'")
        .unwrap();
    conn.transaction(|conn| {
        saga.signal_on(conn, 1, &Tick(1))?;
        drop(go_on);
        conn.run(USER)?;
        // The hook is tried many more times than it has attempts, while this holds the saga.
        conn.run("ROLLBACK AND CHAIN")?;
        saga.signal_on(conn, 1, &Tick(1))?;
        has_run.iter().take(8).for_each(drop);
        conn.run(USER)
    })
    .unwrap();
    assert_eq!(
        saga.wait_on(&sandbox.any_pool(), 1, LONG).unwrap().state,
        State::Completed
    );
    assert_eq!(
        sandbox.value("SELECT ARRAY[closed, edits] FROM orders"),
        json!([1, 1])
    );
}

fn a_hook_cannot_move_its_own_saga() {
    let sandbox = with_an_order();
    let saga = approval().on_completed_any(|conn, _| approval().cancel_on(conn, 1));
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &0).unwrap();
    saga.signal_on(conn, 1, &Tick(1)).unwrap();
    let _worker = start(sandbox.worker().saga(&saga));
    sandbox.wait_for_count("outbox.dead_letter WHERE error LIKE '%its own hook%'", 1);
}

#[derive(Serialize, Deserialize)]
struct Own<const IS_UNDO: bool>;

impl<const IS_UNDO: bool> Message for Own<IS_UNDO> {
    const NAME: &str = if IS_UNDO { "undo" } else { "do" };
}

impl<const IS_UNDO: bool> outbox_lib::Command for Own<IS_UNDO> {
    const SERVICE: &str = "orders";
    type Reply = ();
}

/// A handler's idempotency key, and its `undone_key`.
type Keys = (String, Option<String>);

/// A step named `undo_x` whose answer is deferred. Its handlers report their keys.
fn deferred_step(sandbox: &Sandbox) -> (Saga<i64>, crate::Working, mpsc::Receiver<Keys>) {
    let saga = Saga::<i64>::named("trip")
        .step("undo_x", |_| Own::<false>)
        .undo(|_| Own::<true>)
        .finish();
    let (keys, reported) = mpsc::channel();
    let report = move |context: &Context| {
        drop(keys.send((context.idempotency_key().to_owned(), context.undone_key())))
    };
    let report_undo = report.clone();
    let worker = sandbox
        .worker()
        .saga(&saga)
        .command(move |_, _: Own<false>, context| {
            report(context);
            Ok::<Answer<()>, Failure>(Answer::Deferred)
        })
        .command(move |conn, _: Own<true>, context| {
            report_undo(context);
            Ok(conn.run(HOOK)?)
        });
    saga.start_on(&mut sandbox.conn(), 1, &0).unwrap();
    let worker = start(worker);
    sandbox.wait_for_count("outbox.barrier WHERE state = 'deferred'", 1);
    (saga, worker, reported)
}

fn a_steps_name_cannot_pass_for_its_direction() {
    let sandbox = with_an_order();
    let (saga, _worker, keys) = deferred_step(&sandbox);
    let (step_key, undone_key) = keys.recv().unwrap();
    assert_eq!(undone_key, None);
    saga.cancel_on(&mut sandbox.conn(), 1).unwrap();
    assert_eq!(keys.recv().unwrap().1, Some(step_key));
}

fn updating_an_order_and_then_answering_its_step_does_not_deadlock_with_the_undo() {
    let sandbox = with_an_order();
    let (saga, _worker, keys) = deferred_step(&sandbox);
    let (token, _) = keys.recv().unwrap();
    let mut other = sandbox.conn();
    let webhook = |conn: &mut Conn| {
        conn.run(USER)?;
        saga.cancel_on(&mut other, 1)?;
        // The undo's handler gives way more often than it has free tries and attempts.
        (0..7).for_each(|_| drop(keys.recv_timeout(Duration::from_secs(5))));
        sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
        conn.refuse(&token, "declined")
    };
    sandbox.conn().transaction(webhook).unwrap();
    assert_eq!(
        saga.wait_on(&sandbox.any_pool(), 1, LONG).unwrap().state,
        State::Compensated
    );
    assert_eq!(sandbox.count_in_history("'failed'"), 0);
}
