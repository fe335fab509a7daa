//! The shop's three services with sqlx workers. They have the tables and the messages of
//! `examples/shop`, so that the same soak can check both.

use std::{env, future::pending};

use anyhow::{Result, ensure};
use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use outbox_lib::{Refused, Saga, Sqlx, TableRow, Worker, saga::Why};
use shop::{
    billing,
    messages::{Charge, Invoice, Receipt, Refund, Release, Reserve, Ship},
    orders::{self, Order},
    stock,
};
use sqlx::{PgConnection, PgPool, query, query_as, query_scalar};

/// Runs one service, as a process of its own.
#[tokio::main]
pub async fn run(service: &str) -> Result<()> {
    let pool = PgPool::connect(&env::var("DATABASE_URL")?).await?;
    let worker = Worker::sqlx(pool.clone()).wait_for_schema();
    let (tables, worker) = match service {
        "stock" => (
            stock::TABLES,
            worker.command(reserve).command(release).command(ship),
        ),
        "billing" => (
            billing::TABLES,
            worker.command(charge).command(refund).command(invoice),
        ),
        _ => (orders::TABLES, serve_orders(&pool, worker).await?),
    };
    sqlx::raw_sql(tables).execute(&pool).await?;
    eprintln!("ready");
    Ok(worker.run_until(pending::<()>()).await?)
}

async fn serve_orders(pool: &PgPool, worker: Worker<Sqlx>) -> Result<Worker<Sqlx>> {
    let timeout = humantime::parse_duration(&env::var("SHOP_STEP_TIMEOUT")?)?;
    let saga = orders::steps(timeout)
        .on_completed_async(approve)
        .on_compensated_async(reject);
    let routes = Router::new()
        .route("/orders", post(place))
        .with_state((pool.clone(), saga.clone()));
    let listener = tokio::net::TcpListener::bind(env::var("SHOP_HTTP")?).await?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(worker.saga(&saga))
}

async fn place(
    State((pool, saga)): State<(PgPool, Saga<Order>)>,
    Json(order): Json<Order>,
) -> StatusCode {
    let insert = query("INSERT INTO orders (id, customer, sku, cents) VALUES ($1, $2, $3, $4)");
    let insert = insert
        .bind(order.id)
        .bind(order.customer)
        .bind(&order.sku)
        .bind(order.cents);
    let started: Result<String> = async {
        let writes = async |tx: &mut PgConnection| Ok(insert.execute(tx).await?);
        saga.start_with_async(&mut pool.acquire().await?, order.id, &order, writes)
            .await
    }
    .await;
    started.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::ACCEPTED)
}

async fn approve(tx: &mut PgConnection, order: &Order) -> Result<()> {
    query("UPDATE orders SET status = 'approved' WHERE id = $1")
        .bind(order.id)
        .execute(tx)
        .await?;
    Ok(())
}

async fn reject(tx: &mut PgConnection, order: &Order, why: &Why) -> Result<()> {
    let reject = query("UPDATE orders SET status = 'rejected', note = $2 WHERE id = $1");
    reject
        .bind(order.id)
        .bind(why.to_string())
        .execute(tx)
        .await?;
    Ok(())
}

async fn reserve(tx: &mut PgConnection, Reserve { order, sku }: Reserve) -> Result<()> {
    restock(tx, &sku, -1).await?;
    query("INSERT INTO reservations VALUES ($1, $2)")
        .bind(order)
        .bind(sku)
        .execute(tx)
        .await?;
    Ok(())
}

async fn release(tx: &mut PgConnection, Release { order }: Release) -> Result<()> {
    let delete = query_scalar("DELETE FROM reservations WHERE order_id = $1 RETURNING sku");
    let sku: String = delete.bind(order).fetch_one(&mut *tx).await?;
    restock(tx, &sku, 1).await
}

async fn ship(tx: &mut PgConnection, Ship { order }: Ship) -> Result<()> {
    let ship = "UPDATE reservations r SET shipped = true WHERE order_id = $1
        RETURNING (SELECT can_ship FROM items WHERE sku = r.sku)";
    let can_ship: bool = query_scalar(ship).bind(order).fetch_one(tx).await?;
    ensure!(can_ship, Refused::new("no courier takes it"));
    Ok(())
}

/// Few items take all of the orders, so this often conflicts.
async fn restock(tx: &mut PgConnection, sku: &str, change: i64) -> Result<()> {
    let read = query_as("SELECT available, version FROM items WHERE sku = $1").bind(sku);
    let (available, version): (i64, i64) = read.fetch_one(&mut *tx).await?;
    let update = query(
        "UPDATE items SET available = $3, version = version + 1 WHERE sku = $1 AND version = $2",
    );
    let written = update
        .bind(sku)
        .bind(version)
        .bind(available + change)
        .execute(&mut *tx)
        .await?;
    Ok(TableRow::new("items", "sku = $1")
        .bind(sku)
        .at_version(version)
        .confirm(tx, written)
        .await?)
}

async fn charge(
    tx: &mut PgConnection,
    Charge {
        order,
        customer,
        cents,
    }: Charge,
) -> Result<Receipt> {
    credit(tx, customer, -cents).await?;
    let insert = query("INSERT INTO charges VALUES ($1, $2, $3)");
    insert
        .bind(order)
        .bind(customer)
        .bind(cents)
        .execute(tx)
        .await?;
    Ok(Receipt {
        receipt: format!("r-{order}"),
    })
}

async fn refund(tx: &mut PgConnection, Refund { order }: Refund) -> Result<()> {
    let delete = query_as("DELETE FROM charges WHERE order_id = $1 RETURNING customer, cents");
    let (customer, cents) = delete.bind(order).fetch_one(&mut *tx).await?;
    credit(tx, customer, cents).await
}

async fn invoice(tx: &mut PgConnection, Invoice { order, .. }: Invoice) -> Result<()> {
    let count = query("UPDATE charges SET invoices = invoices + 1 WHERE order_id = $1");
    count.bind(order).execute(tx).await?;
    Ok(())
}

async fn credit(tx: &mut PgConnection, customer: i64, cents: i64) -> Result<()> {
    let update =
        query("UPDATE balances SET cents = cents + $2 WHERE customer = $1 AND cents + $2 >= 0");
    let written = update.bind(customer).bind(cents).execute(tx).await?;
    ensure!(
        written.rows_affected() == 1,
        Refused::new("not enough money")
    );
    Ok(())
}
