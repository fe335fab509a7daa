//! Work that is reported as done has committed, whatever the user's code did to its transaction.

use std::{thread, time::Duration};

use diesel::{ExpressionMethods, QueryDsl};
use outbox_dev::{
    WAITING_FOR_A_LOCK,
    drivers::{Conn, DefineOnAny, SagaOnAny},
    on_conn, on_each_driver,
};
use outbox_lib::{Context, Error, Failure, Saga, TableRow, prelude::*, retry_on_conflict_async};
use serde_json::json;

use super::{
    accounts::{ACCOUNTS, Account, accounts},
    handlers::receive,
    record,
    sagas::Do,
};
use crate::{Tick, recorded, start, ticking};

on_each_driver!(
    a_handler_that_ends_its_own_transaction_does_not_run_again,
    a_step_that_commits_by_hand_is_left_to_a_person,
    a_transaction_begun_in_plain_sql_is_never_committed_for_the_caller,
    a_swallowed_sql_error_is_no_success_and_erases_no_earlier_work,
    a_lock_is_on_the_row_that_is_returned,
);

fn a_handler_that_ends_its_own_transaction_does_not_run_again() {
    let sandbox = ticking();
    let handler = |conn: &mut Conn, Tick(n), cx: &Context| {
        record(conn, Tick(n), cx)?;
        conn.run(if n == 1 { "ROLLBACK" } else { "COMMIT" })?;
        if n == 3 { Err("later".into()) } else { Ok(()) }
    };
    let _worker = start(sandbox.worker().event(handler).slots(1));
    receive(&sandbox, "tick", 1..=3);
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE attempts = 1 AND error LIKE '%ended its own transaction%'",
        3,
    );
    assert_eq!(recorded(&sandbox), json!([2, 3]));
}

fn a_step_that_commits_by_hand_is_left_to_a_person() {
    super::vary_the_transport();
    let sandbox = ticking();
    let pay = |conn: &mut Conn, _: &i64| -> Result<(), Failure> {
        Ok(conn.run("INSERT INTO ticks (n) VALUES (1); COMMIT")?)
    };
    let saga = Saga::<i64>::named("trip")
        .local_any("pay", pay)
        .undo_local_any(|_, _| Ok(()))
        .retries(1)
        .backoff(Duration::from_millis(1))
        .finish();
    let (_relay, _worker) = (sandbox.relay(), start(sandbox.worker().saga(&saga)));
    saga.start_on(&mut sandbox.conn(), 1, &0).unwrap();
    sandbox.wait_for_count(
        "outbox.saga WHERE state NOT IN ('running', 'compensating')",
        1,
    );
    assert_eq!(sandbox.value("SELECT state FROM outbox.saga"), "stuck");
    assert_eq!(recorded(&sandbox), json!([1]));
}

fn trip() -> Saga<i64> {
    Saga::<i64>::named("trip")
        .step("a", |_| Do("a".into()))
        .finish()
}

fn a_transaction_begun_in_plain_sql_is_never_committed_for_the_caller() {
    let sandbox = ticking();
    let conn = &mut sandbox.conn();
    type Call = fn(&mut Conn) -> Result<(), Error>;
    let calls: [Call; 3] = [
        |conn| conn.enqueue_all([Tick(1).outgoing()]).map(drop),
        |conn| trip().start_with_on(conn, 1, &0, |_| Ok(())).map(drop),
        |conn| trip().cancel_on(conn, 2),
    ];
    trip().start_on(conn, 2, &0).unwrap();
    for call in calls {
        conn.run("BEGIN; INSERT INTO ticks (n) VALUES (1)").unwrap();
        let error = call(conn).unwrap_err().to_string();
        assert!(error.contains("begun with plain SQL"), "{error}");
        conn.run("ROLLBACK").unwrap();
        call(conn).unwrap();
    }
    assert_eq!(recorded(&sandbox), json!([]));
}

/// `retry_on_conflict` around statements whose errors are ignored. The first try has a conflict.
fn retried(conn: &mut Conn, statements: &[&str]) -> Result<(), Error> {
    let tries = std::cell::Cell::new(0);
    let body = |conn: &mut Conn| {
        if tries.replace(tries.get() + 1) == 0 {
            return Err(Error::Conflict {
                expected: 1,
                actual: 2,
            });
        }
        statements.iter().for_each(|sql| drop(conn.run(sql)));
        Ok(())
    };
    on_conn!(
        conn,
        |c| outbox_lib::retry_on_conflict(c, 2, |c| body(&mut c.into())),
        retry_on_conflict_async(c, 2, async |c| tokio::task::block_in_place(|| body(
            &mut c.into()
        )))
    )
}

fn a_swallowed_sql_error_is_no_success_and_erases_no_earlier_work() {
    let sandbox = ticking();
    let conn = &mut sandbox.conn();
    let (write, fail) = ("INSERT INTO ticks (n) VALUES (1)", "SELECT 1 / 0");
    assert!(retried(conn, &[write, fail]).is_err());
    conn.transaction(|conn| {
        retried(conn, &[write])?;
        assert!(retried(conn, &[write, fail]).is_err());
        Ok(())
    })
    .unwrap();
    assert_eq!(recorded(&sandbox), json!([1]));

    // The user's own rollback leaves a savepoint's name behind.
    let aborted = conn.transaction(|conn| {
        drop(conn.transaction(|_| Err::<(), _>(Error::NotFound)));
        conn.run(write)?;
        drop(conn.run(fail));
        drop(retried(conn, &[]));
        conn.run("SELECT")
    });
    assert!(aborted.is_err(), "it went on without its write");
}

fn a_lock_is_on_the_row_that_is_returned() {
    let sandbox = ticking();
    sandbox.run(ACCOUNTS);
    sandbox.run("UPDATE accounts SET cents = 7 WHERE id = 1");
    let lock = |conn: &mut Conn| {
        let with_seven = accounts::table.filter(accounts::cents.eq(7));
        let (id, _, _): Account = on_conn!(
            conn,
            |c| with_seven.lock(c),
            with_seven.lock_async(c),
            TableRow::new("accounts", "cents = 7").lock(c)
        )?;
        assert_eq!(id, 2);
        Ok(())
    };
    let (mut other, conn) = (sandbox.conn(), &mut sandbox.conn());
    other
        .run("BEGIN; UPDATE accounts SET cents = 7 - cents")
        .unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
            other.run("COMMIT").unwrap();
        });
        trip().start_with_on(conn, 1, &0, lock).unwrap();
    });
    let write = conn.run("UPDATE accounts SET cents = 0 WHERE id = 2");
    assert!(matches!(write, Err(Error::Locked { .. })));
}
