//! A protected table, with its versioned writes and locks as each driver's user writes them.

use diesel::{ExpressionMethods, QueryDsl};
use outbox_dev::{drivers::Conn, on_conn};
use outbox_lib::{Error, TableRow, prelude::*};

diesel::table! { accounts { id -> BigInt, cents -> BigInt, version -> BigInt } }
versioned!(accounts::table, accounts::version);

/// The id, the cents and the version.
pub type Account = (i64, i64, i64);

pub const ACCOUNTS: &str = "
    CREATE TABLE accounts (id bigint PRIMARY KEY, cents bigint NOT NULL, version bigint NOT NULL);
    INSERT INTO accounts VALUES (1, 0, 0), (2, 0, 0);
    SELECT outbox.protect('accounts')";

fn row(id: i64) -> TableRow {
    TableRow::new("accounts", "id = $1").bind(id)
}

pub fn read_checked(conn: &mut Conn, id: i64) -> Result<Account, Error> {
    let account = accounts::table.find(id);
    on_conn!(
        conn,
        |c| account.read_checked(c),
        account.read_checked_async(c),
        row(id).read_checked(c)
    )
}

pub fn lock(conn: &mut Conn, id: i64) -> Result<Account, Error> {
    let account = accounts::table.find(id);
    on_conn!(
        conn,
        |c| account.lock(c),
        account.lock_async(c),
        row(id).lock(c)
    )
}

pub fn set_cents(conn: &mut Conn, id: i64, version: i64, cents: i64) -> Result<Account, Error> {
    let account = accounts::table.find(id).at_version(version);
    let change = accounts::cents.eq(cents);
    on_conn!(
        conn,
        |c| account.update(c, change),
        account.update_async(c, change),
        async {
            let update = "UPDATE accounts SET cents = $3, version = version + 1
            WHERE id = $1 AND version = $2 RETURNING *";
            let written = sqlx::query_as(update)
                .bind(id)
                .bind(version)
                .bind(cents)
                .fetch_optional(&mut *c)
                .await?;
            row(id).at_version(version).confirm(c, written).await
        }
    )
}

pub fn delete(conn: &mut Conn, id: i64, version: i64) -> Result<(), Error> {
    let account = accounts::table.find(id).at_version(version);
    on_conn!(
        conn,
        |c| account.delete(c),
        account.delete_async(c),
        async {
            let delete = sqlx::query("DELETE FROM accounts WHERE id = $1 AND version = $2");
            let written = delete.bind(id).bind(version).execute(&mut *c).await?;
            row(id).at_version(version).confirm(c, written).await
        }
    )
}
