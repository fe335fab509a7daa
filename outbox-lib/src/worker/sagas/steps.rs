//! Runs a saga's local and external steps.
//!
//! An external step is a command to this service, behind the barrier. So is a local step that
//! release 0.1.0 has sent, or that a person has resolved. Any other local step is direct:
//!
//! 1. [`begin`] reads the saga with no lock, and drops the step if it is no longer open.
//! 2. The user's SQL runs.
//! 3. The saga's move is written in the same transaction, if the step is still open. That never waits for
//!    the saga's row, since a user's transaction may hold it and wait for the step's own writes.
//!
//! So a direct step has run if, and only if, its saga says so.
//!
//! If another direct step follows, the same slot goes straight on to it, and needs no new reading.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_lite::FutureExt;
use outbox_core::{
    Error, context,
    database::Driver,
    inbox::{self, Claimed},
    locks,
    saga::{
        children,
        code::Input,
        data::{self, Stored},
        moves::Moves,
        moving::Moving,
        plan::Action,
        progress::Call,
        record::Record,
        store,
        transition::{Event, Outcome},
    },
};

use super::moves::runs_hook;
use crate::{
    Context, Failure,
    handler::{
        context::{NextStep, StepState},
        erased::Handler,
    },
    saga::definition::{Definition, OwnStep, Work},
};

pub fn handler(saga: Arc<Definition>, own: &OwnStep) -> Handler {
    let name = saga.code.plan.handler_name(own.step, own.undo);
    match own.work.clone() {
        Work::External(work) => Handler::external(&name, move |cx, state| {
            let work = work.clone();
            Box::pin(async move { work(&input(cx)?, cx, state).await })
        }),
        Work::Local(work) => Handler::transactional(&name, move |conn, cx, state| {
            let (saga, work) = (saga.clone(), work.clone());
            Box::pin(async move {
                let reply = work(conn, &input(cx)?, state).await?;
                let begun = cx.step().saga.take();
                if let Some((record, call)) = begun {
                    let reply = reply.as_deref().unwrap_or_default();
                    save(conn, &saga, cx, record, call, reply)
                        .await
                        .map_err(Failure::of_ours)?;
                }
                Ok(reply)
            })
        }),
    }
}

fn input(cx: &Context) -> Result<Input, Failure> {
    cx.step()
        .input
        .take()
        .ok_or_else(|| "its saga has been forgotten".into())
}

/// Before the barrier, for a step that has a command. If its input does not decode, the saga is at
/// fault, and the step has not been tried.
///
/// The payload has the data as it was at the first send, or inside a `for_each` only the item. A
/// copy of the data for each item would take quadratic space.
pub async fn prepare(
    conn: &mut dyn Driver,
    saga: &Definition,
    own: &OwnStep,
    cx: &Context,
) -> Result<(), Error> {
    let (job, code) = (&cx.0, &saga.code);
    *cx.step() = StepState {
        blames_saga: true,
        ..StepState::default()
    };
    let payload = String::from_utf8_lossy(&job.payload).into_owned();
    let has_item = code
        .plan
        .around(own.step)
        .any(|block| code.plan.steps[block].action == Action::ForEach);
    let mut sent = Input {
        data: Stored::new(payload.clone()),
        item: None,
    };
    let input = if !has_item && (own.decodes)(&sent).is_ok() {
        Some(sent)
    } else if let Some(awaited) = &job.awaited
        && let Some(id) = code.plan.parse_path(&awaited.call.step)
        && let Some(mut record) = store::read(conn, code, &awaited.call.id).await?
    {
        sent = Input {
            data: record.data(conn, code).await?,
            item: has_item.then_some(payload),
        };
        if (own.decodes)(&sent).is_err() {
            // A person may have repaired the stored item since.
            sent = record.input(conn, code, id).await?;
            (own.decodes)(&sent)?;
        }
        Some(sent)
    } else {
        None
    };
    *cx.step() = StepState {
        input,
        ..StepState::default()
    };
    Ok(())
}

/// In place of the barrier, for a direct step. Returns whether it should run.
pub async fn begin(conn: &mut dyn Driver, saga: &Definition, cx: &Context) -> Result<bool, Error> {
    let (job, code) = (&cx.0, &saga.code);
    let StepState {
        may_go_on, carried, ..
    } = std::mem::take(&mut *cx.step());
    *cx.step() = StepState {
        may_go_on,
        blames_saga: true,
        ..StepState::default()
    };
    let call = job
        .awaited
        .as_ref()
        .and_then(|awaited| Call::in_plan(&awaited.call, &code.plan));
    let record = match carried {
        Some(record) => Some(record),
        None => store::begin_local_step(conn, code, job).await?,
    };
    let begun = record.zip(call);
    let Some((mut record, call)) = begun.filter(|(record, call)| may_run(record, *call)) else {
        inbox::complete(conn, job, Some(b"null")).await?;
        return Ok(false);
    };
    let input = Some(record.input(conn, code, call.id).await?);
    *cx.step() = StepState {
        may_go_on,
        input,
        saga: Some((record, call)),
        ..StepState::default()
    };
    Ok(true)
}

fn may_run(record: &Record, call: Call) -> bool {
    record.progress.may_run_directly(&record.plan, call)
}

async fn save(
    conn: &mut dyn Driver,
    saga: &Definition,
    cx: &Context,
    mut record: Record,
    call: Call,
    reply: &[u8],
) -> Result<(), Error> {
    // Other steps may have moved the saga meanwhile. If this one is no longer open, the write below
    // fails.
    if record.progress.open().len() > 1
        && let Some(fresh) = store::lock_if_soon_free(conn, &saga.code, &record.id).await?
        && may_run(&fresh, call)
    {
        record = fresh;
    }
    let mut moves = decide(conn, saga, cx, &mut record, call, reply).await?;
    // A loop could keep a worker to itself, so its steps queue with all other messages.
    let may_go_on = cx.step().may_go_on;
    let next = moves
        .local_steps
        .pop_if(|step| may_go_on && step.typed_call.id.indexes.is_empty());
    let next = store::write_if_unchanged(conn, &mut record, moves, &cx.0, next.as_ref()).await?;
    let mut state = cx.step();
    state.is_completed = true;
    state.next = next.map(|job| NextStep {
        at_once: setup_at_once(&record, &job).map(|setup| (record, setup)),
        job,
    });
    Ok(())
}

/// What stands in for `begin_local_step`, if the saga is plain enough for that. Other branches may
/// move it at any time, its items' cache is not kept up, and a context is set by SQL.
fn setup_at_once(record: &Record, next: &Claimed) -> Option<String> {
    let is_plain = record.progress.open().len() == 1
        && record.progress.items == 0
        && context::headers_of(next).is_none();
    let owner = children::root_of(record).unwrap_or(record.id.clone());
    locks::act_for(&owner, &next.awaited.as_ref()?.call.direction, next.id).filter(|_| is_plain)
}

/// Begins what comes next, unless that fails or would run a hook. Those then get a transaction of
/// their own, so that they cannot fail a step that has succeeded.
async fn decide(
    conn: &mut dyn Driver,
    saga: &Definition,
    cx: &Context,
    after: &mut Record,
    call: Call,
    reply: &[u8],
) -> Result<Moves, Error> {
    let (code, event) = (Some(&saga.code), Event::Reply(call, Outcome::Ok));
    let before = after.clone();
    let whole = Moving::new(conn, after, code).only(event.clone(), reply);
    match AssertUnwindSafe(whole).catch_unwind().await {
        Ok(Ok(moves)) if !runs_hook(saga, after, &moves) => return Ok(moves),
        Ok(Err(error @ Error::Database(_))) => return Err(error),
        _ => *after = before,
    }
    cx.step().blames_saga = true;
    let moves = Moving::new(conn, after, code)
        .without_advancing()
        .only(event, reply)
        .await?;
    cx.step().blames_saga = false;
    Ok(moves)
}

/// Call it before recording the failure of one of these steps. Returns whether the saga is at
/// fault, and not the step.
pub async fn note_failure(
    conn: &mut dyn Driver,
    saga: &Definition,
    step: usize,
    cx: &Context,
    failure: &Failure,
) -> Result<bool, Error> {
    let error = failure.error().and_then(|error| error.downcast_ref());
    let is_undecodable =
        matches!(error, Some(crate::Error::Decode { what, .. }) if what == data::WHAT);
    let blames_saga = is_undecodable || cx.step().blames_saga;
    let timeout = (!blames_saga).then_some(saga.code.plan.steps[step].timeout);
    inbox::note_local_failure(conn, &cx.0, timeout).await?;
    Ok(blames_saga)
}
