//! Charges a card through a provider, whose webhook gives the answer.

use std::time::Duration;

use anyhow::Result;
use marketplace_common::payments::{Notice, Payment, Refund};
use outbox_lib::{Answer, Context, Error};
use serde::Serialize;
use sqlx::PgConnection;

use crate::checkout::Checkout;

pub struct Provider {
    address: String,
    client: reqwest::Client,
}

impl Provider {
    pub fn at(address: &str) -> Result<Self> {
        let client = reqwest::Client::builder()
            .timeout(Duration::from_secs(3))
            .no_proxy()
            .build()?;
        let address = address.into();
        Ok(Self { address, client })
    }

    async fn post(&self, path: &str, body: &impl Serialize) -> Result<()> {
        let request = self.client.post(format!("http://{}/{path}", self.address));
        request.json(body).send().await?.error_for_status()?;
        Ok(())
    }
}

/// It may run more than once. The provider charges once, since the key is the same each time.
///
/// The answer is the provider's reference.
pub async fn charge(
    checkout: &Checkout,
    cx: &Context,
    provider: &Provider,
) -> Result<Answer<String>> {
    let payment = Payment {
        key: cx.idempotency_key().into(),
        order: checkout.order.id,
        card: checkout.order.card.clone().unwrap_or_default(),
        cents: checkout.cents,
    };
    provider.post("payments", &payment).await?;
    Ok(Answer::Deferred)
}

/// It also runs if the charge was only tried, so it names that by its key, and not by its
/// reference.
pub async fn refund(_: &Checkout, cx: &Context, provider: &Provider) -> Result<()> {
    let key = cx.undone_key().unwrap_or_default();
    provider.post("refunds", &Refund { key }).await
}

/// Returns false if the notice is a repeat.
pub async fn on_notice(conn: &mut PgConnection, notice: Notice) -> Result<bool, Error> {
    match notice.reference {
        Some(reference) => outbox_lib::reply_async(conn, &notice.key, &reference).await,
        None => outbox_lib::refuse_async(conn, &notice.key, "the provider declined it").await,
    }
}
