//! Sagas: steps across services that either all take effect, or are all undone.

mod code;
mod data;
mod definition;
pub(crate) mod events;
#[cfg(test)]
mod exploration;
pub(crate) mod instance;
mod moves;
pub(crate) mod operate;
mod place;
pub(crate) mod plan;
pub(crate) mod progress;
pub(crate) mod requests;
pub(crate) mod store;
pub(crate) mod transition;

pub(crate) use code::Code;
pub use data::SagaData;
pub use definition::Saga;
pub use instance::{AtMove, HistoryLine, Instance};
pub use operate::Resolution;
pub use place::Start;
pub use progress::{State, Why};
