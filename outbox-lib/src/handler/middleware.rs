//! Code that runs around every handler.

use std::{fmt, marker::PhantomData, sync::Arc};

use outbox_core::database::{Backend, BoxFuture, Driver};

use super::{context::Context, erased::AppState, failure::Failure};
use crate::drivers::{AsyncBackend, Diesel};

/// The proof that a handler has succeeded. Only `Next::run` gives one, so a middleware cannot hide
/// a failure.
#[derive(Debug)]
pub struct Done(pub(crate) ());

/// What a middleware wraps: any later middleware, the handler, and its commit.
///
/// ```
/// use outbox_lib::{Context, Done, Failure, Next, Sqlx};
///
/// async fn report(next: Next<'_, Sqlx>, cx: &Context) -> Result<Done, Failure> {
///     let result = next.run().await;
///     if let Err(failure) = &result {
///         eprintln!("try {} of {} failed: {:?}", cx.attempt(), cx.name(), failure.kind());
///     }
///     result
/// }
///
/// # fn example(pool: sqlx::PgPool) {
/// let worker = outbox_lib::Worker::sqlx(pool).middleware(report);
/// # }
/// ```
#[must_use = "the handler runs only when `run` is called"]
pub struct Next<'a, D = Diesel> {
    rest: Rest<'a>,
    driver: PhantomData<fn() -> D>,
}

impl<'a, D> Next<'a, D> {
    pub(crate) fn new(rest: Rest<'a>) -> Self {
        Self {
            rest,
            driver: PhantomData,
        }
    }
}

impl<D: Backend> Next<'_, D> {
    /// The handler's open transaction, as for a `SET LOCAL`. An external handler has none.
    pub fn connection(&mut self) -> Option<&mut D::Connection> {
        self.rest.attempt.connection()?.connection().downcast_mut()
    }
}

impl<D: AsyncBackend> Next<'_, D> {
    /// Runs the handler. When this returns, its transaction has committed or rolled back.
    pub async fn run(self) -> Result<Done, Failure> {
        self.rest.run().await
    }
}

#[cfg(feature = "diesel")]
impl Next<'_, Diesel> {
    /// Runs the handler. When this returns, its transaction has committed or rolled back.
    pub fn run(self) -> Result<Done, Failure> {
        futures_lite::future::block_on(self.rest.run())
    }
}

impl<D> fmt::Debug for Next<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").finish_non_exhaustive()
    }
}

pub(crate) type Running<'a> = BoxFuture<'a, Result<Done, Failure>>;

/// One middleware, with its types erased.
pub(crate) type Layer =
    Arc<dyn for<'a> Fn(Rest<'a>, &'a Context, &'a AppState) -> Running<'a> + Send + Sync>;

/// One try of a handler, at the centre of the layers.
pub(crate) trait Innermost: Send {
    fn connection(&mut self) -> Option<&mut dyn Driver>;

    fn run(&mut self) -> Running<'_>;
}

/// The layers that have yet to run, outermost first.
pub(crate) struct Rest<'a> {
    pub layers: &'a [Layer],
    pub attempt: &'a mut dyn Innermost,
    pub cx: &'a Context,
    pub state: &'a AppState,
}

impl<'a> Rest<'a> {
    pub fn run(self) -> Running<'a> {
        let Self {
            layers,
            attempt,
            cx,
            state,
        } = self;
        match layers {
            [] => attempt.run(),
            [layer, layers @ ..] => layer(
                Self {
                    layers,
                    attempt,
                    cx,
                    state,
                },
                cx,
                state,
            ),
        }
    }
}
