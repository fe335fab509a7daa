//! Changing a saga's code while some are unfinished.

use outbox_dev::{
    Sandbox,
    drivers::{DefineOnAny, SagaOnAny},
    http::Webhook,
    on_each_driver,
};
use outbox_lib::{
    Error, Saga,
    saga::{SagaData, State},
};

use super::steps::{DAY, PATIENCE, named};
use crate::{Tick, start};

on_each_driver!(a_check_before_a_deploy_names_each_saga_that_the_code_could_not_go_on_with);

fn with_items<Data: SagaData + Send + Sync, Item: SagaData + Send + Sync + Default>(
    version: u16,
) -> Saga<Data> {
    let saga = Saga::<Data>::named("trip").version(version);
    saga.for_each(
        "lines",
        |_| vec![Item::default()],
        |each| each.sleep("nap", DAY),
    )
    .finish()
}

fn a_check_before_a_deploy_names_each_saga_that_the_code_could_not_go_on_with() {
    let sandbox = Sandbox::new("orders");
    let [one, two] = [1, 2].map(with_items::<i64, i64>);
    let conn = &mut sandbox.conn();
    let ids = [(&one, 1), (&one, 300), (&two, 3), (&two, 400)]
        .map(|(saga, n)| saga.start_on(conn, n, &n).unwrap());
    let worker = start(sandbox.worker().saga(&two));
    two.cancel_on(conn, 400).unwrap();
    two.wait_on(&sandbox.any_pool(), 400, PATIENCE).unwrap();
    drop(worker);

    let with_two = || sandbox.worker().saga(&two);
    assert_eq!(with_two().saga(&one).check_sagas().unwrap(), 3);
    for (worker, wrong, words) in [
        (with_two(), &ids[..2], "lacks this version"),
        (
            with_two().saga(&with_items::<u8, i64>(1)),
            &ids[1..2],
            "cannot decode the saga's data",
        ),
        (
            with_two().saga(&with_items::<i64, String>(1)),
            &ids[..2],
            "lines[0]: cannot decode",
        ),
        (
            with_two().saga(&named().sleep("other", DAY)),
            &ids[..2],
            "differ from its stored version",
        ),
    ] {
        let Err(Error::IncompatibleSagas { count, examples }) = worker.check_sagas() else {
            panic!("{words}");
        };
        assert_eq!(count, wrong.len());
        assert!(
            examples
                .iter()
                .all(|saga| wrong.contains(&saga.id) && saga.problem.contains(words)),
            "{examples:?}"
        );
    }

    let listed = |filters: &[&str]| {
        sandbox
            .cli_json(&[&["saga", "list"], filters].concat())
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(
        [
            listed(&["--version", "2"]),
            listed(&["--unfinished"]),
            listed(&["--unfinished", "--version", "2"])
        ],
        [2, 3, 1]
    );
    assert!(sandbox.cli(&["saga", "list"]).contains("VERSION"));
}

#[test]
fn a_worker_that_cannot_decode_a_saga_raises_an_alert_and_goes_on_with_the_others() {
    fn saga<Data: SagaData + Send + Sync>() -> Saga<Data> {
        Saga::<Data>::named("trip")
            .local_any("a", |_, _| Ok(()))
            .wait_for::<Tick>("b")
            .on_reply(|_, _| ())
            .finish()
    }
    let (sandbox, webhook) = (Sandbox::new("orders"), Webhook::start());
    let (old, new) = (saga::<i64>(), saga::<u8>());
    let _relay = sandbox.relay_with(&[
        ("OUTBOX_ALERT_URL", &webhook.url),
        ("OUTBOX_MAX_ATTEMPTS", "100"),
    ]);
    let (conn, pool) = (&mut sandbox.conn(), &sandbox.any_pool());
    for n in [300, 1] {
        old.start_on(conn, n, &n).unwrap();
        old.signal_on(conn, n, &Tick(1)).unwrap();
    }
    let worker = start(sandbox.worker().saga(&new));
    assert_eq!(
        old.wait_on(pool, 1, PATIENCE).unwrap().state,
        State::Completed
    );
    assert!(
        webhook
            .wait_for("undecodable_saga")
            .contains("trip version 1")
    );
    drop(worker);

    let _rolled_back = start(sandbox.worker().saga(&old));
    sandbox.run("UPDATE outbox.inbox SET run_at = now() WHERE claim IS NULL");
    assert_eq!(
        old.wait_on(pool, 300, PATIENCE).unwrap().state,
        State::Completed
    );
}
