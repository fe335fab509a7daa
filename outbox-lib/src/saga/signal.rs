//! Signals that need more than their message.

use std::fmt;

use outbox_core::saga::requests::EncodedSignal;

use crate::{Error, Message};

/// A signal with an id, or for one item of a `for_each`. Any other signal is just a [`Message`].
///
/// ```
/// # use outbox_lib::{Error, Message, Saga};
/// # #[derive(serde::Serialize, serde::Deserialize)] struct Scanned;
/// # impl Message for Scanned { const NAME: &str = "scanned"; }
/// use outbox_lib::saga::Signal;
///
/// # async fn example(tx: &mut sqlx::PgConnection, delivery: Saga<i64>) -> Result<(), Error> {
/// delivery.signal_async(tx, 7, &Signal::new(&Scanned).for_item(2).with_id("scan-81")).await
/// # }
/// ```
#[must_use = "nothing happens until it is given to `signal`"]
pub struct Signal<'a, M> {
    message: &'a M,
    id: Option<String>,
    items: Vec<i64>,
}

impl<'a, M: Message> Signal<'a, M> {
    /// A signal with no id, for the saga as a whole.
    pub fn new(message: &'a M) -> Self {
        Self {
            message,
            id: None,
            items: Vec::new(),
        }
    }

    /// A signal with an id that the saga has had is a repeat, and does nothing. A saga that may
    /// wait for this type of signal more than once requires one.
    pub fn with_id(self, id: impl ToString) -> Self {
        Self {
            id: Some(id.to_string()),
            ..self
        }
    }

    /// The item whose wait it is for, counted from 0. Call it once for each `for_each` around the
    /// wait, outermost first.
    pub fn for_item(mut self, number: usize) -> Self {
        // No saga has that many items, so the error then says so.
        self.items
            .push(i32::try_from(number).unwrap_or(i32::MAX).into());
        self
    }
}

/// It leaves out the message, which must not reach a log.
impl<M: Message> fmt::Debug for Signal<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal")
            .field("name", &M::NAME)
            .field("id", &self.id)
            .field("items", &self.items)
            .finish()
    }
}

/// A [`Message`] or a [`Signal`].
#[diagnostic::on_unimplemented(
    message = "a signal must implement `Message`, and `{Self}` does not"
)]
pub trait AsSignal {
    #[doc(hidden)]
    fn to_encoded_signal(&self) -> Result<EncodedSignal, Error>;
}

impl<M: Message> AsSignal for M {
    fn to_encoded_signal(&self) -> Result<EncodedSignal, Error> {
        Signal::new(self).to_encoded_signal()
    }
}

impl<M: Message> AsSignal for Signal<'_, M> {
    fn to_encoded_signal(&self) -> Result<EncodedSignal, Error> {
        let body = self
            .message
            .encode()
            .map_err(outbox_core::Error::encode(M::NAME))?;
        Ok(EncodedSignal {
            name: M::NAME,
            body,
            id: self.id.clone(),
            items: self.items.clone(),
        })
    }
}
