//! How a worker's loops are spawned, and how they learn that it stops.
//!
//! A worker first stops taking messages. At its shutdown timeout, its async loops are cancelled.
//! It has ended once its dispatcher holds no more claims, or has given up.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_lite::{FutureExt, future::or};

use super::{Queue, State};
use crate::Error;

impl Queue {
    /// Runs one of the worker's loops or calls. An async one ends at [`cancel`](Self::cancel).
    pub fn spawn(
        self: &Arc<Self>,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        let queue = self.clone();
        self.spawn_to_the_end(async move {
            let work = AssertUnwindSafe(work).catch_unwind();
            let cancelled = async {
                queue.cancelled().await;
                Ok(())
            };
            let ended = if queue.runtime.is_async() {
                or(work, cancelled).await
            } else {
                work.await
            };
            // Its claims would be renewed for ever, and the worker would look healthy.
            if ended.is_err() {
                queue.fail(Error::Invalid(
                    "a thread or task of the worker has panicked".into(),
                ));
                queue.end();
            }
        })
    }

    /// Runs work that is not cancelled.
    pub fn spawn_to_the_end(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        let spawned = self.runtime.spawn(Box::pin(work));
        spawned.map_err(|error| {
            Error::Invalid(format!(
                "cannot start a thread or task of the worker: {error}"
            ))
        })
    }

    /// Takes no more messages.
    pub fn stop(&self) {
        self.lock().is_stopping = true;
        self.for_slots.notify(usize::MAX);
        self.for_spare.notify(usize::MAX);
        self.on_stop_or_end.notify(usize::MAX);
    }

    /// Stops, with this as the worker's result.
    pub fn fail(&self, error: Error) {
        self.lock().error = Some(error);
        self.stop();
    }

    /// Drops the async loops and calls wherever they are.
    pub fn cancel(&self) {
        self.lock().is_cancelled = true;
        self.stop();
    }

    pub fn end(&self) {
        self.lock().has_ended = true;
        self.cancel();
    }

    async fn cancelled(&self) {
        let is_cancelled = |state: &mut State| state.is_cancelled.then_some(());
        self.wait(&self.on_stop_or_end, None, is_cancelled).await;
    }

    pub async fn stopping(&self) {
        self.wait(&self.on_stop_or_end, None, |state| {
            state.is_stopping.then_some(())
        })
        .await;
    }

    pub async fn stops_within(&self, limit: Duration) -> bool {
        self.wait(&self.on_stop_or_end, Some(limit), |state| {
            state.is_stopping.then_some(())
        })
        .await
        .is_some()
    }

    async fn ended(&self) {
        self.wait(&self.on_stop_or_end, None, |state| {
            state.has_ended.then_some(())
        })
        .await;
    }

    pub async fn ends_within(&self, limit: Duration) -> bool {
        self.wait(&self.on_stop_or_end, Some(limit), |state| {
            state.has_ended.then_some(())
        })
        .await
        .is_some()
    }

    /// Waits for the end, and gives the error that caused it, if one did.
    pub async fn result(&self) -> Result<(), Error> {
        self.ended().await;
        self.lock().error.take().map_or(Ok(()), Err)
    }
}
