//! The command line.

mod arguments;
mod bulk;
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
use clap::{CommandFactory, Parser, Subcommand};
use diesel::PgConnection;
use outbox_lib::{admin::audit, schema};
use output::say;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    amqp::Topology,
    console, daemon, doctor, http, observe,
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
        #[command(flatten)]
        logging: settings::Logging,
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
    /// List what people have done, newest first
    Audit(output::Listing),
    /// Check both servers for whatever would break a promise
    Doctor(doctor::Args),
    /// Serve the web console
    Console(console::Args),
    /// Exit with 0 if the relay at OUTBOX_HTTP is healthy, for a container's health check
    Probe {
        #[arg(long, env = "OUTBOX_HTTP", default_value = observe::DEFAULT_ADDRESS, value_name = "ADDRESS")]
        http: String,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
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
        Command::Migrate { print_sql, logging } => {
            start_logging(&logging);
            migrate(connections, print_sql)?;
        }
        Command::Run(settings) => {
            start_logging(&settings.logging);
            block_on(daemon::run(
                connections.database()?,
                connections.broker()?,
                connections.service().map(Into::into),
                settings,
            ))?;
        }
        Command::Console(args) => {
            start_logging(&args.logging);
            let service = schema::check(&mut connections.database()?.connect()?, connections.service())?;
            block_on(console::run(connections.database()?, service, &args))?;
        }
        Command::Doctor(args) => return block_on(doctor::run(connections, &args)),
        Command::Audit(listing) => {
            listing.print(audit::list(&mut open(connections)?, listing.limit)?, "actions", audit_table)?
        }
        Command::Probe { http } => {
            let (status, body) = http::get(&format!(
                "http://{}/healthz",
                http.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
            ))?;
            anyhow::ensure!(status == 200, "{}", body.trim());
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "outbox-relay", &mut script);
            say(&String::from_utf8_lossy(&script))?;
        }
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
        let conn = &mut connections.database()?.connect()?;
        let service = schema::migrate(conn, connections.service())?;
        return say(&format!("The outbox schema of {service} is up to date, at version {}.", schema::version(conn)?));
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

fn start_logging(logging: &settings::Logging) {
    // Other crates stay silent at every level: their traces hold passwords and payloads.
    let ours = Targets::new().with_targets(["outbox_relay", "outbox_lib"].map(|target| (target, logging.log)));
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match logging.log_format {
        settings::LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        settings::LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A thread may be stuck on a frozen connection.
    runtime.shutdown_background();
    ended
}

fn audit_table(entries: &[audit::Entry]) -> String {
    let rows = entries.iter().map(|entry| {
        let targets = if entry.count > 1 { format!("{} of them", entry.count) } else { entry.targets.join(" ") };
        [
            output::time(entry.at),
            entry.who.clone(),
            entry.action.clone(),
            targets,
            entry.why.clone().unwrap_or_default(),
        ]
    });
    output::table(["WHEN", "WHO", "WHAT", "TO", "WHY"], rows)
}

fn print_topology(
    connections: &Connections,
    user: Option<String>,
    publishes_to: &[String],
    layout: &settings::Layout,
) -> Result<()> {
    let (service, subscriptions) = if connections.has_database() {
        let conn = &mut connections.database()?.connect()?;
        (schema::check(conn, connections.service())?, subscriptions::wanted(conn)?)
    } else {
        (connections.service().context("set DATABASE_URL, or else OUTBOX_SERVICE")?.into(), Vec::new())
    };
    let broker = connections.has_broker().then(|| connections.broker()).transpose()?;
    let user = user.as_deref().or(broker.as_ref().map(|broker| broker.user())).unwrap_or(&service);
    let vhost = broker.as_ref().map_or("/", |broker| broker.virtual_host());
    say(&output::json(&Topology::new(&service, layout)?.definitions(vhost, user, &subscriptions, publishes_to))?)
}
