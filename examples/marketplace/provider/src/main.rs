//! A small payment provider. It declines the card `declined`, and calls its webhook twice.
//! Reads `DATABASE_URL`, `PROVIDER_HTTP` and `ORDERS_HTTP`.

use std::time::Duration;

use anyhow::Result;
use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use marketplace_common::{
    payments::{Notice, Payment, Refund},
    process,
};
use sqlx::PgPool;

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS payments (
        key text PRIMARY KEY,
        order_id bigint,
        cents bigint,
        paid boolean NOT NULL DEFAULT false,
        refunded boolean NOT NULL DEFAULT false,
        notices integer NOT NULL DEFAULT 0);
    CREATE INDEX IF NOT EXISTS owed ON payments (key) WHERE notices < 2 AND NOT refunded";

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
        .route("/refunds", post(refund))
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
    let insert =
        "INSERT INTO payments VALUES ($1, $2, $3, $4 <> 'declined') ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert)
        .bind(payment.key)
        .bind(payment.order)
        .bind(payment.cents)
        .bind(payment.card);
    status_of(insert.execute(&pool).await)
}

/// If the payment has yet to come, this row takes its key.
async fn refund(State(pool): State<PgPool>, Json(refund): Json<Refund>) -> StatusCode {
    let mark = "INSERT INTO payments (key, refunded) VALUES ($1, true)
        ON CONFLICT (key) DO UPDATE SET refunded = true";
    status_of(sqlx::query(mark).bind(refund.key).execute(&pool).await)
}

fn status_of<T>(result: sqlx::Result<T>) -> StatusCode {
    match result {
        Ok(_) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn notify(pool: &PgPool, client: &reqwest::Client) -> Result<()> {
    let webhook = format!("http://{}/webhook", process::orders_address());
    let owed = "SELECT key, order_id, paid FROM payments WHERE notices < 2 AND NOT refunded
        ORDER BY notices LIMIT 100";
    let owed: Vec<(String, i64, bool)> = sqlx::query_as(owed).fetch_all(pool).await?;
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
