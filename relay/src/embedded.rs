//! The relay inside another program.

use std::{collections::BTreeMap, fmt, thread};

use anyhow::{Context, Result, anyhow};
use clap::{Arg, Command, CommandFactory, FromArgMatches, Parser, builder::Resettable};
use tokio::{select, sync::oneshot};

use crate::{
    connections::Connections,
    daemon::{self, Config},
    parser, settings,
};

/// A relay that runs inside this process. It does all that `outbox-relay run` does.
///
/// ```no_run
/// # async fn example(database_url: &str, amqp_url: &str) -> anyhow::Result<()> {
/// let shutdown = tokio_util::sync::CancellationToken::new();
/// let relay = outbox_relay::Relay::new(database_url, amqp_url).set("OUTBOX_SERVICE", "orders");
/// let relay = tokio::spawn(relay.run_until(shutdown.clone().cancelled_owned()));
/// // …
/// shutdown.cancel();
/// relay.await??;
/// # Ok(()) }
/// ```
#[must_use = "nothing runs until `run_until` is called"]
pub struct Relay {
    /// By the names of their environment variables.
    settings: BTreeMap<String, String>,
    reads_environment: bool,
}

/// Why a relay could not start, or has stopped. Its text holds no password.
#[derive(Debug)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

#[derive(Parser)]
struct Settings {
    #[command(flatten)]
    connections: Connections,
    #[command(flatten)]
    run: settings::Run,
}

impl Relay {
    /// A relay with default settings. It reads no environment variable of its own, and uses the
    /// [process's schema](outbox_lib::set_schema).
    ///
    /// It connects to the database through libpq, with a few connections of its own.
    pub fn new(database_url: &str, amqp_url: &str) -> Self {
        Self::on(database_url).set("AMQP_URL", amqp_url)
    }

    /// Like [`new`](Self::new), but it delivers through PostgreSQL alone: to its own service, and
    /// to the others in the same database.
    pub fn without_broker(database_url: &str) -> Self {
        Self::on(database_url).set("OUTBOX_NO_BROKER", true)
    }

    fn on(database_url: &str) -> Self {
        Self {
            settings: BTreeMap::new(),
            reads_environment: false,
        }
        .set("DATABASE_URL", database_url)
    }

    /// A relay that reads the environment as the sidecar does, `DATABASE_URL` and `AMQP_URL`
    /// included.
    pub fn from_env() -> Self {
        Self {
            settings: BTreeMap::new(),
            reads_environment: true,
        }
    }

    /// Sets one of the sidecar's settings, by the name of its environment variable.
    ///
    /// The relay serves probes and metrics only if `OUTBOX_HTTP` is set. It logs through your own
    /// `tracing` subscriber, so it has no `OUTBOX_LOG`.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Migrates the schema, and relays until `shutdown` resolves. It then waits up to 5 s for the
    /// broker's last confirms. Dropping this future stops it in the same way, in the background.
    ///
    /// It waits out any outage. It fails on a wrong setting, and when a newer release migrates the
    /// schema and that no longer serves this relay.
    pub async fn run_until(self, shutdown: impl Future) -> Result<(), Error> {
        self.run(shutdown)
            .await
            .map_err(|error| Error(format!("{error:#}")))
    }

    async fn run(self, shutdown: impl Future) -> Result<()> {
        let config = self.config()?;
        let (stop, stopped) = oneshot::channel::<()>();
        let (report, mut result) = oneshot::channel();
        // On the application's runtime, a task that blocks could cost the relay its lease.
        thread::Builder::new()
            .name("outbox-relay".into())
            .spawn(move || {
                drop(report.send(daemon::block_on(daemon::run(config, async {
                    drop(stopped.await)
                }))));
            })?;
        let ended = select! {
            ended = &mut result => ended,
            _ = shutdown => {
                drop(stop);
                result.await
            }
        };
        ended.context("the relay's thread has panicked")?
    }

    /// Goes through the sidecar's own parser, so that both accept the same values.
    fn config(&self) -> Result<Config> {
        let mut command = Settings::command().no_binary_name(true);
        let mut arguments = Vec::new();
        for (name, value) in &self.settings {
            let is_named = |arg: &&Arg| {
                arg.get_env()
                    .is_some_and(|variable| variable == name.as_str())
            };
            let flag = command
                .get_arguments()
                .find(is_named)
                .and_then(Arg::get_long);
            let flag =
                flag.with_context(|| format!("{name} is not a setting of the embedded relay"))?;
            // As in the environment, an empty value counts as none.
            arguments.extend((!value.is_empty()).then(|| format!("--{flag}={value}")));
        }
        command = parser::without_empty_variables(command).mut_args(|arg| self.adapt(arg));
        let Settings { connections, run } = parse(command, arguments)?;
        connections.choose_schema()?;
        Config::new(&connections, run)
    }

    fn adapt(&self, arg: Arg) -> Arg {
        // A switch takes a value here, as it does in the environment.
        let arg = if arg.get_action().takes_values() {
            arg
        } else {
            arg.num_args(0..=1)
        };
        if self.reads_environment {
            arg
        } else {
            arg.env(Resettable::Reset)
        }
    }
}

fn parse(command: Command, arguments: Vec<String>) -> Result<Settings> {
    let parsed = command
        .try_get_matches_from(arguments)
        .and_then(|matches| Settings::from_arg_matches(&matches));
    parsed.map_err(|error| {
        let text = parser::describe(&error, &Settings::command());
        anyhow!(
            "{}",
            text.lines()
                .next()
                .unwrap_or_default()
                .trim_start_matches("error: ")
        )
    })
}

/// It leaves out the values, which may hold passwords.
impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay")
            .field("settings", &self.settings.keys())
            .finish_non_exhaustive()
    }
}
