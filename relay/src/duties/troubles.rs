//! Watches for troubles that last, and raises an alert when one begins and when it ends.

use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;

use crate::{
    database::sql,
    failures::DUTY_FAILING,
    term::Term,
    transport::{
        Transport,
        amqp::{DEAD, Publisher},
    },
};

pub const NAME: &str = "watch";
const POLL: Duration = Duration::from_secs(3);

pub async fn run(term: &Term) -> Result<()> {
    let failures = &term.relay.failures;
    for round in 0_u64.. {
        failures.set(DUTY_FAILING, "check", compare(term).await?);
        count_dropped(term).await?;
        match &term.transport {
            Transport::Amqp(publisher) => look_at_broker(term, publisher, round).await,
            Transport::Postgres(router) => router.check().await?,
        }
        term.succeeded(NAME);
        if !term.rest(POLL).await {
            break;
        }
    }
    Ok(())
}

async fn look_at_broker(term: &Term, publisher: &Publisher, round: u64) {
    let alarm = "the broker blocks publishers: look for a memory or disk alarm";
    let alarm = publisher.is_blocked().then(|| alarm.into());
    term.relay.failures.set(DUTY_FAILING, "send", alarm);
    if round.is_multiple_of(5) && term.relay.settings.layout.consumes() {
        let look = timeout(Duration::from_secs(2), publisher.look_at_queue(DEAD)).await;
        // Newer brokers refuse the look to a user with no rights on that queue.
        let depth = look.ok().and_then(Result::ok).map(|queue| queue.messages);
        term.relay.metrics.set_dead_queue_depth(depth);
    }
}

/// Raises an alert for each trouble that has begun or ended. Returns why a check failed, if one
/// did. No trouble counts as ended then.
async fn compare(term: &Term) -> Result<Option<String>> {
    // Dead letters and stuck sagas have raised their own alerts, so only their end is posted.
    let compare = "WITH present AS (SELECT * FROM outbox.troubles()),
        unchecked AS (SELECT detail FROM present WHERE reason = 'unchecked'),
        begun AS (
            INSERT INTO outbox.trouble (reason, name)
            SELECT reason, name FROM present WHERE reason <> 'unchecked'
            ON CONFLICT DO NOTHING RETURNING reason, name),
        ended AS (
            DELETE FROM outbox.trouble
            WHERE (reason, name) NOT IN (SELECT reason, name FROM present)
              AND NOT EXISTS (SELECT FROM unchecked)
            RETURNING reason, name),
        alerts AS (
            INSERT INTO outbox.alert (reason, name, detail)
            SELECT reason, name, detail FROM begun JOIN present USING (reason, name)
            WHERE reason NOT IN ('dead_letters', 'stuck_sagas', 'webhook_failing')
            UNION ALL SELECT 'recovered', trim(reason || ' ' || name), NULL FROM ended)
        SELECT min(detail) FROM unchecked";
    term.database
        .call(|conn| sql::one(conn, compare, &[]))
        .await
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
