//! `outbox-relay status`.

use std::process::ExitCode;

use anyhow::Result;
use diesel::PgConnection;
use outbox_lib::admin::status::{self, COUNT_LIMIT, Retrying, Status};
use serde::Serialize;

use super::output::{Format, clipped, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    status: Status,
    retrying: Vec<Retrying>,
}

pub fn run(conn: &mut PgConnection, args: &Args) -> Result<ExitCode> {
    let report = Report { status: status::status(conn)?, retrying: status::retrying(conn)? };
    args.format.print(&report, |Report { status, retrying }| {
        let count = |count: i64| format!("{count}{}", if count == COUNT_LIMIT { "+" } else { "" });
        let lines = [
            ("service", status.service.clone()),
            ("relay", if status.relay_active { "active" } else { "none is active" }.into()),
            (
                "broker",
                status.broker_error.clone().unwrap_or(if status.relay_active { "connected" } else { "unknown" }.into()),
            ),
            ("pending", count(status.pending)),
            ("inbox", count(status.inbox)),
            ("dead letters", count(status.dead)),
            ("sagas running", count(status.sagas_running)),
            ("sagas stuck", count(status.sagas_stuck)),
        ];
        let mut text = table(["", ""], lines.map(|(label, value)| [label.into(), value]));
        if !retrying.is_empty() {
            let rows = retrying
                .iter()
                .map(|r| [r.count.to_string(), r.direction.clone(), r.name.clone(), clipped(&r.error, 200)]);
            text += &format!("\n\n{}", table(["RETRYING", "WAY", "NAME", "ERROR"], rows));
        }
        text
    })?;
    Ok(ExitCode::SUCCESS)
}
