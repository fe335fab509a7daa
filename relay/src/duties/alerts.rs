//! Tells a person: in the log at once, and through the webhook in groups.

use std::time::Duration;

use anyhow::Result;
use outbox_core::row;
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use crate::{advice, database::sql, retry::Retry, term::Term};

const POLL: Duration = Duration::from_millis(500);
/// While alerts keep coming, the gap between posts doubles from the first of these to the second.
const GAPS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
const LINES: usize = 10;

row! {
    /// Alerts with one reason and one name.
    #[derive(Serialize)]
    struct Group {
        reason: String,
        name: String,
        count: i64,
        /// One of the sagas concerned.
        saga_id: Option<String>,
    }
}

impl Group {
    fn sentence(&self) -> String {
        let name = inert(&self.name);
        if self.reason == "recovered" {
            return format!("recovered: `{name}` is over.");
        }
        let (what, next) = advice::about(&self.reason);
        let subject = if name.is_empty() {
            String::new()
        } else {
            format!(": {} × `{name}`", self.count)
        };
        format!(
            "{}: {what}{subject}. Next: {}",
            self.reason,
            next.replace("ID", self.saga_id.as_deref().unwrap_or("ID"))
        )
    }
}

/// Users' text that can neither ping nor link in a chat tool. It goes in a code span, which it
/// cannot end.
fn inert(text: &str) -> String {
    text.chars()
        .take(200)
        .map(|c| {
            if c.is_alphanumeric() || "_-.:() ".contains(c) {
                c
            } else {
                '?'
            }
        })
        .collect()
}

pub async fn run(term: &Term) -> Result<()> {
    let (mut gap, mut next_post) = (GAPS.0, Instant::now());
    let mut retry = Retry::new("alerts");
    // The last relay may have left alerts unposted.
    let mut owed = true;
    loop {
        owed |= log(term).await?;
        if owed && Instant::now() >= next_post {
            if next_post.elapsed() > gap {
                gap = GAPS.0;
            }
            let posted = post(term).await;
            let (note, is_failing) = (
                "UPDATE outbox.service SET webhook_is_failing = $1 WHERE webhook_is_failing <> $1",
                posted.is_err(),
            );
            term.relay.metrics.webhook_failing.set(is_failing.into());
            term.database
                .call(move |conn| sql::run(conn, note, &[&is_failing]))
                .await?;
            match posted {
                Ok(false) => owed = false,
                Ok(true) => (next_post, gap) = (Instant::now() + gap, GAPS.1.min(gap * 2)),
                Err(error) => next_post = Instant::now() + 3 * retry.after(&error),
            }
        }
        if !term.rest(POLL).await {
            return Ok(());
        }
    }
}

/// Returns whether there were new alerts.
async fn log(term: &Term) -> Result<bool> {
    let take = "WITH new AS (
            UPDATE outbox.alert SET logged = true
            WHERE id = ANY (ARRAY(SELECT id FROM outbox.alert WHERE NOT logged ORDER BY id
                LIMIT 20000)) RETURNING *)
        SELECT reason, name, count(*), min(saga_id::text) FROM new GROUP BY 1, 2 ORDER BY 3 DESC";
    let groups: Vec<Group> = term.database.call(|conn| sql::all(conn, take, &[])).await?;
    for group in &groups {
        term.relay
            .metrics
            .alerts
            .get_or_create(&[("reason", group.reason.clone())])
            .inc_by(group.count.unsigned_abs());
    }
    for line in lines(&groups) {
        tracing::error!("ALERT {line}");
    }
    Ok(!groups.is_empty())
}

/// Returns whether there was anything to post.
async fn post(term: &Term) -> Result<bool> {
    let (ids, mut groups): (Vec<i64>, Vec<Group>) = term
        .database
        .call(|conn| {
            let ids = sql::all(
                conn,
                "SELECT id FROM outbox.alert WHERE logged ORDER BY id LIMIT 100000",
                &[],
            )?;
            let group = "SELECT reason, name, count(*), min(saga_id::text) FROM outbox.alert
                 WHERE id = ANY ($1) GROUP BY 1, 2 ORDER BY 3 DESC";
            let groups = sql::all(conn, group, &[&ids])?;
            Ok((ids, groups))
        })
        .await?;
    if ids.is_empty() {
        return Ok(false);
    }
    if let Some(webhook) = &term.relay.webhook {
        groups
            .iter_mut()
            .for_each(|group| group.name = inert(&group.name));
        let service = &term.relay.broker.topology.service;
        let text = format!("outbox-relay of {service}:\n{}", lines(&groups).join("\n"));
        webhook
            .post(json!({
                "text": text,
                "unfurl_links": false,
                "service": service,
                "alerts": groups[..groups.len().min(100)],
            }))
            .await?;
    }
    term.database
        .call(move |conn| {
            sql::run(
                conn,
                "DELETE FROM outbox.alert WHERE id = ANY ($1)",
                &[&ids],
            )
        })
        .await?;
    Ok(true)
}

fn lines(groups: &[Group]) -> Vec<String> {
    let (shown, rest) = groups.split_at(groups.len().min(LINES));
    let reasons = Vec::from_iter(std::collections::BTreeSet::from_iter(
        rest.iter().map(|group| group.reason.as_str()),
    ));
    let more = format!(
        "and {} more: {}",
        rest.iter().map(|group| group.count).sum::<i64>(),
        reasons.join(", ")
    );
    shown
        .iter()
        .map(Group::sentence)
        .chain((!rest.is_empty()).then_some(more))
        .collect()
}
