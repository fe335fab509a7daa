//! The service's real handlers and saga, with no broker, no relay and no sleeps.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use axum::{Json, Router, routing::post};
use marketplace_common::{
    messages::{Release, Reserve, Ship, Shipped},
    payments::{Notice, Payment},
};
use marketplace_orders::{
    TABLES,
    checkout::{self, Checkout},
    orders::{self, Order},
    payments::{self, Pay, Provider},
    wallets, worker,
};
use outbox_lib::{Message, Saga, Sqlx, Worker, saga::State, testing::AsyncKit};
use sqlx::{PgConnection, PgPool};

const START: i64 = 1_000_000;

/// The provider's payments: the cents, by idempotency key.
type Paid = Arc<Mutex<HashMap<String, i64>>>;

fn order(cents: i64) -> Order {
    Order {
        id: 1,
        customer: 1,
        sku: "tea".into(),
        cents,
    }
}

/// The real worker, with a provider that only records what it is asked.
async fn worker(pool: PgPool) -> Result<(Worker<Sqlx, Provider>, Saga<Checkout>, Paid)> {
    let paid = Paid::default();
    let payments = paid.clone();
    let pay = async move |Json(payment): Json<Payment>| {
        _ = payments.lock().unwrap().insert(payment.key, payment.cents)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let provider = Provider::at(&listener.local_addr()?.to_string())?;
    tokio::spawn(axum::serve(listener, Router::new().route("/payments", post(pay))).into_future());

    let saga = checkout::saga(Duration::from_secs(60));
    Ok((
        worker::handlers(Worker::sqlx(pool).state(provider), &saga),
        saga,
        paid,
    ))
}

/// The warehouse is another service, with tests of its own.
async fn agree<C>(_: &mut PgConnection, _: C) -> Result<()> {
    Ok(())
}

#[sqlx::test]
async fn the_money_adds_up_under_every_fault(pool: PgPool) -> Result<()> {
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    let mut conn = pool.acquire().await?;
    let (worker, saga, paid) = worker(pool).await?;
    let worker = worker
        .command(agree::<Reserve>)
        .command(agree::<Release>)
        .command(agree::<Ship>);
    let mut kit = AsyncKit::new(&mut conn, worker).await?;
    kit.when_quiet(async |conn| {
        let keys = Vec::from_iter(paid.lock().unwrap().keys().cloned());
        for key in keys {
            payments::on_notice(
                conn,
                Notice {
                    key,
                    reference: Some("p-1".into()),
                },
            )
            .await?;
        }
        anyhow::Ok(())
    });
    let runs = kit
        .try_faults(
            async |conn| {
                paid.lock().unwrap().clear();
                checkout::place(conn, &saga, order(500)).await?;
                saga.get_async(conn, 1).await.map(|started| started.id)
            },
            async |conn, state| {
                let spent = if state == State::Completed { 500 } else { 0 };
                assert_eq!(wallets::get(conn, 1).await?.cents, START - spent);
                assert_eq!(paid.lock().unwrap().values().sum::<i64>(), spent);
                Ok(())
            },
        )
        .await?;
    assert!(runs > 4 * 8, "{runs}");
    Ok(())
}

/// It works in a transaction on a shared database, and leaves nothing behind.
#[tokio::test]
async fn a_test_can_play_the_warehouse() -> Result<()> {
    let pool = PgPool::connect(&std::env::var("DATABASE_URL")?).await?;
    let mut tx = pool.begin().await?;
    let (worker, saga, _) = worker(pool).await?;
    let mut kit = AsyncKit::new(&mut tx, worker).await?;
    sqlx::raw_sql(TABLES).execute(kit.conn()).await?;

    checkout::place(kit.conn(), &saga, order(2 * START)).await?;
    kit.reply::<Reserve>(&()).await?;
    kit.reply::<Release>(&()).await?;
    Shipped {
        order: 1,
        tracking: "t-1".into(),
    }
    .enqueue_async(kit.conn())
    .await?;
    kit.run().await?;

    let standing = orders::standing(kit.conn(), 1).await?;
    assert_eq!(
        standing.note.unwrap(),
        "debit was refused: not enough money"
    );
    assert_eq!(standing.tracking.unwrap(), "t-1");
    assert!(kit.sent::<Pay>().await?.is_empty());
    Ok(())
}
