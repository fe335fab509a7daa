//! The service's real handlers and saga, with no broker, no relay and no sleeps.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use axum::{Json, Router, extract, routing::post};
use marketplace_common::{
    messages::{Release, Reserve, Ship, Shipped},
    payments::{Notice, Payment, Refund},
};
use marketplace_orders::{
    TABLES,
    checkout::{self, Approved, Checkout, LARGE, Rejected, Timeouts},
    orders::{self, Line, Order},
    payments::{self, Provider},
    wallets, worker,
};
use outbox_lib::{Message, Saga, Sqlx, Worker, saga::State, testing::AsyncKit};
use sqlx::{PgConnection, PgPool};

const START: i64 = 10_000_000;
const DAY: Duration = Duration::from_secs(86_400);

/// The provider's payments: the cents that it keeps, by idempotency key.
type Paid = Arc<Mutex<HashMap<String, i64>>>;

/// Each item costs one cent.
fn order(quantities: &[i64], card: Option<&str>) -> Order {
    let line = |quantity: &i64| Line {
        sku: "tea".into(),
        quantity: *quantity as i32,
    };
    Order {
        id: 1,
        customer: 1,
        lines: quantities.iter().map(line).collect(),
        card: card.map(Into::into),
    }
}

/// The real worker, with a provider that only records what it is asked.
async fn worker(pool: PgPool) -> Result<(Worker<Sqlx, Provider>, Saga<Checkout>, Paid)> {
    async fn pay(paid: extract::State<Paid>, Json(payment): Json<Payment>) {
        paid.lock()
            .unwrap()
            .entry(payment.key)
            .or_insert(payment.cents);
    }
    async fn refund(paid: extract::State<Paid>, Json(refund): Json<Refund>) {
        paid.lock().unwrap().insert(refund.key, 0);
    }
    let paid = Paid::default();
    let routes = Router::new()
        .route("/payments", post(pay))
        .route("/refunds", post(refund));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let provider = Provider::at(&listener.local_addr()?.to_string())?;
    tokio::spawn(axum::serve(listener, routes.with_state(paid.clone())).into_future());

    let saga = checkout::saga(Timeouts {
        step: Duration::from_secs(60),
        review: DAY,
    });
    let worker = worker::handlers(Worker::sqlx(pool).state(provider), &saga);
    Ok((worker, saga, paid))
}

/// The warehouse is another service, with tests of its own. These stand in for it.
async fn reserve(tx: &mut PgConnection, command: Reserve) -> Result<i64> {
    let insert = sqlx::query("INSERT INTO reserved VALUES ($1)").bind(command.line);
    insert.execute(tx).await?;
    Ok(command.quantity.into())
}

async fn release(tx: &mut PgConnection, command: Release) -> Result<()> {
    let delete = sqlx::query("DELETE FROM reserved WHERE line = $1").bind(command.line);
    Ok(delete.execute(tx).await.map(drop)?)
}

async fn ship(_: &mut PgConnection, _: Ship) -> Result<()> {
    Ok(())
}

#[sqlx::test]
async fn the_money_and_the_stock_add_up_under_every_fault(pool: PgPool) -> Result<()> {
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    sqlx::raw_sql("CREATE TABLE reserved (line integer)")
        .execute(&pool)
        .await?;
    let mut conn = pool.acquire().await?;
    let (worker, saga, paid) = worker(pool).await?;
    let worker = worker.command(reserve).command(release).command(ship);
    let mut kit = AsyncKit::new(&mut conn, worker).await?;
    kit.when_quiet(async |conn| {
        let keys = Vec::from_iter(paid.lock().unwrap().keys().cloned());
        for key in keys {
            let reference = Some("p-1".into());
            payments::on_notice(conn, Notice { key, reference }).await?;
        }
        anyhow::Ok(())
    });
    // Each case is an order, and whether its reviewer approves. The kit adds a reviewer who stays
    // silent.
    let cases = [
        (order(&[500], Some("card")), true),
        (order(&[LARGE], None), true),
        (order(&[LARGE], None), false),
    ];
    kit.try_faults_with(
        &cases,
        async |conn, (order, approves)| {
            paid.lock().unwrap().clear();
            checkout::place(conn, &saga, order.clone()).await?;
            match approves {
                true => saga.signal_async(conn, 1, &Approved).await?,
                false => saga.signal_async(conn, 1, &Rejected).await?,
            }
            saga.get_async(conn, 1).await.map(|started| started.id)
        },
        async |conn, (order, approves), state| {
            assert!(*approves || state == State::Compensated);
            let bought = if state == State::Completed {
                &order.lines[..]
            } else {
                &[]
            };
            let price: i64 = bought.iter().map(|line| i64::from(line.quantity)).sum();
            let from_wallet = START - wallets::get(conn, 1).await?.cents;
            let by_card: i64 = paid.lock().unwrap().values().sum();
            assert_eq!(from_wallet + by_card, price);
            let reserved = sqlx::query("SELECT FROM reserved").fetch_all(conn).await?;
            assert_eq!(reserved.len(), bought.len());
            Ok(())
        },
    )
    .await?;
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

    checkout::place(kit.conn(), &saga, order(&[1, 1], None)).await?;
    kit.reply::<Reserve>(&LARGE).await?;
    kit.reply::<Reserve>(&5).await?;
    assert_eq!(saga.get_async(kit.conn(), 1).await?.data.cents, LARGE + 5);
    kit.advance(DAY).await?;
    kit.reply::<Release>(&()).await?;
    kit.reply::<Release>(&()).await?;
    let shipped = Shipped {
        order: 1,
        tracking: "t-1".into(),
    };
    shipped.enqueue_async(kit.conn()).await?;
    kit.run().await?;

    let standing = orders::standing(kit.conn(), 1).await?;
    assert_eq!(
        standing.note.unwrap(),
        "review was refused: nobody reviewed it in time"
    );
    assert_eq!(standing.tracking.unwrap(), "t-1");
    assert!(kit.sent::<Ship>().await?.is_empty());
    Ok(())
}
