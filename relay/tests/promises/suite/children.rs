//! Child sagas, in another service and in their parent's.

use outbox_dev::{
    Sandbox,
    drivers::{Conn, DefineOnAny, HooksOnAny, SagaOnAny},
    on_each_driver, wait_for,
};
use outbox_lib::{
    Command, Error, Message, Saga,
    saga::{Objection, State, Why},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::steps::{PATIENCE, named};
use crate::{Tick, start};

on_each_driver!(in_turn: a_child_in_another_service_ends_as_its_parent_does);

/// The service `bank` runs a child saga for it.
#[derive(Serialize, Deserialize)]
pub struct Pay(pub i64);

impl Message for Pay {
    const NAME: &str = "pay";
}

impl Command for Pay {
    const SERVICE: &str = "bank";
    type Reply = i64;
}

/// The service `vault` locks something for it.
#[derive(Serialize, Deserialize)]
pub struct Hold(pub i64);

impl Message for Hold {
    const NAME: &str = "hold";
}

impl Command for Hold {
    const SERVICE: &str = "vault";
    type Reply = ();
}

const EFFECTS: &str = "CREATE TABLE effects (seq serial, n bigint, what text)";

fn note(conn: &mut Conn, n: &i64, what: &str) -> Result<(), Error> {
    conn.run(&format!(
        "INSERT INTO effects (n, what) VALUES ({n}, '{what}')"
    ))
}

fn effects(bank: &Sandbox, n: i64) -> serde_json::Value {
    bank.column(&format!(
        "SELECT what FROM effects WHERE n = {n} ORDER BY seq"
    ))
}

/// It is refused for 13, and waits for a signal for 14.
fn payment() -> Saga<i64> {
    Saga::<i64>::named("payment")
        .started_by(|Pay(n)| n, |n| n * 2)
        .local_any("debit", |conn, n| Ok(note(conn, n, "debit")?))
        .undo_local_any(|conn, n| Ok(note(conn, n, "credit")?))
        .step("hold", |n| Hold(*n))
        .refuse("unlucky")
        .only_if(|n| *n == 13)
        .wait_for::<Tick>("slow")
        .only_if(|n| *n == 14)
        .on_completed_any(|conn, n| note(conn, n, "completed"))
        .on_compensated_any(|conn, n, _| note(conn, n, "compensated"))
}

fn purchase() -> Saga<Vec<i64>> {
    let saga = named()
        .child("pay", |data| Pay(data[0]))
        .on_reply(|data, reply| data.push(reply));
    saga.wait_for::<Tick>("go").finish()
}

fn a_child_in_another_service_ends_as_its_parent_does() {
    outbox_dev::needs_a_broker();
    let orders = Sandbox::new("orders");
    let [bank, vault] = ["bank", "vault"].map(|name| orders.neighbour(name));
    bank.run(EFFECTS);
    let _relays = [&orders, &bank, &vault].map(Sandbox::relay);
    let (parent, child) = (purchase(), payment());
    let holder = vault
        .worker()
        .command(|conn, Hold(n), _| Ok(conn.lock(&n.to_string())?));
    let _workers = [
        orders.worker().saga(&parent),
        bank.worker().saga(&child),
        holder,
    ]
    .map(start);
    let (conn, pool) = (&mut orders.conn(), &orders.any_pool());
    let [completes, ..] = [11, 12, 13, 14].map(|n| parent.start_on(conn, n, &vec![n]).unwrap());

    orders.wait_for_count("outbox.saga WHERE step = 'go'", 2);
    bank.wait_for_count("outbox.saga WHERE step = 'slow'", 1);
    let key = format!("saga:{completes}:pay:do:0");
    let waiting = child.get_on(&mut bank.conn(), &key).unwrap();
    assert_eq!(
        (waiting.state, effects(&bank, 11)),
        (State::Running, json!(["debit"]))
    );
    assert_eq!(
        bank.cli_json(&["saga", "show", &waiting.id])["parent"],
        completes
    );
    let cancelled = child.cancel_on(&mut bank.conn(), &key);
    assert!(matches!(
        cancelled,
        Err(Error::NotAllowed {
            reason: Objection::ParentDecides,
            ..
        })
    ));
    assert_eq!(
        vault.value("SELECT saga_id FROM outbox.lock WHERE resource = '11'"),
        completes
    );

    parent.signal_on(conn, 11, &Tick(1)).unwrap();
    [12, 14]
        .iter()
        .for_each(|n| parent.cancel_on(conn, n).unwrap());
    let [done, cancelled, refused, stopped] =
        [11, 12, 13, 14].map(|n| parent.wait_on(pool, n, PATIENCE).unwrap());
    assert_eq!((done.state, done.data), (State::Completed, vec![11, 22]));
    assert_eq!([cancelled.state, stopped.state], [State::Compensated; 2]);
    let (step, reason) = ("pay".into(), "refuse was refused: unlucky".into());
    assert_eq!(refused.why, Some(Why::Refused { step, reason }));
    for n in 12..=14 {
        assert_eq!(
            effects(&bank, n),
            json!(["debit", "credit", "compensated"]),
            "before its parent ended"
        );
    }
    bank.wait_for_count("effects WHERE n = 11 AND what = 'completed'", 1);
    vault.wait_for_count("outbox.lock", 0);
    bank.wait_for_count("outbox.held_release", 0);
}

outbox_dev::on_each_transport!(a_slow_child_is_asked_again_for_ever_and_starts_once);

fn a_slow_child_is_asked_again_for_ever_and_starts_once() {
    let bank = Sandbox::new("bank");
    let child = Saga::<i64>::named("payment")
        .started_by(|Pay(n)| n, |n| *n)
        .wait_for::<Tick>("slow")
        .finish();
    let parent = named().child("pay", |_| Pay(1)).retries(0).finish();
    let (_worker, _relay) = (
        start(bank.worker().saga(&parent).saga(&child)),
        bank.relay(),
    );
    let conn = &mut bank.conn();
    let id = parent.start_on(conn, 1, &vec![]).unwrap();
    for _ in 0..3 {
        bank.wait_for_count("outbox.inbox", 0);
        bank.run("UPDATE outbox.saga_call SET deadline = now() WHERE step = 'pay'");
        bank.wait_for_count(
            "outbox.saga_call WHERE step = 'pay' AND deadline > now()",
            1,
        );
    }
    let key = bank.cli_json(&["saga", "show", &id])["child_key"].clone();
    child
        .signal_on(conn, key.as_str().unwrap(), &Tick(1))
        .unwrap();
    bank.wait_for_count("outbox.saga WHERE state = 'completed'", 2);
    assert_eq!(bank.count("outbox.saga"), 2);
}

#[test]
fn a_child_has_a_pivot_only_if_it_cannot_be_undone_and_children_nest_only_so_deep() {
    let bank = Sandbox::new("bank");
    let child = Saga::<i64>::named("payment").started_by(|Pay(n)| n, |n| *n);
    let child = child.local_any("point", |_, _| Ok(())).as_pivot();
    let child = child
        .child("again", |n| Pay(n - 1))
        .only_if(|n| *n > 1)
        .retries(0)
        .finish();
    let undoable = named()
        .child("pay", |data| Pay(data[0]))
        .retries(0)
        .finish();
    let forward = named()
        .version(2)
        .child("pay", |data| Pay(data[0]))
        .as_pivot()
        .finish();
    let worker = bank.worker().saga(&child).saga(&undoable).saga(&forward);
    let (_worker, _relay) = (start(worker), bank.relay());
    let (conn, pool) = (&mut bank.conn(), &bank.any_pool());

    undoable.start_on(conn, 1, &vec![1]).unwrap();
    let why = undoable
        .wait_on(pool, 1, PATIENCE)
        .unwrap()
        .why
        .unwrap()
        .to_string();
    assert!(
        why.contains("has a pivot, so its parent could not undo it"),
        "{why}"
    );

    forward.start_on(conn, 2, &vec![8]).unwrap();
    assert_eq!(
        forward.wait_on(pool, 2, PATIENCE).unwrap().state,
        State::Completed
    );
    forward.start_on(conn, 3, &vec![9]).unwrap();
    let error = wait_for("one to get stuck", || {
        bank.value("SELECT error FROM outbox.dead_letter")
            .as_str()
            .map(String::from)
    });
    assert!(error.contains("more than 8 child sagas deep"), "{error}");
}
