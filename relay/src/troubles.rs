//! Watches for troubles that last, and raises an alert when one begins and when it ends.

use std::time::Duration;

use anyhow::Result;
use outbox_lib::sql;

use crate::daemon::Term;

const POLL: Duration = Duration::from_secs(3);

pub async fn run(term: &Term) -> Result<()> {
    let compare = "WITH present (reason, name) AS (
            SELECT 'unserved_plan', * FROM outbox.unserved_plans()
            UNION ALL SELECT 'old_lock', '' WHERE (SELECT min(since) FROM outbox.lock) < now() - interval '15 minutes'
            UNION ALL SELECT 'broker_unreachable', '' FROM outbox.lease WHERE broker_lost_at < now() - interval '10 seconds'),
        begun AS (INSERT INTO outbox.trouble SELECT * FROM present ON CONFLICT DO NOTHING RETURNING *),
        ended AS (DELETE FROM outbox.trouble WHERE (reason, name) NOT IN (SELECT * FROM present) RETURNING *)
        INSERT INTO outbox.alert (reason, name)
        SELECT * FROM begun UNION ALL SELECT 'recovered', trim(reason || ' ' || name) FROM ended";
    loop {
        term.chores.call(|conn| sql::run(conn, compare, &[])).await?;
        if !term.rest(POLL).await {
            return Ok(());
        }
    }
}
