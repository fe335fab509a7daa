//! The claimed messages of one process, shared by its dispatcher and its handler threads.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::Context;

/// Taking a connection from the pool costs a round trip, so a thread keeps its own over a short gap.
const SOON: Duration = Duration::from_millis(10);

/// After this long, a message that is not begun goes to other processes, and those of a shared
/// transaction go to other threads. The database has ended that transaction by then.
const PATIENCE: Duration = Duration::from_secs(1);

pub type Job = Arc<Context>;

/// A claim that this process must renew.
pub struct Held {
    pub claim: String,
    pub group: usize,
    pub suspect: bool,
    /// It is a suspect, or a shared transaction has left it out.
    alone: bool,
    since: Instant,
}

#[derive(Default)]
pub struct State {
    pub waiting: VecDeque<Job>,
    /// The messages of each shared transaction, and when it began.
    shared: Vec<(Arc<[Job]>, Instant)>,
    /// Waiting and running messages, by inbox id.
    pub held: HashMap<i64, Held>,
    /// Claims to hand back, at no cost, once the database is in reach.
    pub unfinished: Vec<(i64, String)>,
    /// How many messages ended since the dispatcher last looked.
    pub finished: usize,
    /// The dispatcher claims more when no more than this many wait.
    pub low_water: usize,
    /// Rises whenever the dispatcher finds the database out of reach.
    pub outages: u64,
    pub stopping: bool,
    /// Why the worker is stopping, if nobody asked it to.
    pub stopped_by: Option<String>,
    ended: bool,
}

impl State {
    /// Gives up the waiting messages that `chosen` picks, at no cost to them.
    pub fn hand_back(&mut self, chosen: impl Fn(&Held) -> bool) {
        let Self { waiting, held, unfinished, .. } = self;
        waiting.retain(|job| {
            let goes = held.get(&job.id).is_none_or(&chosen);
            if goes {
                held.remove(&job.id);
                unfinished.push((job.id, job.claim.clone()));
            }
            !goes
        });
    }

    pub fn runs_low(&self) -> bool {
        self.waiting.len() <= self.low_water
    }
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    for_handlers: Condvar,
    for_dispatcher: Condvar,
}

impl Queue {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, group: usize, jobs: Vec<Context>) {
        let mut state = self.lock();
        for job in jobs {
            state.held.insert(
                job.id,
                Held {
                    claim: job.claim.clone(),
                    group,
                    suspect: job.suspect,
                    alone: job.suspect,
                    since: Instant::now(),
                },
            );
            state.waiting.push_back(job.into());
            self.for_handlers.notify_one();
        }
    }

    /// The next message, or `None` once the worker stops. Calls `before_waiting` if none comes soon.
    pub fn pop(&self, before_waiting: impl FnOnce()) -> Option<Job> {
        let idle = |state: &mut State| state.waiting.is_empty() && !state.stopping;
        let (mut state, _) =
            self.for_handlers.wait_timeout_while(self.lock(), SOON, idle).unwrap_or_else(PoisonError::into_inner);
        if idle(&mut state) {
            drop(state);
            before_waiting();
            state = self.for_handlers.wait_while(self.lock(), idle).unwrap_or_else(PoisonError::into_inner);
        }
        if state.stopping { None } else { state.waiting.pop_front() }
    }

    /// `first`, and the waiting messages that may share its transaction. If there are any, call
    /// [`end_sharing`](Self::end_sharing) afterwards.
    pub fn gather(&self, first: &Job) -> Option<Arc<[Job]>> {
        let State { waiting, held, shared, .. } = &mut *self.lock();
        let may_share = |job: &Job| job.name == first.name && held.get(&job.id).is_some_and(|held| !held.alone);
        if !may_share(first) || !waiting.iter().any(may_share) {
            return None;
        }
        let alike: VecDeque<_>;
        (alike, *waiting) = waiting.drain(..).partition(may_share);
        let jobs = Arc::<[Job]>::from_iter(std::iter::once(first.clone()).chain(alike));
        shared.push((jobs.clone(), Instant::now()));
        Some(jobs)
    }

    /// Those that are not `done` each get a transaction of their own, on any thread. Only the first call counts.
    pub fn end_sharing(&self, jobs: &Arc<[Job]>, done: &[i64]) {
        if self.lock().shared.extract_if(.., |(other, _)| Arc::ptr_eq(other, jobs)).count() == 0 {
            return;
        }
        for job in jobs.iter() {
            if done.contains(&job.id) {
                self.finish(job, false);
            } else {
                let mut state = self.lock();
                state.held.entry(job.id).and_modify(|held| held.alone = true);
                state.waiting.push_back(job.clone());
                self.for_handlers.notify_one();
            }
        }
    }

    /// Frees the messages that a slow one holds up.
    pub fn relieve(&self) {
        let mut state = self.lock();
        state.hand_back(|held| !held.alone && held.since.elapsed() > PATIENCE);
        let shared = state.shared.clone();
        drop(state);
        shared.iter().filter(|(_, since)| since.elapsed() > PATIENCE).for_each(|(jobs, _)| self.end_sharing(jobs, &[]));
    }

    /// Stops renewing a claim.
    pub fn finish(&self, job: &Context, hand_back: bool) {
        let mut state = self.lock();
        // The row may have been claimed again meanwhile.
        if state.held.get(&job.id).is_some_and(|held| held.claim == job.claim) {
            state.held.remove(&job.id);
        }
        if hand_back {
            state.unfinished.push((job.id, job.claim.clone()));
        }
        state.finished += 1;
        if state.runs_low() {
            self.for_dispatcher.notify_all();
        }
    }

    /// Waits until the handlers run low, or for `limit`.
    pub fn wait_for_progress(&self, limit: Duration) {
        let busy = |state: &mut State| state.finished == 0 || !state.runs_low();
        drop(self.for_dispatcher.wait_timeout_while(self.lock(), limit, busy));
    }

    pub fn stop(&self) {
        self.lock().stopping = true;
        self.for_handlers.notify_all();
    }

    pub fn end(&self) {
        self.lock().ended = true;
        self.for_dispatcher.notify_all();
    }

    pub fn wait_until_ended(&self, limit: Duration) -> bool {
        let waited = self.for_dispatcher.wait_timeout_while(self.lock(), limit, |state| !state.ended);
        waited.is_ok_and(|(state, _)| state.ended)
    }
}
