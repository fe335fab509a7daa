//! The messages of one batch handler, from their claim to their end.
//!
//! A batch that fails is split in two, and each half is tried again. That goes on until the message
//! at fault is alone. Only a message that fails alone uses an attempt.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use outbox_core::{context, inbox::Claimed, policy::claim::MAX_BATCH};

use super::Job;

/// The next batch is claimed ahead only if the last one was this quick.
const QUICK: Duration = Duration::from_millis(400);

/// Messages that share a transaction.
#[derive(Clone)]
pub struct Batch {
    pub name: String,
    /// Those that have claims, and then their followers. See `sql/batches.sql`.
    pub jobs: Vec<Job>,
    /// How many followers it may take.
    pub room: usize,
    /// It is half of a batch that has failed.
    pub is_retry: bool,
    since: Instant,
}

impl Batch {
    pub fn claimed(&self) -> impl Iterator<Item = &Job> {
        self.jobs.iter().filter(|job| !job.0.is_follower())
    }
}

/// What the messages of one batch have in common.
#[derive(Clone, Copy)]
pub enum Alike {
    Context,
    /// Middleware sees only a batch's first message. So what it reads there must hold for all.
    SenderAndHeaders,
}

impl Alike {
    /// Messages may share a batch if this is equal.
    pub fn key(self, job: &Claimed) -> String {
        const OWN_HEADERS: [&str; 3] = ["outbox-ordering-key", "traceparent", "tracestate"];
        const OWN_PROPERTIES: [&str; 2] = ["timestamp", "correlation_id"];
        if job.suspect || job.awaited.is_some() {
            return job.id.to_string();
        }
        let headers = job
            .headers
            .iter()
            .filter_map(|all| all.as_object())
            .flatten();
        match self {
            Self::Context if context::headers_of(job).is_none() => String::new(),
            Self::Context => {
                let shared = headers.filter(|(name, _)| context::includes(job, name));
                format!("{:?}", Vec::from_iter(shared))
            }
            Self::SenderAndHeaders => {
                let shared = headers.filter(|(name, _)| {
                    !OWN_HEADERS.contains(&name.as_str()) || context::includes(job, name)
                });
                let properties = job
                    .properties
                    .iter()
                    .filter_map(|all| all.as_object())
                    .flatten();
                let properties =
                    properties.filter(|(name, _)| !OWN_PROPERTIES.contains(&name.as_str()));
                let origin = (&job.sender, &job.message_name, &job.content_type);
                format!("{:?}", (origin, Vec::from_iter(shared.chain(properties))))
            }
        }
    }
}

pub struct Lane {
    size: usize,
    /// Less than `size` while messages have too little in common to fill batches.
    claim_size: usize,
    /// How many batches may run at once.
    concurrency: usize,
    alike: Alike,
    waiting: VecDeque<Batch>,
    pub running: usize,
    /// How many claimed messages those have.
    pub running_jobs: usize,
    /// How many followers the next batch may take. It doubles with each success, from none.
    ///
    /// A follower that kills the process is not made a suspect. With this slow start, each new
    /// process gets at least halfway to it, so it soon has a claim of its own.
    followers: usize,
    was_full: bool,
    was_quick: bool,
}

impl Lane {
    pub fn new(size: usize, concurrency: usize, alike: Alike) -> Self {
        Self {
            size,
            claim_size: size.min(MAX_BATCH),
            concurrency,
            alike,
            waiting: VecDeque::new(),
            running: 0,
            running_jobs: 0,
            followers: 0,
            was_full: false,
            was_quick: false,
        }
    }

    pub fn waiting_jobs(&self) -> usize {
        self.waiting.iter().map(|batch| batch.jobs.len()).sum()
    }

    /// How many messages to claim now. Under a backlog, that is while the last batch still runs.
    pub fn room(&self) -> usize {
        let is_due = self.running < self.concurrency || self.was_full && self.was_quick;
        if is_due && self.waiting.is_empty() {
            self.claim_size
        } else {
            0
        }
    }

    /// Returns how many slots it can use now.
    pub fn push(&mut self, jobs: Vec<Job>) -> usize {
        let count = jobs.len();
        self.was_full = count == self.claim_size;
        let mut places = HashMap::new();
        for job in jobs {
            let place = *places
                .entry(self.alike.key(&job.0))
                .or_insert(self.waiting.len());
            match self.waiting.get_mut(place) {
                Some(batch) => batch.jobs.push(job),
                None => self.waiting.push_back(Batch {
                    name: job.handler_name().into(),
                    jobs: vec![job],
                    room: 0,
                    is_retry: false,
                    since: Instant::now(),
                }),
            }
        }
        // Each batch is a transaction, and a claim should bring no more of those than any other does.
        if places.len() > 1 || self.was_full {
            self.claim_size = self.size.min(MAX_BATCH * count / places.len().max(1));
        }
        self.waiting.len().min(self.concurrency - self.running)
    }

    /// Since when its next batch has waited, if that may begin.
    pub fn ready_since(&self) -> Option<Instant> {
        let next = self
            .waiting
            .front()
            .filter(|_| self.running < self.concurrency);
        next.map(|batch| batch.since)
    }

    pub fn begin(&mut self) -> Option<Batch> {
        let mut batch = self.waiting.pop_front()?;
        self.running += 1;
        self.running_jobs += batch.jobs.len();
        let is_plain = |job: &Job| !job.0.suspect && job.0.awaited.is_none();
        if !batch.is_retry && batch.jobs.iter().all(is_plain) {
            batch.room = self
                .followers
                .min(self.size.saturating_sub(batch.jobs.len()));
        }
        batch.since = Instant::now();
        Some(batch)
    }

    /// If it `has_failed`, its halves come next. Its followers are found again later.
    pub fn end(&mut self, batch: &Batch, has_failed: bool) {
        let claimed = Vec::from_iter(batch.claimed().cloned());
        let followers = batch.jobs.len() - claimed.len();
        self.running -= 1;
        self.running_jobs -= claimed.len();
        self.was_quick = batch.since.elapsed() < QUICK;
        if !has_failed {
            self.followers = (2 * followers + 1).max(self.followers.min(claimed.len()));
            return;
        }
        self.followers = followers / 2;
        for half in claimed.chunks(claimed.len().div_ceil(2).max(1)).rev() {
            self.waiting.push_front(Batch {
                name: batch.name.clone(),
                jobs: half.into(),
                room: 0,
                is_retry: true,
                since: Instant::now(),
            });
        }
    }

    /// Keeps the waiting messages that `stays` picks. Another process would put the halves of a
    /// failed batch together again, so they stay unless this one `is_stopping`.
    pub fn retain(&mut self, is_stopping: bool, mut stays: impl FnMut(&Job) -> bool) {
        self.waiting.retain_mut(|batch| {
            if is_stopping || !batch.is_retry {
                batch.jobs.retain(&mut stays);
            }
            self.was_quick &= !batch.jobs.is_empty();
            !batch.jobs.is_empty()
        });
    }
}
