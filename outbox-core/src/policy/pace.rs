//! How long to wait between looks at the database.

use std::time::{Duration, Instant};

const SOON: Duration = Duration::from_micros(600);
const FEW: usize = 4;
/// Each row found beyond a few adds this to the next wait. So from about 1,250 rows a second,
/// batches grow.
const PER_ROW: Duration = Duration::from_micros(800);
const LONGEST_LINGER: Duration = Duration::from_millis(20);
/// A saga's next message comes within this.
const WARM_FOR: Duration = Duration::from_millis(20);

/// Looks often just after traffic, and less often as that recedes. Under heavy traffic it lingers,
/// since a look costs as much as dozens of rows.
#[derive(Clone, Copy)]
pub struct Pace {
    idle: Duration,
    last_traffic: Instant,
}

impl Pace {
    /// `idle` is the longest wait.
    pub fn new(idle: Duration) -> Self {
        Self {
            idle,
            last_traffic: Instant::now(),
        }
    }

    /// The wait after a look that found this many rows.
    pub fn after(&mut self, rows: usize) -> Duration {
        if rows > 0 {
            self.last_traffic = Instant::now();
        }
        let quiet = self.last_traffic.elapsed().saturating_sub(WARM_FOR);
        (quiet / 8).clamp(SOON, self.idle).max(linger(rows))
    }
}

/// How long to let the next batch gather, after one of this many rows.
pub fn linger(rows: usize) -> Duration {
    LONGEST_LINGER.min(PER_ROW * u32::try_from(rows.saturating_sub(FEW)).unwrap_or(u32::MAX))
}
