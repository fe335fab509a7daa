//! Statements, rows and errors for both diesel and diesel-async.

use diesel::{
    QueryResult,
    connection::{Instrumentation, InstrumentationEvent, TransactionManagerStatus},
    data_types::PgTimestamp,
    deserialize::{self, FromSql, QueryableByName},
    pg::{Pg, PgValue},
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    query_dsl::RunQueryDslSupport,
    result::{DatabaseErrorKind, Error as DieselError},
    row::{Field, NamedRow, Row},
    serialize::{self, Output, ToSql},
    sql_types::{
        Array, BigInt, Binary, Bool, Double, HasSqlType, Integer, Jsonb, Nullable, SqlType, Text,
        Timestamptz, Untyped, is_nullable,
    },
};
use outbox_core::{
    DatabaseError, Error, ErrorClass, ServerReport,
    database::{ColumnType, Param, Shape, Timestamp, Value},
};

use crate::noted;

/// Fixed SQL with its parameters. diesel caches this, but prepares a `sql_query` on every call.
pub struct Statement<'a> {
    pub sql: &'static str,
    pub params: Vec<Param<'a>>,
}

impl QueryFragment<Pg> for Statement<'_> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        out.push_sql(self.sql);
        // Binding also writes a placeholder. The SQL has its own, so these go in a comment.
        out.push_sql(" -- ");
        self.params.iter().try_for_each(|param| match param {
            Param::Bool(shape) => bind::<Bool, _>(&mut out, shape),
            Param::Int(shape) => bind::<Integer, _>(&mut out, shape),
            Param::BigInt(shape) => bind::<BigInt, _>(&mut out, shape),
            Param::Float(shape) => bind::<Double, _>(&mut out, shape),
            Param::Text(shape) => bind::<Text, _>(&mut out, shape),
            Param::Bytes(shape) => bind::<Binary, _>(&mut out, shape),
            Param::Json(shape) => bind::<Jsonb, _>(&mut out, shape),
            Param::Time(shape) => bind::<Micros, _>(&mut out, shape),
        })
    }
}

fn bind<'b, Sql, T>(out: &mut AstPass<'_, 'b, Pg>, shape: &'b Shape<T>) -> QueryResult<()>
where
    Sql: SqlType<IsNull = is_nullable::NotNull> + 'static,
    T: ToSql<Sql, Pg>,
    Pg: HasSqlType<Sql>,
{
    match shape {
        Shape::One(value) => out.push_bind_param::<Nullable<Sql>, _>(value),
        Shape::Array(values) => out.push_bind_param::<Array<Nullable<Sql>>, _>(values),
    }
}

/// `timestamptz`. It is a type of our own, so that [`Timestamp`] can be bound to it.
#[derive(SqlType)]
#[diesel(postgres_type(oid = 1184, array_oid = 1185))]
struct Micros;

impl ToSql<Micros, Pg> for Timestamp {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        ToSql::<BigInt, Pg>::to_sql(&self.0, out)
    }
}

impl QueryId for Statement<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Statement<'_> {
    type SqlType = Untyped;
}

impl RunQueryDslSupport for Statement<'_> {}

/// A row of any shape.
pub struct Columns(Vec<Value>);

impl QueryableByName<Pg> for Columns {
    fn build<'a>(row: &impl NamedRow<'a, Pg>) -> deserialize::Result<Self> {
        let mut values = Vec::with_capacity(row.field_count());
        for field in (0..row.field_count()).filter_map(|index| Row::get(row, index)) {
            values.push(field.value().map_or(Ok(Value::Null), decode)?);
        }
        Ok(Self(values))
    }
}

fn decode(raw: PgValue<'_>) -> deserialize::Result<Value> {
    fn read<Sql, T: FromSql<Sql, Pg>>(raw: PgValue<'_>) -> deserialize::Result<T> {
        T::from_sql(raw)
    }
    Ok(match ColumnType::from_oid(raw.get_oid().get()) {
        Some(ColumnType::Bool) => Value::Bool(read::<Bool, _>(raw)?),
        Some(ColumnType::Int) => Value::Int(read::<Integer, _>(raw)?),
        Some(ColumnType::BigInt) => Value::BigInt(read::<BigInt, _>(raw)?),
        Some(ColumnType::Float) => Value::Float(read::<Double, _>(raw)?),
        Some(ColumnType::Text) => Value::Text(read::<Text, _>(raw)?),
        Some(ColumnType::Bytes) => Value::Bytes(read::<Binary, _>(raw)?),
        Some(ColumnType::Json) => Value::Json(read::<Jsonb, _>(raw)?),
        Some(ColumnType::Time) => Value::Time(Timestamp(read::<Timestamptz, PgTimestamp>(raw)?.0)),
        Some(ColumnType::BigInts) => Value::BigInts(read::<Array<BigInt>, _>(raw)?),
        Some(ColumnType::Texts) => Value::Texts(read::<Array<Text>, _>(raw)?),
        None => Value::Unread,
    })
}

pub fn into_rows(loaded: QueryResult<Vec<Columns>>) -> Result<Vec<Vec<Value>>, Error> {
    Ok(loaded
        .map_err(convert_error)?
        .into_iter()
        .map(|Columns(values)| values)
        .collect())
}

/// A broken connection counts as being in no transaction, since nothing can be rolled back on it.
pub fn depth(status: &mut TransactionManagerStatus) -> usize {
    status
        .transaction_depth()
        .ok()
        .flatten()
        .map_or(0, |depth| depth.get() as usize)
}

fn report(error: &DieselError) -> Option<ServerReport> {
    let DieselError::DatabaseError(_, info) = error else {
        return None;
    };
    Some(ServerReport {
        sqlstate: info.sqlstate()?.as_str().into(),
        message: info.message().into(),
        table: info.table_name().unwrap_or_default().into(),
        column: info.column_name().unwrap_or_default().into(),
        constraint: info.constraint_name().unwrap_or_default().into(),
    })
}

pub fn convert_error(error: DieselError) -> Error {
    use DatabaseErrorKind::{ClosedConnection, UnableToSendCommand};
    let is_disconnected = matches!(
        error,
        DieselError::DatabaseError(ClosedConnection | UnableToSendCommand, _)
            | DieselError::BrokenTransactionManager
    );
    DatabaseError {
        report: report(&error),
        is_disconnected,
        original: error.into(),
    }
    .into()
}

/// For an error of the user's own statement. There, `UnableToSendCommand` may be the statement's
/// fault, as with too many parameters, and so it is no outage.
pub fn classify(error: &DieselError) -> Option<ErrorClass> {
    match error {
        DieselError::DatabaseError(DatabaseErrorKind::ClosedConnection, _) => {
            Some(ErrorClass::Outage)
        }
        _ => report(error)?.class(),
    }
}

/// Notes a connection's errors as they arise.
pub struct NoteErrors;

impl Instrumentation for NoteErrors {
    fn on_connection_event(&mut self, event: InstrumentationEvent<'_>) {
        if let InstrumentationEvent::FinishQuery {
            error: Some(error), ..
        } = event
        {
            noted::note(classify(error), error);
        }
    }
}

/// diesel allows one instrumentation, and the user's own must stay. But diesel cannot be asked
/// whether one is set.
///
/// Its stand-in for none has no size, and is a field of the connection. Any other is boxed, and a
/// box with no size has its alignment for its address.
pub fn is_unset(instrumentation: &mut dyn Instrumentation) -> bool {
    let alignment = align_of_val(instrumentation);
    size_of_val(instrumentation) == 0 && std::ptr::from_mut(instrumentation).addr() != alignment
}
