//! Decides what to read next.
//!
//! One stream reads all keys. A key with more rows than its lane may hold gets a stream of its
//! own, so that the others can be read past it, and gives that up once it has caught up.

use std::time::Duration;

use diesel::PgConnection;
use foldhash::{HashMap, HashMapExt};
use outbox_core::{Error, policy::pace::Pace};
use tokio::time::Instant;

use super::{
    row::{Row, StoredMessage},
    stream::{Authority, Keys, Page, Room, Stream},
    window::Window,
};
use crate::database::sql::{self, Timestamp};

const LANE: Room = Room {
    rows: 128,
    bytes: 2 << 20,
};
/// With more busy keys than this, enough are in flight at once that the rest is just a backlog.
const MAX_HOT_KEYS: usize = 32;
/// A clean stop may have to wait this long.
const MOST_IDLE_POLLING: Duration = Duration::from_millis(150);
const PARKED_POLL: Duration = Duration::from_millis(100);
/// The cheap look passes over the rows of open transactions that are newer than the last read.
const READ_EVERY: Duration = Duration::from_secs(1);
/// Reading from the start is a safety net, and slow while an old snapshot is open.
const SWEEP_EVERY: Duration = Duration::from_secs(60);

pub struct Reader {
    main: Stream,
    hot: HashMap<String, Stream>,
    /// The hot keys, in the order of their next turn to read.
    turns: Vec<String>,
    next_parked: Instant,
    next_sweep: Instant,
    last_read: Instant,
    parked_first: bool,
    /// The last read of all keys brought little, and left nothing behind.
    is_quiet: bool,
}

enum Source {
    Stream(Stream, Keys),
    Parked { in_hand: Vec<i64> },
}

/// Reads to make, in this order, out of one allowance of memory.
pub struct Reads {
    sources: Vec<(Source, usize)>,
    room: Room,
    /// Set if all has been read. Then the reads are made only if a cheap look finds that worth it.
    caught_up: Option<Stream>,
}

pub enum Fetched {
    Main(Page),
    Hot(String, Page),
    Parked(Vec<Row>),
}

impl Reader {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            main: Stream::from_start(),
            hot: HashMap::new(),
            turns: Vec::new(),
            next_parked: now,
            next_sweep: now + SWEEP_EVERY,
            last_read: now,
            parked_first: false,
            is_quiet: false,
        }
    }

    pub fn next_reads(&mut self, window: &Window, parked_moved: bool) -> Reads {
        let mut sources = Vec::new();
        let Some(room) = window.room() else {
            return Reads {
                sources,
                room: Room { rows: 0, bytes: 0 },
                caught_up: None,
            };
        };
        // With a hot key, a sweep would keep the other keys waiting while it passes that backlog.
        if Instant::now() >= self.next_sweep && self.hot.is_empty() {
            self.next_sweep = Instant::now() + SWEEP_EVERY;
            self.main = self.main.rewound();
        }
        // A hot key's stream may end only on a snapshot no older than the main one's, so it comes
        // later.
        sources.push((
            Source::Stream(self.main.clone(), Keys::AllBut(self.turns.clone())),
            room.rows,
        ));
        if parked_moved || Instant::now() >= self.next_parked {
            self.next_parked = Instant::now() + PARKED_POLL;
            self.parked_first = !self.parked_first;
            sources.insert(
                usize::from(!self.parked_first),
                (
                    Source::Parked {
                        in_hand: window.parked_in_hand(),
                    },
                    room.rows / 2,
                ),
            );
        }
        let first = usize::from(!self.turns.is_empty());
        self.turns.rotate_left(first);
        for (key, stream) in self
            .turns
            .iter()
            .filter_map(|key| self.hot.get_key_value(key))
        {
            let lane = window.lane(key);
            if lane.rows <= LANE.rows / 2 && (lane.rows <= 1 || lane.bytes <= LANE.bytes / 2) {
                sources.push((
                    Source::Stream(stream.clone(), Keys::Only(key.clone())),
                    LANE.rows - lane.rows,
                ));
            }
        }
        Reads {
            sources,
            room,
            caught_up: self.is_quiet().then(|| self.main.clone()),
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet && self.hot.is_empty() && self.last_read.elapsed() < READ_EVERY
    }

    /// Returns whether any source has more to give at once.
    pub fn absorb(&mut self, window: &mut Window, fetched: Vec<Fetched>) -> bool {
        let mut more = false;
        for fetched in fetched {
            let rows = match fetched {
                Fetched::Parked(rows) => rows,
                Fetched::Main(mut page) => {
                    self.is_quiet = !page.more && page.rows.len() <= 1;
                    self.last_read = Instant::now();
                    page.rows.retain(|row| !window.holds(row));
                    more |= self.split_hot_keys(window, &mut page.rows) | page.more;
                    self.main = page.next;
                    page.rows
                }
                Fetched::Hot(key, page) => {
                    if page.more {
                        more = true;
                        self.hot.insert(key, page.next);
                    } else {
                        self.turns.retain(|other| *other != key);
                        self.hot.remove(&key);
                    }
                    page.rows
                }
            };
            rows.into_iter().for_each(|row| window.admit(row));
        }
        more
    }

    /// A key that would overflow its lane reads this page's range again, at its own pace.
    fn split_hot_keys(&mut self, window: &Window, rows: &mut Vec<Row>) -> bool {
        let mut lanes = HashMap::with_capacity(rows.len());
        let before = self.hot.len();
        for (key, size) in rows.iter().filter_map(|row| Some((row.key()?, row.size))) {
            let lane: &mut Room = lanes.entry(key).or_insert_with(|| window.lane(key));
            (lane.rows, lane.bytes) = (lane.rows + 1, lane.bytes + size);
            let overflows = lane.rows > LANE.rows || lane.rows > 2 && lane.bytes > LANE.bytes;
            if overflows && self.hot.len() < MAX_HOT_KEYS && !self.hot.contains_key(key) {
                self.hot.insert(key.clone(), self.main.clone());
                self.turns.push(key.clone());
            }
        }
        if self.hot.len() > before {
            rows.retain(|row| row.key().is_none_or(|key| !self.hot.contains_key(key)));
        }
        self.hot.len() > before
    }
}

impl Reads {
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// With a `pace`, nothing else is going on, so it keeps looking for a little while.
    pub fn fetch(
        &self,
        conn: &mut PgConnection,
        authority: Authority,
        mut pace: Option<Pace>,
    ) -> Result<Vec<Fetched>, Error> {
        let (mut fetched, began) = (Vec::new(), Instant::now());
        let mut last_look = None;
        while let Some(stream) = &self.caught_up {
            pace.iter_mut()
                .for_each(|pace| std::thread::sleep(pace.after(0)));
            if stream.may_have_more(conn, &mut last_look)? {
                break;
            } else if pace.is_none() || began.elapsed() > MOST_IDLE_POLLING {
                return Ok(fetched);
            }
        }
        let mut bytes = self.room.bytes;
        for &(ref source, rows) in &self.sources {
            if bytes == 0 {
                break;
            }
            let next = match source {
                Source::Parked { in_hand } => {
                    Fetched::Parked(read_parked(conn, in_hand, Room { rows, bytes })?)
                }
                Source::Stream(stream, keys @ Keys::AllBut(_)) => {
                    Fetched::Main(stream.read(conn, authority, keys, Room { rows, bytes })?)
                }
                Source::Stream(stream, keys @ Keys::Only(key)) => {
                    let page = stream.read(
                        conn,
                        authority,
                        keys,
                        Room {
                            rows,
                            bytes: bytes.min(LANE.bytes / 2),
                        },
                    )?;
                    Fetched::Hot(key.clone(), page)
                }
            };
            let (Fetched::Parked(rows)
            | Fetched::Main(Page { rows, .. })
            | Fetched::Hot(_, Page { rows, .. })) = &next;
            // Half of what was taken is forgiven, so that a backlog of large messages cannot
            // starve the sources after it.
            bytes = bytes.saturating_sub(rows.iter().map(|row| row.size).sum::<usize>() / 2);
            fetched.push(next);
        }
        Ok(fetched)
    }
}

fn read_parked(conn: &mut PgConnection, in_hand: &[i64], room: Room) -> Result<Vec<Row>, Error> {
    let rows: Vec<(Timestamp, StoredMessage)> = sql::all(
        conn,
        "SELECT statement_timestamp(), * FROM outbox.read_parked($1, $2::integer, $3)",
        &[&in_hand, &(room.rows as i64), &(room.bytes as i64)],
    )?;
    let read_at = Instant::now();
    Ok(rows
        .into_iter()
        .map(|(now, row)| Row::new(row, true, now, read_at))
        .collect())
}
