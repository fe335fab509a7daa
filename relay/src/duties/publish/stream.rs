//! Reads the outbox forward, in the order of enqueueing, and misses no late commit.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use foldhash::HashSet;
use outbox_core::Error;
use tokio::time::Instant;

use super::row::{Action, Row, StoredMessage};
use crate::database::sql::{self, Timestamp};

/// The `due` of a message that is not delayed.
const AT_ONCE: Timestamp = Timestamp(i64::MIN);

/// How much one read may bring.
#[derive(Clone, Copy)]
pub struct Room {
    pub rows: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
struct Cursor {
    after: (Timestamp, i64),
    /// A list that the merge left mostly unused is read sparingly next time.
    next_limit: usize,
}

/// How far some keys have been read: all rows up to the cursors that the snapshot shows.
#[derive(Clone)]
pub struct Stream {
    immediate: Cursor,
    delayed: Cursor,
    snapshot: Option<String>,
    /// Cursors and snapshots mean nothing to a server that has restarted or been replaced.
    server_started: Option<Timestamp>,
}

pub enum Keys {
    Only(String),
    AllBut(Vec<String>),
}

pub struct Page {
    pub rows: Vec<Row>,
    /// The stream after this page.
    pub next: Stream,
    pub more: bool,
}

/// What a read must show, and may not go past.
#[derive(Clone, Copy)]
pub struct Authority {
    pub fence: i64,
    /// No message that is due after this is read, whatever the database's clock says.
    pub not_after: Option<DateTime<Utc>>,
}

/// The snapshot, the time, when the server started, and the last position that it has issued.
type Header = (Option<String>, Timestamp, Timestamp, i64);

/// A snapshot, and when a read will be worth making if it stays the same.
pub type Look = (String, Timestamp);

impl Stream {
    pub fn from_start() -> Self {
        let cursor = |position| Cursor {
            after: (AT_ONCE, position),
            next_limit: usize::MAX,
        };
        Self {
            immediate: cursor(0),
            delayed: cursor(i64::MAX),
            snapshot: None,
            server_started: None,
        }
    }

    pub fn rewound(&self) -> Self {
        Self {
            server_started: self.server_started,
            ..Self::from_start()
        }
    }

    /// Whether a read is worth making, if the last one left nothing behind.
    ///
    /// Until some transaction ends, no table changes. So while the snapshot is that of the `last`
    /// look, this one reads no table.
    pub fn may_have_more(
        &self,
        conn: &mut PgConnection,
        last: &mut Option<Look>,
    ) -> Result<bool, Error> {
        let (Some(seen), (due, position)) = (&self.snapshot, &self.delayed.after) else {
            return Ok(true);
        };
        let (last_snapshot, last_read_at) = last.take().unzip();
        let (now, server_started, look): (Timestamp, Timestamp, Look) = sql::one(
            conn,
            "SELECT statement_timestamp(), pg_postmaster_start_time(), pg_current_snapshot()::text,
                 CASE WHEN pg_current_snapshot()::text = $1 THEN $2
                     ELSE outbox.next_read_at($3::pg_snapshot, $4, $5) END",
            &[&last_snapshot, &last_read_at, seen, due, position],
        )?;
        let (_, read_at) = last.insert(look);
        Ok(*read_at <= now || Some(server_started) != self.server_started)
    }

    pub fn read(
        &self,
        conn: &mut PgConnection,
        Authority { fence, not_after }: Authority,
        keys: &Keys,
        room: Room,
    ) -> Result<Page, Error> {
        let (only, skip) = match keys {
            Keys::Only(key) => (Some(key.as_str()), &Vec::new()),
            Keys::AllBut(keys) => (None, keys),
        };
        let cursors = [self.immediate, self.delayed];
        let limits = cursors.map(|cursor| cursor.next_limit.min(room.rows));
        let (dues, positions): (Vec<_>, Vec<_>) = cursors.iter().map(|cursor| cursor.after).unzip();
        // One statement, so that both lists and the snapshot agree.
        let fetched: Vec<(Option<Header>, Option<StoredMessage>)> = sql::all(
            conn,
            "SELECT outbox.snapshot_for($1), least(statement_timestamp(), $2),
                 pg_postmaster_start_time(),
                 coalesce(pg_sequence_last_value('outbox.message_position_seq'::regclass), 0),
                 (NULL::outbox.outgoing).*
             UNION ALL SELECT NULL, NULL, NULL, NULL, * FROM outbox.read_page($3, $4,
                 $5::integer[], $6, $7::pg_snapshot, least(statement_timestamp(), $2), $8, $9)",
            &[
                &fence,
                &not_after,
                &dues,
                &positions,
                &Vec::from(limits.map(|limit| limit as i64)),
                &(room.bytes as i64),
                &self.snapshot,
                &only,
                skip,
            ],
        )?;
        let header = fetched.iter().find_map(|(header, _)| header.clone());
        let (snapshot, now, started, last_position) = header.ok_or(Error::NoRow)?;
        if self.server_started.is_some_and(|before| before != started) {
            return Err(Error::Invalid(
                "the database server has restarted or been replaced".into(),
            ));
        }
        let read_at = Instant::now();
        let rows = fetched
            .into_iter()
            .filter_map(|(_, row)| Some(Row::new(row?, false, now, read_at)));
        let (immediate, delayed): (Vec<_>, Vec<_>) = rows.partition(|row| row.place.due == AT_ONCE);
        if delayed.iter().any(|row| row.action == Action::Rewind) {
            return Ok(Page {
                rows: Vec::new(),
                next: self.rewound(),
                more: true,
            });
        }
        let mut lists = [
            List::new(immediate, limits[0], room, (AT_ONCE, last_position)),
            List::new(delayed, limits[1], room, (now, i64::MAX)),
        ];
        let rows = without_withdrawn(conn, fence, merge(&mut lists))?;
        let more = lists
            .iter_mut()
            .any(|list| list.cut || list.rows.peek().is_some());
        let [immediate, delayed] = lists.map(List::cursor);
        Ok(Page {
            rows,
            next: Self {
                immediate,
                delayed,
                snapshot,
                server_started: Some(started),
            },
            more,
        })
    }
}

/// Takes the delayed messages among these rows, so that they can no longer be withdrawn. Leaves out
/// those that have been, or are about to be. See `sql/withdrawals.sql`.
fn without_withdrawn(
    conn: &mut PgConnection,
    fence: i64,
    mut rows: Vec<Row>,
) -> Result<Vec<Row>, Error> {
    let delayed = rows.iter().filter(|row| row.place.due != AT_ONCE);
    let (dues, positions): (Vec<_>, Vec<_>) = delayed
        .map(|row| (row.place.due, row.place.position))
        .unzip();
    if !dues.is_empty() {
        let take = "SELECT outbox.take_delayed($1, $2, $3)";
        let taken = HashSet::<i64>::from_iter(sql::all(conn, take, &[&fence, &dues, &positions])?);
        rows.retain(|row| row.place.due == AT_ONCE || taken.contains(&row.place.position));
    }
    Ok(rows)
}

/// What one cursor brought.
struct List {
    rows: std::iter::Peekable<std::vec::IntoIter<Row>>,
    /// A limit ended it, so more rows may follow.
    cut: bool,
    taken: usize,
    /// Where the read ended.
    end: (Timestamp, i64),
}

impl List {
    /// `end` is past every row that a read with no limit would have brought.
    ///
    /// The cursor may move that far, since a row that commits behind it is found by its
    /// transaction. It then passes the rows of skipped keys and of open transactions only once.
    fn new(mut rows: Vec<Row>, limit: usize, room: Room, end: (Timestamp, i64)) -> Self {
        let place = |row: &Row| (row.place.due, row.place.position);
        rows.sort_by_key(place);
        let is_full =
            rows.len() >= limit || rows.iter().map(|row| row.size).sum::<usize>() >= room.bytes;
        let early_end = match rows.pop_if(|row| row.action == Action::End) {
            Some(row) => Some((row.place.due, row.place.position - 1)),
            None => rows.last().filter(|_| is_full).map(place),
        };
        Self {
            rows: rows.into_iter().peekable(),
            cut: early_end.is_some(),
            taken: 0,
            end: early_end.unwrap_or(end),
        }
    }

    fn take(&mut self) -> Option<Row> {
        let row = self.rows.next()?;
        self.taken += 1;
        Some(row)
    }

    /// The new snapshot hides every late commit that was not taken, so the cursor may have to go
    /// back.
    fn cursor(mut self) -> Cursor {
        match self.rows.peek() {
            Some(left) => Cursor {
                after: (left.place.due, left.place.position - 1),
                next_limit: 1 + 2 * self.taken,
            },
            None => Cursor {
                after: self.end,
                next_limit: usize::MAX,
            },
        }
    }
}

/// A delayed message counts as enqueued when it falls due. Stops where either list's future is
/// unknown.
fn merge([immediate, delayed]: &mut [List; 2]) -> Vec<Row> {
    let mut rows = Vec::new();
    loop {
        let next = match (immediate.rows.peek(), delayed.rows.peek()) {
            (Some(now), Some(later)) if later.place.due <= now.place.created_at => delayed.take(),
            (Some(_), Some(_)) => immediate.take(),
            (Some(_), None) if !delayed.cut => immediate.take(),
            (None, Some(_)) if !immediate.cut => delayed.take(),
            _ => return rows,
        };
        rows.extend(next);
    }
}
