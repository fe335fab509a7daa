//! Repairs what a move of the database, or a jump of its clock, leaves behind. See
//! `sql/repairs.sql`.

use std::time::Duration;

use anyhow::Result;
use chrono::DateTime;
use outbox_core::{ErrorClass, schema};

use crate::{
    database::{Database, class_of, sql},
    term::Term,
};

pub const NAME: &str = "repair";
const LOCK_POLL: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_secs(1);
/// Signs in the database itself are looked for once in this many polls.
const POLLS_PER_LOOK: u64 = 30;

pub async fn run(term: &Term) -> Result<()> {
    let clock = &term.relay.clock;
    let mut repaired_jumps = 0;
    for poll in 0_u64.. {
        let jump = clock.jump().map(|size| {
            let direction = if size.num_seconds() > 0 {
                "ahead"
            } else {
                "back"
            };
            format!("it jumped {} s {direction}", size.num_seconds().abs())
        });
        term.relay.failures.set("clock_jumped", "database", jump);

        let past_jumps = clock.past_jumps();
        if poll % POLLS_PER_LOOK == 0 || past_jumps > repaired_jumps {
            sequences(&term.database).await?;
            let look = "SELECT outbox.has_future_times()";
            let is_needed = past_jumps > repaired_jumps
                || term.database.call(|conn| sql::one(conn, look, &[])).await?;
            if is_needed && future_times(term).await? {
                repaired_jumps = past_jumps;
            }
            term.succeeded(NAME);
        }
        if !term.rest(POLL).await {
            break;
        }
    }
    Ok(())
}

pub async fn sequences(database: &Database) -> Result<()> {
    database
        .call(|conn| sql::on(conn, async |conn| schema::repair_sequences(conn).await))
        .await
}

/// Returns whether it has finished. It does not go on by a clock that has jumped again.
async fn future_times(term: &Term) -> Result<bool> {
    let mut next_page = Some(0_i64);
    while let Some(page) = next_page {
        let clock = &term.relay.clock;
        if !clock.is_settled() {
            return Ok(false);
        }
        // The clock may have jumped since its last reading.
        let repair = "SELECT outbox.repair_future_times($1) WHERE now() BETWEEN $2 AND $3";
        let (earliest, latest) = (clock.not_before(), clock.not_after());
        let repair = move |conn: &mut _| sql::all(conn, repair, &[&page, &earliest, &latest]);
        match term.database.call(repair).await {
            Ok(pages) => match pages[..] {
                [next] => next_page = next,
                _ => return Ok(false),
            },
            Err(error) if class_of(&error) == Some(ErrorClass::Contention) => {
                term.relay.failures.note(NAME, error);
                if !term.rest(LOCK_POLL).await {
                    return Ok(false);
                }
            }
            Err(error) => return Err(error),
        }
    }
    term.heard_until.send_replace(DateTime::UNIX_EPOCH);
    tracing::warn!("the database's clock had been ahead; brought forward the work from that time");
    Ok(true)
}
