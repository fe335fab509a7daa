//! A report of the sales so far, every night.

use outbox_lib::{Command, Error, Message};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

#[derive(Serialize, Deserialize)]
pub struct ReportSales;

impl Message for ReportSales {
    const NAME: &str = "orders.report_sales";
}

impl Command for ReportSales {
    const SERVICE: &str = "orders";
    type Reply = ();
}

/// Every process calls this at its start, and there is still one report a night.
pub async fn schedule(conn: &mut PgConnection) -> Result<(), Error> {
    let report = ReportSales.outgoing().to_service(ReportSales::SERVICE);
    report
        .schedule_async(conn, "daily-sales", "30 2 * * *", "Europe/Warsaw")
        .await
}

pub async fn write(tx: &mut PgConnection, _: ReportSales) -> sqlx::Result<()> {
    let write = "INSERT INTO reports (cents) SELECT coalesce(sum(cents), 0) FROM orders";
    sqlx::query(write).execute(tx).await.map(drop)
}
