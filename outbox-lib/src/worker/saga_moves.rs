//! How a worker moves sagas on the events that wait for them in the inbox.
//!
//! A user's transaction may update an order and then signal or cancel its saga, while the saga's
//! hook updates the same order. If the worker held the saga's row during the hook, the two would
//! deadlock. So it runs the hook first, and then takes the row without waiting. If that fails, it
//! rolls back and tries again.

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use outbox_core::{
    Error,
    database::Driver,
    inbox::{self, Claimed, SagaEvent},
    locks::Acting,
    saga::{
        events::decide,
        moves::{Moves, Record},
        store,
    },
};

use super::session::Session;
use crate::{
    Answer, Context, Failure,
    handler::erased::{self, AppState, Handler},
    saga::definition::Definition,
};

/// Closures that take longer than this in all are better spread over the slots.
const SHARED_TIME: Duration = Duration::from_millis(100);

/// The handler of the events for one plan's sagas. Its name is the one in `outbox.plan_inbox`.
pub fn handler(saga: Arc<Definition>) -> Handler {
    let name = format!("outbox.saga:{}:{}", saga.name(), saga.code.plan.version);
    Handler::transactional(&name, move |conn, cx, state| {
        let saga = saga.clone();
        Box::pin(async move {
            let reserved = || Failure::never("names that start with `outbox.` are reserved");
            let event = cx.0.event.as_ref().ok_or_else(reserved)?;
            if saga.on_completed.is_some() || saga.on_compensated.is_some() {
                apply_with_hook(conn, &saga, event, &cx.0.payload, state).await?;
            } else {
                apply_locked(conn, &saga, event, &cx.0.payload)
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
    body: &[u8],
) -> Result<(), Error> {
    let Some(mut record) = store::lock_for_worker(conn, &saga.code, &event.saga).await? else {
        return Ok(());
    };
    store::write(conn, &decide(&mut record, &saga.code, event, body)?).await
}

async fn apply_with_hook(
    conn: &mut dyn Driver,
    saga: &Definition,
    event: &SagaEvent,
    body: &[u8],
    state: &AppState,
) -> Result<(), Failure> {
    let read = store::read_for_worker(conn, &saga.code, &event.saga)
        .await
        .map_err(Failure::of_ours)?;
    let Some((mut record, as_of)) = read else {
        return Ok(());
    };
    let moves = decide(&mut record, &saga.code, event, body).map_err(Failure::of_ours)?;
    if runs_hook(saga, &record, &moves) {
        let acting = Acting::begin(conn, &record.id, "end")
            .await
            .map_err(Failure::of_ours)?;
        match (
            &record.progress.undoing,
            &saga.on_completed,
            &saga.on_compensated,
        ) {
            (None, Some(hook), _) => hook(conn, &record.data, &(), state).await?,
            (Some(why), _, Some(hook)) => hook(conn, &record.data, why, state).await?,
            _ => {}
        }
        acting.end(conn).await.map_err(Failure::of_ours)?;
        store::run_deferred_checks(conn)
            .await
            .map_err(Failure::of_ours)?;
    }
    store::write_if_unchanged(conn, &record.id, as_of, &moves)
        .await
        .map_err(Failure::of_ours)
}

fn runs_hook(saga: &Definition, record: &Record, moves: &Moves) -> bool {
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
        let events = jobs.iter().filter_map(|job| job.0.event.as_ref());
        let ids = Vec::from_iter(events.map(|event| event.saga.as_str()));
        let records = store::lock_free(conn, &saga.code, &ids).await?;
        let (moves, done) = decide_together(saga, records, jobs);
        store::write(conn, &moves).await?;
        inbox::complete_saga_events(conn, &done).await?;
        Ok(done.iter().map(|job| job.id).collect())
    };
    let result = work.await;
    session.end(result).await
}

fn decide_together<'a>(
    saga: &Definition,
    records: Vec<Record>,
    jobs: &'a [Arc<Context>],
) -> (Moves, Vec<&'a Claimed>) {
    let mut records = HashMap::<_, _>::from_iter(
        records
            .into_iter()
            .map(|record| (record.id.clone(), record)),
    );
    let (mut moves, mut done) = (Moves::default(), Vec::new());
    let began = Instant::now();
    for job in jobs
        .iter()
        .map(|job| &job.0)
        .take_while(|_| began.elapsed() < SHARED_TIME)
    {
        let Some(event) = &job.event else { continue };
        // Removed, since a saga can be in the moves only once.
        let Some(mut record) = records.remove(&event.saga) else {
            continue;
        };
        let decided = catch_unwind(AssertUnwindSafe(|| {
            decide(&mut record, &saga.code, event, &job.payload)
        }));
        if let Ok(Ok(decided)) = decided
            && !runs_hook(saga, &record, &decided)
        {
            moves.append(decided);
            done.push(job);
        }
    }
    (moves, done)
}
