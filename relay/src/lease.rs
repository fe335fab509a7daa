//! Which relay is active: the one whose fence is in the lease row, by the database's clock.

use std::{rc::Rc, time::Duration};

use anyhow::Result;
use outbox_core::{Error, row};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    clock::Clock,
    database::{Address, Database, schema, sql},
};

pub const NAME: &str = "lease";
/// A standby takes over this long after the last renewal.
const LENGTH_SECONDS: f64 = 1.8;
const RENEW_EVERY: Duration = Duration::from_millis(500);
pub const TRY_EVERY: Duration = Duration::from_millis(150);
/// A relay that cannot renew for this long assumes that it has been replaced.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);

row! {
    /// What a standby can see of the active relay.
    pub struct Holder {
        /// It has been without the broker for a while.
        pub is_cut_off: bool,
        /// Whether this database has the service's name, if that is known.
        pub has_name: Option<bool>,
    }
}

pub struct Lease {
    database: Database,
    /// Gets a reading with each answer.
    clock: Rc<Clock>,
    /// The last fence that this relay held.
    fence: i64,
}

impl Lease {
    pub fn new(address: &Address, clock: Rc<Clock>) -> Self {
        Self {
            clock,
            database: Database::with_deadline(address, Duration::from_secs(3)).preparing(),
            fence: -1,
        }
    }

    /// `None` if the lease's row has gone, as when a test truncates every table.
    pub async fn look(&self) -> Result<Option<Holder>> {
        let look = "SELECT (broker_lost_at < now() - interval '2 seconds') IS TRUE,
                CASE WHEN rival_since IS NOT NULL THEN false
                    WHEN owner = outbox.database_identity() THEN true END
            FROM outbox.lease";
        let rows = self
            .database
            .call_as_it_is(|conn, _| sql::all(conn, look, &[]));
        Ok(rows.await?.pop())
    }

    /// Puts back the lease's row, and the schema's other own rows.
    pub async fn restore(&self, service: &str) -> Result<()> {
        let service = service.to_owned();
        self.database
            .call_as_it_is(move |conn, _| schema::restore_rows(conn, Some(&service)))
            .await
    }

    /// Returns a new fence, if the lease was free or still this relay's. A relay that `has_broker`
    /// also takes it from one that has not.
    pub async fn acquire(&mut self, has_broker: bool) -> Result<Option<i64>> {
        let last = self.fence;
        let take = "SELECT outbox.take_lease($1, $2, make_interval(secs => $3), $4), now()";
        let asked = Instant::now();
        let (fence, time): (Option<i64>, _) = self
            .database
            .call(move |conn| {
                sql::one(
                    conn,
                    take,
                    &[&schema::VERSION, &last, &LENGTH_SECONDS, &has_broker],
                )
            })
            .await?;
        self.clock.observe(asked, time);
        self.fence = fence.unwrap_or(last);
        Ok(fence)
    }

    /// Renews the lease, and returns once it is lost.
    pub async fn keep(&self) {
        let mut renewed = Instant::now();
        loop {
            sleep(RENEW_EVERY).await;
            match timeout_at(
                renewed.max(Instant::now() - RENEW_EVERY * 4) + GIVE_UP_AFTER,
                self.extend(LENGTH_SECONDS),
            )
            .await
            {
                Ok(Ok(true)) => renewed = Instant::now(),
                Ok(Err(error)) if matches!(error.downcast_ref(), Some(Error::Schema(_))) => {
                    return;
                }
                Ok(Err(_)) if renewed.elapsed() < GIVE_UP_AFTER => {}
                _ => return,
            }
        }
    }

    /// Lets a standby take over at once.
    pub async fn release(&self) -> Result<()> {
        self.extend(0.0).await.map(drop)
    }

    async fn extend(&self, seconds: f64) -> Result<bool> {
        let fence = self.fence;
        let renew = "SELECT outbox.renew_lease($1, $2, make_interval(secs => $3)), now()";
        let asked = Instant::now();
        let (is_held, time) = self
            .database
            .call(move |conn| sql::one(conn, renew, &[&schema::VERSION, &fence, &seconds]))
            .await?;
        self.clock.observe(asked, time);
        Ok(is_held)
    }

    /// Fails if a newer release has migrated the schema, and that no longer serves this relay.
    pub async fn check_served(&self) -> Result<()> {
        match self.database.call(schema::too_new).await {
            Ok(Some(too_new)) => Err(too_new.into()),
            // A database that cannot be asked is an outage.
            Ok(None) | Err(_) => Ok(()),
        }
    }
}

/// Records whether the active relay reaches the broker, for standbys, `status` and alerts.
pub async fn report_broker(database: &Database, fence: i64, error: Option<String>) -> Result<()> {
    let report =
        "UPDATE outbox.lease SET broker_error = $2, broker_lost_at = CASE WHEN $2 IS NOT NULL
         THEN coalesce(broker_lost_at, now()) END
        WHERE fence = $1 AND broker_error IS DISTINCT FROM $2";
    database
        .call(move |conn| sql::run(conn, report, &[&fence, &error]))
        .await
        .map(drop)
}
