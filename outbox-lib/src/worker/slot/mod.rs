//! A slot: a thread or a task that takes messages from the queue, one at a time.

mod batches;
mod calls;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use outbox_core::{Error, ErrorClass};

use super::{
    activity::{Activity, Wait, Work},
    attempt::{Failed, Handling},
    queue::{Job, Queue, Task, Verdict},
    registry::Registry,
    sagas,
    session::{IDLE_LIMIT, Session},
};
use crate::{drivers::ConnectionPool, handler::context::NextStep};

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
            Some(Task::Handle(mut job)) => {
                while let Some(next) = slot.handle(job).await {
                    job = next;
                }
            }
            Some(Task::HandleBatch(batch)) => slot.handle_batch(batch).await,
            Some(Task::RecordAlone(job, result)) => slot.record_alone(job, result).await,
            Some(Task::RecordTogether(replies)) => slot.record_together(replies).await,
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
        batch: &[],
    })
}

struct Slot<'a> {
    registry: &'a Arc<Registry>,
    queue: &'a Arc<Queue>,
    session: Session<'a>,
}

impl Slot<'_> {
    fn begin_work(&self, job: &Job, add: impl FnOnce(&mut Work)) {
        let mut work = Work {
            job: job.clone(),
            since: Instant::now(),
            outages: self.queue.lock().outages,
            batch: None,
            replies: Arc::default(),
        };
        add(&mut work);
        self.session.activity.lock().work = Some(work);
    }

    /// Returns the saga's next step, if this slot goes straight on to that.
    async fn handle(&mut self, job: Job) -> Option<Job> {
        let registry = self.registry;
        let handling = handling(registry, &job)?;
        self.begin_work(&job, |_| {});
        let is_alike = |other: &Job| other.handler_name() == job.handler_name();
        if handling.handler.is_external() {
            self.call(handling, &job).await;
        } else if let Some(saga) = registry.sagas.get(job.handler_name())
            && let Some(jobs) = self.queue.gather(&job, usize::MAX, is_alike)
        {
            let activity = self.session.activity.clone();
            let waiting = activity.waiting(Wait::Transaction);
            let done = sagas::moves::apply_together(&mut self.session, saga, &jobs).await;
            drop(waiting);
            if done.is_err() {
                self.session.release().await;
            }
            // After an error, each message is tried alone, and that finds the one at fault.
            self.queue
                .end_sharing(&jobs, &done.unwrap_or_default(), &[]);
        } else {
            // Only the dispatcher keeps a limit of this process.
            job.step().may_go_on = handling.handler.concurrency.is_none();
            let handled = handling.run(&mut self.session).await;
            let next = job
                .step()
                .next
                .take()
                .filter(|_| matches!(handled, Ok(None)));
            let next = match next {
                Some(next) => self.go_on(&job, next).await,
                None => None,
            };
            self.finish(handling, handled.map(drop)).await;
            return next;
        }
        None
    }

    /// Takes the step that `job`'s transaction has claimed. Returns it if its own has begun.
    async fn go_on(&mut self, job: &Job, next: NextStep) -> Option<Job> {
        let has_begun = self.session.open_transaction().is_some();
        if let Some((saga, _)) = next.at_once.filter(|_| has_begun) {
            if !self.session.activity.is_abandoned() && !self.queue.lock().is_stopping {
                let next = self.queue.hold_after(job, next.job);
                next.step().carried = Some(saga);
                return Some(next);
            }
            self.session.roll_back().await;
        }
        self.queue.push_after(job, next.job);
        None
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
        self.queue
            .end_work(work, hand_back.then_some(Verdict::NoFault));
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
        if is_to_blame && handling.batch.is_empty() && work.since.elapsed() > IDLE_LIMIT {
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
