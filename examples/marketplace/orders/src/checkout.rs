//! The saga that takes an order from its placing to its parcel.

use std::time::Duration;

use anyhow::Result;
use marketplace_common::messages::{Release, Reserve, Ship};
use outbox_lib::{Error, Message, Saga, saga::Why};
use serde::{Deserialize, Serialize};
use sqlx::{Connection, PgConnection};

use crate::{
    emails,
    listeners::Placed,
    orders::{self, Line, Order},
    payments, wallets,
};

/// From this many cents on, an order needs a reviewer's approval.
pub const LARGE: i64 = 100_000;

#[derive(Serialize, Deserialize)]
pub struct Checkout {
    pub order: Order,
    /// The price, once every line has been reserved.
    pub cents: i64,
    /// The provider's, once a card has been charged.
    pub reference: Option<String>,
}

/// One item of the saga's `for_each`.
#[derive(Serialize, Deserialize)]
struct PricedLine {
    number: i32,
    line: Line,
    cents: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Approved;

impl Message for Approved {
    const NAME: &str = "approved";
}

#[derive(Serialize, Deserialize)]
pub struct Rejected;

impl Message for Rejected {
    const NAME: &str = "rejected";
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub step: Duration,
    pub review: Duration,
}

pub fn saga(timeouts: Timeouts) -> Saga<Checkout> {
    Saga::<Checkout>::named("checkout")
        .for_each("lines", unpriced_lines, |each| {
            each.step("reserve", |c, item| Reserve {
                order: c.order.id,
                line: item.number,
                sku: item.line.sku.clone(),
                quantity: item.line.quantity,
            })
            .on_reply(|item, cents| item.cents = cents)
            .undo(|c, item| Release {
                order: c.order.id,
                line: item.number,
            })
            .timeout(timeouts.step)
        })
        .on_reply(|c, items| c.cents = items.iter().map(|item| item.cents).sum())
        .first_of("review", |race| {
            race.signal::<Approved>(|then| then)
                .signal::<Rejected>(|then| then.refuse("a reviewer rejected it"))
                .after(timeouts.review, |then| {
                    then.refuse("nobody reviewed it in time")
                })
        })
        .only_if(|c| c.cents >= LARGE)
        .choose("payment", |by| {
            by.when("card", pays_by_card, |then| {
                then.external_async("charge", payments::charge)
                    .on_reply(|c, reference| c.reference = Some(reference))
                    .undo_external_async(payments::refund)
                    .timeout(timeouts.step)
            })
            .otherwise("wallet", |then| {
                then.local_async("debit", debit).undo_local_async(credit)
            })
        })
        .pivot("ship", |c| Ship { order: c.order.id })
        .timeout(timeouts.step)
        .on_completed_async(approve)
        .on_compensated_async(reject)
}

fn unpriced_lines(checkout: &Checkout) -> Vec<PricedLine> {
    let lines = (0..).zip(checkout.order.lines.clone());
    lines
        .map(|(number, line)| PricedLine {
            number,
            line,
            cents: 0,
        })
        .collect()
}

fn pays_by_card(checkout: &Checkout) -> bool {
    checkout.order.card.is_some()
}

/// The order, its event, its reminder and its saga commit together.
/// Placing the same order again does nothing.
pub async fn place(
    conn: &mut PgConnection,
    saga: &Saga<Checkout>,
    order: Order,
) -> Result<(), Error> {
    let mut tx = conn.begin().await?;
    let id = order.id;
    // Finished sagas are forgotten in time, so the order's own row is what tells a repeat.
    if orders::insert(&mut tx, &order).await? {
        let customer = order.customer;
        Placed {
            order: id,
            customer,
        }
        .enqueue_async(&mut tx)
        .await?;
        emails::plan_reminder(&mut tx, id).await?;
        let checkout = Checkout {
            order,
            cents: 0,
            reference: None,
        };
        saga.start_async(&mut tx, id, &checkout).await?;
    } else if orders::get(&mut tx, id).await? != order {
        return Err(Error::KeyTaken {
            saga: "checkout".into(),
            key: id.to_string(),
        });
    }
    Ok(tx.commit().await?)
}

async fn debit(tx: &mut PgConnection, checkout: &Checkout) -> Result<()> {
    add_to_wallet(tx, checkout.order.customer, -checkout.cents).await
}

async fn credit(tx: &mut PgConnection, checkout: &Checkout) -> Result<()> {
    add_to_wallet(tx, checkout.order.customer, checkout.cents).await
}

async fn add_to_wallet(tx: &mut PgConnection, customer: i64, cents: i64) -> Result<()> {
    let mut wallet = wallets::get(tx, customer).await?;
    wallet.cents += cents;
    wallets::save(tx, &wallet).await
}

async fn approve(tx: &mut PgConnection, checkout: &Checkout) -> Result<(), Error> {
    let (id, reference) = (checkout.order.id, checkout.reference.as_deref());
    orders::approve(tx, id, checkout.cents, reference).await?;
    emails::cancel_reminder(tx, id).await
}

async fn reject(tx: &mut PgConnection, checkout: &Checkout, why: &Why) -> Result<(), Error> {
    orders::reject(tx, checkout.order.id, &why.to_string()).await?;
    emails::cancel_reminder(tx, checkout.order.id).await
}
