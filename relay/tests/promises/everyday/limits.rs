//! Pauses, limits across processes, and retries for a time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use diesel::{Connection, PgConnection, connection::SimpleConnection};
use outbox_dev::{Sandbox, WAITING_FOR_A_LOCK, on_each_transport, wait_until};
use outbox_lib::{
    Context, Failure, Message, Worker,
    saga::State,
    testing::{self, Kit},
};
use serde_json::json;

use super::{Placed, deliver, note, noting};
use crate::{
    Tick, start,
    suite::{
        sagas::{Do, says},
        steps::{DAY, named},
    },
};

on_each_transport!(a_saga_uses_no_retries_while_another_service_has_paused_its_command);

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn no_second_has_more_starts_than_the_rate_and_other_names_do_not_wait() {
    let sandbox = noting();
    sandbox.run(
        "CREATE TABLE starts (at timestamptz);
         CREATE FUNCTION note_start() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO starts VALUES (NEW.claimed_at); RETURN NULL; END $$;
         CREATE TRIGGER note_start AFTER UPDATE ON outbox.inbox FOR EACH ROW
             WHEN (NEW.name = 'slow' AND OLD.claim IS NULL AND NEW.claim IS NOT NULL)
             EXECUTE FUNCTION note_start()",
    );
    let worker = || {
        Worker::new(sandbox.pool())
            .listener("fast", note)
            .listener("slow", note)
    };
    let _workers = [(); 3].map(|()| start(worker().rate_limit(10, SECOND)));
    deliver(&sandbox, "order.placed", 1..=600, 0);
    sandbox.wait_for_count("notes WHERE who = 'fast'", 600);
    wait_until("some seconds' worth", || sandbox.count("starts") > 35);
    let crowded = "(SELECT at - lag(at, 10) OVER (ORDER BY at) AS span FROM starts) t
        WHERE span < '1 second'";
    assert_eq!(sandbox.count(crowded), 0);
    assert!(sandbox.count("outbox.inbox WHERE attempts = 0") > 0);

    assert!(
        sandbox
            .cli(&["limit", "slow", "--rate", "1000/s"])
            .contains("1000/1s")
    );
    let _restarted = start(worker().rate_limit(10, SECOND));
    assert_eq!(sandbox.cli_json(&["status"])["limits"][0]["rate"], 1000);
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(sandbox.cli(&["limit", "slow", "--reset"]), "slow: 10/1s.\n");
    let _without_limit = start(worker());
    assert_eq!(sandbox.count("outbox.control"), 0);
}

#[test]
fn concurrency_counts_across_workers() {
    let sandbox = noting();
    let [running, most] = [(); 2].map(|()| Arc::new(AtomicI64::new(0)));
    let _workers = [(); 3].map(|()| {
        let (running, most) = (running.clone(), most.clone());
        let call = move |_: Placed, _: &Context| {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            thread::sleep(Duration::from_millis(40));
            running.fetch_sub(1, SeqCst);
            Ok(())
        };
        start(
            Worker::new(sandbox.pool())
                .external_event(call)
                .global_concurrency(2),
        )
    });
    deliver(&sandbox, "order.placed", 1..=50, 0);
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(most.load(SeqCst), 2);
}

#[test]
fn a_pause_holds_one_name_and_shows_in_status_and_the_audit_log() {
    let sandbox = noting();
    let worker = Worker::new(sandbox.pool())
        .listener("email", note)
        .listener("search", note);
    let _worker = start(worker);
    sandbox.wait_for_count("outbox.handler", 2);
    assert!(
        sandbox
            .cli_error(&["pause", "emial"])
            .contains("email, search")
    );
    assert!(
        sandbox
            .cli_error(&["pause", "order.placed"])
            .contains("only to listeners")
    );
    assert!(
        sandbox
            .cli_error(&["limit", "email", "--rate", "ten"])
            .contains("10/s")
    );
    sandbox.cli(&[
        "pause",
        "email",
        "--why",
        "a new template",
        "--operator",
        "on-call",
    ]);
    deliver(&sandbox, "order.placed", 1..=20, 2);
    // One of them was in the hands of a worker that died.
    sandbox.run("UPDATE outbox.inbox SET suspect = true WHERE name = 'email' AND message_id = '1'");
    sandbox.wait_for_count("notes WHERE who = 'search'", 20);
    assert_eq!(sandbox.value("SELECT outbox.heartbeat('{email}')"), false);
    assert_eq!(sandbox.count("outbox.inbox WHERE claimed_at IS NULL"), 20);

    assert!(sandbox.cli(&["status"]).contains("PAUSED"));
    sandbox.run("UPDATE outbox.service SET alert_age = '1 ms'");
    sandbox.wait_for_trouble("old_inbox", "is paused");
    sandbox.cli(&["resume", "email"]);
    sandbox.wait_for_count("notes WHERE who = 'email'", 20);
    let audit = sandbox.cli_json(&["audit"]);
    assert_eq!(
        json!([
            audit[0]["action"],
            audit[1]["action"],
            audit[1]["who"],
            audit[1]["why"]
        ]),
        json!(["resume", "pause", "on-call", "a new template"])
    );
}

#[test]
fn a_listener_and_the_handler_that_it_replaced_are_paused_and_limited_as_one() {
    let sandbox = noting();
    let claim = |name: &str| {
        sandbox.count(&format!(
            "outbox.claim('{{{name}}}', 10, alone => false, protocol => 2)"
        ))
    };
    sandbox.run(
        "SELECT outbox.subscribe(pattern => 'placed'), outbox.heartbeat('{placed}'),
             outbox.pause('placed'), outbox.set_limit('placed', concurrency => 1)",
    );
    deliver(&sandbox, "placed", 1..=6, 6);
    sandbox.run(REPLACE_HANDLER);
    assert_eq!(
        sandbox.column("SELECT action FROM outbox.audit WHERE targets[1] LIKE 'email%' ORDER BY 1"),
        json!(["limit", "pause"])
    );
    assert_eq!(claim("email"), 0);
    sandbox.cli(&["resume", "email"]);
    assert_eq!(claim("email"), 1);
    sandbox.cli(&["limit", "email", "--concurrency", "3"]);
    assert_eq!(claim("email"), 2);

    sandbox.cli(&["limit", "placed", "--reset"]);
    for name in ["email", "placed"] {
        let said = sandbox.cli(&["pause", name]);
        assert!(!said.contains("go on"), "{said}");
        assert_eq!((claim("placed"), claim("email")), (0, 0));
        assert_eq!(
            sandbox.count("outbox.control WHERE paused_at IS NOT NULL"),
            2
        );
        sandbox.cli(&["resume", name]);
    }
    assert_eq!(sandbox.count("outbox.control"), 0);
    assert_eq!(claim("email"), 3);
}

const HANDLE: &str = "SELECT outbox.subscribe(pattern => 'placed')";
const REPLACE_HANDLER: &str =
    "SELECT outbox.subscribe(pattern => 'placed', listener => 'email', replaces_handler => true)";

#[test]
fn old_and_new_workers_share_one_limit() {
    for limit in ["concurrency => 1", "rate => 1, per => '1 hour'"] {
        for workers in [
            ["email", "placed"],
            ["placed", "email"],
            ["email,placed"; 2],
        ] {
            let sandbox = noting();
            sandbox.run(REPLACE_HANDLER);
            sandbox.run(&format!("SELECT outbox.set_limit('email', {limit})"));
            // An event has the handler's name only while an old worker is alive.
            deliver(&sandbox, "placed", 1..=2, 0);
            sandbox.run("SELECT outbox.heartbeat('{placed,email}')");
            sandbox.run("UPDATE outbox.handler SET seen_at = now() + '1 hour'");
            deliver(&sandbox, "placed", 3..=4, 0);
            assert_eq!(sandbox.count("outbox.inbox WHERE name = 'email'"), 2);
            if workers[0] == "email" {
                sandbox.run("UPDATE outbox.inbox SET run_at = 'infinity' WHERE name = 'placed'");
            }
            let claimed = workers.map(|names| {
                let claim = format!("outbox.claim('{{{names}}}', 9, protocol => 2)");
                let claimed = sandbox.count(&claim);
                sandbox.run("UPDATE outbox.inbox SET run_at = now() WHERE claim IS NULL");
                claimed
            });
            assert_eq!(claimed, [1, 0], "{limit}, {workers:?}");
        }
    }
}

#[test]
fn a_limit_in_the_listeners_code_binds_old_workers_until_a_rollback() {
    let sandbox = noting();
    sandbox.run(&format!(
        "{REPLACE_HANDLER}, outbox.heartbeat('{{placed,email}}'),
             outbox.record_code_limits('{{email}}', '{{NULL}}', '{{NULL}}', '{{1}}')"
    ));
    deliver(&sandbox, "placed", 1..=4, 0);
    let claim = || sandbox.count("outbox.claim('{placed}', 9, protocol => 2)");
    sandbox.run("UPDATE outbox.handler SET seen_at = now() + '1 hour'");
    assert_eq!(claim(), 1);
    sandbox
        .run("UPDATE outbox.handler SET seen_at = now() - '1 hour'::interval WHERE name = 'email'");
    assert_eq!(claim(), 3);
}

/// Runs `second` while the transaction of `first` is open, and commits that once it is waited for.
fn race<T: Send>(sandbox: &Sandbox, first: &str, second: impl FnOnce() -> T + Send) -> T {
    let mut conn = sandbox.hold(&format!("BEGIN; {first}"));
    thread::scope(|scope| {
        let racer = scope.spawn(second);
        wait_until("the second to end or wait", || {
            racer.is_finished() || sandbox.count(WAITING_FOR_A_LOCK) > 0
        });
        conn.batch_execute("COMMIT").unwrap();
        racer.join().unwrap()
    })
}

#[test]
fn a_pause_that_races_a_handover_holds_the_listener_too_or_fails() {
    let pause = "SELECT outbox.pause('placed')";
    let in_snapshot = &format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {pause}; COMMIT");
    for [first, second] in [
        [pause, REPLACE_HANDLER],
        [REPLACE_HANDLER, pause],
        [REPLACE_HANDLER, in_snapshot],
    ] {
        let sandbox = noting();
        sandbox.run(HANDLE);
        let result = race(&sandbox, first, || sandbox.connect().batch_execute(second));
        assert_eq!(result.is_err(), second == in_snapshot);
        let is_paused = sandbox.value("SELECT outbox.is_paused('email')");
        assert_eq!(is_paused, result.is_ok());
    }
}

#[test]
fn a_persons_change_neither_deadlocks_with_a_handover_nor_holds_up_a_worker_that_starts() {
    let sandbox = noting();
    sandbox.run(&format!(
        "{HANDLE}, outbox.heartbeat('{{placed}}'), outbox.set_limit('placed', rate => 9)"
    ));
    let open = sandbox.hold("BEGIN; SELECT outbox.pause('placed')");
    sandbox.run(&format!(
        "SET lock_timeout = '5 s'; {HANDLE}; RESET lock_timeout"
    ));
    drop(open);

    // The handover stops between its lock on the subscription and its change of the limits.
    let mut intake = sandbox.hold("BEGIN; SELECT pg_advisory_xact_lock(outbox.intake_lock())");
    thread::scope(|scope| {
        scope.spawn(|| sandbox.connect().batch_execute(REPLACE_HANDLER).unwrap());
        sandbox.wait_for_count(WAITING_FOR_A_LOCK, 1);
        scope.spawn(|| sandbox.cli(&["limit", "placed", "--rate", "1/s"]));
        sandbox.wait_for_count(WAITING_FOR_A_LOCK, 2);
        intake.batch_execute("COMMIT").unwrap();
    });
    assert_eq!(sandbox.count("outbox.control WHERE set_rate = 1"), 2);
}

fn a_saga_uses_no_retries_while_another_service_has_paused_its_command() {
    let orders = Sandbox::new("orders");
    let plain = orders.in_same_database("plain");
    let saga = |name| outbox_lib::Saga::<Vec<i64>>::named(name);
    let patient = saga("patient")
        .pivot("do", says(""))
        .timeout(4 * SECOND)
        .retries(0);
    let hasty = saga("hasty")
        .deadline(SECOND)
        .step("do", says(""))
        .timeout(DAY)
        .finish();
    let _worker = start(Worker::new(orders.pool()).saga(&patient).saga(&hasty));
    let _relays = [orders.relay(), plain.relay()];
    patient.start(&mut orders.connect(), 1, &vec![]).unwrap();
    plain.wait_for_count("outbox.inbox", 1);
    plain.run("SELECT outbox.pause('do')");
    hasty.start(&mut orders.connect(), 1, &vec![]).unwrap();

    orders.wait_for_count("outbox.saga WHERE name = 'hasty' AND state <> 'running'", 1);
    orders.wait_for_count(
        "outbox.saga WHERE name = 'patient' AND created_at < now() - '6 s'::interval",
        1,
    );
    plain.run("SELECT outbox.resume('do')");
    plain.run("CREATE TABLE taken AS SELECT id, claim FROM outbox.claim('{do}', protocol => 2)");
    plain.run(
        "SELECT outbox.complete(id, claim, '7') FROM taken WHERE outbox.begin_handling(id, claim)",
    );
    orders.wait_for_count(
        "outbox.saga WHERE name = 'patient' AND state <> 'running'",
        1,
    );
    let state = patient.get(&mut orders.connect(), 1).unwrap().state;
    assert_eq!(state, State::Completed);
    assert_eq!(orders.count_in_history("'stuck'"), 0);
}

#[test]
fn an_orchestrator_that_has_not_asked_for_notices_gets_none() {
    let sandbox = Sandbox::new("stock");
    for (sender, more) in [("old", ""), ("new", ", 'outbox-accepts-waiting', 1000")] {
        sandbox.run(&format!(
            "SELECT outbox.receive('{sender}', '1', 'do', 'outbox.commands', 'stock', NULL, NULL,
                 jsonb_build_object('outbox-saga-id', id{more}),
                 jsonb_build_object('reply_to', 'q', 'correlation_id', 'saga:' || id || ':a:do:0'), '')
             FROM gen_random_uuid() id"
        ));
    }
    sandbox.run(
        "SELECT outbox.pause('do'), outbox.find_waiting_calls('do', '-infinity', 0, 'infinity'),
             outbox.send_waiting_notices()",
    );
    assert_eq!(
        sandbox.column("SELECT routing_key FROM outbox.message"),
        json!(["new"])
    );
}

#[test]
fn only_the_orchestrator_moves_an_expiry_and_never_one_that_has_passed() {
    let sandbox = Sandbox::new("orders");
    let saga = named().pivot("do", says(""));
    saga.start(&mut sandbox.connect(), 1, &vec![]).unwrap();
    let grants_after_notice = || {
        sandbox.run(
            r#"SELECT outbox.hear_notice('plain', 'outbox.waiting', outbox.parse_call(call),
                 '{"outbox-wait": 86400000, "outbox-place": 1}') FROM outbox.saga_call"#,
        );
        sandbox.count("outbox.message WHERE name = 'outbox.extended'")
    };
    assert_eq!(grants_after_notice(), 1);
    sandbox.run("UPDATE outbox.saga_call SET expires_at = now()");
    assert_eq!(grants_after_notice(), 1);
}

#[test]
fn a_dead_workers_message_neither_breaks_a_limit_nor_stops_its_name_nor_ends_its_retries() {
    let sandbox = noting();
    sandbox.run("SELECT outbox.set_limit('e', concurrency => 1)");
    deliver(&sandbox, "e", 1..=2, 0);
    let claim =
        |more: &str| sandbox.count(&format!("outbox.claim('{{e}}', 9, protocol => 2{more})"));
    assert_eq!(claim(", hold => '0'"), 1);
    assert_eq!(
        sandbox.value("SELECT outbox.room_for('e')"),
        0,
        "it may yet be renewed"
    );
    sandbox.run(
        "SELECT outbox.fail(id, claim, '', retry_for => '6 hours') FROM outbox.inbox WHERE claim IS NOT NULL;
         UPDATE outbox.inbox SET attempts = 50, suspect = true, run_at = now() - interval '5 s'
         WHERE attempts = 1",
    );
    assert_eq!(claim(", hold => '0', alone => false"), 1);
    sandbox.run("SELECT outbox.heartbeat('{e}')");
    assert_eq!(
        sandbox.count("outbox.inbox WHERE attempts = 51 AND NOT dead"),
        1
    );
}

fn test_connection(sandbox: &Sandbox) -> PgConnection {
    let mut conn = sandbox.connect();
    conn.begin_test_transaction().unwrap();
    conn
}

#[test]
fn in_the_kit_sagas_wait_out_a_pause_and_a_rate_with_no_retries() {
    let sandbox = Sandbox::new("orders");
    let saga = named()
        .step("remote", says(""))
        .timeout(5 * SECOND)
        .retries(0)
        .local("first", |_, _| Ok(()))
        .local("second", |_, _| Ok(()))
        .finish();
    let worker = testing::worker().saga(&saga).command(|_, _: Do, _| Ok(7));
    let conn = &mut test_connection(&sandbox);
    let mut kit = Kit::new(conn, worker.rate_limit(1, 60 * SECOND)).unwrap();
    let plan = "outbox.step:trip:1:second".to_owned();
    for name in ["do", &plan] {
        outbox_lib::pause(kit.conn(), name, "").unwrap();
    }
    for key in 0..3 {
        saga.start(kit.conn(), key, &vec![]).unwrap();
    }
    let steps = |kit: &mut Kit| [0, 1, 2].map(|key| saga.get(kit.conn(), key).unwrap().step);
    kit.advance(3600 * SECOND).unwrap();
    assert_eq!(
        json!(steps(&mut kit)),
        json!(["remote", "remote", "remote"])
    );
    outbox_lib::resume(kit.conn(), "do", "").unwrap();
    kit.advance(90 * SECOND).unwrap();
    assert_eq!(
        json!(steps(&mut kit)),
        json!(["second", "second", "remote"])
    );
    outbox_lib::resume(kit.conn(), &plan, "").unwrap();
    kit.advance(60 * SECOND).unwrap();
    assert_eq!(saga.get(kit.conn(), 2).unwrap().state, State::Completed);
}

#[test]
fn a_handler_is_retried_for_its_time_and_a_pause_uses_none_of_that() {
    let sandbox = Sandbox::new("orders");
    let tries = Arc::new(AtomicI64::new(0));
    let counted = tries.clone();
    let fail = move |_: &mut PgConnection, _: Tick, _: &Context| -> Result<(), Failure> {
        counted.fetch_add(1, SeqCst);
        Err("it is down".into())
    };
    let conn = &mut test_connection(&sandbox);
    let worker = testing::worker()
        .event(fail)
        .retry_for(Duration::from_hours(6));
    let mut kit = Kit::new(conn, worker).unwrap();
    Tick(1).enqueue(kit.conn()).unwrap();
    let mut is_still_tried_after = |minutes, is_paused| {
        let change = if is_paused {
            outbox_lib::pause
        } else {
            outbox_lib::resume
        };
        change(kit.conn(), "tick", "").unwrap();
        kit.advance(Duration::from_mins(minutes)).unwrap();
        let before = tries.load(SeqCst);
        outbox_lib::resume(kit.conn(), "tick", "").unwrap();
        kit.advance(Duration::from_mins(5)).unwrap();
        tries.load(SeqCst) > before
    };
    assert!(is_still_tried_after(300, false));
    assert!(is_still_tried_after(1000, true));
    assert!(is_still_tried_after(35, false));
    assert!(!is_still_tried_after(20, false));
}
