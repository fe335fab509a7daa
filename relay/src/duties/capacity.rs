//! Pauses intake while the inbox holds `OUTBOX_MAX_INBOX` messages that are due.
//!
//! Counting a large inbox is slow. So it is counted again only once enough has come in to fill the
//! room that the last count found.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use crate::{database::sql, term::Term};

pub const NAME: &str = "capacity";
const ROWS_PER_STATEMENT: i32 = 20_000;
const POLL: Duration = Duration::from_millis(250);
/// Counting takes at most one part in this many of the time.
const RESTS_PER_COUNT: u32 = 20;

pub async fn run(term: &Term) -> Result<()> {
    let (limit, received) = (term.relay.settings.max_inbox, &term.relay.metrics.received);
    loop {
        let (began, received_before) = (Instant::now(), received.get());
        let due = count(term).await?;
        let next_count = Instant::now() + began.elapsed() * RESTS_PER_COUNT;
        term.succeeded(NAME);

        // Intake goes on at nine tenths, so that it does not stop again at once.
        let was_full = *term.inbox_is_full.borrow();
        let is_full = due >= limit || was_full && due > limit - limit.div_ceil(10);
        if is_full != was_full {
            term.inbox_is_full.send_replace(is_full);
        }
        let room = if is_full { 0 } else { limit - due };
        loop {
            let detail = is_full.then(|| format!("{due} messages wait, and the limit is {limit}"));
            term.relay.failures.set("inbox_full", "intake", detail);
            if !term.rest(POLL).await {
                return Ok(());
            }
            if Instant::now() >= next_count && received.get() - received_before >= room {
                break;
            }
        }
    }
}

async fn count(term: &Term) -> Result<u64> {
    let (mut total, mut last_id) = (0, Some(0_i64));
    while let Some(after) = last_id {
        let count = "SELECT * FROM outbox.count_inbox($1, $2)";
        let due: i64;
        (due, last_id) = term
            .database
            .call(move |conn| sql::one(conn, count, &[&after, &ROWS_PER_STATEMENT]))
            .await?;
        total += due.unsigned_abs();
    }
    Ok(total)
}
