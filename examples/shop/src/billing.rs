//! Keeps the customers' balances: charges, refunds and invoices.

use diesel::prelude::*;
use outbox_lib::{Context, Failure, Worker, prelude::*};

use crate::messages::{Charge, Invoice, Receipt, Refund};

pub const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS balances (
        customer bigint PRIMARY KEY, cents bigint NOT NULL CHECK (cents >= 0),
            version bigint NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS charges (
        order_id bigint PRIMARY KEY, customer bigint NOT NULL REFERENCES balances,
            cents bigint NOT NULL,
        invoices integer NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS printers (id integer PRIMARY KEY, jammed boolean NOT NULL);
    INSERT INTO balances SELECT generate_series(1, 100), 1000000 ON CONFLICT DO NOTHING;
    INSERT INTO printers VALUES (1, false) ON CONFLICT DO NOTHING";

diesel::table! { balances (customer) { customer -> BigInt, cents -> BigInt, version -> BigInt } }
diesel::table! {
    charges (order_id) {
        order_id -> BigInt,
        customer -> BigInt,
        cents -> BigInt,
        invoices -> Integer,
    }
}
diesel::table! { printers { id -> Integer, jammed -> Bool } }
versioned!(balances::table, balances::version);

#[derive(Queryable)]
pub struct Balance {
    pub customer: i64,
    pub cents: i64,
    pub version: i64,
}

pub fn handlers(worker: Worker) -> Worker {
    // An invoice that fails is answered at once, and its saga does the retrying.
    worker
        .command(charge)
        .command(refund)
        .command(invoice)
        .max_attempts(1)
}

pub fn charge(conn: &mut PgConnection, command: Charge, _: &Context) -> Result<Receipt, Failure> {
    credit(conn, command.customer, -command.cents)?;
    let charge = (
        charges::order_id.eq(command.order),
        charges::customer.eq(command.customer),
        charges::cents.eq(command.cents),
    );
    diesel::insert_into(charges::table)
        .values(charge)
        .execute(conn)?;
    Ok(Receipt {
        receipt: format!("r-{}", command.order),
    })
}

pub fn refund(conn: &mut PgConnection, command: Refund, _: &Context) -> Result<(), Failure> {
    let charge = charges::table.find(command.order);
    let (customer, cents) = diesel::delete(charge)
        .returning((charges::customer, charges::cents))
        .get_result(conn)?;
    credit(conn, customer, cents)
}

pub fn invoice(conn: &mut PgConnection, command: Invoice, _: &Context) -> Result<(), Failure> {
    if printers::table.select(printers::jammed).first(conn)? {
        return Err("the invoice printer is jammed".into());
    }
    diesel::update(charges::table.find(command.order))
        .set(charges::invoices.eq(charges::invoices + 1))
        .execute(conn)?;
    Ok(())
}

fn credit(conn: &mut PgConnection, customer: i64, cents: i64) -> Result<(), Failure> {
    let balance: Option<Balance> = balances::table.find(customer).first(conn).optional()?;
    let balance = balance
        .filter(|balance| balance.cents + cents >= 0)
        .ok_or_else(|| Failure::refused("not enough money"))?;
    let _: Balance = balances::table
        .find(customer)
        .at_version(balance.version)
        .update(conn, balances::cents.eq(balance.cents + cents))?;
    Ok(())
}
