//! Tells a person: in the log at once, and through the webhook in groups.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use outbox_lib::{row, sql};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{task, time::Instant};
use ureq::{Agent, http::Uri, tls};

use crate::daemon::{Retry, Term};

const POLL: Duration = Duration::from_millis(500);
/// While alerts keep coming, the gap between posts doubles from the first of these to the second.
const GAPS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
const LINES: usize = 10;

#[derive(Clone)]
pub struct Webhook {
    url: Uri,
    agent: Agent,
}

impl Webhook {
    pub fn new(url: &str) -> Result<Self> {
        let url = url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let url = url.ok_or_else(|| anyhow!("OUTBOX_ALERT_URL is not a URL: write it as https://host/path"))?;
        let tls = tls::TlsConfig::builder().root_certs(tls::RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder()
            .timeout_global(Some(Duration::from_secs(10)))
            .max_redirects(0)
            .http_status_as_error(false)
            .tls_config(tls);
        Ok(Self { url, agent: config.build().into() })
    }

    async fn post(&self, body: Value) -> Result<()> {
        let Self { url, agent } = self.clone();
        let post = move || {
            agent.post(url).content_type("application/json").send(body.to_string()).map(|response| response.status())
        };
        let status = task::spawn_blocking(post).await?.map_err(|error| match error {
            // The URL is a secret, and these quote it.
            ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_) => anyhow!("OUTBOX_ALERT_URL cannot be used"),
            error => anyhow!("the alert webhook failed: {error}"),
        })?;
        ensure!(status.is_success(), "the alert webhook answered {status}");
        Ok(())
    }
}

row! {
    /// Alerts with one reason and one name.
    #[derive(Serialize)]
    struct Group {
        reason: String,
        name: String,
        count: i64,
        /// One of the sagas concerned.
        saga_id: Option<String>,
    }
}

impl Group {
    fn sentence(&self) -> String {
        // Chat tools act on some characters, and names are the users' text.
        let plain = |c: char| if c.is_alphanumeric() || "_-.:() ".contains(c) { c } else { '?' };
        let name = String::from_iter(self.name.chars().take(200).map(plain));
        let saga = format!("outbox-relay saga show {}", self.saga_id.as_deref().unwrap_or("ID"));
        let (what, advice) = match self.reason.as_str() {
            "saga_stuck" => ("stuck saga(s)", saga.as_str()),
            "saga_delayed" => {
                ("saga(s) held up for over 5 minutes by an unsent command or an unread reply", saga.as_str())
            }
            "saga_contradicted" => ("saga(s) got a reply that contradicts what a person resolved", saga.as_str()),
            "unserved_plan" => {
                ("plan(s) with unfinished sagas and no live worker", "start a worker that registers that version")
            }
            "broker_unreachable" => {
                return "broker_unreachable: the relay cannot reach RabbitMQ. Next: outbox-relay status".into();
            }
            "old_lock" => {
                return "old_lock: a saga has held a lock for over 15 minutes. Next: outbox-relay lock list".into();
            }
            "recovered" => return format!("recovered: `{name}` is over."),
            "late_success" => {
                ("step(s) succeeded after being undone or refused", "check that the effect has been reversed")
            }
            _ => ("dead letter(s)", "outbox-relay dead list"),
        };
        format!("{}: {} {what}, `{name}`. Next: {advice}", self.reason, self.count)
    }
}

pub async fn run(term: &Term) -> Result<()> {
    let (mut gap, mut next_post) = (GAPS.0, Instant::now());
    let mut retry = Retry::new("alerts");
    // The last relay may have left alerts unposted.
    let mut owed = true;
    loop {
        owed |= log(term).await?;
        if owed && Instant::now() >= next_post {
            if next_post.elapsed() > gap {
                gap = GAPS.0;
            }
            match post(term).await {
                Ok(false) => owed = false,
                Ok(true) => (next_post, gap) = (Instant::now() + gap, GAPS.1.min(gap * 2)),
                Err(error) => next_post = Instant::now() + 3 * retry.after(&error),
            }
        }
        if !term.rest(POLL).await {
            return Ok(());
        }
    }
}

/// Returns whether there were new alerts.
async fn log(term: &Term) -> Result<bool> {
    let take = "WITH new AS (
            UPDATE outbox.alert SET logged = true
            WHERE id = ANY (ARRAY(SELECT id FROM outbox.alert WHERE NOT logged ORDER BY id LIMIT 20000)) RETURNING *)
        SELECT reason, name, count(*), min(saga_id::text) FROM new GROUP BY 1, 2 ORDER BY 3 DESC";
    let groups: Vec<Group> = term.chores.call(|conn| sql::all(conn, take, &[])).await?;
    for line in lines(&groups) {
        tracing::error!("ALERT {line}");
    }
    Ok(!groups.is_empty())
}

/// Returns whether there was anything to post.
async fn post(term: &Term) -> Result<bool> {
    let (ids, groups): (Vec<i64>, Vec<Group>) = term
        .chores
        .call(|conn| {
            let ids = sql::all(conn, "SELECT id FROM outbox.alert WHERE logged ORDER BY id LIMIT 100000", &[])?;
            let group = "SELECT reason, name, count(*), min(saga_id::text) FROM outbox.alert WHERE id = ANY ($1) GROUP BY 1, 2 ORDER BY 3 DESC";
            let groups = sql::all(conn, group, &[&ids])?;
            Ok((ids, groups))
        })
        .await?;
    if ids.is_empty() {
        return Ok(false);
    }
    if let Some(webhook) = &term.relay.webhook {
        let service = &term.relay.broker.topology.service;
        let text = format!("outbox-relay of {service}:\n{}", lines(&groups).join("\n"));
        webhook
            .post(json!({"text": text, "mrkdwn": false, "service": service, "alerts": groups[..groups.len().min(100)]}))
            .await?;
    }
    term.chores.call(move |conn| sql::run(conn, "DELETE FROM outbox.alert WHERE id = ANY ($1)", &[&ids])).await?;
    Ok(true)
}

fn lines(groups: &[Group]) -> Vec<String> {
    let (shown, rest) = groups.split_at(groups.len().min(LINES));
    let reasons = Vec::from_iter(std::collections::BTreeSet::from_iter(rest.iter().map(|group| group.reason.as_str())));
    let more = format!("and {} more: {}", rest.iter().map(|group| group.count).sum::<i64>(), reasons.join(", "));
    shown.iter().map(Group::sentence).chain((!rest.is_empty()).then_some(more)).collect()
}
