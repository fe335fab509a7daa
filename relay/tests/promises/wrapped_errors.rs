//! A conflict, a lock or an outage costs no attempt, however a handler wraps its error.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use anyhow::Context as _;
use diesel::{connection::SimpleConnection, prelude::*, r2d2};
use outbox_dev::{Sandbox, wait_until};
use outbox_lib::{BoxError, Error, Failure, Pool, Saga, Worker, prelude::*};

use crate::{Tick, record, sagas::Do, start, ticking};

diesel::table! { purses { id -> BigInt, version -> BigInt } }
versioned!(purses::table, purses::version);

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error(transparent)]
    Outbox(#[from] Error),
    #[error(transparent)]
    Diesel(#[from] diesel::result::Error),
}

impl AppError {
    fn into_anyhow(self) -> anyhow::Error {
        match self {
            Self::Outbox(error) => error.into(),
            Self::Diesel(error) => error.into(),
        }
    }
}

type Cause = fn(&mut PgConnection) -> Result<(), AppError>;

const WRAPPERS: [fn(AppError) -> Failure; 5] = [
    |error| error.into_anyhow().into(),
    |error| Err::<(), _>(error.into_anyhow()).context("while paying").unwrap_err().into(),
    |error| BoxError::from(error.into_anyhow()).into(),
    |error| error.into(),
    |error| anyhow::Error::from(error).into(),
];

fn raise(conn: &mut PgConnection, sqlstate: &str, text: &str) -> Result<(), AppError> {
    Ok(conn.batch_execute(&format!("DO $$ BEGIN RAISE '{text}' USING ERRCODE = '{sqlstate}'; END $$"))?)
}

const FROM_THE_LIBRARY: [Cause; 3] = [
    |_| Err(Error::Conflict { expected: 1, actual: 2 }.into()),
    |conn| Ok(purses::table.find(1).at_version(-1).delete(conn)?),
    |conn| Ok(purses::table.find(2).read_checked::<(i64, i64)>(conn).map(drop)?),
];

/// Each message fails once with one cause in one wrapper, and has a single attempt.
fn costs_no_attempt(causes: &[Cause], pool: impl Fn(&Sandbox) -> Pool) {
    let sandbox = ticking();
    sandbox.run(
        "CREATE TABLE purses (id bigint PRIMARY KEY, version bigint NOT NULL); INSERT INTO purses VALUES (1, 0), (2, 0);
         SELECT outbox.protect('purses')",
    );
    let holder = Saga::<i64>::named("holder").step("a", |_| Do("a".into()));
    sandbox
        .with_conn(|conn| holder.start_with(conn, 1, &0, |conn| purses::table.find(2).lock::<(i64, i64)>(conn)))
        .unwrap();
    let cases =
        Vec::from_iter(causes.iter().flat_map(|cause| WRAPPERS.map(|wrap| (*cause, wrap, AtomicUsize::new(0)))));
    let count = cases.len();
    let handler = move |conn: &mut PgConnection, tick: Tick, context: &_| {
        let (cause, wrap, tries) = &cases[tick.0 as usize];
        if tries.fetch_add(1, SeqCst) == 0 {
            return Err(wrap(cause(conn).unwrap_err()));
        }
        record(conn, tick, context)
    };
    let _worker = start(Worker::new(pool(&sandbox)).event(handler).max_attempts(1));
    crate::handlers::receive(&sandbox, "tick", 0..=count as i64 - 1);
    wait_until("all to end", || sandbox.count("outbox.inbox WHERE NOT dead") == 0);
    assert_eq!(sandbox.column("SELECT error FROM outbox.dead_letter"), serde_json::json!([]));
    assert_eq!(sandbox.count("ticks"), count as i64);
}

#[test]
fn in_any_language_of_the_server() {
    let from_the_database: [Cause; 4] = [
        |conn| Ok(conn.batch_execute("DELETE FROM purses WHERE id = 2")?),
        |conn| raise(conn, "40P01", "Verklemmung entdeckt"),
        |conn| raise(conn, "40001", "kann Zugriff nicht serialisieren"),
        |conn| raise(conn, "53100", "kein Platz mehr"),
    ];
    costs_no_attempt(&[&FROM_THE_LIBRARY[..], &from_the_database].concat(), Sandbox::pool);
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
                    inserts.fetch_add(query.to_string().contains("INSERT INTO ticks").into(), SeqCst);
                }
            });
            Ok(())
        }
    }
    let inserts = Arc::new(AtomicUsize::new(0));
    let from_the_database: [Cause; 2] = [
        |conn| Ok(conn.batch_execute("DELETE FROM purses WHERE id = 2")?),
        |conn| raise(conn, "40P01", "deadlock detected"),
    ];
    costs_no_attempt(&[&FROM_THE_LIBRARY[..], &from_the_database].concat(), |sandbox| {
        let pool = Pool::builder().connection_customizer(Box::new(Counting(inserts.clone())));
        pool.build(r2d2::ConnectionManager::new(&sandbox.database_url)).unwrap()
    });
    assert_eq!(inserts.load(SeqCst), 5 * WRAPPERS.len());
}

#[test]
fn an_error_that_only_sounds_like_one_or_follows_one_uses_its_attempt() {
    let sandbox = ticking();
    let handler = |conn: &mut PgConnection, tick: Tick, _: &_| match tick.0 {
        1 => Err("no such sku: outbox: x is locked by the saga y (z): try again when that has ended".into()),
        _ => {
            let _ = conn.transaction(|conn| raise(conn, "53100", "no space"));
            Err("another problem".into())
        }
    };
    let _worker = start(Worker::new(sandbox.pool()).event(handler).max_attempts(1));
    crate::handlers::receive(&sandbox, "tick", 1..=2);
    sandbox.wait_for_count("outbox.dead_letter", 2);
}
