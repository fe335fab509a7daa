//! Locks on the rows of diesel's tables.

use std::marker::PhantomData;

use diesel::{
    AppearsOnTable, Expression, QueryResult, QuerySource, SelectableExpression, Table,
    associations::HasTable,
    dsl,
    expression::{ValidGrouping, is_aggregate},
    pg::Pg,
    query_builder::{AstPass, QueryFragment, QueryId},
    query_dsl::methods::SelectDsl,
    sql_types::{Nullable, Text},
};
#[cfg(feature = "diesel")]
use diesel::{PgConnection, query_dsl::LoadQuery};
#[cfg(feature = "diesel-async")]
use diesel_async::{AsyncPgConnection, methods::LoadQuery as AsyncLoadQuery};
use outbox_core::locks::RowExpression;

use super::results::unless_locked;
use crate::Error;

/// A row's columns, and the lock on it.
type Checked<Row> = (
    <<Row as HasTable>::Table as Table>::AllColumns,
    OnRow<<Row as HasTable>::Table>,
);

/// Adds locks to `table.find(id)`. The table must be protected:
/// `SELECT outbox.protect('accounts')`.
///
/// ```
/// use diesel::prelude::*;
/// use outbox_lib::{Error, prelude::*};
///
/// diesel::table! { accounts { id -> BigInt, cents -> BigInt, version -> BigInt } }
///
/// fn hold(conn: &mut PgConnection, id: i64) -> Result<i64, Error> {
///     let (_, cents, _): (i64, i64, i64) = accounts::table.find(id).lock(conn)?;
///     Ok(cents)
/// }
/// ```
pub trait Lockable: HasTable + SelectDsl<Checked<Self>> + Clone {
    /// Reads the row, unless another saga has it locked and so may still undo what it shows.
    #[cfg(feature = "diesel")]
    fn read_checked<'q, Row>(self, conn: &mut PgConnection) -> Result<Row, Error>
    where
        dsl::Select<Self, Checked<Self>>:
            diesel::RunQueryDsl<PgConnection> + LoadQuery<'q, PgConnection, (Row, Option<String>)>,
    {
        let (row, holder) =
            diesel::RunQueryDsl::get_result(select(self, RowExpression::Holder), conn)?;
        unless_locked(row, holder)
    }

    /// Locks the row until the saga ends, raises its version, and reads it. Otherwise like
    /// [`lock_async`](crate::lock_async).
    #[cfg(feature = "diesel")]
    fn lock<'q, Row>(self, conn: &mut PgConnection) -> Result<Row, Error>
    where
        dsl::Select<Self, Checked<Self>>:
            diesel::RunQueryDsl<PgConnection> + LoadQuery<'q, PgConnection, (Row, Option<String>)>,
    {
        let mut get = |expression| -> QueryResult<(Row, Option<String>)> {
            diesel::RunQueryDsl::get_result(select(self.clone(), expression), conn)
        };
        // The first read came before the lock. By the second, another row may meet the condition.
        loop {
            let (_, locked) = get(RowExpression::Lock)?;
            let (row, read) = get(RowExpression::Resource)?;
            if read == locked {
                return Ok(row);
            }
        }
    }

    /// `read_checked`, on a connection of diesel-async.
    #[cfg(feature = "diesel-async")]
    fn read_checked_async<'q, Row: Send>(
        self,
        conn: &mut AsyncPgConnection,
    ) -> impl Future<Output = Result<Row, Error>> + Send
    where
        dsl::Select<Self, Checked<Self>>: diesel_async::RunQueryDsl<AsyncPgConnection>
            + AsyncLoadQuery<'q, AsyncPgConnection, (Row, Option<String>)>
            + Send
            + 'q,
    {
        let read = select(self, RowExpression::Holder);
        async {
            let (row, holder) = diesel_async::RunQueryDsl::get_result(read, conn).await?;
            unless_locked(row, holder)
        }
    }

    /// `lock`, on a connection of diesel-async.
    #[cfg(feature = "diesel-async")]
    fn lock_async<'q, Row: Send>(
        self,
        conn: &mut AsyncPgConnection,
    ) -> impl Future<Output = Result<Row, Error>> + Send
    where
        dsl::Select<Self, Checked<Self>>: diesel_async::RunQueryDsl<AsyncPgConnection>
            + AsyncLoadQuery<'q, AsyncPgConnection, (Row, Option<String>)>
            + Send
            + 'q,
        Self: Send,
    {
        async move {
            // As in `lock`.
            loop {
                let lock = select(self.clone(), RowExpression::Lock);
                let (_, locked): (Row, _) =
                    diesel_async::RunQueryDsl::get_result(lock, conn).await?;
                let read = select(self.clone(), RowExpression::Resource);
                let (row, read) = diesel_async::RunQueryDsl::get_result(read, conn).await?;
                if read == locked {
                    return Ok(row);
                }
            }
        }
    }
}

impl<Row: HasTable + SelectDsl<Checked<Row>> + Clone> Lockable for Row {}

fn select<Row: Lockable>(row: Row, expression: RowExpression) -> dsl::Select<Row, Checked<Row>> {
    row.select((
        Row::Table::all_columns(),
        OnRow {
            expression,
            table: PhantomData,
        },
    ))
}

/// An SQL expression around a table's whole row. It appears only in the bounds of [`Lockable`].
#[derive(Debug)]
pub struct OnRow<T> {
    expression: RowExpression,
    table: PhantomData<T>,
}

impl<T: HasTable<Table = T> + QuerySource<FromClause: QueryFragment<Pg>>> QueryFragment<Pg>
    for OnRow<T>
{
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        let mut name = diesel::pg::PgQueryBuilder::default();
        T::table().from_clause().to_sql(&mut name, &Pg)?;
        let name = diesel::query_builder::QueryBuilder::finish(name);
        out.push_sql(&self.expression.on(&name));
        Ok(())
    }
}

impl<T> QueryId for OnRow<T> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl<T> Expression for OnRow<T> {
    type SqlType = Nullable<Text>;
}

impl<T, Source> AppearsOnTable<Source> for OnRow<T> {}

impl<T, Source> SelectableExpression<Source> for OnRow<T> {}

impl<T> ValidGrouping<()> for OnRow<T> {
    type IsAggregate = is_aggregate::No;
}
