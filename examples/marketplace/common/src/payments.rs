//! What the orders service and its payment provider say to each other over HTTP.

use serde::{Deserialize, Serialize};

/// `POST /payments`. The provider acts once on each key.
#[derive(Serialize, Deserialize)]
pub struct Payment {
    pub key: String,
    pub order: i64,
    pub cents: i64,
}

/// `POST /webhook`. It may come twice, and before the payment's own response.
#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub key: String,
    /// `None` if the payment was declined.
    pub reference: Option<String>,
}
