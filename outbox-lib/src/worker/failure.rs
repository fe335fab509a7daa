//! What a handler can answer.

use std::{any::Any, fmt, time::Duration};

use crate::BoxError;

/// Why a handler did not succeed. Its writes roll back.
///
/// `?` turns any error into a failure that is retried with backoff.
pub struct Failure(pub(crate) Kind);

pub(crate) enum Kind {
    Error(BoxError),
    Panic(String),
    Refused(String),
    Later(Duration),
    Never(String),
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

    pub(crate) fn panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self(Kind::Panic(format!("panicked: {}", text.unwrap_or("with no message"))))
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Kind::Error(error.into()))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Error(error) => {
                write!(f, "{error}")?;
                std::iter::successors(error.source(), |cause| cause.source())
                    .try_for_each(|cause| write!(f, ": {cause}"))
            }
            Kind::Panic(text) | Kind::Never(text) => f.write_str(text),
            Kind::Refused(reason) => write!(f, "refused: {reason}"),
            Kind::Later(delay) => write!(f, "again in {delay:?}"),
        }
    }
}

/// What a command's handler returns, in place of its reply, if it may answer later.
pub enum Answer<Reply> {
    /// The reply.
    Now(Reply),
    /// The handler's writes commit. [`reply`](crate::reply()) or [`refuse`](crate::refuse) gives the
    /// answer later, from another transaction.
    Deferred,
}

#[diagnostic::on_unimplemented(
    message = "this handler answers `{Self}`, but its command's `Reply` is `{Reply}`",
    label = "should return `Result<{Reply}, Failure>`"
)]
pub trait IntoAnswer<Reply> {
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
