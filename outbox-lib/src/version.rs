//! The versioned update: it never overwrites a change that it has not seen.

use std::{ops::Add, thread, time::Duration};

use diesel::{
    Column, Connection, ExpressionMethods, PgConnection, QueryResult, RunQueryDsl, Table,
    associations::HasTable,
    dsl,
    expression::AsExpression,
    query_builder::{AsChangeset, AsQuery, IntoUpdateTarget},
    query_dsl::{
        LoadQuery,
        methods::{ExecuteDsl, FilterDsl, SelectDsl},
    },
    sql_types::{BigInt, Integer, SingleValue},
};

use crate::{Error, sql};

/// Names the version column of one of your diesel tables: `versioned!(users::table, users::version)`.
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

#[diagnostic::on_unimplemented(message = "a version column must be `integer NOT NULL` or `bigint NOT NULL`")]
pub trait Counter: SingleValue + diesel::expression::TypedExpressionType + Sized {
    type Number: AsExpression<Self> + Copy + From<u8> + Into<i64>;
}

impl Counter for Integer {
    type Number = i32;
}

impl Counter for BigInt {
    type Number = i64;
}

pub type Version<Row> = <<Row as HasTable>::Table as Versioned>::Version;
pub type Number<Row> = <<Version<Row> as diesel::Expression>::SqlType as Counter>::Number;
pub type Unchanged<Row> = dsl::Filter<Row, dsl::Eq<Version<Row>, Number<Row>>>;
pub type Raise<Row> = dsl::Eq<Version<Row>, <Version<Row> as Add<Number<Row>>>::Output>;

/// Adds [`at_version`](Self::at_version) to `table.find(id)`.
pub trait AtVersion: HasTable<Table: Versioned> + Sized {
    /// Writes to this row only if it is still at the version that you read.
    fn at_version(self, expected: Number<Self>) -> Expecting<Self> {
        Expecting { row: self, expected }
    }
}

impl<Row: HasTable<Table: Versioned>> AtVersion for Row {}

/// A row, and the version that it should have.
#[must_use = "nothing is written until `update` or `delete` is called"]
pub struct Expecting<Row: AtVersion> {
    row: Row,
    expected: Number<Row>,
}

impl<'q, Row> Expecting<Row>
where
    Row: AtVersion + Clone + FilterDsl<dsl::Eq<Version<Row>, Number<Row>>> + SelectDsl<Version<Row>>,
    Unchanged<Row>: IntoUpdateTarget<Table = Row::Table>,
    dsl::Select<Row, Version<Row>>: RunQueryDsl<PgConnection> + LoadQuery<'q, PgConnection, Number<Row>>,
{
    /// Applies `changes` and raises the version by one, in one statement. Returns the new row.
    ///
    /// Fails with [`Error::Conflict`] if someone else got there first, and with
    /// [`Error::NotFound`] if the row is gone.
    pub fn update<New, Changes>(self, conn: &mut PgConnection, changes: Changes) -> Result<New, Error>
    where
        Version<Row>: Add<Number<Row>, Output: AsExpression<<Version<Row> as diesel::Expression>::SqlType>>,
        (Changes, Raise<Row>): AsChangeset<Target = Row::Table>,
        dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>: AsQuery + LoadQuery<'q, PgConnection, New>,
    {
        only(self.updating(changes).load(conn)?)?.ok_or_else(|| self.conflict(self.version().get_result(conn)))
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

/// The statements, which every driver shares.
impl<Row> Expecting<Row>
where
    Row: AtVersion + Clone + FilterDsl<dsl::Eq<Version<Row>, Number<Row>>> + SelectDsl<Version<Row>>,
    Unchanged<Row>: IntoUpdateTarget<Table = Row::Table>,
{
    pub(crate) fn unchanged(&self) -> Unchanged<Row> {
        self.row.clone().filter(Row::Table::VERSION.eq(self.expected))
    }

    pub(crate) fn updating<Changes>(&self, changes: Changes) -> dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>
    where
        Version<Row>: Add<Number<Row>, Output: AsExpression<<Version<Row> as diesel::Expression>::SqlType>>,
        (Changes, Raise<Row>): AsChangeset<Target = Row::Table>,
        dsl::Update<Unchanged<Row>, (Changes, Raise<Row>)>: AsQuery,
    {
        let version = Row::Table::VERSION;
        diesel::update(self.unchanged()).set((changes, version.eq(version + Number::<Row>::from(1))))
    }

    pub(crate) fn version(&self) -> dsl::Select<Row, Version<Row>> {
        self.row.clone().select(Row::Table::VERSION)
    }

    /// Why nothing was written, given the version that was read afterwards.
    pub(crate) fn conflict(&self, actual: QueryResult<Number<Row>>) -> Error {
        let conflict = |actual: Number<Row>| Error::Conflict { expected: self.expected.into(), actual: actual.into() };
        actual.map_or_else(Error::from, |actual| conflict(actual).noted())
    }
}

/// The one row that was written, if any was.
pub fn only<T>(mut written: Vec<T>) -> Result<Option<T>, Error> {
    if written.len() > 1 {
        return Err(Error::Invalid(
            "a versioned write matched several rows: roll back, and choose one row with `find`".into(),
        ));
    }
    Ok(written.pop())
}

/// Runs a read-modify-write in a transaction, and again after each conflict, with a random pause,
/// up to `tries` times in all.
///
/// Inside another transaction, each try is a savepoint. Only [`Error::Conflict`] is retried there,
/// since any other conflict needs the outer transaction to start over.
pub fn retry_on_conflict<T>(
    conn: &mut PgConnection,
    tries: u32,
    mut body: impl FnMut(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    let nested = sql::in_transaction(conn);
    let mut tried = 1;
    loop {
        match conn.transaction(&mut body) {
            Err(error)
                if tried < tries && error.is_conflict() && (!nested || matches!(error, Error::Conflict { .. })) =>
            {
                // Up to 1 ms at first, and up to 256 ms in the end.
                thread::sleep(Duration::from_micros(fastrand::u64(..500 << tried.min(9))));
                tried += 1;
            }
            outcome => return outcome,
        }
    }
}
