//! Semantic locks, which last until a saga ends. See `sql/locks.sql`.

use crate::{
    Error,
    database::{self, Driver, schema_name, storable},
};

/// Locks a named resource for the saga that this transaction acts for.
pub async fn take(conn: &mut dyn Driver, resource: &str) -> Result<(), Error> {
    database::run(conn, "SELECT outbox.take_lock($1)", &[&resource]).await
}

/// Whether this saga has this resource locked.
pub async fn is_held(conn: &mut dyn Driver, resource: &str, saga: &str) -> Result<bool, Error> {
    let held = "SELECT EXISTS (SELECT FROM outbox.lock WHERE resource = $1 AND saga_id::text = $2)";
    database::one(conn, held, &[&storable(resource), &storable(saga)]).await
}

/// An SQL expression of type `text` about a whole row.
#[derive(Clone, Copy, Debug)]
pub enum RowExpression {
    /// Locks a row of a protected table, and gives its `Resource`.
    Lock,
    /// The name of the row's lock.
    Resource,
    /// The [`Holder`] of the row's lock as JSON, or NULL if no other saga has it.
    Holder,
}

impl RowExpression {
    /// `table` is the name that the statement knows the row's table by.
    pub fn on(self, table: &str) -> String {
        let schema = schema_name::quoted();
        let resource = format!("{schema}.resource_of({table}.*)");
        match self {
            Self::Lock => format!("CASE WHEN {schema}.lock_row({table}.*) THEN {resource} END"),
            Self::Resource => resource,
            Self::Holder => format!("nullif(to_jsonb({schema}.lock_on({table}.*)), 'null')::text"),
        }
    }
}

#[derive(serde::Deserialize)]
pub struct Holder {
    pub resource: String,
    pub saga_name: String,
    pub saga_id: String,
}

/// A statement with no parameters that does what `outbox.act_for` does.
pub fn act_for(saga: &str, stage: &str, inbox_id: i64) -> Option<String> {
    let is_plain = |text: &str| text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
    // Not the schema's name, but a setting's. So it is the same in every schema.
    let statement = || format!("SET LOCAL outbox.acting = '{{{saga},{stage},{inbox_id}}}'");
    (is_plain(saga) && is_plain(stage)).then(statement)
}

/// While this lasts, the transaction may take one saga's locks, and write what that has locked.
#[must_use = "the transaction acts for the saga until `end` is called"]
pub struct Acting {
    /// The transaction may be a step of another saga, and goes back to acting for that one.
    before: String,
}

impl Acting {
    /// `stage` is `do` at a saga's start, and `end:<its id>` in its hook. For a child, `saga` is
    /// its root.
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
