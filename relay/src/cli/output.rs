//! Printing for people and for scripts, and asking before an action.

use std::io::{self, Write};

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use clap::Args;
use comfy_table::{Table, presets};
use serde::Serialize;

#[derive(Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    pub fn print<T: Serialize>(
        &self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        if self.json {
            say(&json(value)?)
        } else {
            say(&for_people(value))
        }
    }
}

#[derive(Args)]
pub struct Listing {
    #[arg(
        long,
        default_value = "100",
        value_parser = clap::value_parser!(i64).range(0..),
        value_name = "N",
    )]
    pub limit: i64,
    #[command(flatten)]
    format: Format,
}

impl Listing {
    pub fn print<T: Serialize>(
        &self,
        items: Vec<T>,
        what: &str,
        for_people: impl FnOnce(&[T]) -> String,
    ) -> Result<()> {
        self.format.print(&items, |items| match items.len() as i64 {
            0 => format!("No {what} were found."),
            count if count == self.limit => {
                for_people(items) + "\nThere may be more: raise --limit."
            }
            _ => for_people(items),
        })
    }
}

/// JSON in which no character can act on a terminal.
pub fn json(value: &impl Serialize) -> Result<String> {
    let escape = |c: char| {
        if c != '\n' && is_unsafe(c) {
            format!("\\u{:04x}", u32::from(c))
        } else {
            c.into()
        }
    };
    Ok(serde_json::to_string_pretty(value)?
        .chars()
        .map(escape)
        .collect())
}

pub fn say(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Users' text on one line, with its control characters spelled out.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| {
            if is_unsafe(c) {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        })
        .collect()
}

pub fn clipped(text: &str, length: usize) -> String {
    match text.char_indices().nth(length) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

pub fn time(time: DateTime<Utc>) -> String {
    time.format("%Y-%m-%d %H:%M:%S UTC").to_string()
}

pub fn since(time: DateTime<Utc>) -> String {
    format!("{} ago", age((Utc::now() - time).as_seconds_f64()))
}

/// A duration in its one largest unit.
pub fn age(seconds: f64) -> String {
    match seconds.max(0.0) as u64 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Aligned columns. An empty `header` is left out.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if header.iter().any(|title| !title.is_empty()) {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

#[derive(Args)]
pub struct Consent {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    pub fn ask(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        eprint!("{} [y/N] ", printable(question));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            bail!("nothing was done: answer y, or pass --yes");
        }
        Ok(())
    }
}
