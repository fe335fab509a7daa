//! The claimed messages of one process, shared by its dispatcher and its slots.

mod stopping;

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use event_listener::Event;
use outbox_core::{
    inbox::{Claimed, TransactionTag},
    policy::claim::Load,
};

use super::{activity::Activity, attempt::CallResult};
use crate::{Context, Error, drivers::runtime::Runtime, handler::erased::Reply};

/// After this long, a message that has not begun goes to other processes, and those of a shared
/// transaction go to other slots. The database has ended that transaction by then.
const PATIENCE: Duration = Duration::from_secs(1);

pub type Job = Arc<Context>;

/// What a slot does next.
pub enum Task {
    Handle(Job),
    /// Record the result of an async external handler.
    Record(Job, CallResult),
    Exit,
}

/// A claim that this process must renew.
pub struct Held {
    pub job: Job,
    /// The index of the dispatcher's group that claimed it.
    pub group: usize,
    /// It is a suspect, or a shared transaction has left it out.
    runs_alone: bool,
    since: Instant,
}

/// What a message that is handed back has done.
pub enum Verdict {
    NoFault,
    /// It uses an attempt.
    Failed(String),
    /// Its handler's writes may have committed, so it must not run again.
    Unknown,
}

/// A blocking external handler that has run past its timeout.
#[derive(Clone)]
pub struct Overdue {
    pub name: String,
    pub since: Instant,
}

#[derive(Default)]
pub struct State {
    waiting: VecDeque<Job>,
    /// How many async external handlers are running outside any slot.
    calls: usize,
    results: VecDeque<(Job, CallResult)>,
    /// The messages of each shared transaction, and when it began.
    shared: Vec<(Arc<[Job]>, Instant)>,
    /// Every message from its claim to its end, by inbox id.
    pub held: HashMap<i64, Held>,
    /// Claims to hand back once the database is in reach.
    pub to_hand_back: Vec<(Job, Verdict)>,
    /// The transactions of abandoned slots, which may hold locks.
    pub sessions_to_end: Vec<TransactionTag>,
    /// See [`Load`] for these two.
    pub finished: usize,
    pub has_backlog: bool,
    /// Rises whenever the dispatcher finds the database out of reach.
    pub outages: u64,
    pub last_heartbeat: Option<Instant>,
    /// From the first to the last of the tries in a row that got no connection.
    pub starved: Option<Range<Instant>>,
    pub is_stopping: bool,
    pub is_outdated: bool,
    pub slots: Vec<Arc<Activity>>,
    /// The names whose slow handlers have every slot. Empty while any slot is free, or quick.
    pub stuck_names: Vec<String>,
    pub overdue: Vec<Overdue>,
    /// So many threads hang that no more are replaced.
    pub lacks_slots: bool,
    is_cancelled: bool,
    has_ended: bool,
    /// Why the worker has stopped, if nobody asked it to.
    error: Option<Error>,
}

impl State {
    /// Gives up the waiting messages that `chosen` picks, at no cost to them.
    pub fn hand_back(&mut self, chosen: impl Fn(&Held) -> bool) {
        let Self {
            waiting,
            held,
            to_hand_back,
            ..
        } = self;
        waiting.retain(|job| {
            let goes = held.get(&job.0.id).is_none_or(&chosen);
            if goes {
                held.remove(&job.0.id);
                to_hand_back.push((job.clone(), Verdict::NoFault));
            }
            !goes
        });
    }

    /// The dispatcher fills in the rest.
    pub fn load(&self) -> Load {
        let outside_slots =
            self.waiting.len() + self.calls + self.results.len() + self.overdue.len();
        Load {
            waiting: self.waiting.len(),
            running: self.held.len().saturating_sub(outside_slots),
            finished: self.finished,
            has_backlog: self.has_backlog,
            ..Load::default()
        }
    }

    /// Whether no message has begun and not ended.
    pub fn is_idle(&self) -> bool {
        self.held.len() <= self.waiting.len()
    }

    /// Results come first, so that the outside world's work is soon safe.
    fn next_task(&mut self) -> Option<Task> {
        self.stuck_names.clear();
        if let Some((job, result)) = self.results.pop_front() {
            Some(Task::Record(job, result))
        } else if self.is_stopping {
            (self.calls == 0).then_some(Task::Exit)
        } else {
            self.waiting.pop_front().map(Task::Handle)
        }
    }

    fn next_spare_task(&mut self) -> Option<Task> {
        if self.is_stopping {
            return Some(Task::Exit);
        } else if self.stuck_names.is_empty() {
            return None;
        } else if let Some((job, result)) = self.results.pop_front() {
            return Some(Task::Record(job, result));
        }
        let is_free = |job: &Job| {
            !self
                .stuck_names
                .iter()
                .any(|name| name == job.handler_name())
        };
        let index = self.waiting.iter().position(is_free)?;
        self.waiting.remove(index).map(Task::Handle)
    }
}

pub struct Queue {
    pub runtime: Runtime,
    state: Mutex<State>,
    for_slots: Event,
    for_spare: Event,
    for_dispatcher: Event,
    on_stop_or_end: Event,
}

impl Queue {
    pub fn new(runtime: Runtime) -> Self {
        Self {
            runtime,
            state: Mutex::default(),
            for_slots: Event::new(),
            for_spare: Event::new(),
            for_dispatcher: Event::new(),
            on_stop_or_end: Event::new(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until `ready` gives a value, or for `limit`. With no limit, it works on any executor.
    async fn wait<T>(
        &self,
        event: &Event,
        limit: Option<Duration>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let began = Instant::now();
        loop {
            // It listens before it lets go of the lock, so no change can slip in between.
            let listener = {
                let mut state = self.lock();
                match ready(&mut state) {
                    Some(value) => return Some(value),
                    None => event.listen(),
                }
            };
            match limit.map(|limit| limit.saturating_sub(began.elapsed())) {
                None => listener.await,
                Some(Duration::ZERO) => return None,
                Some(left) => self.runtime.wait(listener, left).await,
            }
        }
    }

    pub fn push(&self, group: usize, claimed: Vec<Claimed>) {
        let count = claimed.len();
        let mut state = self.lock();
        for claimed in claimed {
            let (id, runs_alone) = (claimed.id, claimed.suspect);
            let job = Arc::new(Context::new(claimed));
            state.held.insert(
                id,
                Held {
                    job: job.clone(),
                    group,
                    runs_alone,
                    since: Instant::now(),
                },
            );
            if job.0.next_start_in.is_some() {
                // A rate counts claims. Behind a backlog, such messages would bunch up.
                state.waiting.push_front(job);
            } else {
                state.waiting.push_back(job);
            }
        }
        let wakes_spare = !state.stuck_names.is_empty();
        drop(state);
        self.for_slots.notify_additional(count);
        if wakes_spare {
            self.for_spare.notify(1);
        }
    }

    /// Takes a message that `job`'s transaction has claimed.
    pub fn push_after(&self, job: &Job, next: Claimed) {
        let group = self.lock().held.get(&job.0.id).map(|held| held.group);
        // Otherwise the slot has been abandoned, and the claim runs out.
        if let Some(group) = group {
            self.push(group, vec![next]);
        }
    }

    /// Every slot has a slow handler. Waiting messages of those names go to other processes.
    pub fn note_stuck(&self, names: Vec<String>) {
        let mut state = self.lock();
        state.hand_back(|held| {
            !held.job.0.suspect && names.iter().any(|name| name == held.job.handler_name())
        });
        state.stuck_names = names;
        self.for_spare.notify(1);
    }

    /// A slot's next task, or `None` if none comes within `limit`.
    pub async fn pop(&self, is_spare: bool, limit: Option<Duration>) -> Option<Task> {
        if is_spare {
            return self
                .wait(&self.for_spare, limit, State::next_spare_task)
                .await;
        }
        self.wait(&self.for_slots, limit, State::next_task).await
    }

    pub fn has_tasks(&self) -> bool {
        let state = self.lock();
        !state.waiting.is_empty() || !state.results.is_empty()
    }

    /// `first`, and the waiting messages that may share its transaction. If there are any, call
    /// [`end_sharing`](Self::end_sharing) afterwards.
    pub fn gather(&self, first: &Job) -> Option<Arc<[Job]>> {
        let State {
            waiting,
            held,
            shared,
            ..
        } = &mut *self.lock();
        let may_share = |job: &Job| {
            job.handler_name() == first.handler_name()
                && held.get(&job.0.id).is_some_and(|held| !held.runs_alone)
        };
        if !may_share(first) || !waiting.iter().any(may_share) {
            return None;
        }
        let alike: VecDeque<_>;
        (alike, *waiting) = waiting.drain(..).partition(may_share);
        let jobs = Arc::<[Job]>::from_iter(std::iter::once(first.clone()).chain(alike));
        shared.push((jobs.clone(), Instant::now()));
        Some(jobs)
    }

    /// Those that are not `done` each get a transaction of their own, in any slot. Only the first
    /// call counts.
    pub fn end_sharing(&self, jobs: &Arc<[Job]>, done: &[i64]) {
        if self
            .lock()
            .shared
            .extract_if(.., |(other, _)| Arc::ptr_eq(other, jobs))
            .count()
            == 0
        {
            return;
        }
        for job in jobs.iter() {
            if done.contains(&job.0.id) {
                self.finish(job, false);
                continue;
            }
            let mut state = self.lock();
            state
                .held
                .entry(job.0.id)
                .and_modify(|held| held.runs_alone = true);
            state.waiting.push_back(job.clone());
            self.for_slots.notify_additional(1);
        }
    }

    /// Frees the messages that a slow one holds up.
    pub fn relieve(&self) {
        let mut state = self.lock();
        state.hand_back(|held| !held.runs_alone && held.since.elapsed() > PATIENCE);
        if state.held.is_empty() {
            // Another process has taken the messages that got no connection here.
            state
                .starved
                .take_if(|times| times.end.elapsed() > PATIENCE);
        }
        let shared = state.shared.clone();
        drop(state);
        for (jobs, _) in shared
            .iter()
            .filter(|(_, since)| since.elapsed() > PATIENCE)
        {
            self.end_sharing(jobs, &[]);
        }
    }

    /// A message leaves its slot, for an async external handler.
    pub fn begin_call(&self) {
        let mut state = self.lock();
        state.calls += 1;
        self.note_progress(state);
    }

    /// With no result, the call never began.
    pub fn end_call(&self, result: Option<(Job, CallResult)>) {
        let mut state = self.lock();
        state.calls -= 1;
        state.results.extend(result);
        // After the last call of a stopping worker, every slot can exit.
        self.for_slots
            .notify_additional(if state.is_stopping { usize::MAX } else { 1 });
    }

    /// For the result of an external handler whose slot was abandoned while it recorded that.
    pub fn record_again(&self, job: Job, reply: Reply) {
        self.lock().results.push_back((job, Ok(reply)));
        self.for_slots.notify_additional(1);
    }

    /// For the message of an abandoned slot.
    pub fn give_up(&self, job: &Job, verdict: Verdict) {
        self.lock().to_hand_back.push((job.clone(), verdict));
        self.finish(job, false);
    }

    /// The dispatcher has lost the database. Returns whether the worker can end without it.
    pub fn note_outage(&self) -> bool {
        let mut state = self.lock();
        state.outages += 1;
        state.is_stopping && state.is_idle()
    }

    /// Stops renewing a claim.
    pub fn finish(&self, job: &Job, hand_back: bool) {
        let mut state = self.lock();
        // The row may have been claimed again meanwhile.
        if state
            .held
            .get(&job.0.id)
            .is_some_and(|held| Arc::ptr_eq(&held.job, job))
        {
            state.held.remove(&job.0.id);
        }
        if hand_back {
            state.to_hand_back.push((job.clone(), Verdict::NoFault));
        }
        self.note_progress(state);
    }

    fn note_progress(&self, mut state: MutexGuard<'_, State>) {
        state.finished += 1;
        let runs_low = state.load().runs_low();
        drop(state);
        if runs_low {
            self.for_dispatcher.notify(1);
        }
    }

    /// Waits until the slots run low, or for `limit`.
    pub async fn wait_for_progress(&self, limit: Duration) {
        let has_progress =
            |state: &mut State| (state.finished > 0 && state.load().runs_low()).then_some(());
        self.wait(&self.for_dispatcher, Some(limit), has_progress)
            .await;
    }
}
