//! What the services say to each other.

use outbox_lib::{Command, Message};
use serde::{Deserialize, Serialize};

macro_rules! commands {
    ($(
        $type:ident { $($field:ident: $field_type:ty),* }
        = $name:literal to $service:literal -> $reply:ty;
    )*) => { $(
        #[derive(Serialize, Deserialize)]
        pub struct $type { $(pub $field: $field_type),* }

        impl Message for $type {
            const NAME: &str = $name;
        }

        impl Command for $type {
            const SERVICE: &str = $service;
            type Reply = $reply;
        }
    )* };
}

commands! {
    Reserve { order: i64, sku: String } = "stock.reserve" to "stock" -> ();
    Release { order: i64 } = "stock.release" to "stock" -> ();
    Ship { order: i64 } = "stock.ship" to "stock" -> ();
    Charge { order: i64, customer: i64, cents: i64 } = "billing.charge" to "billing" -> Receipt;
    Refund { order: i64 } = "billing.refund" to "billing" -> ();
    Invoice { order: i64, receipt: Option<String> } = "billing.invoice" to "billing" -> ();
}

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub receipt: String,
}
