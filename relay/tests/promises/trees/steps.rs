//! Steps that meet their saga's turning back.

use outbox_dev::Sandbox;
use serde_json::json;

use crate::{
    start,
    suite::{
        sagas::Do,
        steps::{DAY, named},
    },
};

#[test]
fn a_skipped_step_is_not_undone_when_another_item_gives_up() {
    let sandbox = Sandbox::new("orders");
    let saga = named().for_each("all", Vec::clone, |each| {
        let (never, undo) = (
            |_: &Vec<i64>, _: &i64| false,
            |_: &Vec<i64>, _: &i64| Do("undo".into()),
        );
        each.repeat("poll", |again| again.sleep("wait", DAY).only_if(never))
            .until(never)
            .at_most(1)
            .only_if(|_, n| *n == 0)
            .step("a", |_, _| Do("a".into()))
            .only_if(never)
            .undo(undo)
            .step("b", |_, _| Do("b".into()))
            .only_if(never)
            .undo(undo)
    });
    let saga = saga.finish();
    let _worker = start(sandbox.worker().saga(&saga));
    saga.start(&mut sandbox.connect(), 1, &vec![0, 1]).unwrap();
    sandbox.wait_for_count("outbox.saga WHERE state <> 'running'", 1);
    let sent = "SELECT properties ->> 'correlation_id' FROM outbox.message";
    assert_eq!(sandbox.column(sent), json!([]));
}

#[test]
fn a_local_step_that_cancels_its_own_saga_is_told_to_refuse_instead() {
    let sandbox = Sandbox::new("orders");
    let by_name = named().sleep("any", DAY).finish();
    let saga = named()
        .local("check", move |conn, _| Ok(by_name.cancel(conn, 1)?))
        .finish();
    let _worker = start(sandbox.worker().saga(&saga));
    saga.start(&mut sandbox.connect(), 1, &vec![]).unwrap();
    sandbox.wait_for_count(
        "outbox.inbox WHERE error LIKE '%refuse that step instead%'",
        1,
    );
}
