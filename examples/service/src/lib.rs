//! The start-up and shutdown that the example services share.

use std::{env, time::Duration};

use anyhow::{Context, Result};
use axum::{Router, http::StatusCode};
use diesel::{connection::SimpleConnection, r2d2::ConnectionManager};
use outbox_lib::{Error, Pool, Worker};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

/// Opens a pool on `DATABASE_URL`.
pub fn pool() -> Result<Pool> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let url = env::var("DATABASE_URL").context("DATABASE_URL is not set")?;
    Ok(Pool::builder()
        .max_size(10)
        .min_idle(Some(2))
        .build(ConnectionManager::new(url))?)
}

/// Makes the service's tables, one process at a time.
pub fn make_tables(pool: &Pool, tables: &str) -> Result<()> {
    Ok(pool
        .get()?
        .batch_execute(&format!("SELECT pg_advisory_xact_lock(1); {tables}"))?)
}

/// A duration from the environment, such as `2s`.
pub fn duration(name: &str, default: &str) -> Result<Duration> {
    let text = env::var(name).unwrap_or(default.into());
    humantime::parse_duration(text.trim())
        .with_context(|| format!("cannot read {name}: write it as in 2s"))
}

/// Runs the worker, and serves `routes` on the address if there are any, until SIGTERM or Ctrl-C.
///
/// Fails if the worker stops by itself, which it does when a newer schema no longer serves it.
#[tokio::main(flavor = "current_thread")]
pub async fn run(worker: Worker, http: Option<(String, Router)>) -> Result<()> {
    let shutdown = termination()?;
    let serve = async {
        let Some((address, routes)) = http else {
            return Ok(());
        };
        let listener = TcpListener::bind(&address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        anyhow::Ok(
            axum::serve(listener, routes)
                .with_graceful_shutdown(termination()?)
                .await?,
        )
    };
    // The relay beside this service makes the outbox schema, and may start a moment later.
    let work = async { Ok(worker.wait_for_schema().run_until(shutdown).await?) };
    tokio::try_join!(serve, work).map(drop)
}

fn termination() -> Result<impl Future<Output = ()> + use<>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () }
    })
}

/// An HTTP error.
pub type Problem = (StatusCode, String);

/// Runs database work off the async threads, since diesel blocks.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Problem> {
    match tokio::task::spawn_blocking(work).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(Error::NotFound | Error::SagaNotFound { .. })) => {
            Err((StatusCode::NOT_FOUND, "not found\n".into()))
        }
        Ok(Err(error @ Error::KeyTaken { .. })) => {
            Err((StatusCode::CONFLICT, format!("{error}\n")))
        }
        Ok(Err(Error::Invalid(problem))) => Err((StatusCode::UNPROCESSABLE_ENTITY, problem + "\n")),
        Ok(Err(error)) => {
            tracing::warn!(%error, "a request failed");
            Err((StatusCode::SERVICE_UNAVAILABLE, "try again\n".into()))
        }
        Err(_) => Err((
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request failed\n".into(),
        )),
    }
}
