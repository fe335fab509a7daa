//! Database calls for async code, each under a deadline.

mod address;
pub mod schema;
pub mod sql;

use std::{fmt, time::Duration};

pub use address::Address;
use anyhow::Result;
use diesel::PgConnection;
use outbox_core::{Error, ErrorClass, database::ReadCommitted};
use tokio::{sync::Mutex, task, time};

const DEADLINE: Duration = Duration::from_secs(15);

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

/// One connection, opened when it is needed, and again after any failure.
pub struct Database {
    address: Address,
    deadline: Duration,
    session: Mutex<Option<(PgConnection, ReadCommitted)>>,
}

impl Database {
    pub fn new(address: &Address) -> Self {
        Self::with_deadline(address, DEADLINE)
    }

    pub fn with_deadline(address: &Address, deadline: Duration) -> Self {
        Self {
            address: address.clone(),
            deadline,
            session: Mutex::default(),
        }
    }

    /// Runs statements that need not commit together, at READ COMMITTED.
    pub async fn call<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut PgConnection) -> Result<T, outbox_core::Error> + Send + 'static,
    ) -> Result<T> {
        self.on_thread(|conn, isolation| sql::at_read_committed(conn, isolation, body))
            .await
    }

    /// For work that only reads, or begins its own transactions.
    pub async fn call_as_it_is<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut PgConnection) -> Result<T, outbox_core::Error> + Send + 'static,
    ) -> Result<T> {
        self.on_thread(|conn, _| body(conn)).await
    }

    /// Behind a frozen proxy no socket option ever fires. So at the deadline, the thread and its
    /// connection are left behind.
    async fn on_thread<T: Send + 'static>(
        &self,
        body: impl FnOnce(&mut PgConnection, ReadCommitted) -> Result<T, outbox_core::Error>
        + Send
        + 'static,
    ) -> Result<T> {
        let mut session = self.session.lock().await;
        crate::health::beat();
        let (mut conn, isolation) = match session.take() {
            Some(open) => open,
            None => {
                let address = self.address.clone();
                let connect = task::spawn_blocking(move || {
                    let mut conn = address.connect()?;
                    let isolation =
                        sql::on(&mut conn, async |conn| ReadCommitted::new(conn).await)?;
                    anyhow::Ok((conn, isolation))
                });
                time::timeout(DEADLINE, connect)
                    .await
                    .map_err(|_| anyhow::anyhow!(Abandoned.to_string()))???
            }
        };
        let work = task::spawn_blocking(move || {
            body(&mut conn, isolation).map(|value| (value, (conn, isolation)))
        });
        let (value, open) = time::timeout(self.deadline, work)
            .await
            .map_err(|_| Abandoned)???;
        *session = Some(open);
        Ok(value)
    }
}
