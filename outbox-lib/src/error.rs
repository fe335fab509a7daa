use diesel::result::{DatabaseErrorKind, Error as DieselError};

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What can go wrong in this library.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A versioned update found that someone else had changed the row.
    #[error("the row is at version {actual}, not {expected}: read it again, and retry")]
    Conflict {
        /// The version that the caller had read.
        expected: i64,
        /// The version that the row has now.
        actual: i64,
    },
    /// Another saga has the row or the resource locked, and may still undo what it did to it.
    #[error("{resource} is locked by the saga {saga} ({saga_id}): try again when that has ended")]
    Locked {
        /// What is locked.
        resource: String,
        /// The saga's name.
        saga: String,
        /// The saga's id, in the service that runs it.
        saga_id: String,
    },
    /// The row, saga or dead letter does not exist.
    #[error("not found")]
    NotFound,
    /// A saga with this key was started before, with other data.
    #[error("the saga {saga} has the key {key:?} already, with other data: use a new key")]
    KeyTaken {
        /// The saga's name.
        saga: String,
        /// The key.
        key: String,
    },
    /// An argument or a definition breaks a rule. The text names the rule and the remedy.
    #[error("{0}")]
    Invalid(String),
    /// The database's `outbox` schema is missing, or is not the version that this program needs.
    #[error("{0}")]
    Schema(String),
    /// A value could not be turned into a payload.
    #[error("cannot encode {what}: {cause}")]
    Encode {
        /// The message's name, or the role of the value.
        what: String,
        /// What the encoder said.
        cause: BoxError,
    },
    /// A payload, or a saga's stored data, is not of the expected type.
    #[error("cannot decode {what}: {cause}")]
    Decode {
        /// The message's name, or the role of the value.
        what: String,
        /// What the decoder said.
        cause: BoxError,
    },
    /// A saga's `on_completed` or `on_compensated` returned this.
    #[error("the saga's last closure failed")]
    Hook(#[source] BoxError),
    /// The pool had no connection to give.
    #[error(transparent)]
    Pool(#[from] diesel::r2d2::PoolError),
    /// Any other error of the database.
    #[error(transparent)]
    Database(DieselError),
    /// Any other error of the database, through sqlx.
    #[cfg(feature = "sqlx")]
    #[error(transparent)]
    Sqlx(sqlx::Error),
}

impl From<DieselError> for Error {
    fn from(error: DieselError) -> Self {
        let DieselError::DatabaseError(_, info) = &error else {
            return match error {
                DieselError::NotFound => Self::NotFound,
                other => Self::Database(other),
            };
        };
        let fields = [info.table_name(), info.column_name(), info.constraint_name()];
        let raised = sqlstate(&error).and_then(|code| Self::raised_by_schema(&code, info.message(), fields));
        raised.unwrap_or(Self::Database(error)).noted()
    }
}

impl Error {
    /// Whether another writer was in the way, so that reading again and retrying may work.
    ///
    /// Above READ COMMITTED, PostgreSQL reports a lost race as a serialization failure, which ends
    /// the transaction. This is true for those, for deadlocks, and for [`Error::Conflict`].
    pub fn is_conflict(&self) -> bool {
        Trouble::of(self) == Some(Trouble::Contention)
    }

    /// Lets a worker recognise this error after a handler has wrapped it.
    pub(crate) fn noted(self) -> Self {
        crate::worker::cause::note(&self);
        self
    }

    /// `fields` are the error's table, column and constraint.
    pub(crate) fn raised_by_schema(sqlstate: &str, message: &str, fields: [Option<&str>; 3]) -> Option<Self> {
        let [resource, saga, saga_id] = fields.map(|field| field.unwrap_or_default().into());
        match sqlstate {
            "22023" if message.starts_with("outbox: ") => Some(Self::Invalid(message.into())),
            "OB003" => Some(Self::Locked { resource, saga, saga_id }),
            "OB004" => Some(Self::Schema(message.into())),
            "3F000" if message.contains("outbox") => Some(Self::no_schema()),
            "42883" if message.contains("outbox.") => Some(Self::Schema(format!(
                "{message}: run `outbox-relay migrate` of outbox-lib's release, {}; if the schema is newer than that, upgrade outbox-lib",
                env!("CARGO_PKG_VERSION")
            ))),
            _ => None,
        }
    }

    pub(crate) fn no_schema() -> Self {
        Self::Schema("this database has no outbox schema: start the relay, or run `outbox-relay migrate`".into())
    }

    pub(crate) fn encode<E: Into<BoxError>>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Encode { what: what.into(), cause: cause.into() }
    }

    pub(crate) fn decode<E: Into<BoxError>>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Decode { what: what.into(), cause: cause.into() }
    }
}

pub(crate) fn sqlstate(error: &DieselError) -> Option<String> {
    match error {
        DieselError::DatabaseError(_, info) => Some(info.sqlstate()?.as_str().to_owned()),
        _ => None,
    }
}

/// The kinds of error that call for something other than an ordinary retry.
#[derive(Clone, Debug, PartialEq)]
pub enum Trouble {
    /// A saga has this resource locked.
    Locked(String),
    /// Another transaction was in the way, so trying again at once is likely to work.
    Contention,
    /// The database is down, full or read-only.
    Outage,
    /// Another worker has taken the message.
    ClaimLost,
    /// Another transaction has the saga that a worker was about to move.
    SagaBusy,
    /// Another relay holds the lease.
    Fenced,
}

impl Trouble {
    /// Looks through an error and its sources.
    pub fn of(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |error| error.source()).find_map(|error| match error.downcast_ref() {
            Some(Error::Conflict { .. }) => Some(Self::Contention),
            Some(Error::Locked { resource, .. }) => Some(Self::Locked(resource.clone())),
            Some(Error::Database(error)) => Self::of_database(error),
            #[cfg(feature = "sqlx")]
            Some(Error::Sqlx(error)) => Self::of_sqlstate(&error.as_database_error()?.code()?),
            _ => Self::of_database(error.downcast_ref()?),
        })
    }

    fn of_database(error: &DieselError) -> Option<Self> {
        let DieselError::DatabaseError(kind, info) = error else { return None };
        if *kind == DatabaseErrorKind::ClosedConnection {
            return Some(Self::Outage);
        }
        match sqlstate(error)?.as_str() {
            "OB003" => Some(Self::Locked(info.table_name()?.into())),
            other => Self::of_sqlstate(other),
        }
    }

    fn of_sqlstate(sqlstate: &str) -> Option<Self> {
        match sqlstate {
            "40001" | "40P01" | "55P03" => Some(Self::Contention),
            "25006" | "53100" | "53300" | "57P01" | "57P02" | "57P03" | "58030" => Some(Self::Outage),
            "OB001" => Some(Self::Fenced),
            "OB002" => Some(Self::ClaimLost),
            "OB005" => Some(Self::SagaBusy),
            _ => None,
        }
    }
}
