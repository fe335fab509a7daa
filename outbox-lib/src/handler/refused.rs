//! A refusal that is an ordinary error, so that it can pass through `?` and any wrapper.
//!
//! A boxed `anyhow::Error` and `#[error(transparent)]` both hide the error inside them: it cannot
//! be downcast, and it is not among the sources. But every wrapper can still print it. So the
//! worker prints the handler's error, and a `Refused` reports itself when it is printed.

use std::{cell::RefCell, error::Error as StdError, fmt};

use crate::error::chain;

/// A business no, such as "not enough money", as an error type.
///
/// Return it from any helper, wrapped in any way that keeps it. It has the effect of
/// [`Failure::refused`](crate::Failure::refused), and the sender hears only its reason.
///
/// ```
/// use anyhow::{Context, ensure};
/// use outbox_lib::{Failure, Refused};
///
/// fn withdraw(balance: i64, cents: i64) -> anyhow::Result<i64> {
///     ensure!(balance >= cents, Refused::new("not enough money"));
///     Ok(balance - cents)
/// }
///
/// let failure = Failure::from(withdraw(5, 9).context("paying").unwrap_err());
/// assert_eq!(failure.to_string(), "refused: not enough money");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused(String);

impl Refused {
    /// The reason goes to the sender.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(reason.to_string())
    }
}

thread_local! {
    /// The reasons that have been printed. `None` unless [`reason_in`] is running.
    static PRINTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PRINTED.with_borrow_mut(|printed| {
            printed
                .iter_mut()
                .for_each(|reasons| reasons.push(self.0.clone()))
        });
        f.write_str(&self.0)
    }
}

impl StdError for Refused {}

/// The reason of the outermost refusal in an error or its sources.
pub fn reason_in(error: &(dyn StdError + 'static)) -> Option<String> {
    PRINTED.set(Some(Vec::new()));
    chain(error).for_each(|error| drop(error.to_string()));
    PRINTED.take()?.into_iter().next()
}
