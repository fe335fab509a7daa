//! Settings, logging and shutdown, as any service has them.

use std::env;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Starts logging, and returns a token that SIGTERM or Ctrl-C cancels.
pub fn start() -> Result<CancellationToken> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let shutdown = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move {
            signal.recv().await;
            shutdown.cancel();
        });
    }
    Ok(shutdown)
}

pub fn database_url() -> Result<String> {
    env::var("DATABASE_URL").context("DATABASE_URL is not set")
}

pub fn orders_address() -> String {
    env::var("ORDERS_HTTP").unwrap_or("127.0.0.1:8081".into())
}

pub fn provider_address() -> String {
    env::var("PROVIDER_HTTP").unwrap_or("127.0.0.1:8082".into())
}
