//! The orchestrator: it takes orders, and runs a saga for each.

use std::time::Duration;

use diesel::prelude::*;
use outbox_lib::{Error, Saga};
use serde::{Deserialize, Serialize};

use crate::messages::{Charge, Invoice, Refund, Release, Reserve, Ship};

pub const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS orders (
        id bigint PRIMARY KEY, customer bigint NOT NULL, sku text NOT NULL, cents bigint NOT NULL,
        status text NOT NULL DEFAULT 'pending', note text)";

diesel::table! {
    orders {
        id -> BigInt,
        customer -> BigInt,
        sku -> Text,
        cents -> BigInt,
        status -> Text,
        note -> Nullable<Text>,
    }
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: i64,
    pub customer: i64,
    pub sku: String,
    pub cents: i64,
    pub receipt: Option<String>,
}

pub fn place_order(timeout: Duration) -> Saga<Order> {
    steps(timeout)
        .on_completed(|conn, o| close(conn, o.id, "approved", o.receipt.clone()))
        .on_compensated(|conn, o, why| close(conn, o.id, "rejected", Some(why.to_string())))
}

/// Only the hooks depend on the database driver.
pub fn steps(timeout: Duration) -> Saga<Order> {
    Saga::<Order>::named("place_order")
        .step("reserve", |o| Reserve {
            order: o.id,
            sku: o.sku.clone(),
        })
        .undo(|o| Release { order: o.id })
        .timeout(timeout)
        .step("charge", |o| Charge {
            order: o.id,
            customer: o.customer,
            cents: o.cents,
        })
        .on_reply(|o, reply| o.receipt = Some(reply.receipt))
        .undo(|o| Refund { order: o.id })
        .timeout(timeout)
        .pivot("ship", |o| Ship { order: o.id })
        .timeout(timeout)
        .then("invoice", |o| Invoice {
            order: o.id,
            receipt: o.receipt.clone(),
        })
        .timeout(timeout)
        .finish()
}

/// The order and its saga commit together. The same order again changes nothing.
pub fn accept(conn: &mut PgConnection, saga: &Saga<Order>, order: &Order) -> Result<(), Error> {
    if order.cents <= 0
        || order.sku.len() > 100
        || order.sku.contains('\0')
        || order.receipt.is_some()
    {
        return Err(Error::Invalid(
            "an order has cents above 0, a sku of up to 100 bytes, and no receipt".into(),
        ));
    }
    conn.transaction(|conn| {
        let row = (
            orders::id.eq(order.id),
            orders::customer.eq(order.customer),
            orders::sku.eq(&order.sku),
            orders::cents.eq(order.cents),
        );
        if diesel::insert_into(orders::table)
            .values(row)
            .on_conflict_do_nothing()
            .execute(conn)?
            == 1
        {
            return saga.start(conn, order.id, order).map(drop);
        }
        // Finished sagas are forgotten in time, so the order's own row is what tells a repeat.
        let first: (i64, String, i64) = orders::table
            .find(order.id)
            .select((orders::customer, orders::sku, orders::cents))
            .first(conn)?;
        if first == (order.customer, order.sku.clone(), order.cents) {
            return Ok(());
        }
        Err(Error::KeyTaken {
            saga: "place_order".into(),
            key: order.id.to_string(),
        })
    })
}

fn close(
    conn: &mut PgConnection,
    id: i64,
    status: &str,
    note: Option<String>,
) -> QueryResult<usize> {
    let note = note.map(|note| note.replace('\0', ""));
    diesel::update(orders::table.find(id))
        .set((orders::status.eq(status), orders::note.eq(note)))
        .execute(conn)
}
