//! What a handler can know of its message.

use std::{
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
};

use outbox_core::{
    inbox::Claimed,
    saga::{code::Input, progress::Call, record::Record},
};
use serde_json::Value;

/// What a handler can know of its message, besides the payload.
///
/// ```
/// fn tenant(cx: &outbox_lib::Context) -> Option<&str> {
///     cx.header("tenant")?.as_str()
/// }
/// ```
pub struct Context(pub(crate) Claimed, Mutex<StepState>);

/// What the parts of one try hand each other, if the message is a saga's event or own step.
#[derive(Default)]
pub(crate) struct StepState {
    /// What the step's closure gets, if that is not just the payload.
    pub input: Option<Input>,
    /// For a direct step: its saga as it stood before the step ran.
    pub saga: Option<(Record, Call)>,
    /// A failure now comes from the saga's other closures, and not from the step.
    pub blames_saga: bool,
    /// Whether the saga's next step may go to the same worker.
    pub may_go_on: bool,
    /// That step. It is claimed if this try commits.
    pub next: Option<NextStep>,
    /// The saga as the step before has just written it, in place of a new reading.
    pub carried: Option<Record>,
    /// The saga's move has marked the message as done.
    pub is_completed: bool,
}

pub(crate) struct NextStep {
    pub job: Claimed,
    /// If it can follow at once: its saga, and what its transaction must run first.
    pub at_once: Option<(Record, String)>,
}

impl Context {
    pub(crate) fn new(job: Claimed) -> Self {
        Self(job, Mutex::default())
    }

    pub(crate) fn step(&self) -> MutexGuard<'_, StepState> {
        self.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The name that the message was claimed under.
    pub(crate) fn handler_name(&self) -> &str {
        &self.0.name
    }

    /// The message's name. In a listener too, that is the event's.
    #[expect(clippy::misnamed_getters, reason = "the row's `name` is its handler's")]
    pub fn name(&self) -> &str {
        &self.0.message_name
    }

    /// The listener that this copy of an event is for.
    pub fn listener(&self) -> Option<&str> {
        Some(self.handler_name()).filter(|name| *name != self.name())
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
            .field("listener", &self.listener())
            .field("sender", &self.sender())
            .field("message_id", &self.message_id())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
