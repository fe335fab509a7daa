//! What a service asks of the library inside its own transactions, and the errors that it can
//! match.

use std::time::Duration;

use outbox_dev::{
    Sandbox,
    drivers::{Conn, SagaOnAny},
    on_conn, on_each_driver,
    servers::Addresses,
};
use outbox_lib::{
    Error, Message, Outgoing, Saga,
    saga::{Objection, Resolution, State},
};
use serde_json::json;

use super::{
    accounts::{self, ACCOUNTS},
    sagas::Do,
};
use crate::{Tick, start};

on_each_driver!(
    migrating_and_sending_share_the_callers_transaction,
    a_versioned_write_tells_done_stale_and_missing_apart,
    a_conflict_is_retried_in_a_transaction_or_a_savepoint,
    a_start_and_its_writes_commit_together_or_not_at_all,
    every_call_on_a_missing_saga_names_it,
    each_objection_can_be_matched,
);

fn migrating_and_sending_share_the_callers_transaction() {
    let sandbox = Sandbox::empty(Addresses::shared(), "orders");
    let conn = &mut sandbox.conn();
    assert!(matches!(
        conn.enqueue(Tick(0).outgoing()),
        Err(Error::Schema(_))
    ));
    assert_eq!(conn.migrate(Some("orders")).unwrap(), "orders");
    assert!(matches!(conn.migrate(Some("other")), Err(Error::Schema(_))));

    let later = "2100-01-01T00:00:00Z".parse().unwrap();
    for n in [1, 2] {
        let committed = conn.transaction(|conn| {
            conn.enqueue(Tick(n).outgoing())?;
            conn.enqueue(
                Outgoing::new("raw", [0, 255])
                    .ordered_by(n)
                    .header("a", 1)
                    .deliver_at(later),
            )?;
            if n == 1 { Ok(()) } else { Err(Error::NotFound) }
        });
        assert_eq!(committed.is_ok(), n == 1);
    }
    let messages = "SELECT concat_ws(' ', routing_key, ordering_key, headers, payload,
        due = '2100-01-01 00:00Z') FROM outbox.message ORDER BY position";
    assert_eq!(
        sandbox.column(messages),
        json!([r"tick \x31 f", r#"raw 1 {"a": 1} \x00ff t"#])
    );
    let too_long = conn.enqueue(Tick(0).ordered_by("k".repeat(256)));
    assert!(matches!(too_long, Err(Error::Invalid(text)) if text.contains("ordering_key")));
}

fn with_accounts() -> Sandbox {
    let sandbox = Sandbox::new("bank");
    sandbox.run(ACCOUNTS);
    sandbox
}

fn a_versioned_write_tells_done_stale_and_missing_apart() {
    let sandbox = with_accounts();
    let conn = &mut sandbox.conn();
    assert_eq!(accounts::set_cents(conn, 1, 0, 5).unwrap(), (1, 5, 1));
    assert!(matches!(
        accounts::set_cents(conn, 1, 0, 6),
        Err(Error::Conflict {
            expected: 0,
            actual: 1
        })
    ));
    assert!(matches!(
        accounts::delete(conn, 1, 0),
        Err(Error::Conflict { .. })
    ));
    accounts::delete(conn, 1, 1).unwrap();
    assert!(matches!(
        accounts::set_cents(conn, 1, 1, 6),
        Err(Error::NotFound)
    ));
    assert!(matches!(accounts::delete(conn, 1, 1), Err(Error::NotFound)));
    assert!(matches!(
        accounts::read_checked(conn, 1),
        Err(Error::NotFound)
    ));
}

/// Each try sends a message. The first two lose a race.
fn raced(conn: &mut Conn, sandbox: &Sandbox, tries: u32) -> Result<accounts::Account, Error> {
    let races = std::sync::atomic::AtomicU32::new(0);
    let body = |conn: &mut Conn| {
        conn.enqueue(Tick(0).outgoing())?;
        let (_, cents, version) = accounts::read_checked(conn, 1)?;
        if races.fetch_add(1, std::sync::atomic::Ordering::SeqCst) < 2 {
            sandbox.run("UPDATE accounts SET cents = cents + 1 WHERE id = 1");
        }
        accounts::set_cents(conn, 1, version, cents + 100)
    };
    on_conn!(
        conn,
        |c| outbox_lib::retry_on_conflict(c, tries, |c| body(&mut c.into())),
        outbox_lib::retry_on_conflict_async(c, tries, async |c| tokio::task::block_in_place(
            || body(&mut c.into())
        ))
    )
}

fn a_conflict_is_retried_in_a_transaction_or_a_savepoint() {
    let sandbox = with_accounts();
    let conn = &mut sandbox.conn();
    assert!(raced(conn, &sandbox, 2).unwrap_err().is_conflict());
    assert_eq!(raced(conn, &sandbox, 3).unwrap().1, 104);
    assert_eq!(
        conn.transaction(|conn| raced(conn, &sandbox, 3)).unwrap().1,
        206
    );
    assert_eq!(
        sandbox.count("outbox.message"),
        2,
        "only the tries that won have sent"
    );
}

fn trip() -> Saga<i64> {
    Saga::<i64>::named("trip")
        .wait_for::<Tick>("approval")
        .pivot("go", |_| Do("go".into()))
        .finish()
}

fn a_start_and_its_writes_commit_together_or_not_at_all() {
    let (sandbox, saga) = (with_accounts(), trip());
    let conn = &mut sandbox.conn();
    let pay = |conn: &mut Conn| conn.run("UPDATE accounts SET cents = cents + 1 WHERE id = 1");
    let failing = |conn: &mut Conn| pay(conn).and(Err::<(), _>(Error::NotFound));
    let swallowing = |conn: &mut Conn| pay(conn).map(|()| drop(conn.run("SELECT 1 / 0")));
    assert!(saga.start_with_on(conn, 1, &0, failing).is_err());
    assert!(saga.start_with_on(conn, 1, &0, swallowing).is_err());
    assert_eq!(sandbox.count("outbox.saga"), 0);
    let ids = [(); 2].map(|()| saga.start_with_on(conn, 1, &0, pay).unwrap());
    assert_eq!(ids[0], ids[1]);
    assert_eq!(sandbox.value("SELECT cents FROM accounts WHERE id = 1"), 1);
}

fn every_call_on_a_missing_saga_names_it() {
    let (sandbox, saga) = (Sandbox::new("orders"), trip());
    let conn = &mut sandbox.conn();
    for result in [
        saga.get_on(conn, 7).map(drop),
        saga.history_on(conn, 7).map(drop),
        saga.wait_on(&sandbox.any_pool(), 7, Duration::ZERO)
            .map(drop),
        saga.signal_on(conn, 7, &Tick(1)),
        saga.cancel_on(conn, 7),
        saga.retry_on(conn, 7),
        saga.resolve_on(conn, 7, Resolution::Refused),
        saga.forget_on(conn, 7),
    ] {
        let error = result.unwrap_err();
        assert!(
            matches!(&error, Error::SagaNotFound { saga, key } if saga == "trip" && key == "7"),
            "{error}"
        );
    }
}

#[track_caller]
fn objection(result: Result<(), Error>) -> Objection {
    match result {
        Err(Error::NotAllowed { saga, key, reason }) if saga == "trip" && key == "1" => reason,
        other => panic!("{other:?}"),
    }
}

fn each_objection_can_be_matched() {
    let (sandbox, saga) = (Sandbox::new("orders"), trip());
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &0).unwrap();
    let seen = saga.get_on(conn, 1).unwrap().last_move;
    assert_eq!(objection(saga.retry_on(conn, 1)), Objection::NotStuck);
    assert_eq!(objection(saga.forget_on(conn, 1)), Objection::NotEnded);

    let _worker = start(sandbox.worker().saga(&saga));
    saga.signal_on(conn, 1, &Tick(1)).unwrap();
    sandbox.wait_for_count("outbox.saga WHERE step = 'go'", 1);
    let stale = || saga.at_move(1, seen);
    assert_eq!(
        objection(on_conn!(
            conn,
            |c| stale().cancel(c),
            stale().cancel_async(c)
        )),
        Objection::Moved
    );
    assert_eq!(objection(saga.cancel_on(conn, 1)), Objection::PivotSent);
    let resolve = |conn: &mut Conn| saga.resolve_on(conn, 1, Resolution::Ok(None));
    assert!(
        matches!(objection(resolve(conn)), Objection::MayStillStart { step, .. } if step == "go")
    );

    sandbox.run("DELETE FROM outbox.message; UPDATE outbox.saga_call SET expires_at = now()");
    resolve(conn).unwrap();
    assert_eq!(
        saga.wait_on(&sandbox.any_pool(), 1, Duration::from_secs(60))
            .unwrap()
            .state,
        State::Completed
    );
    assert_eq!(objection(saga.cancel_on(conn, 1)), Objection::Ended);
    assert_eq!(objection(resolve(conn)), Objection::Ended);
    saga.forget_on(conn, 1).unwrap();
}
