//! `outbox-relay status`: whether all is well and, if not, what to do.

use std::process::ExitCode;

use anyhow::Result;
use diesel::PgConnection;
use serde::Serialize;

use super::output::{Format, age, clipped, printable, table};
use crate::admin::{
    limits::{self, Control},
    status::{self, COUNT_LIMIT, Retrying, Status},
};

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 unless all is well
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    status: Option<Status>,
    ok: bool,
    troubles: Vec<Trouble>,
    retrying: Vec<Retrying>,
    limits: Vec<Control>,
}

#[derive(Serialize)]
struct Trouble {
    reason: String,
    text: String,
    next: &'static str,
}

pub fn run(conn: &mut PgConnection, args: &Args) -> Result<ExitCode> {
    let troubles = Vec::from_iter(status::troubles(conn)?.into_iter().map(|trouble| Trouble {
        text: trouble.text(),
        next: trouble.next(),
        reason: trouble.reason,
    }));
    let report = Report {
        status: status::status(conn)?,
        ok: troubles.is_empty(),
        troubles,
        retrying: status::retrying(conn)?,
        limits: limits::list(conn)?,
    };
    args.format.print(&report, describe)?;
    Ok(if args.check && !report.ok {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn describe(
    Report {
        status,
        ok,
        troubles,
        retrying,
        limits,
    }: &Report,
) -> String {
    let mut text = format!(
        "{}: {}\n",
        status.as_ref().map_or("outbox", |status| &status.service),
        if *ok {
            "all is well."
        } else {
            "needs a person."
        }
    );
    for Trouble {
        text: what, next, ..
    } in troubles
    {
        text += &format!("  ! {}. Next: {next}\n", printable(what));
    }
    let Some(status) = status else {
        return text + "\nThere are no counts, since a table is locked.";
    };
    let count = |count: i64| {
        format!(
            "{}{count}",
            if count >= COUNT_LIMIT { "about " } else { "" }
        )
    };
    let waiting = |number, oldest: f64| {
        if oldest >= 1.0 {
            format!("{}, the oldest for {}", count(number), age(oldest))
        } else {
            count(number)
        }
    };
    let lines = [
        (
            "relay",
            if status.relay_active {
                "active"
            } else {
                "none is active"
            }
            .into(),
        ),
        (
            "broker",
            status.broker_error.clone().unwrap_or(
                if !status.has_broker {
                    "none: messages go through PostgreSQL"
                } else if status.relay_active {
                    "connected"
                } else {
                    "unknown"
                }
                .into(),
            ),
        ),
        (
            "pending",
            waiting(status.pending, status.oldest_pending_seconds),
        ),
        ("inbox", waiting(status.inbox, status.oldest_inbox_seconds)),
        ("scheduled", count(status.scheduled)),
        ("dead letters", count(status.dead)),
        ("blocked keys", count(status.blocked_keys)),
        (
            "sagas",
            format!(
                "{} running, {} stuck",
                count(status.sagas_running),
                count(status.sagas_stuck)
            ),
        ),
        ("locks", count(status.locks)),
    ];
    text += &format!(
        "\n{}",
        table(["", ""], lines.map(|(label, value)| [label.into(), value]))
    );
    if !limits.is_empty() {
        text += &format!("\n\n{}", super::limit::list(limits));
    }
    if !retrying.is_empty() {
        let rows = retrying.iter().map(|r| {
            [
                r.count.to_string(),
                r.direction.clone(),
                r.name.clone(),
                clipped(&r.error, 200),
            ]
        });
        text += &format!("\n\n{}", table(["RETRYING", "WAY", "NAME", "ERROR"], rows));
    }
    text
}
