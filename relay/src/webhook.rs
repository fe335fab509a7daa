//! The webhook that gets alerts.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::task;

use crate::http;

pub struct Webhook(String);

impl Webhook {
    pub fn new(url: &str) -> Result<Self> {
        let url = url::Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        Ok(Self(
            url.context("OUTBOX_ALERT_URL is not a URL: write it as https://host/path")?
                .into(),
        ))
    }

    pub async fn post(&self, body: Value) -> Result<()> {
        let url = self.0.clone();
        let (status, _) = task::spawn_blocking(move || http::post_json(&url, &body.to_string()))
            .await?
            .context("the alert webhook failed")?;
        ensure!(
            (200..300).contains(&status),
            "the alert webhook answered {status}"
        );
        Ok(())
    }
}
