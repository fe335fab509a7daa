//! Finds the conflict, lock or outage behind a handler's error, however the handler has wrapped it.
//!
//! Following `source()` is not enough. A boxed `anyhow::Error` and `#[error(transparent)]` both
//! hide the error inside them: it cannot be downcast, and it is not among the sources. They do keep
//! its text.
//!
//! So while a handler runs, each such error is noted where it arises, with its text. The handler's
//! error has that cause if it contains that text. Text alone would not do: the server may speak
//! another language, and an error may quote a payload that imitates one of ours.

use outbox_core::ErrorClass;

use super::failure::Failure;
use crate::{
    error::{chain, classify},
    noted::Notes,
};

const VERSION_CONFLICT: &str = "the row is at version ";
/// How our own error starts, and PostgreSQL's in English.
const CONTENTION: [&str; 5] = [
    VERSION_CONFLICT,
    "deadlock detected",
    "could not serialize access",
    "could not obtain lock",
    "canceling statement due to lock timeout",
];

/// `notes` are those that were taken while the handler ran.
pub fn of(failure: &Failure, notes: &Notes) -> Option<ErrorClass> {
    let error = failure.error()?;
    classify(error)
        .or_else(|| notes.quoted_in(&failure.to_string()))
        .or_else(|| chain(error).find_map(|error| recognise(&error.to_string())))
}

/// sqlx notes nothing, and diesel-async misses an error that comes among the rows. If a statement
/// has really failed, the words of a conflict count anywhere in the handler's error.
pub fn after_sql_error(failure: &Failure) -> Option<ErrorClass> {
    failure.error()?;
    sounds_like_contention(&failure.to_string()).then_some(ErrorClass::Contention)
}

pub fn is_version_conflict(text: &str) -> bool {
    text.starts_with(VERSION_CONFLICT)
}

pub fn sounds_like_contention(text: &str) -> bool {
    CONTENTION.iter().any(|words| text.contains(words))
}

/// The resource and the saga's id, if the error quotes a lock's anywhere. A payload could imitate
/// that, so the caller checks that the lock exists.
pub fn quoted_lock(failure: &Failure) -> Option<(String, String)> {
    failure.error()?;
    let text = failure.to_string();
    let (before, after) = text.split_once(" is locked by the saga ")?;
    let (_, resource) = before.rsplit_once("outbox: ")?;
    let (_, saga) = after.split_once("): try again")?.0.rsplit_once('(')?;
    Some((resource.into(), saga.into()))
}

/// The last resort, for an error that nobody noted, as on a connection that cannot report. It knows
/// our own words and PostgreSQL's English, and only at the start of an error, where no quoted
/// payload stands. An outage needs none, since it also keeps the attempt from being recorded.
fn recognise(text: &str) -> Option<ErrorClass> {
    // sqlx puts this before the server's own words.
    let text = text
        .strip_prefix("error returned from database: ")
        .unwrap_or(text);
    if CONTENTION.iter().any(|start| text.starts_with(start)) {
        return Some(ErrorClass::Contention);
    }
    let (resource, _) = text
        .strip_prefix("outbox: ")?
        .rsplit_once(" is locked by the saga ")?;
    Some(ErrorClass::Locked(resource.into()))
}
