//! When to claim the next message of a name that has a rate limit.
//!
//! A worker that is busy with other names claims only a few times a second, and would leave much of
//! such a rate unused. So whichever worker got a name's last message comes back for the next.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use outbox_core::inbox::Claimed;

const SHORTEST_WAIT: Duration = Duration::from_millis(10);

/// For each name, the index of its dispatcher's group, and when its next message may start.
#[derive(Default)]
pub struct RatedNames(HashMap<String, (usize, Instant)>);

impl RatedNames {
    pub fn note(&mut self, group: usize, jobs: &[Claimed]) {
        for job in jobs {
            if let Some(seconds) = job.next_start_in {
                let wait = Duration::try_from_secs_f64(seconds).unwrap_or_default();
                let time = Instant::now() + wait.max(SHORTEST_WAIT);
                self.0.insert(job.name.clone(), (group, time));
            }
        }
    }

    /// Removes the names whose time has come, unless they are busy, and returns them with their
    /// groups.
    pub fn take_due(&mut self, is_busy: impl Fn(&str) -> bool) -> Vec<(String, usize)> {
        let is_due = |name: &String, (_, time): &mut (usize, Instant)| {
            *time <= Instant::now() && !is_busy(name)
        };
        let due = self.0.extract_if(is_due);
        due.map(|(name, (group, _))| (name, group)).collect()
    }
}
