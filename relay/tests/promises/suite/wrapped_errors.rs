//! A conflict, a lock or an outage costs no attempt, however a handler wraps its error.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use anyhow::Context as _;
use diesel::{Connection, PgConnection, connection::SimpleConnection, r2d2};
use diesel_async::SimpleAsyncConnection;
use outbox_dev::{Sandbox, wait_until};
use outbox_dev::{
    drivers::{AnyPool, AnyWorker, Conn, SagaOnAny},
    on_conn, on_each_driver,
};
use outbox_lib::{BoxError, Error, Failure, Pool, Saga};
use sqlx::{AssertSqlSafe, Executor};

use super::{
    accounts::{self, ACCOUNTS},
    record,
};
use crate::{Tick, start, suite::sagas::Do, ticking};

on_each_driver!(
    in_any_language_of_the_server,
    in_a_wrapper_that_keeps_only_the_text,
    an_error_that_only_sounds_like_one_or_follows_one_uses_its_attempt,
);

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error(transparent)]
    Outbox(#[from] Error),
    #[error(transparent)]
    Diesel(#[from] diesel::result::Error),
    #[error(transparent)]
    Sqlx(#[from] sqlx::Error),
}

impl AppError {
    fn into_anyhow(self) -> anyhow::Error {
        match self {
            Self::Outbox(error) => error.into(),
            Self::Diesel(error) => error.into(),
            Self::Sqlx(error) => error.into(),
        }
    }
}

type Cause = fn(&mut Conn) -> Result<(), AppError>;

const WRAPPERS: [fn(AppError) -> Failure; 5] = [
    |error| error.into_anyhow().into(),
    |error| {
        Err::<(), _>(error.into_anyhow())
            .context("while paying")
            .unwrap_err()
            .into()
    },
    |error| BoxError::from(error.into_anyhow()).into(),
    |error| error.into(),
    |error| anyhow::Error::from(error).into(),
];

/// With the driver's own error, which this library has never seen.
fn run(conn: &mut Conn, sql: &str) -> Result<(), AppError> {
    on_conn!(
        conn,
        |c| Ok(SimpleConnection::batch_execute(c, sql)?),
        async { Ok(SimpleAsyncConnection::batch_execute(c, sql).await?) },
        async { Ok(c.execute(AssertSqlSafe(sql)).await.map(drop)?) }
    )
}

fn raise(conn: &mut Conn, sqlstate: &str, text: &str) -> Result<(), AppError> {
    run(
        conn,
        &format!("DO $$ BEGIN RAISE '{text}' USING ERRCODE = '{sqlstate}'; END $$"),
    )
}

const FROM_THE_LIBRARY: [Cause; 3] = [
    |_| {
        Err(Error::Conflict {
            expected: 1,
            actual: 2,
        }
        .into())
    },
    |conn| Ok(accounts::delete(conn, 1, -1)?),
    |conn| Ok(accounts::read_checked(conn, 2).map(drop)?),
];

/// Each message fails once with one cause in one wrapper, and has a single attempt.
fn costs_no_attempt(
    causes: &[Cause],
    wrappers: &[fn(AppError) -> Failure],
    pool: impl Fn(&Sandbox) -> AnyPool,
) {
    let sandbox = ticking();
    sandbox.run(ACCOUNTS);
    let holder = Saga::<i64>::named("holder").step("a", |_| Do("a".into()));
    holder
        .start_with_on(&mut sandbox.conn(), 1, &0, |conn| accounts::lock(conn, 2))
        .unwrap();
    let cases = Vec::from_iter(causes.iter().flat_map(|cause| {
        wrappers
            .iter()
            .map(|wrap| (*cause, *wrap, AtomicUsize::new(0)))
    }));
    let count = cases.len();
    let handler = move |conn: &mut Conn, tick: Tick, context: &_| {
        let (cause, wrap, tries) = &cases[tick.0 as usize];
        if tries.fetch_add(1, SeqCst) == 0 {
            return Err(wrap(cause(conn).unwrap_err()));
        }
        record(conn, tick, context)
    };
    let _worker = start(
        AnyWorker::new(pool(&sandbox))
            .event(handler)
            .max_attempts(1),
    );
    crate::suite::handlers::receive(&sandbox, "tick", 0..=count as i64 - 1);
    wait_until("all to end", || {
        sandbox.count("outbox.inbox WHERE NOT dead") == 0
    });
    assert_eq!(
        sandbox.column("SELECT error FROM outbox.dead_letter"),
        serde_json::json!([])
    );
    assert_eq!(sandbox.count("ticks"), count as i64);
}

fn in_any_language_of_the_server() {
    let from_the_database: [Cause; 4] = [
        |conn| run(conn, "DELETE FROM accounts WHERE id = 2"),
        |conn| raise(conn, "40P01", "Verklemmung entdeckt"),
        |conn| raise(conn, "40001", "kann Zugriff nicht serialisieren"),
        |conn| raise(conn, "53100", "kein Platz mehr"),
    ];
    costs_no_attempt(
        &[&FROM_THE_LIBRARY[..], &from_the_database].concat(),
        &WRAPPERS,
        Sandbox::any_pool,
    );
}

fn in_a_wrapper_that_keeps_only_the_text() {
    let from_the_database: [Cause; 2] = [
        |conn| run(conn, "DELETE FROM accounts WHERE id = 2"),
        |conn| raise(conn, "40P01", "deadlock detected"),
    ];
    costs_no_attempt(
        &from_the_database,
        &[|error| format!("while paying: {error}").into()],
        Sandbox::any_pool,
    );
}

#[test]
fn on_connections_with_the_users_own_instrumentation_which_stays() {
    #[derive(Debug)]
    struct Counting(Arc<AtomicUsize>);
    impl r2d2::CustomizeConnection<PgConnection, r2d2::Error> for Counting {
        fn on_acquire(&self, conn: &mut PgConnection) -> Result<(), r2d2::Error> {
            let inserts = self.0.clone();
            conn.set_instrumentation(move |event: diesel::connection::InstrumentationEvent<'_>| {
                if let diesel::connection::InstrumentationEvent::StartQuery { query, .. } = event {
                    inserts.fetch_add(
                        query.to_string().contains("INSERT INTO ticks").into(),
                        SeqCst,
                    );
                }
            });
            Ok(())
        }
    }
    let inserts = Arc::new(AtomicUsize::new(0));
    let from_the_database: [Cause; 2] = [
        |conn| run(conn, "DELETE FROM accounts WHERE id = 2"),
        |conn| raise(conn, "40P01", "deadlock detected"),
    ];
    costs_no_attempt(
        &[&FROM_THE_LIBRARY[..], &from_the_database].concat(),
        &WRAPPERS,
        |sandbox| {
            let pool = Pool::builder().connection_customizer(Box::new(Counting(inserts.clone())));
            AnyPool::Diesel(
                pool.build(r2d2::ConnectionManager::new(&sandbox.database_url))
                    .unwrap(),
            )
        },
    );
    assert_eq!(inserts.load(SeqCst), 5 * WRAPPERS.len());
}

fn an_error_that_only_sounds_like_one_or_follows_one_uses_its_attempt() {
    let sandbox = ticking();
    let handler = |conn: &mut Conn, tick: Tick, _: &_| match tick.0 {
        1 => Err(
            "no such sku: outbox: x is locked by the saga y (z): try again when that has ended"
                .into(),
        ),
        _ => {
            let _ = conn.transaction(|conn| {
                conn.run("DO $$ BEGIN RAISE 'no space' USING ERRCODE = '53100'; END $$")
            });
            Err("another problem".into())
        }
    };
    let _worker = start(sandbox.worker().event(handler).max_attempts(1));
    crate::suite::handlers::receive(&sandbox, "tick", 1..=2);
    sandbox.wait_for_count("outbox.dead_letter", 2);
}
