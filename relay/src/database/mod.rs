//! Database calls for async code, each under a deadline.

mod address;
pub mod schema;
pub mod sql;

use std::{fmt, sync::Arc, time::Duration};

pub use address::Address;
use anyhow::Result;
use diesel::{Connection, PgConnection, connection::CacheSize};
use outbox_core::{Error, ErrorClass, database::ReadCommitted};
use tokio::{sync::Mutex, task, time};

const DEADLINE: Duration = Duration::from_secs(15);
/// What a prepared statement fails with, for good, once a migration has added to its columns.
const RESULT_TYPE_CHANGED: &str = "0A000";

/// A call got no answer. It may yet run, so whoever made it must not count on its fence any more.
#[derive(Debug)]
pub struct Abandoned;

impl fmt::Display for Abandoned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the database did not answer in time")
    }
}

impl std::error::Error for Abandoned {}

/// The class of an error of the database. Any other error has none.
pub fn class_of(error: &anyhow::Error) -> Option<ErrorClass> {
    error.downcast_ref::<Error>()?.class()
}

/// Whether the server itself refused a statement. That statement has then had no effect.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(Error::Database(error)) if error.report.is_some() && !error.is_disconnected
    )
}

/// One connection, opened when it is needed, and again after it has failed.
pub struct Database {
    address: Address,
    deadline: Duration,
    prepares: bool,
    session: Arc<Mutex<Option<Session>>>,
}

struct Session {
    conn: PgConnection,
    isolation: ReadCommitted,
    /// Its `application_name`, which no other session has. Poolers carry that name over to
    /// whichever server process runs a statement, so it finds that process where an id would not.
    label: Arc<str>,
}

impl Session {
    fn open(address: &Address, prepares: bool) -> Result<Self> {
        let suffix = format!("-{:016x}", fastrand::u64(..));
        let mut conn = address.with_name_suffix(&suffix).connect()?;
        let isolation = sql::on(&mut conn, async |conn| ReadCommitted::new(conn).await)?;
        // A user's own name wins over ours, and gets the suffix here. `reset_val` is the name that
        // the server process began with. A pooler gives its processes a client's name only later.
        let set_label = "SELECT set_config(name, left(replace(setting, $1, ''), 40) || $1, false),
                strpos(reset_val, $1) > 0
            FROM pg_settings WHERE name = 'application_name'";
        let (label, is_direct): (String, bool) = sql::one(&mut conn, set_label, &[&suffix])?;
        if prepares && is_direct {
            conn.set_prepared_statement_cache_size(CacheSize::Unbounded);
        }
        Ok(Self {
            conn,
            isolation,
            label: label.into(),
        })
    }
}

impl Database {
    pub fn new(address: &Address) -> Self {
        Self::with_deadline(address, DEADLINE)
    }

    pub fn with_deadline(address: &Address, deadline: Duration) -> Self {
        Self {
            address: address.clone(),
            deadline,
            prepares: false,
            session: Arc::default(),
        }
    }

    /// Prepares each statement once, unless there is a pooler in between.
    ///
    /// This suits statements that only call the schema's functions. One that reads a queue table
    /// itself would keep the plan that it got while the table was empty.
    pub fn preparing(self) -> Self {
        Self {
            prepares: true,
            ..self
        }
    }

    /// Runs statements that need not commit together, at READ COMMITTED.
    pub async fn call<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut PgConnection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        self.call_as_it_is(|conn, isolation| sql::at_read_committed(conn, isolation, body))
            .await
    }

    /// For work that only reads, or begins its own transactions.
    ///
    /// Behind a frozen proxy no socket option ever fires. So at the deadline, the thread and its
    /// connection are left behind.
    pub async fn call_as_it_is<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut PgConnection, ReadCommitted) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let mut slot = self.session.clone().lock_owned().await;
        crate::health::beat();
        let mut session = match slot.take() {
            Some(session) => session,
            None => {
                let (address, prepares) = (self.address.clone(), self.prepares);
                let open = task::spawn_blocking(move || Session::open(&address, prepares));
                time::timeout(DEADLINE, open)
                    .await
                    .map_err(|_| anyhow::anyhow!(Abandoned.to_string()))???
            }
        };
        let label = session.label.clone();
        let work = task::spawn_blocking(move || {
            let result = body(&mut session.conn, session.isolation).map_err(anyhow::Error::from);
            let is_sound = result.as_ref().err().is_none_or(leaves_session_sound);
            (result, is_sound.then_some(session))
        });
        // In a task of its own, since the caller may stop waiting. The deadline then still holds,
        // and the next call cannot overtake this one on a new connection.
        let (address, deadline) = (self.address.clone(), self.deadline);
        let watch = tokio::spawn(async move {
            let Ok(ended) = time::timeout(deadline, work).await else {
                task::spawn_blocking(move || end_session(&address, &label));
                return Err(Abandoned.into());
            };
            let (result, session) = ended?;
            *slot = session;
            result
        });
        watch.await?
    }
}

fn leaves_session_sound(error: &anyhow::Error) -> bool {
    let sqlstate = error.downcast_ref().and_then(Error::sqlstate);
    // After an outage, another host may be the primary.
    is_refusal(error)
        && class_of(error) != Some(ErrorClass::Outage)
        && sqlstate != Some(RESULT_TYPE_CHANGED)
}

/// An abandoned statement would run on, and keep its locks and its place among the connections.
fn end_session(address: &Address, label: &str) {
    let terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = $1 AND usename = session_user AND state <> 'idle'";
    let ended = address
        .connect()
        .and_then(|mut conn| Ok(sql::run(&mut conn, terminate, &[&label])?));
    if let Err(error) = ended {
        tracing::debug!(%error, "cannot end an abandoned statement");
    }
}

#[cfg(test)]
mod tests {
    use outbox_dev::{
        Sandbox,
        servers::{Addresses, pgbouncer},
    };

    use super::*;

    #[tokio::test]
    async fn statements_are_prepared_only_on_a_direct_link_and_outlive_a_new_column() {
        let sandbox = Sandbox::empty(Addresses::shared(), "orders");
        sandbox.run("CREATE TABLE t AS SELECT 1 AS old");
        let open = |url| Database::new(&Address::parse(url).unwrap()).preparing();
        let is_prepared = "SELECT EXISTS (SELECT FROM pg_prepared_statements), * FROM t";
        let look = |conn: &mut _| sql::one::<bool>(conn, is_prepared, &[]);
        let direct = open(&sandbox.database_url);
        assert!(direct.call(look).await.unwrap());
        sandbox.run("ALTER TABLE t ADD COLUMN new integer");
        assert!(direct.call(look).await.is_err());
        assert!(direct.call(look).await.unwrap());
        let name = &sandbox.database;
        sandbox.run(&format!(
            "ALTER DATABASE {name} SET application_name = 'outbox-relay'"
        ));
        if let Some((_pooler, url)) = &pgbouncer(&sandbox.database_url) {
            assert!(!open(url).call(look).await.unwrap());
        }
    }

    #[tokio::test]
    async fn a_call_that_nobody_waits_for_keeps_its_connection_and_its_turn() {
        let sandbox = Sandbox::empty(Addresses::shared(), "orders");
        let database = Database::new(&Address::parse(&sandbox.database_url).unwrap());
        let backend = |conn: &mut _| sql::one::<i32>(conn, "SELECT pg_backend_pid()", &[]);
        let first = database.call(backend).await.unwrap();
        let slow = database.call(|conn| sql::run(conn, "SELECT pg_sleep(0.2)", &[]));
        assert!(futures_lite::future::poll_once(slow).await.is_none());
        assert_eq!(database.call(backend).await.unwrap(), first);
    }
}
