//! An alert's words, in the log and for the webhook.

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::Result;
use outbox_core::row;
use serde::Serialize;
use serde_json::json;

use crate::{advice, observe::Metrics, webhook::Webhook};

const LINES: usize = 10;
const LONGEST_NAME: usize = 200;
const LONGEST_DETAIL: usize = 400;

row! {
    /// Alerts with one reason and one name.
    #[derive(Serialize)]
    pub struct Group {
        reason: String,
        name: String,
        count: i64,
        /// One of the sagas concerned.
        saga_id: Option<String>,
        detail: Option<String>,
    }
}

impl Group {
    pub fn one(reason: &str, name: &str, detail: Option<&str>) -> Self {
        Self {
            reason: reason.into(),
            name: name.into(),
            count: 1,
            saga_id: None,
            detail: detail.map(Into::into),
        }
    }

    fn sentence(&self) -> String {
        let name = inert(&self.name, LONGEST_NAME);
        if self.reason == "recovered" {
            return format!("recovered: `{name}` is over.");
        }
        let (what, next) = advice::about(&self.reason);
        let mut sentence = format!("{}: {what}", self.reason);
        match &self.detail {
            _ if name.is_empty() => {}
            Some(_) => sentence += &format!(": `{name}`"),
            None => sentence += &format!(": {} × `{name}`", self.count),
        }
        if let Some(detail) = &self.detail {
            sentence += &format!(": `{}`", inert(detail, LONGEST_DETAIL));
        }
        let next = next.replace("ID", self.saga_id.as_deref().unwrap_or("ID"));
        format!("{sentence}. Next: {next}")
    }
}

/// Users' text that can neither ping nor link in a chat tool. It goes in a code span, which it
/// cannot end.
fn inert(text: &str, longest: usize) -> String {
    let is_harmless = |c: char| c.is_alphanumeric() || "_-.,:;()'\"= ".contains(c);
    text.chars()
        .take(longest)
        .map(|c| if is_harmless(c) { c } else { '?' })
        .collect()
}

fn lines(groups: &[Group]) -> Vec<String> {
    let (shown, rest) = groups.split_at(groups.len().min(LINES));
    let reasons = BTreeSet::from_iter(rest.iter().map(|group| group.reason.as_str()));
    let more = format!(
        "and {} more: {}",
        rest.iter().map(|group| group.count).sum::<i64>(),
        Vec::from_iter(reasons).join(", ")
    );
    shown
        .iter()
        .map(Group::sentence)
        .chain((!rest.is_empty()).then_some(more))
        .collect()
}

/// Where alerts go.
pub struct Alerter {
    pub webhook: Option<Webhook>,
    pub metrics: Metrics,
    /// Until the database has answered, this is only what the settings say.
    pub service: RefCell<Option<String>>,
}

impl Alerter {
    /// Logs and counts them.
    pub fn log(&self, groups: &[Group]) {
        for group in groups {
            let label = [("reason", group.reason.clone())];
            let counter = self.metrics.alerts.get_or_create(&label);
            counter.inc_by(group.count.unsigned_abs());
        }
        for line in lines(groups) {
            tracing::error!("ALERT {line}");
        }
    }

    /// Posts them, if there is a webhook.
    pub async fn post(&self, mut groups: Vec<Group>) -> Result<()> {
        let Some(webhook) = &self.webhook else {
            return Ok(());
        };
        for group in &mut groups {
            group.name = inert(&group.name, LONGEST_NAME);
            group.detail = group.detail.take().map(|text| inert(&text, LONGEST_DETAIL));
        }
        let service = self.service.borrow().clone();
        let whose = inert(
            service.as_deref().unwrap_or("an unnamed service"),
            LONGEST_NAME,
        );
        let text = format!("outbox-relay of {whose}:\n{}", lines(&groups).join("\n"));
        webhook
            .post(json!({
                "text": text,
                "unfurl_links": false,
                "service": service,
                "alerts": groups[..groups.len().min(100)],
            }))
            .await
    }
}
