//! Runs one claimed message through its handler, and records how that went.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
    time::{Duration, Instant},
};

use diesel::PgConnection;

use super::{
    Failure, Handlers, Pool,
    cause::Causes,
    failure::Kind,
    handler::{Body, Handled, Handler, Together},
    link::{Borrowed, IDLE_LIMIT, Link},
    queue::{Job, Queue},
};
use crate::{Context, Error, error::Trouble, inbox, sql, trace};

const IDLED: &str = "the database ended the handler's transaction, as it does after 30 s of idling: \
    make slow calls in an `external_event` or `external_command` handler, and none in a saga's closures";
/// Tries at once after a version conflict or a deadlock, before an attempt is counted.
const FREE_TRIES: u32 = 5;
/// How soon a message is tried again after it gave way to another transaction.
const BUSY_DELAY: Duration = Duration::from_millis(50);

/// A handler thread's whole life.
pub fn work(pool: &Pool, queue: &Queue, handlers: &Handlers) {
    let mut link = Borrowed::new(pool, queue);
    while let Some(job) = queue.pop(|| link.release()) {
        let Some(handler) = handlers.get(&job.name) else { continue };
        match handler.together.as_ref().and_then(|together| Some((together, queue.gather(&job)?))) {
            Some((together, jobs)) => queue.end_sharing(&jobs, &work_together(&mut link, &**together, &jobs)),
            None => work_alone(&mut link, queue, handler, &job),
        }
        link.share();
    }
}

/// Returns the inbox ids that are done. After any error there are none: each message is then tried
/// alone, and that finds the one at fault.
fn work_together(link: &mut Borrowed, together: &Together, jobs: &[Job]) -> Vec<i64> {
    let handle = |conn: &mut PgConnection| {
        let done = together(conn, jobs)?;
        inbox::complete_saga_events(conn, jobs.iter().map(|job| &**job).filter(|job| done.contains(&job.id)))?;
        Ok::<_, Error>(done)
    };
    link.transaction(handle).flatten().inspect_err(|_| link.release()).unwrap_or_default()
}

fn work_alone(link: &mut Borrowed, queue: &Queue, handler: &Handler, job: &Context) {
    let outages = queue.lock().outages;
    let began = Instant::now();
    let hand_back = match run(link, handler, job) {
        Ok(()) => false,
        Err(error) if Trouble::of(&error) == Some(Trouble::ClaimLost) => false,
        Err(Error::Pool(error)) => {
            tracing::warn!(%error, "a handler got no connection: if the database is up, enlarge the pool or use fewer threads");
            true
        }
        Err(error) => {
            tracing::warn!(name = job.name, id = job.message_id(), %error, "cannot record a handler's result");
            let broke_its_connection = link.is_broken();
            link.release();
            // A handler that ends its own session would otherwise be retried for ever. If the
            // dispatcher noticed no outage, abandon the claim, as a dead process would.
            thread::sleep(Duration::from_millis(250));
            let its_own_doing = broke_its_connection && queue.lock().outages == outages;
            if its_own_doing && began.elapsed() > IDLE_LIMIT {
                // If this fails too, the claim runs out.
                drop(link.conn().and_then(|conn| record_failure(conn, handler, job, &IDLED.into(), None)));
            }
            !its_own_doing
        }
    };
    queue.finish(job, hand_back);
}

/// `Err` means that nothing could be recorded, so the message is still claimed.
pub fn run(link: &mut impl Link, handler: &Handler, job: &Context) -> Result<(), Error> {
    let _span = trace::handling(job).entered();
    let causes = Causes::start();
    let outcome = match &handler.body {
        Body::InTransaction(body) => in_transaction(link, job, &causes, |conn| body(conn, job))?,
        Body::External(body) => external(link, job, || body(job))?,
    };
    match outcome {
        Ok(()) => Ok(()),
        Err(failure) => record_failure(link.conn()?, handler, job, &failure, causes.of(&failure)),
    }
}

fn guarded(body: impl FnOnce() -> Handled) -> Handled {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Failure::panic(&*panic)))
}

fn in_transaction(
    link: &mut impl Link,
    job: &Context,
    causes: &Causes,
    body: impl Fn(&mut PgConnection) -> Handled,
) -> Result<Result<(), Failure>, Error> {
    let (mut free_tries, mut gives_way) = (FREE_TRIES, false);
    loop {
        let outcome = link.transaction(|conn| {
            causes.watch(conn);
            if job.awaited.is_some() && !inbox::begin(conn, job, false)? {
                return Ok(());
            }
            gives_way = inbox::give_way_to_answer(conn, job)?;
            let reply = guarded(|| body(conn))?;
            // This also fails if the handler swallowed an SQL error, which has aborted the transaction.
            Ok(inbox::complete(conn, job, reply.as_deref())?)
        })?;
        match outcome {
            // It did not wait for its lock as long as it might have, so this is not its fault.
            Err(failure) if gives_way && causes.of(&failure) == Some(Trouble::Contention) => {
                return Ok(Err(Failure::later(BUSY_DELAY)));
            }
            Err(failure) if free_tries > 0 && causes.of(&failure) == Some(Trouble::Contention) => free_tries -= 1,
            outcome => return Ok(outcome),
        }
    }
}

fn external(link: &mut impl Link, job: &Context, body: impl FnOnce() -> Handled) -> Result<Result<(), Failure>, Error> {
    if !sql::transaction(link.conn()?, IDLE_LIMIT, |conn| inbox::begin(conn, job, true))? {
        return Ok(Ok(()));
    }
    link.release();
    let reply = match guarded(body) {
        Ok(reply) => reply,
        Err(failure) => return Ok(Err(failure)),
    };
    // The outside world has changed, so this waits out an outage, and outlives its claim.
    loop {
        let recorded = link.conn().and_then(|conn| {
            let completed = sql::transaction(conn, IDLE_LIMIT, |conn| inbox::complete(conn, job, reply.as_deref()));
            match (completed, &job.awaited, &reply) {
                (Err(error), Some(_), Some(reply)) if Trouble::of(&error) == Some(Trouble::ClaimLost) => {
                    sql::transaction(conn, IDLE_LIMIT, |conn| {
                        crate::reply::succeeding(job.idempotency_key(), reply.clone()).ask(conn).map(drop)
                    })
                }
                (completed, ..) => completed,
            }
        });
        match recorded {
            Err(Error::Pool(_)) => {}
            Err(error) if matches!(Trouble::of(&error), Some(Trouble::Outage | Trouble::Contention)) => {}
            recorded => return Ok(recorded.map_err(Failure::from)),
        }
        link.release();
        thread::sleep(Duration::from_millis(250));
    }
}

fn record_failure(
    conn: &mut PgConnection,
    handler: &Handler,
    job: &Context,
    failure: &Failure,
    cause: Option<Trouble>,
) -> Result<(), Error> {
    let last_attempt = inbox::Policy { max_attempts: Some(1), ..handler.policy };
    sql::transaction(conn, IDLE_LIMIT, |conn| {
        match cause {
            Some(Trouble::Locked(resource)) => return inbox::wait_for_lock(conn, job, &resource),
            Some(Trouble::ClaimLost) => return Ok(()),
            Some(Trouble::SagaBusy) => return inbox::postpone(conn, job.id, &job.claim, BUSY_DELAY),
            Some(Trouble::Outage) if matches!(handler.body, Body::InTransaction(_)) => {
                return inbox::postpone(conn, job.id, &job.claim, Duration::from_secs(1));
            }
            _ => {}
        }
        let (reason, policy) = match &failure.0 {
            Kind::Refused(reason) => return inbox::refuse_now(conn, job, reason),
            Kind::Later(delay) => return inbox::postpone(conn, job.id, &job.claim, *delay),
            Kind::Error(error) if matches!(error.downcast_ref(), Some(Error::Decode { .. })) => {
                ("undecodable", handler.policy)
            }
            Kind::Never(_) => ("handler_failed", last_attempt),
            // A saga's closures only compute, so they would panic again.
            Kind::Panic(_) if job.event.is_some() => ("handler_failed", last_attempt),
            Kind::Error(_) | Kind::Panic(_) => ("handler_failed", handler.policy),
        };
        // The error's text may quote the payload, so it goes to the database and not to the log.
        tracing::warn!(
            name = job.name,
            id = job.message_id(),
            attempt = job.attempt(),
            reason,
            "a message failed; `outbox-relay status` shows the error"
        );
        inbox::fail(conn, job, reason, &format!("{failure:?}"), policy)
    })
}
