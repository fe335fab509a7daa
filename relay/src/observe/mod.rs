//! `/healthz`, `/readyz` and `/metrics`.

mod metrics;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
pub use metrics::Metrics;
use metrics::Reading;
use tokio::{
    net::TcpListener,
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use crate::{
    admin::status,
    database::{Address, Database},
    failures::Failures,
    health::Health,
};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:9187";
/// However many scrape, the database is asked no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub struct Observed {
    pub health: Health,
    pub metrics: Metrics,
    pub failures: Failures,
    /// Set once the schema is ready.
    pub service: OnceLock<String>,
    database: Database,
    last_status: Mutex<Option<(Instant, Option<Reading>)>>,
}

/// Serves in the background: on `listen`, or else on the default address if that is wanted.
pub async fn serve(
    listen: Option<&str>,
    by_default: bool,
    database: &Address,
) -> Result<Arc<Observed>> {
    let observed = Arc::new(Observed {
        health: Health::default(),
        metrics: Metrics::new(),
        failures: Failures::default(),
        service: OnceLock::new(),
        database: Database::with_deadline(database, Duration::from_secs(4)),
        last_status: Mutex::default(),
    });
    let routes = Router::new()
        .route("/healthz", get(healthy))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    let routes = routes.with_state(observed.clone());
    let chosen = match listen {
        Some(address) => Some(TcpListener::bind(address).await.with_context(|| {
            format!(
                "cannot listen on OUTBOX_HTTP, {address:?}: write it as host:port, with a free port"
            )
        })?),
        None if by_default => None,
        None => return Ok(observed),
    };
    tokio::spawn(async move {
        let listener = match chosen {
            Some(listener) => listener,
            None => default_listener().await,
        };
        tracing::info!(
            address = listener
                .local_addr()
                .ok()
                .map(|address| address.to_string())
                .unwrap_or_default(),
            "serving probes and metrics"
        );
        axum::serve(listener, routes).await
    });
    Ok(observed)
}

/// A second relay on the host runs all the same, and takes the port when it is free.
async fn default_listener() -> TcpListener {
    let mut warned = false;
    loop {
        match TcpListener::bind(DEFAULT_ADDRESS).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut warned, true) => {
                tracing::warn!(
                    %error,
                    "{DEFAULT_ADDRESS} is taken, so this relay has no probes or metrics yet: \
                     set OUTBOX_HTTP"
                );
            }
            Err(_) => sleep(Duration::from_secs(2)).await,
        }
    }
}

async fn healthy(State(observed): State<Arc<Observed>>) -> (StatusCode, String) {
    match observed.health.wedged().as_slice() {
        [] => (StatusCode::OK, "ok\n".into()),
        wedged => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("wedged: {}\n", wedged.join(", ")),
        ),
    }
}

/// An unready sidecar takes its service out of rotation, so only the start counts.
async fn ready(State(observed): State<Arc<Observed>>) -> (StatusCode, &'static str) {
    match observed.service.get() {
        Some(_) => (StatusCode::OK, "ok\n"),
        None => (
            StatusCode::SERVICE_UNAVAILABLE,
            "waiting for the database and its schema\n",
        ),
    }
}

async fn scrape(State(observed): State<Arc<Observed>>) -> Result<impl IntoResponse, StatusCode> {
    let mut last = observed.last_status.lock().await;
    if last.as_ref().is_none_or(|(at, _)| at.elapsed() > FRESH_FOR) {
        let status = timeout(
            Duration::from_secs(5),
            observed.database.call_as_it_is(|conn, _| {
                Ok(Reading {
                    troubles: status::troubles(conn)?,
                    status: status::status(conn)?,
                })
            }),
        )
        .await;
        *last = Some((Instant::now(), status.ok().and_then(Result::ok)));
    }
    let page = observed.metrics.render(
        observed.service.get().map(String::as_str),
        last.as_ref().and_then(|(_, reading)| reading.as_ref()),
        &observed.failures.list(),
    );
    Ok((
        [(
            CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        page.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?,
    ))
}
