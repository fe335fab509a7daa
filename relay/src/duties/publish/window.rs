//! The messages in memory, bounded in number and in bytes. One of each key is in flight at most:
//! a nack for one and an ack for the next would reorder them.

use std::collections::{VecDeque, hash_map::Entry};

use foldhash::{HashMap, HashSet};

use super::{
    doubts::Doubts,
    ledger::Ledger,
    row::{Action, Row},
    stream::Room,
};
use crate::transport::amqp::Outcome;

const CAPACITY: Room = Room {
    rows: 8192,
    bytes: 16 << 20,
};
const PAGE: Room = Room {
    rows: 1000,
    bytes: 4 << 20,
};
const BATCH: Room = Room {
    rows: 500,
    bytes: 1 << 20,
};

/// Rows that go out on one channel. They all have one exchange.
pub struct Batch {
    pub rows: Vec<Row>,
    /// Set if this is a doubted route's trial: how many earlier ones that route has failed.
    pub failed_trials: Option<u32>,
}

/// The rows of one key. Its first is ready or in flight, and is not in `behind`.
#[derive(Default)]
struct Lane {
    behind: VecDeque<Row>,
    bytes: usize,
}

#[derive(Default)]
pub struct Window {
    /// Positions that have been read and not yet recorded, and whether each is parked.
    held: HashMap<i64, bool>,
    bytes: usize,
    lanes: HashMap<String, Lane>,
    /// Rows that can go now, by exchange. Exchanges take turns.
    ready: VecDeque<VecDeque<Row>>,
    /// Keys whose failure has not been recorded in the database yet.
    failing: HashSet<String>,
    doubts: Doubts,
    ledger: Ledger,
    /// How many rows have come in, in all.
    pub admitted: usize,
}

impl Window {
    /// How much to read now, if a read is worth it.
    pub fn room(&self) -> Option<Room> {
        // A trial can take long, and one large message must not stop all others meanwhile.
        let bytes = self.bytes - self.doubts.trial_bytes;
        let has_room = self.held.len() + PAGE.rows <= CAPACITY.rows && bytes < CAPACITY.bytes;
        has_room.then_some(PAGE)
    }

    pub fn lane(&self, key: &str) -> Room {
        self.lanes
            .get(key)
            .map_or(Room { rows: 0, bytes: 0 }, |lane| Room {
                rows: 1 + lane.behind.len(),
                bytes: lane.bytes,
            })
    }

    pub fn holds(&self, row: &Row) -> bool {
        self.held.contains_key(&row.place.position)
    }

    #[cfg(test)]
    pub fn held_bytes(&self) -> usize {
        self.bytes + self.doubts.trial_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn parked_in_hand(&self) -> Vec<i64> {
        self.held
            .iter()
            .filter(|(_, parked)| **parked)
            .map(|(position, _)| *position)
            .collect()
    }

    pub fn admit(&mut self, row: Row) {
        match self.held.entry(row.place.position) {
            Entry::Occupied(_) => return,
            Entry::Vacant(entry) => entry.insert(row.place.parked),
        };
        self.admitted += 1;
        if row.action == Action::Park || row.key().is_some_and(|key| self.failing.contains(key)) {
            return self.set_aside(&row);
        } else if row.action == Action::Drop {
            return self.ledger.done(&row);
        }
        self.bytes += row.size;
        if let Some(key) = row.key() {
            if let Some(lane) = self.lanes.get_mut(key) {
                lane.bytes += row.size;
                return lane.behind.push_back(row);
            }
            self.lanes.insert(
                key.clone(),
                Lane {
                    behind: VecDeque::new(),
                    bytes: row.size,
                },
            );
        }
        self.make_ready(row);
    }

    fn make_ready(&mut self, row: Row) {
        let same_exchange = |line: &&mut VecDeque<Row>| {
            // `==` calls memcmp, which is slow on an empty string, as the default exchange is.
            let exchange = row.envelope.exchange.bytes();
            line.front()
                .is_some_and(|first| first.envelope.exchange.bytes().eq(exchange))
        };
        match self.ready.iter_mut().find(same_exchange) {
            Some(line) => line.push_back(row),
            None => self.ready.push_back([row].into()),
        }
    }

    /// Leaves a row for the database to keep, behind its key's failed one.
    fn set_aside(&mut self, row: &Row) {
        if row.place.parked {
            self.held.remove(&row.place.position);
        } else {
            self.ledger.park(row);
        }
    }

    pub fn next_batch(&mut self) -> Option<Batch> {
        while let Some(mut line) = self.ready.pop_front() {
            let rows = self.take_batch(&mut line);
            if !line.is_empty() {
                self.ready.push_back(line);
            }
            if !rows.is_empty() {
                return Some(Batch {
                    rows,
                    failed_trials: None,
                });
            }
        }
        None
    }

    fn take_batch(&mut self, line: &mut VecDeque<Row>) -> Vec<Row> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < BATCH.rows
            && bytes < BATCH.bytes
            && let Some(row) = line.pop_front()
        {
            let Some(row) = self.doubts.screen(row) else {
                continue;
            };
            if self.doubts.must_go_alone(&row) {
                if rows.is_empty() {
                    return vec![row];
                }
                line.push_front(row);
                break;
            }
            bytes += row.size;
            rows.push(row);
        }
        rows
    }

    pub fn next_trial(&mut self) -> Option<Batch> {
        let (row, failed_trials) = self.doubts.next_trial()?;
        Some(Batch {
            rows: vec![row],
            failed_trials: Some(failed_trials),
        })
    }

    /// If the window is filling up, it gives the rows of stalled routes to the database to keep.
    pub fn make_room(&mut self) {
        if self.held.len() > CAPACITY.rows / 2 || self.bytes > CAPACITY.bytes / 2 {
            for row in self.doubts.evict() {
                self.put_off(&row);
            }
        }
    }

    /// An exchange and a routing key for which the broker confirms nothing.
    pub fn stalled_route(&mut self) -> Option<&(String, String)> {
        self.doubts.forget_idle_routes();
        self.doubts.stalled_route()
    }

    pub fn settle(&mut self, batch: Batch, outcomes: Vec<Outcome>) {
        let is_trial = batch.failed_trials.is_some();
        for (row, outcome) in batch.rows.into_iter().zip(outcomes) {
            let was_answered = !matches!(outcome, Outcome::Unconfirmed);
            if is_trial {
                for waiting in self.doubts.end_trial(&row, was_answered) {
                    if was_answered {
                        self.make_ready(waiting);
                    } else {
                        self.put_off(&waiting);
                    }
                }
            }
            self.doubts.learn(&row, &outcome);
            match outcome {
                Outcome::Sent => self.finish(&row),
                Outcome::Unconfirmed if is_trial => self.put_off(&row),
                Outcome::Unconfirmed => self.doubts.suspect(row),
                Outcome::Failed { reason, error, .. } => {
                    self.ledger.fail(&row, reason, error);
                    self.block_key(&row);
                }
            }
        }
    }

    /// The next row of its key may go.
    fn finish(&mut self, row: &Row) {
        self.bytes -= row.size;
        self.ledger.done(row);
        let Some((key, lane)) = row
            .key()
            .and_then(|key| Some((key, self.lanes.get_mut(key)?)))
        else {
            return;
        };
        lane.bytes -= row.size;
        match lane.behind.pop_front() {
            Some(next) => self.make_ready(next),
            None => drop(self.lanes.remove(key)),
        }
    }

    fn put_off(&mut self, row: &Row) {
        self.ledger.put_off(row);
        self.block_key(row);
    }

    /// The row has left the window unsent, so the later rows of its key leave too.
    fn block_key(&mut self, row: &Row) {
        self.bytes -= row.size;
        let Some((key, lane)) = row.key().and_then(|key| self.lanes.remove_entry(key)) else {
            return;
        };
        self.failing.insert(key);
        for follower in lane.behind {
            self.bytes -= follower.size;
            self.set_aside(&follower);
        }
    }

    pub fn has_results(&self) -> bool {
        !self.ledger.is_empty()
    }

    /// Whether a parked row's turn, or a saga's deadline, waits for them to be recorded.
    pub fn results_are_urgent(&self) -> bool {
        !self.ledger.has_only_deletes()
    }

    /// Reads that follow this ledger's writing see its failures, and its rows no more.
    pub fn take_ledger(&mut self) -> Ledger {
        self.failing.clear();
        for position in self.ledger.positions() {
            self.held.remove(&position);
        }
        std::mem::take(&mut self.ledger)
    }
}
