//! Reads `DATABASE_URL`, `ORDERS_HTTP`, `PROVIDER_HTTP` and `ORDERS_STEP_TIMEOUT`.

use anyhow::{Context, Result};
use marketplace_common::process;
use marketplace_orders::{TABLES, checkout, http, payments::Provider, worker};
use outbox_lib::Worker;
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<()> {
    let shutdown = process::start()?;
    // One pool serves the requests and the worker.
    let pool = sqlx::PgPool::connect(&process::database_url()?).await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;

    let timeout = std::env::var("ORDERS_STEP_TIMEOUT").unwrap_or("5min".into());
    let checkout = checkout::saga(
        humantime::parse_duration(&timeout).context("cannot read ORDERS_STEP_TIMEOUT")?,
    );
    let provider = Provider::at(&process::provider_address())?;
    // The relay beside this service makes the outbox schema, and may start a moment later.
    let worker =
        worker::handlers(Worker::sqlx(pool.clone()).state(provider), &checkout).wait_for_schema();

    let routes = http::routes(http::Api {
        pool,
        checkout,
        worker: worker.health(),
    });
    let listener = TcpListener::bind(process::orders_address()).await?;
    let server =
        axum::serve(listener, routes).with_graceful_shutdown(shutdown.clone().cancelled_owned());
    tokio::try_join!(async { server.await.context("the server failed") }, async {
        worker
            .run_until(shutdown.cancelled())
            .await
            .context("the worker stopped")
    },)?;
    Ok(())
}
