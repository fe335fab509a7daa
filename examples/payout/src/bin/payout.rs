//! Pays money out of an account. Reads `DATABASE_URL`, `PAYOUT_HTTP`, `PROVIDER_HTTP` and
//! `PAYOUT_STEP_TIMEOUT`. Its relay's service is `payout`.

use std::{env, sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use diesel::prelude::*;
use outbox_lib::{Answer, Context, Error, Failure, Pool, Saga, Worker, prelude::*};
use payout::{Notice, Payment};
use serde::{Deserialize, Serialize};
use service::{Problem, blocking};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS accounts (id bigint PRIMARY KEY, cents bigint NOT NULL CHECK (cents >= 0));
    INSERT INTO accounts SELECT generate_series(1, 100), 1000000 ON CONFLICT DO NOTHING";

diesel::table! { accounts { id -> BigInt, cents -> BigInt } }

#[derive(Serialize, Deserialize)]
struct Transfer {
    id: i64,
    account: i64,
    cents: i64,
    reference: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Pay {
    transfer: i64,
    cents: i64,
}

impl Message for Pay {
    const NAME: &str = "payout.pay";
}

impl Command for Pay {
    const SERVICE: &str = "payout";
    type Reply = String;
}

fn transfer(timeout: Duration) -> Saga<Transfer> {
    Saga::<Transfer>::named("transfer")
        .local("debit", |conn, t| credit(conn, t.account, -t.cents))
        .undo_local(|conn, t| credit(conn, t.account, t.cents))
        .pivot("pay", |t| Pay { transfer: t.id, cents: t.cents })
        .on_reply(|t, reference| t.reference = Some(reference))
        .timeout(timeout)
        .finish()
}

fn credit(conn: &mut PgConnection, account: i64, cents: i64) -> Result<(), Failure> {
    let funded = accounts::table.find(account).filter(accounts::cents.ge(-cents));
    match diesel::update(funded).set(accounts::cents.eq(accounts::cents + cents)).execute(conn)? {
        0 => Err(Failure::refused("not enough money")),
        _ => Ok(()),
    }
}

struct Provider {
    url: String,
    client: reqwest::Client,
    runtime: tokio::runtime::Runtime,
}

impl Provider {
    /// A handler has a thread to itself, so it can block on async code.
    fn pay(&self, command: Pay, context: &Context) -> Result<Answer<String>, Failure> {
        let payment =
            Payment { key: context.idempotency_key().into(), transfer: command.transfer, cents: command.cents };
        self.runtime.block_on(async { self.client.post(&self.url).json(&payment).send().await?.error_for_status() })?;
        Ok(Answer::Deferred)
    }
}

type App = State<(Pool, Saga<Transfer>)>;

fn main() -> anyhow::Result<()> {
    let saga = transfer(service::duration("PAYOUT_STEP_TIMEOUT", "5min")?);
    let pool = service::pool()?;
    service::make_tables(&pool, TABLES)?;
    let provider = Arc::new(Provider {
        url: format!("http://{}/payments", env::var("PROVIDER_HTTP").unwrap_or("127.0.0.1:8082".into())),
        client: reqwest::Client::builder().timeout(Duration::from_secs(3)).no_proxy().build()?,
        runtime: tokio::runtime::Runtime::new()?,
    });
    let worker = || {
        let provider = provider.clone();
        Worker::new(pool.clone())
            .saga(&saga)
            .external_command(move |pay, context| provider.pay(pay, context))
            .concurrency(3)
    };
    let routes = Router::new()
        .route("/transfers", post(start))
        .route("/webhook", post(webhook))
        .with_state((pool.clone(), saga.clone()));
    service::run(worker, Some((env::var("PAYOUT_HTTP").unwrap_or("127.0.0.1:8081".into()), routes)))
}

/// Answers 200 with the provider's reference, 402 if the transfer was undone, or 202 if it takes long.
async fn start(State((pool, saga)): App, Json(transfer): Json<Transfer>) -> Result<(StatusCode, String), Problem> {
    let found = blocking(move || {
        if transfer.cents <= 0 {
            return Err(Error::Invalid("cents must be above 0".into()));
        }
        saga.start(&mut *pool.get()?, transfer.id, &transfer)?;
        saga.wait(&pool, transfer.id, Duration::from_secs(1))
    })
    .await?;
    Ok(match (found.state.is_finished(), found.why) {
        (true, None) => (StatusCode::OK, found.data.reference.unwrap_or_default()),
        (true, Some(why)) => (StatusCode::PAYMENT_REQUIRED, why.to_string()),
        (false, _) => (StatusCode::ACCEPTED, String::new()),
    })
}

/// A real service would first check the provider's signature.
async fn webhook(State((pool, _)): App, Json(notice): Json<Notice>) -> Result<(), Problem> {
    blocking(move || match notice.reference {
        Some(reference) => outbox_lib::reply(&mut *pool.get()?, &notice.key, &reference),
        None => outbox_lib::refuse(&mut *pool.get()?, &notice.key, "the provider declined it"),
    })
    .await
    .map(drop)
}
