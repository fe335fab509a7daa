//! Starting and stopping a worker.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_lite::future::or;
use outbox_core::{ErrorClass, inbox::TransactionTag, saga::check, schema};

use super::{neighbours, queue::Queue, registry::Registry, watchdog::Watchdog};
use crate::{Error, drivers::ConnectionPool};

const DEFAULT_THREADS: usize = 4;
const MOST_DEFAULT_TASKS: usize = 32;
const SCHEMA_POLL: Duration = Duration::from_millis(250);
const END_SESSIONS_WITHIN: Duration = Duration::from_secs(2);
const LOG_WAITING_EVERY: Duration = Duration::from_secs(30);

/// A worker that has not started.
pub struct Setup {
    pub pool: Arc<dyn ConnectionPool>,
    pub registry: Registry,
    pub(super) queue: Arc<Queue>,
    pub slots: Option<usize>,
    pub waits_for_schema: bool,
    pub shutdown_timeout: Duration,
}

impl Setup {
    pub async fn run_until(self, shutdown: impl Future) -> Result<(), Error> {
        let stop = StopOnDrop {
            queue: self.queue.clone(),
            pool: self.pool.clone(),
            limit: self.shutdown_timeout,
        };
        let queue = self.queue.clone();
        // The start has a task of its own, since a blocking driver would block the caller's
        // runtime.
        queue.spawn(self.launch_or_end())?;
        or(async { drop(shutdown.await) }, queue.stopping()).await;
        drop(stop);
        queue.result().await
    }

    pub async fn check_sagas(&self) -> Result<usize, Error> {
        self.registry.check()?;
        let definitions = Vec::from_iter(self.registry.sagas.values().map(|saga| &saga.code));
        let mut conn = self.pool.connect(None).await?;
        let report = check::unfinished(&mut *conn, &definitions).await?;
        match report.incompatible {
            0 => Ok(report.checked),
            count => Err(Error::IncompatibleSagas {
                count,
                examples: report.examples,
            }),
        }
    }

    async fn launch_or_end(self) {
        let queue = self.queue.clone();
        if let Err(error) = self.launch().await {
            queue.fail(error);
            queue.end();
        }
    }

    /// Returns once the dispatcher and the slots run.
    pub async fn launch(self) -> Result<(), Error> {
        let queue = self.queue.clone();
        self.try_launch().await.inspect_err(|_| queue.stop())
    }

    async fn try_launch(self) -> Result<(), Error> {
        let slots = self.slots()?;
        self.registry.check()?;
        if self.registry.handlers.is_empty() {
            return Err(Error::Invalid(
                "this worker has no handlers: add one".into(),
            ));
        }
        let is_ready = async { self.prepare_database().await.map(|()| true) };
        let is_stopped = async {
            self.queue.stopping().await;
            Ok(false)
        };
        if !or(is_ready, is_stopped).await? {
            self.queue.end();
            return Ok(());
        }
        self.queue.lock().last_heartbeat = Some(Instant::now());
        // A number that the user has set is a limit. The dispatcher needs a connection too.
        let may_use_spare = self.slots.is_none() && self.pool.max_connections() >= slots + 2;
        Watchdog::start(self.pool, self.registry, self.queue, slots, may_use_spare)?;
        tracing::info!(slots, "the worker is ready");
        Ok(())
    }

    fn slots(&self) -> Result<usize, Error> {
        let connections = self.pool.max_connections();
        let default = if self.registry.runtime.is_async() {
            // The service's own requests use the same pool.
            (connections / 2)
                .saturating_sub(1)
                .clamp(1, MOST_DEFAULT_TASKS)
        } else {
            DEFAULT_THREADS.min(connections.saturating_sub(1))
        };
        match self.slots.unwrap_or(default) {
            _ if connections < 2 => Err(Error::Invalid(format!(
                "a worker needs a pool of at least 2 connections, and this one has {connections}"
            ))),
            0 => Err(Error::Invalid(
                "a worker needs at least 1 thread or transaction".into(),
            )),
            // A blocking external handler takes a thread and no connection, so threads may be more.
            slots if slots >= connections && self.registry.runtime.is_async() => {
                Err(Error::Invalid(format!(
                    "{slots} transactions need a pool of at least {} connections, and this one has \
                     {connections}: enlarge it, or lower `transactions`",
                    slots.saturating_add(1)
                )))
            }
            slots => Ok(slots),
        }
    }

    async fn prepare_database(&self) -> Result<(), Error> {
        let mut last_logged = None::<Instant>;
        while let Err((error, may_pass)) = self.try_database().await {
            if !may_pass || !self.waits_for_schema {
                return Err(error.into());
            }
            if last_logged.is_none_or(|time| time.elapsed() > LOG_WAITING_EVERY) {
                tracing::warn!(%error, "the worker waits for the database and its schema");
                last_logged = Some(Instant::now());
            }
            if self.queue.stops_within(SCHEMA_POLL).await {
                // The caller sees the stop.
                return std::future::pending().await;
            }
        }
        Ok(())
    }

    /// An error comes with whether waiting may mend it.
    async fn try_database(&self) -> Result<(), (outbox_core::Error, bool)> {
        let outage = |error: outbox_core::Error| {
            let may_pass = matches!(
                error.class(),
                Some(ErrorClass::Outage | ErrorClass::Contention)
            );
            (error, may_pass)
        };
        let mut conn = self.pool.connect(None).await.map_err(outage)?;
        // Asked first, since the schema may be migrated between the two.
        let is_behind = schema::is_behind(&mut *conn).await.map_err(outage)?;
        self.registry
            .record(&mut *conn)
            .await
            .map_err(|error| match error {
                outbox_core::Error::Schema(_) => (error, is_behind),
                other => outage(other),
            })?;
        neighbours::join(&mut *conn, &self.registry, &self.queue)
            .await
            .map_err(outage)
    }
}

/// Stops the worker, and ends it after `limit` even if handlers still run.
struct StopOnDrop {
    queue: Arc<Queue>,
    pool: Arc<dyn ConnectionPool>,
    limit: Duration,
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let (queue, pool, limit) = (self.queue.clone(), self.pool.clone(), self.limit);
        queue.stop();
        let timer = self.queue.spawn_to_the_end(async move {
            if !queue.ends_within(limit).await {
                tracing::warn!(
                    ?limit,
                    "the worker stops before all of its handlers have ended"
                );
                queue.cancel();
                let ending = end_sessions(&*pool, &queue);
                if !matches!(
                    queue.runtime.timeout(END_SESSIONS_WITHIN, ending).await,
                    Some(Ok(()))
                ) {
                    tracing::warn!("cannot end the sessions of the cancelled handlers");
                }
                queue.end();
            }
        });
        // With no timer, as while the runtime shuts down, nobody may wait for the end.
        if timer.is_err() {
            self.queue.end();
        }
    }
}

/// A cancelled handler's statement would run on, and keep its locks.
async fn end_sessions(pool: &dyn ConnectionPool, queue: &Queue) -> Result<(), outbox_core::Error> {
    let tags = Vec::from_iter(queue.lock().slots.iter().map(|slot| slot.tag));
    // A blocking handler is not cancelled, and may yet commit.
    if tags.is_empty() || !queue.runtime.is_async() {
        return Ok(());
    }
    TransactionTag::terminate(&mut *pool.connect(None).await?, &tags).await
}
