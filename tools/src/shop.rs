//! Runs the shop example's orchestrator, and talks to it.

use serde_json::{Value, json};

use crate::{
    Sandbox, http,
    process::{Process, free_port},
    wait_for, wait_until,
};

pub struct Orders {
    pub address: String,
    pub timeout: String,
}

impl Orders {
    pub fn new(step_timeout: &str) -> Self {
        Self {
            address: format!("127.0.0.1:{}", free_port()),
            timeout: step_timeout.into(),
        }
    }

    pub fn spawn(&self, sandbox: &Sandbox) -> Process {
        sandbox.start(
            "shop-orders",
            &[
                ("SHOP_HTTP", &self.address),
                ("SHOP_STEP_TIMEOUT", &self.timeout),
            ],
        )
    }

    pub fn start(&self, sandbox: &Sandbox) -> Process {
        let process = self.spawn(sandbox);
        wait_until("shop-orders to listen", || {
            std::net::TcpStream::connect(&self.address).is_ok()
        });
        process
    }

    /// Returns the HTTP status, or 0 if there was no answer.
    pub fn post(&self, id: i64, customer: i64, sku: &str, cents: i64) -> u16 {
        let order = json!({"id": id, "customer": customer, "sku": sku, "cents": cents});
        http::request(
            "POST",
            &format!("http://{}/orders", self.address),
            &order.to_string(),
        )
        .map_or(0, |(status, _)| status)
    }

    pub fn get(&self, id: i64) -> (u16, Value) {
        let (status, body) =
            http::request("GET", &format!("http://{}/orders/{id}", self.address), "")
                .expect("shop-orders to answer");
        (status, serde_json::from_str(&body).unwrap_or_default())
    }

    #[track_caller]
    pub fn wait_for(&self, id: i64, state: &str) -> Value {
        wait_for(&format!("order {id} to be {state}"), || {
            Some(self.get(id).1).filter(|order| order["state"] == state)
        })
    }
}
