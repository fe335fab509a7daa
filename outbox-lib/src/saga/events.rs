//! How a worker moves sagas on the events that wait for them in the inbox.
//!
//! A user's transaction may update an order and then signal or cancel its saga, while the saga's hook
//! updates the same order. If the worker held the saga's row during the hook, the two would deadlock. So it
//! runs the hook first, and then takes the row without waiting. If that fails, it rolls back and tries again.

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use diesel::PgConnection;

use super::{
    code::Code,
    moves::{Moves, Record},
    progress::Call,
    store,
    transition::{Event, Outcome},
};
use crate::{
    Answer, Context, Error, Failure,
    inbox::SagaEvent,
    sql,
    worker::handler::{self, Handler},
};

/// Closures that take longer than this in all are better spread over the threads.
const SHARED_TIME: Duration = Duration::from_millis(100);

/// The history line of a person's resolution that a worker has turned down.
pub const NOT_RESOLVED: &str = "not resolved";

/// The handler of the events for one plan's sagas. Its name is the one in `outbox.plan_inbox`.
pub fn handler(code: Arc<Code>) -> Handler {
    let (name, shared) = (format!("outbox.saga:{}:{}", code.plan.name, code.plan.version), code.clone());
    let alone = Handler::in_transaction(name, move |conn, job| {
        let event = job.event.as_ref().ok_or_else(|| Failure::never("names that start with `outbox.` are reserved"))?;
        apply_alone(conn, &code, event, &job.payload)?;
        handler::encode(Answer::Now(()))
    });
    Handler { together: Some(Arc::new(move |conn, jobs| apply_together(conn, &shared, jobs))), ..alone }
}

fn apply_alone(conn: &mut PgConnection, code: &Code, event: &SagaEvent, body: &[u8]) -> Result<(), Error> {
    if code.has_hook() {
        let Some((mut saga, as_of)) = store::read_for_worker(conn, code, &event.saga)? else { return Ok(()) };
        let moves = decide(&mut saga, code, event, body)?;
        if let Some(hook) = code.hook(&saga.progress).filter(|_| moves.ends()) {
            store::act_for(conn, &saga.id, "end", |conn| hook(conn, &saga.data))?;
            store::run_deferred_checks(conn)?;
        }
        return store::write_if_unchanged(conn, &saga.id, as_of, &moves);
    }
    let Some(mut saga) = store::lock_for_worker(conn, code, &event.saga)? else { return Ok(()) };
    store::write(conn, &decide(&mut saga, code, event, body)?)
}

/// Returns the inbox ids of the events that it has dealt with. Whatever could wait, fail or run a
/// user's SQL is left for a transaction of its own, so that no saga can harm another.
fn apply_together(conn: &mut PgConnection, code: &Code, jobs: &[Arc<Context>]) -> Result<Vec<i64>, Error> {
    let events = Vec::from_iter(jobs.iter().filter_map(|job| Some((job, job.event.as_ref()?))));
    let sagas = store::lock_free(conn, code, &Vec::from_iter(events.iter().map(|(_, event)| event.saga.as_str())))?;
    let mut sagas = HashMap::<_, _>::from_iter(sagas.into_iter().map(|saga| (saga.id.clone(), saga)));
    let (mut moves, mut applied) = (Moves::default(), Vec::new());
    let began = Instant::now();
    for (job, event) in events.into_iter().take_while(|_| began.elapsed() < SHARED_TIME) {
        let Some(mut saga) = sagas.remove(&event.saga) else { continue };
        if let Ok(Ok(decided)) = catch_unwind(AssertUnwindSafe(|| decide(&mut saga, code, event, &job.payload)))
            && !(decided.ends() && code.hook(&saga.progress).is_some())
        {
            moves.append(decided);
            applied.push(job.id);
        }
    }
    store::write(conn, &moves)?;
    Ok(applied)
}

fn decide(saga: &mut Record, code: &Code, event: &SagaEvent, body: &[u8]) -> Result<Moves, Error> {
    let Some(about) = &event.call else { return saga.decide(Some(code), vec![Event::Advance], &[]) };
    let Some(call) = Call::in_plan(about, &saga.plan) else { return Ok(Moves::default()) };
    if event.kind == "resolve" {
        return resolve(saga, code, call, body);
    }
    let said = || sql::storable(&String::from_utf8_lossy(&body[..body.len().min(2000)]));
    let outcome = match event.outcome.as_deref() {
        Some("ok") => Outcome::Ok,
        Some("refused") => Outcome::Refused(said()),
        _ => Outcome::Failed(said()),
    };
    let locks = (event.has_locks == Some(true)).then_some(Event::Locks(call.step));
    saga.decide(Some(code), locks.into_iter().chain([Event::Reply(call, outcome)]).collect(), body)
}

/// A person's `ok`, with a reply that only the closures can read. A mistake leaves the saga as it was.
fn resolve(saga: &mut Record, code: &Code, call: Call, reply: &[u8]) -> Result<Moves, Error> {
    let step = &code.plan.steps[call.step];
    let problem = if !saga.progress.open().any(|(step, attempt)| Call::of(step, attempt) == call) {
        format!("{} got its outcome before a worker read the resolution", step.name)
    } else if let Some(problem) = step.missing_reply(!reply.is_empty()) {
        problem
    } else {
        match saga.decide(Some(code), vec![Event::Resolve(call, Outcome::Ok)], reply) {
            Err(error @ Error::Decode { .. }) => error.to_string(),
            decided => return decided,
        }
    };
    Ok(Moves::note(&saga.id, NOT_RESOLVED, &problem))
}
