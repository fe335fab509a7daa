//! `outbox-relay pause`, `resume` and `limit`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, value_parser};
use diesel::PgConnection;
use outbox_core::limits::Limits;

use super::{
    bulk::Signature,
    output::{clipped, printable, say, since, table},
};
use crate::{
    admin::limits::{self, Control},
    settings::duration,
};

#[derive(clap::Args)]
pub struct Target {
    /// A message's name, or a listener's
    name: String,
    #[command(flatten)]
    signature: Signature,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// How many messages may begin, as in 10/s, 600/min or 5/30s
    #[arg(long, group = "change", value_parser = rate, value_name = "N/TIME")]
    rate: Option<(u32, Duration)>,
    /// How many messages may run at once
    #[arg(long, group = "change", value_parser = value_parser!(u32).range(1..), value_name = "N")]
    concurrency: Option<u32>,
    /// Go back to the limits in the service's code, if it has any
    #[arg(long, group = "change", conflicts_with_all = ["rate", "concurrency"])]
    reset: bool,
}

fn rate(text: &str) -> Result<(u32, Duration)> {
    let parse = || {
        let (count, period) = text.split_once('/')?;
        let period = duration(period).or_else(|_| duration(&format!("1{}", period.trim())));
        Some((count.trim().parse().ok()?, period.ok()?))
    };
    parse().context("expected a whole number and a time, as in 10/s, 600/min or 5/30s")
}

/// A mistyped name would seem to be paused, while the real one went on.
fn check_name(conn: &mut PgConnection, name: &str) -> Result<()> {
    let known = limits::known_names(conn)?;
    if known.iter().any(|known| known == name) {
        return Ok(());
    }
    let listeners = limits::listeners_of(conn, name)?;
    if !listeners.is_empty() {
        bail!(
            "{name:?} goes only to listeners: name one of {}",
            listeners.join(", ")
        );
    }
    let known = clipped(&known.join(", "), 1000);
    bail!("no worker has had the name {name:?}: check it against these: {known}")
}

pub fn set_paused(conn: &mut PgConnection, target: &Target, is_paused: bool) -> Result<()> {
    check_name(conn, &target.name)?;
    let has_changed =
        limits::set_paused(conn, &target.name, is_paused, &target.signature.person())?;
    let outcome = match (is_paused, has_changed) {
        (true, true) => "is paused. Messages that workers have taken already will still run",
        (true, false) => "was paused already",
        (false, true) => "is resumed",
        (false, false) => "was not paused",
    };
    let mut text = format!("{} {outcome}.", target.name);
    if is_paused {
        let listeners = running_listeners(conn, &target.name)?;
        if !listeners.is_empty() {
            text += &format!(" Its listeners go on: {}.", listeners.join(", "));
        }
    }
    say(&printable(&text))
}

fn running_listeners(conn: &mut PgConnection, event: &str) -> Result<Vec<String>> {
    let mut paused = limits::list(conn)?;
    paused.retain(|control| control.paused_at.is_some());
    let mut listeners = limits::listeners_of(conn, event)?;
    listeners.retain(|name| !paused.iter().any(|control| control.name == *name));
    Ok(listeners)
}

pub fn limit(conn: &mut PgConnection, args: &Args) -> Result<()> {
    let Target { name, signature } = &args.target;
    check_name(conn, name)?;
    let wanted = Limits {
        rate: args.rate,
        concurrency: args.concurrency,
    };
    limits::change(conn, name, wanted, &signature.person())?;
    let control = limits::list(conn)?
        .into_iter()
        .find(|control| control.name == *name);
    let now = control.map(|control| control.describe_limits());
    let now = now
        .filter(|text| !text.is_empty())
        .unwrap_or("no limit".into());
    say(&printable(&format!("{name}: {now}.")))
}

pub fn list(controls: &[Control]) -> String {
    let rows = controls.iter().map(|control| {
        let paused = control.paused_at.map(since).unwrap_or_default();
        [control.name.clone(), paused, control.describe_limits()]
    });
    table(["NAME", "PAUSED", "LIMITS"], rows)
}
