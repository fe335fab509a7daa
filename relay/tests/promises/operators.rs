//! A person's action does what the person meant, or nothing.

use std::{
    io::{Read, Write},
    process::Stdio,
};

use diesel::{PgConnection, connection::SimpleConnection};
use outbox_dev::{Sandbox, http, wait_until};
use outbox_lib::{Failure, Saga, Worker, saga::State};
use serde_json::json;

use crate::{
    start,
    suite::sagas::{Stage, says},
};

fn two_steps() -> Saga<Vec<i64>> {
    Saga::<Vec<i64>>::named("trip")
        .pivot("a", says("a"))
        .retries(0)
        .then("b", says("b"))
        .finish()
}

#[test]
fn a_step_that_was_resolved_by_hand_is_reversed_by_hand() {
    let undo = |conn: &mut PgConnection, _: &i64| Ok(conn.batch_execute("DELETE FROM effects")?);
    let saga = Saga::<i64>::named("trip")
        .local("charge", |_, _| {
            Err::<(), _>(Failure::never("the till is broken"))
        })
        .undo_local(undo)
        .local("ship", |_, _| Err::<(), _>(Failure::refused("no courier")))
        .finish();
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE TABLE effects (); UPDATE outbox.service SET retry_base = '4 minutes'");
    let _worker = start(Worker::new(sandbox.pool()).saga(&saga));
    let id = sandbox.with_conn(|conn| saga.start(conn, 1, &0)).unwrap();
    let settles = || {
        let saga = saga
            .wait(&sandbox.pool(), 1, std::time::Duration::from_secs(60))
            .unwrap();
        (saga.state, saga.step)
    };
    sandbox.wait_in_history("'failed'", 1);
    sandbox.run("INSERT INTO effects DEFAULT VALUES");
    sandbox.cli(&["saga", "resolve", &id, "--ok", "--yes"]);

    assert_eq!(settles(), (State::Stuck, Some("charge".into())));
    assert!(
        sandbox
            .cli(&["saga", "show", &id])
            .contains("reverse whatever is left")
    );
    assert_eq!(sandbox.count("outbox.alert WHERE reason = 'saga_stuck'"), 1);
    sandbox.cli(&["saga", "retry", "--all", "--yes"]);
    assert_eq!(
        settles(),
        (State::Stuck, Some("charge".into())),
        "a retry cannot make it pass for undone"
    );
    sandbox.cli(&["saga", "resolve", &id, "--ok", "--yes"]);
    assert_eq!(settles(), (State::Compensated, None));
}

#[test]
fn a_contradiction_does_not_make_the_saga_forget_the_work_done_by_hand() {
    let stage = Stage::new(
        Saga::<Vec<i64>>::named("trip")
            .step("a", says("a"))
            .undo(says("undo a"))
            .step("b", says("b"))
            .finish(),
    );
    let first = stage.expect("a");
    stage.cli("resolve", &["--ok", "--force"]);
    let second = stage.expect("b");
    (0..2).for_each(|_| stage.client.reply(&first, "refused", ""));
    stage.webhook.wait_for("saga_contradicted");
    stage.client.reply(&second, "refused", "");
    stage.answer(&["undo a"]);
    stage.reaches(State::Stuck);
    assert_eq!(stage.sandbox.count_in_history("'contradicted'"), 1);
}

#[test]
fn the_cli_does_nothing_to_a_saga_that_moved_while_it_asked() {
    let undoable = || {
        Saga::<Vec<i64>>::named("trip")
            .step("a", says("a"))
            .step("b", says("b"))
            .finish()
    };
    for action in [&["resolve", "--ok", "--force"][..], &["cancel"]] {
        let stage = Stage::new(undoable());
        let command = stage.expect("a");
        let mut cli = stage
            .sandbox
            .command(&[&["saga", action[0], &stage.id], &action[1..]].concat());
        let mut cli = cli
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = cli.stderr.take().unwrap();
        said.read_exact(&mut [0]).expect("its question");

        stage.client.reply(&command, "ok", "");
        stage.expect("b");
        cli.stdin.take().unwrap().write_all(b"y\n").unwrap();
        let said = std::io::read_to_string(said).unwrap();
        assert!(
            !cli.wait().unwrap().success() && said.contains("has moved since"),
            "{said}"
        );
        assert_eq!(stage.reaches(State::Running).step.unwrap(), "b");
    }
}

#[test]
fn the_console_does_nothing_to_a_saga_that_got_stuck_again_at_the_same_step() {
    let stage = Stage::new(two_steps());
    let (_console, url) = crate::night::console(&stage.sandbox, &[]);
    let gets_stuck = |times| {
        stage.client.reply(&stage.expect("a"), "failed", "broken");
        stage.sandbox.wait_in_history("'stuck'", times);
    };
    // The hidden fields of the page's last form, as a browser would send them.
    let form_of = |path: &str| {
        let (_, page) = http::request("GET", &format!("{url}{path}"), "").unwrap();
        let fields = page
            .rsplit("<form")
            .next()
            .unwrap()
            .split("type=\"hidden\" name=\"")
            .skip(1)
            .map(|field| {
                let (name, rest) = field.split_once("\" value=\"").unwrap();
                (name, rest.split('"').next().unwrap())
            });
        url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(fields)
            .finish()
    };
    let post = |path: &str, form: &str| {
        let headers = [
            ("content-type", "application/x-www-form-urlencoded"),
            ("origin", &url),
        ];
        http::request_with("POST", &format!("{url}{path}"), &headers, form).unwrap()
    };
    let page = format!("/sagas/{}", stage.id);
    gets_stuck(1);
    let (resolve, retry_all) = (form_of(&page), form_of("/sagas"));
    stage.cli("retry", &[]);
    gets_stuck(2);

    let (status, body) = post(&page, &resolve);
    assert!(
        status == 422 && body.contains("has moved since"),
        "{status} {body}"
    );
    assert_eq!(post("/sagas/retry", &retry_all).0, 303);
    assert_eq!(stage.sandbox.count_in_history("'retried', 'resolved'"), 1);
    assert_eq!(post(&page, &form_of(&page)).0, 303);
    wait_until("it to end", || {
        stage.sandbox.column("SELECT state FROM outbox.saga") == json!(["compensated"])
    });
}

#[test]
fn a_script_and_a_program_can_name_the_move_that_was_seen() {
    let stage = Stage::new(two_steps());
    stage.client.reply(&stage.expect("a"), "failed", "broken");
    let seen = stage.reaches(State::Stuck).last_move;
    assert_eq!(
        stage.sandbox.cli_json(&["saga", "show", &stage.id])["last_move"],
        seen
    );
    let retry = || {
        stage
            .sandbox
            .with_conn(|conn| stage.saga.at_move(1, seen).retry(conn))
    };
    retry().unwrap();
    stage.client.reply(&stage.expect("a"), "failed", "broken");
    let now = stage.reaches(State::Stuck).last_move;

    assert!(retry().unwrap_err().to_string().contains("has moved since"));
    assert!(
        stage
            .cli_error("resolve", &["--ok", "--at-move", &seen.to_string()])
            .contains("has moved since")
    );
    stage.cli("resolve", &["--ok", "--at-move", &now.to_string()]);
    stage.expect("b");
}

#[test]
fn a_resolution_that_no_worker_has_read_yet_still_counts_as_work_done_by_hand() {
    let saga = Saga::<Vec<i64>>::named("trip")
        .step("a", says("a"))
        .on_reply(|data, n| data.push(n))
        .undo(says("undo a"));
    let mut stage = Stage::new(saga.finish());
    stage
        .sandbox
        .run("UPDATE outbox.service SET retry_base = '4 minutes'");
    stage.client.reply(&stage.expect("a"), "failed", "broken");
    stage.sandbox.wait_in_history("'failed'", 1);
    stage.worker = None;
    let conn = &mut stage.sandbox.connect();
    stage
        .saga
        .resolve(conn, 1, outbox_lib::saga::Resolution::Ok(Some(json!(7))))
        .unwrap();
    stage.saga.cancel(conn, 1).unwrap();
    stage.worker = Some(start(Worker::new(stage.sandbox.pool()).saga(&stage.saga)));
    stage.answer(&["undo a"]);
    stage.reaches(State::Stuck);
}
