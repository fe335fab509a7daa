//! The driver for sqlx.
//!
//! sqlx names a savepoint after its depth, and keeps it after rolling back to it. It also rolls
//! back to that name when a `SAVEPOINT` fails, or when a `RELEASE` is cancelled. The name may then
//! be an older savepoint's, and the rollback silently erases all work since.
//!
//! So each of our savepoints is three: our own, then one with sqlx's name, then the one that sqlx
//! makes. A rollback too many stops at the second. Releasing the first removes every stale name.

use std::{any::Any, ops::DerefMut, time::Duration};

use outbox_core::{
    DatabaseError, Error, ServerReport,
    database::{Backend, BoxFuture, ColumnType, Driver, Param, Shape, Timestamp, Value},
};
use sqlx::{
    AssertSqlSafe, Column, Connection, Encode, Executor, PgConnection, PgPool, Postgres, Row,
    SqlSafeStr, Type, ValueRef,
    encode::IsNull,
    error::BoxDynError,
    pool::PoolConnection,
    postgres::{
        PgArgumentBuffer, PgArguments, PgColumn, PgDatabaseError, PgHasArrayType, PgRow,
        PgTransactionManager, PgTypeInfo, types::Oid,
    },
    query::Query,
};
use sqlx_core::transaction::{TransactionManager, begin_ansi_transaction_sql};

use super::{
    runtime::Runtime,
    traits::{AsyncBackend, AsyncLink, AsyncPool, ConnectionPool, Sqlx},
};

impl Backend for Sqlx {
    type Connection = PgConnection;

    fn driver(conn: &mut PgConnection) -> Box<dyn Driver + '_> {
        Box::new(SqlxDriver::new(conn))
    }
}

impl AsyncBackend for Sqlx {}

impl AsyncLink<Sqlx> for PgConnection {
    type Connection = Self;

    fn as_connection(&mut self) -> &mut Self {
        self
    }

    fn driver(&mut self) -> Box<dyn Driver + '_> {
        Sqlx::driver(self)
    }
}

impl ConnectionPool for PgPool {
    fn connect(&self, _: Option<Duration>) -> BoxFuture<'_, Result<Box<dyn Driver>, Error>> {
        Box::pin(async {
            let conn = self
                .acquire()
                .await
                .map_err(|error| Error::NoConnection(error.into()))?;
            Ok(Box::new(SqlxDriver::new(conn)) as _)
        })
    }

    fn max_connections(&self) -> usize {
        self.options().get_max_connections() as usize
    }
}

impl AsyncPool<Sqlx> for PgPool {}

/// A connection that is the caller's, or the worker's own.
trait Held: DerefMut<Target = PgConnection> + Send {
    /// Deals with one transaction or savepoint of ours that will never be ended.
    fn abandon(&mut self);

    fn discard(&mut self);
}

impl Held for &mut PgConnection {
    fn abandon(&mut self) {
        PgTransactionManager::start_rollback(self);
    }

    /// Only its owner can close it.
    fn discard(&mut self) {}
}

impl Held for PoolConnection<Postgres> {
    /// A rollback would first wait for the statement in flight, which may never end.
    fn abandon(&mut self) {
        self.close_on_drop();
    }

    fn discard(&mut self) {
        self.close_on_drop();
    }
}

struct SqlxDriver<Conn: Held> {
    conn: Conn,
    /// The depth at which the connection came.
    outer_depth: usize,
    /// The depths at which our savepoints began.
    savepoints: Vec<usize>,
}

impl<Conn: Held> SqlxDriver<Conn> {
    fn new(conn: Conn) -> Self {
        Self {
            outer_depth: PgTransactionManager::get_transaction_depth(&conn),
            conn,
            savepoints: Vec::new(),
        }
    }

    async fn begin_savepoint(&mut self) -> sqlx::Result<()> {
        let depth = self.depth();
        let backstop = begin_ansi_transaction_sql(depth);
        let sql = format!("SAVEPOINT outbox_{depth}; {}", backstop.as_str());
        self.conn.execute(AssertSqlSafe(sql)).await?;
        PgTransactionManager::begin(&mut self.conn, None).await?;
        self.savepoints.push(depth);
        Ok(())
    }

    /// Call it after sqlx has ended a level, which may be the user's.
    async fn release_savepoint(&mut self) -> sqlx::Result<()> {
        let depth = self.depth();
        if self.savepoints.pop_if(|began| *began == depth).is_some() {
            let release = format!("RELEASE outbox_{depth}");
            self.conn.execute(AssertSqlSafe(release)).await?;
        }
        Ok(())
    }
}

/// A transaction of ours is open at the drop if its future was cancelled.
impl<Conn: Held> Drop for SqlxDriver<Conn> {
    fn drop(&mut self) {
        for _ in self.outer_depth..self.depth() {
            self.conn.abandon();
        }
    }
}

impl<Conn: Held> Driver for SqlxDriver<Conn> {
    fn query<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Vec<Value>>, Error>> {
        let fetch = (&mut *self.conn).fetch_all(statement(sql, params));
        converted(async { fetch.await?.into_iter().map(decode_row).collect() })
    }

    fn execute<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<u64, Error>> {
        let execute = (&mut *self.conn).execute(statement(sql, params));
        converted(async { Ok(execute.await?.rows_affected()) })
    }

    fn batch<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        let execute = (&mut *self.conn).execute(AssertSqlSafe(sql));
        converted(async { execute.await.map(drop) })
    }

    fn begin<'a>(&'a mut self, sql: Option<&'a str>) -> BoxFuture<'a, Result<(), Error>> {
        if self.depth() > 0 {
            return converted(self.begin_savepoint());
        }
        converted(PgTransactionManager::begin(
            &mut self.conn,
            sql.map(|sql| AssertSqlSafe(sql).into_sql_str()),
        ))
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        converted(async {
            PgTransactionManager::commit(&mut self.conn).await?;
            self.release_savepoint().await
        })
    }

    fn roll_back_to(&mut self, depth: usize) -> BoxFuture<'_, Result<(), Error>> {
        converted(async move {
            while self.depth() > depth {
                // sqlx would report the late error of a cancelled statement, and send no rollback.
                while let Err(sqlx::Error::Database(_)) = self.conn.flush().await {}
                PgTransactionManager::rollback(&mut self.conn).await?;
                self.release_savepoint().await?;
            }
            Ok(())
        })
    }

    fn depth(&mut self) -> usize {
        PgTransactionManager::get_transaction_depth(&self.conn)
    }

    fn discard(&mut self) {
        self.conn.discard();
    }

    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        Box::pin(Runtime::Tokio.sleep(time))
    }

    fn connection(&mut self) -> &mut dyn Any {
        &mut *self.conn
    }
}

fn converted<'a, T>(
    call: impl Future<Output = sqlx::Result<T>> + Send + 'a,
) -> BoxFuture<'a, Result<T, Error>> {
    Box::pin(async { call.await.map_err(convert_error) })
}

type Statement<'a> = Query<'a, Postgres, PgArguments>;

fn statement<'a>(sql: &'static str, params: Vec<Param<'a>>) -> Statement<'a> {
    params
        .into_iter()
        .fold(sqlx::query(sql), |query, param| match param {
            Param::Bool(shape) => bind(query, shape),
            Param::Int(shape) => bind(query, shape),
            Param::BigInt(shape) => bind(query, shape),
            Param::Float(shape) => bind(query, shape),
            Param::Text(shape) => bind(query, shape),
            Param::Bytes(shape) => bind(query, shape),
            Param::Json(shape) => bind(query, shape),
            Param::Time(shape) => bind(query, shape.map(Micros)),
        })
}

fn bind<'a, T>(query: Statement<'a>, shape: Shape<T>) -> Statement<'a>
where
    T: Encode<'a, Postgres> + Type<Postgres> + PgHasArrayType + 'a,
{
    match shape {
        Shape::One(value) => query.bind(value),
        Shape::Array(values) => query.bind(values),
    }
}

/// On the wire, a `timestamptz` is a `bigint`.
struct Micros(Timestamp);

impl Type<Postgres> for Micros {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1184))
    }
}

impl PgHasArrayType for Micros {
    fn array_type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1185))
    }
}

impl Encode<'_, Postgres> for Micros {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        Encode::<Postgres>::encode_by_ref(&self.0.0, buffer)
    }
}

fn decode_row(row: PgRow) -> sqlx::Result<Vec<Value>> {
    row.columns()
        .iter()
        .map(|column| decode(&row, column))
        .collect()
}

fn decode(row: &PgRow, column: &PgColumn) -> sqlx::Result<Value> {
    let index = column.ordinal();
    if row.try_get_raw(index)?.is_null() {
        return Ok(Value::Null);
    }
    Ok(
        match column
            .type_info()
            .oid()
            .and_then(|Oid(oid)| ColumnType::from_oid(oid))
        {
            Some(ColumnType::Bool) => Value::Bool(row.try_get_unchecked(index)?),
            Some(ColumnType::Int) => Value::Int(row.try_get_unchecked(index)?),
            Some(ColumnType::BigInt) => Value::BigInt(row.try_get_unchecked(index)?),
            Some(ColumnType::Float) => Value::Float(row.try_get_unchecked(index)?),
            Some(ColumnType::Text) => Value::Text(row.try_get_unchecked(index)?),
            Some(ColumnType::Bytes) => Value::Bytes(row.try_get_unchecked(index)?),
            Some(ColumnType::Json) => Value::Json(row.try_get_unchecked(index)?),
            Some(ColumnType::Time) => Value::Time(Timestamp(row.try_get_unchecked(index)?)),
            Some(ColumnType::BigInts) => Value::BigInts(row.try_get_unchecked(index)?),
            Some(ColumnType::Texts) => Value::Texts(row.try_get_unchecked(index)?),
            None => Value::Unread,
        },
    )
}

pub fn report(error: &dyn sqlx::error::DatabaseError) -> Option<ServerReport> {
    let error = error.try_downcast_ref::<PgDatabaseError>()?;
    Some(ServerReport {
        sqlstate: error.code().into(),
        message: error.message().into(),
        table: error.table().unwrap_or_default().into(),
        column: error.column().unwrap_or_default().into(),
        constraint: error.constraint().unwrap_or_default().into(),
    })
}

pub fn convert_error(error: sqlx::Error) -> Error {
    DatabaseError {
        report: error.as_database_error().and_then(report),
        is_disconnected: matches!(error, sqlx::Error::Io(_) | sqlx::Error::Tls(_)),
        original: error.into(),
    }
    .into()
}
