//! Emails to customers. A table stands in for the mail server.

use chrono::{TimeDelta, Utc};
use outbox_lib::{Command, Context, Error, Message};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

/// The header that follows an order's work, from its HTTP request on.
pub const REQUEST_ID: &str = "request-id";

/// Tells a customer that their order is still pending.
#[derive(Serialize, Deserialize)]
pub struct Remind {
    order: i64,
}

impl Message for Remind {
    const NAME: &str = "orders.remind";
}

impl Command for Remind {
    const SERVICE: &str = "orders";
    type Reply = ();
}

fn reminder_id(order: i64) -> String {
    format!("reminder:{order}")
}

pub async fn plan_reminder(tx: &mut PgConnection, order: i64) -> Result<(), Error> {
    let reminder = Remind { order }.outgoing().to_service(Remind::SERVICE);
    let in_two_hours = Utc::now() + TimeDelta::hours(2);
    let reminder = reminder.id(reminder_id(order)).deliver_at(in_two_hours);
    reminder.enqueue_async(tx).await.map(drop)
}

/// It is fine if the reminder has gone out already.
pub async fn cancel_reminder(tx: &mut PgConnection, order: i64) -> Result<(), Error> {
    outbox_lib::withdraw_async(tx, &reminder_id(order))
        .await
        .map(drop)
}

pub async fn remind(tx: &mut PgConnection, command: Remind, cx: &Context) -> sqlx::Result<()> {
    send(tx, command.order, "reminder", cx).await
}

pub async fn send(
    tx: &mut PgConnection,
    order: i64,
    subject: &str,
    cx: &Context,
) -> sqlx::Result<()> {
    let request_id = cx.header(REQUEST_ID).and_then(|id| id.as_str());
    let insert = sqlx::query("INSERT INTO emails VALUES ($1, $2, $3)");
    insert
        .bind(order)
        .bind(subject)
        .bind(request_id)
        .execute(tx)
        .await
        .map(drop)
}
