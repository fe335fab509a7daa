//! What follows from an order's events. Each listener has its own retries, order and dead letters.

use outbox_lib::{Context, Message};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use crate::emails;

#[derive(Serialize, Deserialize)]
pub struct Placed {
    pub order: i64,
    pub customer: i64,
}

impl Message for Placed {
    const NAME: &str = "order.placed";
}

/// Any event of an order, the warehouse's included.
#[derive(Serialize, Deserialize)]
pub struct OrderEvent {
    order: i64,
}

impl Message for OrderEvent {
    const NAME: &str = "order.*";
}

pub async fn confirm(tx: &mut PgConnection, placed: Placed, cx: &Context) -> sqlx::Result<()> {
    emails::send(tx, placed.order, "confirmation", cx).await
}

pub async fn add_point(tx: &mut PgConnection, placed: Placed) -> sqlx::Result<()> {
    let add = "INSERT INTO loyalty VALUES ($1, 1)
        ON CONFLICT (customer) DO UPDATE SET points = loyalty.points + 1";
    sqlx::query(add)
        .bind(placed.customer)
        .execute(tx)
        .await
        .map(drop)
}

pub async fn index(tx: &mut PgConnection, event: OrderEvent, cx: &Context) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO search_index VALUES ($1, $2)");
    insert
        .bind(event.order)
        .bind(cx.name())
        .execute(tx)
        .await
        .map(drop)
}
