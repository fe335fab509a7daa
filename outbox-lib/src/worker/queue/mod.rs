//! The claimed messages of one process, shared by its dispatcher and its slots.

mod calls;
mod lane;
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

use self::calls::Results;
pub use self::{
    calls::Replies,
    lane::{Alike, Batch, Lane},
};
use super::{
    activity::{Activity, Work},
    attempt::CallResult,
};
use crate::{Context, Error, drivers::runtime::Runtime};

/// After this long, a message that has not begun goes to other processes, and those of a shared
/// transaction go to other slots. The database has ended that transaction by then.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_HANDED_BACK_TOGETHER: usize = 500;

pub type Job = Arc<Context>;

/// What a slot does next.
pub enum Task {
    Handle(Job),
    HandleBatch(Batch),
    /// Record what external handlers have returned.
    RecordTogether(Replies),
    RecordAlone(Job, CallResult),
    Exit,
}

/// A claim that this process must renew.
pub struct Held {
    pub job: Job,
    /// The index of the dispatcher's group that claimed it.
    pub group: usize,
    /// It is a suspect, or a shared transaction has left it out.
    runs_alone: bool,
    /// The barrier has recorded that its external handler is about to run.
    is_open: bool,
    since: Instant,
    /// Its claim is no older than this.
    asked_at: Instant,
}

/// What a message that is handed back has done.
#[derive(Clone)]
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
    results: Results,
    /// By the name of each batch handler. Its messages wait there, and not in `waiting`.
    pub lanes: HashMap<String, Lane>,
    /// Batches and other messages take turns.
    last_was_batch: bool,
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
        let mut stays = |job: &Job| {
            let goes = self.held.get(&job.0.id).is_none_or(&chosen);
            if goes {
                self.held.remove(&job.0.id);
                self.to_hand_back.push((job.clone(), Verdict::NoFault));
            }
            !goes
        };
        self.waiting.retain(&mut stays);
        for lane in self.lanes.values_mut() {
            lane.retain(self.is_stopping, &mut stays);
        }
    }

    /// One message, or many that are at no fault.
    pub fn next_to_hand_back(&mut self) -> Option<(Vec<Job>, Verdict)> {
        let (first, verdict) = self.to_hand_back.pop()?;
        let is_alike = |(_, other): &mut (Job, Verdict)| {
            matches!((&verdict, other), (Verdict::NoFault, Verdict::NoFault))
        };
        let others = std::iter::from_fn(|| self.to_hand_back.pop_if(is_alike));
        let others = others.take(MOST_HANDED_BACK_TOGETHER).map(|(job, _)| job);
        Some((std::iter::once(first).chain(others).collect(), verdict))
    }

    fn hold(&mut self, group: usize, claimed: Claimed, asked_at: Instant) -> Job {
        let job = Arc::new(Context::new(claimed));
        let held = Held {
            job: job.clone(),
            group,
            runs_alone: job.0.suspect,
            is_open: false,
            since: Instant::now(),
            asked_at,
        };
        self.held.insert(job.0.id, held);
        job
    }

    /// Stops renewing a claim.
    fn forget(&mut self, job: &Job) {
        // The row may have been claimed again meanwhile.
        let held = self.held.get(&job.0.id);
        if held.is_some_and(|held| Arc::ptr_eq(&held.job, job)) {
            self.held.remove(&job.0.id);
        }
    }

    fn not_begun(&self) -> usize {
        self.waiting.len() + self.lanes.values().map(Lane::waiting_jobs).sum::<usize>()
    }

    /// The dispatcher fills in the rest.
    pub fn load(&self) -> Load {
        let in_batches = self
            .lanes
            .values()
            .map(|lane| lane.running_jobs - lane.running);
        let with_no_slot_of_their_own = self.not_begun()
            + self.calls
            + self.results.count()
            + self.overdue.len()
            + in_batches.sum::<usize>();
        Load {
            waiting: self.waiting.len(),
            running: self.held.len().saturating_sub(with_no_slot_of_their_own),
            finished: self.finished,
            has_backlog: self.has_backlog,
            ..Load::default()
        }
    }

    /// Whether no message has begun and not ended.
    pub fn is_idle(&self) -> bool {
        self.held.len() <= self.not_begun()
    }

    /// Results come first, so that the outside world's work is soon safe.
    fn next_task(&mut self) -> Option<Task> {
        self.stuck_names.clear();
        if let Some(task) = self.results.next_task(self.is_stopping) {
            return Some(task);
        } else if self.is_stopping {
            return (self.calls == 0).then_some(Task::Exit);
        }
        let batch_may_go = !self.last_was_batch || self.waiting.is_empty();
        let batch = batch_may_go.then(|| self.next_batch()).flatten();
        self.last_was_batch = batch.is_some();
        batch.or_else(|| self.waiting.pop_front().map(Task::Handle))
    }

    /// The batch that has waited longest.
    fn next_batch(&mut self) -> Option<Task> {
        let lanes = self.lanes.iter_mut();
        let free = lanes.filter(|(name, _)| !self.stuck_names.contains(name));
        let ready = free.filter_map(|(_, lane)| Some((lane.ready_since()?, lane)));
        let (_, lane) = ready.min_by_key(|(since, _)| *since)?;
        lane.begin().map(Task::HandleBatch)
    }

    fn next_spare_task(&mut self) -> Option<Task> {
        if self.is_stopping {
            return self.results.next_task(true).or(Some(Task::Exit));
        } else if self.stuck_names.is_empty() {
            return None;
        } else if let Some(task) = self.results.next_task(false) {
            return Some(task);
        }
        let is_free = |job: &Job| {
            !self
                .stuck_names
                .iter()
                .any(|name| name == job.handler_name())
        };
        match self.waiting.iter().position(is_free) {
            Some(index) => self.waiting.remove(index).map(Task::Handle),
            None => self.next_batch(),
        }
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

    pub fn push(&self, group: usize, claimed: Vec<Claimed>, asked_at: Instant) {
        let (mut count, mut for_lane) = (claimed.len(), Vec::new());
        let mut state = self.lock();
        for claimed in claimed {
            let job = state.hold(group, claimed, asked_at);
            if state.lanes.contains_key(job.handler_name()) {
                for_lane.push(job);
            } else if job.0.next_start_in.is_some() {
                // A rate counts claims. Behind a backlog, such messages would bunch up.
                state.waiting.push_front(job);
            } else {
                state.waiting.push_back(job);
            }
        }
        // A batch handler is a group by itself.
        if let Some(lane) = for_lane
            .first()
            .and_then(|job| state.lanes.get_mut(job.handler_name()))
        {
            count = lane.push(for_lane);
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
            self.push(group, vec![next], Instant::now());
        }
    }

    /// The same, for a slot that handles it at once.
    pub fn hold_after(&self, job: &Job, next: Claimed) -> Job {
        let mut state = self.lock();
        let group = state.held.get(&job.0.id).map_or(0, |held| held.group);
        state.hold(group, next, Instant::now())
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
        !state.waiting.is_empty() || state.results.has_task()
    }

    /// `first`, and the waiting messages that are alike and may share its transaction. If there are
    /// any, call [`end_sharing`](Self::end_sharing) afterwards.
    pub fn gather(
        &self,
        first: &Job,
        most: usize,
        is_alike: impl Fn(&Job) -> bool,
    ) -> Option<Arc<[Job]>> {
        let State {
            waiting,
            held,
            shared,
            ..
        } = &mut *self.lock();
        let may_share = |job: &Job| {
            let held = held.get(&job.0.id);
            is_alike(job) && held.is_some_and(|held| !held.runs_alone && !held.is_open)
        };
        if !may_share(first) || !waiting.iter().any(may_share) {
            return None;
        }
        let alike: VecDeque<_>;
        let mut count = 1;
        (alike, *waiting) = waiting.drain(..).partition(|job| {
            let is_taken = count < most && may_share(job);
            count += usize::from(is_taken);
            is_taken
        });
        let jobs = Arc::<[Job]>::from_iter(std::iter::once(first.clone()).chain(alike));
        shared.push((jobs.clone(), Instant::now()));
        Some(jobs)
    }

    /// Those that are `opened` have their external handlers run next. Those that are not `done`
    /// either each get a transaction of their own, in any slot. Only the first call counts.
    pub fn end_sharing(&self, jobs: &Arc<[Job]>, done: &[i64], opened: &[i64]) {
        let mut state = self.lock();
        let is_these = |(other, _): &mut (Arc<[Job]>, _)| Arc::ptr_eq(other, jobs);
        if state.shared.extract_if(.., is_these).count() == 0 {
            return;
        }
        for job in jobs.iter() {
            if done.contains(&job.0.id) {
                state.forget(job);
                continue;
            }
            if let Some(held) = state.held.get_mut(&job.0.id) {
                held.is_open = opened.contains(&job.0.id);
                held.runs_alone = !held.is_open;
            }
            state.waiting.push_back(job.clone());
        }
        self.for_slots.notify_additional(jobs.len() - done.len());
        self.note_progress(state, done.len());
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
            self.end_sharing(jobs, &[], &[]);
        }
    }

    /// Ends a slot's work. With a verdict, its messages are handed back, or its batch is split.
    pub fn end_work(&self, work: Work, verdict: Option<Verdict>) {
        let mut state = self.lock();
        let jobs = work
            .batch
            .as_ref()
            .map_or(std::slice::from_ref(&work.job), |batch| &batch.jobs);
        let is_split = jobs.len() > 1 && matches!(verdict, Some(Verdict::Failed(_)));
        if let Some(batch) = &work.batch
            && let Some(lane) = state.lanes.get_mut(&batch.name)
        {
            lane.end(batch, is_split);
            if lane.ready_since().is_some() {
                self.for_slots.notify_additional(1);
            }
        }
        for job in jobs.iter().filter(|_| !is_split) {
            state.forget(job);
            // A follower has no claim to hand back.
            let is_needed =
                |verdict: &Verdict| !job.0.is_follower() || matches!(verdict, Verdict::Unknown);
            let verdict = verdict.clone().filter(is_needed);
            state
                .to_hand_back
                .extend(verdict.map(|verdict| (job.clone(), verdict)));
        }
        self.note_progress(state, 1);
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
        state.forget(job);
        if hand_back {
            state.to_hand_back.push((job.clone(), Verdict::NoFault));
        }
        self.note_progress(state, 1);
    }

    fn note_progress(&self, mut state: MutexGuard<'_, State>, finished: usize) {
        state.finished += finished;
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
