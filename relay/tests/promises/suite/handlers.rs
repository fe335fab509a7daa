//! P6, and what follows from each way that a handler can end.

use std::{
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicI64, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use clap::ValueEnum;
use lapin::BasicProperties;
use outbox_dev::{Sandbox, process::Process, wait_until};
use outbox_dev::{
    drivers::{AnyPool, AnyWorker, Conn, Driver},
    on_each_driver,
};
use outbox_lib::{Context, Error, Failure, Message};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::record;
use crate::{Tick, recorded, start, ticking};

on_each_driver!(
    writes_and_messages_commit_once_for_each_sender_and_id,
    each_kind_of_failure_has_its_consequence,
    a_handler_has_its_own_policy_and_concurrency,
    the_message_that_kills_its_process_is_found_and_the_others_pay_nothing,
    a_paused_worker_cannot_commit_once_another_has_its_message,
    a_handler_that_idles_too_long_is_told_so,
    stopping_waits_for_handlers_until_the_deadline,
    an_external_handler_has_no_transaction_and_one_key_for_all_tries,
    mistakes_in_a_worker_are_named_at_start,
);

/// Straight into the inbox, for tests that need no relay.
pub fn receive(sandbox: &Sandbox, name: &str, numbers: std::ops::RangeInclusive<i64>) {
    sandbox.run(&format!(
        "SELECT count(outbox.enqueue('clock', n::text, 'outbox.commands',
         properties => '{{\"type\": \"{name}\"}}'))
         FROM generate_series({}, {}) n",
        numbers.start(),
        numbers.end()
    ));
}

fn letters(sandbox: &Sandbox) -> serde_json::Value {
    sandbox.column(
        "SELECT concat_ws(' ', encode(payload, 'escape'), reason, attempts)
             FROM outbox.dead_letter ORDER BY 1",
    )
}

fn writes_and_messages_commit_once_for_each_sender_and_id() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let _relay = sandbox.relay();
    let client = sandbox.client();
    client.queue("echo");
    let echo = |conn: &mut Conn, tick: Tick, context: &Context| {
        conn.enqueue(outbox_lib::Outgoing::new("echo", context.sender()).exchange(""))?;
        record(conn, tick, context)?;
        if context.attempt() == 1 {
            Err("roll it all back".into())
        } else {
            Ok(())
        }
    };
    let _workers = [(); 2].map(|()| start(sandbox.worker().event(echo)));
    let publish = |sender: &str, id: &str, body: &str| {
        let properties = BasicProperties::default()
            .with_app_id(sender.into())
            .with_message_id(id.into());
        assert!(client.publish("outbox.events", "tick", properties, body.as_bytes()));
    };
    (0..5).for_each(|_| publish("a", "1", "1"));
    sandbox.wait_for_count("ticks", 1);
    publish("a", "1", "1");
    publish("b", "1", "2");
    sandbox.wait_for_count("ticks WHERE n = 2", 1);
    sandbox.wait_for_count("outbox.inbox", 0);
    crate::wait_until_sent(&sandbox);
    assert_eq!(
        (recorded(&sandbox), client.depth("echo")),
        (json!([1, 2]), 2)
    );
}

fn each_kind_of_failure_has_its_consequence() {
    super::vary_the_transport();
    let sandbox = ticking();
    let relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "3")]);
    let (postponed, conflicts) = (AtomicI64::new(0), AtomicI64::new(0));
    let handler = move |conn: &mut Conn, tick: Tick, context: &Context| {
        record(conn, Tick(tick.0), context)?;
        match tick.0 {
            1 => Err("an error with a \0 in it".into()),
            2 => Ok(conn.transaction(|_| panic!("inside a savepoint"))?),
            3 => Err(Failure::never("hopeless")),
            4 => Err(Failure::refused("nobody hears this")),
            5 => {
                drop(conn.run("SELECT 1 / 0"));
                Ok(())
            }
            6 if postponed.fetch_add(1, SeqCst) < 5 => {
                Err(Failure::later(Duration::from_millis(5)))
            }
            7 if conflicts.fetch_add(1, SeqCst) < 4 => Err(Error::Conflict {
                expected: 1,
                actual: 2,
            }
            .into()),
            _ => {
                assert_eq!(context.attempt(), 1);
                Ok(())
            }
        }
    };
    let _worker = start(sandbox.worker().event(handler));
    receive(&sandbox, "tick", 1..=7);
    sandbox.run("SELECT outbox.enqueue('tick', '\"card-4111\"')");
    sandbox.wait_for_count("outbox.dead_letter", 6);
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    let expected = [
        "\"card-4111\" undecodable 3",
        "1 handler_failed 3",
        "2 handler_failed 3",
        "3 handler_failed 1",
        "4 handler_failed 1",
        "5 handler_failed 3",
    ];
    assert_eq!(letters(&sandbox), json!(expected));
    assert_eq!(
        sandbox.column("SELECT n FROM ticks ORDER BY n"),
        json!([6, 7])
    );
    relay.wait_for_log("undecodable");
    assert!(!relay.log().contains("card-4111"));
}

#[derive(Serialize, Deserialize)]
struct Tock(i64);

impl Message for Tock {
    const NAME: &str = "tock";
}

fn a_handler_has_its_own_policy_and_concurrency() {
    let sandbox = ticking();
    let (running, most) = (Arc::new(AtomicI64::new(0)), Arc::new(AtomicI64::new(0)));
    let seen = most.clone();
    let limited = move |conn: &mut Conn, _: Tock, _: &Context| {
        most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        conn.run("SELECT pg_sleep(0.01)")?;
        running.fetch_sub(1, SeqCst);
        Err("always".into())
    };
    let worker = sandbox.worker().event(record).event(limited);
    let _worker = start(
        worker
            .concurrency(1)
            .max_attempts(2)
            .retry_base(Duration::from_millis(1)),
    );
    receive(&sandbox, "tock", 1..=20);
    receive(&sandbox, "tick", 1..=20);
    sandbox.wait_for_count("outbox.dead_letter WHERE attempts = 2", 20);
    assert_eq!((seen.load(SeqCst), sandbox.count("ticks")), (1, 20));
}

outbox_dev::on_each_transport!(a_name_that_no_worker_has_waits_an_hour_and_is_then_unhandled);

fn a_name_that_no_worker_has_waits_an_hour_and_is_then_unhandled() {
    let sandbox = ticking();
    let _worker = start(sandbox.worker().event(record));
    receive(&sandbox, "tock", 1..=1);
    receive(&sandbox, "tick", 2..=2);
    sandbox.wait_for_count("ticks", 1);
    sandbox.run("UPDATE outbox.inbox SET run_at = now() - interval '2 hours'");
    assert_eq!(
        sandbox.value("SELECT outbox.give_up_unhandled(10)"),
        0,
        "workers have only just started"
    );
    sandbox.run("UPDATE outbox.handler SET since = now() - interval '61 minutes'");
    let _relay = sandbox.relay();
    wait_until("the dead letter", || {
        letters(&sandbox) == json!(["1 unhandled 0"])
    });
}

#[test]
#[ignore = "a child process of the test below"]
fn a_worker_that_dies_on_13() {
    let Ok(url) = std::env::var("DOOMED_WORKER_DATABASE") else {
        return;
    };
    let handler = |conn: &mut Conn, tick: Tick, context: &Context| {
        if tick.0 == 13 {
            std::process::exit(13)
        } else {
            record(conn, tick, context)
        }
    };
    let driver = Driver::from_str(&std::env::var("DOOMED_WORKER_DRIVER").unwrap(), false).unwrap();
    AnyWorker::new(AnyPool::new(driver, &url, 5))
        .event(handler)
        .spawn()
        .result()
        .unwrap();
}

fn the_message_that_kills_its_process_is_found_and_the_others_pay_nothing() {
    let sandbox = ticking();
    sandbox.run("UPDATE outbox.service SET max_attempts = 1");
    receive(&sandbox, "tick", 1..=30);
    let spawn = || {
        let arguments = [
            "--ignored",
            "--exact",
            "suite::handlers::a_worker_that_dies_on_13",
        ];
        Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .args(arguments)
                .env("DOOMED_WORKER_DATABASE", &sandbox.database_url)
                .env("DOOMED_WORKER_DRIVER", Driver::current().name()),
        )
    };
    let mut worker = spawn();
    wait_until("all but one to be handled", || {
        if worker.exit_status().is_some() {
            sandbox.run("UPDATE outbox.inbox SET run_at = now() WHERE claim IS NOT NULL");
            worker = spawn();
        }
        sandbox.count("outbox.inbox WHERE NOT dead") == 0
    });
    assert_eq!(
        (letters(&sandbox), sandbox.count("ticks")),
        (json!(["13 handler_failed 1"]), 29)
    );
}

#[test]
fn a_suspect_abandoned_during_an_outage_uses_no_attempt() {
    let sandbox = ticking();
    receive(&sandbox, "tick", 1..=1);
    let abandon = |meanwhile: &str| {
        assert_eq!(
            sandbox.count("outbox.claim('{tick}', hold => '0', protocol => 2)"),
            1
        );
        sandbox.run(&format!("{meanwhile}; SELECT outbox.heartbeat('{{tick}}')"));
        sandbox.value("SELECT attempts FROM outbox.inbox")
    };
    assert_eq!(abandon(""), 0, "a batch");
    assert_eq!(
        abandon("UPDATE outbox.lease SET steady_since = now()"),
        0,
        "a suspect, but the relay lost the database too"
    );
    assert_eq!(abandon(""), 1, "a suspect");
}

fn a_paused_worker_cannot_commit_once_another_has_its_message() {
    let sandbox = ticking();
    let (wake, woken) = mpsc::channel();
    let (woken, began) = (Mutex::new(woken), Arc::new(AtomicI64::new(0)));
    let counter = began.clone();
    let paused = sandbox.worker().event(move |conn, _: Tick, context| {
        record(conn, Tick(-1), context)?;
        counter.fetch_add(1, SeqCst);
        Ok(woken.lock().unwrap().recv()?)
    });
    let mut paused = paused.start().unwrap();
    receive(&sandbox, "tick", 1..=1);
    wait_until("the handler to begin", || began.load(SeqCst) == 1);
    sandbox.run("UPDATE outbox.inbox SET claim = gen_random_uuid(), run_at = now() + '1 hour'");
    wake.send(()).unwrap();
    assert!(paused.stop(Duration::from_secs(30)));
    assert_eq!(
        (
            sandbox.count("ticks"),
            sandbox.count("outbox.inbox WHERE attempts = 0")
        ),
        (0, 1)
    );
}

fn a_handler_that_idles_too_long_is_told_so() {
    let sandbox = Arc::new(ticking());
    let watcher = sandbox.clone();
    let worker = sandbox.worker().event(move |_, _: Tick, _| {
        watcher.wait_for_count(
            "pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'",
            0,
        );
        Ok(())
    });
    let _worker = start(worker.max_attempts(1));
    receive(&sandbox, "tick", 1..=1);
    sandbox.wait_for_count("outbox.dead_letter WHERE error LIKE '%30 s of idling%'", 1);
}

fn stopping_waits_for_handlers_until_the_deadline() {
    let sandbox = ticking();
    let (wake, woken) = mpsc::channel();
    let (began, has_begun) = mpsc::channel();
    let woken = Mutex::new(woken);
    let worker = sandbox
        .worker()
        .slots(1)
        .event(move |conn, tick: Tick, context| {
            began.send(())?;
            woken.lock().unwrap().recv()?;
            record(conn, tick, context)
        });
    receive(&sandbox, "tick", 1..=5);
    let mut running = worker.start().unwrap();
    has_begun.recv().unwrap();
    assert!(!running.stop(Duration::from_millis(50)));
    wake.send(()).unwrap();
    sandbox.wait_for_count(
        "outbox.inbox WHERE claim IS NULL AND attempts = 0 AND NOT suspect",
        4,
    );
    sandbox.wait_for_count("ticks", 1);
}

fn an_external_handler_has_no_transaction_and_one_key_for_all_tries() {
    let sandbox = Arc::new(ticking());
    let (keys, seen) = mpsc::channel();
    let inner = sandbox.clone();
    let worker = sandbox.worker().external_event(move |_: Tick, context| {
        let open = inner.count(
            "pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'",
        );
        keys.send((context.idempotency_key().to_owned(), open))?;
        if context.attempt() == 1 {
            Err("timed out".into())
        } else {
            Ok(())
        }
    });
    let _worker = start(worker.retry_base(Duration::from_millis(1)));
    sandbox.run(
        "SELECT outbox.enqueue('clock', '1', 'outbox.commands',
         properties => '{\"type\": \"tick\"}', message_id => 'm')",
    );
    assert_eq!(
        [seen.recv().unwrap(), seen.recv().unwrap()],
        [
            ("clock:tick:m".to_owned(), 0),
            ("clock:tick:m".to_owned(), 0)
        ]
    );
    sandbox.wait_for_count("outbox.inbox", 0);
}

fn mistakes_in_a_worker_are_named_at_start() {
    let sandbox = ticking();
    let problem = |worker: AnyWorker| worker.start().err().unwrap().to_string();
    assert!(problem(sandbox.worker().event(record).event(record)).contains("two handlers"));
    assert!(problem(sandbox.worker().concurrency(2).event(record)).contains("put it after one"));
    assert!(
        problem(
            AnyWorker::new(AnyPool::new(Driver::current(), &sandbox.database_url, 1)).event(record)
        )
        .contains("at least 2 connections")
    );
    sandbox.run("DROP SCHEMA outbox CASCADE");
    assert!(problem(sandbox.worker().event(record)).contains("outbox-relay migrate"));
    assert!(matches!(
        sandbox.conn().enqueue(Tick(1).outgoing()),
        Err(Error::Schema(_))
    ));
}
