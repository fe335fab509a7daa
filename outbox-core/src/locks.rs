//! Semantic locks, which last until a saga ends. See `sql/locks.sql`.

use crate::{
    Error,
    database::{self, Driver},
};

/// Locks a named resource for the saga that this transaction acts for.
pub async fn take(conn: &mut dyn Driver, resource: &str) -> Result<(), Error> {
    database::run(conn, "SELECT outbox.take_lock($1)", &[&resource]).await
}

/// The SQL before and after a whole row, in an expression of type `text`.
pub type RowExpression = (&'static str, &'static str);

/// Locks a row of a protected table.
pub const LOCK_ROW: RowExpression = ("outbox.lock_row(", ")::text");

/// Gives the [`Holder`] of a row's lock as JSON, or NULL if no other saga has it.
pub const HOLDER_OF_ROW: RowExpression = ("nullif(to_jsonb(outbox.lock_on(", ")), 'null')::text");

#[derive(serde::Deserialize)]
pub struct Holder {
    pub resource: String,
    pub saga_name: String,
    pub saga_id: String,
}

/// While this lasts, the transaction may take one saga's locks, and write what that has locked.
#[must_use = "the transaction acts for the saga until `end` is called"]
pub struct Acting {
    /// The transaction may be a step of another saga, and goes back to acting for that one.
    before: String,
}

impl Acting {
    /// `stage` is `do` at a saga's start, and `end` in its hook.
    pub async fn begin(conn: &mut dyn Driver, saga: &str, stage: &str) -> Result<Self, Error> {
        let begin = "SELECT before, outbox.act_for($1::uuid, $2)
            FROM (SELECT concat(current_setting('outbox.acting', true)) OFFSET 0) t (before)";
        Ok(Self {
            before: database::one(conn, begin, &[&saga, &stage]).await?,
        })
    }

    /// After a failure, roll back instead.
    pub async fn end(self, conn: &mut dyn Driver) -> Result<(), Error> {
        database::run(
            conn,
            "SELECT set_config('outbox.acting', $1, true)",
            &[&self.before],
        )
        .await
    }
}
