//! How many deliveries the broker may send ahead.
//!
//! The broker loads all of them into its memory, and its limit counts messages and not bytes. A
//! thousand small messages are needed for speed, but a thousand large ones would raise its memory
//! alarm. So the count starts low, and follows the size of the latest messages.

use std::collections::VecDeque;

const LEVELS: [u16; 5] = [4, 16, 64, 256, 1000];
/// The count rises if the next level's messages would fit in this. It falls at twice as much.
const BYTES: usize = 64 << 20;
const SAMPLE: usize = 16;

#[derive(Default)]
pub struct Prefetch {
    level: usize,
    latest_sizes: VecDeque<usize>,
    /// How many messages have come at this level.
    seen: usize,
}

impl Prefetch {
    pub fn count(&self) -> usize {
        LEVELS[self.level].into()
    }

    /// Returns whether the count should change.
    pub fn observe(&mut self, sizes: impl Iterator<Item = usize>) -> bool {
        for size in sizes {
            if self.latest_sizes.len() == SAMPLE {
                self.latest_sizes.pop_front();
            }
            self.latest_sizes.push_back(size);
            self.seen += 1;
        }
        self.best_level() != self.level
    }

    /// The count for a new subscription.
    pub fn next_count(&mut self) -> u16 {
        (self.level, self.seen) = (self.best_level(), 0);
        LEVELS[self.level]
    }

    fn best_level(&self) -> usize {
        let mean = self.latest_sizes.iter().sum::<usize>() / self.latest_sizes.len().max(1);
        let fits = |count: &u16| usize::from(*count).saturating_mul(mean) <= BYTES;
        let fitting = LEVELS.iter().rposition(fits).unwrap_or(0);
        if self.count().saturating_mul(mean) > 2 * BYTES {
            fitting
        } else if fitting > self.level && self.seen >= SAMPLE.max(self.count()) {
            self.level + 1
        } else {
            self.level
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts that these messages lead to.
    fn counts(prefetch: &mut Prefetch, messages: usize, size: usize) -> Vec<u16> {
        let changes = |_| {
            prefetch
                .observe([size].into_iter())
                .then(|| prefetch.next_count())
        };
        (0..messages).filter_map(changes).collect()
    }

    #[test]
    fn it_rises_under_small_messages_and_falls_under_large_ones() {
        let prefetch = &mut Prefetch::default();
        assert!(counts(prefetch, 100, 16 << 20).is_empty());
        assert_eq!(counts(prefetch, 1000, 200), [16, 64, 256, 1000]);
        assert!(counts(prefetch, 1, 1 << 20).is_empty());
        assert_eq!(counts(prefetch, 100, 16 << 20), [16, 4]);
        assert_eq!(counts(prefetch, 1000, 900 << 10), [16, 64]);
    }
}
