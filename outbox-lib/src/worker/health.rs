//! Whether a worker is working, for the service's own probe.

use std::{
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::queue::Queue;

/// A worker tells the database every second that it is alive. After this long, its claims have run
/// out.
const STALLED_AFTER: Duration = Duration::from_secs(10);

/// Tells whether a worker is working. Get it from [`Worker::health`](crate::Worker::health).
///
/// ```
/// fn probe(worker: &outbox_lib::Health) -> (u16, String) {
///     match worker.check() {
///         Ok(()) => (200, "ok".into()),
///         Err(problem) => (503, problem.to_string()),
///     }
/// }
/// ```
#[derive(Clone)]
pub struct Health(Arc<Queue>);

/// Why a worker is not working. Its text holds no secret, so a probe may show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unhealthy {
    /// It has not been started, or it waits for the schema.
    #[error("the worker has not started: it may be waiting for the database or its schema")]
    Starting,
    /// It has not been able to use the database for 10 s. It keeps trying.
    #[error("the worker has not been able to use the database for 10 s: its log says why")]
    Stalled,
    /// For 10 s, its handlers have got no connection from the pool.
    #[error("the worker's handlers have got no connection for 10 s: enlarge the pool")]
    NoConnection,
    /// A blocking handler has run past its timeout, and its thread cannot be cancelled.
    #[error("a handler has run past its timeout, and cannot be cancelled: restart the process")]
    Overdue,
    /// A newer release has migrated the schema, and that no longer serves this program.
    #[error(
        "the worker has stopped, since a newer release has migrated the schema: \
         upgrade this program"
    )]
    Outdated,
    /// It was asked to stop, or could not start.
    #[error("the worker has stopped")]
    Stopped,
}

impl Health {
    pub(super) fn of(queue: Arc<Queue>) -> Self {
        Self(queue)
    }

    /// It answers at once, and does not use the database.
    pub fn check(&self) -> Result<(), Unhealthy> {
        let state = self.0.lock();
        let is_long = |times: &Range<Instant>| times.start.elapsed() > STALLED_AFTER;
        match state.last_heartbeat {
            _ if state.is_outdated => Err(Unhealthy::Outdated),
            _ if state.is_stopping => Err(Unhealthy::Stopped),
            None => Err(Unhealthy::Starting),
            Some(time) if time.elapsed() > STALLED_AFTER => Err(Unhealthy::Stalled),
            _ if state.starved.as_ref().is_some_and(is_long) => Err(Unhealthy::NoConnection),
            _ if state.lacks_slots || !state.overdue.is_empty() => Err(Unhealthy::Overdue),
            Some(_) => Ok(()),
        }
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Health").field(&self.check()).finish()
    }
}
