//! The command line.

mod arguments;
mod bulk;
mod dead;
mod limit;
mod lock;
mod logging;
pub(crate) mod output;
mod saga;
mod saga_text;
mod schedules;
mod signals;
mod status;

use std::{io, process::ExitCode};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use diesel::PgConnection;
use logging::Logging;
use output::say;

use crate::{
    admin::audit,
    connections::Connections,
    console,
    daemon::{self, Config, block_on},
    database::{schema, sql},
    doctor,
    duties::subscriptions,
    http, observe, settings,
    transport::amqp::Topology,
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
        logging: Logging,
    },
    /// Relay messages and keep time for sagas, until stopped
    Run {
        #[command(flatten)]
        logging: Logging,
        #[command(flatten)]
        settings: settings::Run,
    },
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
    /// Stop the handling of one name, in every process
    Pause(limit::Target),
    /// Restart the handling of a paused name
    Resume(limit::Target),
    /// Limit the handling of one name, across all processes
    Limit(limit::Args),
    /// List the recurring messages, with their next ticks
    Schedules(output::Listing),
    /// List what people have done, newest first
    Audit(output::Listing),
    /// Check both servers for whatever would break a promise
    Doctor(doctor::Args),
    /// Serve the web console
    Console {
        #[command(flatten)]
        args: console::Args,
        #[command(flatten)]
        logging: Logging,
    },
    /// Exit with 0 if the relay at OUTBOX_HTTP is healthy, for a container's health check
    Probe {
        #[arg(
            long,
            env = "OUTBOX_HTTP",
            default_value = observe::DEFAULT_ADDRESS,
            value_name = "ADDRESS",
        )]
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

/// Runs the `outbox-relay` program with this process's arguments and environment.
pub fn main() -> ExitCode {
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match run() {
        Ok(code) => code,
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<ExitCode> {
    let cli: Cli = match arguments::parse()? {
        Ok(cli) => cli,
        Err(code) => return Ok(code),
    };
    let connections = &cli.connections;
    connections.choose_schema()?;
    match cli.command {
        Command::Migrate { print_sql, logging } => {
            logging::start(&logging);
            migrate(connections, print_sql)?;
        }
        Command::Run { logging, settings } => {
            logging::start(&logging);
            let config = Config {
                listen_by_default: true,
                ..Config::new(connections, settings)?
            };
            block_on(async { daemon::run(config, signals::termination()?).await })?;
        }
        Command::Console { args, logging } => {
            logging::start(&logging);
            let address = connections.database()?.or_chosen_standby();
            let service = schema::check(&mut address.connect()?, connections.service())?;
            block_on(async {
                console::run(address, service, &args, signals::termination()?).await
            })?;
        }
        Command::Doctor(args) => return block_on(doctor::run(connections, &args)),
        Command::Audit(listing) => listing.print(
            audit::list(&mut open(connections)?, listing.limit)?,
            "actions",
            audit_table,
        )?,
        Command::Probe { http } => {
            let (status, body) = http::get_directly(&format!(
                "http://{}/healthz",
                http.replace("0.0.0.0", "127.0.0.1")
                    .replace("[::]", "[::1]")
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
        Command::Pause(target) => limit::set_paused(&mut open(connections)?, &target, true)?,
        Command::Resume(target) => limit::set_paused(&mut open(connections)?, &target, false)?,
        Command::Limit(args) => limit::limit(&mut open(connections)?, &args)?,
        Command::Schedules(listing) => schedules::run(&mut open(connections)?, &listing)?,
        Command::Saga(command) => saga::run(&mut open(connections)?, command)?,
        Command::Topology(TopologyCommand::Print {
            user,
            publishes_to,
            layout,
        }) => print_topology(connections, user, &publishes_to, &layout)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn open(connections: &Connections) -> Result<PgConnection> {
    let mut conn = connections.database()?.or_chosen_standby().connect()?;
    crate::admin::status::or_name_the_lock(&mut conn, |conn| {
        schema::check(conn, connections.service())
    })?;
    Ok(conn)
}

fn migrate(connections: &Connections, print_sql: bool) -> Result<()> {
    if !print_sql {
        let conn = &mut connections.database()?.connect()?;
        let service = schema::migrate(conn, connections.service())?;
        return say(&format!(
            "The outbox schema of {service} is up to date, at version {}.",
            schema::version(conn)?
        ));
    }
    if !connections.has_database() {
        let service = connections.service().context(
            "with no DATABASE_URL, the script needs the service's name: set OUTBOX_SERVICE",
        )?;
        return say(&outbox_core::schema::script(0, service)?);
    }
    let conn = &mut connections.database()?.or_chosen_standby().connect()?;
    let default = sql::on(conn, async |conn| {
        outbox_core::schema::default_service(conn).await
    })?;
    let (version, service) = (
        schema::version(conn)?,
        connections.service().unwrap_or(&default),
    );
    if schema::lacks_rows(conn)? {
        let name = sql::on(conn, async |conn| {
            outbox_core::schema::name_to_restore(conn, connections.service()).await
        })?;
        say(&outbox_core::schema::rows_script(version, &name)?)?;
    }
    say(&outbox_core::schema::script(version, service)?)
}

fn audit_table(entries: &[audit::Entry]) -> String {
    let rows = entries.iter().map(|entry| {
        let targets = if entry.count > 1 {
            format!("{} of them", entry.count)
        } else {
            entry.targets.join(" ")
        };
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
        let conn = &mut connections.database()?.or_chosen_standby().connect()?;
        (
            schema::check(conn, connections.service())?,
            subscriptions::wanted(conn)?,
        )
    } else {
        (
            connections
                .service()
                .context("set DATABASE_URL, or else OUTBOX_SERVICE")?
                .into(),
            Vec::new(),
        )
    };
    let broker = connections
        .has_broker()
        .then(|| connections.broker())
        .transpose()?;
    let user = match (&user, &broker) {
        (Some(user), _) => user,
        (None, Some(broker)) => broker.user().context(
            "AMQP_URL logs in by certificate, so only the broker knows the user's name: \
             give it with --user",
        )?,
        (None, None) => &service,
    };
    let vhost = broker.as_ref().map_or("/", |broker| broker.virtual_host());
    say(&output::json(
        &Topology::new(&service, layout)?.definitions(vhost, user, &subscriptions, publishes_to),
    )?)
}
