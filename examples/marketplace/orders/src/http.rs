//! The HTTP API.

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use marketplace_common::payments::Notice;
use outbox_lib::{Error, Health, Saga};
use serde::Deserialize;
use sqlx::PgPool;

use crate::{
    checkout::{self, Approved, Checkout, Rejected},
    emails,
    orders::{self, Order, Standing},
    payments,
};

/// How long a request waits for its order's result.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Api {
    pub pool: PgPool,
    pub checkout: Saga<Checkout>,
    pub worker: Health,
}

pub fn routes(api: Api) -> Router {
    Router::new()
        .route("/orders", post(place))
        .route("/orders/{id}", get(look).delete(cancel))
        .route("/orders/{id}/approval", post(approve))
        .route("/orders/{id}/rejection", post(reject))
        .route("/webhook", post(webhook))
        .route("/readyz", get(ready))
        .with_state(api)
}

type Outcome = Result<(StatusCode, Json<Standing>), Problem>;

#[derive(Deserialize)]
struct Origin {
    request_id: Option<String>,
}

/// Answers as `look` does. A repeat is fine.
async fn place(
    State(api): State<Api>,
    Query(origin): Query<Origin>,
    Json(order): Json<Order>,
) -> Outcome {
    order.check()?;
    let id = order.id;
    let mut tx = api.pool.begin().await?;
    if let Some(request_id) = &origin.request_id {
        outbox_lib::set_context_async(&mut tx, emails::REQUEST_ID, request_id).await?;
    }
    checkout::place(&mut tx, &api.checkout, order).await?;
    tx.commit().await?;
    look(State(api), Path(id)).await
}

/// Answers 200 with the result if that is known within 2 s, and otherwise 202.
async fn look(State(api): State<Api>, Path(id): Path<i64>) -> Outcome {
    match api.checkout.wait_async(&api.pool, id, PATIENCE).await {
        // The order outlasts its saga.
        Ok(_) | Err(Error::SagaNotFound { .. }) => {}
        Err(error) => return Err(error.into()),
    }
    let standing = orders::standing(&mut *api.pool.acquire().await?, id).await?;
    let status = match standing.status.as_str() {
        "pending" => StatusCode::ACCEPTED,
        _ => StatusCode::OK,
    };
    Ok((status, Json(standing)))
}

/// Answers 409 if it comes too late, or after a rejection.
async fn approve(State(api): State<Api>, Path(id): Path<i64>) -> Result<StatusCode, Problem> {
    let conn = &mut api.pool.acquire().await?;
    api.checkout.signal_async(conn, id, &Approved).await?;
    Ok(StatusCode::ACCEPTED)
}

async fn reject(State(api): State<Api>, Path(id): Path<i64>) -> Result<StatusCode, Problem> {
    let conn = &mut api.pool.acquire().await?;
    api.checkout.signal_async(conn, id, &Rejected).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Answers 409 once the order is being shipped.
async fn cancel(State(api): State<Api>, Path(id): Path<i64>) -> Result<StatusCode, Problem> {
    api.checkout
        .cancel_async(&mut api.pool.acquire().await?, id)
        .await?;
    Ok(StatusCode::ACCEPTED)
}

/// A real service would first check the provider's signature.
async fn webhook(State(api): State<Api>, Json(notice): Json<Notice>) -> Result<(), Problem> {
    payments::on_notice(&mut *api.pool.acquire().await?, notice).await?;
    Ok(())
}

async fn ready(State(api): State<Api>) -> (StatusCode, String) {
    match api.worker.check() {
        Ok(()) => (StatusCode::OK, "ok".into()),
        Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem.to_string()),
    }
}

struct Problem(Error);

impl<E: Into<Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = match &self.0 {
            Error::NotFound | Error::SagaNotFound { .. } => StatusCode::NOT_FOUND,
            Error::KeyTaken { .. } | Error::NotAllowed { .. } => StatusCode::CONFLICT,
            Error::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            error => {
                tracing::warn!(%error, "a request failed");
                return (StatusCode::SERVICE_UNAVAILABLE, "try again").into_response();
            }
        };
        (status, self.0.to_string()).into_response()
    }
}
