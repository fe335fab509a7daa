//! Whether each of the relay's loops still turns. Waiting out an outage is turning.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

/// Longer than any wait that a loop makes without a beat.
const WEDGED_AFTER: Duration = Duration::from_secs(120);

tokio::task_local! {
    static LOOP: Pulse;
}

#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<HashMap<&'static str, Instant>>>);

struct Pulse(Health, &'static str);

impl Drop for Pulse {
    fn drop(&mut self) {
        self.0.beats().remove(self.1);
    }
}

/// Says that the loop which runs this is alive.
pub fn beat() {
    let _ = LOOP.try_with(|Pulse(health, name)| health.beats().insert(name, Instant::now()));
}

impl Health {
    /// Watches a loop for as long as it runs.
    pub async fn watch<T>(&self, name: &'static str, work: impl Future<Output = T>) -> T {
        self.beats().insert(name, Instant::now());
        LOOP.scope(Pulse(self.clone(), name), work).await
    }

    pub fn wedged(&self) -> Vec<&'static str> {
        self.beats()
            .iter()
            .filter(|(_, last)| last.elapsed() > WEDGED_AFTER)
            .map(|(name, _)| *name)
            .collect()
    }

    fn beats(&self) -> MutexGuard<'_, HashMap<&'static str, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_loop_that_has_stopped_beating_is_wedged() {
        let health = Health::default();
        let turning = async {
            loop {
                sleep(Duration::from_secs(30)).await;
                beat();
            }
        };
        let check = async {
            sleep(WEDGED_AFTER * 2).await;
            assert_eq!(health.wedged(), ["stuck"]);
        };
        tokio::select! {
            () = health.watch("turning", turning) => {}
            () = health.watch("stuck", std::future::pending()) => {}
            () = check => {}
        }
        assert!(health.wedged().is_empty());
    }
}
