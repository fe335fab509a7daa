//! A message that has been read from the outbox.

use chrono::{DateTime, TimeDelta, Utc};
use diesel::PgConnection;
use outbox_core::{Error, row};
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    database::sql::{self, Timestamp},
    transport::envelope::{Envelope, from_column},
};

/// A saga's command that waited longer than this gets the time back.
const LATE: TimeDelta = TimeDelta::milliseconds(250);

row! {
    /// The SQL type `outbox.outgoing`.
    pub struct StoredMessage {
        route: String,
        due: Timestamp,
        position: i64,
        created_at: Timestamp,
        mandatory: bool,
        message_id: String,
        name: Option<String>,
        exchange: String,
        routing_key: String,
        ordering_key: Option<String>,
        content_type: Option<String>,
        headers: Option<Value>,
        properties: Option<Value>,
        size: i32,
        payload: Vec<u8>,
    }
}

/// Where a row is, and enough to tell it from another that is given the same position.
#[derive(Clone, Copy)]
pub struct Place {
    pub due: Timestamp,
    pub position: i64,
    pub created_at: Timestamp,
    pub parked: bool,
}

impl Place {
    pub fn read_payload(self, conn: &mut PgConnection) -> Result<Vec<u8>, Error> {
        let read = "SELECT outbox.read_payload($1, $2, $3, $4)";
        let Self {
            parked,
            due,
            position,
            created_at,
        } = self;
        let pieces: Vec<Vec<u8>> = sql::all(conn, read, &[&parked, &due, &position, &created_at])?;
        if pieces.is_empty() {
            return Err(Error::Invalid("a message has gone from the outbox".into()));
        }
        Ok(pieces.concat())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Send,
    /// Its payload has been left in the database, until it is about to be sent.
    SendLarge,
    /// Its key is blocked.
    Park,
    /// A person discarded it.
    Drop,
    /// No message. The read ended just before this place.
    End,
    /// No message. The stream must be read again from its start.
    Rewind,
}

pub struct Row {
    pub place: Place,
    pub action: Action,
    pub size: usize,
    /// Boxed, since a row is moved many times.
    pub envelope: Box<Envelope>,
    /// How long a saga's command had waited when it was published, if that was long.
    pub late_by: Option<TimeDelta>,

    age_when_read: TimeDelta,
    read_at: Instant,
}

impl Row {
    pub fn new(row: StoredMessage, parked: bool, now: Timestamp, read_at: Instant) -> Self {
        Self {
            place: Place {
                due: row.due,
                position: row.position,
                created_at: row.created_at,
                parked,
            },
            action: match row.route.as_str() {
                "l" => Action::SendLarge,
                "p" => Action::Park,
                "d" => Action::Drop,
                "e" => Action::End,
                "r" => Action::Rewind,
                _ => Action::Send,
            },
            size: row.size.unsigned_abs() as usize,
            envelope: Box::new(Envelope {
                message_id: row.message_id,
                name: row.name,
                exchange: row.exchange,
                routing_key: row.routing_key,
                ordering_key: row.ordering_key,
                content_type: row.content_type,
                headers: from_column(row.headers),
                properties: from_column(row.properties),
                timestamp: (row.created_at.unix_micros() / 1_000_000).unsigned_abs(),
                mandatory: row.mandatory,
                payload: row.payload,
            }),
            late_by: None,
            age_when_read: TimeDelta::microseconds(
                now.0.saturating_sub(row.created_at.max(row.due).0),
            ),
            read_at,
        }
    }

    pub fn key(&self) -> Option<&String> {
        self.envelope.ordering_key.as_ref()
    }

    /// For a large one, this includes its headers.
    pub fn payload_size(&self) -> usize {
        match self.action {
            Action::SendLarge => self.size,
            _ => self.envelope.payload.len(),
        }
    }

    /// How long it has been ready to go.
    pub fn age(&self) -> TimeDelta {
        self.age_when_read + TimeDelta::from_std(self.read_at.elapsed()).unwrap_or_default()
    }

    pub fn is_saga_command(&self) -> bool {
        self.envelope.properties.contains_key("saga_command")
    }

    /// A saga's deadline is put off while its command is unsent, so the command's expiry is too.
    pub fn put_off_expiry(&mut self) {
        if !self.is_saga_command() || self.age() < LATE {
            return;
        }
        let age = self.age();
        let since_last_time = age - self.late_by.replace(age).unwrap_or_default();
        if let Some(header) = self.envelope.headers.get_mut("outbox-expires")
            && let Some(expires) = header
                .as_str()
                .and_then(|time| time.parse::<DateTime<Utc>>().ok())
        {
            *header = (expires + since_last_time)
                .to_rfc3339_opts(chrono::SecondsFormat::Micros, true)
                .into();
        }
    }
}
