//! Deletes old records, and gives up on messages that no worker knows, in small batches.

use std::time::Duration;

use anyhow::Result;

use crate::{
    database::sql::{self, seconds},
    settings::Keep,
    term::Term,
};

const BATCH: i32 = 1000;
const REST: Duration = Duration::from_secs(5);

pub async fn run(term: &Term) -> Result<()> {
    let Keep {
        keep_ids,
        keep_steps,
        keep_sagas,
    } = term.relay.settings.keep;
    loop {
        let sweep = "SELECT outbox.prune(make_interval(secs => $1), make_interval(secs => $2),
             make_interval(secs => $3), $4),
            outbox.give_up_unhandled($4) = $4";
        let (old, unhandled): (bool, bool) = term
            .database
            .call(move |conn| {
                sql::one(
                    conn,
                    sweep,
                    &[
                        &seconds(keep_ids),
                        &seconds(keep_steps),
                        &seconds(keep_sagas),
                        &BATCH,
                    ],
                )
            })
            .await?;
        if !term
            .rest(if old || unhandled {
                Duration::from_millis(5)
            } else {
                REST
            })
            .await
        {
            return Ok(());
        }
    }
}
