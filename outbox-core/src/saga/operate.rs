//! The moves that need no closure: those of a person, and of the relay's timers.

use chrono::{DateTime, Utc};
use serde_json::Value;

use super::{
    moves::Moves,
    plan::Plan,
    progress::Call,
    record::Record,
    store,
    transition::{Event, FromParent, Outcome},
};
use crate::{
    Error, Objection,
    database::{self, Driver, Transaction},
};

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

/// What a person can do to a saga.
#[derive(Clone)]
pub enum Operation {
    Retry,
    /// With `force`, even though the step's command may still start.
    Resolve {
        resolution: Resolution,
        force: bool,
        /// The path of an open step. With none, it is the current one.
        step: Option<String>,
    },
    Cancel,
    Forget,
}

/// Performs an operation under the saga's row lock. Fails with [`Error::NoRow`] if the saga is
/// gone.
///
/// `seen_move` is the last move that the person saw. If the saga has moved since, their decision
/// was about something else, and so it is refused.
///
/// A caller that has the saga's code passes `own_plan`. A missing reply is then refused at once.
pub async fn perform(
    conn: &mut dyn Driver,
    id: &str,
    seen_move: Option<i64>,
    operation: Operation,
    own_plan: Option<&Plan>,
) -> Result<(), Error> {
    let transaction = Transaction::join_or_begin(conn).await?;
    let work = async {
        let saga = &mut store::lock(conn, id).await?.ok_or(Error::NoRow)?;
        if let Some(seen) = seen_move {
            let last: i64 =
                database::one(conn, "SELECT outbox.last_move($1::uuid)", &[&id]).await?;
            if seen != last {
                return Err(saga.objects(Objection::Moved));
            }
        }
        match operation {
            Operation::Retry => retry(conn, saga).await,
            Operation::Cancel => store::apply(conn, saga, Event::Cancel).await,
            Operation::Forget => forget(conn, saga).await,
            Operation::Resolve {
                resolution,
                force,
                step,
            } => {
                if let Some(plan) = own_plan {
                    check_reply(saga, plan, &resolution)?;
                }
                resolve(conn, saga, resolution, force, step.as_deref()).await
            }
        }
    };
    let result = work.await;
    transaction.end(conn, result).await
}

async fn retry(conn: &mut dyn Driver, saga: &mut Record) -> Result<(), Error> {
    if saga.is_marked_stuck && saga.progress.stuck().is_none() {
        // A closure failed. Clearing the mark runs it again. The reply may have been at fault, so
        // its participant is asked anew.
        let mut moves = Moves::default();
        saga.update_stuck_mark(&mut moves);
        store::write(conn, &moves).await?;
        return store::apply(conn, saga, Event::AskAgain).await;
    }
    store::apply(conn, saga, Event::Retry).await
}

fn check_reply(saga: &Record, plan: &Plan, resolution: &Resolution) -> Result<(), Error> {
    if let Resolution::Ok(reply) = resolution
        && plan.version == saga.plan.version
        && plan.shape() == saga.plan.shape()
        && let Some((id, attempt)) = saga.current()
        && !attempt.undo
        && let Some(problem) = plan.steps[id.step].missing_reply(reply.is_some())
    {
        return Err(Error::Invalid(format!(
            "the saga {} cannot be resolved: {problem}",
            saga.id
        )));
    }
    Ok(())
}

async fn resolve(
    conn: &mut dyn Driver,
    saga: &mut Record,
    resolution: Resolution,
    force: bool,
    path: Option<&str>,
) -> Result<(), Error> {
    if saga.progress.waits_for_parent() {
        // Its parent may have been lost, so a person may say how that ended.
        let word = match resolution {
            _ if !force => return Err(saga.objects(Objection::ParentDecides)),
            Resolution::Ok(_) => FromParent::Completed,
            Resolution::Refused => FromParent::Compensated,
        };
        return store::apply(conn, saga, Event::Parent(word)).await;
    }
    let open_at = |path| {
        let id = saga.plan.parse_path(path)?;
        Some((id, saga.progress.attempt(&saga.plan, id)?))
    };
    let Some((id, attempt)) = path.map_or_else(|| saga.current(), open_at) else {
        let reason = if saga.progress.ended {
            Objection::Ended
        } else {
            Objection::NothingToResolve
        };
        return Err(saga.objects(reason));
    };
    let call = Call::of(id, attempt);
    let (step, path) = (&saga.plan.steps[id.step], saga.plan.path(id));
    let is_answered = attempt.has_final_answer() || !attempt.unanswered && attempt.error.is_some();
    if !force && !is_answered && step.action.is_command() {
        let expiry = "SELECT outbox.call_expiry($1::uuid, $2)";
        if let Some(until) = database::one(conn, expiry, &[&saga.id, &path]).await? {
            return Err(saga.objects(Objection::MayStillStart { step: path, until }));
        }
    }
    let event = match resolution {
        Resolution::Ok(Some(_)) if step.action.is_decision() => {
            return Err(Error::Invalid(format!(
                "{path} takes no reply, so that would be lost: leave it out, or retry the saga"
            )));
        }
        // Some release reads this reply. Only a worker knows whether its own code does, and
        // whether the reply decodes.
        Resolution::Ok(reply) if step.reads_reply && !call.undo => {
            let reply = reply.map(|json| json.to_string()).unwrap_or_default();
            store::post_resolution(conn, saga, call, reply.as_bytes()).await?;
            // The saga may turn back before then, and must know that this step was done by hand.
            Event::Vouch(call)
        }
        Resolution::Ok(_) => Event::Resolve(call, Outcome::Ok),
        Resolution::Refused => Event::Resolve(call, Outcome::Refused("a person said so".into())),
    };
    store::apply(conn, saga, event).await
}

async fn forget(conn: &mut dyn Driver, saga: &Record) -> Result<(), Error> {
    if database::one(conn, "SELECT outbox.forget_saga($1::uuid)", &[&saga.id]).await? {
        return Ok(());
    }
    Err(saga.objects(Objection::NotEnded))
}

/// Fires a step's deadline, unless the saga is busy, or the deadline is held or has moved past
/// `until`.
pub async fn fire(
    conn: &mut dyn Driver,
    id: &str,
    step: &str,
    until: DateTime<Utc>,
) -> Result<(), Error> {
    let transaction = Transaction::join_or_begin(conn).await?;
    let work = async {
        let take = "SELECT outbox.take_deadline($1::uuid, $2, $3)";
        if !database::one::<bool>(conn, take, &[&id, &step, &until]).await? {
            return Ok(());
        }
        match store::lock(conn, id).await {
            Ok(None) => Ok(()),
            Ok(Some(mut saga)) => {
                let event = saga
                    .plan
                    .parse_path(step)
                    .map_or(Event::Overdue, Event::Timeout);
                store::apply(conn, &mut saga, event).await
            }
            // One unreadable saga must not stop the timers of all others.
            Err(error @ Error::Decode { .. }) => {
                let mark = "SELECT outbox.mark_stuck($1::uuid, NULL, 0, $2)";
                database::run(conn, mark, &[&id, &error.to_string()]).await
            }
            Err(error) => Err(error),
        }
    };
    let result = work.await;
    transaction.end(conn, result).await
}
