//! The command line.

mod arguments;
mod dead;
mod lock;
pub mod output;
mod saga;
mod status;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use diesel::PgConnection;
use outbox_lib::schema;
use output::say;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    amqp::Topology,
    daemon,
    settings::{self, Connections},
    subscriptions,
};

/// Moves a service's messages between its PostgreSQL database and RabbitMQ.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connections: Connections,
}

#[derive(Subcommand)]
enum Command {
    /// Create or upgrade the outbox schema
    Migrate {
        /// Print the SQL for someone else to run. With no DATABASE_URL, it is for a new database
        #[arg(long)]
        print_sql: bool,
    },
    /// Relay messages and keep time for sagas, until stopped
    Run(settings::Run),
    /// Say what waits, and what needs a person
    Status(status::Args),
    /// Look at dead letters, and replay or discard them
    #[command(subcommand)]
    Dead(dead::Command),
    /// Look at sagas, and help stuck ones
    #[command(subcommand)]
    Saga(saga::Command),
    /// Look at sagas' locks, and break one
    #[command(subcommand)]
    Lock(lock::Command),
    /// What the relay needs on the broker
    #[command(subcommand)]
    Topology(TopologyCommand),
}

#[derive(Subcommand)]
enum TopologyCommand {
    /// Print definitions and least permissions, for `rabbitmqctl import_definitions`
    Print {
        /// The relay's user on the broker [default: the one in AMQP_URL]
        #[arg(long)]
        user: Option<String>,
        /// Another exchange that the service publishes to
        #[arg(long, value_name = "EXCHANGE")]
        publishes_to: Vec<String>,
        #[command(flatten)]
        layout: settings::Layout,
    },
}

pub fn run() -> Result<ExitCode> {
    let cli: Cli = match arguments::parse()? {
        Ok(cli) => cli,
        Err(code) => return Ok(code),
    };
    let connections = &cli.connections;
    match cli.command {
        Command::Migrate { print_sql } => migrate(connections, print_sql)?,
        Command::Run(settings) => run_daemon(connections, settings)?,
        Command::Status(args) => return status::run(&mut open(connections)?, &args),
        Command::Dead(command) => dead::run(&mut open(connections)?, command)?,
        Command::Lock(command) => lock::run(&mut open(connections)?, command)?,
        Command::Saga(command) => saga::run(&mut open(connections)?, command)?,
        Command::Topology(TopologyCommand::Print { user, publishes_to, layout }) => {
            print_topology(connections, user, &publishes_to, &layout)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn open(connections: &Connections) -> Result<PgConnection> {
    let mut conn = connections.database()?.connect()?;
    schema::check(&mut conn, connections.service())?;
    Ok(conn)
}

fn migrate(connections: &Connections, print_sql: bool) -> Result<()> {
    if !print_sql {
        let service = schema::migrate(&mut connections.database()?.connect()?, connections.service())?;
        return say(&format!("The outbox schema of {service} is up to date."));
    }
    if !connections.has_database() {
        let service = connections
            .service()
            .context("with no DATABASE_URL, the script needs the service's name: set OUTBOX_SERVICE")?;
        return say(&schema::script(0, service)?);
    }
    let conn = &mut connections.database()?.connect()?;
    let database: String = outbox_lib::sql::one(conn, "SELECT current_database()::text", &[])?;
    say(&schema::script(schema::version(conn)?, connections.service().unwrap_or(&database))?)
}

fn run_daemon(connections: &Connections, settings: settings::Run) -> Result<()> {
    // Other crates stay silent at every level: their traces hold passwords and payloads.
    let ours = Targets::new().with_targets(["outbox_relay", "outbox_lib"].map(|target| (target, settings.log)));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false);
    tracing_subscriber::registry().with(lines).with(ours).init();

    let daemon =
        daemon::run(connections.database()?, connections.broker()?, connections.service().map(Into::into), settings);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = tokio::task::LocalSet::new().block_on(&runtime, daemon);
    // A thread may be stuck on a frozen connection.
    runtime.shutdown_background();
    ended
}

fn print_topology(
    connections: &Connections,
    user: Option<String>,
    publishes_to: &[String],
    layout: &settings::Layout,
) -> Result<()> {
    let (service, subscriptions) = if connections.has_database() {
        let conn = &mut connections.database()?.connect()?;
        (schema::check(conn, connections.service())?, subscriptions::list(conn)?)
    } else {
        (connections.service().context("set DATABASE_URL, or else OUTBOX_SERVICE")?.into(), Vec::new())
    };
    let wanted = Vec::from_iter(
        subscriptions.into_iter().filter(|(.., wanted)| *wanted).map(|(exchange, pattern, _)| (exchange, pattern)),
    );
    let broker = connections.has_broker().then(|| connections.broker()).transpose()?;
    let user = user.as_deref().or(broker.as_ref().map(|broker| broker.user())).unwrap_or(&service);
    let vhost = broker.as_ref().map_or("/", |broker| broker.virtual_host());
    say(&output::json(&Topology::new(&service, layout)?.definitions(vhost, user, &wanted, publishes_to))?)
}
