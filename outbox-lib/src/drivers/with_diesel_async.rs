//! The driver for diesel-async.

use std::{any::Any, time::Duration};

use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    TransactionManager,
    pooled_connection::{PoolableConnection, bb8, deadpool},
};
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
        match sql {
            Some(sql) => converted(AnsiTransactionManager::begin_transaction_sql(
                self.conn(),
                sql,
            )),
            None => converted(AnsiTransactionManager::begin_transaction(self.conn())),
        }
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        converted(AnsiTransactionManager::commit_transaction(self.conn()))
    }

    fn rollback(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        converted(AnsiTransactionManager::rollback_transaction(self.conn()))
    }

    fn depth(&mut self) -> usize {
        diesel_common::depth(AnsiTransactionManager::transaction_manager_status_mut(
            self.conn(),
        ))
    }

    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        Box::pin(Runtime::Tokio.sleep(time))
    }

    fn connection(&mut self) -> &mut dyn Any {
        self.conn()
    }
}

fn converted<'a>(
    call: impl Future<Output = diesel::QueryResult<()>> + Send + 'a,
) -> BoxFuture<'a, Result<(), Error>> {
    Box::pin(async { call.await.map_err(convert_error) })
}
