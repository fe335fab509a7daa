//! `./dev soak`: seeded faults under load, and then a check of what the databases hold.

mod chaos;
pub mod delivery;

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    /// Many writers, two services, and every kind of fault
    Delivery,
}

#[derive(clap::Args)]
pub struct Args {
    name: Name,
    /// Go on for at least this long
    #[arg(long, default_value = "60")]
    seconds: u64,
    /// And until this many messages, orders or transfers have been made
    #[arg(long, default_value = "0")]
    count: u64,
    /// And until this many faults have struck
    #[arg(long, default_value = "0")]
    faults: u64,
    /// RabbitMQ nodes [default: 3 for delivery, else 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=5))]
    nodes: Option<u8>,
    /// Decides the faults and the load [default: a new one]
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    seed: u64,
}

pub fn run(args: &Args) -> bool {
    println!("seed {}", args.seed);
    match args.name {
        Name::Delivery => delivery::run(args),
    }
}

/// Prints each count of things that went wrong, and returns whether all are zero.
fn verdict(wrongs: &[(&str, i64)]) -> bool {
    wrongs.iter().for_each(|(what, count)| println!("{count:>9} {what}"));
    let passed = wrongs.iter().all(|(_, count)| *count == 0);
    println!("{}", if passed { "PASSED" } else { "FAILED" });
    passed
}
