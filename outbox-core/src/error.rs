//! Errors in a form that is the same for every driver.

use std::fmt;

use crate::database::schema_name;

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// `outbox-lib` turns this into its public error, which has the drivers' own types.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Schema(String),
    #[error("cannot encode {what}: {cause}")]
    Encode { what: String, cause: BoxError },
    #[error("cannot decode {what}: {cause}")]
    Decode { what: String, cause: BoxError },
    #[error("the saga {saga} {key:?} cannot do that: {reason}")]
    NotAllowed {
        saga: String,
        key: String,
        reason: Objection,
    },
    /// A statement that must give a row gave none.
    #[error("not found")]
    NoRow,
    /// The pool had no connection to give.
    #[error("{0}")]
    NoConnection(BoxError),
    #[error(transparent)]
    Database(Box<DatabaseError>),
}

impl Error {
    pub fn encode<E: Into<BoxError>>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Encode {
            what: what.into(),
            cause: cause.into(),
        }
    }

    pub fn decode<E: Into<BoxError>>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Decode {
            what: what.into(),
            cause: cause.into(),
        }
    }

    pub fn no_schema() -> Self {
        Self::Schema(format!(
            "this database has no {} schema: start the relay, or run `outbox-relay migrate`. \
             If the service's schema has another name, set OUTBOX_SCHEMA",
            schema_name::get()
        ))
    }

    pub fn sqlstate(&self) -> Option<&str> {
        match self {
            Self::Database(error) => error.report.as_ref().map(|report| report.sqlstate.as_str()),
            _ => None,
        }
    }

    pub fn class(&self) -> Option<ErrorClass> {
        match self {
            Self::NoConnection(_) => Some(ErrorClass::Outage),
            Self::Database(error) if error.is_disconnected => Some(ErrorClass::Outage),
            Self::Database(error) => error.report.as_ref()?.class(),
            _ => None,
        }
    }
}

/// A driver's error, with the facts that do not depend on the driver.
#[derive(Debug)]
pub struct DatabaseError {
    /// `None` if the error did not come from the server.
    pub report: Option<ServerReport>,
    pub is_disconnected: bool,
    /// The driver's own error.
    pub original: BoxError,
}

impl fmt::Display for DatabaseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.original.fmt(f)
    }
}

impl std::error::Error for DatabaseError {}

/// The fields of an error that PostgreSQL has sent. One that it did not send is empty.
#[derive(Debug)]
pub struct ServerReport {
    pub sqlstate: String,
    pub message: String,
    pub table: String,
    pub column: String,
    pub constraint: String,
}

impl ServerReport {
    /// The codes that start with `OB` are raised by the schema's functions.
    pub fn class(&self) -> Option<ErrorClass> {
        match self.sqlstate.as_str() {
            // A serialization failure, a deadlock, or a lock that was not available.
            "40001" | "40P01" | "55P03" => Some(ErrorClass::Contention),
            // Read-only, out of disk or connections, shutting down or starting, or an I/O error.
            "25006" | "53100" | "53300" | "57P01" | "57P02" | "57P03" | "58030" => {
                Some(ErrorClass::Outage)
            }
            "OB001" => Some(ErrorClass::Fenced),
            "OB002" => Some(ErrorClass::ClaimLost),
            "OB003" => Some(ErrorClass::Locked(self.table.clone())),
            "OB005" => Some(ErrorClass::SagaBusy),
            _ => None,
        }
    }
}

impl From<DatabaseError> for Error {
    /// Recognises the errors that the schema raises, and those of a schema that is missing or old.
    fn from(error: DatabaseError) -> Self {
        let Some(ServerReport {
            sqlstate, message, ..
        }) = &error.report
        else {
            return Self::Database(error.into());
        };
        match sqlstate.as_str() {
            "22023" if message.starts_with("outbox: ") => Self::Invalid(message.clone()),
            "OB004" => Self::Schema(message.clone()),
            "3F000" if message.contains(schema_name::get()) => Self::no_schema(),
            "42883" if message.contains(&format!("{}.", schema_name::get())) => {
                Self::Schema(format!(
                    "{message}: run `outbox-relay migrate` of outbox-lib's release, {}; \
                 if the schema is newer than that, upgrade outbox-lib",
                    env!("CARGO_PKG_VERSION")
                ))
            }
            _ => Self::Database(error.into()),
        }
    }
}

/// The kinds of error that call for something other than an ordinary retry.
#[derive(Clone, Debug, PartialEq)]
pub enum ErrorClass {
    /// A saga has this resource locked.
    Locked(String),
    /// Another transaction was in the way, so trying again at once is likely to work.
    Contention,
    /// The database is down, full or read-only.
    Outage,
    /// Another worker has taken the message.
    ClaimLost,
    /// Another transaction has the saga, or the step, that a worker was about to change.
    SagaBusy,
    /// Another relay holds the lease.
    Fenced,
}

/// Why a saga does not allow an action or a signal now. These are business outcomes, not faults.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Objection {
    /// It has completed, or has been compensated.
    #[error("it has ended")]
    Ended,
    /// It is past its point of no return, and so cannot be cancelled.
    #[error("its pivot has been sent, so it can only go forward")]
    PivotSent,
    /// It is being undone, or was, and so takes no signal.
    #[error("it has turned back, so the signal comes too late")]
    TurnedBack,
    /// A different signal came first.
    #[error("another signal came first, or had the same id, and only the first counts")]
    AlreadySignalled,
    /// Nothing waits for the signal any more: a timer has won its race, or the saga has taken
    /// another branch.
    #[error("it no longer waits for that signal")]
    TooLate,
    /// It is a child saga whose steps are done, and only its parent can undo it now.
    #[error("it has told its parent saga that it is done: cancel the parent")]
    ParentDecides,
    /// A `first_of` cannot be resolved as `ok`, since that would name no winner.
    #[error("it waits for the first of several signals: give it one of them")]
    NeedsSignal,
    /// Only a stuck saga can be retried.
    #[error("it is not stuck")]
    NotStuck,
    /// Only a finished saga can be forgotten.
    #[error("it has not ended: cancel it, or let it finish")]
    NotEnded,
    /// Its last move is not the one that the caller named.
    #[error("it has moved since you looked at it, so nothing was done: look at it again")]
    Moved,
    /// There is no step to resolve.
    #[error("none of its steps waits for an outcome")]
    NothingToResolve,
    /// The step's command has no answer, so a resolution could turn out false.
    #[error(
        "nobody has answered the command of {step}, and it may still start until {until}: \
         wait, or use `saga resolve --force`"
    )]
    MayStillStart {
        /// The step's name.
        step: String,
        /// When the command expires, in words or as a time.
        until: String,
    },
}
