//! `outbox-relay saga`.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand, value_parser};
use diesel::PgConnection;
use outbox_lib::{
    admin::sagas::{self, Action, Summary, Whole},
    saga::Resolution,
};

use super::output::{self, Consent, Format, clipped, printable, say, table};

#[derive(Subcommand)]
pub enum Command {
    /// List sagas: stuck ones first, then unfinished ones, newest first
    List {
        #[arg(long, default_value = "100", value_parser = value_parser!(i64).range(0..), value_name = "N")]
        limit: i64,
        #[command(flatten)]
        format: Format,
    },
    /// Show one, with its data and history
    Show {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Give a stuck saga a fresh budget of retries
    Retry(Target),
    /// State what really happened to the step that a saga waits for
    #[command(group = clap::ArgGroup::new("outcome").required(true))]
    Resolve {
        #[command(flatten)]
        target: Target,
        /// It took effect. Give its reply, if the saga reads one
        #[arg(long, group = "outcome", value_name = "JSON")]
        ok: Option<Option<String>>,
        /// It had no effect, and will have none
        #[arg(long, group = "outcome")]
        refused: bool,
        /// Even though a command that nobody answered may still start
        #[arg(long)]
        force: bool,
    },
    /// Undo a saga that has not sent its pivot
    Cancel(Target),
    /// Delete a finished saga now, with its data and history
    Forget(Target),
}

#[derive(Args)]
pub struct Target {
    id: String,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(conn: &mut PgConnection, command: Command) -> Result<()> {
    let (target, action, question) = match command {
        Command::List { limit, format } => return format.print(&sagas::list(conn, limit)?, |sagas| list(sagas, limit)),
        Command::Show { id, format } => return format.print(&sagas::show(conn, &id)?, show),
        Command::Retry(target) => (target, Action::Retry, None),
        Command::Cancel(target) => (target, Action::Cancel, Some("Undo")),
        Command::Forget(target) => (target, Action::Forget, Some("Delete, for good,")),
        Command::Resolve { target, ok: Some(reply), force, .. } => {
            let reply = reply
                .map(|json| serde_json::from_str(&json))
                .transpose()
                .context("the reply after --ok is not JSON")?;
            (
                target,
                Action::Resolve { resolution: Resolution::Ok(reply), force },
                Some("Count as done the current step of"),
            )
        }
        Command::Resolve { target, force, .. } => (
            target,
            Action::Resolve { resolution: Resolution::Refused, force },
            Some("Count as refused the current step of"),
        ),
    };
    let before = sagas::show(conn, &target.id)?;
    let saga = &before.summary;
    if let Some(question) = question {
        target.consent.ask(&format!("{question} {} {:?}, now {}?", saga.name, saga.key, standing(saga)))?;
    }
    if matches!(action, Action::Forget) {
        sagas::act(conn, &saga.id, action)?;
        return say("The saga has been forgotten.");
    }
    let needs_worker = matches!(action, Action::Resolve { .. });
    sagas::act(conn, &saga.id, action)?;
    let asked = Instant::now();
    loop {
        let after = sagas::show(conn, &saga.id)?;
        let new_lines = after.history.get(before.history.len()..).unwrap_or_default();
        if let Some(line) = new_lines.iter().find(|line| line.event == "not resolved") {
            bail!("the saga is as it was: {}", line.detail.as_deref().unwrap_or_default());
        } else if !needs_worker || !new_lines.is_empty() {
            return say(&format!("The saga is now {}.", standing(&after.summary)));
        } else if asked.elapsed() > Duration::from_secs(3) {
            return say("The saga will move when a worker has read the reply. `saga show` tells if it could not.");
        }
        thread::sleep(Duration::from_millis(20));
    }
}

fn standing(saga: &Summary) -> String {
    saga.step.as_ref().map_or(saga.state.clone(), |step| format!("{} at {step}", saga.state))
}

fn list(sagas: &[Summary], limit: i64) -> String {
    if sagas.is_empty() {
        return "There are no sagas.".into();
    }
    let rows = sagas.iter().map(|s| {
        [
            s.id.clone(),
            s.name.clone(),
            s.key.clone(),
            s.state.clone(),
            s.step.clone().unwrap_or_default(),
            output::time(s.created_at),
        ]
    });
    let more = if sagas.len() as i64 == limit { "\nThere may be more: raise --limit." } else { "" };
    table(["ID", "NAME", "KEY", "STATE", "STEP", "STARTED"], rows) + more
}

fn show(Whole { summary, data, history }: &Whole) -> String {
    let lines = history.iter().map(|line| {
        let since = format!("+{:.3}s", (line.at - summary.created_at).as_seconds_f64());
        [
            since,
            line.step.clone().unwrap_or_default(),
            line.event.clone(),
            clipped(line.detail.as_deref().unwrap_or_default(), 200),
        ]
    });
    format!(
        "{} {:?} (version {}) is {}. It started at {}.\ndata: {}\n\n{}",
        summary.name,
        summary.key,
        summary.version,
        standing(summary),
        output::time(summary.created_at),
        printable(&clipped(&data.as_ref().map(ToString::to_string).unwrap_or_default(), 2000)),
        table(["TIME", "STEP", "EVENT", "DETAIL"], lines)
    )
}
