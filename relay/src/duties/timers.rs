//! Fires sagas' deadlines.
//!
//! A reply may be waiting in the broker when its deadline passes. So a marker first goes through
//! the service's own queue, and only deadlines older than a stored marker are fired.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use outbox_core::saga::operate;
use tokio::time::{Instant, timeout};

use crate::{
    database::sql,
    term::{Ownership, Term},
    transport::{amqp::COMMANDS, envelope::Envelope},
};

pub const MARKER: &str = "outbox.marker";
/// The lowest, since a marker must not overtake a reply. RabbitMQ 4.3 counts a missing priority as
/// 4, and some participants, such as Spring AMQP's, reply with 0.
const MARKER_PRIORITY: u8 = 0;
const POLL: Duration = Duration::from_millis(200);
const BATCH: i32 = 200;
const MARKER_PATIENCE: Duration = Duration::from_secs(3);

/// A saga, a step, its deadline, and whether its reply comes through the broker.
type Due = (String, String, DateTime<Utc>, bool);

pub async fn run(term: &Term) -> Result<()> {
    let mut heard = term.heard_until.subscribe();
    let mut last_marker: Option<(DateTime<Utc>, Instant)> = None;
    // Sleeps and local steps need no broker, so their deadlines go on through its outage.
    while term
        .wait_for_ownership(&[Ownership::BrokerUnreachable])
        .await
    {
        let due_calls =
            "SELECT the_saga::text, step_name, due, through_broker FROM outbox.due_calls($1)";
        let due: Vec<Due> = term
            .database
            .call(|conn| sql::all(conn, due_calls, &[&BATCH]))
            .await?;
        let heard_until = *heard.borrow_and_update();
        let (ripe, unheard): (Vec<_>, Vec<_>) = due
            .into_iter()
            .partition(|(.., deadline, remote)| !remote || *deadline <= heard_until);
        let more = ripe.len() > BATCH as usize / 2;
        for (saga, step, deadline, _) in ripe {
            term.database
                .call(move |conn| {
                    sql::on(conn, async |conn| {
                        operate::fire(conn, &saga, &step, deadline).await
                    })
                })
                .await?;
        }
        let on_its_way = last_marker
            .is_some_and(|(time, sent)| time > heard_until && sent.elapsed() < MARKER_PATIENCE);
        if !unheard.is_empty() && !on_its_way && !term.relay.settings.layout.publish_only {
            last_marker = Some((send_marker(term).await?, Instant::now()));
        }
        if !more {
            drop(timeout(POLL, heard.changed()).await);
        }
    }
    Ok(())
}

async fn send_marker(term: &Term) -> Result<DateTime<Utc>> {
    let now: DateTime<Utc> = term
        .database
        .call(|conn| sql::one(conn, "SELECT now()", &[]))
        .await?;
    let marker = Envelope {
        message_id: format!("{}:{}", term.fence, now.timestamp_micros()),
        name: Some(MARKER.into()),
        exchange: COMMANDS.into(),
        routing_key: term.relay.broker.topology.service.clone(),
        properties: [("priority".into(), MARKER_PRIORITY.into())]
            .into_iter()
            .collect(),
        timestamp: now.timestamp().unsigned_abs(),
        ..Envelope::default()
    };
    // A marker that does not get through only means that the deadlines wait for the next one.
    if !term.publisher.is_blocked() {
        drop(timeout(Duration::from_secs(1), term.publisher.send(&[&marker])).await);
    }
    Ok(now)
}

pub fn is_marker(message: &Envelope) -> bool {
    message.name() == MARKER
}

/// All that came before this marker has been stored.
pub fn heard(term: &Term, marker: &Envelope) {
    let micros = marker
        .message_id
        .strip_prefix(&format!("{}:", term.fence))
        .and_then(|micros| micros.parse().ok());
    if let Some(time) = micros.and_then(DateTime::from_timestamp_micros) {
        term.heard_until
            .send_modify(|until| *until = time.max(*until));
    }
}
