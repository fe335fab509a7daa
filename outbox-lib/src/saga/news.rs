//! How a worker moves sagas on the news that waits for them in the inbox.

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use diesel::PgConnection;
use serde::{Deserialize, Serialize};

use super::{
    code::Code,
    moves::{Moves, Record},
    progress::Call,
    store,
    transition::{Event, Outcome},
};
use crate::{
    Answer, Context, Error, Failure, sql,
    worker::handler::{self, Handler},
};

/// Closures that take longer than this in all are better spread over the threads.
const SHARED_TIME: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
#[serde(tag = "news", rename_all = "snake_case")]
pub enum News {
    Advance,
    Reply {
        call: String,
        outcome: String,
        locks: bool,
    },
    /// A person's `ok`, with a reply that only the closures can read.
    Resolve {
        call: Call,
    },
}

/// The handler of the news for one plan's sagas. Its name is the one in `outbox.plan_inbox`.
pub fn handler(code: Arc<Code>) -> Handler {
    let (name, shared) = (format!("outbox.saga:{}:{}", code.plan.name, code.plan.version), code.clone());
    let alone = Handler::in_transaction(name, move |conn, job| {
        hear(conn, &code, job)?;
        handler::encode(Answer::Now(()))
    });
    Handler { together: Some(Arc::new(move |conn, jobs| hear_together(conn, &shared, jobs))), ..alone }
}

fn hear(conn: &mut PgConnection, code: &Code, job: &Context) -> Result<(), Failure> {
    let id = job.saga_id.as_deref().ok_or_else(|| Failure::never("names that start with `outbox.` are reserved"))?;
    let Some(mut saga) = store::lock_one(conn, id)? else { return Ok(()) };
    if saga.plan.shape() != code.plan.shape() {
        return Err(Failure::never("the stored plan has been changed: restart the worker"));
    }
    let moves = decide(&mut saga, code, job)?;
    if let Some(hook) = code.hook(&saga.progress).filter(|_| moves.ends()) {
        store::act_for(conn, id, "end", |conn| hook(conn, &saga.data))?;
    }
    Ok(store::write(conn, &moves)?)
}

/// Returns the inbox ids of the news that it has dealt with. Whatever could wait, fail or run a
/// user's SQL is left for a transaction of its own, so that no saga can harm another.
fn hear_together(conn: &mut PgConnection, code: &Code, jobs: &[Arc<Context>]) -> Result<Vec<i64>, Error> {
    let sagas = store::lock(conn, &Vec::from_iter(jobs.iter().filter_map(|job| job.saga_id.as_deref())), false)?;
    let (mut moves, mut heard) = (Moves::default(), Vec::new());
    if sagas.first().is_none_or(|saga| saga.plan.shape() != code.plan.shape()) {
        return Ok(heard);
    }
    let mut sagas = HashMap::<_, _>::from_iter(sagas.into_iter().map(|saga| (saga.id.clone(), saga)));
    let began = Instant::now();
    for job in jobs.iter().take_while(|_| began.elapsed() < SHARED_TIME) {
        let Some(mut saga) = job.saga_id.as_ref().and_then(|id| sagas.remove(id)) else { continue };
        if let Ok(Ok(decided)) = catch_unwind(AssertUnwindSafe(|| decide(&mut saga, code, job)))
            && !(decided.ends() && code.hook(&saga.progress).is_some())
        {
            moves.append(decided);
            heard.push(job.id);
        }
    }
    store::write(conn, &moves)?;
    Ok(heard)
}

fn decide(saga: &mut Record, code: &Code, job: &Context) -> Result<Moves, Error> {
    let said = || sql::storable(&String::from_utf8_lossy(&job.payload[..job.payload.len().min(2000)]));
    let news = News::deserialize(job.headers.as_ref().unwrap_or_default()).map_err(Error::decode("a saga's news"))?;
    match news {
        News::Advance => saga.decide(Some(code), vec![Event::Advance], &[]),
        News::Reply { call, outcome, locks } => {
            let Some(call) = Call::parse(&call, &saga.plan) else { return Ok(Moves::default()) };
            let outcome = match outcome.as_str() {
                "ok" => Outcome::Ok,
                "refused" => Outcome::Refused(said()),
                _ => Outcome::Failed(said()),
            };
            let events = locks.then_some(Event::Locks(call.step)).into_iter().chain([Event::Reply(call, outcome)]);
            saga.decide(Some(code), events.collect(), &job.payload)
        }
        // A real reply may have come first.
        News::Resolve { call } if !saga.progress.open().any(|(step, attempt)| Call::of(step, attempt) == call) => {
            Ok(Moves::default())
        }
        News::Resolve { call } => {
            match saga.decide(Some(code), vec![Event::Resolve(call, Outcome::Ok)], &job.payload) {
                // The person's mistake leaves the saga as it was.
                Err(error @ Error::Decode { .. }) => Ok(Moves::note(&saga.id, "not resolved", &error.to_string())),
                decided => decided,
            }
        }
    }
}
