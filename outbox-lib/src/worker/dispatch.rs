//! The one thread of a worker that claims messages and keeps its claims alive.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use diesel::PgConnection;

use super::{Handlers, Pool, link, queue::Queue};
use crate::{
    Context, Error,
    inbox::{self, Names},
    pace::{self, Pace},
    saga, schema, sql,
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A process of another release may have stored its own timings, and then gone.
const STORE_PLANS_EVERY: Duration = Duration::from_secs(5);
const IDLE_POLL: Duration = Duration::from_millis(20);
const SLOW_SWEEP: Duration = Duration::from_millis(10);
/// A row that commits this long after it became ready is still found from the bookmark.
const BOOKMARK_MARGIN: Duration = Duration::from_millis(50);
const MAX_BATCH: usize = 256;
/// A batch is no more work than this, at the handlers' last pace.
const BATCH_TIME: Duration = Duration::from_millis(400);
/// How long other work pauses so that suspects run alone. A slow handler must not stop the rest.
const CLEARING_LIMIT: Duration = Duration::from_secs(2);

/// Names that are claimed together. A handler with a limit of its own is a group by itself.
struct Group {
    names: Names,
    limit: Option<usize>,
    /// Where the last batch began.
    bookmark: Option<DateTime<Utc>>,
    next_sweep: Instant,
}

impl Group {
    fn new(names: Names, limit: Option<usize>) -> Self {
        Self { names, limit, bookmark: None, next_sweep: Instant::now() }
    }

    fn room(&self, busy: usize) -> usize {
        self.limit.map_or(usize::MAX, |limit| limit.saturating_sub(busy))
    }

    /// Only a claim from the start of the index finds every late commit. An old snapshot makes
    /// that slow, and then most claims go on from the bookmark instead.
    fn claim(&mut self, conn: &mut PgConnection, most: usize) -> Result<Vec<Context>, Error> {
        let began = Instant::now();
        let since = self.bookmark.filter(|_| began < self.next_sweep).map(|time| time - BOOKMARK_MARGIN);
        let jobs = inbox::claim(conn, &self.names, most, false, since)?;
        if since.is_none() && began.elapsed() > SLOW_SWEEP {
            self.next_sweep = began + began.elapsed() * 10;
        }
        self.bookmark = jobs.first().and_then(|job| job.ready_at).or(self.bookmark);
        Ok(jobs)
    }
}

struct Dispatcher<'a> {
    queue: &'a Queue,
    names: Vec<String>,
    groups: Vec<Group>,
    sagas: &'a [Arc<saga::Code>],
    plans_stored_at: Instant,
    threads: usize,
    /// Set while suspects wait: when the pause for them began.
    clearing: Option<Instant>,
    last_claim: Instant,
    next_claim: Instant,
}

pub fn dispatch(pool: &Pool, queue: &Queue, handlers: &Handlers, sagas: &[Arc<saga::Code>], threads: usize) {
    let (limited, free): (Vec<_>, Vec<_>) = handlers.values().partition(|handler| handler.concurrency.is_some());
    let groups = limited
        .iter()
        .map(|handler| Group::new(Names::from_iter([*handler]), handler.concurrency))
        .chain((!free.is_empty()).then(|| Group::new(Names::from_iter(free), None)))
        .collect();
    let mut dispatcher = Dispatcher {
        queue,
        names: handlers.keys().cloned().collect(),
        groups,
        sagas,
        plans_stored_at: Instant::now(),
        threads,
        clearing: None,
        last_claim: Instant::now(),
        next_claim: Instant::now(),
    };
    while let Err(error) = link::connect(pool).and_then(|mut conn| dispatcher.serve(&mut conn)) {
        let is_stopping = queue.lock().stopping;
        if !is_stopping && let Ok(Some(too_new)) = link::connect(pool).and_then(|mut conn| schema::too_new(&mut conn)) {
            tracing::error!(error = %too_new, "the worker stops");
            queue.lock().stopped_by = Some(too_new.to_string());
            queue.stop();
        } else {
            tracing::warn!(%error, "the worker cannot use the database; trying again");
        }
        let mut state = queue.lock();
        state.outages += 1;
        if state.stopping && state.held.len() == state.waiting.len() {
            break;
        }
        drop(state);
        thread::sleep(Duration::from_millis(250));
    }
    queue.end();
}

impl Dispatcher<'_> {
    /// Returns `Ok` once the worker has stopped.
    fn serve(&mut self, conn: &mut PgConnection) -> Result<(), Error> {
        let calls = sql::Calls::new(conn)?;
        let mut next_heartbeat = Instant::now();
        let mut pace = Pace::new(IDLE_POLL);
        loop {
            if self.hand_back(conn, &calls)? {
                return Ok(());
            }
            if Instant::now() >= next_heartbeat {
                calls.run(conn, |conn| self.heartbeat(conn))?;
                next_heartbeat = Instant::now() + HEARTBEAT;
            }
            let found = self.claim(conn, &calls)?;
            self.queue.wait_for_progress(pace.after(found.into()));
            thread::sleep(self.next_claim.saturating_duration_since(Instant::now()));
        }
    }

    /// Returns whether the worker is stopping, and holds nothing more.
    fn hand_back(&self, conn: &mut PgConnection, calls: &sql::Calls) -> Result<bool, Error> {
        loop {
            let mut state = self.queue.lock();
            if state.stopping {
                state.hand_back(|_| true);
            }
            let Some((id, claim)) = state.unfinished.pop() else {
                return Ok(state.stopping && state.held.is_empty());
            };
            drop(state);
            // The delay keeps a database that is full or read-only for the handler from being hammered.
            let delay = Duration::from_millis(200);
            if let Err(error) = calls.run(conn, |conn| inbox::postpone(conn, id, &claim, delay)) {
                self.queue.lock().unfinished.push((id, claim));
                return Err(error);
            }
        }
    }

    fn heartbeat(&mut self, conn: &mut PgConnection) -> Result<(), Error> {
        self.queue.relieve();
        let (ids, claims): (Vec<_>, Vec<_>) =
            self.queue.lock().held.iter().map(|(id, held)| (*id, held.claim.clone())).unzip();
        if !ids.is_empty() {
            inbox::renew(conn, &ids, &claims)?;
        }
        if inbox::heartbeat(conn, &self.names)? {
            self.clearing.get_or_insert_with(Instant::now);
        }
        if self.plans_stored_at.elapsed() > STORE_PLANS_EVERY {
            self.plans_stored_at = Instant::now();
            for code in self.sagas {
                saga::store::store_plan(conn, &code.plan)?;
            }
        }
        Ok(())
    }

    /// Returns whether there is any work about.
    fn claim(&mut self, conn: &mut PgConnection, calls: &sql::Calls) -> Result<bool, Error> {
        let mut state = self.queue.lock();
        let finished = std::mem::take(&mut state.finished);
        let suspect_runs = state.held.values().any(|held| held.suspect);
        let pausing = self.clearing.is_some_and(|since| since.elapsed() < CLEARING_LIMIT);
        if state.stopping || !state.runs_low() || pausing && !state.held.is_empty() {
            state.finished = if state.runs_low() { 0 } else { finished };
            return Ok(finished > 0);
        }
        state.low_water = 0;
        let mut busy = vec![0; self.groups.len()];
        state.held.values().for_each(|held| busy[held.group] += 1);
        // Quick handlers earn bigger batches. Slow ones leave the rest to other processes.
        let spent = std::mem::replace(&mut self.last_claim, Instant::now()).elapsed();
        let earned = finished as f64 * BATCH_TIME.div_duration_f64(spent).min(2.0);
        let batch = self.threads.saturating_sub(state.held.len()).max(MAX_BATCH.min(earned as usize));
        drop(state);

        if self.clearing.is_some() && !suspect_runs && self.claim_suspect(conn, calls, &busy)? {
            return Ok(true);
        }
        let mut found = finished > 0;
        for (index, group) in self.groups.iter_mut().enumerate() {
            let room = group.room(busy[index]).min(batch);
            if room > 0 {
                let jobs = calls.run(conn, |conn| group.claim(conn, room))?;
                // Each row of a key is ready only once the last is done, so waiting would gather nothing.
                if jobs.len() < room && group.limit.is_none() && jobs.iter().all(|job| job.ordering_key().is_none()) {
                    self.next_claim = Instant::now() + pace::linger(jobs.len());
                }
                // Under a backlog, the next claim is made while the handlers still have work.
                if jobs.len() == MAX_BATCH {
                    self.queue.lock().low_water = MAX_BATCH / 3;
                }
                found |= !jobs.is_empty();
                self.queue.push(index, jobs);
            }
        }
        Ok(found)
    }

    /// Returns whether there was one. If not, the pause for suspects is over.
    fn claim_suspect(&mut self, conn: &mut PgConnection, calls: &sql::Calls, busy: &[usize]) -> Result<bool, Error> {
        for (index, group) in self.groups.iter().enumerate().filter(|(index, group)| group.room(busy[*index]) > 0) {
            let suspect = calls.run(conn, |conn| inbox::claim(conn, &group.names, 0, true, None))?;
            if !suspect.is_empty() {
                self.queue.push(index, suspect);
                self.clearing = Some(Instant::now());
                return Ok(true);
            }
        }
        self.clearing = None;
        Ok(false)
    }
}
