//! Transfers between the accounts of two services, `east` and `west`.
//!
//! The undos here put the old balance back, which is right only because the account is locked.

pub mod anomalies;

use std::time::Duration;

use diesel::prelude::*;
use outbox_lib::{Failure, Saga, Worker, prelude::*};
use serde::{Deserialize, Serialize};

pub const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS accounts (
        id bigint PRIMARY KEY, cents bigint NOT NULL, last_transfer bigint NOT NULL DEFAULT 0,
            version bigint NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS before_images (
        transfer bigint, account bigint, cents bigint NOT NULL, last_transfer bigint NOT NULL,
            PRIMARY KEY (transfer, account));
    INSERT INTO accounts SELECT id, 1000 FROM generate_series(1, 4) id EXCEPT SELECT id, 1000
        FROM accounts;
    SELECT outbox.protect('accounts')";

diesel::table! {
    accounts { id -> BigInt, cents -> BigInt, last_transfer -> BigInt, version -> BigInt }
}
diesel::table! {
    before_images (transfer, account) {
        transfer -> BigInt,
        account -> BigInt,
        cents -> BigInt,
        last_transfer -> BigInt,
    }
}
versioned!(accounts::table, accounts::version);

#[derive(Queryable)]
pub struct Account {
    pub id: i64,
    pub cents: i64,
    pub last_transfer: i64,
    pub version: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub id: i64,
    /// An account of the service that runs the saga.
    pub from: i64,
    /// An account of the other service.
    pub to: i64,
    pub cents: i64,
    /// The last step refuses it.
    pub suspicious: bool,
}

/// The commands go to `east` or to `west`.
macro_rules! commands {
    ($($type:ident { $($field:ident: $field_type:ty),* } = $name:literal;)*) => { $(
        #[derive(Serialize, Deserialize)]
        pub struct $type<const EAST: bool> { $($field: $field_type),* }

        impl<const EAST: bool> Message for $type<EAST> {
            const NAME: &str = $name;
        }

        impl<const EAST: bool> Command for $type<EAST> {
            const SERVICE: &str = if EAST { "east" } else { "west" };
            type Reply = ();
        }
    )* };
}

commands! {
    Post { transfer: i64, account: i64, cents: i64 } = "bank.post";
    Restore { transfer: i64, account: i64 } = "bank.restore";
    Clear { suspicious: bool } = "bank.clear";
}

/// A transfer that `HERE` sends to `THERE`.
pub fn transfer<const HERE: bool, const THERE: bool>() -> Saga<Transfer> {
    let (timeout, lock_wait) = (Duration::from_secs(5), Duration::from_millis(500));
    Saga::<Transfer>::named("transfer")
        .step("debit", |t| Post::<HERE> {
            transfer: t.id,
            account: t.from,
            cents: -t.cents,
        })
        .undo(|t| Restore::<HERE> {
            transfer: t.id,
            account: t.from,
        })
        .timeout(timeout)
        .lock_wait(lock_wait)
        .step("credit", |t| Post::<THERE> {
            transfer: t.id,
            account: t.to,
            cents: t.cents,
        })
        .undo(|t| Restore::<THERE> {
            transfer: t.id,
            account: t.to,
        })
        .timeout(timeout)
        .lock_wait(lock_wait)
        .pivot("clear", |t| Clear::<THERE> {
            suspicious: t.suspicious,
        })
        .timeout(timeout)
        .finish()
}

/// `locks` is off only to show what goes wrong without them.
pub fn bookkeeping<const EAST: bool>(worker: Worker, locks: bool) -> Worker {
    worker
        .command(move |conn, command: Post<EAST>, _| post(conn, &command, locks))
        .command(|conn, command: Restore<EAST>, _| restore(conn, &command))
}

pub fn clearing<const EAST: bool>(worker: Worker) -> Worker {
    worker.command(|_, Clear::<EAST> { suspicious }, _| {
        if suspicious {
            Err(Failure::refused("it looks like fraud"))
        } else {
            Ok(())
        }
    })
}

fn post<const EAST: bool>(
    conn: &mut PgConnection,
    command: &Post<EAST>,
    locks: bool,
) -> Result<(), Failure> {
    let row = accounts::table.find(command.account);
    let account: Account = if locks {
        row.lock(conn)?
    } else {
        row.first(conn)?
    };
    if account.cents + command.cents < 0 {
        return Err(Failure::refused("not enough money"));
    }
    let image = (
        before_images::transfer.eq(command.transfer),
        before_images::account.eq(account.id),
        before_images::cents.eq(account.cents),
        before_images::last_transfer.eq(account.last_transfer),
    );
    diesel::insert_into(before_images::table)
        .values(image)
        .execute(conn)?;
    let changes = (
        accounts::cents.eq(account.cents + command.cents),
        accounts::last_transfer.eq(command.transfer),
    );
    let _: Account = row.at_version(account.version).update(conn, changes)?;
    Ok(())
}

fn restore<const EAST: bool>(
    conn: &mut PgConnection,
    command: &Restore<EAST>,
) -> Result<(), Failure> {
    let image = diesel::delete(before_images::table.find((command.transfer, command.account)));
    let (cents, last): (i64, i64) = image
        .returning((before_images::cents, before_images::last_transfer))
        .get_result(conn)?;
    diesel::update(accounts::table.find(command.account))
        .set((accounts::cents.eq(cents), accounts::last_transfer.eq(last)))
        .execute(conn)?;
    Ok(())
}
