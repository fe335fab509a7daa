//! The driver for blocking diesel. Each call blocks, and returns a future that is ready.

use std::{any::Any, future::ready, ops::DerefMut, time::Duration};

use diesel::{
    Connection, PgConnection, QueryResult, RunQueryDsl,
    connection::{AnsiTransactionManager, SimpleConnection, TransactionManager},
    r2d2,
};
use outbox_core::{
    Error,
    database::{Backend, BoxFuture, Driver, Param, Value},
};

use super::{
    diesel_common::{self, NoteErrors, Statement, convert_error},
    runtime::Runtime,
    traits::{ConnectionPool, Diesel},
};

/// The r2d2 pool that blocking workers take their connections from.
pub type Pool = r2d2::Pool<r2d2::ConnectionManager<PgConnection>>;

/// Runs async code on a blocking connection.
pub fn blocking<T>(conn: &mut PgConnection, work: impl AsyncFnOnce(&mut dyn Driver) -> T) -> T {
    futures_lite::future::block_on(work(&mut DieselDriver(conn)))
}

pub fn note_errors(conn: &mut PgConnection) {
    if diesel_common::is_unset(conn.instrumentation()) {
        conn.set_instrumentation(NoteErrors);
    }
}

impl Backend for Diesel {
    type Connection = PgConnection;

    fn driver(conn: &mut PgConnection) -> Box<dyn Driver + '_> {
        Box::new(DieselDriver(conn))
    }
}

/// r2d2 itself closes a connection that comes back inside a transaction.
impl ConnectionPool for Pool {
    fn connect(&self, patience: Option<Duration>) -> BoxFuture<'_, Result<Box<dyn Driver>, Error>> {
        Box::pin(ready(
            match self.get_timeout(patience.unwrap_or(self.connection_timeout())) {
                Ok(conn) => Ok(Box::new(DieselDriver(conn)) as _),
                Err(error) => Err(Error::NoConnection(error.into())),
            },
        ))
    }

    fn max_connections(&self) -> usize {
        self.max_size() as usize
    }
}

struct DieselDriver<Held>(Held);

fn done<T: Send + 'static>(result: QueryResult<T>) -> BoxFuture<'static, Result<T, Error>> {
    Box::pin(ready(result.map_err(convert_error)))
}

impl<Held: DerefMut<Target = PgConnection> + Send> Driver for DieselDriver<Held> {
    fn query<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Vec<Value>>, Error>> {
        Box::pin(ready(diesel_common::into_rows(
            Statement { sql, params }.load(&mut *self.0),
        )))
    }

    fn execute<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<u64, Error>> {
        done(
            Statement { sql, params }
                .execute(&mut *self.0)
                .map(|rows| rows as u64),
        )
    }

    fn batch<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        done(self.0.batch_execute(sql))
    }

    fn begin<'a>(&'a mut self, sql: Option<&'a str>) -> BoxFuture<'a, Result<(), Error>> {
        let conn = &mut *self.0;
        done(match sql {
            // A statement after the BEGIN may have failed, and diesel then counts no transaction.
            Some(sql) => AnsiTransactionManager::begin_transaction_sql(conn, sql)
                .inspect_err(|_| drop(conn.batch_execute("ROLLBACK"))),
            None => AnsiTransactionManager::begin_transaction(conn),
        })
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        done(AnsiTransactionManager::commit_transaction(&mut *self.0))
    }

    fn roll_back_to(&mut self, depth: usize) -> BoxFuture<'_, Result<(), Error>> {
        let mut levels = depth..self.depth();
        done(levels.try_for_each(|_| AnsiTransactionManager::rollback_transaction(&mut *self.0)))
    }

    fn depth(&mut self) -> usize {
        diesel_common::depth(AnsiTransactionManager::transaction_manager_status_mut(
            &mut *self.0,
        ))
    }

    fn discard(&mut self) {
        AnsiTransactionManager::transaction_manager_status_mut(&mut *self.0).set_in_error();
    }

    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        Box::pin(Runtime::Threads.sleep(time))
    }

    fn connection(&mut self) -> &mut dyn Any {
        &mut *self.0
    }
}
