//! A slot: a thread or a task that takes messages from the queue, one at a time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use outbox_core::{Error, ErrorClass};

use super::{
    activity::{Activity, Wait, Work},
    attempt::{Failed, Handling},
    queue::{Job, Queue, Task},
    registry::Registry,
    sagas,
    session::{IDLE_LIMIT, Session},
};
use crate::drivers::ConnectionPool;

/// A slot keeps its connection over a gap this short.
const SHORT_GAP: Duration = Duration::from_millis(10);
/// By then the dispatcher has noticed an outage, if there is one.
const OUTAGE_SHOWS_WITHIN: Duration = Duration::from_millis(250);
pub const IDLED: &str = "the database ended the handler's transaction, \
    as it does after 30 s of idling: \
    make slow calls in an `external_event` or `external_command` handler, and none in a saga's \
    closures";

pub async fn run(
    pool: Arc<dyn ConnectionPool>,
    registry: Arc<Registry>,
    queue: Arc<Queue>,
    activity: Arc<Activity>,
) {
    let has_more = || !activity.is_spare && queue.has_tasks();
    let session = Session::on_pool(&*pool, activity.clone(), &has_more);
    let mut slot = Slot {
        registry: &registry,
        queue: &queue,
        session,
    };
    while !activity.is_abandoned() {
        let mut task = queue.pop(activity.is_spare, Some(SHORT_GAP)).await;
        if task.is_none() {
            slot.session.release().await;
            if activity.is_abandoned() {
                return;
            }
            task = queue.pop(activity.is_spare, None).await;
        }
        match task {
            Some(Task::Handle(job)) => slot.handle(job).await,
            Some(Task::Record(job, result)) => {
                let Some(handling) = handling(&registry, &job) else {
                    continue;
                };
                slot.begin(&job);
                let recorded = handling.record_call(&mut slot.session, result).await;
                slot.finish(handling, recorded.map(drop)).await;
            }
            Some(Task::Exit) | None => break,
        }
        activity.lock().work = None;
        slot.session.end_turn_if_due().await;
    }
    slot.session.release().await;
}

fn handling<'a>(registry: &'a Registry, job: &'a Job) -> Option<Handling<'a>> {
    Some(Handling {
        registry,
        handler: registry.handlers.get(job.handler_name())?,
        cx: job,
    })
}

struct Slot<'a> {
    registry: &'a Arc<Registry>,
    queue: &'a Arc<Queue>,
    session: Session<'a>,
}

impl Slot<'_> {
    fn begin(&self, job: &Job) {
        let outages = self.queue.lock().outages;
        self.session.activity.lock().work = Some(Work {
            job: job.clone(),
            since: Instant::now(),
            outages,
            reply: None,
        });
    }

    async fn handle(&mut self, job: Job) {
        let registry = self.registry;
        let Some(handling) = handling(registry, &job) else {
            return;
        };
        self.begin(&job);
        if let Some(saga) = registry.sagas.get(job.handler_name())
            && let Some(jobs) = self.queue.gather(&job)
        {
            let activity = self.session.activity.clone();
            let waiting = activity.waiting(Wait::Transaction);
            let done = sagas::moves::apply_together(&mut self.session, saga, &jobs).await;
            drop(waiting);
            if done.is_err() {
                self.session.release().await;
            }
            // After an error, each message is tried alone, and that finds the one at fault.
            return self.queue.end_sharing(&jobs, &done.unwrap_or_default());
        }
        let recorded = if handling.handler.is_external() && registry.runtime.is_async() {
            match handling.begin_call(&mut self.session, true).await {
                Ok(true) => return self.spawn_call(job),
                other => other.map(drop),
            }
        } else {
            job.step().may_go_on = true;
            let handled = handling.run(&mut self.session).await;
            let next = job.step().next.take();
            if let (Ok(None), Some(next)) = (&handled, next) {
                self.queue.push_after(&job, next);
            }
            handled.map(drop)
        };
        self.finish(handling, recorded).await;
    }

    /// The handler waits in a task of its own, and this slot goes on to the next message.
    fn spawn_call(&self, job: Job) {
        let (registry, queue, called) = (self.registry.clone(), self.queue.clone(), job.clone());
        self.queue.begin_call();
        let spawned = self.queue.spawn(async move {
            let result = match handling(&registry, &called) {
                Some(handling) => Some((called.clone(), handling.call().await)),
                None => None,
            };
            queue.end_call(result);
        });
        if spawned.is_err() {
            self.queue.end_call(None);
            self.queue.finish(&job, true);
        }
    }

    async fn finish(&mut self, handling: Handling<'_>, recorded: Result<(), Error>) {
        let Some(work) = self.session.activity.lock().work.take() else {
            // The watchdog has dealt with the message.
            return;
        };
        let job = &work.job;
        {
            let starved = &mut self.queue.lock().starved;
            let since = starved.as_ref().map_or(work.since, |times| times.start);
            let is_starved = matches!(recorded, Err(Error::NoConnection(_)));
            *starved = is_starved.then(|| since..Instant::now());
        }
        let hand_back = match recorded {
            Ok(()) => false,
            Err(error) if error.class() == Some(ErrorClass::ClaimLost) => false,
            Err(Error::NoConnection(error)) => {
                self.session.release().await;
                tracing::warn!(
                    %error,
                    "a handler got no connection: if the database is up, enlarge the pool",
                );
                true
            }
            Err(error) => {
                tracing::warn!(
                    name = job.handler_name(),
                    id = job.message_id(),
                    %error,
                    "cannot record a handler's result",
                );
                !self.blame_handler(handling, &work).await
            }
        };
        self.queue.finish(job, hand_back);
    }

    /// Returns whether the handler has broken its own connection. That is so if the dispatcher has
    /// noticed no outage.
    ///
    /// Such a handler would be retried for ever if its message were handed back. So its claim is
    /// left to run out, as a dead process's would.
    async fn blame_handler(&mut self, handling: Handling<'_>, work: &Work) -> bool {
        let is_broken = self.session.is_broken().await;
        self.session.release().await;
        self.registry.runtime.sleep(OUTAGE_SHOWS_WITHIN).await;
        let is_to_blame = is_broken && self.queue.lock().outages == work.outages;
        if is_to_blame && work.since.elapsed() > IDLE_LIMIT {
            // If this fails too, the claim runs out.
            drop(
                handling
                    .record(
                        &mut self.session,
                        Err(Failed {
                            failure: IDLED.into(),
                            cause: None,
                        }),
                    )
                    .await,
            );
        }
        is_to_blame
    }
}
