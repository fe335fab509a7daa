//! What the events that have waited in the inbox mean for their saga.

use super::{
    code::Code,
    moves::Moves,
    moving::Moving,
    progress::Call,
    record::Record,
    transition::{Event, Outcome},
};
use crate::{
    Error,
    database::{Driver, storable},
    inbox::SagaEvent,
};

/// Whether [`decide`] may be given this event together with others.
pub fn may_share_a_move(event: &SagaEvent) -> bool {
    event.kind != "resolve"
}

/// The one move that follows from these events of one saga. Each comes with its body.
pub async fn decide(
    conn: &mut dyn Driver,
    saga: &mut Record,
    code: &Code,
    events: &[(&SagaEvent, &[u8])],
) -> Result<Moves, Error> {
    let mut moving = Moving::new(conn, saga, Some(code));
    for &(event, body) in events {
        let Some(about) = &event.call else {
            moving.apply(Event::Advance, &[]).await?;
            continue;
        };
        let Some(call) = Call::in_plan(about, &code.plan) else {
            continue;
        };
        if !may_share_a_move(event) {
            return resolve(conn, saga, code, call, body).await;
        }
        let said = || storable(&String::from_utf8_lossy(&body[..body.len().min(2000)]));
        let outcome = match event.outcome.as_deref() {
            Some("ok") => Outcome::Ok,
            Some("refused") => Outcome::Refused(said()),
            Some("unknown") => Outcome::Unknown(said()),
            _ => Outcome::Failed(said()),
        };
        if event.has_locks == Some(true) {
            moving.apply(Event::Locks(call.id.step), &[]).await?;
        }
        moving.apply(Event::Reply(call, outcome), body).await?;
    }
    moving.finish().await
}

/// A person's `ok`, with a reply that only the closures can read.
async fn resolve(
    conn: &mut dyn Driver,
    saga: &mut Record,
    code: &Code,
    call: Call,
    reply: &[u8],
) -> Result<Moves, Error> {
    let problem = if saga.progress.attempt_of(&code.plan, call).is_none() {
        let path = code.plan.path(call.id);
        format!("{path} got its outcome before a worker read the resolution")
    } else if let Some(problem) = code.plan.steps[call.id.step].missing_reply(!reply.is_empty()) {
        problem
    } else {
        let before = saga.clone();
        let moving = Moving::new(conn, saga, Some(code));
        match moving.only(Event::Resolve(call, Outcome::Ok), reply).await {
            Err(error @ Error::Decode { .. }) => {
                *saga = before;
                error.to_string()
            }
            decided => return decided,
        }
    };
    let turn_down = Event::TurnDown(call, storable(&problem));
    Moving::new(conn, saga, Some(code))
        .only(turn_down, &[])
        .await
}
