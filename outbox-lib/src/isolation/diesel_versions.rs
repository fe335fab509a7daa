//! The versioned update on diesel and diesel-async. It never overwrites a change that it has not
//! seen.

use std::{fmt, ops::Add};

use diesel::{
    Column, ExpressionMethods, QueryResult, Table,
    associations::HasTable,
    dsl,
    expression::AsExpression,
    query_builder::{AsChangeset, AsQuery, IntoUpdateTarget},
    query_dsl::methods::{FilterDsl, SelectDsl},
    sql_types::{BigInt, Integer, SingleValue},
};

use super::results::only;
use crate::Error;

/// Names the version column of one of your diesel tables:
/// `versioned!(users::table, users::version)`.
///
/// The column is an `integer` or a `bigint`, and is `NOT NULL`.
#[macro_export]
macro_rules! versioned {
    ($table:ty, $column:path $(,)?) => {
        impl $crate::Versioned for $table {
            type Version = $column;
            const VERSION: $column = $column;
        }
    };
}

/// A table with a version column. Implement it with [`versioned!`].
#[diagnostic::on_unimplemented(
    message = "this table has no version column",
    note = "name one with `versioned!(my_table::table, my_table::version);`"
)]
pub trait Versioned: Table {
    #[doc(hidden)]
    type Version: Column<Table = Self, SqlType: Counter> + ExpressionMethods + Copy;
    #[doc(hidden)]
    const VERSION: Self::Version;
}

/// The SQL type of a version column: `Integer` or `BigInt`.
#[diagnostic::on_unimplemented(
    message = "a version column must be `integer NOT NULL` or `bigint NOT NULL`"
)]
pub trait Counter: SingleValue + diesel::expression::TypedExpressionType + Sized {
    /// The Rust type of a version.
    type Number: AsExpression<Self> + Copy + From<u8> + Into<i64>;
}

impl Counter for Integer {
    type Number = i32;
}

impl Counter for BigInt {
    type Number = i64;
}

type Version<Row> = <<Row as HasTable>::Table as Versioned>::Version;
type Number<Row> = <<Version<Row> as diesel::Expression>::SqlType as Counter>::Number;
type Unchanged<Row> = dsl::Filter<Row, dsl::Eq<Version<Row>, Number<Row>>>;
type Raise<Row> = dsl::Eq<Version<Row>, <Version<Row> as Add<Number<Row>>>::Output>;

/// Adds [`at_version`](Self::at_version) to `table.find(id)`.
///
/// ```
/// use diesel::prelude::*;
/// use outbox_lib::{Error, prelude::*};
///
/// diesel::table! { users { id -> BigInt, name -> Text, version -> BigInt } }
/// versioned!(users::table, users::version);
///
/// fn rename(conn: &mut PgConnection, id: i64, seen: i64) -> Result<(i64, String, i64), Error> {
///     users::table.find(id).at_version(seen).update(conn, users::name.eq("new"))
/// }
/// ```
pub trait AtVersion: HasTable<Table: Versioned> + Sized {
    /// Writes to this row only if it is still at the version that you read.
    fn at_version(self, expected: Number<Self>) -> Expecting<Self> {
        Expecting {
            row: self,
            expected,
        }
    }
}

impl<Row: HasTable<Table: Versioned>> AtVersion for Row {}

/// A row, and the version that it should have.
#[must_use = "nothing is written until `update` or `delete` is called"]
pub struct Expecting<Row: AtVersion> {
    row: Row,
    expected: Number<Row>,
}

impl<Row: AtVersion> fmt::Debug for Expecting<Row> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version: i64 = self.expected.into();
        f.debug_struct("Expecting")
            .field("version", &version)
            .finish_non_exhaustive()
    }
}

/// The statements, which both drivers share.
impl<Row> Expecting<Row>
where
    Row:
        AtVersion + Clone + FilterDsl<dsl::Eq<Version<Row>, Number<Row>>> + SelectDsl<Version<Row>>,
    Unchanged<Row>: IntoUpdateTarget<Table = Row::Table>,
{
    fn unchanged(&self) -> Unchanged<Row> {
        self.row
            .clone()
            .filter(Row::Table::VERSION.eq(self.expected))
    }

    fn updating<Changes>(
        &self,
        changes: Changes,
    ) -> dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>
    where
        Version<Row>:
            Add<Number<Row>, Output: AsExpression<<Version<Row> as diesel::Expression>::SqlType>>,
        (Changes, Raise<Row>): AsChangeset<Target = Row::Table>,
        dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>: AsQuery,
    {
        let version = Row::Table::VERSION;
        diesel::update(self.unchanged())
            .set((changes, version.eq(version + Number::<Row>::from(1))))
    }

    fn version(&self) -> dsl::Select<Row, Version<Row>> {
        self.row.clone().select(Row::Table::VERSION)
    }

    /// Why nothing was written, given the version that was read afterwards.
    fn conflict(&self, actual: QueryResult<Number<Row>>) -> Error {
        let conflict = |actual: Number<Row>| Error::Conflict {
            expected: self.expected.into(),
            actual: actual.into(),
        };
        actual.map_or_else(Error::from, |actual| conflict(actual).noted())
    }
}

#[cfg(feature = "diesel")]
mod blocking {
    use diesel::{
        PgConnection, RunQueryDsl,
        query_dsl::{LoadQuery, methods::ExecuteDsl},
    };

    use super::*;

    impl<'q, Row> Expecting<Row>
    where
        Row: AtVersion
            + Clone
            + FilterDsl<dsl::Eq<Version<Row>, Number<Row>>>
            + SelectDsl<Version<Row>>,
        Unchanged<Row>: IntoUpdateTarget<Table = Row::Table>,
        dsl::Select<Row, Version<Row>>:
            RunQueryDsl<PgConnection> + LoadQuery<'q, PgConnection, Number<Row>>,
    {
        /// Applies `changes` and raises the version by one, in one statement. Returns the new row.
        ///
        /// Fails with [`Error::Conflict`] if someone else got there first, and with
        /// [`Error::NotFound`] if the row is gone.
        pub fn update<New, Changes>(
            self,
            conn: &mut PgConnection,
            changes: Changes,
        ) -> Result<New, Error>
        where
            Version<Row>: Add<
                    Number<Row>,
                    Output: AsExpression<<Version<Row> as diesel::Expression>::SqlType>,
                >,
            (Changes, Raise<Row>): AsChangeset<Target = Row::Table>,
            dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>:
                AsQuery + LoadQuery<'q, PgConnection, New>,
        {
            only(self.updating(changes).load(conn)?)?
                .ok_or_else(|| self.conflict(self.version().get_result(conn)))
        }

        /// Deletes the row. It fails as [`update`](Self::update) does.
        pub fn delete(self, conn: &mut PgConnection) -> Result<(), Error>
        where
            dsl::delete<Unchanged<Row>>: ExecuteDsl<PgConnection>,
        {
            let deleted = ExecuteDsl::execute(diesel::delete(self.unchanged()), conn)?;
            only(vec![(); deleted])?.ok_or_else(|| self.conflict(self.version().get_result(conn)))
        }
    }
}

#[cfg(feature = "diesel-async")]
mod asynchronous {
    use diesel::{Expression, pg::Pg, query_dsl::RunQueryDslSupport};
    use diesel_async::{
        AsyncConnectionCore, RunQueryDsl,
        methods::{ExecuteDsl, LoadQuery},
    };

    use super::*;

    impl<Row> Expecting<Row>
    where
        Row: AtVersion
            + Clone
            + FilterDsl<dsl::Eq<Version<Row>, Number<Row>>>
            + SelectDsl<Version<Row>>,
        Unchanged<Row>: IntoUpdateTarget<Table = Row::Table>,
        dsl::Select<Row, Version<Row>>: RunQueryDslSupport,
        Number<Row>: Send,
    {
        /// `update`, on a connection of diesel-async.
        pub async fn update_async<'q, New, Changes, Conn>(
            self,
            conn: &mut Conn,
            changes: Changes,
        ) -> Result<New, Error>
        where
            Conn: AsyncConnectionCore<Backend = Pg>,
            New: Send,
            Version<Row>:
                Add<Number<Row>, Output: AsExpression<<Version<Row> as Expression>::SqlType>>,
            (Changes, Raise<Row>): AsChangeset<Target = Row::Table>,
            dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>:
                AsQuery + LoadQuery<'q, Conn, New> + 'q,
            dsl::Select<Row, Version<Row>>: LoadQuery<'q, Conn, Number<Row>> + 'q,
        {
            match only(self.updating(changes).load(conn).await?)? {
                Some(row) => Ok(row),
                None => Err(self.conflict(self.version().get_result(conn).await)),
            }
        }

        /// `delete`, on a connection of diesel-async.
        pub async fn delete_async<'q, Conn>(self, conn: &mut Conn) -> Result<(), Error>
        where
            Conn: AsyncConnectionCore<Backend = Pg>,
            dsl::delete<Unchanged<Row>>: ExecuteDsl<Conn> + 'q,
            dsl::Select<Row, Version<Row>>: LoadQuery<'q, Conn, Number<Row>> + 'q,
        {
            match only(vec![
                ();
                ExecuteDsl::execute(
                    diesel::delete(self.unchanged()),
                    conn
                )
                .await?
            ])? {
                Some(()) => Ok(()),
                None => Err(self.conflict(self.version().get_result(conn).await)),
            }
        }
    }
}
