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
/// The same for a suspended failure. A lease that keeps changing hands comes back sooner.
const FORGET_SUSPENDED_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Failure {
    pub reason: &'static str,
    /// The duty's name.
    pub name: &'static str,
    pub error: String,
    pub since: Instant,
    last: Instant,
    /// Its duty has not run since `last`, so it is not reported, and its clock stands still.
    is_suspended: bool,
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
        let since = failures.remove(name).map(|earlier| {
            if earlier.is_suspended {
                earlier.since + earlier.last.elapsed()
            } else {
                earlier.since
            }
        });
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
                    is_suspended: false,
                },
            );
        }
    }

    /// For a relay that has no term, and so no duties. Suspends every duty's failure but this one.
    ///
    /// Their errors may only be the lease's own trouble, and must not be reported once that is
    /// over. But a duty that fails in term after term must still raise its alert.
    pub fn suspend_all_but(&self, kept: &'static str) {
        for (name, failure) in self.current().iter_mut() {
            if *name != kept && failure.reason == DUTY_FAILING && !failure.is_suspended {
                (failure.is_suspended, failure.last) = (true, Instant::now());
            }
        }
    }

    /// For a standby. The active relay reports on the clock and the inbox.
    pub fn stand_by(&self, lease: &'static str) {
        self.current()
            .retain(|name, failure| *name != lease && failure.reason == DUTY_FAILING);
        self.suspend_all_but(lease);
    }

    pub fn is_suspended(&self, duty: &str) -> bool {
        self.current()
            .get(duty)
            .is_some_and(|failure| failure.is_suspended)
    }

    pub fn list(&self) -> Vec<Failure> {
        let failures = self.current();
        let reported = failures.values().filter(|failure| !failure.is_suspended);
        reported.cloned().collect()
    }

    fn current(&self) -> MutexGuard<'_, BTreeMap<&'static str, Failure>> {
        let mut failures = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        failures.retain(|_, failure| {
            let limit = if failure.is_suspended {
                FORGET_SUSPENDED_AFTER
            } else {
                FORGET_AFTER
            };
            failure.last.elapsed() < limit
        });
        failures
    }
}
