//! Fires sagas' deadlines.
//!
//! A reply may be waiting in the broker when its deadline passes. So markers first go through the
//! service's own queue, and only deadlines older than the stored markers are fired.
//!
//! A queue keeps order only among messages of one priority, and a participant may give its reply any.
//! RabbitMQ 4.0 to 4.2 interleave two levels, so there is one marker for each. Where priorities are
//! strict, the lowest marker comes after everything.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use outbox_lib::{admin::sagas, sql};
use tokio::time::{Instant, timeout};

use crate::{amqp::COMMANDS, daemon::Term, envelope::Envelope, ownership::Ownership};

pub const MARKER: &str = "outbox.marker";
/// RabbitMQ 4.0 to 4.2 count a priority above 4 as high.
const MARKER_PRIORITIES: [u8; 2] = [0, 5];
const POLL: Duration = Duration::from_millis(200);
const BATCH: i32 = 200;
const MARKER_PATIENCE: Duration = Duration::from_secs(3);

/// A saga, a step, its deadline, and whether its reply comes through the broker.
type Due = (String, String, DateTime<Utc>, bool);

/// When the last stored marker of each priority was sent.
#[derive(Default)]
pub struct Heard([DateTime<Utc>; MARKER_PRIORITIES.len()]);

impl Heard {
    /// Whatever had reached this service's queue by this time has been stored.
    fn until(&self) -> DateTime<Utc> {
        self.0.into_iter().min().unwrap_or_default()
    }
}

pub async fn run(term: &Term) -> Result<()> {
    let mut heard = term.heard.subscribe();
    let mut last_marker: Option<(DateTime<Utc>, Instant)> = None;
    // Sleeps and local steps need no broker, so their deadlines go on through its outage.
    while term.wait_for_ownership(&[Ownership::BrokerUnreachable]).await {
        let due_calls = "SELECT the_saga::text, step_name, due, through_broker FROM outbox.due_calls($1)";
        let due: Vec<Due> = term.chores.call(|conn| sql::all(conn, due_calls, &[&BATCH])).await?;
        let heard_until = heard.borrow_and_update().until();
        let (ripe, unheard): (Vec<_>, Vec<_>) =
            due.into_iter().partition(|(.., deadline, remote)| !remote || *deadline <= heard_until);
        let more = ripe.len() > BATCH as usize / 2;
        for (saga, step, deadline, _) in ripe {
            term.chores.call(move |conn| sagas::fire(conn, &saga, &step, deadline)).await?;
        }
        let on_its_way = last_marker.is_some_and(|(time, sent)| time > heard_until && sent.elapsed() < MARKER_PATIENCE);
        if !unheard.is_empty() && !on_its_way && !term.relay.settings.layout.publish_only {
            last_marker = Some((send_markers(term).await?, Instant::now()));
        }
        if !more {
            drop(timeout(POLL, heard.changed()).await);
        }
    }
    Ok(())
}

/// Returns the time that they stand for.
async fn send_markers(term: &Term) -> Result<DateTime<Utc>> {
    let now: DateTime<Utc> = term.chores.call(|conn| sql::one(conn, "SELECT now()", &[])).await?;
    let markers = MARKER_PRIORITIES.map(|priority| Envelope {
        message_id: format!("{}:{}", term.fence, now.timestamp_micros()),
        name: Some(MARKER.into()),
        exchange: COMMANDS.into(),
        routing_key: term.relay.broker.topology.service.clone(),
        properties: [("priority".into(), priority.into())].into_iter().collect(),
        timestamp: now.timestamp().unsigned_abs(),
        ..Envelope::default()
    });
    // A marker that does not get through only means that the deadlines wait for the next one.
    if !term.publisher.is_blocked() {
        drop(timeout(Duration::from_secs(1), term.publisher.send(&markers.each_ref())).await);
    }
    Ok(now)
}

pub fn is_marker(message: &Envelope) -> bool {
    message.name() == MARKER
}

/// All that came before this marker at its priority has been stored.
pub fn heard(term: &Term, marker: &Envelope) {
    let micros = marker.message_id.strip_prefix(&format!("{}:", term.fence)).and_then(|micros| micros.parse().ok());
    let level =
        MARKER_PRIORITIES.iter().position(|priority| marker.properties.get("priority") == Some(&(*priority).into()));
    if let Some((time, level)) = micros.and_then(DateTime::from_timestamp_micros).zip(level) {
        term.heard.send_modify(|heard| heard.0[level] = time.max(heard.0[level]));
    }
}
