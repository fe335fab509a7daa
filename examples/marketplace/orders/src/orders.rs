//! The repository of orders.

use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

#[derive(Clone, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Order {
    pub id: i64,
    pub customer: i64,
    pub sku: String,
    pub cents: i64,
}

#[derive(Serialize, sqlx::FromRow)]
pub struct Standing {
    pub status: String,
    pub note: Option<String>,
    pub tracking: Option<String>,
}

/// Returns false if there is an order with this id already.
pub async fn insert(tx: &mut PgConnection, order: &Order) -> sqlx::Result<bool> {
    let insert = "INSERT INTO orders (id, customer, sku, cents) VALUES ($1, $2, $3, $4)
        ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert)
        .bind(order.id)
        .bind(order.customer)
        .bind(&order.sku)
        .bind(order.cents);
    Ok(insert.execute(tx).await?.rows_affected() == 1)
}

pub async fn get(tx: &mut PgConnection, id: i64) -> sqlx::Result<Order> {
    sqlx::query_as("SELECT * FROM orders WHERE id = $1")
        .bind(id)
        .fetch_one(tx)
        .await
}

pub async fn standing(tx: &mut PgConnection, id: i64) -> sqlx::Result<Standing> {
    sqlx::query_as("SELECT * FROM orders WHERE id = $1")
        .bind(id)
        .fetch_one(tx)
        .await
}

pub async fn close(
    tx: &mut PgConnection,
    id: i64,
    status: &str,
    note: Option<&str>,
) -> sqlx::Result<()> {
    let close = sqlx::query("UPDATE orders SET status = $2, note = $3 WHERE id = $1");
    close
        .bind(id)
        .bind(status)
        .bind(note)
        .execute(tx)
        .await
        .map(drop)
}

pub async fn set_tracking(tx: &mut PgConnection, id: i64, tracking: &str) -> sqlx::Result<()> {
    let set = sqlx::query("UPDATE orders SET tracking = $2 WHERE id = $1");
    set.bind(id).bind(tracking).execute(tx).await.map(drop)
}
