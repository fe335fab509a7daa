//! External handlers' calls, and their results until those are recorded.
//!
//! One slot records at a time, and takes every success that waits. So a lone result is recorded at
//! once, and under load the results that gather during one commit share the next.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Job, PATIENCE, Queue, Task};
use crate::{handler::erased::Reply, worker::attempt::CallResult};

/// A slot that has been recording for this long no longer keeps others from it.
const SLOW_RECORDING: Duration = Duration::from_millis(100);
/// Replies are recorded together up to about this size.
const MOST_SHARED_BYTES: usize = 1 << 20;

pub type Replies = Arc<[(Job, Reply)]>;

#[derive(Default)]
pub struct Results {
    shared: VecDeque<(Job, Reply)>,
    alone: VecDeque<(Job, CallResult)>,
    recording_since: Option<Instant>,
    /// How many messages are being recorded together, beyond one for each slot that does so.
    extra_in_slots: usize,
}

impl Results {
    /// How many messages have a result, and no slot to themselves.
    pub fn count(&self) -> usize {
        self.shared.len() + self.alone.len() + self.extra_in_slots
    }

    pub fn has_task(&self) -> bool {
        !self.alone.is_empty() || !self.shared.is_empty()
    }

    fn add(&mut self, job: Job, result: CallResult) {
        match result {
            Ok(reply) => self.shared.push_back((job, reply)),
            failed => self.alone.push_back((job, failed)),
        }
    }

    fn may_record(&self) -> bool {
        let since = self.recording_since;
        since.is_none_or(|since| since.elapsed() > SLOW_RECORDING)
    }

    /// A slot that `is_stopping` leaves nothing to the one that is recording, which may exit too.
    pub fn next_task(&mut self, is_stopping: bool) -> Option<Task> {
        if let Some((job, result)) = self.alone.pop_front() {
            return Some(Task::RecordAlone(job, result));
        } else if self.shared.is_empty() || !is_stopping && !self.may_record() {
            return None;
        }
        let mut bytes = 0;
        let fitting = self.shared.iter().take_while(|(_, reply)| {
            let has_room = bytes < MOST_SHARED_BYTES;
            bytes += reply.as_ref().map_or(0, Vec::len);
            has_room
        });
        let count = fitting.count();
        self.recording_since = Some(Instant::now());
        self.extra_in_slots += count - 1;
        Some(Task::RecordTogether(self.shared.drain(..count).collect()))
    }
}

impl Queue {
    /// Whether an external handler may run with no further look at the database. A claim that is
    /// this new cannot have run out.
    pub fn may_call_at_once(&self, job: &Job) -> bool {
        self.lock().held.get(&job.0.id).is_some_and(|held| {
            (job.0.awaited.is_none() || held.is_open) && held.asked_at.elapsed() < PATIENCE
        })
    }

    /// A message leaves its slot, for an async external handler.
    pub fn begin_call(&self) {
        let mut state = self.lock();
        state.calls += 1;
        self.note_progress(state, 1);
    }

    /// With no result, the call never began.
    pub fn end_call(&self, result: Option<(Job, CallResult)>) {
        let mut state = self.lock();
        state.calls -= 1;
        let needs_slot = state.results.may_record() || !matches!(result, Some((_, Ok(_))));
        if let Some((job, result)) = result {
            state.results.add(job, result);
        }
        if state.is_stopping {
            // After the last call of a stopping worker, every slot can exit.
            self.for_slots.notify(usize::MAX);
        } else if needs_slot {
            self.for_slots.notify(1);
        }
    }

    /// For a blocking handler, whose own slot looks for work next.
    pub fn add_result(&self, job: Job, result: CallResult) {
        self.lock().results.add(job, result);
    }

    /// Ends a [`Task::RecordTogether`]. If that has failed, each result is recorded alone.
    pub fn end_recording(&self, replies: &Replies, is_recorded: bool) {
        let mut state = self.lock();
        state.results.recording_since = None;
        state.results.extra_in_slots -= replies.len() - 1;
        if is_recorded {
            state.starved = None;
            replies.iter().for_each(|(job, _)| state.forget(job));
            return self.note_progress(state, replies.len());
        }
        let again = replies
            .iter()
            .map(|(job, reply)| (job.clone(), Ok(reply.clone())));
        state.results.alone.extend(again);
        self.for_slots.notify_additional(replies.len());
    }

    /// Results may be waiting behind a slow slot, while the others sleep.
    pub fn wake_for_results(&self) {
        if self.lock().results.has_task() {
            self.for_slots.notify(1);
            self.for_spare.notify(1);
        }
    }
}
