//! All that this service does on messages.

use std::time::Instant;

use marketplace_common::messages::Shipped;
use outbox_lib::{Context, Done, Failure, Next, Saga, Sqlx, Worker};
use sqlx::PgConnection;

use crate::{checkout::Checkout, orders, payments::Provider};

/// The program and its tests both build their worker with this.
pub fn handlers(
    worker: Worker<Sqlx, Provider>,
    checkout: &Saga<Checkout>,
) -> Worker<Sqlx, Provider> {
    worker.middleware(log_failures).saga(checkout).event(track)
}

async fn track(tx: &mut PgConnection, parcel: Shipped) -> sqlx::Result<()> {
    orders::set_tracking(tx, parcel.order, &parcel.tracking).await
}

/// A failure's text may quote the message, so this logs only its kind.
async fn log_failures(next: Next<'_, Sqlx>, cx: &Context) -> Result<Done, Failure> {
    let began = Instant::now();
    next.run().await.inspect_err(|failure| {
        tracing::info!(
            attempt = cx.attempt(),
            kind = ?failure.kind(),
            took = ?began.elapsed(),
            "not done",
        );
    })
}
