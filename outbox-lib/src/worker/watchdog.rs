//! Starts a worker's loops, and replaces those that hang.
//!
//! A link can go silent with its socket open, and a handler can wait for ever. Its claim would be
//! renewed all the while, and nobody would be told. So every wait has a limit.
//!
//! At the limit the loop is abandoned, and a new one takes its place. A task is cancelled. A thread
//! cannot be, so it is left behind, and ends when its call returns. It can record nothing wrong
//! by then, since its message has gone on under another claim.
//!
//! Long before any limit, one name's slow handlers can take every slot. A spare slot then handles
//! the other names.
//!
//! The watchdog never uses the database, which may be what hangs. The dispatcher does that for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_lite::future::or;

use super::{
    activity::{Activity, Wait},
    attempt::MIDDLEWARE_GRACE,
    dispatch,
    queue::{Lane, Overdue, Queue, Verdict},
    registry::Registry,
    slot::{self, IDLED},
};
use crate::{Error, drivers::ConnectionPool};

const POLL: Duration = Duration::from_millis(250);
const STATEMENT_LIMIT: Duration = Duration::from_secs(20);
/// r2d2 is told to give up sooner, so by then it is testing a silent connection.
const BLOCKING_POOL_LIMIT: Duration = Duration::from_secs(5);
/// Longer than sqlx waits for a busy pool by default.
const ASYNC_POOL_LIMIT: Duration = Duration::from_secs(35);
const SLOW: Duration = Duration::from_secs(1);
const MOST_ABANDONED: usize = 64;

pub struct Watchdog {
    pool: Arc<dyn ConnectionPool>,
    registry: Arc<Registry>,
    queue: Arc<Queue>,
    slots: usize,
    may_use_spare: bool,
    dispatcher: Option<Arc<Activity>>,
    /// Loops that have been abandoned, and have yet to end.
    abandoned: Vec<Arc<Activity>>,
}

impl Watchdog {
    /// Returns once the dispatcher and the slots run.
    pub fn start(
        pool: Arc<dyn ConnectionPool>,
        registry: Registry,
        queue: Arc<Queue>,
        slots: usize,
        may_use_spare: bool,
    ) -> Result<(), Error> {
        let lanes = registry.handlers.values().filter_map(|handler| {
            let concurrency = handler.concurrency.unwrap_or(1);
            let lane = Lane::new(handler.batch_size()?, concurrency, registry.alike());
            Some((handler.name.clone(), lane))
        });
        queue.lock().lanes = lanes.collect();
        let mut watchdog = Self {
            pool,
            registry: Arc::new(registry),
            queue: queue.clone(),
            slots,
            may_use_spare,
            dispatcher: None,
            abandoned: Vec::new(),
        };
        watchdog.start_missing_loops()?;
        queue.spawn(watchdog.run())
    }

    async fn run(mut self) {
        while !self.queue.ends_within(POLL).await {
            // A loop holds the other reference to its activity.
            self.abandoned
                .retain(|activity| Arc::strong_count(activity) > 1);
            self.check_dispatcher();
            let slots = self.queue.lock().slots.clone();
            slots.iter().for_each(|slot| self.check_slot(slot));
            self.note_overdue_calls();
            self.queue.wake_for_results();
            self.note_stuck_names(&slots);
            if self.abandoned.len() < MOST_ABANDONED
                && let Err(error) = self.start_missing_loops()
            {
                tracing::warn!(%error, "cannot replace a part of the worker; trying again");
            }
            self.queue.lock().lacks_slots = self.abandoned.len() >= MOST_ABANDONED;
        }
    }

    fn start_missing_loops(&mut self) -> Result<(), Error> {
        let parts = || (self.pool.clone(), self.registry.clone(), self.queue.clone());
        let wants_spare = !self.queue.lock().stuck_names.is_empty();
        for (is_spare, wanted) in [(false, self.slots), (true, wants_spare.into())] {
            let slots = self.queue.lock().slots.clone();
            for _ in slots
                .iter()
                .filter(|slot| slot.is_spare == is_spare)
                .count()..wanted
            {
                let ((pool, registry, queue), activity) = (parts(), Activity::of_slot(is_spare));
                self.spawn(
                    &activity,
                    slot::run(pool, registry, queue, activity.clone()),
                )?;
                self.queue.lock().slots.push(activity);
            }
        }
        if self.dispatcher.is_none() {
            let ((pool, registry, queue), activity) = (parts(), Activity::new());
            let dispatcher = dispatch::run(pool, registry, queue, self.slots, activity.clone());
            self.spawn(&activity, dispatcher)?;
            self.dispatcher = Some(activity);
        }
        Ok(())
    }

    fn spawn(
        &self,
        activity: &Arc<Activity>,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        let activity = activity.clone();
        self.queue
            .spawn(async move { or(work, activity.abandoned()).await })
    }

    /// Whether this is a wait for the database that has lasted too long.
    fn is_silent(&self, (wait, since): (Wait, Instant)) -> bool {
        let limit = match wait {
            Wait::Statement | Wait::SharedRecord => STATEMENT_LIMIT,
            Wait::Pool if self.registry.runtime.is_async() => ASYNC_POOL_LIMIT,
            Wait::Pool => BLOCKING_POOL_LIMIT,
            _ => return false,
        };
        since.elapsed() > limit
    }

    fn check_dispatcher(&mut self) {
        let wait = self
            .dispatcher
            .as_ref()
            .and_then(|activity| activity.lock().wait);
        if wait.is_some_and(|wait| self.is_silent(wait))
            && let Some(activity) = self.dispatcher.take()
        {
            tracing::warn!("the database gives the worker no answer; trying another connection");
            self.abandon(activity);
            if self.queue.note_outage() {
                self.queue.end();
            }
        }
    }

    fn check_slot(&mut self, slot: &Arc<Activity>) {
        let mut doing = slot.lock();
        let Some((wait, since)) = doing.wait else {
            return;
        };
        let handler = doing.work.as_ref().map(|work| work.job.handler_name());
        let timeout = handler.and_then(|name| Some(self.registry.handlers.get(name)?.timeout));
        // An async handler is cancelled at its timeout by its own slot.
        let timeout = timeout.filter(|_| !self.registry.runtime.is_async());
        let is_past =
            |grace| timeout.is_some_and(|limit| since.elapsed() > limit.saturating_add(grace));
        let verdict = match wait {
            Wait::SharedRecord if !self.is_silent((wait, since)) => {
                if since.elapsed() > SLOW
                    && let Some(work) = doing.work.as_mut().filter(|work| !work.replies.is_empty())
                {
                    let replies = std::mem::take(&mut work.replies);
                    drop(doing);
                    self.queue.end_recording(&replies, false);
                }
                return;
            }
            Wait::Pool | Wait::Statement | Wait::SharedRecord if self.is_silent((wait, since)) => {
                Verdict::NoFault
            }
            Wait::EndedTransaction => match &doing.work {
                Some(work) if work.outages == self.queue.lock().outages => {
                    Verdict::Failed(IDLED.into())
                }
                // After an outage, it is the link that has idled, and not the handler.
                _ => Verdict::NoFault,
            },
            Wait::Transaction | Wait::IdleTransaction if is_past(Duration::ZERO) => {
                timed_out(timeout)
            }
            Wait::Middleware if is_past(MIDDLEWARE_GRACE) => timed_out(timeout),
            Wait::LostTransaction if is_past(Duration::ZERO) => Verdict::Unknown,
            Wait::Call if is_past(Duration::ZERO) => {
                // It may yet have its effect, so it keeps its claim, and only its slot is replaced.
                drop(doing);
                return self.abandon_slot(slot);
            }
            _ => return,
        };
        // Under the same lock as the decision, so that the slot cannot go on unaware.
        doing.is_abandoned = true;
        let work = doing.work.take();
        drop(doing);
        self.abandon_slot(slot);
        self.queue.lock().sessions_to_end.push(slot.tag);
        match work {
            Some(work) if !work.replies.is_empty() => {
                self.queue.end_recording(&work.replies, false)
            }
            // Its results have gone to other slots already.
            Some(_) if wait == Wait::SharedRecord => {}
            Some(work) => self.queue.end_work(work, Some(verdict)),
            None => {}
        }
    }

    fn abandon_slot(&mut self, slot: &Arc<Activity>) {
        tracing::warn!("a handler or its connection hangs; another takes its place");
        self.queue
            .lock()
            .slots
            .retain(|other| !Arc::ptr_eq(other, slot));
        self.abandon(slot.clone());
    }

    fn abandon(&mut self, activity: Arc<Activity>) {
        activity.abandon();
        self.abandoned.push(activity);
    }

    fn note_stuck_names(&self, slots: &[Arc<Activity>]) {
        let slow_name = |slot: &Arc<Activity>| {
            let doing = slot.lock();
            let work = doing
                .work
                .as_ref()
                .filter(|work| work.since.elapsed() > SLOW)?;
            Some(work.job.handler_name().to_owned())
        };
        let regular = slots.iter().filter(|slot| !slot.is_spare);
        match regular.map(slow_name).collect() {
            Some(names) if self.may_use_spare => self.queue.note_stuck(names),
            _ => self.queue.lock().stuck_names.clear(),
        }
    }

    fn note_overdue_calls(&self) {
        let overdue = self.abandoned.iter().filter_map(|activity| {
            let doing = activity.lock();
            let (_, since) = doing.wait.filter(|(wait, _)| *wait == Wait::Call)?;
            let name = doing.work.as_ref()?.job.handler_name().to_owned();
            Some(Overdue { name, since })
        });
        let overdue = overdue.collect();
        self.queue.lock().overdue = overdue;
    }
}

fn timed_out(limit: Option<Duration>) -> Verdict {
    let limit = limit.unwrap_or_default();
    Verdict::Failed(format!(
        "its transaction was ended at its timeout of {limit:?}"
    ))
}
