//! A small payment provider. It declines amounts that end in 13 cents, and calls its webhook twice.
//! Reads `DATABASE_URL`, `PROVIDER_HTTP` and `PAYOUT_HTTP`.

use std::{env, time::Duration};

use axum::{Json, Router, extract::State, routing::post};
use diesel::prelude::*;
use outbox_lib::Pool;
use payout::{Notice, Payment};
use service::{Problem, blocking};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS payments (
        key text PRIMARY KEY, transfer bigint NOT NULL, cents bigint NOT NULL, paid boolean NOT NULL,
        notices integer NOT NULL DEFAULT 0)";

diesel::table! { payments (key) { key -> Text, transfer -> BigInt, cents -> BigInt, paid -> Bool, notices -> Integer } }

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let pool = service::pool()?;
    service::make_tables(&pool, TABLES)?;
    let webhook = format!("http://{}/webhook", env::var("PAYOUT_HTTP").unwrap_or("127.0.0.1:8081".into()));
    let client = reqwest::Client::builder().timeout(Duration::from_secs(3)).no_proxy().build()?;
    let listener = tokio::net::TcpListener::bind(env::var("PROVIDER_HTTP").unwrap_or("127.0.0.1:8082".into())).await?;
    let routes = Router::new().route("/payments", post(pay)).with_state(pool.clone());
    tokio::spawn(async move {
        loop {
            // Whatever fails here is still owed on the next round.
            drop(notify(&pool, &client, &webhook).await);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });
    Ok(axum::serve(listener, routes).await?)
}

async fn pay(State(pool): State<Pool>, Json(Payment { key, transfer, cents }): Json<Payment>) -> Result<(), Problem> {
    let payment = (
        payments::key.eq(key),
        payments::transfer.eq(transfer),
        payments::cents.eq(cents),
        payments::paid.eq(cents % 100 != 13),
    );
    blocking(move || {
        Ok(diesel::insert_into(payments::table).values(payment).on_conflict_do_nothing().execute(&mut pool.get()?)?)
    })
    .await
    .map(drop)
}

async fn notify(pool: &Pool, client: &reqwest::Client, webhook: &str) -> Result<(), Problem> {
    let owed = payments::table
        .filter(payments::notices.lt(2))
        .select((payments::key, payments::transfer, payments::paid))
        .limit(100);
    let source = pool.clone();
    for (key, transfer, paid) in blocking(move || Ok(owed.load::<(String, i64, bool)>(&mut source.get()?)?)).await? {
        let notice = Notice { key: key.clone(), reference: paid.then(|| format!("p-{transfer}")) };
        if !client.post(webhook).json(&notice).send().await.is_ok_and(|response| response.status().is_success()) {
            break;
        }
        let (pool, count) =
            (pool.clone(), diesel::update(payments::table.find(key)).set(payments::notices.eq(payments::notices + 1)));
        blocking(move || Ok(count.execute(&mut pool.get()?)?)).await?;
    }
    Ok(())
}
