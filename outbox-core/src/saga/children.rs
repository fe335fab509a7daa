//! Child sagas. A child is a command whose handler is a saga.
//!
//! ```text
//! parent                             child's service
//! step  -- NAME ------------------>  starts the child, and defers its answer
//!       <-- ok, or refused --------  when its steps are done, or have been undone
//! undo  -- outbox.undo:NAME ------>  compensates the child, and then answers
//! end   -- outbox.verdict:NAME --->  the child completes, and runs its `on_completed`
//! ```
//!
//! The first three are ordinary calls behind the barrier, so the child starts at most once, and
//! never after its undo. A child's key is the id of the call that started it.
//!
//! Locks belong to the root saga. Its id is a header of every command below it. `sql/locks.sql`
//! says how its release reaches them all.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    code::Code,
    limits::MOST_NESTED_CHILDREN,
    plan::Kind,
    progress::AsChild,
    record::Record,
    requests::{self, StartOutcome},
    store,
    transition::{Event, FromParent},
};
use crate::{
    Error,
    database::{self, Driver},
    inbox::Claimed,
    json, outbox,
};

/// A header of the command: the parent may undo this child.
pub const UNDOABLE: &str = "outbox-undoable";
const ROOT_ID: &str = "outbox-root-id";
const ROOT_NAME: &str = "outbox-root-saga";
const DEPTH: &str = "outbox-depth";

pub fn undo_name(command: &str) -> String {
    format!("outbox.undo:{command}")
}

pub fn verdict_name(command: &str) -> String {
    format!("outbox.verdict:{command}")
}

/// `None` if the saga has no parent saga.
pub fn root_of(saga: &Record) -> Option<String> {
    Some(saga.headers.get(ROOT_ID)?.as_str()?.into())
}

/// Starts a child for a command, in the command's transaction. `headers` has the trace.
///
/// With [`Error::Invalid`], no other try could start it.
pub async fn start(
    conn: &mut dyn Driver,
    code: &Code,
    command: &Claimed,
    data: String,
    mut headers: Map<String, Value>,
) -> Result<(), Error> {
    let Some(awaited) = &command.awaited else {
        return requests::start(conn, code, &outbox::new_id(), data, headers, None)
            .await
            .map(drop);
    };
    let header = |name: &str| command.headers.as_ref()?.get(name);
    let awaits_parent = header(UNDOABLE) == Some(&Value::Bool(true));
    let depth = header(DEPTH).and_then(Value::as_u64).unwrap_or(0);
    let name = &code.plan.name;
    if awaits_parent && code.plan.steps.iter().any(|step| step.kind == Kind::Pivot) {
        return Err(Error::Invalid(format!(
            "the saga {name} has a pivot, so its parent could not undo it: \
             remove that pivot, or start it as the parent's pivot or later"
        )));
    } else if depth >= MOST_NESTED_CHILDREN {
        return Err(Error::Invalid(format!(
            "the saga {name} would be more than {MOST_NESTED_CHILDREN} child sagas deep: \
             look for sagas that start each other"
        )));
    }
    if command.idempotency_key.starts_with("saga:") {
        let root = header(ROOT_ID).filter(|id| id.as_str().is_some_and(outbox::is_id));
        let root_name = header(ROOT_NAME).or(header("outbox-saga"));
        headers.extend([
            (
                ROOT_ID.into(),
                root.cloned().unwrap_or(awaited.call.id.as_str().into()),
            ),
            (ROOT_NAME.into(), root_name.cloned().unwrap_or_default()),
            (DEPTH.into(), (depth + 1).into()),
        ]);
    }
    let as_child = Some(AsChild {
        awaits_parent,
        ..AsChild::default()
    });
    let (key, root) = (&command.idempotency_key, headers.get(ROOT_ID).cloned());
    let started = requests::start(conn, code, key, data, headers, as_child).await?;
    if let (StartOutcome::New { id }, Some(Value::String(root))) = (started, root) {
        let expect = "SELECT outbox.expect_release($1::uuid, $2::uuid)";
        database::run(conn, expect, &[&root, &id]).await?;
    }
    Ok(())
}

/// What has come of a parent's undo.
pub enum Undo {
    Done,
    /// The child answers when it has been compensated.
    Begun,
    /// A person has let the child complete.
    Impossible,
}

/// Begins to compensate the child that `call` started.
pub async fn undo(conn: &mut dyn Driver, call: &str) -> Result<Undo, Error> {
    let Some(Record { progress, .. }) = tell(conn, call, FromParent::Undo).await? else {
        return Ok(Undo::Done);
    };
    Ok(match progress.as_child {
        _ if progress.ended && progress.undoing.is_some() => Undo::Done,
        Some(child) if child.owes_undo_answer => Undo::Begun,
        _ => Undo::Impossible,
    })
}

/// Handles a message that says how a child's parent has ended.
pub async fn hear_verdict(conn: &mut dyn Driver, payload: &[u8]) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Verdict {
        call: String,
        is_completed: bool,
    }
    let verdict: Verdict = json::decode(payload).map_err(Error::decode("a parent's verdict"))?;
    let word = if verdict.is_completed {
        FromParent::Completed
    } else {
        FromParent::Compensated
    };
    tell(conn, &verdict.call, word).await.map(drop)
}

/// Returns the child afterwards, if it exists.
async fn tell(
    conn: &mut dyn Driver,
    call: &str,
    word: FromParent,
) -> Result<Option<Record>, Error> {
    // A deploy may have given the command to a saga of another name.
    let find = "SELECT id::text
        FROM (SELECT DISTINCT name FROM outbox.plan) p, outbox.find_saga(p.name, $1)";
    let Some(id) = database::optional::<String>(conn, find, &[&call]).await? else {
        return Ok(None);
    };
    let mut child = store::lock(conn, &id).await?;
    if let Some(child) = &mut child {
        store::apply(conn, child, Event::Parent(word)).await?;
    }
    Ok(child)
}
