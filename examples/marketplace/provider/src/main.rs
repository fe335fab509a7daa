//! A small payment provider. It declines amounts that end in 13 cents, and calls its webhook twice.
//! Reads `DATABASE_URL`, `PROVIDER_HTTP` and `ORDERS_HTTP`.

use std::time::Duration;

use anyhow::Result;
use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use marketplace_common::{
    payments::{Notice, Payment},
    process,
};
use sqlx::PgPool;

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS payments (
        key text PRIMARY KEY,
        order_id bigint NOT NULL,
        cents bigint NOT NULL,
        paid boolean NOT NULL,
        notices integer NOT NULL DEFAULT 0);
    CREATE INDEX IF NOT EXISTS owed ON payments (key) WHERE notices < 2";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let shutdown = process::start()?;
    let pool = PgPool::connect(&process::database_url()?).await?;
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    let client = reqwest::Client::builder()
        .timeout(Duration::from_secs(3))
        .no_proxy()
        .build()?;
    let listener = tokio::net::TcpListener::bind(process::provider_address()).await?;
    let routes = Router::new()
        .route("/payments", post(pay))
        .with_state(pool.clone());
    tokio::spawn(async move {
        loop {
            // Whatever fails here is still owed on the next round.
            drop(notify(&pool, &client).await);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    Ok(axum::serve(listener, routes)
        .with_graceful_shutdown(shutdown.cancelled_owned())
        .await?)
}

async fn pay(State(pool): State<PgPool>, Json(payment): Json<Payment>) -> StatusCode {
    let insert = sqlx::query(
        "INSERT INTO payments VALUES ($1, $2, $3, $3 % 100 <> 13) ON CONFLICT DO NOTHING",
    );
    match insert
        .bind(payment.key)
        .bind(payment.order)
        .bind(payment.cents)
        .execute(&pool)
        .await
    {
        Ok(_) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn notify(pool: &PgPool, client: &reqwest::Client) -> Result<()> {
    let webhook = format!("http://{}/webhook", process::orders_address());
    let owed =
        sqlx::query_as("SELECT key, order_id, paid FROM payments WHERE notices < 2 LIMIT 100");
    let owed: Vec<(String, i64, bool)> = owed.fetch_all(pool).await?;
    for (key, order, paid) in owed {
        let notice = Notice {
            key,
            reference: paid.then(|| format!("p-{order}")),
        };
        client
            .post(&webhook)
            .json(&notice)
            .send()
            .await?
            .error_for_status()?;
        let count = sqlx::query("UPDATE payments SET notices = notices + 1 WHERE key = $1");
        count.bind(notice.key).execute(pool).await?;
    }
    Ok(())
}
