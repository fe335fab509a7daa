//! Fires recurring messages, and takes delayed ones whose withdrawal was rolled back.

use std::time::Duration;

use anyhow::Result;
use chrono::TimeDelta;
use outbox_core::schedules;

use crate::{
    database::sql,
    term::{Ownership, Term},
};

pub const NAME: &str = "schedules";
const POLL: Duration = Duration::from_secs(1);
/// A schedule that is due stays so while a user's transaction has it locked.
const SHORTEST_REST: Duration = Duration::from_millis(20);

pub async fn run(term: &Term) -> Result<()> {
    while term
        .wait_for_ownership(&[Ownership::BrokerUnreachable])
        .await
    {
        let not_after = term.relay.clock.not_after();
        let look = term.database.call(move |conn| {
            let has_more = sql::one(conn, "SELECT outbox.take_overdue($1)", &[&not_after])?;
            let next_look = sql::on(conn, async |conn| schedules::next_look(conn).await)?;
            Ok((has_more, next_look))
        });
        let (has_more, next_look): (bool, _) = look.await?;
        let rest = match next_look {
            Some(seconds) if seconds <= 0.0 => {
                let fire = term.database.call_as_it_is(move |conn, _| {
                    sql::on(conn, async |conn| {
                        schedules::fire_due(conn, not_after, TimeDelta::zero()).await
                    })
                });
                if fire.await? {
                    Duration::ZERO
                } else {
                    SHORTEST_REST
                }
            }
            _ if has_more => SHORTEST_REST,
            Some(seconds) => Duration::from_secs_f64(seconds.min(POLL.as_secs_f64())),
            None => POLL,
        };
        term.succeeded(NAME);
        term.rest(rest).await;
    }
    Ok(())
}
