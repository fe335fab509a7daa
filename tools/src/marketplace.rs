//! Runs the marketplace example's programs, and talks to its orders service.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    http,
    process::{free_port, program},
    wait_for,
};

/// What each wallet but that of customer 0 starts with, in cents. It is also the stock of all but
/// the piano.
pub const START: i64 = 10_000_000;

/// A cart has each line's sku and quantity.
pub fn order(id: i64, customer: i64, cart: &[(&str, i32)], card: Option<&str>) -> Value {
    let lines = cart
        .iter()
        .map(|(sku, quantity)| json!({"sku": sku, "quantity": quantity}));
    json!({"id": id, "customer": customer, "lines": Value::from_iter(lines), "card": card})
}

pub struct Marketplace {
    orders: String,
    provider: String,
    step_timeout: String,
    review_timeout: String,
}

impl Marketplace {
    pub fn new(step_timeout: &str, review_timeout: &str) -> Self {
        let [orders, provider] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        Self {
            orders,
            provider,
            step_timeout: step_timeout.into(),
            review_timeout: review_timeout.into(),
        }
    }

    /// `name` is `orders`, `warehouse` or `provider`. The caller sets `DATABASE_URL`.
    pub fn command(&self, name: &str) -> Command {
        let mut command = program(&format!("marketplace-{name}"));
        command
            .env("ORDERS_HTTP", &self.orders)
            .env("PROVIDER_HTTP", &self.provider);
        command.env("ORDERS_STEP_TIMEOUT", &self.step_timeout);
        command.env("ORDERS_REVIEW_TIMEOUT", &self.review_timeout);
        command
    }

    /// The status is 0 if there was no answer.
    pub fn request(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        http::request(method, &format!("http://{}{path}", self.orders), body).unwrap_or_default()
    }

    /// The status, and how the order stands.
    pub fn place(&self, order: &Value) -> (u16, Value) {
        let path = format!("/orders?request_id=request-{}", order["id"]);
        let (status, body) = self.request("POST", &path, &order.to_string());
        (status, serde_json::from_str(&body).unwrap_or_default())
    }

    /// Waits until the order is no longer pending and, if it is approved, has its tracking number.
    #[track_caller]
    pub fn wait_for(&self, id: i64) -> Value {
        wait_for(&format!("order {id} to end"), || {
            let order: Value =
                serde_json::from_str(&self.request("GET", &format!("/orders/{id}"), "").1).ok()?;
            let is_shipped = order["status"] == "approved" && order["tracking"].is_string();
            (is_shipped || order["status"] == "rejected").then_some(order)
        })
    }
}
