//! Looking at sagas by id, and moving them without their closures.

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use outbox_core::{
    Error,
    database::{Driver, Transaction},
    row,
    saga::{
        operate::{self, Operation, Resolution},
        plan::{Action, Plan},
        progress::{Call, Phase, Progress, Stuck},
        requests::{self, HistoryLine},
        store::from_stored,
        transition::{Event, NOT_RESOLVED, RESOLVING, UNDO_ANSWERED, transition},
    },
};
use serde::Serialize;
use serde_json::Value;

use super::{
    Filter,
    audit::{self, Person},
    status::COUNT_LIMIT,
    timeline,
};
use crate::database::sql;

/// In the order that lists show them.
pub const STATES: [&str; 5] = [
    "stuck",
    "compensating",
    "running",
    "completed",
    "compensated",
];

row! {
    #[derive(Serialize)]
    pub struct Summary {
        pub id: String,
        pub name: String,
        pub key: String,
        pub state: String,
        pub step: Option<String>,
        pub version: i32,
        pub created_at: DateTime<Utc>,
        pub updated_at: DateTime<Utc>,
        /// An action names this, and is refused if the saga has moved since.
        pub last_move: i64,
    }
}

#[derive(Serialize)]
pub struct Whole {
    #[serde(flatten)]
    pub summary: Summary,
    pub data: Option<Value>,
    /// Why it is stuck.
    pub problem: Option<String>,
    /// For a child: the id of its parent saga, which may be another service's.
    pub parent: Option<String>,
    /// The key of the child saga that it waits for, in that child's service.
    pub child_key: Option<String>,
    /// The signals that came early, and that no wait has taken.
    pub unread_signals: Vec<String>,
    #[serde(skip)]
    pub may_cancel: bool,
    pub steps: Vec<timeline::StepView>,
    pub history: Vec<HistoryLine>,
}

impl Whole {
    /// The start of a history, how many lines come between, and its end. A short one is all start.
    pub fn abridged_history(&self) -> (&[HistoryLine], usize, &[HistoryLine]) {
        const FIRST: usize = 50;
        const LAST: usize = 150;
        match self.history.len().saturating_sub(FIRST + LAST) {
            0 => (&self.history, 0, &[]),
            between => (
                &self.history[..FIRST],
                between,
                &self.history[FIRST + between..],
            ),
        }
    }

    /// Whether it is stuck because a step that was resolved by hand must be reversed by hand. A
    /// retry cannot help then.
    pub fn needs_reversal(&self) -> bool {
        matches!(&self.history[..], [.., answered, _stuck] if answered.event == UNDO_ANSWERED)
    }
}

/// Stuck sagas first, then unfinished ones, each kind newest first.
pub fn list(conn: &mut PgConnection, filter: &Filter, limit: i64) -> Result<Vec<Summary>, Error> {
    let mut sagas = Vec::new();
    for state in STATES.iter().filter(|state| filter.allows_state(state)) {
        // A key is looked up through the plans' names, since the index begins with the name.
        sagas.extend(sql::all(
            conn,
            "SELECT id::text, name, key, state, step, version, created_at, updated_at,
             outbox.last_move(id) FROM outbox.saga
             WHERE state = $2 AND ($1 ->> 'name' IS NULL OR name = $1 ->> 'name')
               AND ($1 ->> 'key' IS NULL OR name = ANY (ARRAY(SELECT name FROM outbox.plan))
                   AND key = $1 ->> 'key')
               AND ($1 ->> 'step' IS NULL OR $1 ->> 'step' IN (step, outbox.planned_name(step)))
               AND ($1 ->> 'version' IS NULL OR version = ($1 ->> 'version')::integer)
               AND ($1 ->> 'older_than' IS NULL
                   OR created_at < now() - make_interval(secs => ($1 ->> 'older_than')::float8))
               AND ($1 ->> 'newer_than' IS NULL
                   OR created_at > now() - make_interval(secs => ($1 ->> 'newer_than')::float8))
             ORDER BY created_at DESC LIMIT $3",
            &[&filter.to_json()?, state, &(limit - sagas.len() as i64)],
        )?);
    }
    Ok(sagas)
}

row! {
    #[derive(Serialize)]
    pub struct StuckGroup {
        pub name: String,
        pub step: Option<String>,
        pub count: i64,
        pub since: DateTime<Utc>,
    }
}

pub fn stuck_summary(conn: &mut PgConnection) -> Result<Vec<StuckGroup>, Error> {
    sql::all(
        conn,
        "SELECT name, outbox.planned_name(step), count(*), min(updated_at)
         FROM (SELECT * FROM outbox.saga WHERE state = 'stuck' LIMIT $1) stuck
         GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 20",
        &[&COUNT_LIMIT],
    )
}

pub fn has_plan(conn: &mut PgConnection, name: &str) -> Result<bool, Error> {
    sql::one(
        conn,
        "SELECT EXISTS (SELECT FROM outbox.plan WHERE name = $1)",
        &[&name],
    )
}

pub fn find(conn: &mut PgConnection, id: &str) -> Result<Summary, Error> {
    sql::all(
        conn,
        "SELECT id::text, name, key, state, step, version, created_at, updated_at,
         outbox.last_move(id) FROM outbox.saga
         WHERE id = substring(lower($1) FROM
             '^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$')::uuid",
        &[&id.trim()],
    )?
    .pop()
    .ok_or_else(|| {
        Error::Invalid(format!(
            "there is no saga with the id {id:?}: `outbox-relay saga list` shows the ids"
        ))
    })
}

/// The saga as a person saw it: at the move that they name, or else as it stands now.
pub fn as_seen(conn: &mut PgConnection, id: &str, at_move: Option<i64>) -> Result<Summary, Error> {
    let saga = find(conn, id)?;
    Ok(Summary {
        last_move: at_move.unwrap_or(saga.last_move),
        ..saga
    })
}

pub fn show(conn: &mut PgConnection, id: &str) -> Result<Whole, Error> {
    let summary = find(conn, id)?;
    let (data, progress, plan, problem): (String, Value, Value, Option<String>) = sql::one(
        conn,
        "SELECT data, progress, definition, (SELECT min(error) FROM outbox.dead_letter
         WHERE saga_id = saga.id)
         FROM outbox.saga JOIN outbox.plan USING (name, version) WHERE id = $1::uuid",
        &[&summary.id],
    )?;
    let (plan, mut progress): (Plan, Progress) = (from_stored(plan)?, from_stored(progress)?);
    let history = history(conn, &summary.id)?;
    let retired = retired_items(conn, &summary.id)?;
    let blamed = summary.step.as_deref().filter(|_| summary.state == "stuck");
    let current = progress
        .current(&plan, blamed)
        .map(|(id, attempt)| Call::of(id, attempt));
    // After a failed closure the saga is stuck, although no step says so.
    if let Some(call) = current.filter(|_| blamed.is_some())
        && let Some(Phase::Open(attempt)) = progress.phase_mut(&plan, call.id)
    {
        attempt.stuck.get_or_insert(Stuck::OutOfRetries);
    }
    let steps = timeline::steps(&plan, &progress, &retired, &history);
    let parent = match progress.as_child {
        Some(_) => {
            let caller = "SELECT id::text FROM outbox.parse_call($1) WHERE origin = 'saga'";
            sql::all(conn, caller, &[&summary.key])?.pop()
        }
        None => None,
    };
    let child = current.filter(|call| matches!(plan.steps[call.id.step].action, Action::Child(_)));
    // Only a step's first generation is ever undone.
    let started = child.map(|call| {
        if call.undo {
            Call {
                undo: false,
                generation: 0,
                ..call
            }
        } else {
            call
        }
    });
    let child_key = started.map(|call| call.correlation_id(&summary.id, &plan));
    Ok(Whole {
        data: serde_json::from_str(&data).ok(),
        problem,
        parent,
        child_key,
        unread_signals: unread_signals(conn, &summary.id)?,
        may_cancel: progress.undoing.is_none()
            && transition(&plan, &mut progress, Event::Cancel).is_ok(),
        steps,
        history,
        summary,
    })
}

fn unread_signals(conn: &mut PgConnection, id: &str) -> Result<Vec<String>, Error> {
    let read = "SELECT format('%s with the id %s', name, id) FROM outbox.saga_signal
        WHERE saga_id = $1::uuid AND NOT is_taken
        UNION ALL SELECT format('%s for %s', name, step) FROM outbox.saga_call
        WHERE saga_id = $1::uuid AND call IS NULL AND name IS NOT NULL";
    sql::all(conn, read, &[&id])
}

fn retired_items(conn: &mut PgConnection, id: &str) -> Result<timeline::Retired, Error> {
    let read = "SELECT step, number, phases FROM outbox.saga_item
        WHERE saga_id = $1::uuid AND phases IS NOT NULL";
    let rows: Vec<(String, i32, Value)> = sql::all(conn, read, &[&id])?;
    rows.into_iter()
        .map(|(step, number, phases)| Ok(((step, number.unsigned_abs()), from_stored(phases)?)))
        .collect()
}

/// `seen` is the saga as the person saw it.
pub fn act(
    conn: &mut PgConnection,
    seen: &Summary,
    operation: Operation,
    person: &Person,
) -> Result<(), Error> {
    let name = match &operation {
        Operation::Retry => "saga retry",
        Operation::Cancel => "saga cancel",
        Operation::Forget => "saga forget",
        Operation::Resolve {
            resolution, force, ..
        } => match (resolution, force) {
            (Resolution::Ok(_), false) => "saga resolve --ok",
            (Resolution::Ok(_), true) => "saga resolve --ok --force",
            (Resolution::Refused, false) => "saga resolve --refused",
            (Resolution::Refused, true) => "saga resolve --refused --force",
        },
    };
    sql::atomically(conn, |conn| {
        sql::on(conn, async |conn| perform(conn, seen, operation).await)?;
        audit::record(conn, person, name, std::slice::from_ref(&seen.id))
    })
}

async fn perform(conn: &mut dyn Driver, seen: &Summary, operation: Operation) -> Result<(), Error> {
    operate::perform(conn, &seen.id, Some(seen.last_move), operation, None).await
}

/// Whether the saga allows the operation now. It tries it, and rolls back.
pub fn rehearse(
    conn: &mut PgConnection,
    seen: &Summary,
    operation: Operation,
) -> Result<(), Error> {
    sql::on(conn, async |conn| {
        let transaction = Transaction::begin(conn, Duration::from_secs(5)).await?;
        let result = perform(conn, seen, operation).await;
        transaction.roll_back(conn).await;
        result
    })
}

fn history(conn: &mut PgConnection, id: &str) -> Result<Vec<HistoryLine>, Error> {
    sql::on(conn, async |conn| requests::history(conn, id).await)
}

/// Acts on each that allows it, and returns how many did. Others may have moved since they were
/// listed.
pub fn act_on_each(
    conn: &mut PgConnection,
    seen: &[Summary],
    operation: &Operation,
    person: &Person,
) -> Result<usize, Error> {
    seen.iter().try_fold(0, |done, saga| {
        match act(conn, saga, operation.clone(), person) {
            Ok(()) => Ok(done + 1),
            Err(Error::NotAllowed { .. } | Error::NoRow) => Ok(done),
            Err(error) => Err(error),
        }
    })
}

/// Acts, and returns the saga afterwards. If a worker must read a resolved reply, waits a moment
/// for that, and returns `None` if none has.
pub fn act_and_watch(
    conn: &mut PgConnection,
    seen: &Summary,
    operation: Operation,
    person: &Person,
) -> Result<Option<Summary>, Error> {
    let known = history(conn, &seen.id)?.len();
    act(conn, seen, operation, person)?;
    for _ in 0..100 {
        let new_lines = Vec::from_iter(history(conn, &seen.id)?.into_iter().skip(known));
        let waits_for_worker = new_lines
            .first()
            .is_some_and(|line| line.event == RESOLVING);
        match new_lines
            .iter()
            .find(|line| ["resolved", NOT_RESOLVED].contains(&line.event.as_str()))
        {
            Some(line) if line.event == NOT_RESOLVED => {
                return Err(Error::Invalid(format!(
                    "it was not resolved: {}",
                    line.detail.as_deref().unwrap_or_default()
                )));
            }
            None if waits_for_worker => {}
            _ => return find(conn, &seen.id).map(Some),
        }
        std::thread::sleep(Duration::from_millis(30));
    }
    Ok(None)
}
