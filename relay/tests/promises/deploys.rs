//! Sagas that are in flight while old and new code of one service run side by side.

use std::time::Duration;

use lapin::BasicProperties;
use outbox_dev::{
    client::{table, text},
    wait_until,
};
use outbox_lib::{Command, Message, Saga, Worker, saga::State};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    start,
    suite::sagas::{Do, Stage, says},
};

/// [`Do`], after a release has moved it to another service.
#[derive(Serialize, Deserialize)]
struct Moved(String);

impl Message for Moved {
    const NAME: &str = "do";
}

impl Command for Moved {
    const SERVICE: &str = "elsewhere";
    type Reply = i64;
}

fn named() -> Saga<Vec<i64>, outbox_lib::saga::Start> {
    Saga::<Vec<i64>>::named("trip")
}

#[test]
fn an_undo_and_a_release_go_where_their_step_went() {
    let old = named()
        .step("a", says("a"))
        .undo(says("undo a"))
        .step("b", says("b"))
        .finish();
    let moved = |text: &'static str| move |_: &Vec<i64>| Moved(text.into());
    let new = named()
        .step("a", moved("a"))
        .undo(moved("undo a"))
        .step("b", moved("b"))
        .finish();
    let mut stage = Stage::new(old);
    stage
        .client
        .queue("elsewhere")
        .bind("elsewhere", "outbox.commands", "elsewhere");
    let reply_with_locks = |stage: &Stage, command: &outbox_dev::client::Received| {
        let headers = table([
            ("outbox-outcome", text("ok")),
            ("outbox-locks", true.into()),
        ]);
        let reply = BasicProperties::default()
            .with_correlation_id(command.correlation_id().into())
            .with_headers(headers);
        assert!(
            stage
                .client
                .publish("outbox.commands", "orders", reply, b"7")
        );
    };
    reply_with_locks(&stage, &stage.expect("a"));
    let given_up = stage.expect("b");

    stage.worker = None;
    stage.worker = Some(start(Worker::new(stage.sandbox.pool()).saga(&new)));
    stage.cli("cancel", &[]);
    stage.answer(&["undo a"]);
    assert_eq!(stage.client.get("plain").name(), "outbox.release");
    stage.reaches(State::Compensated);
    reply_with_locks(&stage, &given_up);
    assert_eq!(
        stage.client.get("plain").name(),
        "outbox.release",
        "after the saga's end too"
    );
    assert_eq!(stage.client.depth("elsewhere"), 0);
}

#[test]
fn what_the_running_code_reads_does_not_depend_on_who_started_last() {
    let old = named()
        .step("a", says("a"))
        .retries(1)
        .step("b", says("b"))
        .finish();
    let keep = |data: &mut Vec<i64>, reply| data.push(reply);
    let new = named()
        .step("a", says("a"))
        .on_reply(keep)
        .retries(9)
        .step("b", says("b"))
        .on_reply(keep)
        .finish();
    let stage = Stage::new(new);
    drop(start(Worker::new(stage.sandbox.pool()).saga(&old)));

    stage.answer(&["a"]);
    stage.expect("b");
    assert_eq!(stage.reaches(State::Running).data, [7]);
    assert!(
        stage
            .cli_error("resolve", &["--force", "--ok"])
            .contains("needs its reply")
    );
    stage.cli("resolve", &["--force", "--ok", "8"]);
    assert_eq!(stage.reaches(State::Completed).data, [7, 8]);
    // The relay's timers follow the stored plan.
    stage.sandbox.wait_for_count(
        "outbox.plan WHERE definition #> '{steps,0,retries}' = '9'",
        1,
    );
}

#[test]
fn old_code_keeps_the_fields_that_new_code_has_added_or_renamed() {
    outbox_dev::needs_a_broker();
    #[derive(Serialize, Deserialize)]
    struct Old {
        receipt: Option<i64>,
    }
    #[derive(Serialize, Deserialize)]
    struct New {
        coupon: Option<String>,
        #[serde(alias = "receipt")]
        receipt_number: Option<i64>,
    }
    let old = Saga::<Old>::named("order")
        .step("a", |_| Do("a".into()))
        .on_reply(|order, n| order.receipt = Some(n));
    let new = Saga::<New>::named("order")
        .step("a", |_| Do("a".into()))
        .on_reply(|order, n| order.receipt_number = Some(n));
    let sandbox = outbox_dev::Sandbox::new("orders");
    let (_relay, client) = (sandbox.relay(), sandbox.client());
    client
        .queue("plain")
        .bind("plain", "outbox.commands", "plain");
    let _worker = start(Worker::new(sandbox.pool()).saga(&old));
    sandbox
        .with_conn(|conn| {
            new.start(
                conn,
                1,
                &New {
                    coupon: Some("A".into()),
                    receipt_number: None,
                },
            )
        })
        .unwrap();
    client.reply(&client.get("plain"), "ok", "7");
    let ended = new
        .wait(&sandbox.pool(), 1, Duration::from_secs(60))
        .unwrap();
    assert_eq!(
        json!(ended.data),
        json!({"coupon": "A", "receipt_number": 7})
    );
}

#[test]
fn a_reply_for_a_saga_whose_version_has_left_the_code_does_not_wait_for_ever() {
    let mut stage = Stage::new(named().step("a", says("a")).finish());
    let command = stage.expect("a");
    stage.client.reply(&command, "ok", "");
    stage.reaches(State::Completed);
    stage.worker = None;
    stage
        .sandbox
        .with_conn(|conn| stage.saga.start(conn, 2, &vec![]))
        .unwrap();
    for command in [command, stage.expect("a")] {
        stage.client.reply(&command, "ok", "");
    }
    stage.sandbox.wait_for_count("outbox.inbox", 2);
    stage.sandbox.run(
        "UPDATE outbox.inbox SET run_at = run_at - interval '2 minutes';
         UPDATE outbox.handler SET seen_at = seen_at - interval '2 minutes'",
    );
    let waiting = || {
        stage
            .sandbox
            .column("SELECT key FROM outbox.inbox JOIN outbox.saga ON saga.id = saga_id")
    };
    wait_until("only the unfinished saga's reply to be left", || {
        waiting() == json!(["2"])
    });
}
