//! Announces each dead letter on `outbox.dlx`, from its row, until that succeeds.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use outbox_core::row;
use serde_json::{Value, json};

use crate::{
    database::sql,
    failures::DUTY_FAILING,
    term::Term,
    transport::{
        Transport,
        amqp::{DLX, Outcome},
        envelope::{Envelope, RAW_HEADERS, from_column},
    },
};

pub const NAME: &str = "announce";
const BATCH: i64 = 100;
const POLL: Duration = Duration::from_millis(500);

row! {
    struct Letter {
        id: i64,
        created_at: DateTime<Utc>,
        reason: String,
        error: String,
        attempts: i32,
        message_id: String,
        name: String,
        exchange: String,
        routing_key: String,
        ordering_key: Option<String>,
        content_type: Option<String>,
        headers: Option<Value>,
        properties: Option<Value>,
        payload: Vec<u8>,
        size: i32,
    }
}

pub async fn run(term: &Term) -> Result<()> {
    // Our own headers must fit in the frame too, so a foreign publisher's huge ones are left out.
    let read =
        "SELECT id, created_at, reason, error, attempts, message_id, coalesce(message_name, name),
            exchange, routing_key, ordering_key, content_type,
            CASE WHEN octet_length(headers::text) <= 32768 THEN headers END, properties,
            substring(payload FOR 65536), octet_length(payload)
        FROM outbox.dead_letter WHERE announce_at <= now() ORDER BY announce_at LIMIT $1";
    // A queue that does not confirm can block a whole connection, so this has one of its own.
    let (mut publisher, mut last_error) = (None, None);
    while term.wait_for_ownership(&[]).await {
        let letters: Vec<Letter> = term
            .database
            .call(|conn| sql::all(conn, read, &[&BATCH]))
            .await?;
        let is_idle = letters.is_empty();
        if is_idle {
            publisher = None;
            let any_left =
                "SELECT EXISTS (SELECT FROM outbox.dead_letter WHERE announce_at IS NOT NULL)";
            if last_error.is_some()
                && !term
                    .database
                    .call(|conn| sql::one::<bool>(conn, any_left, &[]))
                    .await?
            {
                last_error = None;
            }
        } else {
            let publisher = publisher.get_or_insert_with(|| term.transport.separate());
            last_error = announce(term, publisher, letters).await?;
        }
        term.relay
            .failures
            .set(DUTY_FAILING, NAME, last_error.clone());
        if is_idle && !term.rest(POLL).await {
            break;
        }
    }
    Ok(())
}

/// Returns why one of them could not be announced, if that is so.
async fn announce(
    term: &Term,
    publisher: &Transport,
    letters: Vec<Letter>,
) -> Result<Option<String>> {
    let ids = Vec::from_iter(letters.iter().map(|letter| letter.id));
    let service = &term.relay.topology.service;
    let messages = Vec::from_iter(letters.into_iter().map(|letter| Envelope {
        // Only a broker has the queue `outbox.dead`, which takes every announcement.
        mandatory: term.relay.broker.is_some(),
        ..announcement(service, letter)
    }));
    let mut outcomes = publisher.send(0, &Vec::from_iter(&messages)).await?;
    // The letter's own headers may be what the broker refuses.
    for (outcome, mut message) in outcomes.iter_mut().zip(messages) {
        if matches!(
            outcome,
            Outcome::Failed {
                reason: "refused",
                ..
            }
        ) {
            message
                .headers
                .retain(|name, _| name.starts_with("outbox-"));
            *outcome = publisher.send(0, &[&message]).await?.swap_remove(0);
        }
    }
    let error = outcomes.iter().find_map(|outcome| match outcome {
        Outcome::Sent => None,
        Outcome::Unconfirmed => Some("the broker does not confirm announcements".into()),
        Outcome::Failed { error, .. } => Some(error.clone()),
    });
    if let Some(error) = &error {
        tracing::warn!(error, "cannot announce a dead letter; trying again");
    }
    let sent = Vec::from_iter(
        ids.iter()
            .zip(&outcomes)
            .filter(|(_, outcome)| matches!(outcome, Outcome::Sent))
            .map(|(id, _)| *id),
    );
    let mark = "UPDATE outbox.dead_letter SET announce_at = CASE WHEN id <> ALL ($2)
            THEN now() + least(greatest(now() - created_at, '1 second'), '5 minutes') END
        WHERE id = ANY (ARRAY(SELECT id FROM outbox.dead_letter
            WHERE id = ANY ($1) FOR UPDATE SKIP LOCKED))";
    term.database
        .call(move |conn| sql::run(conn, mark, &[&ids, &sent]))
        .await?;
    Ok(error)
}

fn announcement(service: &str, letter: Letter) -> Envelope {
    let mut headers = from_column(letter.headers);
    headers.retain(|name, _| name != "CC" && name != "BCC");
    headers.extend(from_column(Some(json!({
        "outbox-reason": letter.reason,
        "outbox-error": letter.error,
        "outbox-attempts": letter.attempts,
        "outbox-dead-letter": letter.id,
        "outbox-truncated": letter.payload.len() < letter.size as usize,
    }))));
    headers
        .entry("outbox-exchange")
        .or_insert(letter.exchange.into());
    headers
        .entry("outbox-routing-key")
        .or_insert(letter.routing_key.into());
    let mut properties = from_column(letter.properties);
    properties.retain(|name, _| {
        ["content_encoding", "correlation_id", RAW_HEADERS].contains(&name.as_str())
    });
    Envelope {
        message_id: letter.message_id,
        name: Some(letter.name),
        exchange: DLX.into(),
        routing_key: format!("dead.{service}.{}", letter.reason),
        ordering_key: letter.ordering_key,
        content_type: letter.content_type,
        headers,
        properties,
        timestamp: letter.created_at.timestamp().unsigned_abs(),
        payload: letter.payload,
        ..Envelope::default()
    }
}
