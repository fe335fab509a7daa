//! What only async handlers do: take state, wait in their hundreds, and be cancelled.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use diesel_async::{
    AsyncPgConnection, SimpleAsyncConnection,
    pooled_connection::{AsyncDieselConnectionManager, bb8, deadpool},
};
use outbox_dev::{
    Sandbox,
    client::block_on,
    drivers::{AnyPool, AnyWorker, Driver, SagaOnAny},
    proxy::Proxy,
    wait_until,
};
use outbox_lib::{
    Context, Done, Error, Failure, Next, Outgoing, Refused, Saga, TableRow, Worker,
    drivers::AsyncBackend, saga::Why,
};
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, postgres::PgPoolOptions};
use tokio::{sync::Semaphore, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Tick, recorded,
    suite::{handlers::receive, sagas::Do},
    ticking,
};

const IN_A_TRANSACTION: &str = "pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()
    AND xact_start < now() - interval '1 second'";

/// So that one handler serves both drivers.
pub trait Sql: Send + 'static {
    fn run(&mut self, sql: String) -> impl Future<Output = Result<()>> + Send;
}

impl Sql for PgConnection {
    async fn run(&mut self, sql: String) -> Result<()> {
        Ok(self.execute(AssertSqlSafe(sql)).await.map(drop)?)
    }
}

impl Sql for AsyncPgConnection {
    async fn run(&mut self, sql: String) -> Result<()> {
        Ok(self.batch_execute(&sql).await?)
    }
}

/// Stops the worker at the end of the test.
struct Stop(CancellationToken);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

fn spawn<D: 'static, State: 'static>(worker: Worker<D, State>) -> Stop {
    let shutdown = CancellationToken::new();
    let run = worker.run_until(shutdown.clone().cancelled_owned());
    block_on(async { drop(tokio::spawn(run)) });
    Stop(shutdown)
}

/// Runs a test on sqlx, on deadpool and on bb8, each with a pool of 3 that outlives the worker.
macro_rules! on_each_pool {
    ($($test:ident),* $(,)?) => { $(
        mod $test {
            use super::*;

            #[test]
            fn sqlx() {
                let sandbox = ticking();
                let AnyPool::Sqlx(pool) = AnyPool::new(
                    Driver::Sqlx,
                    &sandbox.database_url,
                    3,
                ) else {
                    unreachable!()
                };
                $test(&sandbox, Worker::sqlx(pool.clone()));
            }

            #[test]
            fn deadpool() {
                let sandbox = ticking();
                let manager = AsyncDieselConnectionManager::new(&sandbox.database_url);
                let pool = deadpool::Pool::builder(manager).max_size(3).build().unwrap();
                $test(&sandbox, Worker::diesel_async(pool.clone()));
            }

            #[test]
            fn bb8() {
                let sandbox = ticking();
                let manager = AsyncDieselConnectionManager::new(&sandbox.database_url);
                let pool = block_on(bb8::Pool::builder().max_size(3).build(manager)).unwrap();
                $test(&sandbox, Worker::diesel_async(pool.clone()));
            }
        }
    )* };
}

on_each_pool!(
    hundreds_wait_at_once_on_three_connections_and_other_work_goes_on,
    a_timeout_ends_the_statement_and_its_transaction,
    a_users_own_timeout_is_one_failed_attempt,
    a_shutdown_cancels_a_handler_and_leaves_no_transaction_open,
    hooks_steps_and_handlers_get_the_state_and_refuse_from_a_helper,
);

struct Gate {
    waiting: AtomicUsize,
    open: Semaphore,
}

fn hundreds_wait_at_once_on_three_connections_and_other_work_goes_on<D>(
    sandbox: &Sandbox,
    worker: Worker<D>,
) where
    D: AsyncBackend<Connection: Sql>,
{
    async fn call(_: Tick, _: &Context, gate: &Arc<Gate>) -> Result<()> {
        gate.waiting.fetch_add(1, SeqCst);
        Ok(gate.open.acquire().await.map(drop)?)
    }
    async fn write(tx: &mut impl Sql, _: Do) -> Result<i64> {
        tx.run("INSERT INTO ticks (n) VALUES (1)".into())
            .await
            .map(|()| 0)
    }
    let gate = Arc::new(Gate {
        waiting: AtomicUsize::new(0),
        open: Semaphore::new(0),
    });
    receive(sandbox, "tick", 1..=700);
    let _worker = spawn(
        worker
            .state(gate.clone())
            .external_event(call)
            .command(write),
    );
    wait_until("hundreds to wait", || gate.waiting.load(SeqCst) >= 400);
    sandbox.run("SELECT outbox.receive('', NULL, 'do', '', '', NULL, NULL, NULL, NULL, '\"\"')");
    sandbox.wait_for_count("ticks", 1);
    assert!(
        gate.waiting.load(SeqCst) <= 512,
        "the rest is left for other processes"
    );

    gate.open.add_permits(1);
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(gate.waiting.load(SeqCst), 700, "each ran once");
}

/// On its first try it takes a lock, and then hangs: on 1 in a statement, and on 2 outside any.
async fn hang_at_first(tx: &mut impl Sql, Tick(n): Tick, cx: &Context) -> Result<()> {
    tx.run(format!(
        "LOCK ticks; INSERT INTO ticks (n) VALUES ({n}{})",
        cx.attempt()
    ))
    .await?;
    match (cx.attempt(), n) {
        (1, 1) => tx.run("SELECT pg_sleep(3600)".into()).await,
        (1, _) => std::future::pending().await,
        _ => Ok(()),
    }
}

fn a_timeout_ends_the_statement_and_its_transaction<D: AsyncBackend<Connection: Sql>>(
    sandbox: &Sandbox,
    worker: Worker<D>,
) {
    async fn hang(_: Do) -> Result<i64> {
        std::future::pending().await
    }
    let worker = worker
        .event(hang_at_first)
        .timeout(Duration::from_secs(1))
        .retry_base(Duration::from_millis(1));
    let _worker = spawn(
        worker
            .external_command(hang)
            .timeout(Duration::from_millis(10))
            .max_attempts(2),
    );
    sandbox.run("SELECT outbox.receive('', NULL, 'do', '', '', NULL, NULL, NULL, NULL, '\"\"')");
    for n in [1, 2] {
        receive(sandbox, "tick", n..=n);
        sandbox.wait_for_count("outbox.inbox WHERE name = 'tick'", 0);
    }
    assert_eq!(
        recorded(sandbox),
        json!([12, 22]),
        "each first try has rolled back, and counted"
    );
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE attempts = 2 AND error = 'cancelled at its timeout of 10ms'",
        1,
    );
    assert_eq!(sandbox.count(IN_A_TRANSACTION), 0);
}

fn a_users_own_timeout_is_one_failed_attempt<D: AsyncBackend<Connection: Sql>>(
    sandbox: &Sandbox,
    worker: Worker<D>,
) {
    async fn handle(tx: &mut impl Sql, Tick(n): Tick) -> Result<()> {
        tx.run(format!("INSERT INTO ticks (n) VALUES ({n})"))
            .await?;
        let fails_later = "DO $$ BEGIN PERFORM pg_sleep(0.1); RAISE 'late'; END $$";
        match n {
            1 => timeout(Duration::from_millis(1), tx.run(fails_later.into())).await?,
            2 => tx.run("LOCK ticks; SELECT pg_sleep(3600)".into()).await,
            _ => Ok(()),
        }
    }
    async fn limit<D: AsyncBackend>(next: Next<'_, D>, _: &Context) -> Result<Done, Failure> {
        timeout(Duration::from_secs(3), next.run()).await?
    }
    let _worker = spawn(worker.middleware(limit).event(handle).max_attempts(1));
    receive(sandbox, "tick", 1..=3);
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(recorded(sandbox), json!([3]));
    assert_eq!(
        sandbox.count("outbox.dead_letter WHERE error LIKE '%elapsed%'"),
        2
    );
}

fn a_shutdown_cancels_a_handler_and_leaves_no_transaction_open<D: AsyncBackend<Connection: Sql>>(
    sandbox: &Sandbox,
    worker: Worker<D>,
) {
    receive(sandbox, "tick", 1..=1);
    let stop = spawn(
        worker
            .event(hang_at_first)
            .shutdown_timeout(Duration::from_millis(10)),
    );
    let sleeping = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    sandbox.wait_for_count(sleeping, 1);
    drop(stop);
    sandbox.run("SET LOCAL lock_timeout = '20s'; LOCK ticks");
    assert_eq!(sandbox.count("ticks"), 0);
}

struct App {
    limit: i64,
}

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error(transparent)]
    Refused(#[from] Refused),
}

fn check(cents: i64, app: &App) -> Result<(), AppError> {
    if cents > app.limit {
        Err(Refused::new("over the limit").into())
    } else {
        Ok(())
    }
}

fn hooks_steps_and_handlers_get_the_state_and_refuse_from_a_helper<D>(
    sandbox: &Sandbox,
    worker: Worker<D>,
) where
    D: AsyncBackend<Connection: Sql>,
{
    async fn pay<C: Sql>(tx: &mut C, cents: &i64, app: &App) -> Result<()> {
        tx.run(format!("INSERT INTO ticks (n) VALUES ({cents})"))
            .await?;
        check(*cents, app).context("while paying")
    }
    async fn reject<C: Sql>(tx: &mut C, _: &i64, why: &Why, app: &App) -> Result<()> {
        ensure!(why.to_string() == "pay was refused: over the limit");
        tx.run(format!("INSERT INTO ticks (n) VALUES (-{})", app.limit))
            .await
    }
    let saga = Saga::<i64>::named("trip")
        .local_async("pay", pay::<D::Connection>)
        .on_compensated_async(reject::<D::Connection>);
    let _worker = spawn(worker.state(App { limit: 10 }).saga(&saga));
    for cents in [5, 11] {
        saga.start_on(&mut sandbox.conn(), cents, &cents).unwrap();
    }
    sandbox.wait_for_count("outbox.saga WHERE ended_at IS NOT NULL", 2);
    assert_eq!(
        sandbox.column("SELECT n FROM ticks ORDER BY n"),
        json!([-10, 5])
    );
}

#[test]
fn a_saga_for_another_driver_or_state_is_refused_at_the_start() {
    async fn hook(_: &mut PgConnection, _: &i64, _: &App) -> Result<()> {
        Ok(())
    }
    let (sandbox, saga) = (
        ticking(),
        Saga::<i64>::named("trip")
            .sleep("nap", Duration::ZERO)
            .on_completed_async(hook),
    );
    let problem = |driver: Driver| {
        driver.make_current();
        sandbox
            .worker()
            .saga(&saga)
            .start()
            .err()
            .unwrap()
            .to_string()
    };
    assert!(problem(Driver::Diesel).contains("write it for the worker's driver"));
    assert!(problem(Driver::DieselAsync).contains("write it for the worker's driver"));
    assert!(problem(Driver::Sqlx).contains("async_handlers::App, but this worker has ()"));
}

#[test]
fn a_worker_replaces_a_link_that_has_gone_silent() {
    async fn write(tx: &mut PgConnection, Tick(n): Tick) -> Result<()> {
        tx.run(format!("INSERT INTO ticks (n) VALUES ({n})")).await
    }
    let sandbox = ticking();
    let link = Proxy::to(&sandbox.database_url);
    let options = PgPoolOptions::new().acquire_timeout(Duration::from_secs(2));
    let pool = block_on(options.connect(&link.url)).unwrap();
    let worker = Worker::sqlx(pool).event(write);
    let (health, _worker) = (worker.health(), spawn(worker));
    // Its first heartbeat comes through the connection that it keeps.
    sandbox.wait_for_count("outbox.handler", 1);
    link.freeze();
    receive(&sandbox, "tick", 1..=1);
    sandbox.wait_for_count("ticks", 1);
    wait_until("the recovery", || health.check().is_ok());
}

#[test]
fn more_transactions_than_the_pool_can_serve_are_refused() {
    let sandbox = ticking();
    let pool = AnyPool::new(Driver::Sqlx, &sandbox.database_url, 3);
    let worker = AnyWorker::new(pool)
        .external_event(|_: Tick, _| Ok(()))
        .slots(3);
    let error = worker.start().err().unwrap().to_string();
    assert!(
        error.contains("at least 4 connections, and this one has 3"),
        "{error}"
    );
}

#[test]
fn a_conflict_is_retried_inside_the_users_own_error() {
    let sandbox = ticking();
    sandbox.run("INSERT INTO ticks (n) VALUES (0)");
    let tries = AtomicUsize::new(0);
    let repository = async |tx: &mut PgConnection| {
        let version = 2 - tries.fetch_add(1, SeqCst) as i64;
        ensure!(version > 0, "another problem");
        let row = TableRow::new("ticks", "true")
            .at_version(version)
            .column("n");
        row.confirm(tx, None::<()>).await.context("while paying")
    };
    let error = block_on(async {
        let conn = &mut PgConnection::connect(&sandbox.database_url).await?;
        outbox_lib::retry_on_conflict_async(conn, 9, repository).await
    });
    assert_eq!(error.unwrap_err().to_string(), "another problem");
    assert_eq!(tries.load(SeqCst), 3);
}

/// A web framework needs each of these futures to be `Send`, although its closure borrows.
#[test]
fn calls_with_borrowing_closures_can_be_spawned() {
    async fn place(pool: sqlx::PgPool, saga: Saga<i64>, ids: Vec<i64>, note: String) -> Result<()> {
        let (ids, note, mut tx) = (&ids, note.as_str(), pool.begin().await?);
        let announce = async |tx: &mut PgConnection| {
            Outgoing::new(note, format!("{ids:?}"))
                .enqueue_async(tx)
                .await
        };
        saga.start_with_async(&mut tx, note, &ids[0], async |tx| announce(tx).await)
            .await?;
        outbox_lib::retry_on_conflict_async(&mut tx, 3, async |tx| announce(tx).await).await?;
        Outgoing::enqueue_all_async(
            &mut tx,
            ids.iter().map(|id| Outgoing::new(note, id.to_string())),
        )
        .await?;
        saga.history_async(&mut tx, note).await?;
        tx.commit().await?;
        Ok(saga
            .wait_async(&pool, note, Duration::ZERO)
            .await
            .map(drop)?)
    }
    let sandbox = ticking();
    let AnyPool::Sqlx(pool) = AnyPool::new(Driver::Sqlx, &sandbox.database_url, 1) else {
        unreachable!()
    };
    let saga = Saga::<i64>::named("trip")
        .sleep("nap", Duration::from_secs(600))
        .finish();
    block_on(async { tokio::spawn(place(pool, saga, vec![1, 2], "note".into())).await })
        .unwrap()
        .unwrap();
    assert_eq!(sandbox.count("outbox.message"), 4);
}

#[test]
fn a_versioned_write_on_sqlx_takes_any_key_and_column_and_names_a_misuse() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE SCHEMA shelf; CREATE TABLE shelf.lines (basket text, number int, revision int);
         INSERT INTO shelf.lines VALUES ('it''s', 1, 4), ('it''s', 2, 4)",
    );
    let write = |sql: &'static str, expected: i32| {
        block_on(async {
            let conn = &mut PgConnection::connect(&sandbox.database_url).await?;
            let written = conn.execute(sql).await?;
            let row = TableRow::new("shelf.lines", "basket = $1 AND number = $2")
                .bind("it's")
                .bind(1);
            row.at_version(expected)
                .column("revision")
                .confirm(conn, written)
                .await
        })
    };
    let none = "DELETE FROM shelf.lines WHERE false";
    assert!(matches!(
        write(none, 3),
        Err(Error::Conflict {
            expected: 3,
            actual: 4
        })
    ));
    assert!(
        matches!(write(none, 4), Err(Error::Invalid(text)) if text.contains("other conditions"))
    );
    assert!(matches!(
        write("DELETE FROM shelf.lines", 4),
        Err(Error::Invalid(text)) if text.contains("several"),
    ));
}
