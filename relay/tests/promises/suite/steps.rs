//! The further kinds of step, plans' versions, and mistakes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use outbox_dev::{
    drivers::{Conn, DefineOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Error, Saga,
    saga::{Objection, State, Why},
};
use serde_json::json;

use crate::{
    Tick, start,
    suite::sagas::{Do, Stage, says},
};

on_each_driver!(
    in_turn:
    a_refused_branch_undoes_the_one_still_in_flight,
    local_conditional_sleeping_and_waiting_steps_run_in_turn,
    a_signal_that_never_comes_undoes_the_saga_and_is_then_too_late,
    the_sagas_deadline_counts_only_until_its_pivot,
    a_panic_or_undecodable_data_parks_one_saga_until_it_is_retried,
    a_rolling_deploy_forward_and_back_strands_no_saga_unnoticed,
    mistakes_in_a_definition_are_named,
);

/// How long a test waits for a saga.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const DAY: Duration = Duration::from_secs(86_400);

pub fn named() -> Saga<Vec<i64>, outbox_lib::saga::Start> {
    Saga::<Vec<i64>>::named("trip")
}

fn a_refused_branch_undoes_the_one_still_in_flight() {
    let saga = named()
        .step("first", says("first"))
        .undo(says("undo first"));
    let saga = saga
        .step("a", says("a"))
        .undo(says("undo a"))
        .alongside("b", says("b"))
        .undo(says("undo b"));
    let stage = Stage::new(saga.step("never", says("never")).finish());
    stage.answer(&["first"]);
    let (a, b) = (stage.expect("a"), stage.expect("b"));
    stage.client.reply(&a, "refused", "");
    let undo = stage.expect("undo b");
    stage.client.reply(&b, "ok", "7");
    stage.client.reply(&undo, "ok", "");
    stage.answer(&["undo first"]);
    stage.reaches(State::Compensated);
    assert_eq!(stage.client.depth("plain"), 0);
}

fn local_conditional_sleeping_and_waiting_steps_run_in_turn() {
    let saga = named()
        .local_any("note", |conn, _| {
            Ok(conn
                .run("INSERT INTO endings VALUES ('noted')")
                .map(|()| 1)?)
        })
        .on_reply(|data, reply| data.push(reply))
        .step("skipped", says("skipped"))
        .undo(says("undo skipped"))
        .only_if(Vec::is_empty)
        .sleep("nap", DAY)
        .on_reply(|data, ()| data.push(0))
        .wait_for::<Tick>("approval")
        .on_reply(|data, tick| data.push(tick.0))
        .step("last", |data| Do(format!("{data:?}")));
    let stage = Stage::new(saga.finish());
    stage
        .sandbox
        .wait_for_count("outbox.saga WHERE step = 'nap'", 1);
    let early = [2, 3].map(|tick| {
        stage
            .saga
            .signal_on(&mut stage.sandbox.conn(), 1, &Tick(tick))
            .is_ok()
    });
    assert_eq!(early, [true, false]);
    assert_eq!(
        stage
            .saga
            .wait_on(&stage.sandbox.any_pool(), 1, Duration::from_millis(10))
            .unwrap()
            .step
            .unwrap(),
        "nap"
    );
    stage.time_out();
    stage.answer(&["[1, 0, 2]"]);
    assert_eq!(
        stage
            .saga
            .wait_on(&stage.sandbox.any_pool(), 1, PATIENCE)
            .unwrap()
            .state,
        State::Completed
    );
    let history = stage.saga.history_on(&mut stage.sandbox.conn(), 1).unwrap();
    assert!(history.iter().any(|line| line.event == "skipped"));
    assert_eq!(
        stage.sandbox.column("SELECT how FROM endings"),
        json!(["noted"])
    );
}

fn a_signal_that_never_comes_undoes_the_saga_and_is_then_too_late() {
    let undo =
        |conn: &mut Conn, _: &Vec<i64>| Ok(conn.run("INSERT INTO endings VALUES ('undone')")?);
    let stage = Stage::new(
        named()
            .local_any("note", |_, _| Ok(()))
            .undo_local_any(undo)
            .wait_for::<Tick>("approval")
            .finish(),
    );
    stage
        .sandbox
        .wait_for_count("outbox.saga WHERE step = 'approval'", 1);
    stage.time_out();
    assert_eq!(
        stage.reaches(State::Compensated).why,
        Some(Why::GaveUp {
            step: "approval".into()
        })
    );
    assert_eq!(
        stage.sandbox.column("SELECT how FROM endings"),
        json!(["undone"])
    );
    assert!(matches!(
        stage.saga.signal_on(&mut stage.sandbox.conn(), 1, &Tick(1)),
        Err(Error::NotAllowed {
            reason: Objection::TurnedBack,
            ..
        })
    ));
}

fn the_sagas_deadline_counts_only_until_its_pivot() {
    for (answered, end) in [(0, State::Compensated), (1, State::Completed)] {
        let stage = Stage::new(
            named()
                .deadline(DAY)
                .step("a", says("a"))
                .undo(says("undo a"))
                .pivot("pivot", says("pivot"))
                .finish(),
        );
        stage.answer(&["a"][..answered]);
        let command = stage.client.get("plain");
        stage
            .sandbox
            .run("UPDATE outbox.saga_call SET deadline = now() WHERE step = ''");
        stage.sandbox.wait_for_count(
            "outbox.saga_call WHERE step = '' AND deadline IS NOT NULL",
            0,
        );
        stage.client.reply(
            &if answered == 0 {
                stage.expect("undo a")
            } else {
                command
            },
            "ok",
            "",
        );
        assert_eq!(
            stage.reaches(end).why,
            (answered == 0).then_some(Why::Deadline)
        );
    }
}

fn a_panic_or_undecodable_data_parks_one_saga_until_it_is_retried() {
    let mended = Arc::new(AtomicBool::new(false));
    let is_mended = mended.clone();
    let saga = named()
        .step("a", says("a"))
        .on_reply(move |_, reply| assert!(reply != 13 || is_mended.load(SeqCst), "unlucky"));
    let stage = Stage::new(saga.finish());
    let first = stage.expect("a");
    let [second, third] = [2, 3].map(|key| {
        stage
            .saga
            .start_on(&mut stage.sandbox.conn(), key, &vec![])
            .unwrap();
        stage.expect("a")
    });
    stage
        .sandbox
        .run("UPDATE outbox.saga SET data = '\"another shape\"' WHERE key = '2'");
    [(first, "13"), (second, "1"), (third, "1")]
        .iter()
        .for_each(|(command, reply)| stage.client.reply(command, "ok", reply));
    let states = || {
        stage
            .sandbox
            .column("SELECT state FROM outbox.saga ORDER BY key")
    };
    outbox_dev::wait_until("two to be parked", || {
        states() == json!(["stuck", "stuck", "completed"])
    });
    assert_eq!(
        stage.sandbox.count(
            "outbox.dead_letter WHERE reason = 'saga_stuck' AND error ~ 'unlucky|cannot decode'"
        ),
        2
    );

    mended.store(true, SeqCst);
    stage.cli("retry", &[]);
    stage.reaches(State::Completed);
    assert_eq!(stage.sandbox.count("outbox.dead_letter"), 1);
}

fn a_rolling_deploy_forward_and_back_strands_no_saga_unnoticed() {
    let old = named().step("a", says("old a")).finish();
    let new = named()
        .version(2)
        .step("a", says("new a"))
        .step("b", says("new b"))
        .finish();
    let mut stage = Stage::new(old.clone());
    let pool = stage.sandbox.any_pool();
    let unversioned = named().step("a", says("a")).step("b", says("b"));
    assert!(
        stage
            .sandbox
            .worker()
            .saga(&unversioned)
            .start()
            .err()
            .unwrap()
            .to_string()
            .contains(".version(2)")
    );
    assert!(
        unversioned
            .start_on(&mut stage.sandbox.conn(), 9, &vec![])
            .is_err()
    );

    stage.worker = Some(start(stage.sandbox.worker().saga(&old).saga(&new)));
    stage.answer(&["old a"]);
    stage.reaches(State::Completed);
    new.start_on(&mut stage.sandbox.conn(), 2, &vec![]).unwrap();

    stage.worker = Some(start(stage.sandbox.worker().saga(&old)));
    stage.answer(&["new a"]);
    stage.sandbox.run(
        "UPDATE outbox.handler SET seen_at = now() - interval '1 minute' WHERE name LIKE '%:2'",
    );
    assert!(
        stage
            .webhook
            .wait_for("unserved_plan")
            .contains("trip version 2")
    );

    stage.worker = Some(start(stage.sandbox.worker().saga(&new)));
    stage.answer(&["new b"]);
    assert_eq!(
        new.wait_on(&pool, 2, PATIENCE).unwrap().state,
        State::Completed
    );
    stage.webhook.wait_for("recovered");
}

fn mistakes_in_a_definition_are_named() {
    let sandbox = outbox_dev::Sandbox::new("orders");
    for (saga, words) in [
        (named().finish(), "no steps"),
        (
            named()
                .step("a", says(""))
                .undo(says(""))
                .undo(says(""))
                .finish(),
            "two undos",
        ),
        (
            named().pivot("a", says("")).only_if(|_| true).finish(),
            "cannot be skipped",
        ),
        (
            named().step("a", says("")).step("a", says("")).finish(),
            "two steps are named",
        ),
        (named().step("a:b", says("")).finish(), "letters, digits"),
        (
            named()
                .local_any("a", |_, _| Ok(()))
                .undo(says(""))
                .finish(),
            "must go to the service that runs the step",
        ),
        (
            named()
                .pivot("a", says(""))
                .alongside("b", says(""))
                .finish(),
            "alongside the pivot",
        ),
    ] {
        let error = saga
            .start_on(&mut sandbox.conn(), 1, &vec![])
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}
