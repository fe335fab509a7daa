//! What has happened to messages since the database was last told.

use std::collections::BTreeMap;

use diesel::PgConnection;
use outbox_core::Error;

use super::row::Row;
use crate::database::sql::{self, Timestamp};

#[derive(Default)]
struct Places {
    dues: Vec<Timestamp>,
    positions: Vec<i64>,
    created: Vec<Timestamp>,
}

impl Places {
    fn push(&mut self, row: &Row) {
        self.dues.push(row.place.due);
        self.positions.push(row.place.position);
        self.created.push(row.place.created_at);
    }
}

#[derive(Default)]
pub struct Ledger {
    late_calls: Vec<String>,
    late_seconds: Vec<f64>,
    sent: Places,
    to_park: Places,
    parked_done: Places,
    failed: Places,
    reasons: Vec<&'static str>,
    errors: Vec<String>,
    /// For each reason: how many failed, and the last error.
    to_log: BTreeMap<&'static str, (usize, String)>,
}

impl Ledger {
    pub fn done(&mut self, row: &Row) {
        if let Some((late_by, call)) = row.late_by.zip(row.envelope.property("correlation_id")) {
            self.late_calls.push(call.into());
            self.late_seconds.push(late_by.as_seconds_f64());
        }
        if row.place.parked {
            &mut self.parked_done
        } else {
            &mut self.sent
        }
        .push(row);
    }

    pub fn park(&mut self, row: &Row) {
        self.to_park.push(row);
    }

    pub fn fail(&mut self, row: &Row, reason: &'static str, error: String) {
        if !row.place.parked {
            self.park(row);
        }
        // A client's reply address may need a second try, or be gone. The database deals with both.
        if reason != "unroutable" || !row.envelope.properties.contains_key("plain_reply") {
            let (count, last) = self.to_log.entry(reason).or_default();
            (*count, *last) = (*count + 1, error.clone());
        }
        self.failed.push(row);
        self.reasons.push(reason);
        self.errors.push(sql::storable(&error));
    }

    pub fn positions(&self) -> impl Iterator<Item = i64> {
        [&self.sent, &self.to_park, &self.parked_done, &self.failed]
            .into_iter()
            .flat_map(|places| &places.positions)
            .copied()
    }

    pub fn is_empty(&self) -> bool {
        self.positions().next().is_none()
    }

    pub fn has_only_deletes(&self) -> bool {
        self.late_calls.is_empty()
            && [&self.to_park, &self.parked_done, &self.failed]
                .iter()
                .all(|places| places.positions.is_empty())
    }

    /// Whether writing it may give a parked row its turn.
    pub fn moves_parked(&self) -> bool {
        !self.parked_done.positions.is_empty()
    }

    /// Stopping after any of these statements leaves the tables right.
    pub fn write(&self, conn: &mut PgConnection, fence: i64) -> Result<(), Error> {
        let Self {
            sent,
            to_park,
            parked_done,
            failed,
            ..
        } = self;
        if !self.late_calls.is_empty() {
            sql::run(
                conn,
                "SELECT outbox.sent_late($1, $2)",
                &[&self.late_calls, &self.late_seconds],
            )?;
        }
        if !sent.positions.is_empty() {
            sql::run(
                conn,
                "SELECT outbox.remove_sent($1, $2, $3, $4)",
                &[&fence, &sent.dues, &sent.positions, &sent.created],
            )?;
        }
        if !to_park.positions.is_empty() {
            sql::run(
                conn,
                "SELECT outbox.park($1, $2, $3, $4)",
                &[&fence, &to_park.dues, &to_park.positions, &to_park.created],
            )?;
        }
        if !parked_done.positions.is_empty() {
            sql::run(
                conn,
                "SELECT outbox.remove_parked($1, $2, $3)",
                &[&fence, &parked_done.positions, &parked_done.created],
            )?;
        }
        if !failed.positions.is_empty() {
            for (reason, (count, error)) in &self.to_log {
                tracing::warn!(count, reason, error, "messages were not delivered");
            }
            let fail = "SELECT outbox.fail_parked($1, $2, $3, $4, $5)";
            sql::run(
                conn,
                fail,
                &[
                    &fence,
                    &failed.positions,
                    &failed.created,
                    &self.reasons,
                    &self.errors,
                ],
            )?;
        }
        Ok(())
    }
}
