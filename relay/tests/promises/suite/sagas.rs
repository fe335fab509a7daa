//! P7: each cell of the table of outcomes, with the participant played by a plain AMQP client.

use std::time::Duration;

use outbox_dev::{
    Sandbox,
    client::{Client, Received},
    http::Webhook,
    process::Process,
    proxy::Proxy,
    sandbox::HISTORY,
    wait_for,
};
use outbox_dev::{
    drivers::{Conn, HooksOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Command, Error, Message, Saga,
    saga::{State, Why},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Working, start};

on_each_driver!(
    in_turn:
    a_saga_completes_and_its_commands_have_the_documented_form,
    refused_before_the_pivot_undoes_the_earlier_steps,
    a_refused_pivot_undoes_the_earlier_steps_in_reverse,
    refused_after_the_pivot_or_in_an_undo_is_stuck_and_a_retry_is_a_new_generation,
    out_of_retries_before_the_pivot_undoes_that_step_too,
    out_of_retries_from_the_pivot_on_or_in_an_undo_is_stuck_until_a_late_ok,
    duplicate_failures_count_once_and_a_reply_with_no_outcome_is_one,
    a_person_resolves_only_what_can_no_longer_start_and_hears_of_a_contradiction,
    a_retry_asks_again_for_a_reply_that_did_not_decode,
    a_resolved_reply_must_decode,
    cancelling_undoes_the_step_in_flight_and_never_the_undos,
    a_key_starts_one_saga_however_many_try,
);

/// Every step is this command, with its own name as the body.
#[derive(Serialize, Deserialize)]
pub struct Do(pub String);

impl Message for Do {
    const NAME: &str = "do";
}

impl Command for Do {
    const SERVICE: &str = "plain";
    type Reply = i64;
}

pub fn says(text: &'static str) -> impl Fn(&Vec<i64>) -> Do {
    move |_| Do(text.into())
}

fn trip() -> Saga<Vec<i64>> {
    Saga::<Vec<i64>>::named("trip")
        .step("a", says("a"))
        .undo(says("undo a"))
        .step("b", says("b"))
        .on_reply(|data, reply| data.push(reply))
        .undo(says("undo b"))
        .pivot("pivot", says("pivot"))
        .then("last", says("last"))
        .on_completed_any(|conn, _| conn.run("INSERT INTO endings VALUES ('completed')"))
        .on_compensated_any(|conn, _, _| conn.run("INSERT INTO endings VALUES ('compensated')"))
}

pub struct Stage {
    pub worker: Option<Working>,
    pub relay: Process,
    pub link: Proxy,
    pub client: Client,
    pub webhook: Webhook,
    pub saga: Saga<Vec<i64>>,
    pub id: String,
    pub sandbox: Sandbox,
}

impl Stage {
    pub fn new(saga: Saga<Vec<i64>>) -> Self {
        outbox_dev::needs_a_broker();
        let (sandbox, webhook) = (Sandbox::new("orders"), Webhook::start());
        sandbox.run("CREATE TABLE endings (how text)");
        let link = Proxy::to(&sandbox.amqp_url);
        let relay = sandbox.relay_with(&[
            ("OUTBOX_ALERT_URL", &webhook.url),
            ("AMQP_URL", &link.url),
            ("OUTBOX_MAX_ATTEMPTS", "2"),
        ]);
        let client = sandbox.client();
        client
            .queue("plain")
            .bind("plain", "outbox.commands", "plain");
        let worker = Some(start(sandbox.worker().saga(&saga)));
        let id = saga.start_on(&mut sandbox.conn(), 1, &vec![]).unwrap();
        Self {
            worker,
            relay,
            link,
            client,
            webhook,
            saga,
            id,
            sandbox,
        }
    }

    /// A saga whose earlier commands have all been answered `ok`, and that command.
    fn at(step: &str) -> (Self, Received) {
        let stage = Self::new(trip());
        loop {
            let command = stage.client.get("plain");
            if command.json() == step {
                return (stage, command);
            }
            let refuse = step.starts_with("undo") && command.json() == "pivot";
            stage
                .client
                .reply(&command, if refuse { "refused" } else { "ok" }, "7");
        }
    }

    #[track_caller]
    pub fn expect(&self, body: &str) -> Received {
        let command = self.client.get("plain");
        assert_eq!(command.json(), body);
        command
    }

    #[track_caller]
    pub fn answer(&self, bodies: &[&str]) {
        bodies
            .iter()
            .for_each(|body| self.client.reply(&self.expect(body), "ok", "7"));
    }

    /// Moves the deadlines to now, once the commands have left.
    pub fn time_out(&self) {
        crate::wait_until_sent(&self.sandbox);
        self.sandbox
            .run("UPDATE outbox.saga_call SET deadline = now() WHERE deadline IS NOT NULL");
    }

    /// Fails or ignores the command until no retries are left.
    fn exhaust(&self, first: &Received) {
        let mut ids = vec![first.id().to_owned()];
        for retry in 0..4 {
            if retry % 2 == 0 {
                self.time_out()
            } else {
                self.client.reply(first, "failed", "broken")
            }
            if retry < 3 {
                let again = self.client.get("plain");
                assert_eq!(
                    (again.text(), again.correlation_id()),
                    (first.text(), first.correlation_id())
                );
                assert_eq!(
                    again.header_text("outbox-first-sent"),
                    first.header_text("outbox-first-sent")
                );
                assert!(
                    !ids.contains(&again.id().into()),
                    "each send is a new message"
                );
                ids.push(again.id().into());
            }
        }
    }

    #[track_caller]
    pub fn reaches(&self, state: State) -> outbox_lib::saga::Instance<Vec<i64>> {
        let conn = &mut self.sandbox.conn();
        wait_for(state.as_str(), || {
            self.saga
                .get_on(conn, 1)
                .ok()
                .filter(|saga| saga.state == state)
        })
    }

    #[track_caller]
    fn ends(&self, state: State) {
        self.reaches(state);
        assert_eq!(
            self.sandbox.column("SELECT how FROM endings"),
            json!([state.as_str()])
        );
        assert_eq!(
            (
                self.sandbox.count("outbox.dead_letter"),
                self.sandbox.count("outbox.saga_call"),
                self.client.depth("plain")
            ),
            (0, 0, 0)
        );
    }

    #[track_caller]
    fn is_stuck(&self, step: &str) {
        assert_eq!(self.reaches(State::Stuck).step.unwrap(), step);
        assert_eq!(
            self.client.get("outbox.dead").header_text("outbox-reason"),
            "saga_stuck"
        );
        self.webhook.wait_for("saga_stuck");
        assert_eq!(
            (
                &self.sandbox.cli_json(&["status"])["sagas_stuck"],
                self.client.depth("plain")
            ),
            (&json!(1), 0)
        );
    }

    pub fn cli(&self, command: &str, more: &[&str]) {
        self.sandbox
            .cli(&[&["saga", command, &self.id, "--yes"], more].concat());
    }

    pub fn cli_error(&self, command: &str, more: &[&str]) -> String {
        self.sandbox
            .cli_error(&[&["saga", command, &self.id, "--yes"], more].concat())
    }
}

fn a_saga_completes_and_its_commands_have_the_documented_form() {
    let (stage, command) = Stage::at("last");
    assert_eq!(
        (
            command.name(),
            command.header_text("outbox-step"),
            command.header_text("outbox-saga-id")
        ),
        ("do", "last".into(), stage.id.clone())
    );
    assert_eq!(
        command.0.properties.reply_to(),
        &Some("outbox.orders".into())
    );
    assert!(command.header("outbox-ordering-key").is_none());
    let time = |name| {
        command
            .header_text(name)
            .parse::<chrono::DateTime<chrono::Utc>>()
            .unwrap()
    };
    assert_eq!(
        (time("outbox-expires") - time("outbox-first-sent")).num_minutes(),
        4 * 30
    );
    (0..3).for_each(|_| stage.client.reply(&command, "ok", "not JSON, and not read"));
    stage.ends(State::Completed);
    assert_eq!(stage.reaches(State::Completed).data, [7]);
}

fn refused_before_the_pivot_undoes_the_earlier_steps() {
    let (stage, command) = Stage::at("b");
    stage.client.reply(&command, "refused", "no\0money");
    stage.answer(&["undo a"]);
    stage.ends(State::Compensated);
    assert_eq!(
        stage.reaches(State::Compensated).why,
        Some(Why::Refused {
            step: "b".into(),
            reason: "no\\0money".into()
        })
    );
}

fn a_refused_pivot_undoes_the_earlier_steps_in_reverse() {
    let (stage, command) = Stage::at("pivot");
    stage.client.reply(&command, "refused", "");
    stage.answer(&["undo b", "undo a"]);
    stage.ends(State::Compensated);
}

fn refused_after_the_pivot_or_in_an_undo_is_stuck_and_a_retry_is_a_new_generation() {
    for (body, step, rest, end) in [
        ("last", "last", &[][..], State::Completed),
        ("undo b", "b", &["undo a"], State::Compensated),
    ] {
        let (stage, command) = Stage::at(body);
        stage.client.reply(&command, "refused", "");
        stage.is_stuck(step);
        stage.sandbox.cli(&["dead", "discard", "--all", "--yes"]);
        assert_eq!(
            stage.sandbox.count("outbox.dead_letter"),
            1,
            "bulk actions leave it alone"
        );
        stage.cli("retry", &[]);
        let again = stage.expect(body);
        assert_ne!(again.correlation_id(), command.correlation_id());
        stage
            .client
            .reply(&command, "refused", "a late copy of the old answer");
        stage.client.reply(&again, "ok", "");
        stage.answer(rest);
        stage.ends(end);
    }
}

fn out_of_retries_before_the_pivot_undoes_that_step_too() {
    let (stage, command) = Stage::at("b");
    stage.exhaust(&command);
    let undo = stage.expect("undo b");
    assert_eq!(
        undo.header_text("outbox-first-sent"),
        command.header_text("outbox-first-sent")
    );
    stage.client.reply(&undo, "ok", "");
    stage.answer(&["undo a"]);
    stage.ends(State::Compensated);
}

fn out_of_retries_from_the_pivot_on_or_in_an_undo_is_stuck_until_a_late_ok() {
    for (body, step, rest, end) in [
        ("pivot", "pivot", &["last"][..], State::Completed),
        ("last", "last", &[], State::Completed),
        ("undo a", "a", &[], State::Compensated),
    ] {
        let (stage, command) = Stage::at(body);
        stage.exhaust(&command);
        stage.is_stuck(step);
        stage.client.reply(&command, "ok", "");
        stage.answer(rest);
        stage.ends(end);
    }
}

#[test]
fn a_saga_is_retried_and_raises_its_alert_while_its_service_is_down() {
    let (mut stage, command) = Stage::at("last");
    stage.worker = None;
    for _ in 0..3 {
        stage.time_out();
        stage.expect("last");
    }
    stage.time_out();
    stage.is_stuck("last");
    stage.cli("retry", &[]);
    assert_eq!(
        stage.expect("last").correlation_id(),
        command.correlation_id()
    );
    assert_eq!(stage.sandbox.count("outbox.dead_letter"), 0);
}

fn duplicate_failures_count_once_and_a_reply_with_no_outcome_is_one() {
    let (stage, command) = Stage::at("a");
    stage
        .sandbox
        .run("UPDATE outbox.service SET retry_base = '4 minutes'");
    let bare =
        lapin::BasicProperties::default().with_correlation_id(command.correlation_id().into());
    (0..10).for_each(|_| {
        assert!(
            stage
                .client
                .publish("outbox.commands", "orders", bare.clone(), b"7")
        )
    });
    stage
        .sandbox
        .wait_for_count("outbox.saga_call WHERE deadline < now() + '5 minutes'", 1);
    // The reply may overtake the relay's note that the command left late.
    stage
        .sandbox
        .run("SELECT outbox.sent_late(ARRAY[call], '{1}') FROM outbox.saga_call");
    assert_eq!(
        stage
            .sandbox
            .count("outbox.saga_call WHERE deadline < now() + '5 minutes'"),
        1
    );
    stage.client.reply(&command, "ok", "");
    stage.expect("b");
    let notes = stage.sandbox.column(&format!(
        "SELECT detail FROM {HISTORY} WHERE event IN ('failed', 'sent again')"
    ));
    assert_eq!(
        notes,
        json!(["the reply's header outbox-outcome is missing: set it to ok, refused or failed"])
    );
}

#[test]
fn an_outage_burns_no_retries_and_hides_no_reply() {
    let (stage, command) = Stage::at("a");
    crate::wait_until_sent(&stage.sandbox);
    stage.link.cut();
    stage.client.reply(&command, "ok", "");
    stage.time_out();
    let other = stage
        .saga
        .start_on(&mut stage.sandbox.conn(), 2, &vec![])
        .unwrap();
    stage.sandbox.run(&format!(
        "UPDATE outbox.saga_call SET deadline = now(), held_since = now() - interval '6 minutes'
         WHERE saga_id = '{other}';
         UPDATE outbox.message SET created_at = now() - interval '1 day'"
    ));
    stage.webhook.wait_for("saga_delayed");
    stage.link.mend();

    let commands = [stage.client.get("plain"), stage.client.get("plain")];
    let late = commands
        .iter()
        .find(|command| command.json() == "a")
        .unwrap();
    assert!(commands.iter().any(|command| command.json() == "b"));
    assert!(
        late.header_text("outbox-expires")
            .parse::<chrono::DateTime<chrono::Utc>>()
            .unwrap()
            > chrono::Utc::now() + Duration::from_secs(86_400)
    );
    stage
        .sandbox
        .wait_for_count("outbox.saga_call WHERE deadline > now() + '25 minutes'", 2);
    assert_eq!(stage.sandbox.count_in_history("'sent again'"), 0);
    assert!(stage.relay.log().contains("ALERT saga_delayed"));
}

#[test]
fn a_command_that_cannot_be_delivered_counts_as_failed_and_is_no_dead_letter() {
    let (stage, command) = Stage::at("pivot");
    stage.client.delete_queue("plain");
    stage.client.reply(&command, "ok", "");
    stage.reaches(State::Stuck);
    assert_eq!(
        stage
            .sandbox
            .column("SELECT reason FROM outbox.dead_letter WHERE error LIKE '%unroutable%'"),
        json!(["saga_stuck"])
    );
    assert_eq!(stage.sandbox.count("outbox.dead_letter"), 1);
}

fn a_person_resolves_only_what_can_no_longer_start_and_hears_of_a_contradiction() {
    let (stage, command) = Stage::at("pivot");
    assert!(
        stage
            .cli_error("cancel", &[])
            .contains("pivot has been sent")
    );
    assert!(stage.cli_error("retry", &[]).contains("not stuck"));
    stage.exhaust(&command);
    stage.reaches(State::Stuck);
    assert!(
        stage
            .cli_error("resolve", &["--refused"])
            .contains("may still start")
    );
    stage
        .sandbox
        .run("UPDATE outbox.saga_call SET expires_at = now()");
    stage.cli("resolve", &["--refused"]);
    stage.answer(&["undo b", "undo a"]);
    assert_eq!(stage.client.get("plain").name(), "outbox.release");
    stage.ends(State::Compensated);
    stage.client.reply(&command, "ok", "");
    stage.webhook.wait_for("saga_contradicted");
}

fn a_retry_asks_again_for_a_reply_that_did_not_decode() {
    let (stage, command) = Stage::at("b");
    stage.client.reply(&command, "ok", "{}");
    stage.is_stuck("b");
    stage
        .sandbox
        .run("UPDATE outbox.service SET max_attempts = 100");
    stage.cli("retry", &[]);
    stage.answer(&["b", "pivot", "last"]);
    stage.ends(State::Completed);
}

fn a_resolved_reply_must_decode() {
    let (stage, _) = Stage::at("b");
    assert!(
        stage
            .cli_error("resolve", &["--force", "--ok"])
            .contains("needs its reply")
    );
    assert!(
        stage
            .cli_error("resolve", &["--force", "--ok", "\"seven\""])
            .contains("cannot decode")
    );
    stage.cli("resolve", &["--force", "--ok", "42"]);
    stage.answer(&["pivot", "last"]);
    assert_eq!(stage.reaches(State::Completed).data, [42]);
}

fn cancelling_undoes_the_step_in_flight_and_never_the_undos() {
    let (stage, _) = Stage::at("b");
    stage.cli("cancel", &[]);
    let undo = stage.expect("undo b");
    stage.saga.cancel_on(&mut stage.sandbox.conn(), 1).unwrap();
    stage.client.reply(&undo, "ok", "");
    stage.answer(&["undo a"]);
    stage.ends(State::Compensated);
    stage.cli("forget", &[]);
    assert_eq!(
        stage.sandbox.count("outbox.saga_history") + stage.sandbox.count("outbox.saga"),
        0
    );
}

fn a_key_starts_one_saga_however_many_try() {
    let (sandbox, saga) = (Sandbox::new("orders"), trip());
    let mut connections = [(); 4].map(|()| sandbox.conn());
    let saga = &saga;
    let started = std::thread::scope(|scope| {
        let start = |conn: &mut Conn| saga.start_or_find_on(conn, "k", &vec![1]);
        connections
            .each_mut()
            .map(|conn| scope.spawn(move || conn.transaction(start).unwrap()))
            .map(|start| start.join().unwrap())
    });
    assert!(started.iter().all(|saga| saga.id == started[0].id));
    assert_eq!(started.iter().filter(|saga| saga.is_new).count(), 1);
    assert!(matches!(
        saga.start_on(&mut sandbox.conn(), "k", &vec![2]),
        Err(Error::KeyTaken { .. })
    ));
    let rolled_back = sandbox.conn().transaction(|conn| {
        saga.start_on(conn, "other", &vec![])
            .and(Err::<(), _>(Error::NotFound))
    });
    assert!(rolled_back.is_err());
    assert_eq!(
        (
            sandbox.count("outbox.saga"),
            sandbox.count("outbox.message")
        ),
        (1, 1)
    );
}
