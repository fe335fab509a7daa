//! Mistakes that `try_faults` finds only by a cancellation, a timer, or a second call.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use diesel::{RunQueryDsl, sql_query};
use outbox_dev::Sandbox;
use outbox_lib::{Saga, Worker, saga::State, testing::Kit};

use super::run;
use crate::{
    Tick,
    suite::steps::{DAY, named},
};

/// Whether the sweep finds that a compensated saga has left something in `taken`.
fn sweep_finds_a_leak(saga: &Saga<Vec<i64>>) -> bool {
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE TABLE taken (n int)");
    let conn = &mut sandbox.connect();
    let mut kit = Kit::new(conn, Worker::new(sandbox.pool()).saga(saga)).unwrap();
    let swept = kit.try_faults(
        |conn| {
            let id = saga.start(conn, 1, &vec![])?;
            saga.signal(conn, 1, &Tick(1)).map(|()| id)
        },
        |conn, state| {
            if state == State::Compensated {
                sql_query("SELECT 1 / (count(*) = 0)::int FROM taken").execute(conn)?;
            }
            Ok(())
        },
    );
    swept.is_err_and(|broken| broken.to_string().starts_with("the invariant is broken"))
}

#[test]
fn the_sweep_tries_the_undo_of_a_local_step_before_a_wait() {
    let saga = named()
        .local("take", |conn, _| run(conn, "INSERT INTO taken VALUES (1)"))
        .undo_local(|_, _| Ok(()))
        .wait_for::<Tick>("approval");
    assert!(sweep_finds_a_leak(&saga.finish()));
}

#[test]
fn the_sweep_tries_the_undo_in_a_timers_branch() {
    let saga = named()
        .first_of("race", |race| {
            race.signal::<Tick>(|then| then).after(DAY, |then| {
                then.local("take", |conn, _| run(conn, "INSERT INTO taken VALUES (1)"))
                    .undo_local(|_, _| Ok(()))
            })
        })
        .local("check", |_, _| Ok(()));
    assert!(sweep_finds_a_leak(&saga.finish()));
}

#[test]
fn the_sweep_calls_an_external_step_twice() {
    let calls = Arc::new(AtomicU32::new(0));
    let charges = calls.clone();
    let saga = named()
        .external("charge", move |_, _| Ok(charges.fetch_add(1, SeqCst)))
        .finish();
    let sandbox = Sandbox::new("orders");
    let conn = &mut sandbox.connect();
    let mut kit = Kit::new(conn, Worker::new(sandbox.pool()).saga(&saga)).unwrap();
    let swept = kit.try_faults(
        |conn| saga.start(conn, 1, &vec![]),
        |_, _| match calls.swap(0, SeqCst) {
            0 | 1 => Ok(()),
            _ => Err("it has ignored its idempotency key".into()),
        },
    );
    let report = swept.unwrap_err().to_string();
    assert!(
        report.contains("schedule: charge loses its worker"),
        "{report}"
    );
}
