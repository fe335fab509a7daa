//! Sagas: steps across services that either all take effect, or are all undone.

mod builder;
pub(crate) mod definition;
mod instance;
mod local;
mod operate;
pub mod place;
mod start;

pub use builder::Saga;
pub use instance::Instance;
pub use operate::AtMove;
pub use outbox_core::{
    Objection,
    saga::{
        data::SagaData,
        operate::Resolution,
        progress::{State, Why},
        requests::HistoryLine,
    },
};
pub use place::Start;
pub use start::Started;
