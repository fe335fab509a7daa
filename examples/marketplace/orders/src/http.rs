//! The HTTP API.

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use marketplace_common::payments::Notice;
use outbox_lib::{Error, Health, Saga};
use sqlx::PgPool;

use crate::{
    checkout::{self, Checkout},
    orders::{self, Order, Standing},
    payments,
};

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
        .route("/webhook", post(webhook))
        .route("/readyz", get(ready))
        .with_state(api)
}

/// Answers 201 for a new order, and 200 for a repeat.
async fn place(State(api): State<Api>, Json(order): Json<Order>) -> Result<StatusCode, Problem> {
    if order.cents <= 0 || order.sku.len() > 100 || order.sku.contains('\0') {
        return Err(Error::Invalid(
            "an order has cents above 0, and a sku of up to 100 bytes".into(),
        )
        .into());
    }
    let is_new = checkout::place(&mut *api.pool.acquire().await?, &api.checkout, order).await?;
    Ok(if is_new {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    })
}

/// Gives the order's saga a moment to end.
async fn look(State(api): State<Api>, Path(id): Path<i64>) -> Result<Json<Standing>, Problem> {
    match api
        .checkout
        .wait_async(&api.pool, id, Duration::from_secs(1))
        .await
    {
        // The order outlasts its saga.
        Ok(_) | Err(Error::SagaNotFound { .. }) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(Json(
        orders::standing(&mut *api.pool.acquire().await?, id).await?,
    ))
}

/// Answers 409 once the seller is being paid.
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
