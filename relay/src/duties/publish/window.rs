//! The messages in memory, bounded in number and in bytes. One of each key is in flight at most:
//! a nack for one and an ack for the next would reorder them.

use std::collections::{VecDeque, hash_map::Entry};

use foldhash::{HashMap, HashSet};

use super::{
    ledger::Ledger,
    row::{Route, Row},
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
    ledger: Ledger,
    /// How many rows have come in, in all.
    pub admitted: usize,
}

impl Window {
    /// How much to read now, if a read is worth it.
    pub fn room(&self) -> Option<Room> {
        let has_room = self.held.len() + PAGE.rows <= CAPACITY.rows && self.bytes < CAPACITY.bytes;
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
        if row.route == Route::Park || row.key().is_some_and(|key| self.failing.contains(key)) {
            return self.set_aside(&row);
        } else if row.route == Route::Drop {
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
            line.front()
                .is_some_and(|first| first.envelope.exchange == row.envelope.exchange)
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

    pub fn next_batch(&mut self) -> Option<Vec<Row>> {
        let mut line = self.ready.pop_front()?;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH.rows
            && bytes < BATCH.bytes
            && let Some(row) = line.pop_front()
        {
            bytes += row.size;
            batch.push(row);
        }
        if !line.is_empty() {
            self.ready.push_back(line);
        }
        Some(batch)
    }

    pub fn settle(&mut self, row: Row, outcome: Outcome) {
        self.bytes -= row.size;
        match outcome {
            Outcome::Sent => {
                self.ledger.done(&row);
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
            Outcome::Failed { reason, error } => {
                self.ledger.fail(&row, reason, error);
                let Some((key, lane)) = row.key().and_then(|key| self.lanes.remove_entry(key))
                else {
                    return;
                };
                self.failing.insert(key);
                for follower in lane.behind {
                    self.bytes -= follower.size;
                    self.set_aside(&follower);
                }
            }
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
