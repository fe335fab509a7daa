//! What a handler can know of its message.

use std::fmt;

use outbox_core::inbox::Claimed;
use serde_json::Value;

/// What a handler can know of its message, besides the payload.
///
/// ```
/// fn tenant(cx: &outbox_lib::Context) -> Option<&str> {
///     cx.header("tenant")?.as_str()
/// }
/// ```
pub struct Context(pub(crate) Claimed);

impl Context {
    /// The message's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The message's id.
    pub fn message_id(&self) -> &str {
        &self.0.message_id
    }

    /// The sending service: the AMQP `app_id`, or else a CloudEvent's source. Empty if it gave
    /// neither.
    pub fn sender(&self) -> &str {
        &self.0.sender
    }

    /// The message's ordering key.
    pub fn ordering_key(&self) -> Option<&str> {
        self.0.ordering_key.as_deref()
    }

    /// The message's AMQP `content_type`.
    pub fn content_type(&self) -> Option<&str> {
        self.0.content_type.as_deref()
    }

    /// One of the message's headers. Binary values are in base64.
    pub fn header(&self, name: &str) -> Option<&Value> {
        self.0.headers.as_ref()?.get(name)
    }

    /// One of the message's other AMQP properties, such as `correlation_id`.
    pub fn property(&self, name: &str) -> Option<&Value> {
        self.0.properties.as_ref()?.get(name)
    }

    /// Which try this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.0.attempt.unsigned_abs()
    }

    /// The same on every try and every resend. Give it to whatever you call outside the database.
    ///
    /// For a command, it is also the token that [`reply_async`](crate::reply_async) and
    /// [`refuse_async`](crate::refuse_async) take.
    pub fn idempotency_key(&self) -> &str {
        &self.0.idempotency_key
    }

    /// In an undo: the idempotency key that the step being undone had.
    pub fn undone_key(&self) -> Option<String> {
        self.0.awaited.as_ref()?.undone_key.clone()
    }
}

/// It leaves out the payload and the headers, which must not reach a log.
impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("name", &self.name())
            .field("sender", &self.sender())
            .field("message_id", &self.message_id())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
