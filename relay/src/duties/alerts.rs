//! Tells a person: in the log at once, and through the webhook in groups.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use crate::{alert::Group, database::sql, retry::Retry, term::Term};

pub const NAME: &str = "alerts";
const POLL: Duration = Duration::from_millis(500);
/// While alerts keep coming, the gap between posts doubles from the first of these to the second.
const GAPS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

pub async fn run(term: &Term) -> Result<()> {
    let (mut gap, mut next_post) = (GAPS.0, Instant::now());
    let mut retry = Retry::new(NAME);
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
        term.succeeded(NAME);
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
        SELECT reason, name, count(*), min(saga_id::text), min(detail) FROM new
        GROUP BY 1, 2 ORDER BY 3 DESC";
    let groups: Vec<Group> = term.database.call(|conn| sql::all(conn, take, &[])).await?;
    term.relay.alerter.log(&groups);
    Ok(!groups.is_empty())
}

/// Returns whether there was anything to post.
async fn post(term: &Term) -> Result<bool> {
    let (ids, groups): (Vec<i64>, Vec<Group>) = term
        .database
        .call(|conn| {
            let ids = sql::all(
                conn,
                "SELECT id FROM outbox.alert WHERE logged ORDER BY id LIMIT 100000",
                &[],
            )?;
            let group = "SELECT reason, name, count(*), min(saga_id::text), min(detail)
                FROM outbox.alert WHERE id = ANY ($1) GROUP BY 1, 2 ORDER BY 3 DESC";
            let groups = sql::all(conn, group, &[&ids])?;
            Ok((ids, groups))
        })
        .await?;
    if ids.is_empty() {
        return Ok(false);
    }
    term.relay.alerter.post(groups).await?;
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
