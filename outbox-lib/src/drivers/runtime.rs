//! Where a worker's loops run: each on a thread of its own, or as tasks of tokio.
//!
//! The loops are async code either way. On a thread, every wait blocks and is then ready, so no
//! async runtime is needed.

use std::{thread, time::Duration};

use event_listener::{EventListener, Listener};
use outbox_core::{BoxError, database::BoxFuture};

#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Threads,
    #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
    Tokio,
}

impl Runtime {
    /// Whether a handler can be cancelled, and can wait without a thread to itself.
    pub fn is_async(self) -> bool {
        self != Self::Threads
    }

    pub fn spawn(self, task: BoxFuture<'static, ()>) -> Result<(), BoxError> {
        match self {
            Self::Threads => {
                let thread = thread::Builder::new().name("outbox-worker".into());
                thread.spawn(|| futures_lite::future::block_on(task))?;
            }
            #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
            Self::Tokio => drop(tokio::runtime::Handle::try_current()?.spawn(task)),
        }
        Ok(())
    }

    pub async fn sleep(self, time: Duration) {
        match self {
            // tokio would round this up to its next tick.
            _ if time.is_zero() => {}
            Self::Threads => thread::sleep(time),
            #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
            Self::Tokio => tokio::time::sleep(time).await,
        }
    }

    /// Waits for a notification, or for `limit`.
    pub async fn wait(self, listener: EventListener, limit: Duration) {
        match self {
            Self::Threads => _ = listener.wait_timeout(limit),
            #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
            Self::Tokio => _ = tokio::time::timeout(limit, listener).await,
        }
    }

    /// `None` if the work was cancelled at the limit. Blocking work cannot be, so it has no limit.
    #[allow(unused_variables, reason = "there may be no async driver")]
    pub async fn timeout<T>(self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        match self {
            Self::Threads => Some(work.await),
            #[cfg(any(feature = "diesel-async", feature = "sqlx"))]
            Self::Tokio => tokio::time::timeout(limit, work).await.ok(),
        }
    }
}
