//! What keeps failing in this process.
//!
//! Each duty notes its errors here, and says when it works again. `escalate` turns whatever lasts
//! into an alert. So no duty needs an alert of its own in order to be heard.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

/// The reason of a duty's failure. It becomes an alert only once it has lasted.
pub const DUTY_FAILING: &str = "duty_failing";
/// A failure that is not noted again for this long is over. No try takes longer.
const FORGET_AFTER: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct Failure {
    pub reason: &'static str,
    /// The duty's name.
    pub name: &'static str,
    pub error: String,
    pub since: Instant,
    last: Instant,
}

#[derive(Clone, Default)]
pub struct Failures(Arc<Mutex<BTreeMap<&'static str, Failure>>>);

impl Failures {
    pub fn note(&self, duty: &'static str, error: impl ToString) {
        self.set(DUTY_FAILING, duty, Some(error.to_string()));
    }

    pub fn clear(&self, duty: &'static str) {
        self.set(DUTY_FAILING, duty, None);
    }

    /// Notes an error, or with `None`, that there is none any more.
    pub fn set(&self, reason: &'static str, name: &'static str, error: Option<String>) {
        let mut failures = self.current();
        let since = failures.remove(name).map(|earlier| earlier.since);
        if let Some(error) = error {
            let last = Instant::now();
            let since = since.unwrap_or(last);
            failures.insert(
                name,
                Failure {
                    reason,
                    name,
                    error,
                    since,
                    last,
                },
            );
        }
    }

    /// Notes an error that stops every duty. Their own errors are the same trouble, and would
    /// otherwise be reported once it is over.
    pub fn note_for_all(&self, duty: &'static str, error: impl ToString) {
        self.note(duty, error);
        self.current()
            .retain(|name, failure| *name == duty || failure.reason != DUTY_FAILING);
    }

    /// For a standby, which has no duties.
    pub fn clear_all(&self) {
        self.current().clear();
    }

    pub fn list(&self) -> Vec<Failure> {
        self.current().values().cloned().collect()
    }

    fn current(&self) -> MutexGuard<'_, BTreeMap<&'static str, Failure>> {
        let mut failures = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        failures.retain(|_, failure| failure.last.elapsed() < FORGET_AFTER);
        failures
    }
}
