//! The moves that need no closure: those of a person, and of the relay's timers.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use serde_json::Value;

use super::{
    moves::{Moves, Record},
    plan::{Action, Plan},
    progress::Call,
    store,
    transition::{Event, Outcome},
};
use crate::{Error, sql};

/// The step name under which the whole saga's deadline is kept.
pub const WHOLE_SAGA: &str = "";

/// What really happened to a step.
#[derive(Clone, Debug)]
pub enum Resolution {
    /// It took effect. A step with `on_reply` needs its reply.
    Ok(Option<Value>),
    /// It had no effect, and will have none.
    Refused,
}

/// Runs `action` under the saga's row lock.
///
/// `seen_move` is the last move that the person saw. If the saga has moved since, their decision was
/// about something else, and so it is refused.
pub fn on_saga(
    conn: &mut PgConnection,
    id: &str,
    seen_move: Option<i64>,
    action: impl FnOnce(&mut PgConnection, &mut Record) -> Result<(), Error>,
) -> Result<(), Error> {
    sql::atomically(conn, |conn| {
        let mut saga = store::lock(conn, id)?.ok_or(Error::NotFound)?;
        if let Some(seen) = seen_move
            && seen != sql::one::<i64>(conn, "SELECT outbox.last_move($1::uuid)", &[&id])?
        {
            return Err(Error::Invalid(format!(
                "the saga {id} has moved since you looked at it, so nothing was done: look at it again"
            )));
        }
        action(conn, &mut saga)
    })
}

pub fn cancel(conn: &mut PgConnection, saga: &mut Record) -> Result<(), Error> {
    store::apply(conn, saga, Event::Cancel)
}

pub fn retry(conn: &mut PgConnection, saga: &mut Record) -> Result<(), Error> {
    if saga.parked && saga.progress.stuck().is_none() {
        // A closure failed. Unparking runs it again, and in case the reply was at fault, its
        // participant is asked anew.
        let mut unpark = Moves::default();
        saga.repark(&mut unpark);
        store::write(conn, &unpark)?;
        return store::apply(conn, saga, Event::AskAgain);
    }
    store::apply(conn, saga, Event::Retry)
}

pub fn resolve(conn: &mut PgConnection, saga: &mut Record, resolution: Resolution, force: bool) -> Result<(), Error> {
    let refusal = |problem: String| Error::Invalid(format!("the saga {} cannot be resolved: {problem}", saga.id));
    let (index, attempt) =
        saga.progress.current().ok_or_else(|| refusal("none of its steps waits for an outcome".into()))?;
    let (call, step) = (Call::of(index, attempt), &saga.plan.steps[index]);
    let answered = attempt.has_final_answer() || !attempt.unanswered && attempt.error.is_some();
    if !force && !answered && matches!(step.action, Action::Command(_)) {
        let expiry: Option<String> =
            sql::one(conn, "SELECT outbox.call_expiry($1::uuid, $2)", &[&saga.id, &step.name])?;
        if let Some(expiry) = expiry {
            return Err(refusal(format!(
                "nobody has answered the command of {}, and it may still start until {expiry}: wait, or use `saga resolve --force`",
                step.name
            )));
        }
    }
    match resolution {
        // Some release reads this reply. Only a worker knows whether its own code does, and whether the reply decodes.
        Resolution::Ok(reply) if step.reads_reply && !call.undo => {
            store::post_resolution(
                conn,
                saga,
                call,
                reply.map(|json| json.to_string()).unwrap_or_default().as_bytes(),
            )?;
            // The saga may turn back before then, and must know that this step was done by hand.
            store::apply(conn, saga, Event::Vouch(call))
        }
        Resolution::Ok(_) => store::apply(conn, saga, Event::Resolve(call, Outcome::Ok)),
        Resolution::Refused => {
            store::apply(conn, saga, Event::Resolve(call, Outcome::Refused("a person said so".into())))
        }
    }
}

/// [`resolve`], for a caller that has the saga's code, and so can refuse a missing reply at once.
pub fn resolve_with_plan(
    conn: &mut PgConnection,
    saga: &mut Record,
    plan: &Plan,
    resolution: Resolution,
) -> Result<(), Error> {
    if let Resolution::Ok(reply) = &resolution
        && plan.version == saga.plan.version
        && plan.shape() == saga.plan.shape()
        && let Some((step, attempt)) = saga.progress.current()
        && !attempt.undo
        && let Some(problem) = plan.steps[step].missing_reply(reply.is_some())
    {
        return Err(Error::Invalid(format!("the saga {} cannot be resolved: {problem}", saga.id)));
    }
    resolve(conn, saga, resolution, false)
}

pub fn forget(conn: &mut PgConnection, saga: &mut Record) -> Result<(), Error> {
    if sql::one(conn, "SELECT outbox.forget_saga($1::uuid)", &[&saga.id])? {
        return Ok(());
    }
    Err(Error::Invalid(format!("the saga {} has not ended: cancel it, or let it finish", saga.id)))
}

/// Fires a step's deadline, unless the saga is busy, or the deadline is held or has moved past `until`.
pub fn fire(conn: &mut PgConnection, id: &str, step: &str, until: DateTime<Utc>) -> Result<(), Error> {
    sql::atomically(conn, |conn| {
        if !sql::one::<bool>(conn, "SELECT outbox.take_deadline($1::uuid, $2, $3)", &[&id, &step, &until])? {
            return Ok(());
        }
        match store::lock(conn, id) {
            Ok(None) => Ok(()),
            Ok(Some(mut saga)) => {
                let event = saga.plan.step_named(step).map_or(Event::Overdue, Event::Timeout);
                store::apply(conn, &mut saga, event)
            }
            // One unreadable saga must not stop the timers of all others.
            Err(error @ Error::Decode { .. }) => {
                sql::run(conn, "SELECT outbox.mark_stuck($1::uuid, NULL, 0, $2)", &[&id, &error.to_string()]).map(drop)
            }
            Err(error) => Err(error),
        }
    })
}
