//! Locks and endings that pass between sagas and services.

use outbox_dev::{Sandbox, drivers::SagaOnAny};
use outbox_lib::{Command, Message, Saga, saga::State};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Go;
use crate::{
    start,
    suite::{
        children::{Hold, Pay},
        steps::{PATIENCE, named},
    },
};

#[test]
fn a_childs_locks_are_freed_when_a_plain_step_has_started_it() {
    outbox_dev::needs_a_broker();
    let orders = Sandbox::new("orders");
    let [bank, vault] = ["bank", "vault"].map(|name| orders.neighbour(name));
    let _relays = [&orders, &bank, &vault].map(Sandbox::relay);
    let child = Saga::<i64>::named("payment")
        .started_by(|Pay(n)| n, |n| *n)
        .step("hold", |n| Hold(*n))
        .finish();
    let parent = named().pivot("pay", |_| Pay(1)).finish();
    let holder = vault
        .worker()
        .command(|conn, Hold(n), _| Ok(conn.lock(&n.to_string())?));
    let _workers = [
        orders.worker().saga(&parent),
        bank.worker().saga(&child),
        holder,
    ]
    .map(start);
    parent.start(&mut orders.connect(), 1, &vec![]).unwrap();
    let ended = parent.wait(&orders.pool(), 1, PATIENCE).unwrap();
    assert_eq!(ended.state, State::Completed);
    vault.wait_for_count("outbox.lock", 0);
    bank.wait_for_count("outbox.held_release", 0);
}

outbox_dev::on_each_transport!(a_parent_that_completes_over_a_compensated_child_is_contradicted);

fn a_parent_that_completes_over_a_compensated_child_is_contradicted() {
    let bank = Sandbox::new("bank");
    let child = Saga::<i64>::named("payment")
        .started_by(|Pay(n)| n, |n| *n)
        .local("debit", |_, _| Ok(()))
        .undo_local(|_, _| Ok(()))
        .finish();
    let parent = named()
        .child("pay", |_| Pay(1))
        .wait_for::<Go>("go")
        .finish();
    let (_worker, _relay) = (
        start(bank.worker().saga(&parent).saga(&child)),
        bank.relay(),
    );
    let conn = &mut bank.conn();
    parent.start_on(conn, 1, &vec![]).unwrap();
    bank.wait_for_count("outbox.saga WHERE step IN ('go', '(parent)')", 2);
    let id = bank.value("SELECT id FROM outbox.saga WHERE name = 'payment'");
    let id = id.as_str().unwrap();
    bank.cli(&["saga", "resolve", id, "--refused", "--force", "--yes"]);
    bank.wait_for_count("outbox.saga WHERE state = 'compensated'", 1);
    parent.signal_on(conn, 1, &Go).unwrap();
    bank.wait_for_count("outbox.saga WHERE state = 'completed'", 1);
    bank.wait_in_history("'contradicted'", 1);
}

#[test]
fn a_late_lock_on_the_usual_service_is_released_among_shards() {
    #[derive(Serialize, Deserialize)]
    struct Sharded(i64);
    impl Message for Sharded {
        const NAME: &str = "sharded";
    }
    impl Command for Sharded {
        const SERVICE: &str = "ledger";
        type Reply = ();
        fn destination(&self) -> String {
            ["ledger", "ledger-1"][self.0 as usize].into()
        }
    }
    let sandbox = Sandbox::new("orders");
    let saga = named()
        .for_each("all", Vec::clone, |each| {
            each.step("lock", |_, n| Sharded(*n))
        })
        .finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.connect();
    let id = saga.start(conn, 1, &vec![0, 1]).unwrap();
    saga.cancel(conn, 1).unwrap();
    sandbox.wait_for_count("outbox.saga WHERE state = 'compensated'", 1);
    // What the relay stores for a reply that reports locks.
    sandbox.run(&format!(
        "SELECT outbox.post_reply(outbox.parse_call('saga:{id}:all[0].lock:do:0'), 'ok', 'null', true)"
    ));
    sandbox.wait_for_count("outbox.inbox", 0);
    let told =
        sandbox.column("SELECT routing_key FROM outbox.message WHERE name = 'outbox.release'");
    assert!(
        told.as_array().unwrap().contains(&json!("ledger")),
        "{told}"
    );
}

#[test]
fn a_childs_command_outlasts_any_outage_of_its_service() {
    let sandbox = Sandbox::new("orders");
    let parent = named().child("pay", |_| Pay(1)).retries(0).finish();
    parent.start(&mut sandbox.connect(), 1, &vec![]).unwrap();
    let lasts =
        "outbox.message WHERE (headers ->> 'outbox-expires')::timestamptz > now() + '50 years'";
    assert_eq!(sandbox.count(lasts), 1);
}

#[test]
fn a_child_step_is_refused_by_a_handler_that_is_no_saga() {
    let bank = Sandbox::new("bank");
    let parent = named().child("pay", |_| Pay(1)).finish();
    let _worker = start(bank.worker().saga(&parent).command(|_, Pay(n), _| Ok(n)));
    parent.start(&mut bank.connect(), 1, &vec![]).unwrap();
    let why = parent
        .wait(&bank.pool(), 1, PATIENCE)
        .unwrap()
        .why
        .unwrap()
        .to_string();
    assert!(why.ends_with("use `step` in place of `child`"), "{why}");
}
