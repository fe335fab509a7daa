//! A shop of three services. `orders` runs the saga; `stock` and `billing` take part in it.

pub mod billing;
pub mod messages;
pub mod orders;
pub mod stock;

pub use outbox_lib;
