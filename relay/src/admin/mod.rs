//! The queries behind the commands, the console and the metrics.

#[cfg(feature = "cli")]
pub mod audit;
#[cfg(feature = "cli")]
pub mod dead_letters;
#[cfg(feature = "cli")]
mod filter;
#[cfg(feature = "cli")]
pub mod limits;
#[cfg(feature = "cli")]
pub mod locks;
#[cfg(feature = "cli")]
pub mod sagas;
#[cfg(feature = "cli")]
pub mod schedules;
pub mod status;
#[cfg(feature = "cli")]
pub mod timeline;

#[cfg(feature = "cli")]
pub use filter::Filter;
