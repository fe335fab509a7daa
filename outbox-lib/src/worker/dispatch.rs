//! The one loop of a worker that claims messages and keeps its claims alive.
//!
//! A claim is a token and an expiry on an inbox row. It is committed before the handler runs, and
//! renewed every second. If this process dies, its claims run out, and others take the messages.
//!
//! We do not know which message killed a dead process. So its messages become suspects, and each
//! is retried by itself: other work pauses until the slots are empty, and one suspect then starts.
//! Only a second death, under that suspect, counts as an attempt.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use outbox_core::{
    Error, ErrorClass,
    database::{Driver, ReadCommitted},
    inbox::{self, Claimed, Names, RetryPolicy, TransactionTag, Wanted},
    outbox,
    policy::{
        claim::{Calls, Load, MAX_BATCH},
        pace::{self, Pace},
        turns::{IDLE_POLL, Turns},
    },
    saga::store,
    schema,
};

use super::{
    activity::{Activity, Wait, Watched},
    attempt::{ENDED, count_attempt},
    queue::{Job, Lane, Queue, Verdict},
    rated::RatedNames,
    registry::Registry,
    session::IDLE_LIMIT,
};
use crate::{
    drivers::ConnectionPool,
    handler::erased::{self, Handler},
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A process of another release may have stored its own timings, and then gone.
const STORE_PLANS_EVERY: Duration = Duration::from_secs(5);
const JOIN_POLLERS_EVERY: Duration = Duration::from_secs(4);
const RECONNECT_AFTER: Duration = Duration::from_millis(250);
/// This keeps a database that is full or read-only for the handlers from being hammered.
const HAND_BACK_DELAY: Duration = Duration::from_millis(200);
/// A transaction that was idle for this long when it was last seen has been ended for that.
const NEARLY_IDLED_OUT: Duration = IDLE_LIMIT.saturating_sub(Duration::from_secs(5));
const SLOW_SWEEP: Duration = Duration::from_millis(10);
/// A row that commits this long after it became ready is still found from the bookmark.
const BOOKMARK_MARGIN: Duration = Duration::from_millis(50);
/// How long other work pauses so that suspects run alone. A slow handler must not stop the rest.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub async fn run(
    pool: Arc<dyn ConnectionPool>,
    registry: Arc<Registry>,
    queue: Arc<Queue>,
    slots: usize,
    activity: Arc<Activity>,
) {
    let mut dispatcher = Dispatcher::new(&registry, &queue, slots);
    while let Err(error) = dispatcher.serve(&*pool, &activity).await {
        if activity.is_abandoned() {
            return;
        }
        let is_stopping = queue.lock().is_stopping;
        if !is_stopping && let Ok(Some(too_new)) = too_new(&*pool, &activity).await {
            tracing::error!(error = %too_new, "the worker stops");
            queue.lock().is_outdated = true;
            queue.fail(too_new.into());
        } else {
            tracing::warn!(%error, "the worker cannot use the database; trying again");
        }
        if queue.note_outage() {
            break;
        }
        registry.runtime.sleep(RECONNECT_AFTER).await;
    }
    queue.end();
}

async fn too_new(
    pool: &dyn ConnectionPool,
    activity: &Arc<Activity>,
) -> Result<Option<Error>, Error> {
    schema::too_new(&mut activity.connect(pool).await?).await
}

/// The dispatcher's connection.
struct OwnConnection {
    conn: Watched,
    isolation: ReadCommitted,
}

impl OwnConnection {
    async fn claim(&mut self, names: &Names, wanted: Wanted) -> Result<Vec<Claimed>, Error> {
        let conn = &mut self.conn;
        let transaction = self.isolation.begin(conn).await?;
        let claimed = inbox::claim(conn, names, wanted).await;
        transaction.end(conn, claimed).await
    }

    async fn hand_back(
        &mut self,
        jobs: &[Job],
        verdict: &Verdict,
        registry: &Registry,
    ) -> Result<(), Error> {
        let jobs = Vec::from_iter(jobs.iter().map(|job| &job.0));
        let Some(job) = jobs.first() else {
            return Ok(());
        };
        let retries = registry
            .handlers
            .get(&job.name)
            .map(|handler| handler.retries);
        let conn = &mut self.conn;
        let transaction = self.isolation.begin(conn).await?;
        let handed_back = match verdict {
            Verdict::NoFault => inbox::put_back_all(conn, &jobs, HAND_BACK_DELAY).await,
            Verdict::Failed(error) => {
                count_attempt(
                    conn,
                    job,
                    "handler_failed",
                    error,
                    retries.unwrap_or_default(),
                )
                .await
            }
            Verdict::Unknown if job.is_follower() => inbox::doubt_follower(conn, job, ENDED).await,
            Verdict::Unknown => match inbox::mark_unknown(conn, job, ENDED).await {
                Ok(()) => {
                    count_attempt(conn, job, "handler_failed", ENDED, RetryPolicy::NO_RETRY).await
                }
                Err(error) if error.class() == Some(ErrorClass::ClaimLost) => Ok(()),
                Err(error) => Err(error),
            },
        };
        transaction.end(conn, handed_back).await
    }
}

/// Names that are claimed together. A batch handler is a group by itself, and so is a handler with
/// a limit of its own.
struct Group {
    names: Names,
    /// The same without the async external handlers, for when too many of those are waiting.
    names_without_calls: Names,
    limit: Option<usize>,
    /// The name of its batch handler.
    lane: Option<String>,
    /// Where the last batch began.
    bookmark: Option<DateTime<Utc>>,
    next_sweep: Instant,
}

impl Group {
    fn new(registry: &Registry, handlers: &[&Handler], limit: Option<usize>) -> Self {
        let lane = handlers
            .iter()
            .find(|handler| handler.batch_size().is_some());
        let in_slots = handlers
            .iter()
            .filter(|handler| limit.is_some() || !is_call(registry, handler));
        Self {
            names: erased::names(handlers.iter().copied()),
            names_without_calls: erased::names(in_slots.copied()),
            // A lane keeps its own limit, which counts batches.
            limit: limit.filter(|_| lane.is_none()),
            lane: lane.map(|handler| handler.name.clone()),
            bookmark: None,
            next_sweep: Instant::now(),
        }
    }

    fn room(&self, busy: usize) -> usize {
        self.limit
            .map_or(usize::MAX, |limit| limit.saturating_sub(busy))
    }

    /// Only a claim from the start of the index finds every late commit. An old snapshot makes
    /// that slow, and then most claims go on from the bookmark instead.
    async fn claim(
        &mut self,
        database: &mut OwnConnection,
        most: usize,
        with_calls: bool,
        stuck_names: &[String],
    ) -> Result<Vec<Claimed>, Error> {
        let began = Instant::now();
        let since = self
            .bookmark
            .filter(|_| began < self.next_sweep)
            .map(|time| time - BOOKMARK_MARGIN);
        let names = if with_calls {
            &self.names
        } else {
            &self.names_without_calls
        };
        let fewer = (!stuck_names.is_empty()).then(|| Names {
            all: names
                .all
                .iter()
                .filter(|name| !stuck_names.contains(name))
                .cloned()
                .collect(),
            commands: names.commands.clone(),
        });
        let names = fewer.as_ref().unwrap_or(names);
        let jobs = database.claim(names, Wanted::Batch { most, since }).await?;
        if since.is_none() && began.elapsed() > SLOW_SWEEP {
            self.next_sweep = began + began.elapsed() * 10;
        }
        self.bookmark = jobs.first().and_then(|job| job.ready_at).or(self.bookmark);
        Ok(jobs)
    }
}

/// Whether this handler waits outside any slot.
fn is_call(registry: &Registry, handler: &Handler) -> bool {
    handler.is_external() && registry.runtime.is_async()
}

/// What is in hand when a claim is made.
struct Snapshot {
    load: Load,
    /// How many messages each group has.
    busy: Vec<usize>,
    calls: Calls,
    has_suspect: bool,
    stuck_names: Vec<String>,
}

struct Dispatcher<'a> {
    registry: &'a Registry,
    queue: &'a Queue,
    slots: usize,
    names: Vec<String>,
    groups: Vec<Group>,
    rated: RatedNames,
    plans_stored_at: Instant,
    /// Names it among the workers that take turns to poll.
    id: String,
    turns: Option<Turns>,
    next_join: Instant,
    /// Set while suspects wait.
    pausing_since: Option<Instant>,
    last_claim: Instant,
    /// No claim of this round is older, however late its answer comes.
    asked_at: Instant,
    next_claim: Instant,
}

impl<'a> Dispatcher<'a> {
    fn new(registry: &'a Registry, queue: &'a Queue, slots: usize) -> Self {
        let (limited, free): (Vec<_>, Vec<_>) = registry
            .handlers
            .values()
            .partition(|handler| handler.concurrency.or(handler.batch_size()).is_some());
        let limited = limited
            .into_iter()
            .map(|handler| Group::new(registry, &[handler], handler.concurrency));
        let free = (!free.is_empty()).then(|| Group::new(registry, &free, None));
        let now = Instant::now();
        Self {
            registry,
            queue,
            slots,
            names: registry.handlers.keys().cloned().collect(),
            groups: limited.chain(free).collect(),
            rated: RatedNames::default(),
            plans_stored_at: now,
            id: outbox::new_id(),
            turns: None,
            next_join: now,
            pausing_since: None,
            last_claim: now,
            asked_at: now,
            next_claim: now,
        }
    }

    /// Returns `Ok` once the worker has stopped.
    async fn serve(
        &mut self,
        pool: &dyn ConnectionPool,
        activity: &Arc<Activity>,
    ) -> Result<(), Error> {
        let mut conn = activity.connect(pool).await?;
        let database = &mut OwnConnection {
            isolation: ReadCommitted::new(&mut conn).await?,
            conn,
        };
        let mut next_heartbeat = Instant::now();
        let mut pace = Pace::new(IDLE_POLL);
        while !self.hand_back(database).await? {
            if activity.is_abandoned() {
                return Err(Error::NoConnection(
                    "another dispatcher has taken over".into(),
                ));
            }
            if Instant::now() >= next_heartbeat {
                let conn = &mut database.conn;
                let transaction = database.isolation.begin(conn).await?;
                let result = self.heartbeat(conn).await;
                transaction.end(conn, result).await?;
                next_heartbeat = Instant::now() + HEARTBEAT;
            }
            if !self.queue.lock().to_hand_back.is_empty() {
                continue;
            }
            let has_work = self.claim(database).await?;
            self.wait(pace.after(has_work.into())).await;
            self.registry
                .runtime
                .sleep(self.next_claim.saturating_duration_since(Instant::now()))
                .await;
        }
        // Otherwise the others go on leaving it its turns, for a few seconds.
        drop(inbox::leave_pollers(&mut database.conn, &self.id).await);
        Ok(())
    }

    /// Waits for `pause` at most. A worker that has become idle waits for its turn instead.
    async fn wait(&self, pause: Duration) {
        let is_idle = pause >= IDLE_POLL && self.queue.lock().held.is_empty();
        match self.turns.filter(|_| is_idle) {
            Some(turns) => {
                let now = Instant::now();
                self.queue.stops_within(turns.next_after(now) - now).await;
            }
            None => self.queue.wait_for_progress(pause).await,
        }
    }

    /// Returns whether the worker is stopping, and holds nothing more.
    async fn hand_back(&self, database: &mut OwnConnection) -> Result<bool, Error> {
        let began = Instant::now();
        // A batch can leave thousands, and the claims that are still held must be renewed meanwhile.
        while began.elapsed() < HEARTBEAT {
            // First, since such a session may have the message's row locked.
            let tags = self.queue.lock().sessions_to_end.clone();
            if !tags.is_empty() {
                match TransactionTag::terminate(&mut database.conn, &tags).await {
                    Err(error) if error.class().is_some() => return Err(error),
                    Err(error) => tracing::warn!(%error, "cannot end a handler's session"),
                    Ok(()) => {}
                }
                self.queue
                    .lock()
                    .sessions_to_end
                    .retain(|tag| !tags.contains(tag));
            }
            let (jobs, verdict) = {
                let mut state = self.queue.lock();
                if state.is_stopping {
                    state.hand_back(|_| true);
                }
                match state.next_to_hand_back() {
                    Some(next) => next,
                    None => return Ok(state.is_stopping && state.held.is_empty()),
                }
            };
            if let Err(failed) = database.hand_back(&jobs, &verdict, self.registry).await {
                let again = jobs.into_iter().map(|job| (job, verdict.clone()));
                self.queue.lock().to_hand_back.extend(again);
                return Err(failed);
            }
        }
        Ok(false)
    }

    async fn heartbeat(&mut self, conn: &mut dyn Driver) -> Result<(), Error> {
        self.queue.relieve();
        let (ids, claims): (Vec<_>, Vec<_>) = {
            let state = self.queue.lock();
            let held = state.held.values().map(|held| &held.job);
            held.chain(state.to_hand_back.iter().map(|(job, _)| job))
                .filter(|job| !job.0.is_follower())
                .map(|job| (job.0.id, job.0.claim.clone()))
                .unzip()
        };
        if !ids.is_empty() {
            inbox::renew(conn, &ids, &claims).await?;
        }
        if inbox::heartbeat(conn, &self.names).await? {
            self.pausing_since.get_or_insert_with(Instant::now);
        }
        self.queue.lock().last_heartbeat = Some(Instant::now());
        self.find_ended_transactions(conn).await?;
        let overdue = self.queue.lock().overdue.clone();
        for call in overdue {
            inbox::report_overdue(conn, &call.name, call.since.elapsed()).await?;
        }
        if Instant::now() >= self.next_join {
            self.next_join = Instant::now() + JOIN_POLLERS_EVERY;
            self.turns = inbox::join_pollers(conn, &self.id, &self.names).await?;
        }
        if self.plans_stored_at.elapsed() > STORE_PLANS_EVERY {
            self.plans_stored_at = Instant::now();
            for saga in self.registry.sagas.values() {
                store::store_plan(conn, &saga.code.plan).await?;
            }
        }
        Ok(())
    }

    /// Follows the transactions of slow handlers, for the watchdog.
    ///
    /// The database ends one that idles, as it does on a link that has gone silent. Its handler can
    /// then never commit, and may never find out. But a handler can also end it with a `COMMIT` of
    /// its own, and must then not run again.
    async fn find_ended_transactions(&self, conn: &mut dyn Driver) -> Result<(), Error> {
        let (slots, outages) = {
            let state = self.queue.lock();
            (state.slots.clone(), state.outages)
        };
        for slot in slots {
            let before = slot.lock().wait;
            let Some((wait @ (Wait::Transaction | Wait::IdleTransaction), since)) = before else {
                continue;
            };
            if since.elapsed() < HEARTBEAT {
                continue;
            }
            let idle_time = slot.tag.idle_time(conn).await?;
            let mut doing = slot.lock();
            let had_outage = doing
                .work
                .as_ref()
                .is_some_and(|work| work.outages != outages);
            let now = match idle_time {
                Some(time) if time > NEARLY_IDLED_OUT => Wait::IdleTransaction,
                Some(_) => Wait::Transaction,
                None if had_outage || wait == Wait::IdleTransaction => Wait::EndedTransaction,
                None => Wait::LostTransaction,
            };
            if doing.wait == before {
                doing.wait = Some((now, since));
            }
        }
        Ok(())
    }

    /// `Err` if it is not time to claim. It then says whether any message has finished.
    fn take_snapshot(&mut self) -> Result<Snapshot, bool> {
        let mut state = self.queue.lock();
        let load = Load {
            slots: self.slots + usize::from(!state.stuck_names.is_empty()),
            since_last_claim: self.last_claim.elapsed(),
            ..state.load()
        };
        if !load.runs_low() {
            return Err(load.finished > 0);
        }
        state.finished = 0;
        let is_pausing = self
            .pausing_since
            .is_some_and(|since| since.elapsed() < LONGEST_PAUSE);
        if state.is_stopping || is_pausing && !state.held.is_empty() {
            return Err(load.finished > 0);
        }
        state.has_backlog = false;
        self.last_claim = Instant::now();
        let mut snapshot = Snapshot {
            load,
            busy: vec![0; self.groups.len()],
            calls: Calls::default(),
            has_suspect: false,
            stuck_names: state.stuck_names.clone(),
        };
        for held in state.held.values() {
            snapshot.busy[held.group] += 1;
            snapshot.has_suspect |= held.job.0.suspect;
            let handler = self.registry.handlers.get(held.job.handler_name());
            if handler.is_some_and(|handler| {
                handler.concurrency.is_none() && is_call(self.registry, handler)
            }) {
                snapshot.calls.count += 1;
                snapshot.calls.bytes += held.job.0.payload.len();
            }
        }
        Ok(snapshot)
    }

    /// Returns whether there is any work about.
    async fn claim(&mut self, database: &mut OwnConnection) -> Result<bool, Error> {
        self.asked_at = Instant::now();
        let Snapshot {
            load,
            busy,
            calls,
            has_suspect,
            stuck_names,
        } = match self.take_snapshot() {
            Ok(snapshot) => snapshot,
            Err(has_work) => return self.claim_rated(database).await.map(|()| has_work),
        };
        if self.pausing_since.is_some()
            && !has_suspect
            && self.claim_suspect(database, &busy).await?
        {
            return Ok(true);
        }
        let mut has_work = load.finished > 0;
        for (index, group) in self.groups.iter_mut().enumerate() {
            let room = match &group.lane {
                Some(name) => self.queue.lock().lanes.get(name).map_or(0, Lane::room),
                None => group.room(busy[index]).min(load.batch_size()),
            };
            if room == 0 {
                continue;
            }
            let jobs = group
                .claim(database, room, calls.have_room_for(room), &stuck_names)
                .await?;
            // Each row of a key is ready only once the last is done, so waiting would gather
            // nothing.
            if jobs.len() < room
                && group.limit.is_none()
                && jobs.iter().all(|job| job.ordering_key.is_none())
            {
                self.next_claim = Instant::now() + pace::linger(jobs.len());
            }
            if jobs.len() == MAX_BATCH && group.lane.is_none() {
                self.queue.lock().has_backlog = true;
            }
            has_work |= !jobs.is_empty();
            self.rated.note(index, &jobs);
            self.queue.push(index, jobs, self.asked_at);
        }
        Ok(has_work)
    }

    /// Claims a few messages of each rate-limited name that is due, although other work waits.
    async fn claim_rated(&mut self, database: &mut OwnConnection) -> Result<(), Error> {
        let due = self.rated.take_due(|name| {
            let state = self.queue.lock();
            state.is_stopping
                || state
                    .held
                    .values()
                    .any(|held| held.job.handler_name() == name)
        });
        for (name, index) in due.into_iter().filter(|_| self.pausing_since.is_none()) {
            let names = erased::names(self.registry.handlers.get(&name));
            let size = self
                .registry
                .handlers
                .get(&name)
                .and_then(Handler::batch_size);
            let most = self.groups[index].room(0).min(size.unwrap_or(self.slots));
            let jobs = database
                .claim(&names, Wanted::Batch { most, since: None })
                .await?;
            self.rated.note(index, &jobs);
            self.queue.push(index, jobs, self.asked_at);
        }
        Ok(())
    }

    /// Returns whether there was one. If not, the pause for suspects is over.
    async fn claim_suspect(
        &mut self,
        database: &mut OwnConnection,
        busy: &[usize],
    ) -> Result<bool, Error> {
        for (index, group) in self.groups.iter().enumerate() {
            if group.room(busy[index]) == 0 {
                continue;
            }
            let suspect = database.claim(&group.names, Wanted::OneSuspect).await?;
            if !suspect.is_empty() {
                self.queue.push(index, suspect, self.asked_at);
                self.pausing_since = Some(Instant::now());
                return Ok(true);
            }
        }
        self.pausing_since = None;
        Ok(false)
    }
}
