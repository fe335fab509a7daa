//! The participant's side of P7, with real handlers. `../barrier.rs` has every rule, in SQL.

use std::sync::{Mutex, mpsc};

use outbox_dev::{Sandbox, drivers::Conn, on_each_driver};
use outbox_lib::{Answer, Context, Failure, Refused};
use serde_json::{Value, json};

use super::sagas::Do;
use crate::start;

on_each_driver!(
    in_turn:
    a_step_runs_once_and_never_after_its_undo,
    an_external_success_counts_although_its_claim_is_lost,
    a_deferred_step_takes_its_first_answer,
);

const SAGA: &str = "saga:00000000-0000-0000-0000-000000000001";

/// `call` is a step, a direction and a generation. The command's body is the same text.
fn arrive(sandbox: &Sandbox, call: &str) {
    sandbox.run(&format!(
        r#"SELECT outbox.receive('orders', NULL, 'do', 'outbox.commands', 'plain', NULL, NULL,
            '{{"outbox-saga-id": "s"}}', '{{"correlation_id": "{SAGA}:{call}", "reply_to": "q"}}',
            '"{call}"')"#
    ));
}

fn replies(sandbox: &Sandbox) -> Value {
    sandbox.column(
        "SELECT (headers ->> 'outbox-outcome') || ' ' || encode(payload, 'escape')
         FROM outbox.message ORDER BY position",
    )
}

fn a_step_runs_once_and_never_after_its_undo() {
    let sandbox = Sandbox::new("plain");
    sandbox.run("CREATE TABLE effects (seq bigserial, call text)");
    let _worker = start(
        sandbox
            .worker()
            .command(|conn: &mut Conn, Do(call), _: &Context| {
                conn.run(&format!("INSERT INTO effects (call) VALUES ('{call}')"))?;
                if call.starts_with("refused") {
                    Err(Refused::new("no").into())
                } else {
                    Ok(7)
                }
            }),
    );
    let calls = [
        "a:do:0",
        "a:do:0",
        "a:undo:0",
        "a:undo:0",
        "late:undo:0",
        "late:do:0",
        "refused:do:0",
        "refused:undo:0",
    ];
    for call in calls {
        arrive(&sandbox, call);
        sandbox.wait_for_count("outbox.inbox", 0);
    }
    assert_eq!(
        sandbox.column("SELECT call FROM effects ORDER BY seq"),
        json!(["a:do:0", "a:undo:0"])
    );
    let too_late = "failed the step came after its undo";
    assert_eq!(
        replies(&sandbox),
        json!([
            "ok 7",
            "ok 7",
            "ok 7",
            "ok 7",
            "ok null",
            too_late,
            "refused no",
            "ok null"
        ])
    );
}

fn an_external_success_counts_although_its_claim_is_lost() {
    let sandbox = Sandbox::new("plain");
    let (go_on, may_go_on) = mpsc::channel();
    let may_go_on = Mutex::new(may_go_on);
    let _worker = start(
        sandbox
            .worker()
            .external_command(move |_: Do, _: &Context| {
                Ok::<i64, Failure>(may_go_on.lock().unwrap().recv()?)
            }),
    );
    arrive(&sandbox, "a:do:0");
    sandbox.wait_for_count("outbox.barrier WHERE state = 'open'", 1);
    sandbox.run("UPDATE outbox.inbox SET claim = gen_random_uuid(), run_at = now() + '1 hour'");
    go_on.send(7).unwrap();
    sandbox.wait_for_count("outbox.barrier WHERE state = 'ok'", 1);
    assert_eq!(replies(&sandbox), json!(["ok 7"]));
}

fn a_deferred_step_takes_its_first_answer() {
    let sandbox = Sandbox::new("plain");
    let _worker = start(
        sandbox
            .worker()
            .external_command(|_: Do, _: &Context| Ok(Answer::<i64>::Deferred)),
    );
    arrive(&sandbox, "a:do:0");
    arrive(&sandbox, "b:do:0");
    sandbox.wait_for_count("outbox.barrier WHERE state = 'deferred'", 2);
    let (conn, a, b) = (
        &mut sandbox.conn(),
        format!("{SAGA}:a:do:0"),
        format!("{SAGA}:b:do:0"),
    );
    let counted = [
        conn.reply(&a, &7),
        conn.reply(&a, &8),
        conn.refuse(&a, "no"),
        conn.refuse(&b, "no"),
    ];
    assert_eq!(counted.map(Result::unwrap), [true, false, false, true]);
    assert_eq!(replies(&sandbox), json!(["ok 7", "refused no"]));
}
