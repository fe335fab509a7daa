//! The marketplace's orders and wallets. Its relay's service is `orders`.

pub mod checkout;
pub mod emails;
pub mod http;
pub mod listeners;
pub mod orders;
pub mod payments;
pub mod reports;
pub mod wallets;
pub mod worker;

pub const TABLES: &str = include_str!("../tables.sql");
