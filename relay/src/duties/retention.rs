//! Deletes old records, and gives up on messages that no worker knows, in small batches.

use std::time::Duration;

use anyhow::Result;

use crate::{
    database::sql::{self, seconds},
    settings::Keep,
    term::Term,
};

pub const NAME: &str = "retention";
const BATCH: i32 = 1000;
const REST: Duration = Duration::from_secs(5);
const REST_BETWEEN_BATCHES: Duration = Duration::from_millis(5);

pub async fn run(term: &Term) -> Result<()> {
    loop {
        let has_more = term.relay.clock.is_settled() && sweep(term).await?;
        term.succeeded(NAME);
        let rest = if has_more { REST_BETWEEN_BATCHES } else { REST };
        if !term.rest(rest).await {
            return Ok(());
        }
    }
}

/// Returns whether more may be left.
async fn sweep(term: &Term) -> Result<bool> {
    let Keep {
        keep_ids,
        keep_steps,
        keep_sagas,
    } = term.relay.settings.keep;
    let [ids, steps, sagas] = [keep_ids, keep_steps, keep_sagas].map(seconds);
    // The clock may have jumped since its last reading.
    let not_after = term.relay.clock.not_after();
    let sweep = "SELECT outbox.prune(make_interval(secs => $1), make_interval(secs => $2),
            make_interval(secs => $3), $4), outbox.give_up_unhandled($4) = $4
        WHERE now() <= $5";
    let swept: Vec<(bool, bool)> = term
        .database
        .call(move |conn| sql::all(conn, sweep, &[&ids, &steps, &sagas, &BATCH, &not_after]))
        .await?;
    Ok(swept.iter().any(|(old, unhandled)| *old || *unhandled))
}
