//! The log of the `outbox-relay` program.

use std::io::{self, IsTerminal};

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

#[derive(Args)]
pub struct Logging {
    /// off, error, warn, info, debug or trace
    #[arg(long, env = "OUTBOX_LOG", default_value = "info", value_name = "LEVEL")]
    pub log: LevelFilter,
    #[arg(
        long,
        env = "OUTBOX_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        value_name = "FORMAT"
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(logging: &Logging) {
    // Other crates stay silent at every level: their traces hold passwords and payloads.
    let ours = Targets::new()
        .with_targets(["outbox_relay", "outbox_core"].map(|target| (target, logging.log)));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false);
    let lines = match logging.log_format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}
