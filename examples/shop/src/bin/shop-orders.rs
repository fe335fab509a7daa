use std::{env, time::Duration};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use outbox_lib::{Pool, Saga, Worker};
use serde_json::{Value, json};
use service::{Problem, blocking};
use shop::orders::{self, Order};

type App = State<(Pool, Saga<Order>)>;

fn main() -> anyhow::Result<()> {
    let saga = orders::place_order(service::duration("SHOP_STEP_TIMEOUT", "30min")?);
    let pool = service::pool()?;
    service::make_tables(&pool, orders::TABLES)?;
    let routes = Router::new()
        .route("/orders", post(place))
        .route("/orders/{id}", get(look))
        .with_state((pool.clone(), saga.clone()));
    let address = env::var("SHOP_HTTP").unwrap_or("127.0.0.1:8080".into());
    service::run(Worker::new(pool).saga(&saga), Some((address, routes)))
}

async fn place(State((pool, saga)): App, body: axum::body::Bytes) -> Result<StatusCode, Problem> {
    let Json(order) = Json::<Order>::from_bytes(&body)
        .map_err(|problem| (problem.status(), problem.body_text() + "\n"))?;
    blocking(move || orders::accept(&mut *pool.get()?, &saga, &order)).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Gives the saga a moment to end: 200 with its result, or else 202.
async fn look(
    State((pool, saga)): App,
    Path(id): Path<i64>,
) -> Result<(StatusCode, Json<Value>), Problem> {
    let found = blocking(move || saga.wait(&pool, id, Duration::from_millis(500))).await?;
    let status = if found.state.is_finished() {
        StatusCode::OK
    } else {
        StatusCode::ACCEPTED
    };
    let why = found.why.map(|why| why.to_string());
    Ok((
        status,
        Json(json!({
            "id": id,
            "state": found.state,
            "step": found.step,
            "receipt": found.data.receipt,
            "why": why,
        })),
    ))
}
