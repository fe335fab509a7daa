//! The repository of orders.

use outbox_lib::Error;
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, types::Json};

#[derive(Clone, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Order {
    pub id: i64,
    pub customer: i64,
    #[sqlx(json)]
    pub lines: Vec<Line>,
    /// The provider's token for a card. With none, the customer's wallet pays.
    pub card: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub sku: String,
    pub quantity: i32,
}

impl Order {
    pub fn check(&self) -> Result<(), Error> {
        let mut texts = self.lines.iter().map(|line| &line.sku).chain(&self.card);
        let problem = if self.lines.is_empty() {
            "an order needs at least one line"
        } else if self.lines.iter().any(|line| line.quantity <= 0) {
            "each line needs a quantity above 0"
        } else if texts.any(|text| text.len() > 100 || text.contains('\0')) {
            "a sku or a card has up to 100 bytes, and no zero character"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem.into()))
    }
}

#[derive(Serialize, sqlx::FromRow)]
pub struct Standing {
    pub status: String,
    pub cents: Option<i64>,
    pub note: Option<String>,
    pub tracking: Option<String>,
}

/// Returns false if there is an order with this id already.
pub async fn insert(tx: &mut PgConnection, order: &Order) -> sqlx::Result<bool> {
    let insert = "INSERT INTO orders (id, customer, lines, card) VALUES ($1, $2, $3, $4)
        ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert)
        .bind(order.id)
        .bind(order.customer)
        .bind(Json(&order.lines))
        .bind(&order.card);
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

pub async fn approve(
    tx: &mut PgConnection,
    id: i64,
    cents: i64,
    reference: Option<&str>,
) -> sqlx::Result<()> {
    let approve = "UPDATE orders SET status = 'approved', cents = $2, note = $3 WHERE id = $1";
    let approve = sqlx::query(approve).bind(id).bind(cents).bind(reference);
    approve.execute(tx).await.map(drop)
}

pub async fn reject(tx: &mut PgConnection, id: i64, why: &str) -> sqlx::Result<()> {
    let reject = sqlx::query("UPDATE orders SET status = 'rejected', note = $2 WHERE id = $1");
    reject.bind(id).bind(why).execute(tx).await.map(drop)
}

pub async fn set_tracking(tx: &mut PgConnection, id: i64, tracking: &str) -> sqlx::Result<()> {
    let set = sqlx::query("UPDATE orders SET tracking = $2 WHERE id = $1");
    set.bind(id).bind(tracking).execute(tx).await.map(drop)
}
