//! What the orders service and the warehouse say to each other.

use outbox_lib::{Command, Message};
use serde::{Deserialize, Serialize};

/// Sets the goods of one line of an order aside.
#[derive(Serialize, Deserialize)]
pub struct Reserve {
    pub order: i64,
    pub line: i32,
    pub sku: String,
    pub quantity: i32,
}

impl Message for Reserve {
    const NAME: &str = "warehouse.reserve";
}

impl Command for Reserve {
    const SERVICE: &str = "warehouse";
    /// The line's price, in cents.
    type Reply = i64;
}

/// Puts a reserved line back.
#[derive(Serialize, Deserialize)]
pub struct Release {
    pub order: i64,
    pub line: i32,
}

impl Message for Release {
    const NAME: &str = "warehouse.release";
}

impl Command for Release {
    const SERVICE: &str = "warehouse";
    type Reply = ();
}

#[derive(Serialize, Deserialize)]
pub struct Ship {
    pub order: i64,
}

impl Message for Ship {
    const NAME: &str = "warehouse.ship";
}

impl Command for Ship {
    const SERVICE: &str = "warehouse";
    type Reply = ();
}

/// An event: a parcel has left.
#[derive(Serialize, Deserialize)]
pub struct Shipped {
    pub order: i64,
    pub tracking: String,
}

impl Message for Shipped {
    const NAME: &str = "order.shipped";
}
