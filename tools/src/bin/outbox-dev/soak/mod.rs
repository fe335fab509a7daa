//! `./dev soak`: seeded faults under load, and then a check of what the databases hold.

mod bank;
mod canary;
mod chaos;
pub mod delivery;
mod lasting;
mod marketplace;
mod orders;
mod sagas;
pub mod shop_on_sqlx;
mod upgrade;

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use chaos::Rig;
use clap::ValueEnum;
use outbox_dev::{Sandbox, drivers::Driver};

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    /// Many writers, two services, and every kind of fault
    Delivery,
    /// The shop's orders, across three services
    Sagas,
    /// The marketplace's orders, and its payments through a provider
    Marketplace,
    /// Transfers both ways between few accounts, under locks
    Bank,
    /// The shop on release 0.1.0, upgraded one service at a time, with no faults
    Upgrade,
}

#[derive(clap::Args)]
pub struct Args {
    name: Name,
    /// Go on for at least this long
    #[arg(long, default_value = "60")]
    seconds: u64,
    /// And until this many messages, orders or transfers have been made [for marketplace: 20000]
    #[arg(
        long,
        default_value = "0",
        default_value_if("name", "marketplace", "20000")
    )]
    count: u64,
    /// And until this many faults have struck
    #[arg(long, default_value = "0")]
    faults: u64,
    /// RabbitMQ nodes [default: 3 for delivery, else 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=5))]
    nodes: Option<u8>,
    /// The workers' driver: any for delivery, and diesel or sqlx for sagas
    #[arg(long, default_value = "diesel")]
    driver: Driver,
    /// For marketplace: both services have their schemas in one database
    #[arg(long)]
    one_database: bool,
    /// For marketplace: the same, and the relays deliver through PostgreSQL alone
    #[arg(long)]
    no_broker: bool,
    /// Decides the faults and the load [default: a new one]
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    seed: u64,
}

pub fn run(args: &Args) -> bool {
    println!("seed {}", args.seed);
    if (args.one_database || args.no_broker) && !matches!(args.name, Name::Marketplace) {
        eprintln!("only the marketplace runs in one database: leave that option out");
        return false;
    }
    outbox_dev::sandbox::HAS_BROKER.set(!args.no_broker);
    match args.name {
        Name::Sagas if args.driver == Driver::DieselAsync => {
            refuse("the shop has no diesel-async workers")
        }
        Name::Marketplace | Name::Bank | Name::Upgrade if args.driver != Driver::Diesel => {
            refuse("this soak runs its example as it is")
        }
        Name::Delivery => delivery::run(args),
        Name::Sagas => sagas::run(args),
        Name::Marketplace => marketplace::run(args),
        Name::Bank => bank::run(args),
        Name::Upgrade => upgrade::run(args),
    }
}

fn refuse(reason: &str) -> bool {
    eprintln!("{reason}: leave --driver out");
    false
}

/// Prints each count of things that went wrong, and returns whether all are zero.
fn verdict(wrongs: &[(&str, i64)]) -> bool {
    wrongs
        .iter()
        .for_each(|(what, count)| println!("{count:>9} {what}"));
    let passed = wrongs.iter().all(|(_, count)| *count == 0);
    println!("{}", if passed { "PASSED" } else { "FAILED" });
    passed
}

/// Tells the load's threads to end, also when the soak panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Waits until all is quiet, and retries stuck sagas as a person would. Returns how many are left.
fn finish_sagas(rig: &mut Rig, services: &[&Sandbox]) -> i64 {
    let total = |from| {
        services
            .iter()
            .map(|service| service.count(from))
            .sum::<i64>()
    };
    let unfinished = "outbox.saga WHERE state NOT IN ('completed', 'compensated')";
    let mut retried = 0;
    for _ in 0..360 {
        rig.revive();
        if total(unfinished)
            + total("outbox.message")
            + total("outbox.parked")
            + total("outbox.inbox")
            == 0
        {
            break;
        }
        for service in services {
            for id in service
                .column("SELECT id FROM outbox.saga WHERE state = 'stuck'")
                .as_array()
                .into_iter()
                .flatten()
            {
                // A late reply may free it first.
                let retry = service
                    .command(&["saga", "retry", id.as_str().unwrap_or_default()])
                    .output();
                retried += i32::from(retry.is_ok_and(|output| output.status.success()));
            }
        }
        thread::sleep(Duration::from_millis(500));
    }
    println!("{retried:>9} stuck sagas were retried at the end");
    total(unfinished)
}
