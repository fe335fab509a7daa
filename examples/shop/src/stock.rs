//! Keeps the shelves: reserves an item, puts it back, or ships it.

use diesel::prelude::*;
use outbox_lib::{Context, Failure, Worker, prelude::*};

use crate::messages::{Release, Reserve, Ship};

pub const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS items (
        sku text PRIMARY KEY, available bigint NOT NULL CHECK (available >= 0),
            can_ship boolean NOT NULL,
        version bigint NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS reservations (
        order_id bigint PRIMARY KEY, sku text NOT NULL REFERENCES items,
            shipped boolean NOT NULL DEFAULT false);
    INSERT INTO items VALUES ('tea', 1000000, true), ('coffee', 1000000, true), ('piano',
        1000000, false)
    ON CONFLICT DO NOTHING";

diesel::table! {
    items (sku) { sku -> Text, available -> BigInt, can_ship -> Bool, version -> BigInt }
}
diesel::table! { reservations (order_id) { order_id -> BigInt, sku -> Text, shipped -> Bool } }
versioned!(items::table, items::version);

#[derive(Queryable)]
struct Item {
    sku: String,
    available: i64,
    can_ship: bool,
    version: i64,
}

pub fn handlers(worker: Worker) -> Worker {
    worker.command(reserve).command(release).command(ship)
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
    let sku: String = diesel::delete(reservations::table.find(command.order))
        .returning(reservations::sku)
        .get_result(conn)?;
    restock(conn, &sku, 1)
}

fn ship(conn: &mut PgConnection, command: Ship, _: &Context) -> Result<(), Failure> {
    let reservation = reservations::table.find(command.order);
    let sku: String = diesel::update(reservation)
        .set(reservations::shipped.eq(true))
        .returning(reservations::sku)
        .get_result(conn)?;
    let item: Item = items::table.find(sku).first(conn)?;
    if !item.can_ship {
        return Err(Failure::refused(format!("no courier takes a {}", item.sku)));
    }
    Ok(())
}

fn restock(conn: &mut PgConnection, sku: &str, change: i64) -> Result<(), Failure> {
    let item: Option<Item> = items::table.find(sku).first(conn).optional()?;
    let item = item
        .filter(|item| item.available + change >= 0)
        .ok_or_else(|| Failure::refused("out of stock"))?;
    // On a conflict, the worker runs the handler again at once.
    let _: Item = items::table
        .find(sku)
        .at_version(item.version)
        .update(conn, items::available.eq(item.available + change))?;
    Ok(())
}
