//! How many messages a worker claims at once.
//!
//! A claim costs a round trip, so large batches are fast. But a claimed message cannot go to
//! another process, so a batch of slow messages would wait here while other processes idle.
//!
//! So a worker always claims enough for its free slots, and more only if its handlers have shown
//! that they are quick. For example, if 40 messages have finished in the 10 ms since the last
//! claim, it claims 80. If they took 4 s, it claims 4.

use std::time::Duration;

pub const MAX_BATCH: usize = 256;
/// A batch is no more work than this, at the handlers' last pace.
const BATCH_TIME: Duration = Duration::from_millis(400);
/// Each batch is at most this many times as large as what has just finished.
const GROWTH: f64 = 2.0;
/// How many async external handlers may wait at once, and how large their payloads may be in all.
pub const MAX_CALLS: usize = 512;
const MAX_CALL_BYTES: usize = 64 << 20;

/// What a worker has in hand.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Threads or tasks that take messages. Each uses one connection.
    pub slots: usize,
    /// Claimed messages that have not begun.
    pub waiting: usize,
    /// Claimed messages that a slot is handling.
    pub running: usize,
    /// Messages that have left their slot since the last claim.
    pub finished: usize,
    pub since_last_claim: Duration,
    /// The last claim was as large as a claim can be, so more messages are likely ready.
    pub has_backlog: bool,
}

impl Load {
    /// Whether it is time to claim. Under a backlog, that is while the slots still have work.
    pub fn runs_low(&self) -> bool {
        self.waiting <= if self.has_backlog { MAX_BATCH / 3 } else { 0 }
    }

    pub fn batch_size(&self) -> usize {
        let free_slots = self.slots.saturating_sub(self.waiting + self.running);
        let pace = BATCH_TIME
            .div_duration_f64(self.since_last_claim)
            .min(GROWTH);
        let earned = (self.finished as f64 * pace) as usize;
        free_slots.max(earned.min(MAX_BATCH))
    }
}

/// The messages in hand whose handlers wait outside a slot, or will.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub count: usize,
    pub bytes: usize,
}

impl Calls {
    /// Whether a batch of this size may include such messages.
    pub fn have_room_for(&self, batch: usize) -> bool {
        self.count + batch <= MAX_CALLS && self.bytes < MAX_CALL_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(finished: usize, millis: u64) -> Load {
        Load {
            slots: 4,
            running: 3,
            finished,
            since_last_claim: Duration::from_millis(millis),
            ..Load::default()
        }
    }

    #[test]
    fn quick_handlers_earn_larger_batches_up_to_a_limit() {
        assert_eq!(after(40, 10).batch_size(), 80);
        assert_eq!(after(200, 0).batch_size(), MAX_BATCH);
    }

    #[test]
    fn slow_handlers_leave_the_rest_to_other_processes() {
        assert_eq!(after(40, 4000).batch_size(), 4);
        assert_eq!(after(0, 10).batch_size(), 1, "one slot is free");
        assert_eq!(
            Load {
                running: 4,
                ..after(0, 0)
            }
            .batch_size(),
            0
        );
    }

    #[test]
    fn any_load_fills_the_free_slots_and_hoards_no_more_than_it_has_earned() {
        let mut random = fastrand::Rng::with_seed(14);
        for _ in 0..100_000 {
            let slots = random.usize(1..400);
            let load = Load {
                slots,
                waiting: random.usize(..2) * random.usize(..MAX_BATCH),
                running: random.usize(..=slots),
                finished: random.usize(..2) * random.usize(..1000),
                since_last_claim: Duration::from_micros(random.u64(..3000).pow(2)),
                has_backlog: random.bool(),
            };
            let free = slots.saturating_sub(load.waiting + load.running);
            let size = load.batch_size();
            assert!((free..=free.max(MAX_BATCH)).contains(&size));
            if size > free {
                assert!(size <= 2 * load.finished);
                let work = load
                    .since_last_claim
                    .mul_f64(size as f64 / load.finished as f64);
                assert!(work <= BATCH_TIME + Duration::from_micros(1));
            }
            let slower = Load {
                since_last_claim: load.since_last_claim * 2,
                ..load
            };
            assert!(slower.batch_size() <= size);
            assert!(load.waiting > 0 || load.runs_low(), "slots would starve");
        }
    }

    #[test]
    fn only_a_backlog_is_claimed_ahead() {
        let load = Load {
            waiting: 10,
            ..Load::default()
        };
        assert!(!load.runs_low());
        assert!(
            Load {
                has_backlog: true,
                ..load
            }
            .runs_low()
        );
    }

    #[test]
    fn waiting_calls_are_bounded_in_number_and_in_size() {
        let calls = Calls {
            count: MAX_CALLS - 4,
            bytes: 0,
        };
        assert!(calls.have_room_for(4));
        assert!(!calls.have_room_for(5));
        assert!(
            !Calls {
                count: 4,
                bytes: MAX_CALL_BYTES
            }
            .have_room_for(1)
        );
    }
}
