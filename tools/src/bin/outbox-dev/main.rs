//! What `./dev` runs, once it has found the servers' programs.

mod bench;
mod demo;
mod packages;
mod soak;
mod test;

use std::{panic, thread};

use clap::{Parser, Subcommand};
use outbox_dev::{Sandbox, drivers::Driver, process::clean_up_and_exit, servers::Servers};

/// Runs the project on private PostgreSQL and RabbitMQ servers, and stops them afterwards.
#[derive(Parser)]
#[command(name = "./dev", bin_name = "./dev")]
struct Cli {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Run an example, and tell what happens
    Demo {
        #[arg(default_value = "shop")]
        example: demo::Example,
        /// Leave the shop running under light traffic, with its console
        #[arg(long)]
        stay: bool,
    },
    /// Run the tests. Further arguments go to `cargo test`
    Test {
        /// Add the slow tests, and run the promises again with no broker
        #[arg(long, conflicts_with = "arguments")]
        long: bool,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Time the product beside its peers
    Bench(bench::Args),
    /// Strike with faults under load, then check the promises
    Soak(soak::Args),
    /// The receiving service of the soak `delivery`
    #[command(hide = true)]
    SoakWorker { driver: Driver },
    /// A process of the benchmark `limits`
    #[command(hide = true)]
    LimitedWorker,
    /// One of the shop's services, with a sqlx worker
    #[command(hide = true)]
    ShopOnSqlx { service: String },
    /// Package the crates, and use them from outside the checkout
    Packages,
    /// Keep the servers up, with an empty database to try things on
    Servers,
}

fn main() {
    let task = Cli::parse().task;
    let passed = panic::catch_unwind(|| match task {
        Task::Demo { example, stay } => demo::run(example, stay),
        Task::Test { long: true, .. } => test::long(),
        Task::Test { arguments, .. } => test::run(&arguments),
        Task::Bench(args) => bench::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::SoakWorker { driver } => soak::delivery::worker(driver),
        Task::LimitedWorker => bench::limits::worker(),
        Task::ShopOnSqlx { service } => soak::shop_on_sqlx::run(&service)
            .inspect_err(|error| eprintln!("{error:#}"))
            .is_ok(),
        Task::Packages => packages::check(),
        Task::Servers => servers(),
    });
    clean_up_and_exit(i32::from(!passed.unwrap_or(false)))
}

fn servers() -> bool {
    let servers = Servers::start();
    let sandbox = Sandbox::empty(servers.addresses.clone(), "example");
    println!("# In another terminal. These servers, and all in them, go away on Ctrl-C.");
    println!(
        "export DATABASE_URL={}\nexport AMQP_URL={}\nexport OUTBOX_SERVICE=example",
        sandbox.database_url, sandbox.amqp_url
    );
    println!("# To run tests or benchmarks on them:");
    servers
        .addresses
        .variables()
        .for_each(|(name, value)| println!("export {name}={value}"));
    loop {
        thread::park();
    }
}
