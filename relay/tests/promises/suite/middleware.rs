//! Middleware runs around every handler, and sees each of its failures.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use outbox_dev::{
    drivers::{AnyWorker, Conn, DefineOnAny, HooksOnAny, SagaOnAny},
    on_each_driver, wait_until,
};
use outbox_lib::{
    Context, DieselAsync, Done, Failure, Next, Refused, Saga, Sqlx,
    drivers::{AsyncBackend, Diesel},
};
use serde_json::json;

use super::{handlers::receive, record, sagas::Do};
use crate::{Tick, recorded, start, ticking};

on_each_driver!(
    it_sees_why_each_attempt_failed,
    it_wraps_external_handlers_local_steps_and_hooks,
    it_shares_the_transaction_and_can_stop_a_handler_but_not_undo_its_commit,
);

type Around = dyn Fn(Option<&mut Conn>, &Context) -> Result<(), Failure> + Send + Sync;
type After = dyn Fn(&Context, Result<Done, Failure>) -> Result<Done, Failure> + Send + Sync;

/// What one middleware does before its handler, and after it.
#[derive(Clone)]
struct Parts(Arc<Around>, Arc<After>);

async fn wrap<D: AsyncBackend>(
    mut next: Next<'_, D>,
    cx: &Context,
    parts: Parts,
) -> Result<Done, Failure>
where
    for<'a> Conn<'a>: From<&'a mut D::Connection>,
{
    tokio::task::block_in_place(|| parts.0(next.connection().map(Conn::from).as_mut(), cx))?;
    parts.1(cx, next.run().await)
}

type Wrapping<'a> = std::pin::Pin<Box<dyn Future<Output = Result<Done, Failure>> + Send + 'a>>;

/// Gives a closure the lifetimes of an `async fn`.
fn as_async_fn<D, F: for<'a> Fn(Next<'a, D>, &'a Context) -> Wrapping<'a>>(middleware: F) -> F {
    middleware
}

fn with(worker: AnyWorker, parts: Parts) -> AnyWorker {
    match worker {
        AnyWorker::Diesel(w) => {
            AnyWorker::Diesel(w.middleware(move |mut next: Next<Diesel>, cx| {
                parts.0(next.connection().map(Conn::from).as_mut(), cx)?;
                parts.1(cx, next.run())
            }))
        }
        AnyWorker::DieselAsync(w) => {
            AnyWorker::DieselAsync(w.middleware(as_async_fn(move |next, cx| {
                Box::pin(wrap::<DieselAsync>(next, cx, parts.clone()))
            })))
        }
        AnyWorker::Sqlx(w) => AnyWorker::Sqlx(w.middleware(as_async_fn(move |next, cx| {
            Box::pin(wrap::<Sqlx>(next, cx, parts.clone()))
        }))),
    }
}

type Log = Arc<Mutex<Vec<String>>>;

fn logging(worker: AnyWorker, label: &'static str, log: &Log) -> AnyWorker {
    let log = log.clone();
    let after = move |cx: &Context, result: Result<Done, Failure>| {
        let outcome = result.as_ref().map_or_else(
            |failure| format!("{:?}: {failure}", failure.kind()),
            |_| "ok".into(),
        );
        log.lock()
            .unwrap()
            .push(format!("{label} {} {} {outcome}", cx.name(), cx.attempt()));
        result
    };
    with(worker, Parts(Arc::new(|_, _| Ok(())), Arc::new(after)))
}

fn it_sees_why_each_attempt_failed() {
    let (sandbox, log) = (ticking(), Log::default());
    sandbox.run("ALTER TABLE ticks ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED");
    let handler = |conn: &mut Conn, tick: Tick, cx: &Context| match cx.attempt() {
        1 => Err(anyhow::anyhow!("no route")
            .context("calling the courier")
            .into()),
        2 => panic!("oops"),
        3 => record(conn, Tick(0), cx).and(record(conn, Tick(0), cx)),
        _ => record(conn, tick, cx),
    };
    let worker = sandbox
        .worker()
        .event(handler)
        .retry_base(Duration::from_millis(1));
    let _worker = start(logging(logging(worker, "outer", &log), "inner", &log));
    receive(&sandbox, "tick", 1..=1);
    wait_until("four attempts", || log.lock().unwrap().len() == 8);

    let log = log.lock().unwrap();
    assert_eq!(log[0], "inner tick 1 Error: calling the courier: no route");
    assert_eq!(log[1], "outer tick 1 Error: calling the courier: no route");
    assert_eq!(log[3], "outer tick 2 Panic: panicked: oops");
    assert!(
        log[5].starts_with("outer tick 3 Error") && log[5].contains("unique"),
        "the commit: {}",
        log[5]
    );
    assert_eq!(
        (log[7].as_str(), recorded(&sandbox)),
        ("outer tick 4 ok", json!([1]))
    );
}

fn it_wraps_external_handlers_local_steps_and_hooks() {
    let (sandbox, log) = (ticking(), Log::default());
    let saga = Saga::<i64>::named("trip")
        .local_any("a", |_, _| Ok(()))
        .on_completed_any(|conn, _| conn.run("oops"));
    let refuse = |_: Do, _: &Context| {
        Err::<i64, _>(
            anyhow::Error::new(Refused::new("no"))
                .context("paying")
                .into(),
        )
    };
    let _worker = start(logging(
        sandbox
            .worker()
            .saga(&saga)
            .max_attempts(1)
            .external_command(refuse),
        "",
        &log,
    ));
    saga.start_on(&mut sandbox.conn(), 1, &0).unwrap();
    sandbox.run("SELECT outbox.receive('', NULL, 'do', '', '', NULL, NULL, NULL, NULL, '\"\"')");
    sandbox.wait_for_count("outbox.dead_letter", 2);

    let mut log = log.lock().unwrap();
    log.sort();
    assert_eq!(log[0], " do 1 Refused: refused: no");
    assert!(
        log[1].starts_with(" outbox.saga:trip:1 1 Error") && log[1].contains("oops"),
        "{}",
        log[1]
    );
    assert_eq!(log[2..], [" outbox.step:trip:1:a 1 ok"]);
}

fn it_shares_the_transaction_and_can_stop_a_handler_but_not_undo_its_commit() {
    let sandbox = ticking();
    let before = |conn: Option<&mut Conn>, cx: &Context| {
        let tenant = cx.message_id();
        conn.unwrap().run(&format!(
            "SET LOCAL app.tenant = {tenant}; INSERT INTO ticks (n) VALUES (-{tenant})"
        ))?;
        if tenant == "2" {
            Err(Failure::never("unknown tenant"))
        } else {
            Ok(())
        }
    };
    let after =
        |_: &Context, result: Result<Done, Failure>| result.and(Err(Failure::refused("too late")));
    let handler = |conn: &mut Conn, _: Tick, _: &Context| {
        Ok(conn.run("INSERT INTO ticks (n) VALUES (current_setting('app.tenant')::bigint)")?)
    };
    sandbox.run(
        "SELECT outbox.receive('', n::text, 'tick', '', '', NULL, NULL, NULL, NULL, '0')
         FROM generate_series(1, 3) n",
    );
    let worker = sandbox.worker().event(handler).slots(1);
    let _worker = start(with(worker, Parts(Arc::new(before), Arc::new(after))));
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(recorded(&sandbox), json!([-1, 1, -3, 3]));
    assert_eq!(
        sandbox.column("SELECT error FROM outbox.dead_letter"),
        json!(["unknown tenant"])
    );
}
