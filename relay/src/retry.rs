//! Paces the tries during an outage, and keeps the log short.

use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

pub struct Retry {
    duty: &'static str,
    since: Instant,
    last: Instant,
    logged: Option<(Instant, String)>,
}

impl Retry {
    pub fn new(duty: &'static str) -> Self {
        Self {
            duty,
            since: Instant::now(),
            last: Instant::now(),
            logged: None,
        }
    }

    /// Logs the error, unless it just did, and returns how long to wait.
    pub fn after(&mut self, error: &anyhow::Error) -> Duration {
        let error = format!("{error:#}");
        if self
            .logged
            .as_ref()
            .is_none_or(|(at, text)| *text != error || at.elapsed() > Duration::from_secs(30))
        {
            warn!(duty = self.duty, error, "trying again");
            self.logged = Some((Instant::now(), error));
        }
        if std::mem::replace(&mut self.last, Instant::now()).elapsed() > Duration::from_secs(5) {
            self.since = Instant::now();
        }
        (self.since.elapsed() / 2).clamp(Duration::from_millis(50), Duration::from_secs(1))
    }
}
