//! The repository of wallets. It knows nothing of workers or sagas.

use anyhow::{Result, ensure};
use outbox_lib::{Refused, TableRow};
use sqlx::PgConnection;

#[derive(sqlx::FromRow)]
pub struct Wallet {
    pub customer: i64,
    pub cents: i64,
    pub version: i64,
}

pub async fn get(tx: &mut PgConnection, customer: i64) -> Result<Wallet> {
    let find = sqlx::query_as("SELECT * FROM wallets WHERE customer = $1").bind(customer);
    Ok(find
        .fetch_optional(tx)
        .await?
        .ok_or(Refused::new("no such customer"))?)
}

/// Fails with a conflict if the wallet has changed since it was read. A worker then runs its
/// handler again at once.
pub async fn save(tx: &mut PgConnection, wallet: &Wallet) -> Result<()> {
    ensure!(wallet.cents >= 0, Refused::new("not enough money"));
    let update = "UPDATE wallets SET cents = $3, version = version + 1
        WHERE customer = $1 AND version = $2";
    let update = sqlx::query(update)
        .bind(wallet.customer)
        .bind(wallet.version)
        .bind(wallet.cents);
    let written = update.execute(&mut *tx).await?;
    let row = TableRow::new("wallets", "customer = $1").bind(wallet.customer);
    Ok(row.at_version(wallet.version).confirm(tx, written).await?)
}
