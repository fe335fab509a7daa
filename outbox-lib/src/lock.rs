//! Semantic locks: nobody reads or changes what a saga may still undo.

use std::marker::PhantomData;

use diesel::{
    AppearsOnTable, Expression, PgConnection, QueryResult, QuerySource, RunQueryDsl, SelectableExpression, Table,
    associations::HasTable,
    dsl,
    expression::{ValidGrouping, is_aggregate},
    pg::Pg,
    query_builder::{AstPass, QueryFragment, QueryId},
    query_dsl::{LoadQuery, methods::SelectDsl},
    sql_types::{Nullable, Text},
};

use crate::{Error, sql};

/// Locks a named resource until the saga ends.
///
/// Call it in a step's handler, or in the writes of [`start_with`](crate::Saga::start_with). A step
/// that gets [`Error::Locked`] and passes it on with `?` waits its turn.
pub fn lock(conn: &mut PgConnection, resource: &str) -> Result<(), Error> {
    sql::run(conn, "SELECT outbox.take_lock($1)", &[&resource]).map(drop)
}

/// A row's columns, and the lock on it.
type Checked<Row> = (<<Row as HasTable>::Table as Table>::AllColumns, OnRow<<Row as HasTable>::Table>);

/// Adds locks to `table.find(id)`. The table must be protected: `SELECT outbox.protect('accounts')`.
pub trait Lockable: HasTable + SelectDsl<Checked<Self>> + Clone {
    /// Reads the row, unless another saga has it locked and so may still undo what it shows.
    fn read_checked<'q, Row>(self, conn: &mut PgConnection) -> Result<Row, Error>
    where
        dsl::Select<Self, Checked<Self>>:
            RunQueryDsl<PgConnection> + LoadQuery<'q, PgConnection, (Row, Option<String>)>,
    {
        let lock = OnRow::new("nullif(to_jsonb(outbox.lock_on(", ")), 'null')::text");
        match self.select((Self::Table::all_columns(), lock)).get_result(conn)? {
            (row, None) => Ok(row),
            (_, Some(lock)) => {
                let Holder { resource, saga_name, saga_id } =
                    serde_json::from_str(&lock).map_err(Error::decode("a lock"))?;
                Err(Error::Locked { resource, saga: saga_name, saga_id }.noted())
            }
        }
    }

    /// Locks the row until the saga ends, raises its version, and reads it. Otherwise like [`lock`].
    fn lock<'q, Row>(self, conn: &mut PgConnection) -> Result<Row, Error>
    where
        dsl::Select<Self, Checked<Self>>:
            RunQueryDsl<PgConnection> + LoadQuery<'q, PgConnection, (Row, Option<String>)>,
    {
        // This row was read before the lock was taken, so it may be stale.
        let take = OnRow::new("outbox.lock_row(", ")::text");
        let _: (Row, _) = self.clone().select((Self::Table::all_columns(), take)).get_result(conn)?;
        self.read_checked(conn)
    }
}

impl<Row: HasTable + SelectDsl<Checked<Row>> + Clone> Lockable for Row {}

#[derive(serde::Deserialize)]
struct Holder {
    resource: String,
    saga_name: String,
    saga_id: String,
}

/// An SQL expression around a table's whole row.
pub struct OnRow<T> {
    before: &'static str,
    after: &'static str,
    table: PhantomData<T>,
}

impl<T> OnRow<T> {
    fn new(before: &'static str, after: &'static str) -> Self {
        Self { before, after, table: PhantomData }
    }
}

impl<T: HasTable<Table = T> + QuerySource<FromClause: QueryFragment<Pg>>> QueryFragment<Pg> for OnRow<T> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        let mut name = diesel::pg::PgQueryBuilder::default();
        T::table().from_clause().to_sql(&mut name, &Pg)?;
        out.push_sql(self.before);
        out.push_sql(&diesel::query_builder::QueryBuilder::finish(name));
        out.push_sql(".*");
        out.push_sql(self.after);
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
