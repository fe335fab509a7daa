//! When an idle worker polls, among others with the same handlers. See `sql/idle_workers.sql`.
//!
//! Together they poll as often as one would. The database's clock keeps their turns apart.

use std::time::{Duration, Instant};

/// How often some worker looks for messages while there are none.
pub const IDLE_POLL: Duration = Duration::from_millis(20);
/// Beyond this many, workers share turns. So each still looks twice a second, if the others are
/// busy or dead.
const MOST_TURNS: i64 = 25;

#[derive(Clone, Copy)]
pub struct Turns {
    /// One of this worker's turns.
    first: Instant,
    period: Duration,
}

impl Turns {
    /// `None` for a worker that is alone. `milliseconds` is what the database's clock says `now`.
    pub fn new(place: i64, pollers: i64, milliseconds: i64, now: Instant) -> Option<Self> {
        let step = IDLE_POLL.as_millis() as i64;
        let period = step * pollers.clamp(1, MOST_TURNS);
        let wait = (place * step - milliseconds).rem_euclid(period);
        (pollers > 1).then(|| Self {
            first: now + Duration::from_millis(wait.unsigned_abs()),
            period: Duration::from_millis(period.unsigned_abs()),
        })
    }

    pub fn next_after(self, now: Instant) -> Instant {
        match now.checked_duration_since(self.first) {
            Some(since) => {
                self.first + self.period * (since.div_duration_f64(self.period) as u32 + 1)
            }
            None => self.first,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whenever_they_have_asked_some_worker_polls_in_every_interval() {
        let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(17));
        for pollers in [2, 3, 20, 25, 60] {
            let later = start + Duration::from_secs(5);
            let mut waits = Vec::from_iter((0..pollers).map(|place| {
                let asked = random.u16(..4000);
                let now = start + Duration::from_millis(asked.into());
                let turns = Turns::new(place, pollers, 1_000_003 + i64::from(asked), now).unwrap();
                turns.next_after(later) - later
            }));
            waits.sort();
            waits.dedup();
            assert_eq!(waits.len() as i64, pollers.min(MOST_TURNS));
            assert!(waits[0] <= IDLE_POLL);
            assert!(waits.windows(2).all(|pair| pair[1] - pair[0] == IDLE_POLL));
        }
    }
}
