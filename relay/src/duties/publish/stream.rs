//! Reads the outbox forward, in the order of enqueueing, and misses no late commit.

use diesel::PgConnection;
use outbox_core::Error;
use tokio::time::Instant;

use super::row::{Route, Row, StoredMessage};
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

type Header = (Option<String>, Timestamp, Timestamp);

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

    pub fn rewind(&mut self) {
        *self = Self {
            server_started: self.server_started,
            ..Self::from_start()
        };
    }

    /// Whether a read is worth making, if the last one left nothing behind.
    pub fn may_have_more(&self, conn: &mut PgConnection) -> Result<bool, Error> {
        let (Some(snapshot), (due, position)) = (&self.snapshot, &self.delayed.after) else {
            return Ok(true);
        };
        let look = "SELECT outbox.may_have_more($1::pg_snapshot, $2, $3, $4)";
        sql::one(conn, look, &[snapshot, due, position, &self.server_started])
    }

    pub fn read(
        &self,
        conn: &mut PgConnection,
        fence: i64,
        keys: &Keys,
        room: Room,
    ) -> Result<Page, Error> {
        let (only, skip) = match keys {
            Keys::Only(key) => (Some(key.as_str()), &Vec::new()),
            Keys::AllBut(keys) => (None, keys),
        };
        let limits = [self.immediate, self.delayed].map(|cursor| cursor.next_limit.min(room.rows));
        // One statement, so that both lists and the snapshot agree.
        let fetched: Vec<(Option<Header>, Option<StoredMessage>)> = sql::all(
            conn,
            "SELECT outbox.snapshot_for($11), statement_timestamp(), pg_postmaster_start_time(),
             (NULL::outbox.outgoing).*
             UNION ALL SELECT NULL, NULL, NULL, *
                 FROM outbox.read_page(false, $1, $2, $7::pg_snapshot, $8, $9, $3::integer, $10)
             UNION ALL SELECT NULL, NULL, NULL, *
                 FROM outbox.read_page(true, $4, $5, $7::pg_snapshot, $8, $9, $6::integer, $10)",
            &[
                &self.immediate.after.0,
                &self.immediate.after.1,
                &(limits[0] as i64),
                &self.delayed.after.0,
                &self.delayed.after.1,
                &(limits[1] as i64),
                &self.snapshot,
                &only,
                skip,
                &(room.bytes as i64),
                &fence,
            ],
        )?;
        let header = fetched.iter().find_map(|(header, _)| header.clone());
        let (snapshot, now, started) = header.ok_or(Error::NoRow)?;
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
        let mut lists = [
            List::new(immediate, limits[0], room, self.immediate),
            List::new(delayed, limits[1], room, self.delayed),
        ];
        let rows = merge(&mut lists);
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

/// What one cursor brought.
struct List {
    rows: std::iter::Peekable<std::vec::IntoIter<Row>>,
    /// A limit ended it, so more rows may follow.
    cut: bool,
    before: Cursor,
    taken: usize,
    last_taken: Option<(Timestamp, i64)>,
    /// The last row that is ready, of any key, if some keys were skipped.
    end: Option<(Timestamp, i64)>,
}

impl List {
    fn new(mut rows: Vec<Row>, limit: usize, room: Room, before: Cursor) -> Self {
        let end = rows
            .extract_if(.., |row| row.route == Route::End)
            .last()
            .map(|row| (row.place.due, row.place.position));
        rows.sort_by_key(|row| (row.place.due, row.place.position));
        let cut =
            rows.len() >= limit || rows.iter().map(|row| row.size).sum::<usize>() >= room.bytes;
        Self {
            rows: rows.into_iter().peekable(),
            cut,
            before,
            taken: 0,
            last_taken: None,
            end,
        }
    }

    fn take(&mut self) -> Option<Row> {
        let row = self.rows.next()?;
        self.taken += 1;
        self.last_taken = Some((row.place.due, row.place.position));
        Some(row)
    }

    /// The new snapshot hides every late commit that was not taken, so the cursor may have to go
    /// back.
    fn cursor(mut self) -> Cursor {
        match (self.rows.peek(), self.last_taken) {
            (Some(left), _) => Cursor {
                after: (left.place.due, left.place.position - 1),
                next_limit: 1 + 2 * self.taken,
            },
            (None, Some(last)) if self.cut => Cursor {
                after: last,
                next_limit: usize::MAX,
            },
            (None, last) => Cursor {
                after: last
                    .max(self.end.filter(|_| !self.cut))
                    .map_or(self.before.after, |last| last.max(self.before.after)),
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
