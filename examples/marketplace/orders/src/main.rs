//! Reads `DATABASE_URL`, `ORDERS_HTTP`, `PROVIDER_HTTP`, `ORDERS_STEP_TIMEOUT` and
//! `ORDERS_REVIEW_TIMEOUT`.
//!
//! With the argument `check`, it only tells whether this code can go on with the unfinished sagas.

use std::{env, time::Duration};

use anyhow::{Context, Result};
use marketplace_common::process;
use marketplace_orders::{
    TABLES,
    checkout::{self, Timeouts},
    http,
    payments::Provider,
    reports, worker,
};
use outbox_lib::{Unhealthy, Worker};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<()> {
    let shutdown = process::start()?;
    // One pool serves the requests and the worker.
    let pool = sqlx::PgPool::connect(&process::database_url()?).await?;
    let checkout = checkout::saga(Timeouts {
        step: duration("ORDERS_STEP_TIMEOUT", "5min")?,
        review: duration("ORDERS_REVIEW_TIMEOUT", "1day")?,
    });
    let provider = Provider::at(&process::provider_address())?;
    // The relay beside this service makes the outbox schema, and may start a moment later.
    let worker =
        worker::handlers(Worker::sqlx(pool.clone()).state(provider), &checkout).wait_for_schema();
    if env::args().nth(1).as_deref() == Some("check") {
        let count = worker.check_sagas_async().await?;
        println!("This code can go on with all {count} unfinished saga(s).");
        return Ok(());
    }

    sqlx::raw_sql(TABLES).execute(&pool).await?;
    let health = worker.health();
    let routes = http::routes(http::Api {
        pool: pool.clone(),
        checkout,
        worker: health.clone(),
    });
    let listener = TcpListener::bind(process::orders_address()).await?;
    let server =
        axum::serve(listener, routes).with_graceful_shutdown(shutdown.clone().cancelled_owned());
    let serve = async { server.await.context("the server failed") };
    let work = async {
        worker
            .run_until(shutdown.cancelled())
            .await
            .context("the worker stopped")
    };
    let schedule = async {
        // Once the worker has started, the schema is there.
        while health.check() == Err(Unhealthy::Starting) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        reports::schedule(&mut *pool.acquire().await?)
            .await
            .context("cannot schedule the report")
    };
    tokio::try_join!(serve, work, schedule).map(drop)
}

fn duration(name: &str, default: &str) -> Result<Duration> {
    let text = env::var(name).unwrap_or(default.into());
    humantime::parse_duration(&text).with_context(|| format!("cannot read {name}"))
}
