//! How a slot runs external handlers.
//!
//! They have no transaction of the user's. So what is recorded before and after their calls shares
//! transactions. Whatever goes wrong in a shared one, each message is then recorded alone.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use outbox_core::{Error, inbox};

use super::{Slot, handling};
use crate::worker::{
    activity::Wait,
    attempt::{CallResult, Handling},
    queue::{Job, Replies},
    sagas::moves,
};

/// Each takes an advisory lock, and by default PostgreSQL has room for 64 locks a transaction.
const MOST_OPENED_TOGETHER: usize = 50;

impl Slot<'_> {
    pub(super) async fn call(&mut self, handling: Handling<'_>, job: &Job) {
        let is_async = self.registry.runtime.is_async();
        if !self.queue.may_call_at_once(job) {
            let needs_barrier = |other: &Job| {
                let handler = self.registry.handlers.get(other.handler_name());
                other.0.awaited.is_some() && handler.is_some_and(|handler| handler.is_external())
            };
            if let Some(jobs) = self.queue.gather(job, MOST_OPENED_TOGETHER, needs_barrier) {
                return self.begin_together(&jobs).await;
            }
            match handling.begin_call(&mut self.session, is_async).await {
                Ok(true) => {}
                other => return self.finish(handling, other.map(drop)).await,
            }
        }
        if is_async {
            return self.spawn_call(job.clone());
        }
        self.session.release().await;
        // The database may have answered so late that the message has gone on without this thread.
        if self.session.activity.is_abandoned() {
            return;
        }
        let result = {
            let _waiting = self.session.activity.waiting(Wait::Call);
            handling.call().await
        };
        if self.session.activity.is_abandoned() || self.session.activity.is_spare {
            // This slot may not look for work again, and those of a stopping worker may have gone.
            return self.record_alone(job.clone(), result).await;
        }
        self.queue.add_result(job.clone(), result);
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

    /// Asks the barrier about all of them. Those that should run go back to the queue, for any slot.
    async fn begin_together(&mut self, jobs: &Arc<[Job]>) {
        // The queue looks after shared messages, so the watchdog need not.
        self.session.activity.lock().work = None;
        let (registry, session) = (self.registry, &mut self.session);
        let begin = async {
            let conn = session.begin().await?;
            let mut ready = Vec::new();
            for handling in jobs.iter().filter_map(|job| handling(registry, job)) {
                match handling.prepare_step(conn).await {
                    Ok(()) => ready.push(&handling.cx.0),
                    Err(Error::Decode { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            inbox::begin_calls(conn, &ready).await
        };
        let begun = begin.await;
        let begun = self.end_shared(begun).await.unwrap_or_default();
        self.queue
            .end_sharing(jobs, &begun.dealt_with, &begun.to_run);
    }

    pub(super) async fn record_together(&mut self, replies: Replies) {
        let Some((first, _)) = replies.first() else {
            return;
        };
        self.begin_work(first, |work| work.replies = replies.clone());
        let activity = self.session.activity.clone();
        let waiting = activity.waiting(Wait::SharedRecord);
        let completed = self.complete_together(&replies).await;
        let is_recorded = self.end_shared(completed).await.is_ok();
        drop(waiting);
        let work = activity.lock().work.take();
        // Otherwise the watchdog has given them to other slots.
        if work.is_some_and(|work| !work.replies.is_empty()) {
            self.queue.end_recording(&replies, is_recorded);
        }
    }

    async fn complete_together(&mut self, replies: &Replies) -> Result<(), Error> {
        let conn = self.session.begin().await?;
        let mut by_saga = HashMap::<_, (_, Vec<_>)>::new();
        for (job, reply) in replies.iter() {
            if let Some((saga, _)) = self.registry.own_steps.get(job.handler_name())
                && let Some(reply) = reply.as_deref()
            {
                let plan = (saga.name(), saga.code.plan.version);
                by_saga
                    .entry(plan)
                    .or_insert((saga, Vec::new()))
                    .1
                    .push((&job.0, reply));
            }
        }
        let mut done = HashSet::new();
        for (saga, replies) in by_saga.into_values() {
            done.extend(moves::apply_replies(conn, saga, &replies).await?);
        }
        let others = replies.iter().filter(|(job, _)| !done.contains(&job.0.id));
        let others = Vec::from_iter(others.map(|(job, reply)| (&job.0, reply.as_deref())));
        inbox::complete_calls(conn, &others).await
    }

    pub(super) async fn record_alone(&mut self, job: Job, result: CallResult) {
        if let Some(handling) = handling(self.registry, &job) {
            self.begin_work(&job, |work| {
                if let Ok(reply) = &result {
                    work.replies = [(job.clone(), reply.clone())].into();
                }
            });
            let recorded = handling.record_call(&mut self.session, result).await;
            self.finish(handling, recorded.map(drop)).await;
        }
    }

    /// A blocking slot gives its connection back before a call, so it begins no next transaction.
    async fn end_shared<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        let may_chain = self.registry.runtime.is_async();
        let ended = match result {
            Ok(value) => self.session.commit(may_chain).await.map(|()| value),
            failed => failed,
        };
        if ended.is_err() {
            self.session.release().await;
        }
        ended
    }
}
