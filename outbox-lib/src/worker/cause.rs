//! Finds the conflict, lock or outage behind a handler's error, however the handler has wrapped it.
//!
//! Following `source()` is not enough. A boxed `anyhow::Error` and `#[error(transparent)]` both hide the
//! error inside them: it cannot be downcast, and it is not among the sources. They do keep its text.
//!
//! So while a handler runs, its thread notes each such error where it arises, with its text. The handler's
//! error has that cause if it contains that text. Text alone would not do: the server may speak another
//! language, and an error may quote a payload that imitates one of ours.

use std::{cell::RefCell, collections::VecDeque, error::Error as StdError};

use diesel::{Connection, PgConnection, connection::InstrumentationEvent};

use super::{Failure, failure::Kind};
use crate::error::Trouble;

/// A handler may retry conflicts by itself, so only the latest are kept.
const KEPT: usize = 8;

thread_local! {
    /// Newest first. `None` outside a handler.
    static NOTED: RefCell<Option<VecDeque<(Trouble, String)>>> = const { RefCell::new(None) };
}

/// Notes an error that has just arisen, if this thread is running a handler.
pub fn note(error: &(dyn StdError + 'static)) {
    NOTED.with_borrow_mut(|noted| {
        if let Some((noted, trouble)) = noted.as_mut().zip(Trouble::of(error)) {
            noted.truncate(KEPT - 1);
            noted.push_front((trouble, error.to_string()));
        }
    });
}

/// Notes errors on this thread for as long as it lives.
pub struct Causes(());

impl Causes {
    pub fn start() -> Self {
        NOTED.set(Some(VecDeque::new()));
        Self(())
    }

    /// Has the connection report its errors. diesel allows one instrumentation, and the user's own stays.
    pub fn watch(&self, conn: &mut PgConnection) {
        if conn.instrumentation().is::<Reporter>() {
            return;
        }
        // diesel cannot be asked whether one is set. But its stand-in for none lies inside the connection,
        // and any other is boxed.
        let start = std::ptr::from_mut(conn).addr();
        let has_none =
            (start..=start + size_of::<PgConnection>()).contains(&std::ptr::from_mut(conn.instrumentation()).addr());
        if has_none {
            conn.set_instrumentation(Reporter);
        }
    }

    pub fn of(&self, failure: &Failure) -> Option<Trouble> {
        let Kind::Error(error) = &failure.0 else { return None };
        let noted = || {
            let text = format!("{failure:?}");
            NOTED.with_borrow(|noted| {
                noted.iter().flatten().find(|(_, noted)| text.contains(noted)).map(|(trouble, _)| trouble.clone())
            })
        };
        let recognised = || {
            let mut chain = std::iter::successors(Some(&**error as &dyn StdError), |error| (*error).source());
            chain.find_map(|error| recognise(&error.to_string()))
        };
        Trouble::of(&**error).or_else(noted).or_else(recognised)
    }
}

impl Drop for Causes {
    fn drop(&mut self) {
        NOTED.set(None);
    }
}

struct Reporter;

impl diesel::connection::Instrumentation for Reporter {
    fn on_connection_event(&mut self, event: InstrumentationEvent<'_>) {
        if let InstrumentationEvent::FinishQuery { error: Some(error), .. } = event {
            note(error);
        }
    }
}

/// The last resort, for an error that nobody noted, as on a connection that cannot report. It knows our own words
/// and PostgreSQL's English, and only at the start of an error, where no quoted payload stands.
/// An outage needs none, since it also keeps the attempt from being recorded.
fn recognise(text: &str) -> Option<Trouble> {
    const CONTENTION: [&str; 5] = [
        "the row is at version ",
        "deadlock detected",
        "could not serialize access",
        "could not obtain lock",
        "canceling statement due to lock timeout",
    ];
    if CONTENTION.iter().any(|start| text.starts_with(start)) {
        return Some(Trouble::Contention);
    }
    let (resource, _) = text.strip_prefix("outbox: ")?.rsplit_once(" is locked by the saga ")?;
    Some(Trouble::Locked(resource.into()))
}
