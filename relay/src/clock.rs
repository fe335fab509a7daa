//! Notices when the database's clock jumps.
//!
//! Every deadline is by that clock. If it jumped a year ahead for a moment, every timer would fire,
//! and retention would delete every record. So the relay compares each reading with its own
//! monotonic clock. After a jump it goes on by the old time, until the new one has lasted a while.

use std::{cell::Cell, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use tokio::time::Instant;

/// A reading that is further than this from what was expected is a jump.
const SLACK: Duration = Duration::from_secs(5);
/// A slower answer says too little about when it was read.
const PROMPT: Duration = Duration::from_secs(1);
const BELIEVE_AFTER: Duration = Duration::from_secs(120);
/// Deleting cannot be taken back, and is in no hurry.
const SETTLE_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Clock {
    /// The last reading that was believed, and when it came.
    trusted: Cell<Option<(DateTime<Utc>, Instant)>>,
    /// Since when the readings have been off, and by how much.
    jump: Cell<Option<(Instant, TimeDelta)>>,
    unsettled_until: Cell<Option<Instant>>,
    /// How many jumps have ended, by being believed or by the clock's return.
    past_jumps: Cell<u64>,
}

impl Clock {
    /// Takes the answer to a question that was sent at `asked`.
    pub fn observe(&self, asked: Instant, reading: DateTime<Utc>) {
        let now = Instant::now();
        let Some((trusted, at)) = self.trusted.get() else {
            // A relay that starts during a jump has only its host's clock to compare with.
            if (reading - Utc::now()).abs() > TimeDelta::hours(1) {
                self.unsettled_until.set(Some(now + SETTLE_AFTER));
            }
            return self.trusted.set(Some((reading, now)));
        };
        let expected = trusted + (asked - at) - SLACK..=trusted + (now - at) + SLACK;
        if !expected.contains(&reading) {
            let since = self.jump.get().map_or(now, |(since, _)| since);
            self.jump
                .set(Some((since, reading - (trusted + (now - at)))));
            if now - since < BELIEVE_AFTER {
                return;
            }
            let is_ahead = reading > *expected.end();
            self.unsettled_until
                .set(is_ahead.then(|| now + SETTLE_AFTER));
        } else if now - asked > PROMPT {
            return;
        }
        if self.jump.take().is_some() {
            self.past_jumps.update(|count| count + 1);
        }
        self.trusted.set(Some((reading, now)));
    }

    /// The latest that it can really be. Whatever is due after this must wait.
    pub fn not_after(&self) -> Option<DateTime<Utc>> {
        let (trusted, at) = self.trusted.get()?;
        Some(trusted + at.elapsed() + SLACK)
    }

    /// The earliest that it can really be.
    pub fn not_before(&self) -> Option<DateTime<Utc>> {
        Some(self.not_after()? - 2 * SLACK)
    }

    /// How far the clock is from the time that the relay goes by, if it has jumped.
    pub fn jump(&self) -> Option<TimeDelta> {
        self.jump.get().map(|(_, size)| size)
    }

    pub fn past_jumps(&self) -> u64 {
        self.past_jumps.get()
    }

    /// Whether rows may be deleted, or rewritten, by this clock.
    pub fn is_settled(&self) -> bool {
        let is_over = |until| Instant::now() > until;
        self.jump.get().is_none() && self.unsettled_until.get().is_none_or(is_over)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const YEAR: TimeDelta = TimeDelta::days(365);

    /// Reads a clock that is `off` from the true one, each second.
    async fn watch(clock: &Clock, time: &mut DateTime<Utc>, off: TimeDelta, seconds: u64) {
        for _ in 0..seconds {
            advance(Duration::from_secs(1)).await;
            *time += TimeDelta::seconds(1);
            clock.observe(Instant::now(), *time + off);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_short_jump_is_never_believed() {
        let (clock, time) = (&Clock::default(), &mut Utc::now());
        watch(clock, time, TimeDelta::zero(), 5).await;
        watch(clock, time, YEAR, 100).await;
        assert_eq!(clock.not_after(), Some(*time + SLACK));
        assert_eq!((clock.jump(), clock.is_settled()), (Some(YEAR), false));
        watch(clock, time, TimeDelta::zero(), 1).await;
        assert_eq!((clock.past_jumps(), clock.is_settled()), (1, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_jump_that_lasts_is_believed_by_timers_first_and_by_retention_later() {
        let (clock, time) = (&Clock::default(), &mut Utc::now());
        watch(clock, time, TimeDelta::zero(), 5).await;
        watch(clock, time, YEAR, 130).await;
        assert_eq!(clock.not_after(), Some(*time + YEAR + SLACK));
        assert_eq!((clock.jump(), clock.is_settled()), (None, false));
        watch(clock, time, YEAR, 3600).await;
        assert!(clock.is_settled());
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_is_no_jump() {
        let (clock, time) = (&Clock::default(), &mut Utc::now());
        watch(clock, time, TimeDelta::zero(), 1).await;
        let asked = Instant::now();
        advance(Duration::from_secs(60)).await;
        clock.observe(asked, *time);
        *time += TimeDelta::seconds(60);
        watch(clock, time, TimeDelta::zero(), 1).await;
        assert_eq!((clock.jump(), clock.past_jumps()), (None, 0));
    }
}
