//! A connection and a pool of any driver.

use std::borrow::BorrowMut;

use diesel::{Connection as _, PgConnection, connection::SimpleConnection};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncPgConnection, SimpleAsyncConnection,
    TransactionManager,
    pooled_connection::{AsyncDieselConnectionManager, deadpool},
};
use outbox_lib::{Error, Outgoing};
use serde::Serialize;
use sqlx::{AssertSqlSafe, Connection as _, Executor, postgres::PgPoolOptions};

use super::{Driver, wait};

/// Owned or borrowed.
type Held<'a, T> = Box<dyn BorrowMut<T> + Send + 'a>;

pub enum Conn<'a> {
    Diesel(Held<'a, PgConnection>),
    DieselAsync(Held<'a, AsyncPgConnection>),
    Sqlx(Held<'a, sqlx::PgConnection>),
}

/// Runs `$blocking` on diesel, and waits for `$async` on the others. Both see the connection as
/// `$c`.
#[macro_export]
macro_rules! on_conn {
    ($conn:expr, |$c:ident| $blocking:expr, $async:expr) => {
        $crate::on_conn!($conn, |$c| $blocking, $async, $async)
    };
    ($conn:expr, |$c:ident| $blocking:expr, $diesel_async:expr, $sqlx:expr) => {
        match $conn {
            $crate::drivers::Conn::Diesel(held) => {
                let $c = std::borrow::BorrowMut::<diesel::PgConnection>::borrow_mut(&mut **held);
                $blocking
            }
            $crate::drivers::Conn::DieselAsync(held) => {
                let $c = std::borrow::BorrowMut::<diesel_async::AsyncPgConnection>::borrow_mut(
                    &mut **held,
                );
                $crate::drivers::wait($diesel_async)
            }
            $crate::drivers::Conn::Sqlx(held) => {
                let $c = std::borrow::BorrowMut::<sqlx::PgConnection>::borrow_mut(&mut **held);
                $crate::drivers::wait($sqlx)
            }
        }
    };
}

macro_rules! lend {
    ($($variant:ident: $type:ty),*) => { $(
        impl<'a> From<&'a mut $type> for Conn<'a> {
            fn from(conn: &'a mut $type) -> Self {
                Self::$variant(Box::new(conn))
            }
        }
    )* };
}
lend!(Diesel: PgConnection, DieselAsync: AsyncPgConnection, Sqlx: sqlx::PgConnection);

impl Conn<'_> {
    pub fn open(driver: Driver, url: &str) -> Self {
        let reach = "to reach the database";
        match driver {
            Driver::Diesel => Self::Diesel(Box::new(PgConnection::establish(url).expect(reach))),
            Driver::DieselAsync => Self::DieselAsync(Box::new(
                wait(AsyncPgConnection::establish(url)).expect(reach),
            )),
            Driver::Sqlx => Self::Sqlx(Box::new(
                wait(sqlx::PgConnection::connect(url)).expect(reach),
            )),
        }
    }

    /// Runs any SQL.
    pub fn run(&mut self, sql: &str) -> Result<(), Error> {
        on_conn!(
            self,
            |c| Ok(c.batch_execute(sql)?),
            async { Ok(c.batch_execute(sql).await?) },
            async { Ok(c.execute(AssertSqlSafe(sql)).await.map(drop)?) }
        )
    }

    /// The driver's own transaction, or savepoint.
    pub fn transaction<T>(
        &mut self,
        body: impl FnOnce(&mut Conn) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match self {
            Self::Diesel(held) => (**held).borrow_mut().transaction(|c| body(&mut c.into())),
            Self::DieselAsync(held) => {
                let c: &mut AsyncPgConnection = (**held).borrow_mut();
                wait(AnsiTransactionManager::begin_transaction(c))?;
                let result = body(&mut (&mut *c).into());
                match result {
                    Ok(_) => wait(AnsiTransactionManager::commit_transaction(c))?,
                    Err(_) => wait(AnsiTransactionManager::rollback_transaction(c))?,
                }
                result
            }
            Self::Sqlx(held) => {
                let c: &mut sqlx::PgConnection = (**held).borrow_mut();
                let mut transaction = wait(c.begin())?;
                let result = body(&mut (&mut *transaction).into());
                match result {
                    Ok(_) => wait(transaction.commit())?,
                    Err(_) => wait(transaction.rollback())?,
                }
                result
            }
        }
    }

    pub fn migrate(&mut self, service: Option<&str>) -> Result<String, Error> {
        on_conn!(
            self,
            |c| outbox_lib::migrate(c, service),
            outbox_lib::migrate_async(c, service)
        )
    }

    pub fn enqueue(&mut self, message: Outgoing) -> Result<String, Error> {
        on_conn!(self, |c| message.enqueue(c), message.enqueue_async(c))
    }

    pub fn enqueue_all(
        &mut self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> Result<Vec<String>, Error> {
        on_conn!(
            self,
            |c| Outgoing::enqueue_all(c, messages),
            Outgoing::enqueue_all_async(c, messages)
        )
    }

    pub fn lock(&mut self, resource: &str) -> Result<(), Error> {
        on_conn!(
            self,
            |c| outbox_lib::lock(c, resource),
            outbox_lib::lock_async(c, resource)
        )
    }

    pub fn reply(&mut self, token: &str, reply: &impl Serialize) -> Result<bool, Error> {
        on_conn!(
            self,
            |c| outbox_lib::reply(c, token, reply),
            outbox_lib::reply_async(c, token, reply)
        )
    }

    pub fn refuse(&mut self, token: &str, reason: &str) -> Result<bool, Error> {
        on_conn!(
            self,
            |c| outbox_lib::refuse(c, token, reason),
            outbox_lib::refuse_async(c, token, reason)
        )
    }
}

#[derive(Clone)]
pub enum AnyPool {
    Diesel(outbox_lib::Pool),
    DieselAsync(deadpool::Pool<AsyncPgConnection>),
    Sqlx(sqlx::PgPool),
}

impl AnyPool {
    /// It opens its connections as they are needed.
    pub fn new(driver: Driver, url: &str, size: u32) -> Self {
        match driver {
            Driver::Diesel => Self::Diesel(crate::sandbox::pool(url, size)),
            Driver::DieselAsync => {
                let pool = deadpool::Pool::builder(AsyncDieselConnectionManager::new(url));
                Self::DieselAsync(pool.max_size(size as usize).build().expect("a pool"))
            }
            Driver::Sqlx => {
                let pool =
                    wait(async { PgPoolOptions::new().max_connections(size).connect_lazy(url) });
                Self::Sqlx(pool.expect("a pool"))
            }
        }
    }
}
