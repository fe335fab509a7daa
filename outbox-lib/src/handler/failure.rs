//! What a handler can answer.

use std::{any::Any, error::Error as StdError, fmt, time::Duration};

use super::refused;
use crate::{BoxError, Error, error::chain};

/// Why a handler did not succeed. Its writes roll back.
///
/// `?` turns any error into a failure that is retried with backoff.
///
/// ```
/// use std::time::Duration;
///
/// use outbox_lib::Failure;
///
/// fn check(status: u16) -> Result<(), Failure> {
///     match status {
///         200 => Ok(()),
///         402 => Err(Failure::refused("the card was declined")),
///         429 => Err(Failure::later(Duration::from_secs(60))),
///         _ => Err(format!("the provider answered {status}").into()),
///     }
/// }
/// # assert_eq!(check(429).unwrap_err().kind(), outbox_lib::FailureKind::Later);
/// ```
pub struct Failure(pub(crate) Kind);

pub(crate) enum Kind {
    Error(BoxError),
    Panic(String),
    Timeout(Duration),
    Refused(String),
    Later(Duration),
    Never(String),
}

/// Which kind of [`Failure`] a middleware has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// The handler returned an error, its message did not decode, or its commit failed.
    Error,
    /// It panicked.
    Panic,
    /// It was cancelled at its timeout.
    Timeout,
    /// It gave a business no.
    Refused,
    /// It asked to run again later.
    Later,
    /// It asked for no more tries.
    Never,
}

impl Failure {
    /// A business no, such as "not enough money". The sender is told, and a saga undoes its
    /// earlier steps. If no sender waits for an answer, the message becomes a dead letter.
    pub fn refused(reason: impl fmt::Display) -> Self {
        Self(Kind::Refused(reason.to_string()))
    }

    /// Try again after `delay`. It uses no attempt.
    pub fn later(delay: Duration) -> Self {
        Self(Kind::Later(delay))
    }

    /// Trying again cannot help, so this was the last attempt.
    pub fn never(error: impl fmt::Display) -> Self {
        Self(Kind::Never(error.to_string()))
    }

    /// Which kind it is.
    pub fn kind(&self) -> FailureKind {
        match self.0 {
            Kind::Error(_) => FailureKind::Error,
            Kind::Panic(_) => FailureKind::Panic,
            Kind::Timeout(_) => FailureKind::Timeout,
            Kind::Refused(_) => FailureKind::Refused,
            Kind::Later(_) => FailureKind::Later,
            Kind::Never(_) => FailureKind::Never,
        }
    }

    /// The error, if the kind is [`FailureKind::Error`].
    pub fn error(&self) -> Option<&(dyn StdError + Send + Sync + 'static)> {
        match &self.0 {
            Kind::Error(error) => Some(&**error),
            _ => None,
        }
    }

    /// For an error of the worker's own statements, which middleware sees as an [`Error`].
    pub(crate) fn of_ours(error: outbox_core::Error) -> Self {
        Error::from(error).into()
    }

    pub(crate) fn panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied());
        Self(Kind::Panic(format!(
            "panicked: {}",
            text.unwrap_or("with no message")
        )))
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        Self(refused::reason_in(&*error).map_or(Kind::Error(error), Kind::Refused))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The error with all of its sources. It may quote the message's payload.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Error(error) => {
                write!(f, "{error}")?;
                chain(&**error)
                    .skip(1)
                    .try_for_each(|cause| write!(f, ": {cause}"))
            }
            Kind::Panic(text) | Kind::Never(text) => f.write_str(text),
            Kind::Timeout(limit) => write!(f, "cancelled at its timeout of {limit:?}"),
            Kind::Refused(reason) => write!(f, "refused: {reason}"),
            Kind::Later(delay) => write!(f, "again in {delay:?}"),
        }
    }
}

/// What a command's handler returns, in place of its reply, if it may answer later.
#[derive(Debug)]
pub enum Answer<Reply> {
    /// The reply.
    Now(Reply),
    /// The handler's writes commit. [`reply_async`](crate::reply_async) or
    /// [`refuse_async`](crate::refuse_async) gives the answer later, from another transaction.
    Deferred,
}

/// A command's reply, or an [`Answer`] with it.
#[diagnostic::on_unimplemented(
    message = "this handler answers `{Self}`, but its command's `Reply` is `{Reply}`",
    label = "should return `Result<{Reply}, Failure>`"
)]
pub trait IntoAnswer<Reply> {
    #[doc(hidden)]
    fn into_answer(self) -> Answer<Reply>;
}

#[diagnostic::do_not_recommend]
impl<Reply> IntoAnswer<Reply> for Reply {
    fn into_answer(self) -> Answer<Reply> {
        Answer::Now(self)
    }
}

#[diagnostic::do_not_recommend]
impl<Reply> IntoAnswer<Reply> for Answer<Reply> {
    fn into_answer(self) -> Self {
        self
    }
}
