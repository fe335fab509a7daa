//! What handlers get and return, and which async functions can be handlers.
//!
//! The traits here are implemented for plain `async fn`s. You never implement or call them.

mod async_fn;
pub(crate) mod cause;
pub(crate) mod context;
pub(crate) mod erased;
pub(crate) mod failure;
pub(crate) mod middleware;
mod refused;

pub use async_fn::{
    AsyncMiddleware, BatchHandler, ExternalHandler, ExternalStep, SagaFn, SendFn,
    TransactionalHandler,
};
pub use context::Context;
pub use failure::{Answer, Failure, FailureKind, IntoAnswer};
pub use middleware::{Done, Next};
pub use refused::Refused;
