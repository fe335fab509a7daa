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
        available bigint NOT NULL CHECK (available >= 0),
        version bigint NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS reservations (
        order_id bigint PRIMARY KEY,
        sku text NOT NULL REFERENCES items,
        shipped boolean NOT NULL DEFAULT false);
    INSERT INTO items VALUES ('tea', 1000000), ('coffee', 1000000), ('piano', 0)
    ON CONFLICT DO NOTHING";

diesel::table! { items (sku) { sku -> Text, available -> BigInt, version -> BigInt } }
diesel::table! { reservations (order_id) { order_id -> BigInt, sku -> Text, shipped -> Bool } }
versioned!(items::table, items::version);

/// The sku, how many are available, and the version.
type Item = (String, i64, i64);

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

fn reserve(conn: &mut PgConnection, command: Reserve, _: &Context) -> Result<(), Failure> {
    restock(conn, &command.sku, -1)?;
    let reservation = (
        reservations::order_id.eq(command.order),
        reservations::sku.eq(&command.sku),
    );
    diesel::insert_into(reservations::table)
        .values(reservation)
        .execute(conn)?;
    Ok(())
}

fn release(conn: &mut PgConnection, command: Release, _: &Context) -> Result<(), Failure> {
    let reservation = reservations::table.find(command.order);
    let sku: String = diesel::delete(reservation)
        .returning(reservations::sku)
        .get_result(conn)?;
    restock(conn, &sku, 1)
}

fn ship(conn: &mut PgConnection, Ship { order }: Ship, _: &Context) -> Result<(), Failure> {
    diesel::update(reservations::table.find(order))
        .set(reservations::shipped.eq(true))
        .execute(conn)?;
    Shipped {
        order,
        tracking: format!("t-{order}"),
    }
    .enqueue(conn)?;
    Ok(())
}

fn restock(conn: &mut PgConnection, sku: &str, change: i64) -> Result<(), Failure> {
    let item = items::table.find(sku);
    let (_, available, version): Item = item
        .first(conn)
        .optional()?
        .ok_or_else(|| Failure::refused("no such item"))?;
    if available + change < 0 {
        return Err(Failure::refused("out of stock"));
    }
    // On a conflict, the worker runs the handler again at once.
    let _: Item = item
        .at_version(version)
        .update(conn, items::available.eq(available + change))?;
    Ok(())
}
