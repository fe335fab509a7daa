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

pub struct Prefetch {
    count: u16,
    latest_sizes: VecDeque<usize>,
    /// How many messages have come at this count.
    seen: usize,
}

impl Default for Prefetch {
    fn default() -> Self {
        Self {
            count: LEVELS[0],
            latest_sizes: VecDeque::new(),
            seen: 0,
        }
    }
}

impl Prefetch {
    /// A subscription begins with this count, which may be higher than was wanted.
    pub fn begin(&mut self, count: u16) {
        (self.count, self.seen) = (count, 0);
    }

    pub fn observe(&mut self, sizes: impl Iterator<Item = usize>) {
        for size in sizes {
            if self.latest_sizes.len() == SAMPLE {
                self.latest_sizes.pop_front();
            }
            self.latest_sizes.push_back(size);
            self.seen += 1;
        }
    }

    /// The best count. It is the present one until a message has come.
    pub fn wanted(&self) -> u16 {
        let mean = self.latest_sizes.iter().sum::<usize>() / self.latest_sizes.len().max(1);
        let bytes = |count: u16| usize::from(count).saturating_mul(mean);
        let mut fitting = LEVELS.into_iter().filter(|level| bytes(*level) <= BYTES);
        if self.seen > 0 && bytes(self.count) > 2 * BYTES {
            fitting.next_back().unwrap_or(LEVELS[0])
        } else if self.seen >= SAMPLE.max(self.count.into()) {
            fitting
                .find(|level| *level > self.count)
                .unwrap_or(self.count)
        } else {
            self.count
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts that these messages lead to.
    fn counts(prefetch: &mut Prefetch, messages: usize, size: usize) -> Vec<u16> {
        let changes = |_| {
            prefetch.observe([size].into_iter());
            let wanted = prefetch.wanted();
            (wanted != prefetch.count).then(|| {
                prefetch.begin(wanted);
                wanted
            })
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
