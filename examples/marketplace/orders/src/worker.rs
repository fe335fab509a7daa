//! All that this service does on messages.

use std::time::{Duration, Instant};

use marketplace_common::messages::Shipped;
use outbox_lib::{Context, Done, Failure, Next, Saga, Sqlx, Worker};
use sqlx::PgConnection;

use crate::{checkout::Checkout, emails, listeners, orders, payments::Provider, reports};

/// The program and its tests both build their worker with this.
pub fn handlers(
    worker: Worker<Sqlx, Provider>,
    checkout: &Saga<Checkout>,
) -> Worker<Sqlx, Provider> {
    worker
        .middleware(log_failures)
        .saga(checkout)
        .event(track)
        .listener("loyalty", listeners::add_point)
        .listener("search", listeners::index)
        .listener("email", listeners::confirm)
        // The mail server takes only so many, and may be down for hours.
        .rate_limit(200, Duration::from_secs(1))
        .retry_for(Duration::from_hours(6))
        .command(emails::remind)
        .command(reports::write)
}

async fn track(tx: &mut PgConnection, parcel: Shipped) -> sqlx::Result<()> {
    orders::set_tracking(tx, parcel.order, &parcel.tracking).await
}

/// A failure's text may quote the message, so this logs only its kind.
async fn log_failures(next: Next<'_, Sqlx>, cx: &Context) -> Result<Done, Failure> {
    let began = Instant::now();
    next.run().await.inspect_err(|failure| {
        tracing::info!(
            request_id = ?cx.header(emails::REQUEST_ID),
            attempt = cx.attempt(),
            kind = ?failure.kind(),
            took = ?began.elapsed(),
            "not done",
        );
    })
}
