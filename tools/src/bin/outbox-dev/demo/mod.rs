//! `./dev demo`: an example's story, checked as it is told.

mod marketplace;
mod shop;
mod story;

use outbox_dev::{
    Sandbox,
    process::{Process, program},
    servers::Servers,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Example {
    /// Three services on diesel, a saga, and a stuck order
    Shop,
    /// axum and sqlx beside diesel, with a payment provider and its webhook
    Marketplace,
    /// What goes wrong between sagas, and how locks prevent it
    Bank,
}

pub fn run(example: Example, stay: bool) -> bool {
    match example {
        Example::Shop => shop::run(stay),
        Example::Marketplace => marketplace::run(),
        Example::Bank => bank(),
    }
}

fn bank() -> bool {
    let servers = Servers::start();
    let sandbox = Sandbox::empty(servers.addresses.clone(), "bank");
    Process::spawn_aloud(program("bank-anomalies").env("DATABASE_URL", &sandbox.database_url))
        .wait()
        .success()
}
