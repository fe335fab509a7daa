//! What has happened to messages since the database was last told.

use std::collections::BTreeMap;

use diesel::PgConnection;
use outbox_core::{Error, database::ReadCommitted};

use super::row::{Place, Row};
use crate::database::sql::{self, Timestamp};

const ROWS_PER_STATEMENT: usize = 2000;
const UNCONFIRMED: &str =
    "its delivery is not confirmed: one of its queues or inboxes may be out of reach";

pub struct Failed {
    pub place: Place,
    reason: &'static str,
    error: String,
}

#[derive(Default)]
pub struct Ledger {
    /// The calls of saga commands that left late, and by how many seconds.
    late_calls: Vec<(String, f64)>,
    pub sent: Vec<Place>,
    pub to_park: Vec<Place>,
    pub parked_done: Vec<Place>,
    pub put_off: Vec<Place>,
    pub failed: Vec<Failed>,
    /// For each reason: how many failed, and the last error.
    to_log: BTreeMap<&'static str, (usize, String)>,
}

impl Ledger {
    pub fn done(&mut self, row: &Row) {
        if let Some((late_by, call)) = row.late_by.zip(row.envelope.property("correlation_id")) {
            self.late_calls
                .push((call.into(), late_by.as_seconds_f64()));
        }
        if row.place.parked {
            self.parked_done.push(row.place);
        } else {
            self.sent.push(row.place);
        }
    }

    pub fn park(&mut self, row: &Row) {
        if !row.place.parked {
            self.to_park.push(row.place);
        }
    }

    /// It is tried again later, and that uses no attempt.
    pub fn put_off(&mut self, row: &Row) {
        self.park(row);
        self.put_off.push(row.place);
    }

    pub fn fail(&mut self, row: &Row, reason: &'static str, error: String) {
        self.park(row);
        // A client's reply address may need a second try, or be gone. The database deals with both.
        if reason != "unroutable" || !row.envelope.properties.contains_key("plain_reply") {
            let (count, last) = self.to_log.entry(reason).or_default();
            (*count, *last) = (*count + 1, error.clone());
        }
        self.failed.push(Failed {
            place: row.place,
            reason,
            error: sql::storable(&error),
        });
    }

    pub fn positions(&self) -> impl Iterator<Item = i64> {
        [&self.sent, &self.to_park, &self.parked_done, &self.put_off]
            .into_iter()
            .flatten()
            .chain(self.failed.iter().map(|failed| &failed.place))
            .map(|place| place.position)
    }

    pub fn is_empty(&self) -> bool {
        self.positions().next().is_none()
    }

    pub fn has_only_deletes(&self) -> bool {
        self.late_calls.is_empty() && self.positions().nth(self.sent.len()).is_none()
    }

    /// Whether writing it may give a parked row its turn.
    pub fn moves_parked(&self) -> bool {
        !self.parked_done.is_empty()
    }

    /// Removes from the ledger what it has written. Stopping after any of these statements leaves
    /// the tables right, and after an error it can be called again.
    pub fn write(
        &mut self,
        conn: &mut PgConnection,
        isolation: ReadCommitted,
        fence: i64,
    ) -> Result<(), Error> {
        for (reason, (count, error)) in std::mem::take(&mut self.to_log) {
            tracing::warn!(count, reason, error, "messages were not delivered");
        }
        let mut run = |statement, params: outbox_core::database::Params| {
            sql::at_read_committed(conn, isolation, |conn| sql::run(conn, statement, params))
        };
        drain(&mut self.late_calls, |late| {
            let (calls, seconds): (Vec<_>, Vec<_>) = late.iter().cloned().unzip();
            run("SELECT outbox.sent_late($1, $2)", &[&calls, &seconds])
        })?;
        for (places, statement) in [
            (&mut self.sent, "SELECT outbox.remove_sent($1, $2, $3, $4)"),
            (&mut self.to_park, "SELECT outbox.park($1, $2, $3, $4)"),
        ] {
            drain(places, |places| {
                let dues = Vec::from_iter(places.iter().map(|place| place.due));
                let (positions, created) = identities(places);
                run(statement, &[&fence, &dues, &positions, &created])
            })?;
        }
        drain(&mut self.parked_done, |places| {
            let (positions, created) = identities(places);
            run(
                "SELECT outbox.remove_parked($1, $2, $3)",
                &[&fence, &positions, &created],
            )
        })?;
        drain(&mut self.put_off, |places| {
            let (positions, created) = identities(places);
            let put_off = "SELECT outbox.put_off_parked($1, $2, $3, $4)";
            run(put_off, &[&fence, &positions, &created, &UNCONFIRMED])
        })?;
        drain(&mut self.failed, |failed| {
            let (positions, created) = identities(failed.iter().map(|failed| &failed.place));
            let reasons = Vec::from_iter(failed.iter().map(|failed| failed.reason));
            let errors = Vec::from_iter(failed.iter().map(|failed| failed.error.as_str()));
            let fail = "SELECT outbox.fail_parked($1, $2, $3, $4, $5)";
            run(fail, &[&fence, &positions, &created, &reasons, &errors])
        })
    }
}

/// Writes the entries a few at a time, in order, and removes those that have been written.
fn drain<T>(
    entries: &mut Vec<T>,
    mut write: impl FnMut(&[T]) -> Result<u64, Error>,
) -> Result<(), Error> {
    while !entries.is_empty() {
        let count = entries.len().min(ROWS_PER_STATEMENT);
        write(&entries[..count])?;
        entries.drain(..count);
    }
    Ok(())
}

fn identities<'a>(places: impl IntoIterator<Item = &'a Place>) -> (Vec<i64>, Vec<Timestamp>) {
    let identity = |place: &Place| (place.position, place.created_at);
    places.into_iter().map(identity).unzip()
}
