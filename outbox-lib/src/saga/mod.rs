//! Sagas: steps across services that either all take effect, or are all undone.

mod code;
mod definition;
#[cfg(test)]
mod exploration;
pub(crate) mod instance;
pub(crate) mod operate;
mod place;
pub(crate) mod plan;
pub(crate) mod progress;
pub(crate) mod store;
mod transition;

use std::sync::Arc;

pub(crate) use code::Code;
pub use definition::{Saga, SagaData};
use diesel::{Connection, PgConnection};
pub use instance::{HistoryLine, Instance};
pub use operate::Resolution;
pub use place::Start;
use progress::Call;
pub use progress::{State, Why};
use store::{Locked, News};
use transition::{Event, Outcome};

use crate::{
    Answer, Context, Error, Failure, sql,
    worker::handler::{self, Handler},
};

pub(crate) fn register(conn: &mut PgConnection, code: &Code) -> Result<(), Error> {
    store::store_plan(conn, code, true)
}

/// The handler of the news for one plan's sagas. Its name is the one in `outbox.plan_inbox`.
pub(crate) fn handler(code: Arc<Code>) -> Handler {
    Handler::in_transaction(format!("outbox.saga:{}:{}", code.plan.name, code.plan.version), move |conn, job| {
        hear(conn, &code, job)?;
        handler::encode(Answer::Now(()))
    })
}

fn hear(conn: &mut PgConnection, code: &Code, job: &Context) -> Result<(), Failure> {
    let id = job.saga_id.as_deref().ok_or_else(|| Failure::never("names that start with `outbox.` are reserved"))?;
    let mut saga = match Locked::load(conn, id) {
        Err(Error::NotFound) => return Ok(()),
        loaded => loaded?,
    };
    if !saga.plan.has_same_steps(&code.plan) {
        return Err(Failure::never("the stored plan has been changed: restart the worker"));
    }
    let said = || sql::storable(&String::from_utf8_lossy(&job.payload[..job.payload.len().min(2000)]));
    match store::from_stored(job.headers.clone().unwrap_or_default())? {
        News::Advance => Ok(saga.apply(conn, Some(code), Event::Advance, &[])?),
        News::Reply { call, outcome, locks } => {
            let Some(call) = Call::parse(&call, &saga.plan) else { return Ok(()) };
            if locks {
                saga.apply(conn, Some(code), Event::Locks(call.step), &[])?;
            }
            let outcome = match outcome.as_str() {
                "ok" => Outcome::Ok,
                "refused" => Outcome::Refused(said()),
                _ => Outcome::Failed(said()),
            };
            Ok(saga.apply(conn, Some(code), Event::Reply(call, outcome), &job.payload)?)
        }
        // A real reply may have come first.
        News::Resolve { call } if !saga.progress.open().any(|(step, attempt)| Call::of(step, attempt) == call) => {
            Ok(())
        }
        News::Resolve { call } => {
            let resolve = |conn: &mut _| saga.apply(conn, Some(code), Event::Resolve(call, Outcome::Ok), &job.payload);
            match conn.transaction(resolve) {
                // The person's mistake leaves the saga as it was.
                Err(error @ Error::Decode { .. }) => {
                    let note = "INSERT INTO outbox.saga_history (saga_id, event, detail) VALUES ($1::uuid, 'not resolved', $2)";
                    Ok(sql::run(conn, note, &[&id, &sql::storable(&error.to_string())]).map(drop)?)
                }
                applied => Ok(applied?),
            }
        }
    }
}
