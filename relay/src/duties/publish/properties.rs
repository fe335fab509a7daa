//! Seeded random runs of the window and the reader, over a real outbox.
//!
//! The test plays the writers and the broker. Transactions commit in any order, or roll back, and
//! each message is confirmed, refused or met with silence, in any order.

use std::collections::{HashMap, HashSet};

use diesel::{PgConnection, connection::SimpleConnection};
use fastrand::Rng;
use outbox_core::database::ReadCommitted;
use outbox_dev::Sandbox;

use super::{
    reader::Reader,
    stream::Authority,
    window::{Batch, Window},
};
use crate::{database::sql, transport::amqp::Outcome};

const WRITERS: usize = 3;
const KEYS_PER_WRITER: usize = 3;
/// A key, or none, and the message's number. A key's numbers rise by one.
type Label = (Option<String>, usize);

/// Each writer has keys of its own, so a key's messages commit in the order of their numbers.
struct Writer {
    conn: PgConnection,
    uncommitted: Vec<Label>,
}

struct Run {
    random: Rng,
    conn: PgConnection,
    writers: Vec<Writer>,
    committed: HashSet<Label>,
    unkeyed: usize,
    window: Window,
    reader: Reader,
    in_flight: Vec<Batch>,
    confirmed: HashSet<Label>,
    last_confirmed: HashMap<String, usize>,
    /// Whether the broker fails at times.
    is_faulty: bool,
    /// It then refuses one message in this many.
    refusal_odds: u8,
}

impl Run {
    fn write(&mut self) {
        let index = self.random.usize(..WRITERS);
        let key = format!("{index}.{}", self.random.usize(..KEYS_PER_WRITER));
        let key = (self.random.u8(..4) > 0).then_some(key);
        self.write_as(index, key);
    }

    fn follow_one_in_flight(&mut self) {
        let mut rows = self.in_flight.iter().flat_map(|batch| &batch.rows);
        if let Some(key) = rows.find_map(|row| row.key().cloned()) {
            let index = key[..1].parse().unwrap();
            self.write_as(index, Some(key));
            self.end_transaction(index);
        }
    }

    fn write_as(&mut self, index: usize, key: Option<String>) {
        let writer = &mut self.writers[index];
        // Enough to overflow a lane, or a page, in rows or in bytes.
        let (count, size) = match self.random.u8(..40) {
            0 if key.is_none() => (1500, 1),
            1 => (150, 1),
            2 => (3, self.random.usize(1_000_000..3_000_000)),
            _ => (self.random.usize(1..5), self.random.usize(..6000)),
        };
        let earlier = self.committed.iter().chain(&writer.uncommitted);
        let first = match &key {
            Some(_) => 1 + earlier.filter(|(other, _)| *other == key).count(),
            None => self.unkeyed,
        };
        self.unkeyed += count;
        let due = match (&key, self.random.bool()) {
            (None, true) => format!("now() + '{} ms'", self.random.i32(-50..50)),
            _ => "'-infinity'".into(),
        };
        let begin = if writer.uncommitted.is_empty() {
            "BEGIN;"
        } else {
            ""
        };
        let (route, last) = (self.random.u8(..4), first + count - 1);
        let key_text = key.as_deref().unwrap_or_default();
        let insert = format!(
            "{begin} INSERT INTO outbox.message (due, message_id, exchange, routing_key, ordering_key, payload)
             SELECT {due}, n, {route} % 2, {route}, nullif('{key_text}', ''), repeat('x', {size})::bytea
             FROM generate_series({first}, {last}) n"
        );
        writer.conn.batch_execute(&insert).unwrap();
        writer
            .uncommitted
            .extend((first..=last).map(|number| (key.clone(), number)));
    }

    fn end_transaction(&mut self, index: usize) {
        let writer = &mut self.writers[index];
        let labels = std::mem::take(&mut writer.uncommitted);
        if !labels.is_empty() && self.random.u8(..5) > 0 {
            writer.conn.batch_execute("COMMIT").unwrap();
            self.committed.extend(labels);
        } else if !labels.is_empty() {
            writer.conn.batch_execute("ROLLBACK").unwrap();
        }
    }

    /// One database call, during which the broker goes on answering.
    fn record_and_read(&mut self) {
        // A key's next message then often comes in just after its last has failed.
        if self.random.bool() {
            self.follow_one_in_flight();
        }
        let mut ledger = self.window.take_ledger();
        let reads = self.reader.next_reads(&self.window, true);
        let conn = &mut self.conn;
        let isolation = sql::on(conn, async |conn| ReadCommitted::new(conn).await).unwrap();
        ledger.write(conn, isolation, 0).unwrap();
        let authority = Authority {
            fence: 0,
            not_after: None,
        };
        let fetched = reads.fetch(conn, authority, None).unwrap();
        for _ in 0..self.random.u8(..3) {
            self.answer();
            self.send();
        }
        self.reader.absorb(&mut self.window, fetched);
    }

    fn send(&mut self) {
        self.in_flight
            .extend(std::iter::from_fn(|| self.window.next_batch()));
        self.in_flight
            .extend(std::iter::from_fn(|| self.window.next_trial()));
        self.window.make_room();
        let mut keys = HashSet::new();
        for batch in &self.in_flight {
            for row in &batch.rows {
                assert_eq!(row.envelope.exchange, batch.rows[0].envelope.exchange);
                assert!(
                    row.key().is_none_or(|key| keys.insert(key)),
                    "two of a key are in flight"
                );
            }
        }
    }

    fn answer(&mut self) {
        if self.in_flight.is_empty() {
            return;
        }
        let batch = self
            .in_flight
            .swap_remove(self.random.usize(..self.in_flight.len()));
        let is_silent = self.is_faulty && self.random.u8(..6) == 0;
        let outcomes = Vec::from_iter(batch.rows.iter().map(|row| {
            let label = (row.key().cloned(), row.envelope.message_id.parse().unwrap());
            assert!(
                self.committed.contains(&label),
                "{label:?} was never committed"
            );
            if is_silent && self.random.bool() {
                return Outcome::Unconfirmed;
            } else if self.is_faulty && self.random.u8(..self.refusal_odds) == 0 {
                let is_culprit = self.random.bool();
                return Outcome::Failed {
                    reason: "refused",
                    error: "no".into(),
                    is_culprit,
                };
            }
            if let (Some(key), number) = &label {
                let last = self.last_confirmed.insert(key.clone(), *number);
                assert_eq!(
                    last.unwrap_or(0) + 1,
                    *number,
                    "the key {key} is out of order"
                );
            }
            assert!(
                self.confirmed.insert(label),
                "a confirmed message was sent again"
            );
            Outcome::Sent
        }));
        self.window.settle(batch, outcomes);
    }

    fn end_backoffs(&mut self) {
        let hurry = "UPDATE outbox.parked SET retry_at = now() WHERE retry_at > now()";
        self.conn.batch_execute(hurry).unwrap();
    }
}

#[test]
fn every_committed_message_is_sent_once_and_in_its_keys_order() {
    let sandbox = Sandbox::new("orders");
    sandbox.run("UPDATE outbox.service SET max_attempts = 1000");
    for seed in 0..12 {
        println!("seed {seed}");
        let writer = || Writer {
            conn: sandbox.connect(),
            uncommitted: Vec::new(),
        };
        let mut run = Run {
            random: Rng::with_seed(seed),
            conn: sandbox.hold("SET synchronous_commit = off"),
            writers: std::iter::repeat_with(writer).take(WRITERS).collect(),
            committed: HashSet::new(),
            unkeyed: 0,
            window: Window::default(),
            reader: Reader::new(),
            in_flight: Vec::new(),
            confirmed: HashSet::new(),
            last_confirmed: HashMap::new(),
            is_faulty: seed % 4 > 0,
            refusal_odds: if seed % 2 == 0 { 20 } else { 3 },
        };
        for _ in 0..400 {
            match run.random.usize(..20) {
                0..4 => run.write(),
                step @ 4..7 => run.end_transaction(step % WRITERS),
                7..11 => run.record_and_read(),
                11 => run.end_backoffs(),
                12..15 => run.send(),
                _ => run.answer(),
            }
        }
        (0..WRITERS).for_each(|index| run.end_transaction(index));
        run.is_faulty = false;
        // The sweep, which would hide a message that the cursors have missed, comes after a minute.
        let began = std::time::Instant::now();
        while run.confirmed.len() < run.committed.len() || !run.window.is_empty() {
            assert!(began.elapsed().as_secs() < 40, "some messages were missed");
            run.end_backoffs();
            run.record_and_read();
            run.send();
            while !run.in_flight.is_empty() {
                run.answer();
                run.send();
            }
        }
        let left = ["message", "parked", "blocked_key"]
            .map(|table| sandbox.count(&format!("outbox.{table}")));
        assert_eq!(left, [0, 0, 0]);
        assert_eq!(run.window.held_bytes(), 0);
    }
}
