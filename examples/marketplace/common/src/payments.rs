//! What the orders service and its payment provider say to each other over HTTP.

use serde::{Deserialize, Serialize};

/// `POST /payments`. The provider acts once on each key.
#[derive(Serialize, Deserialize)]
pub struct Payment {
    pub key: String,
    pub order: i64,
    /// A token that stands for the customer's card.
    pub card: String,
    pub cents: i64,
}

/// `POST /refunds`. It names a payment by its key. If that has yet to come, it will be ignored.
#[derive(Serialize, Deserialize)]
pub struct Refund {
    pub key: String,
}

/// `POST /webhook`. It may come twice, and before the payment's own response.
#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub key: String,
    /// `None` if the payment was declined.
    pub reference: Option<String>,
}
