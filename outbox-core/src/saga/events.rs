//! What an event that has waited in the inbox means for its saga.

use super::{
    code::Code,
    moves::{Moves, Record},
    progress::Call,
    transition::{Event, Outcome},
};
use crate::{Error, database::storable, inbox::SagaEvent};

/// The history line of a person's resolution that a worker has turned down.
pub const NOT_RESOLVED: &str = "not resolved";

/// The moves that follow from one event. `body` is its payload.
pub fn decide(
    saga: &mut Record,
    code: &Code,
    event: &SagaEvent,
    body: &[u8],
) -> Result<Moves, Error> {
    let Some(about) = &event.call else {
        return saga.decide(Some(code), vec![Event::Advance], &[]);
    };
    let Some(call) = Call::in_plan(about, &saga.plan) else {
        return Ok(Moves::default());
    };
    if event.kind == "resolve" {
        return resolve(saga, code, call, body);
    }
    let said = || storable(&String::from_utf8_lossy(&body[..body.len().min(2000)]));
    let outcome = match event.outcome.as_deref() {
        Some("ok") => Outcome::Ok,
        Some("refused") => Outcome::Refused(said()),
        _ => Outcome::Failed(said()),
    };
    let locks = (event.has_locks == Some(true)).then_some(Event::Locks(call.step));
    saga.decide(
        Some(code),
        locks
            .into_iter()
            .chain([Event::Reply(call, outcome)])
            .collect(),
        body,
    )
}

/// A person's `ok`, with a reply that only the closures can read. A mistake leaves the saga as it
/// was.
fn resolve(saga: &mut Record, code: &Code, call: Call, reply: &[u8]) -> Result<Moves, Error> {
    let step = &code.plan.steps[call.step];
    let problem = if !saga
        .progress
        .open()
        .any(|(step, attempt)| Call::of(step, attempt) == call)
    {
        format!(
            "{} got its outcome before a worker read the resolution",
            step.name
        )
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
