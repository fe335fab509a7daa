//! Runs fixed SQL with typed parameters. Shared with the relay; not part of the public API.
//!
//! diesel prepares a `sql_query` again on every call. These statements are cached.

use std::{marker::PhantomData, time::Duration};

use chrono::{DateTime, Utc};
use diesel::{
    PgConnection, QueryResult, RunQueryDsl,
    connection::{AnsiTransactionManager, SimpleConnection, TransactionManager},
    data_types::PgTimestamp,
    pg::Pg,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    query_dsl::LoadQuery,
    serialize::ToSql,
    sql_types::*,
};

use crate::Error;
pub use crate::error::Trouble;

/// A Rust type that has one SQL type.
pub trait Typed {
    /// That SQL type.
    type Sql: SqlType + 'static;
}

macro_rules! typed {
    ($($rust:ty => $sql:ty),*) => { $(impl Typed for $rust { type Sql = $sql; })* };
}
typed!(bool => Bool, i32 => Integer, i64 => BigInt, f64 => Double, &str => Text, String => Text,
    &[u8] => Binary, Vec<u8> => Binary, serde_json::Value => Jsonb, DateTime<Utc> => Timestamptz,
    PgTimestamp => Timestamptz);

impl<T: Typed> Typed for Option<T> {
    type Sql = Nullable<T::Sql>;
}

impl<T: Typed> Typed for Vec<T> {
    type Sql = Array<T::Sql>;
}

impl<T: Typed> Typed for &[T] {
    type Sql = Array<T::Sql>;
}

macro_rules! typed_tuples {
    ($(($($field:ident)+))*) => { $(
        impl<$($field: Typed),+> Typed for ($($field,)+) where ($($field::Sql,)+): SqlType {
            type Sql = ($($field::Sql,)+);
        }
    )* };
}
typed_tuples!((A B) (A B C) (A B C D));

/// Declares a struct whose fields are a statement's columns, in order.
#[doc(hidden)]
#[macro_export]
macro_rules! row {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(diesel::Queryable)]
        $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type,)* }

        impl $crate::sql::Typed for $name {
            type Sql = ($(<$type as $crate::sql::Typed>::Sql,)*);
        }
    };
}

/// A value for `$1`, `$2` and so on.
pub trait Param {
    /// Adds the value to a statement.
    fn bind<'b>(&'b self, out: &mut AstPass<'_, 'b, Pg>) -> QueryResult<()>;
}

impl<T: Typed + ToSql<T::Sql, Pg>> Param for T
where
    Pg: HasSqlType<T::Sql>,
{
    fn bind<'b>(&'b self, out: &mut AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        out.push_bind_param::<T::Sql, T>(self)
    }
}

/// SQL text with its parameters.
pub struct Statement<'a, Columns> {
    text: &'static str,
    params: &'a [&'a dyn Param],
    columns: PhantomData<Columns>,
}

impl<Columns> QueryFragment<Pg> for Statement<'_, Columns> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        push_text(&mut out, self.text);
        self.params.iter().try_for_each(|param| param.bind(&mut out))
    }
}

/// Binding also writes a placeholder. The text has its own, so those that follow go in a comment.
pub(crate) fn push_text(out: &mut AstPass<'_, '_, Pg>, text: &str) {
    out.push_sql(text);
    out.push_sql(" -- ");
}

impl<Columns> QueryId for Statement<'_, Columns> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl<Columns> Query for Statement<'_, Columns> {
    type SqlType = Columns;
}

impl<Columns> RunQueryDsl<PgConnection> for Statement<'_, Columns> {}

/// What a row can be read into.
pub trait Row: Sized {
    /// Runs a statement, and reads all of its rows.
    fn load(conn: &mut PgConnection, text: &'static str, params: &[&dyn Param]) -> QueryResult<Vec<Self>>;
}

impl<T> Row for T
where
    T: Typed,
    for<'a> Statement<'a, T::Sql>: LoadQuery<'a, PgConnection, T>,
{
    fn load(conn: &mut PgConnection, text: &'static str, params: &[&dyn Param]) -> QueryResult<Vec<Self>> {
        Statement { text, params, columns: PhantomData::<T::Sql> }.load(conn)
    }
}

/// All rows of a statement.
pub fn all<T: Row>(conn: &mut PgConnection, text: &'static str, params: &[&dyn Param]) -> Result<Vec<T>, Error> {
    Ok(T::load(conn, text, params)?)
}

/// A statement's only row, if it has one.
pub fn optional<T: Row>(
    conn: &mut PgConnection,
    text: &'static str,
    params: &[&dyn Param],
) -> Result<Option<T>, Error> {
    Ok(all(conn, text, params)?.pop())
}

/// A statement's only row.
pub fn one<T: Row>(conn: &mut PgConnection, text: &'static str, params: &[&dyn Param]) -> Result<T, Error> {
    optional(conn, text, params)?.ok_or(Error::NotFound)
}

/// Runs a statement, and returns how many rows it touched.
pub fn run(conn: &mut PgConnection, text: &'static str, params: &[&dyn Param]) -> Result<usize, Error> {
    Ok(Statement { text, params, columns: PhantomData::<()> }.execute(conn)?)
}

/// A duration for `make_interval(secs => …)`, capped so that no date overflows.
pub fn seconds(duration: Duration) -> f64 {
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    duration.as_secs_f64().min(CENTURY)
}

/// Text as PostgreSQL accepts it: with no zero character.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\\0")
}

/// Runs `body` in a READ COMMITTED transaction, or in a savepoint if one is open.
///
/// The server ends the transaction if it idles for `idle_limit`, so a paused process cannot keep
/// its locks.
pub fn transaction<T, E: From<Error>>(
    conn: &mut PgConnection,
    idle_limit: Duration,
    body: impl FnOnce(&mut PgConnection) -> Result<T, E>,
) -> Result<T, E> {
    let outer = depth(conn);
    if outer == 0 {
        return chained(conn, idle_limit, body, || false);
    }
    AnsiTransactionManager::begin_transaction(conn).map_err(Error::from)?;
    let value = body(conn).inspect_err(|_| roll_back_to(conn, outer))?;
    AnsiTransactionManager::commit_transaction(conn).map_err(Error::from)?;
    Ok(value)
}

/// Runs `body` in the empty transaction that the last call left open, or else in a new one. If
/// there is `more` to come, the commit begins the next.
pub(crate) fn chained<T, E: From<Error>>(
    conn: &mut PgConnection,
    idle_limit: Duration,
    body: impl FnOnce(&mut PgConnection) -> Result<T, E>,
    more: impl FnOnce() -> bool,
) -> Result<T, E> {
    let limit = format!("SET LOCAL idle_in_transaction_session_timeout = {}", idle_limit.as_millis());
    if !in_transaction(conn) {
        AnsiTransactionManager::begin_transaction_sql(conn, &format!("BEGIN ISOLATION LEVEL READ COMMITTED; {limit}"))
            .map_err(Error::from)?;
    }
    let value = body(conn).inspect_err(|_| roll_back_to(conn, 0))?;
    let committed = if more() {
        conn.batch_execute(&format!("COMMIT AND CHAIN; {limit}")).inspect_err(|_| roll_back_to(conn, 0))
    } else {
        AnsiTransactionManager::commit_transaction(conn)
    };
    Ok(committed.map(|()| value).map_err(Error::from)?)
}

/// A panic that was caught may have left savepoints open too.
pub(crate) fn roll_back_to(conn: &mut PgConnection, outer: u32) {
    while depth(conn) > outer && AnsiTransactionManager::rollback_transaction(conn).is_ok() {}
}

/// Runs `body` in the caller's transaction, with no savepoint, or else in one of its own.
pub fn atomically<T>(
    conn: &mut PgConnection,
    body: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
) -> Result<T, Error> {
    if in_transaction(conn) { body(conn) } else { transaction(conn, Duration::from_secs(5), body) }
}

pub(crate) fn in_transaction(conn: &mut PgConnection) -> bool {
    depth(conn) > 0
}

pub(crate) fn depth(conn: &mut PgConnection) -> u32 {
    let depth = AnsiTransactionManager::transaction_manager_status_mut(conn).transaction_depth();
    depth.ok().flatten().map_or(0, u32::from)
}

/// Runs single statements at READ COMMITTED, whatever the database's default.
///
/// Changing the session's default would leak to other clients of a pooler. So only a database
/// with another default pays for an explicit transaction.
pub struct Calls {
    explicit: bool,
}

impl Calls {
    /// Asks the connection for its default.
    pub fn new(conn: &mut PgConnection) -> Result<Self, Error> {
        let explicit = one(conn, "SELECT current_setting('default_transaction_isolation') <> 'read committed'", &[])?;
        Ok(Self { explicit })
    }

    /// Runs statements that need not commit together.
    pub fn run<T>(
        &self,
        conn: &mut PgConnection,
        body: impl FnOnce(&mut PgConnection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.explicit { transaction(conn, Duration::from_secs(1), body) } else { body(conn) }
    }
}
