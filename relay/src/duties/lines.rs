//! Links into their key's line the inbox rows that intake could not. See `sql/intake.sql`.

use std::time::Duration;

use anyhow::Result;
use tokio::{select, time::Instant};

use crate::{database::sql, term::Term};

pub const NAME: &str = "link";
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// A crash of the database can undo a link, and a store that timed out may have committed.
const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// With no broker, other services' relays store rows too, and cannot wake this duty.
const SWEEP_WITH_NO_BROKER: Duration = Duration::from_millis(100);

pub async fn run(term: &Term) -> Result<()> {
    let sweep_every = match term.relay.broker {
        Some(_) => SWEEP_EVERY,
        None => SWEEP_WITH_NO_BROKER,
    };
    let (fence, mut first_id) = (term.fence, 0_i64);
    let (mut wait, mut last_sweep) = (SHORTEST_WAIT, Instant::now());
    while !term.is_stopping() {
        if last_sweep.elapsed() >= sweep_every {
            (first_id, last_sweep) = (0, Instant::now());
        }
        let link = "SELECT * FROM outbox.link_lines($1, $2)";
        let must_wait: bool;
        (first_id, must_wait) = term
            .database
            .call(move |conn| sql::one(conn, link, &[&fence, &first_id]))
            .await?;
        term.succeeded(NAME);
        // The worker that has the row locked usually commits within a moment.
        wait = if must_wait {
            LONGEST_WAIT.min(wait * 2)
        } else {
            sweep_every
        };
        select! {
            () = term.has_unlinked_rows.notified() => wait = SHORTEST_WAIT,
            _ = term.rest(wait) => {}
        }
    }
    Ok(())
}
