//! The driver for diesel-async.
//!
//! diesel-async leaves a transaction open when its future is dropped, and changes its depth only
//! after the server has answered. So this sends `BEGIN`, `COMMIT` and `ROLLBACK` itself, and
//! changes the depth first. The depth is then right at every await, and a drop can roll back.

use std::{any::Any, time::Duration};

use diesel::{
    QueryResult,
    connection::{TransactionDepthChange, TransactionManagerStatus},
};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    TransactionManager,
    pooled_connection::{PoolableConnection, bb8, deadpool},
};
use futures_lite::future::{block_on, poll_once};
use outbox_core::{
    Error,
    database::{Backend, BoxFuture, Driver, Param, Value},
};

use super::{
    diesel_common::{self, NoteErrors, Statement, convert_error},
    runtime::Runtime,
    traits::{AsyncBackend, AsyncLink, AsyncPool, ConnectionPool, DieselAsync},
};

/// deadpool waits for ever unless it is told otherwise. The other pools give up after this long.
const DEADPOOL_PATIENCE: Duration = Duration::from_secs(30);

pub fn note_errors(conn: &mut AsyncPgConnection) {
    if diesel_common::is_unset(conn.instrumentation()) {
        conn.set_instrumentation(NoteErrors);
    }
}

impl Backend for DieselAsync {
    type Connection = AsyncPgConnection;

    fn driver(conn: &mut AsyncPgConnection) -> Box<dyn Driver + '_> {
        let outer_depth = depth(conn);
        let conn = scopeguard::guard(conn, move |conn| abandon(conn, outer_depth));
        Box::new(AsyncDriver {
            held: conn,
            get: |held| held,
        })
    }
}

impl AsyncBackend for DieselAsync {}

impl AsyncLink<DieselAsync> for AsyncPgConnection {
    type Connection = Self;

    fn as_connection(&mut self) -> &mut Self {
        self
    }

    fn driver(&mut self) -> Box<dyn Driver + '_> {
        DieselAsync::driver(self)
    }
}

impl ConnectionPool for deadpool::Pool<AsyncPgConnection> {
    fn connect(&self, _: Option<Duration>) -> BoxFuture<'_, Result<Box<dyn Driver>, Error>> {
        Box::pin(async {
            let conn = Runtime::Tokio.timeout(DEADPOOL_PATIENCE, self.get()).await;
            let conn = conn.ok_or_else(|| Error::NoConnection("timed out".into()))?;
            let conn = conn.map_err(|error| Error::NoConnection(error.into()))?;
            // deadpool would keep a broken one open, with its locks, until it is next asked for.
            let conn = scopeguard::guard(conn, |mut conn| {
                if conn.is_broken() {
                    drop(deadpool::Object::take(conn));
                }
            });
            Ok(Box::new(AsyncDriver {
                held: conn,
                get: |held| held,
            }) as _)
        })
    }

    fn max_connections(&self) -> usize {
        self.status().max_size
    }
}

impl AsyncPool<DieselAsync> for deadpool::Pool<AsyncPgConnection> {}

impl ConnectionPool for bb8::Pool<AsyncPgConnection> {
    fn connect(&self, _: Option<Duration>) -> BoxFuture<'_, Result<Box<dyn Driver>, Error>> {
        Box::pin(async {
            let conn = self
                .get_owned()
                .await
                .map_err(|error| Error::NoConnection(error.into()))?;
            // bb8 itself closes a connection that comes back inside a transaction.
            Ok(Box::new(AsyncDriver {
                held: conn,
                get: |held| held,
            }) as _)
        })
    }

    fn max_connections(&self) -> usize {
        self.config().max_size as usize
    }
}

impl AsyncPool<DieselAsync> for bb8::Pool<AsyncPgConnection> {}

fn status(conn: &mut AsyncPgConnection) -> &mut TransactionManagerStatus {
    AnsiTransactionManager::transaction_manager_status_mut(conn)
}

fn depth(conn: &mut AsyncPgConnection) -> usize {
    diesel_common::depth(status(conn))
}

fn set_depth(conn: &mut AsyncPgConnection, wanted: usize) -> QueryResult<()> {
    use TransactionDepthChange::{DecreaseDepth, IncreaseDepth};
    while depth(conn) != wanted {
        let change = if depth(conn) < wanted {
            IncreaseDepth
        } else {
            DecreaseDepth
        };
        status(conn)
            .transaction_state()?
            .change_transaction_depth(change)?;
    }
    Ok(())
}

async fn begin(conn: &mut AsyncPgConnection, sql: Option<&str>) -> QueryResult<()> {
    let outer = depth(conn);
    set_depth(conn, outer + 1)?;
    let began = match outer {
        0 => conn.batch_execute(sql.unwrap_or("BEGIN")).await,
        _ => {
            conn.batch_execute(&format!("SAVEPOINT outbox_{outer}"))
                .await
        }
    };
    if began.is_err() {
        abandon(conn, outer);
    }
    began
}

async fn commit(conn: &mut AsyncPgConnection) -> QueryResult<()> {
    let outer = depth(conn).saturating_sub(1);
    set_depth(conn, outer)?;
    if outer == 0 {
        return conn.batch_execute("COMMIT").await;
    }
    let released = conn.batch_execute(&format!("RELEASE outbox_{outer}")).await;
    if released.is_err() {
        // A failed COMMIT ends its transaction, but this savepoint is still there.
        set_depth(conn, outer + 1)?;
    }
    released
}

/// It also ends any savepoints of the user's inside ours.
async fn roll_back_to(conn: &mut AsyncPgConnection, outer: usize) -> QueryResult<()> {
    set_depth(conn, outer)?;
    let sql = match outer {
        0 => "ROLLBACK".into(),
        _ => format!("ROLLBACK TO outbox_{outer}; RELEASE outbox_{outer}"),
    };
    conn.batch_execute(&sql).await
}

/// Rolls back without waiting. The first poll of a statement hands it to the connection's own
/// task, which sends it after any statement in flight.
fn abandon(conn: &mut AsyncPgConnection, outer: usize) {
    if depth(conn) > outer {
        drop(block_on(poll_once(roll_back_to(conn, outer))));
    }
}

struct AsyncDriver<Held> {
    held: Held,
    get: fn(&mut Held) -> &mut AsyncPgConnection,
}

impl<Held> AsyncDriver<Held> {
    fn conn(&mut self) -> &mut AsyncPgConnection {
        (self.get)(&mut self.held)
    }
}

impl<Held: Send> Driver for AsyncDriver<Held> {
    fn query<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Vec<Value>>, Error>> {
        let load = Statement { sql, params }.load(self.conn());
        Box::pin(async { diesel_common::into_rows(load.await) })
    }

    fn execute<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<u64, Error>> {
        let execute = Statement { sql, params }.execute(self.conn());
        Box::pin(async { Ok(execute.await.map_err(convert_error)? as u64) })
    }

    fn batch<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        converted(AsyncPgConnection::batch_execute(self.conn(), sql))
    }

    fn begin<'a>(&'a mut self, sql: Option<&'a str>) -> BoxFuture<'a, Result<(), Error>> {
        converted(begin(self.conn(), sql))
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        converted(commit(self.conn()))
    }

    fn roll_back_to(&mut self, depth: usize) -> BoxFuture<'_, Result<(), Error>> {
        converted(roll_back_to(self.conn(), depth))
    }

    fn depth(&mut self) -> usize {
        depth(self.conn())
    }

    fn discard(&mut self) {
        status(self.conn()).set_in_error();
    }

    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        Box::pin(Runtime::Tokio.sleep(time))
    }

    fn connection(&mut self) -> &mut dyn Any {
        self.conn()
    }
}

fn converted<'a>(
    call: impl Future<Output = QueryResult<()>> + Send + 'a,
) -> BoxFuture<'a, Result<(), Error>> {
    Box::pin(async { call.await.map_err(convert_error) })
}
