//! Pays the seller through a provider, whose webhook gives the answer.

use std::time::Duration;

use anyhow::Result;
use marketplace_common::payments::{Notice, Payment};
use outbox_lib::{Answer, Command, Context, Error, Message};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

#[derive(Serialize, Deserialize)]
pub struct Pay {
    pub order: i64,
    pub cents: i64,
}

impl Message for Pay {
    const NAME: &str = "orders.pay";
}

impl Command for Pay {
    const SERVICE: &str = "orders";
    /// The provider's reference.
    type Reply = String;
}

pub struct Provider {
    url: String,
    client: reqwest::Client,
}

impl Provider {
    pub fn at(address: &str) -> Result<Self> {
        let client = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(1))
            .no_proxy()
            .build()?;
        Ok(Self {
            url: format!("http://{address}/payments"),
            client,
        })
    }
}

/// It may run more than once. The provider pays once, since the key is the same each time.
pub async fn pay(command: Pay, cx: &Context, provider: &Provider) -> Result<Answer<String>> {
    let payment = Payment {
        key: cx.idempotency_key().into(),
        order: command.order,
        cents: command.cents,
    };
    provider
        .client
        .post(&provider.url)
        .json(&payment)
        .send()
        .await?
        .error_for_status()?;
    Ok(Answer::Deferred)
}

/// Returns false if the notice is a repeat.
pub async fn on_notice(conn: &mut PgConnection, notice: Notice) -> Result<bool, Error> {
    match notice.reference {
        Some(reference) => outbox_lib::reply_async(conn, &notice.key, &reference).await,
        None => outbox_lib::refuse_async(conn, &notice.key, "the provider declined it").await,
    }
}
