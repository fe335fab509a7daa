//! What a person sees of items and local steps, and does to them.

use outbox_dev::{Sandbox, wait_until};
use outbox_lib::saga::{Resolution, State};
use serde_json::json;

use super::run;
use crate::{
    Tick, start,
    suite::steps::{DAY, PATIENCE, named},
};

#[test]
fn resolving_a_reply_that_could_not_be_read_goes_to_its_own_item() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("UPDATE outbox.service SET max_attempts = 1");
    let saga = named()
        .for_each("parcels", Vec::clone, |each| {
            each.wait_for::<Tick>("scan")
                .on_reply(|n, tick| *n += tick.0)
        })
        .finish();
    let _worker = start(sandbox.worker().saga(&saga));
    let conn = &mut sandbox.connect();
    saga.start(conn, 1, &vec![10, 20]).unwrap();
    sandbox.run("SELECT outbox.signal('trip', '1', 'tick', '\"7\"', items => '{1}')");
    assert_eq!(
        saga.wait(&sandbox.pool(), 1, PATIENCE).unwrap().state,
        State::Stuck
    );
    let blamed = sandbox.value("SELECT headers ->> 'outbox-step' FROM outbox.dead_letter");
    saga.resolve(conn, 1, Resolution::Ok(Some(json!(7))))
        .unwrap();
    let items = || sandbox.column("SELECT value::int FROM outbox.saga_item ORDER BY number");
    wait_until("an item to change", || items() != json!([10, 20]));
    assert_eq!(
        (blamed, items()),
        (json!("parcels[1].scan"), json!([10, 27]))
    );
}

#[test]
fn an_item_that_never_ran_is_not_shown_as_done() {
    let sandbox = Sandbox::new("orders");
    let saga = named().for_each("lines", Vec::clone, |each| {
        each.sleep("wait", DAY)
            .only_if(|_, _| false)
            .local("book", |_, _, _| Ok(()))
    });
    let saga = saga.finish();
    let conn = &mut sandbox.connect();
    let id = saga.start(conn, 1, &vec![1]).unwrap();
    saga.cancel(conn, 1).unwrap();
    let _worker = start(sandbox.worker().saga(&saga));
    sandbox.wait_for_count("outbox.saga WHERE state = 'compensated'", 1);
    let shown = sandbox.cli_json(&["saga", "show", &id]);
    let mut steps = shown["steps"].as_array().unwrap().iter();
    let item = steps.find(|step| step["name"] == "lines[0]").unwrap();
    assert_eq!(item["step"]["state"], "stopped");
}

#[test]
fn a_local_step_that_a_person_has_done_by_hand_does_not_run_too() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE TABLE debits ()");
    let saga = named().local("debit", |conn, _| {
        run(conn, "INSERT INTO debits DEFAULT VALUES").map(|()| 1)
    });
    let saga = saga
        .on_reply(|data, receipt: i64| data.push(receipt))
        .finish();
    let (conn, pool) = (&mut sandbox.connect(), &sandbox.pool());
    // The workers are down. The second reply does not decode.
    for (key, reply) in [(1, json!(7)), (2, json!("seven"))] {
        saga.start(conn, key, &vec![]).unwrap();
        saga.resolve(conn, key, Resolution::Ok(Some(reply)))
            .unwrap();
    }
    let _worker = start(sandbox.worker().slots(1).saga(&saga));
    assert_eq!(saga.wait(pool, 1, PATIENCE).unwrap().data, [7]);
    assert_eq!(saga.wait(pool, 2, PATIENCE).unwrap().state, State::Stuck);
    saga.resolve(conn, 2, Resolution::Ok(Some(json!(8))))
        .unwrap();
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 2);
    assert_eq!(sandbox.count("debits"), 0);
}

#[test]
fn a_person_finds_stuck_items_by_their_step_and_resolves_the_one_that_they_name() {
    let sandbox = Sandbox::new("orders");
    let saga =
        named()
            .local("pivot", |_, _| Ok(()))
            .as_pivot()
            .for_each("legs", Vec::clone, |each| {
                each.local("book", |_, _, _| Err::<(), _>("it is down".into()))
            });
    let saga = saga
        .repeat("poll", |again| again.local("ask", |_, _| Ok(())))
        .until(|_| false)
        .at_most(1);
    let _worker = start(sandbox.worker().saga(&saga).max_attempts(1));
    let id = saga.start(&mut sandbox.connect(), 1, &vec![0, 1]).unwrap();
    sandbox.wait_in_history("'failed'", 2);
    let resolve = |more: &[&'static str]| [&["saga", "resolve", &id, "--yes"], more].concat();
    assert_eq!(
        sandbox.cli_json(&["saga", "list", "--step", "legs[].book"])[0]["id"],
        id
    );
    assert!(
        sandbox
            .cli(&resolve(&["--step", "legs[1].book", "--ok"]))
            .contains("at legs[0].book")
    );
    sandbox.cli(&resolve(&["--ok"]));
    sandbox.wait_for_count("outbox.saga WHERE state = 'stuck'", 1);
    assert!(
        sandbox
            .cli_error(&resolve(&["--ok", "7"]))
            .contains("takes no reply")
    );
    sandbox.cli(&resolve(&["--ok"]));
    sandbox.wait_for_count("outbox.saga WHERE state = 'completed'", 1);
}
