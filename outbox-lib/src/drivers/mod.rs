//! The database drivers, and the traits that let one call take any of their connections or pools.
//!
//! Most programs name only [`Sqlx`] or [`DieselAsync`], in the type of a worker.

#[cfg(any(feature = "diesel", feature = "diesel-async"))]
pub(crate) mod diesel_common;
pub(crate) mod runtime;
mod traits;
#[cfg(feature = "diesel")]
mod with_diesel;
#[cfg(feature = "diesel-async")]
mod with_diesel_async;
#[cfg(feature = "sqlx")]
pub(crate) mod with_sqlx;

use std::{any::Any, error::Error as StdError};

pub use outbox_core::database::Backend;
use outbox_core::{Error, ErrorClass, database::Driver};
pub use traits::{
    AsyncBackend, AsyncLink, AsyncPool, ConnectionPool, Diesel, DieselAsync, Sqlx, Through,
};
#[cfg(feature = "diesel")]
pub use with_diesel::Pool;
#[cfg(feature = "diesel")]
pub(crate) use with_diesel::blocking;

/// The driver's own connection, for the user's code. A worker checks the types when it starts.
pub(crate) fn lend<Connection: Any>(conn: &mut dyn Driver) -> Result<&mut Connection, Error> {
    conn.connection()
        .downcast_mut()
        .ok_or_else(|| Error::Invalid("this code was written for another driver".into()))
}

/// The class of a driver's error, or of one of its sources.
#[allow(unused_variables, reason = "there may be no driver")]
pub(crate) fn classify(error: &(dyn StdError + 'static)) -> Option<ErrorClass> {
    #[cfg(any(feature = "diesel", feature = "diesel-async"))]
    if let Some(error) = error.downcast_ref() {
        return diesel_common::classify(error);
    }
    #[cfg(feature = "sqlx")]
    if let Some(error) = error.downcast_ref::<Box<dyn sqlx::error::DatabaseError>>() {
        return with_sqlx::report(&**error)?.class();
    }
    None
}

/// Has the connection note its errors as they arise: see `handler/cause.rs`.
///
/// sqlx needs nothing, since its errors keep the server's report among their sources.
#[allow(unused_variables, reason = "there may be no diesel")]
pub(crate) fn note_errors(conn: &mut dyn Driver) {
    #[cfg(feature = "diesel")]
    if let Some(conn) = conn.connection().downcast_mut() {
        with_diesel::note_errors(conn);
    }
    #[cfg(feature = "diesel-async")]
    if let Some(conn) = conn.connection().downcast_mut() {
        with_diesel_async::note_errors(conn);
    }
}
