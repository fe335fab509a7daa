//! Sagas: steps across services that either all take effect, or are all undone.

mod builder;
mod define;
pub(crate) mod definition;
mod instance;
mod operate;
pub mod place;
pub mod scope;
mod signal;
mod start;

pub use builder::Saga;
pub use define::{
    Continuation, HasOtherwise, NeedsAtMost, NeedsOtherwise, NeedsUntil, Race, StepOutput,
};
pub use instance::Instance;
pub use operate::AtMove;
pub use outbox_core::{
    Objection,
    saga::{
        check::Incompatible,
        data::SagaData,
        operate::Resolution,
        progress::{State, Why},
        requests::HistoryLine,
    },
};
pub use place::Start;
pub use signal::{AsSignal, Signal};
pub use start::Started;
