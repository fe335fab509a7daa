//! A signal that is told `Ok` counts.

use outbox_dev::Sandbox;
use outbox_lib::{
    Error,
    saga::{Objection, Signal, State},
};

use super::Go;
use crate::{
    Tick, start,
    suite::{
        races::Veto,
        steps::{PATIENCE, named},
    },
};

#[test]
fn of_early_rivals_the_second_is_told_whichever_of_them_has_to_queue() {
    let sandbox = Sandbox::new("orders");
    let saga = named().wait_for::<Go>("go").first_of("review", |race| {
        race.signal::<Tick>(|then| then)
            .signal::<Veto>(|then| then.refuse("vetoed"))
    });
    let saga = saga.wait_for::<Tick>("second").only_if(|_| false).finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.connect();
    let tick = |id| Signal::new(&Tick(1)).with_id(id);
    [1, 2]
        .iter()
        .for_each(|key| drop(saga.start(conn, key, &vec![]).unwrap()));
    saga.signal(conn, 1, &tick("a")).unwrap();
    assert!(saga.signal(conn, 1, &Veto).is_err());
    saga.signal(conn, 2, &Veto).unwrap();
    // Only the second wait is left for these.
    assert_eq!(
        ["a", "b"].map(|id| saga.signal(conn, 2, &tick(id)).is_ok()),
        [true, false]
    );
    let ends = [1, 2].map(|key| {
        saga.signal(conn, key, &Go).unwrap();
        saga.wait(&sandbox.pool(), key, PATIENCE).unwrap().state
    });
    assert_eq!(ends, [State::Completed, State::Compensated]);
}

#[test]
fn a_signal_with_a_new_id_is_not_a_repeat() {
    let sandbox = Sandbox::new("orders");
    let saga = named().wait_for::<Tick>("paid").finish();
    let conn = &mut sandbox.connect();
    saga.start(conn, 1, &vec![]).unwrap();
    let mut pay = |id| saga.signal(conn, 1, &Signal::new(&Tick(100)).with_id(id));
    pay("payment-1").unwrap();
    let second = pay("payment-2");
    assert!(
        matches!(
            second,
            Err(Error::NotAllowed {
                reason: Objection::AlreadySignalled,
                ..
            })
        ),
        "{second:?}"
    );
}

#[test]
fn a_queued_signal_that_no_wait_takes_is_shown_and_its_repeat_is_told() {
    let sandbox = Sandbox::new("orders");
    let saga = named()
        .repeat("ticks", |again| again.wait_for::<Tick>("tick"))
        .until(|_| true)
        .at_most(9);
    let conn = &mut sandbox.connect();
    let id = saga.start(conn, 1, &vec![]).unwrap();
    let mut tick = |id| {
        saga.signal(conn, 1, &Signal::new(&Tick(1)).with_id(id))
            .is_ok()
    };
    assert_eq!([tick("a"), tick("b")], [true, true]);
    let _worker = start(sandbox.worker().saga(&saga));
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 1);
    assert_eq!([tick("a"), tick("b")], [true, false]);
    assert_eq!(
        sandbox.cli_json(&["saga", "show", &id])["unread_signals"],
        serde_json::json!(["tick with the id b"])
    );
}
