//! `outbox-relay doctor`: looks for what would break a promise, and says how to mend it.

mod broker;
mod database;
mod policies;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::{
    cli::output::{Format, printable},
    connections::Connections,
    settings::Layout,
};

#[derive(clap::Args)]
pub struct Args {
    /// RabbitMQ's management API, to check its version, policies and bindings
    #[arg(
        long,
        env = "OUTBOX_MANAGEMENT_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    management_url: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    check: &'static str,
    text: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, text: impl ToString) {
        self.0.push(Finding {
            level: Level::Ok,
            check,
            text: text.to_string(),
            remedy: None,
        });
    }

    fn add(
        &mut self,
        level: Level,
        check: &'static str,
        text: impl ToString,
        remedy: impl ToString,
    ) {
        self.0.push(Finding {
            level,
            check,
            text: text.to_string(),
            remedy: Some(remedy.to_string()),
        });
    }

    /// Says that all is well, unless the check has found something.
    fn otherwise(&mut self, check: &'static str, text: &str) {
        if self.0.iter().all(|finding| finding.check != check) {
            self.ok(check, text);
        }
    }
}

pub async fn run(connections: &Connections, args: &Args) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let known = database::check(connections, &mut findings);
    let ran_with_none = known.as_ref().is_some_and(|known| known.has_no_broker);
    if args.layout.no_broker || ran_with_none && !connections.has_broker() {
        findings.ok("broker", "none is used");
    } else {
        broker::check(connections, args, known, &mut findings).await;
    }
    args.format.print(&findings, |findings| {
        let lines = findings.0.iter().map(
            |Finding {
                 level,
                 check,
                 text,
                 remedy,
             }| {
                let level = ["ok", "warning", "PROBLEM"][*level as usize];
                let remedy = remedy
                    .as_ref()
                    .map(|remedy| format!("{:21}Remedy: {}\n", "", printable(remedy)))
                    .unwrap_or_default();
                format!("{level:9}{check:12}{}\n{remedy}", printable(text))
            },
        );
        lines.collect()
    })?;
    Ok(
        if findings
            .0
            .iter()
            .any(|finding| finding.level == Level::Problem)
        {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        },
    )
}
