//! Keeps the shelves. Reads `DATABASE_URL`. Its relay's service is `warehouse`.

use diesel::{connection::SimpleConnection, prelude::*, r2d2::ConnectionManager};
use marketplace_common::{
    messages::{Release, Reserve, Ship, Shipped},
    process,
};
use outbox_lib::{Context, Failure, Pool, Worker, prelude::*};

/// The lock lets one process at a time make the tables.
const TABLES: &str = "
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS items (
        sku text PRIMARY KEY,
        cents bigint NOT NULL,
        is_made_to_order boolean NOT NULL,
        available bigint NOT NULL CHECK (available >= 0),
        version bigint NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS reservations (
        order_id bigint,
        line integer,
        sku text NOT NULL REFERENCES items,
        quantity integer NOT NULL,
        shipped boolean NOT NULL DEFAULT false,
        PRIMARY KEY (order_id, line));
    INSERT INTO items VALUES
        ('tea', 300, false, 10000000), ('coffee', 500, false, 10000000),
        ('honey', 700, false, 10000000),
        ('portrait', 9000, true, 10000000), ('piano', 900000, false, 0)
    ON CONFLICT DO NOTHING";

diesel::table! {
    items (sku) {
        sku -> Text,
        cents -> BigInt,
        is_made_to_order -> Bool,
        available -> BigInt,
        version -> BigInt,
    }
}
diesel::table! {
    reservations (order_id, line) {
        order_id -> BigInt,
        line -> Integer,
        sku -> Text,
        quantity -> Integer,
        shipped -> Bool,
    }
}
versioned!(items::table, items::version);

#[derive(Queryable)]
struct Item {
    sku: String,
    cents: i64,
    is_made_to_order: bool,
    available: i64,
    version: i64,
}

/// tokio is here only for the signals. The handlers run on the worker's own threads.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let shutdown = process::start()?;
    let pool = Pool::builder()
        .max_size(5)
        .build(ConnectionManager::new(process::database_url()?))?;
    pool.get()?.batch_execute(TABLES)?;
    let worker = Worker::new(pool)
        .command(reserve)
        .command(release)
        .command(ship);
    Ok(worker
        .wait_for_schema()
        .run_until(shutdown.cancelled())
        .await?)
}

fn reserve(conn: &mut PgConnection, command: Reserve, _: &Context) -> Result<i64, Failure> {
    let quantity = i64::from(command.quantity);
    let item = restock(conn, &command.sku, -quantity)?;
    if item.is_made_to_order {
        // Its maker looks at one order at a time. Other sagas wait until this one has ended.
        outbox_lib::lock(conn, &format!("the maker of {}", item.sku))?;
    }
    let reservation = (
        reservations::order_id.eq(command.order),
        reservations::line.eq(command.line),
        reservations::sku.eq(&command.sku),
        reservations::quantity.eq(command.quantity),
    );
    diesel::insert_into(reservations::table)
        .values(reservation)
        .execute(conn)?;
    Ok(item.cents * quantity)
}

fn release(conn: &mut PgConnection, command: Release, _: &Context) -> Result<(), Failure> {
    let reservation = reservations::table.find((command.order, command.line));
    let (sku, quantity): (String, i32) = diesel::delete(reservation)
        .returning((reservations::sku, reservations::quantity))
        .get_result(conn)?;
    restock(conn, &sku, quantity.into()).map(drop)
}

fn ship(conn: &mut PgConnection, Ship { order }: Ship, _: &Context) -> Result<(), Failure> {
    diesel::update(reservations::table.filter(reservations::order_id.eq(order)))
        .set(reservations::shipped.eq(true))
        .execute(conn)?;
    Shipped {
        order,
        tracking: format!("t-{order}"),
    }
    .enqueue(conn)?;
    Ok(())
}

fn restock(conn: &mut PgConnection, sku: &str, change: i64) -> Result<Item, Failure> {
    let row = items::table.find(sku);
    let item: Item = row
        .first(conn)
        .optional()?
        .ok_or_else(|| Failure::refused("no such item"))?;
    if item.available + change < 0 {
        return Err(Failure::refused("out of stock"));
    }
    // On a conflict, the worker runs the handler again at once.
    let change = items::available.eq(item.available + change);
    Ok(row.at_version(item.version).update(conn, change)?)
}
