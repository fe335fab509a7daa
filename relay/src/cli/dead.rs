//! `outbox-relay dead`.

use anyhow::{Result, bail};
use clap::{Args, Subcommand, value_parser};
use diesel::PgConnection;
use outbox_lib::admin::{
    dead_letters::{self, DeadLetter, Whole},
    status,
};

use super::output::{self, Consent, Format, clipped, say, table};

const BATCH: i64 = 200;

#[derive(Subcommand)]
pub enum Command {
    /// List dead letters, oldest first
    List {
        #[arg(long, default_value = "100", value_parser = value_parser!(i64).range(0..), value_name = "N")]
        limit: i64,
        #[command(flatten)]
        format: Format,
    },
    /// Show one, with its headers and payload
    Show {
        id: i64,
        #[command(flatten)]
        format: Format,
    },
    /// Put messages back in their old places, with fresh attempts
    Replay(Choice),
    /// Delete messages for good, and let those behind them go on
    Discard(Choice),
}

#[derive(Args)]
pub struct Choice {
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "ID")]
    ids: Vec<i64>,
    /// Every dead letter, except those of stuck sagas
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(conn: &mut PgConnection, command: Command) -> Result<()> {
    match command {
        Command::List { limit, format } => {
            format.print(&dead_letters::list(conn, 0, limit)?, |letters| list(letters, limit))
        }
        Command::Show { id, format } => format.print(&dead_letters::show(conn, id)?, show),
        Command::Replay(choice) => close(conn, &choice, true),
        Command::Discard(choice) => close(conn, &choice, false),
    }
}

fn list(letters: &[DeadLetter], limit: i64) -> String {
    if letters.is_empty() {
        return "There are no dead letters.".into();
    }
    let rows = letters.iter().map(|l| {
        [
            l.id.to_string(),
            output::time(l.created_at),
            l.name.clone(),
            l.reason.clone(),
            l.attempts.to_string(),
            clipped(&l.error, 80),
        ]
    });
    let more = if letters.len() as i64 == limit { "\nThere may be more: raise --limit." } else { "" };
    table(["ID", "DIED", "NAME", "REASON", "TRIES", "ERROR"], rows) + more
}

fn show(Whole { letter, contents, payload }: &Whole) -> String {
    let json = |value: &Option<serde_json::Value>| value.as_ref().map(ToString::to_string);
    let fields = [
        ("id", Some(letter.id.to_string())),
        ("died", Some(output::time(letter.created_at))),
        ("reason", Some(letter.reason.clone())),
        ("error", Some(letter.error.clone())),
        ("attempts", Some(letter.attempts.to_string())),
        ("saga", letter.saga_id.clone()),
        ("name", Some(letter.name.clone())),
        ("message id", Some(letter.message_id.clone())),
        ("sender", contents.sender.clone()),
        ("exchange", Some(contents.exchange.clone())),
        ("routing key", Some(contents.routing_key.clone())),
        ("ordering key", letter.ordering_key.clone()),
        ("content type", contents.content_type.clone()),
        ("headers", json(&contents.headers)),
        ("properties", json(&contents.properties)),
    ];
    let body = json(payload).unwrap_or_else(|| format!("(base64) {}", contents.payload_base64));
    let fields =
        table(["", ""], fields.into_iter().filter_map(|(label, value)| Some([label.into(), clipped(&value?, 2000)])));
    format!("{fields}\n\npayload, {} bytes:\n{}", contents.bytes.len(), output::printable(&clipped(&body, 10_000)))
}

fn close(conn: &mut PgConnection, choice: &Choice, replay: bool) -> Result<()> {
    let (verb, done) = if replay { ("Replay", "Replayed") } else { ("Discard, for good,", "Discarded") };
    let mut closed = 0;
    if choice.all {
        // Letters that die during this, again or anew, are not taken.
        let (count, last) = dead_letters::extent(conn)?;
        if count > 0 {
            choice.consent.ask(&format!("{verb} all {count} dead letters?"))?;
        }
        let mut after = 0;
        while after < last {
            let ids = Vec::from_iter(
                dead_letters::list(conn, after, BATCH)?.iter().map(|letter| letter.id).filter(|id| *id <= last),
            );
            after = ids.last().copied().unwrap_or(last);
            closed += dead_letters::close(conn, &ids, replay)?;
        }
    } else {
        for id in &choice.ids {
            if let Some(saga) = dead_letters::find(conn, *id)?.saga_id {
                bail!(
                    "the dead letter {id} is a stuck saga's, and closes when that moves: use `outbox-relay saga retry {saga}`, or resolve or cancel it"
                );
            }
        }
        if !replay {
            choice.consent.ask(&format!("{verb} {} dead letter(s)?", choice.ids.len()))?;
        }
        closed = dead_letters::close(conn, &choice.ids, replay)?;
    }
    let left = if choice.all && status::status(conn)?.sagas_stuck > 0 {
        " Those of stuck sagas close when their sagas move: see `outbox-relay saga list`."
    } else {
        ""
    };
    say(&format!("{done} {closed} dead letter(s).{left}"))
}
