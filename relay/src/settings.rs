//! Every setting, as a flag and an environment variable.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use clap::{Args, ValueEnum, builder::BoolishValueParser, value_parser};

use crate::webhook::Webhook;

/// How the relay uses the broker.
#[derive(Args, Clone)]
#[command(next_help_heading = "Broker")]
pub struct Layout {
    /// Whether to declare exchanges, queues and bindings, or use what is there
    #[arg(
        long,
        env = "OUTBOX_TOPOLOGY",
        default_value = "declare",
        ignore_case = true
    )]
    pub topology: Topology,
    /// Deliver through PostgreSQL alone, to the services in this database
    #[arg(long, env = "OUTBOX_NO_BROKER", value_parser = BoolishValueParser::new())]
    pub no_broker: bool,
    /// Only publish: consume nothing, and use no outbox.* object
    #[arg(long, env = "OUTBOX_PUBLISH_ONLY", value_parser = BoolishValueParser::new())]
    pub publish_only: bool,
    /// Consume this queue, which exists already, in place of `outbox.<service>`
    #[arg(
        long,
        env = "OUTBOX_QUEUE",
        value_name = "NAME",
        conflicts_with = "publish_only"
    )]
    queue: Option<String>,
}

impl Layout {
    /// Whether the relay consumes a queue on the broker.
    pub fn consumes(&self) -> bool {
        !self.publish_only && !self.no_broker
    }

    pub fn queue(&self) -> Option<&str> {
        given(&self.queue)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Topology {
    Declare,
    Existing,
}

#[derive(Args)]
#[group(skip)]
pub struct Run {
    /// Tries before a message is a dead letter
    #[arg(
        long,
        env = "OUTBOX_MAX_ATTEMPTS",
        default_value = "10",
        value_parser = value_parser!(i32).range(1..),
        value_name = "N",
    )]
    pub max_attempts: i32,
    /// The first retry delay; it doubles, with jitter, up to 5 min
    #[arg(
        long,
        env = "OUTBOX_RETRY_BASE",
        default_value = "1s",
        value_parser = duration,
        value_name = "TIME",
    )]
    pub retry_base: Duration,
    /// The largest payload that enqueue accepts; keep it within the broker's limit
    #[arg(
        long,
        env = "OUTBOX_MAX_PAYLOAD",
        default_value = "16 MiB",
        value_parser = payload_limit,
        value_name = "SIZE",
    )]
    pub max_payload: i32,
    /// How many messages may wait in the inbox before the rest stay in the broker's queue
    #[arg(
        long,
        env = "OUTBOX_MAX_INBOX",
        default_value = "1000000",
        value_parser = value_parser!(u64).range(1..),
        value_name = "N",
    )]
    pub max_inbox: u64,
    /// A webhook that gets alerts as JSON
    #[arg(
        long,
        env = "OUTBOX_ALERT_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    alert_url: Option<String>,
    /// A file that holds OUTBOX_ALERT_URL
    #[arg(long, env = "OUTBOX_ALERT_URL_FILE", value_name = "PATH")]
    alert_url_file: Option<PathBuf>,
    /// Stop if the schema is behind, in place of migrating it
    #[arg(long, env = "OUTBOX_NO_MIGRATE", value_parser = BoolishValueParser::new())]
    pub no_migrate: bool,
    /// How long a message may wait, in either direction, before that raises an alert
    #[arg(
        long,
        env = "OUTBOX_ALERT_AGE",
        default_value = "5min",
        value_parser = duration,
        value_name = "TIME",
    )]
    pub alert_age: Duration,
    /// Where to serve /healthz, /readyz and /metrics [default: 127.0.0.1:9187]
    #[arg(long, env = "OUTBOX_HTTP", value_name = "ADDRESS")]
    pub http: Option<String>,
    #[command(flatten)]
    pub layout: Layout,
    #[command(flatten)]
    pub keep: Keep,
}

impl Run {
    pub fn webhook(&self) -> Result<Option<Webhook>> {
        secret("OUTBOX_ALERT_URL", &self.alert_url, &self.alert_url_file)?
            .map(|url| Webhook::new(&url))
            .transpose()
    }
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Retention")]
pub struct Keep {
    /// How long received ids are kept, to tell duplicates
    #[arg(
        long,
        env = "OUTBOX_KEEP_IDS",
        default_value = "7d",
        value_parser = duration,
        value_name = "TIME",
    )]
    pub keep_ids: Duration,
    /// How long a participant remembers a saga's step; longer than any saga lasts
    #[arg(
        long,
        env = "OUTBOX_KEEP_STEPS",
        default_value = "90d",
        value_parser = duration,
        value_name = "TIME",
    )]
    pub keep_steps: Duration,
    /// How long a finished saga, its history and its key are kept
    #[arg(
        long,
        env = "OUTBOX_KEEP_SAGAS",
        default_value = "30d",
        value_parser = duration,
        value_name = "TIME",
    )]
    pub keep_sagas: Duration,
}

/// A variable that is set to nothing counts as unset.
pub fn given(value: &Option<String>) -> Option<&str> {
    value
        .as_deref()
        .map(str::trim)
        .filter(|value| !value.is_empty())
}

pub fn secret(
    name: &str,
    value: &Option<String>,
    file: &Option<PathBuf>,
) -> Result<Option<String>> {
    match (given(value), file) {
        (Some(_), Some(_)) => bail!("both {name} and {name}_FILE are set: unset one"),
        (None, Some(path)) => {
            // The path is not shown: it is too easy to put the secret itself there.
            let text = fs::read_to_string(path)
                .with_context(|| format!("cannot read the file that {name}_FILE names"))?;
            let text = Some(text.trim_start_matches('\u{feff}').to_owned());
            Ok(Some(
                given(&text)
                    .with_context(|| format!("the file that {name}_FILE names is empty"))?
                    .into(),
            ))
        }
        (value, None) => Ok(value.map(Into::into)),
    }
}

pub fn duration(text: &str) -> Result<Duration> {
    match humantime::parse_duration(text.trim()) {
        Ok(Duration::ZERO) => bail!("it must be above zero"),
        Ok(duration) => Ok(duration),
        Err(error) => bail!("{error}; write it as in 500ms, 30s, 5min or 7d"),
    }
}

fn payload_limit(text: &str) -> Result<i32> {
    match text
        .trim()
        .parse::<ByteSize>()
        .map(|size| i32::try_from(size.as_u64()))
    {
        Ok(Ok(bytes @ 1024..=536_870_912)) => Ok(bytes),
        _ => bail!("expected a size from 1 KiB to 512 MiB, such as 16MiB"),
    }
}
