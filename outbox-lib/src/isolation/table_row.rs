//! Versions and locks on sqlx, where the user writes the SQL.

use std::fmt;

use outbox_core::locks::RowExpression;
use sqlx::{
    Arguments, AssertSqlSafe, Encode, FromRow, PgConnection, Postgres, Row, Type,
    postgres::{PgArguments, PgQueryResult, PgRow},
};

use super::results::{only, several_rows, unless_locked};
use crate::Error;

/// One row of one of your tables, for a versioned write or a lock on sqlx.
///
/// ```
/// use outbox_lib::{Error, TableRow};
/// use sqlx::PgConnection;
///
/// async fn save(tx: &mut PgConnection, id: i64, seen: i64, cents: i64) -> Result<(), Error> {
///     let update = "UPDATE wallets SET cents = $3, version = version + 1
///                   WHERE id = $1 AND version = $2";
///     let written = sqlx::query(update).bind(id).bind(seen).bind(cents).execute(&mut *tx).await?;
///     // `Conflict` if someone else has changed the row, and `NotFound` if it is gone.
///     TableRow::new("wallets", "id = $1").bind(id).at_version(seen).confirm(tx, written).await
/// }
/// ```
#[must_use = "it only names a row"]
pub struct TableRow {
    table: &'static str,
    condition: &'static str,
    arguments: Result<PgArguments, String>,
}

impl TableRow {
    /// Both are SQL. `condition` chooses one row by its columns, as in `tenant = $1 AND id = $2`.
    pub fn new(table: &'static str, condition: &'static str) -> Self {
        Self {
            table,
            condition,
            arguments: Ok(PgArguments::default()),
        }
    }

    /// Gives the condition its next parameter.
    pub fn bind<'q>(mut self, value: impl Encode<'q, Postgres> + Type<Postgres>) -> Self {
        if let Ok(arguments) = &mut self.arguments
            && let Err(error) = arguments.add(value)
        {
            self.arguments = Err(error.to_string());
        }
        self
    }

    /// For a write whose SQL has required this version.
    pub fn at_version(self, expected: impl Into<i64>) -> VersionedWrite {
        VersionedWrite {
            row: self,
            expected: expected.into(),
            column: "version",
        }
    }

    /// Reads the row, unless another saga has it locked and so may still undo what it shows.
    pub async fn read_checked<T: for<'r> FromRow<'r, PgRow>>(
        &self,
        conn: &mut PgConnection,
    ) -> Result<T, Error> {
        let (row, holder) = self.select_with(conn, RowExpression::Holder).await?;
        unless_locked(T::from_row(&row)?, holder)
    }

    /// Locks the row until the saga ends, raises its version, and reads it. Otherwise like
    /// [`lock_async`](crate::lock_async).
    ///
    /// The table must be protected: `SELECT outbox.protect('wallets')`.
    pub async fn lock<T: for<'r> FromRow<'r, PgRow>>(
        &self,
        conn: &mut PgConnection,
    ) -> Result<T, Error> {
        // The first read came before the lock. By the second, another row may meet the condition.
        loop {
            let (_, locked) = self.select_with(conn, RowExpression::Lock).await?;
            let (row, read) = self.select_with(conn, RowExpression::Resource).await?;
            if read == locked {
                return Ok(T::from_row(&row)?);
            }
        }
    }

    async fn select_with(
        &self,
        conn: &mut PgConnection,
        expression: RowExpression,
    ) -> Result<(PgRow, Option<String>), Error> {
        let columns = format!("t.*, {} AS outbox_lock", expression.on("t"));
        let row = self.select(conn, &columns).await?;
        let value = row.try_get(row.len() - 1)?;
        Ok((row, value))
    }

    async fn select(&self, conn: &mut PgConnection, columns: &str) -> Result<PgRow, Error> {
        let Self {
            table,
            condition,
            arguments,
        } = self;
        let arguments = arguments
            .clone()
            .map_err(outbox_core::Error::encode("the row's key"))?;
        // Every part is a literal in the program, so none is a user's text.
        let sql = AssertSqlSafe(format!(
            "SELECT {columns} FROM {table} t WHERE ({condition}) LIMIT 2"
        ));
        only(sqlx::query_with(sql, arguments).fetch_all(conn).await?)?.ok_or(Error::NotFound)
    }
}

impl fmt::Debug for TableRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableRow")
            .field("table", &self.table)
            .field("condition", &self.condition)
            .finish_non_exhaustive()
    }
}

/// A [`TableRow`], and the version that your `UPDATE` or `DELETE` has required of it.
#[derive(Debug)]
#[must_use = "nothing is checked until `confirm` is called"]
pub struct VersionedWrite {
    row: TableRow,
    expected: i64,
    column: &'static str,
}

impl VersionedWrite {
    /// Names the version column, if it is not `version`.
    pub fn column(self, column: &'static str) -> Self {
        Self { column, ..self }
    }

    /// Takes the result of your statement: that of `execute`, or the row from `fetch_optional`.
    ///
    /// If a row was written, this needs no round trip. If not, it asks why, and fails with
    /// [`Error::Conflict`] or [`Error::NotFound`].
    pub async fn confirm<W: Written>(
        self,
        conn: &mut PgConnection,
        written: W,
    ) -> Result<W::Row, Error> {
        if let Some(row) = written.into_row()? {
            return Ok(row);
        }
        let Self {
            row,
            expected,
            column,
        } = self;
        let actual = row
            .select(conn, &format!("{column}::bigint"))
            .await?
            .try_get(0)?;
        if actual == expected {
            // Calling this a conflict would have it retried, with the same result each time.
            return Err(Error::Invalid(format!(
                "the statement wrote no row of {}, although that is at version {expected}: \
                 check its other conditions first, and leave only the key and the version in it",
                row.table
            )));
        }
        Err(Error::Conflict { expected, actual }.noted())
    }
}

/// The result of a statement that should write one row: a `PgQueryResult`, or an `Option` of a row.
pub trait Written {
    /// What [`VersionedWrite::confirm`] returns.
    type Row;

    #[doc(hidden)]
    fn into_row(self) -> Result<Option<Self::Row>, Error>;
}

impl Written for PgQueryResult {
    type Row = ();

    fn into_row(self) -> Result<Option<()>, Error> {
        match self.rows_affected() {
            0 => Ok(None),
            1 => Ok(Some(())),
            _ => Err(several_rows()),
        }
    }
}

impl<T> Written for Option<T> {
    type Row = T;

    fn into_row(self) -> Result<Self, Error> {
        Ok(self)
    }
}
