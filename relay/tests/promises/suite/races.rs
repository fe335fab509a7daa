//! `first_of`, and signals that come more than once, or for one item.

use std::thread;

use outbox_dev::{
    Sandbox,
    drivers::{Conn, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Error, Message, Saga,
    saga::{AsSignal, Objection, Signal, State},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::steps::{DAY, PATIENCE, named};
use crate::{Tick, start};

on_each_driver!(
    of_two_signals_and_a_timer_one_wins_and_each_losing_sender_is_told,
    a_repeat_of_a_signal_is_not_taken_for_the_next_one,
);

#[derive(Serialize, Deserialize)]
pub struct Veto;

impl Message for Veto {
    const NAME: &str = "veto";
}

fn objection(
    saga: &Saga<Vec<i64>>,
    conn: &mut Conn,
    key: i64,
    signal: &impl AsSignal,
) -> Option<Objection> {
    match saga.signal_on(conn, key, signal) {
        Ok(()) => None,
        Err(Error::NotAllowed { reason, .. }) => Some(reason),
        Err(error) => panic!("{error}"),
    }
}

fn of_two_signals_and_a_timer_one_wins_and_each_losing_sender_is_told() {
    super::vary_the_transport();
    const SAGAS: i64 = 45;
    let sandbox = Sandbox::new("orders");
    let saga = &named()
        .first_of("review", |race| {
            race.signal::<Tick>(|then| then.on_reply(|data, tick| data.push(tick.0)))
                .signal::<Veto>(|then| then.refuse("vetoed"))
                .after(DAY, |then| then.on_reply(|data, ()| data.push(0)))
        })
        .finish();
    let (_worker, _relay) = (start(sandbox.worker().saga(saga)), sandbox.relay());
    let [conn, other] = &mut [(); 2].map(|()| sandbox.conn());
    (0..=SAGAS).for_each(|key| drop(saga.start_on(conn, key, &vec![]).unwrap()));
    let time_out = |which: &str| {
        sandbox.run(&format!(
            "UPDATE outbox.saga_call SET deadline = now() WHERE ctid IN (
                SELECT c.ctid FROM outbox.saga_call c JOIN outbox.saga s ON s.id = saga_id
                WHERE key::int {which} AND deadline IS NOT NULL FOR UPDATE OF c SKIP LOCKED)"
        ));
    };
    let (ticks, vetoes) = thread::scope(|scope| {
        let ticks = scope
            .spawn(|| Vec::from_iter((0..SAGAS).map(|key| objection(saga, conn, key, &Tick(7)))));
        let vetoes = scope
            .spawn(|| Vec::from_iter((0..SAGAS).map(|key| objection(saga, other, key, &Veto))));
        time_out("% 3 = 1");
        (ticks.join().unwrap(), vetoes.join().unwrap())
    });
    let pool = &sandbox.any_pool();
    for (key, told) in (0..).zip(ticks.into_iter().zip(vetoes)) {
        let ended = saga.wait_on(pool, key, PATIENCE).unwrap();
        let expected = match told {
            (None, Some(Objection::AlreadySignalled)) => (State::Completed, vec![7]),
            (Some(Objection::AlreadySignalled | Objection::TurnedBack), None) => {
                (State::Compensated, vec![])
            }
            (Some(Objection::TooLate), Some(Objection::TooLate)) => (State::Completed, vec![0]),
            _ => panic!("{told:?}"),
        };
        assert_eq!((ended.state, ended.data), expected);
    }

    time_out(&format!("= {SAGAS}"));
    assert_eq!(saga.wait_on(pool, SAGAS, PATIENCE).unwrap().data, [0]);
    assert_eq!(
        objection(saga, conn, SAGAS, &Veto),
        Some(Objection::TooLate)
    );
    assert_eq!(
        sandbox.value(&format!(
            "SELECT outbox.signal('trip', '{SAGAS}', 'tick', '1')"
        )),
        "too late"
    );
}

fn a_repeat_of_a_signal_is_not_taken_for_the_next_one() {
    let sandbox = Sandbox::new("orders");
    let keep = |data: &mut Vec<i64>, tick: Tick| data.push(tick.0);
    let saga = &named()
        .wait_for::<Tick>("first")
        .on_reply(keep)
        .repeat("more", |again| {
            again.wait_for::<Tick>("tick").on_reply(keep)
        })
        .until(|data| data.last() == Some(&9))
        .at_most(10)
        .finish();
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &vec![]).unwrap();
    let error = saga.signal_on(conn, 1, &Tick(1)).unwrap_err().to_string();
    assert!(error.contains("needs an id"), "{error}");
    let mut send = |id: &str, n| objection(saga, conn, 1, &Signal::new(&Tick(n)).with_id(id));
    // These come before any worker runs, so all but the first are early.
    assert_eq!(
        [
            send("a", 1),
            send("a", 1),
            send("b", 1),
            send("c", 3),
            send("b", 1)
        ],
        [const { None }; 5]
    );
    assert_eq!(send("c", 4), Some(Objection::AlreadySignalled));
    let _worker = start(sandbox.worker().saga(saga));
    sandbox.wait_for_count("outbox.saga WHERE step = 'more[2].tick'", 1);
    assert_eq!([send("c", 3), send("d", 9)], [None, None]);
    let ended = saga.wait_on(&sandbox.any_pool(), 1, PATIENCE).unwrap();
    assert_eq!(
        (ended.state, ended.data),
        (State::Completed, vec![1, 1, 3, 9])
    );
    assert_eq!(
        [send("d", 9), send("e", 5)],
        [None, Some(Objection::TooLate)]
    );
}

#[test]
fn a_signal_reaches_its_own_item_even_before_that_has_begun() {
    let sandbox = Sandbox::new("orders");
    let saga = &named()
        .for_each("parcels", Vec::clone, |each| {
            each.wait_for::<Tick>("scan")
                .on_reply(|n, tick| *n += tick.0)
        })
        .at_once(1)
        .on_reply(|data, items| *data = items)
        .finish();
    let _worker = start(sandbox.worker().saga(saga));
    let conn = &mut sandbox.conn();
    saga.start_on(conn, 1, &vec![10, 20, 30]).unwrap();
    let errors = [Signal::new(&Tick(1)), Signal::new(&Tick(1)).for_item(3)];
    for (signal, words) in errors
        .iter()
        .zip(["give the number of the item", "does not have"])
    {
        let error = saga.signal_on(conn, 1, signal).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    let mut send = |item, n| objection(saga, conn, 1, &Signal::new(&Tick(n)).for_item(item));
    assert_eq!(
        [send(2, 3), send(0, 1), send(2, 4)],
        [None, None, Some(Objection::AlreadySignalled)]
    );
    assert_eq!(
        sandbox.value("SELECT outbox.signal('trip', '1', 'tick', '2', items => '{1}')"),
        json!("ok")
    );
    assert_eq!(
        saga.wait_on(&sandbox.any_pool(), 1, PATIENCE).unwrap().data,
        [11, 22, 33]
    );
}
