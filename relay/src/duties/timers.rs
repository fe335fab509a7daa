//! Fires sagas' deadlines.
//!
//! A reply may be waiting in the broker when its deadline passes. So a marker first goes through
//! the service's own queue, and only deadlines older than a stored marker are fired.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use outbox_core::{Error, ErrorClass, row, saga::operate};
use tokio::time::{Instant, timeout};

use crate::{
    database::{class_of, sql},
    term::{Ownership, Term},
    transport::{Transport, amqp::COMMANDS, envelope::Envelope},
};

pub const NAME: &str = "timers";
pub const MARKER: &str = "outbox.marker";
/// The lowest, since a marker must not overtake a reply. RabbitMQ 4.3 counts a missing priority as
/// 4, and some participants, such as Spring AMQP's, reply with 0.
const MARKER_PRIORITY: u8 = 0;
const POLL: Duration = Duration::from_millis(200);
const BATCH: i32 = 200;
const MARKER_PATIENCE: Duration = Duration::from_secs(3);

/// A deadline that could not be fired is tried again after this long.
const RETRY_SECONDS: f64 = 10.0;

row! {
    struct Due {
        saga: String,
        step: String,
        deadline: DateTime<Utc>,
        /// Its reply comes through the broker.
        is_remote: bool,
        /// It does not count yet, and has been put off.
        is_held: bool,
    }
}

pub async fn run(term: &Term) -> Result<()> {
    let mut heard = term.heard_until.subscribe();
    let mut last_marker: Option<(DateTime<Utc>, Instant)> = None;
    // Sleeps and local steps need no broker, so their deadlines go on through its outage.
    while term
        .wait_for_ownership(&[Ownership::BrokerUnreachable])
        .await
    {
        let due_calls = "SELECT the_saga::text, step_name, due, through_broker, held
            FROM outbox.due_calls($1, $2)";
        let not_after = term.relay.clock.not_after();
        let due: Vec<Due> = term
            .database
            .call(move |conn| sql::all(conn, due_calls, &[&BATCH, &not_after]))
            .await?;
        let heard_until = match term.transport {
            Transport::Amqp(_) => *heard.borrow_and_update(),
            // With no broker, a reply that has been sent is in the inbox.
            Transport::Postgres(_) => DateTime::<Utc>::MAX_UTC,
        };
        let (unheard, passing): (Vec<_>, Vec<_>) = due
            .into_iter()
            .partition(|due| due.is_remote && !due.is_held && due.deadline > heard_until);
        let more = passing.len() > BATCH as usize / 2;
        for due in passing.into_iter().filter(|due| !due.is_held) {
            fire(term, due).await?;
        }
        term.succeeded(NAME);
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

/// One saga that cannot be moved does not stop the others' timers.
async fn fire(term: &Term, due: Due) -> Result<()> {
    let Due {
        saga,
        step,
        deadline,
        ..
    } = due;
    let (id, name) = (saga.clone(), step.clone());
    let fire = move |conn: &mut _| {
        sql::on(conn, async |conn| {
            operate::fire(conn, &id, &name, deadline).await
        })
    };
    match term.database.call(fire).await {
        Err(error) if error.is::<Error>() && class_of(&error) != Some(ErrorClass::Outage) => {
            let error = format!("cannot fire a deadline of the saga {saga}: {error}");
            tracing::warn!(error, "trying again");
            term.relay.failures.note("deadlines", error);
            let put_off =
                "SELECT outbox.put_off_deadline($1::uuid, $2, $3, make_interval(secs => $4))";
            term.database
                .call(move |conn| {
                    sql::run(conn, put_off, &[&saga, &step, &deadline, &RETRY_SECONDS])
                })
                .await
                .map(drop)
        }
        fired => fired,
    }
}

async fn send_marker(term: &Term) -> Result<DateTime<Utc>> {
    let not_after = term.relay.clock.not_after();
    let now: DateTime<Utc> = term
        .database
        .call(move |conn| sql::one(conn, "SELECT least(now(), $1)", &[&not_after]))
        .await?;
    let marker = Envelope {
        message_id: format!("{}:{}", term.fence, now.timestamp_micros()),
        name: Some(MARKER.into()),
        exchange: COMMANDS.into(),
        routing_key: term.relay.topology.service.clone(),
        properties: [("priority".into(), MARKER_PRIORITY.into())]
            .into_iter()
            .collect(),
        timestamp: now.timestamp().unsigned_abs(),
        ..Envelope::default()
    };
    // A marker that does not get through only means that the deadlines wait for the next one.
    if let Some(publisher) = term
        .transport
        .amqp()
        .filter(|publisher| !publisher.is_blocked())
    {
        drop(timeout(Duration::from_secs(1), publisher.send(&[&marker])).await);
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
