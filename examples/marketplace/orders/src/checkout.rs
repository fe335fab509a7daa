//! The saga that takes an order from its placing to its parcel.

use std::time::Duration;

use anyhow::Result;
use marketplace_common::messages::{Release, Reserve, Ship};
use outbox_lib::{Error, Saga, saga::Why};
use serde::{Deserialize, Serialize};
use sqlx::{Connection, PgConnection};

use crate::{
    orders::{self, Order},
    payments::Pay,
    wallets,
};

#[derive(Serialize, Deserialize)]
pub struct Checkout {
    pub order: Order,
    /// The provider's, once the seller has been paid.
    pub reference: Option<String>,
}

pub fn saga(step_timeout: Duration) -> Saga<Checkout> {
    Saga::<Checkout>::named("checkout")
        .step("reserve", |c| Reserve {
            order: c.order.id,
            sku: c.order.sku.clone(),
        })
        .undo(|c| Release { order: c.order.id })
        .timeout(step_timeout)
        .local_async("debit", debit)
        .undo_local_async(credit)
        .pivot("pay", |c| Pay {
            order: c.order.id,
            cents: c.order.cents,
        })
        .on_reply(|c, reference| c.reference = Some(reference))
        .timeout(step_timeout)
        .then("ship", |c| Ship { order: c.order.id })
        .timeout(step_timeout)
        .on_completed_async(approve)
        .on_compensated_async(reject)
}

/// The order and its saga commit together. Returns false if the order is a repeat.
pub async fn place(
    conn: &mut PgConnection,
    saga: &Saga<Checkout>,
    order: Order,
) -> Result<bool, Error> {
    let mut tx = conn.begin().await?;
    // Finished sagas are forgotten in time, so the order's own row is what tells a repeat.
    let is_new = orders::insert(&mut tx, &order).await?;
    if is_new {
        saga.start_async(
            &mut tx,
            order.id,
            &Checkout {
                order,
                reference: None,
            },
        )
        .await?;
    } else if orders::get(&mut tx, order.id).await? != order {
        return Err(Error::KeyTaken {
            saga: "checkout".into(),
            key: order.id.to_string(),
        });
    }
    tx.commit().await?;
    Ok(is_new)
}

async fn debit(tx: &mut PgConnection, checkout: &Checkout) -> Result<()> {
    add_to_wallet(tx, checkout.order.customer, -checkout.order.cents).await
}

async fn credit(tx: &mut PgConnection, checkout: &Checkout) -> Result<()> {
    add_to_wallet(tx, checkout.order.customer, checkout.order.cents).await
}

async fn add_to_wallet(tx: &mut PgConnection, customer: i64, cents: i64) -> Result<()> {
    let mut wallet = wallets::get(tx, customer).await?;
    wallet.cents += cents;
    wallets::save(tx, &wallet).await
}

async fn approve(tx: &mut PgConnection, checkout: &Checkout) -> sqlx::Result<()> {
    orders::close(
        tx,
        checkout.order.id,
        "approved",
        checkout.reference.as_deref(),
    )
    .await
}

async fn reject(tx: &mut PgConnection, checkout: &Checkout, why: &Why) -> sqlx::Result<()> {
    orders::close(tx, checkout.order.id, "rejected", Some(&why.to_string())).await
}
