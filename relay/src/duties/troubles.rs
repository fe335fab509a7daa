//! Watches for troubles that last, and raises an alert when one begins and when it ends.

use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;

use crate::{database::sql, term::Term, transport::amqp::DEAD};

const POLL: Duration = Duration::from_secs(3);

pub async fn run(term: &Term) -> Result<()> {
    // Dead letters and stuck sagas have raised their own alerts, so only their end is posted.
    let compare = "WITH present AS (SELECT * FROM outbox.troubles()),
        begun AS (INSERT INTO outbox.trouble SELECT * FROM present ON CONFLICT DO NOTHING
            RETURNING *),
        ended AS (DELETE FROM outbox.trouble WHERE (reason, name) NOT IN (SELECT * FROM present)
            RETURNING *)
        INSERT INTO outbox.alert (reason, name)
        SELECT * FROM begun WHERE reason NOT IN ('dead_letters', 'stuck_sagas', 'webhook_failing')
        UNION ALL SELECT 'recovered', trim(reason || ' ' || name) FROM ended";
    for round in 0_u64.. {
        term.database
            .call(|conn| sql::run(conn, compare, &[]))
            .await?;
        count_dropped(term).await?;
        if round % 5 == 0
            && !term.relay.settings.layout.publish_only
            && let Ok(Ok(queue)) =
                timeout(Duration::from_secs(2), term.publisher.look_at_queue(DEAD)).await
        {
            term.relay
                .metrics
                .dead_queue_depth
                .set(queue.messages.into());
        }
        if !term.rest(POLL).await {
            break;
        }
    }
    Ok(())
}

/// Moves the database's counts of dropped messages into the metrics. Senders drop some too, not
/// only the relay.
async fn count_dropped(term: &Term) -> Result<()> {
    let take = "WITH taken AS (
            DELETE FROM outbox.dropped WHERE id = ANY (ARRAY(SELECT id FROM outbox.dropped
                ORDER BY id LIMIT 100000))
            RETURNING reason, count)
        SELECT reason, sum(count)::bigint FROM taken GROUP BY reason";
    let counts: Vec<(String, i64)> = term.database.call(|conn| sql::all(conn, take, &[])).await?;
    for (reason, count) in counts {
        tracing::info!(reason, count, "dropped messages");
        term.relay
            .metrics
            .dropped
            .get_or_create(&[("reason", reason)])
            .inc_by(count.unsigned_abs());
    }
    Ok(())
}
