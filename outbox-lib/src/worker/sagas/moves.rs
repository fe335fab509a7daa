//! How a worker moves sagas on the events that wait for them in the inbox.
//!
//! A user's transaction may update an order and then signal or cancel its saga, while the saga's
//! hook updates the same order. If the worker held the saga's row during the hook, the two would
//! deadlock. So it runs the hook first, and then takes the row without waiting. If that fails, it
//! rolls back and tries again.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_lite::FutureExt;
use outbox_core::{
    Error,
    database::Driver,
    inbox::{self, Claimed, SagaEvent},
    locks::Acting,
    saga::{
        children,
        events::{decide, may_share_a_move},
        moves::Moves,
        record::Record,
        store,
    },
};

use crate::{
    Answer, Context, Failure,
    handler::erased::{self, AppState, Handler},
    saga::definition::Definition,
    worker::session::Session,
};

/// Closures that take longer than this in all are better spread over the slots.
const SHARED_TIME: Duration = Duration::from_millis(100);
/// The limit on a payload's size cannot be set below this. A larger reply goes through its check.
const LARGEST_UNCHECKED_REPLY: usize = 1024;

/// The handler of the events for one plan's sagas. Its name is the one in `outbox.plan_inbox`.
pub fn handler(saga: Arc<Definition>) -> Handler {
    let name = format!("outbox.saga:{}:{}", saga.name(), saga.code.plan.version);
    Handler::transactional(&name, move |conn, cx, state| {
        let saga = saga.clone();
        Box::pin(async move {
            let reserved = || Failure::never("names that start with `outbox.` are reserved");
            let event = cx.0.event.as_ref().ok_or_else(reserved)?;
            if saga.on_completed.is_some() || saga.on_compensated.is_some() {
                apply_with_hook(conn, &saga, event, cx, state).await?;
            } else {
                apply_locked(conn, &saga, event, &cx.0)
                    .await
                    .map_err(Failure::of_ours)?;
            }
            erased::encode(Answer::Now(()))
        })
    })
}

async fn apply_locked(
    conn: &mut dyn Driver,
    saga: &Definition,
    event: &SagaEvent,
    job: &Claimed,
) -> Result<(), Error> {
    let Some(mut record) = store::lock_for_worker(conn, &saga.code, &event.saga).await? else {
        return Ok(());
    };
    let moves = decide(conn, &mut record, &saga.code, &[(event, &job.payload)]).await?;
    store::write(conn, &moves).await
}

async fn apply_with_hook(
    conn: &mut dyn Driver,
    saga: &Definition,
    event: &SagaEvent,
    cx: &Context,
    state: &AppState,
) -> Result<(), Failure> {
    let job = &cx.0;
    let read = store::read_in_turn(conn, &saga.code, &event.saga).await;
    let Some(mut record) = read.map_err(Failure::of_ours)? else {
        return Ok(());
    };
    let moves = decide(conn, &mut record, &saga.code, &[(event, &job.payload)])
        .await
        .map_err(Failure::of_ours)?;
    if runs_hook(saga, &record, &moves) {
        run_hook(conn, saga, &mut record, state).await?;
    }
    let written = store::write_if_unchanged(conn, &mut record, moves, job, None).await;
    written.map_err(Failure::of_ours)?;
    cx.step().is_completed = true;
    Ok(())
}

async fn run_hook(
    conn: &mut dyn Driver,
    saga: &Definition,
    record: &mut Record,
    state: &AppState,
) -> Result<(), Failure> {
    let data = record
        .data(conn, &saga.code)
        .await
        .map_err(Failure::of_ours)?;
    let owner = children::root_of(record).unwrap_or(record.id.clone());
    let stage = format!("end:{}", record.id);
    let acting = Acting::begin(conn, &owner, &stage)
        .await
        .map_err(Failure::of_ours)?;
    match (
        &record.progress.undoing,
        &saga.on_completed,
        &saga.on_compensated,
    ) {
        (None, Some(hook), _) => hook(conn, data.text(), &(), state).await?,
        (Some(why), _, Some(hook)) => hook(conn, data.text(), why, state).await?,
        _ => {}
    }
    acting.end(conn).await.map_err(Failure::of_ours)
}

pub fn runs_hook(saga: &Definition, record: &Record, moves: &Moves) -> bool {
    moves.ends() && saga.has_hook_for(record.progress.undoing.as_ref())
}

/// Applies many events in one transaction, and returns the inbox ids of those that it has done.
///
/// Whatever could wait, fail or run a user's SQL is left for a transaction of its own, so that no
/// saga can harm another.
pub async fn apply_together(
    session: &mut Session<'_>,
    saga: &Definition,
    jobs: &[Arc<Context>],
) -> Result<Vec<i64>, Error> {
    let conn = session.begin().await?;
    let work = async {
        let events = jobs.iter().filter_map(|job| {
            let event = job
                .0
                .event
                .as_ref()
                .filter(|event| may_share_a_move(event))?;
            Some((&job.0, event, &*job.0.payload))
        });
        let done = move_together(conn, saga, events.collect()).await?;
        let done = Vec::from_iter(done.into_iter().map(|(job, _)| job));
        inbox::complete_all(conn, &done).await?;
        Ok(done.iter().map(|job| job.id).collect())
    };
    let result = work.await;
    session.end(result).await
}

/// Records the successes of a saga's external steps, and moves their sagas in the same transaction.
/// Returns the inbox ids of those that it has done. The others need a reply in the inbox.
pub async fn apply_replies(
    conn: &mut dyn Driver,
    saga: &Definition,
    replies: &[(&Claimed, &[u8])],
) -> Result<Vec<i64>, Error> {
    let events = Vec::from_iter(replies.iter().filter_map(|&(job, reply)| {
        let call = &job.awaited.as_ref()?.call;
        // If a closure has killed the process, that must not count against the step.
        let is_usual = call.direction == "do" && call.generation == 0 && !job.suspect;
        let event = SagaEvent {
            saga: call.id.clone(),
            kind: "reply".into(),
            call: Some(call.clone()),
            outcome: Some("ok".into()),
            has_locks: None,
        };
        (is_usual && reply.len() <= LARGEST_UNCHECKED_REPLY).then_some((job, event, reply))
    }));
    let events = events
        .iter()
        .map(|(job, event, reply)| (*job, event, *reply));
    let done = move_together(conn, saga, events.collect()).await?;
    if !done.is_empty() {
        inbox::complete_own_calls(conn, &done).await?;
    }
    Ok(done.iter().map(|(job, _)| job.id).collect())
}

/// Each saga makes one move, for all of its events. Returns the messages whose events it has
/// applied, with their bodies.
async fn move_together<'a>(
    conn: &mut dyn Driver,
    saga: &Definition,
    events: Vec<(&'a Claimed, &SagaEvent, &'a [u8])>,
) -> Result<Vec<(&'a Claimed, &'a [u8])>, Error> {
    let mut by_saga = HashMap::<&str, Vec<_>>::new();
    for (job, event, body) in events {
        by_saga
            .entry(&event.saga)
            .or_default()
            .push((job, event, body));
    }
    if by_saga.is_empty() {
        return Ok(Vec::new());
    }
    let ids = Vec::from_iter(by_saga.keys().copied());
    let records = store::lock_free(conn, &saga.code, &ids).await?;
    let (mut moves, mut done) = (Moves::default(), Vec::new());
    let began = Instant::now();
    for mut record in records {
        if began.elapsed() > SHARED_TIME {
            break;
        }
        let own = by_saga.remove(record.id.as_str()).unwrap_or_default();
        let events = Vec::from_iter(own.iter().map(|&(_, event, body)| (event, body)));
        let deciding = AssertUnwindSafe(decide(conn, &mut record, &saga.code, &events));
        match deciding.catch_unwind().await {
            Ok(Ok(decided)) if !runs_hook(saga, &record, &decided) => {
                moves.append(decided);
                done.extend(own.iter().map(|&(job, _, body)| (job, body)));
            }
            Ok(Err(error @ Error::Database(_))) => return Err(error),
            _ => {}
        }
    }
    store::write(conn, &moves).await?;
    Ok(done)
}
