//! The public error type, and how the drivers' errors become it.

use std::error::Error as StdError;

pub use outbox_core::BoxError;
use outbox_core::{Error as CoreError, ErrorClass, Objection, ServerReport};

use crate::{drivers, noted};

/// What can go wrong in this library.
///
/// ```no_run
/// use outbox_lib::{Error, Saga, saga::Objection};
///
/// # async fn cancel(tx: &mut sqlx::PgConnection, checkout: &Saga<i64>) -> Result<u16, Error> {
/// let status = match checkout.cancel_async(tx, 7).await {
///     Ok(()) => 202,
///     Err(Error::SagaNotFound { .. }) => 404,
///     Err(Error::NotAllowed { reason: Objection::PivotSent | Objection::Ended, .. }) => 409,
///     Err(other) => return Err(other),
/// };
/// # Ok(status) }
/// ```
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
    /// The row does not exist.
    #[error("not found")]
    NotFound,
    /// No saga of this name has this key. It was never started, or has been forgotten.
    #[error("there is no saga {saga} with the key {key:?}")]
    SagaNotFound {
        /// The saga's name.
        saga: String,
        /// The key.
        key: String,
    },
    /// The saga's state does not allow the action or the signal. Nothing was changed.
    #[error("the saga {saga} {key:?} cannot do that: {reason}")]
    NotAllowed {
        /// The saga's name.
        saga: String,
        /// Its key.
        key: String,
        /// What stands in the way.
        reason: Objection,
    },
    /// A saga with this key was started before, with other data.
    #[error("the saga {saga} has the key {key:?} already, with other data: use a new key")]
    KeyTaken {
        /// The saga's name.
        saga: String,
        /// The key.
        key: String,
    },
    /// A worker's code could not go on with some unfinished sagas. See
    /// [`check_sagas_async`](crate::Worker::check_sagas_async).
    #[error(
        "this code could not go on with {count} unfinished saga(s):{}",
        String::from_iter(examples.iter().map(|saga| format!("\n  {saga}")))
    )]
    IncompatibleSagas {
        /// How many they are.
        count: usize,
        /// The first 20.
        examples: Vec<crate::saga::Incompatible>,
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
    /// The r2d2 pool had no connection to give.
    #[cfg(feature = "diesel")]
    #[error(transparent)]
    Pool(#[from] diesel::r2d2::PoolError),
    /// An async pool had no connection to give.
    #[error("the pool gave no connection: {0}")]
    NoConnection(BoxError),
    /// Any other error of the database, through diesel or diesel-async.
    #[cfg(any(feature = "diesel", feature = "diesel-async"))]
    #[error(transparent)]
    Database(diesel::result::Error),
    /// Any other error of the database, through sqlx.
    #[cfg(feature = "sqlx")]
    #[error(transparent)]
    Sqlx(sqlx::Error),
}

impl Error {
    /// Whether another writer was in the way, so that reading again and retrying may work.
    ///
    /// Above READ COMMITTED, PostgreSQL reports a lost race as a serialization failure, which ends
    /// the transaction. This is true for those, for deadlocks, and for [`Error::Conflict`].
    pub fn is_conflict(&self) -> bool {
        classify(self) == Some(ErrorClass::Contention)
    }

    /// Lets a worker recognise this error after a handler has wrapped it.
    pub(crate) fn noted(self) -> Self {
        noted::note(classify(&self), &self);
        self
    }

    /// Gives a driver's error its own type back.
    fn from_driver(error: BoxError) -> Self {
        #[cfg(any(feature = "diesel", feature = "diesel-async"))]
        let error = match error.downcast() {
            Ok(error) => return Self::Database(*error),
            Err(other) => other,
        };
        #[cfg(feature = "diesel")]
        let error = match error.downcast() {
            Ok(error) => return Self::Pool(*error),
            Err(other) => other,
        };
        #[cfg(feature = "sqlx")]
        let error = match error.downcast() {
            Ok(error) => return Self::Sqlx(*error),
            Err(other) => other,
        };
        Self::NoConnection(error)
    }
}

#[doc(hidden)]
impl From<CoreError> for Error {
    fn from(error: CoreError) -> Self {
        match error {
            CoreError::Invalid(text) => Self::Invalid(text),
            CoreError::Schema(text) => Self::Schema(text),
            CoreError::Encode { what, cause } => Self::Encode { what, cause },
            CoreError::Decode { what, cause } => Self::Decode { what, cause },
            CoreError::NotAllowed { saga, key, reason } => Self::NotAllowed { saga, key, reason },
            CoreError::NoRow => Self::NotFound,
            CoreError::NoConnection(error) => Self::from_driver(error),
            CoreError::Database(error) => match error.report {
                // `outbox.raise_locked` names the lock in these fields.
                Some(ServerReport {
                    sqlstate,
                    table,
                    column,
                    constraint,
                    ..
                }) if sqlstate == "OB003" => Self::Locked {
                    resource: table,
                    saga: column,
                    saga_id: constraint,
                }
                .noted(),
                _ => Self::from_driver(error.original).noted(),
            },
        }
    }
}

#[cfg(any(feature = "diesel", feature = "diesel-async"))]
impl From<diesel::result::Error> for Error {
    fn from(error: diesel::result::Error) -> Self {
        match error {
            diesel::result::Error::NotFound => Self::NotFound,
            other => drivers::diesel_common::convert_error(other).into(),
        }
    }
}

#[cfg(feature = "sqlx")]
impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::RowNotFound => Self::NotFound,
            other => drivers::with_sqlx::convert_error(other).into(),
        }
    }
}

/// An error, and then each of its sources.
pub(crate) fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// Looks through an error and its sources.
pub(crate) fn classify(error: &(dyn StdError + 'static)) -> Option<ErrorClass> {
    chain(error).find_map(|error| match error.downcast_ref() {
        Some(Error::Conflict { .. }) => Some(ErrorClass::Contention),
        Some(Error::Locked { resource, .. }) => Some(ErrorClass::Locked(resource.clone())),
        #[cfg(any(feature = "diesel", feature = "diesel-async"))]
        Some(Error::Database(error)) => drivers::classify(error),
        _ => drivers::classify(error),
    })
}
