//! The drivers' names, and what the public API asks of their connections and pools.

use std::{marker::PhantomData, ops::DerefMut, time::Duration};

use outbox_core::{
    Error,
    database::{Backend, BoxFuture, Driver},
};

/// Blocking diesel, with the feature `diesel`. Handlers get a `diesel::PgConnection`.
#[derive(Debug)]
pub enum Diesel {}

/// diesel-async, with the feature of that name. Handlers get an `AsyncPgConnection`.
#[derive(Debug)]
pub enum DieselAsync {}

/// sqlx, with the feature of that name. Handlers get an `sqlx::PgConnection`.
#[derive(Debug)]
pub enum Sqlx {}

/// [`Sqlx`] or [`DieselAsync`].
pub trait AsyncBackend: Backend {}

/// A connection of sqlx or diesel-async, or what holds one: a transaction, or a pool's guard.
///
/// `D` only tells these apart, and is inferred. A helper of your own can be generic over it:
///
/// ```
/// use outbox_lib::{AsyncLink, Error, Outgoing};
///
/// async fn announce<D>(conn: &mut impl AsyncLink<D>, text: &str) -> Result<String, Error> {
///     Outgoing::new("announcement", text).enqueue_async(conn).await
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an async connection to PostgreSQL",
    note = "pass `&mut` a connection or a transaction, not a pool",
    note = "turn on outbox-lib's feature `sqlx` or `diesel-async`"
)]
pub trait AsyncLink<D>: Send {
    /// The driver's own connection type.
    type Connection: Send + 'static;

    #[doc(hidden)]
    fn as_connection(&mut self) -> &mut Self::Connection;

    #[doc(hidden)]
    fn driver(&mut self) -> Box<dyn Driver + '_>;
}

/// The `D` of an [`AsyncLink`] that dereferences to another.
#[derive(Debug)]
pub struct Through<D>(PhantomData<D>);

#[diagnostic::do_not_recommend]
impl<D, Holder> AsyncLink<Through<D>> for Holder
where
    Holder: DerefMut<Target: AsyncLink<D>> + Send,
{
    type Connection = <Holder::Target as AsyncLink<D>>::Connection;

    fn as_connection(&mut self) -> &mut Self::Connection {
        (**self).as_connection()
    }

    fn driver(&mut self) -> Box<dyn Driver + '_> {
        (**self).driver()
    }
}

/// The pool of any driver.
pub trait ConnectionPool: Send + Sync + 'static {
    /// A pool that opens its connections in the background gives up after `patience`. For the
    /// others, giving up early would cancel the opening, so they keep their own limit.
    ///
    /// A connection that is dropped inside a transaction is closed, and never used again.
    #[doc(hidden)]
    fn connect(&self, patience: Option<Duration>) -> BoxFuture<'_, Result<Box<dyn Driver>, Error>>;

    #[doc(hidden)]
    fn max_connections(&self) -> usize;
}

/// An `sqlx::PgPool`, or diesel-async's pool of `AsyncPgConnection` from deadpool or bb8.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a pool of async connections to PostgreSQL",
    note = "pass an `sqlx::PgPool`, or a deadpool or bb8 pool of diesel-async"
)]
pub trait AsyncPool<D>: ConnectionPool {}
