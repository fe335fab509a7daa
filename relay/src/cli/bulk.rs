//! What the commands that act on many things share: filters, the question, a rate, and progress.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, value_parser};
use indicatif::ProgressBar;

use super::output::{Consent, say};
use crate::{
    admin::{Filter, audit::Person},
    settings::duration,
};

/// The filters that dead letters and sagas share.
#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct Common {
    /// The message's or the saga's name
    #[arg(long)]
    name: Option<String>,
    /// The ordering key, or the saga's key
    #[arg(long)]
    key: Option<String>,
    #[arg(long, value_parser = duration, value_name = "TIME")]
    older_than: Option<Duration>,
    #[arg(long, value_parser = duration, value_name = "TIME")]
    newer_than: Option<Duration>,
}

impl Common {
    pub fn filter(&self) -> Filter {
        Filter {
            name: self.name.clone(),
            key: self.key.clone(),
            older_than: self.older_than,
            newer_than: self.newer_than,
            ..Filter::default()
        }
    }
}

#[derive(Args)]
pub struct Signature {
    /// Your reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    why: Option<String>,
    /// Your name, for the audit log [default: your login]
    #[arg(long, env = "OUTBOX_OPERATOR", value_name = "NAME")]
    operator: Option<String>,
    #[command(flatten)]
    pub consent: Consent,
}

impl Signature {
    pub fn person(&self) -> Person {
        let login = || {
            env::var("SUDO_USER")
                .ok()
                .or_else(|| whoami::username().ok())
        };
        Person::new(
            self.operator
                .clone()
                .or_else(login)
                .unwrap_or("unknown".into()),
            self.why.clone(),
        )
    }
}

#[derive(Args)]
pub struct Bulk {
    /// All of them. Filters also choose many
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    /// At most this many
    #[arg(
        long,
        value_parser = value_parser!(i64).range(0..),
        value_name = "N",
        conflicts_with = "ids",
    )]
    pub limit: Option<i64>,
    /// At most this many a second
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    rate: Option<u32>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub signature: Signature,
}

impl Bulk {
    /// Whether the targets are to be chosen by the filter, and not by id.
    pub fn chooses(&self, has_ids: bool, filter: &Filter) -> Result<bool> {
        match (has_ids, self.all || !filter.is_empty()) {
            (true, true) => anyhow::bail!("give ids or filters, not both"),
            (false, false) => anyhow::bail!("say which: give ids, filters, or --all"),
            (_, chooses) => Ok(chooses),
        }
    }

    /// Asks if told to, and acts on the targets in batches. `what` is like "replay 3 dead letters".
    /// Returns how many `act` took, or `None` on a dry run.
    pub fn run<T>(
        &self,
        what: &str,
        ask: bool,
        targets: &[T],
        mut act: impl FnMut(&[T], &Person) -> Result<usize>,
    ) -> Result<Option<usize>> {
        if self.dry_run {
            return say(&format!("This would {what}.")).map(|()| None);
        } else if ask && !targets.is_empty() {
            self.signature
                .consent
                .ask(&format!("This will {what}. Go on?"))?;
        }
        let (person, began, progress) = (
            self.signature.person(),
            Instant::now(),
            ProgressBar::new(targets.len() as u64),
        );
        let mut done = 0;
        for batch in targets.chunks(
            self.rate
                .map_or(200, |rate| (rate as usize / 10).clamp(1, 200)),
        ) {
            let due = self.rate.map_or(Duration::ZERO, |rate| {
                Duration::from_secs(progress.position()) / rate
            });
            thread::sleep(due.saturating_sub(began.elapsed()));
            done += act(batch, &person)?;
            progress.inc(batch.len() as u64);
        }
        progress.finish_and_clear();
        Ok(Some(done))
    }
}
