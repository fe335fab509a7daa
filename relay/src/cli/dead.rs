//! `outbox-relay dead`.

use anyhow::Result;
use clap::{Args, Subcommand};
use diesel::PgConnection;

use super::{
    bulk::{Bulk, Common},
    output::{self, Format, Listing, clipped, say, table},
};
use crate::admin::{
    Filter,
    dead_letters::{self, DeadLetter, Group, Whole},
    status::{self, COUNT_LIMIT},
};

const REASONS: [&str; 11] = [
    "unroutable",
    "nacked",
    "refused",
    "handler_failed",
    "undecodable",
    "unhandled",
    "rejected",
    "expired",
    "maxlen",
    "delivery_limit",
    "saga_stuck",
];

#[derive(Subcommand)]
pub enum Command {
    /// Group dead letters by reason, name and error, with the messages held behind each group
    Summary(Query),
    /// List dead letters, oldest first
    List(Query),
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
pub struct Filters {
    #[command(flatten)]
    common: Common,
    #[arg(long, value_parser = REASONS)]
    reason: Option<String>,
    /// Exactly the error of one group, as `dead summary` gives it
    #[arg(long, value_name = "TEXT")]
    group: Option<String>,
    /// Part of the error
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
}

impl Filters {
    fn filter(&self) -> Filter {
        Filter {
            reason: self.reason.clone(),
            error: self.error.clone(),
            group: self.group.clone(),
            ..self.common.filter()
        }
    }
}

#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    listing: Listing,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Args)]
pub struct Choice {
    #[arg(value_name = "ID")]
    ids: Vec<i64>,
    #[command(flatten)]
    bulk: Bulk,
    #[command(flatten)]
    filters: Filters,
}

pub fn run(conn: &mut PgConnection, command: Command) -> Result<()> {
    match command {
        Command::Summary(Query { listing, filters }) => listing.print(
            dead_letters::summary(conn, &filters.filter(), listing.limit)?,
            "dead letters",
            summary,
        ),
        Command::List(Query { listing, filters }) => listing.print(
            dead_letters::list(conn, &filters.filter(), 0, listing.limit)?,
            "dead letters",
            list,
        ),
        Command::Show { id, format } => format.print(&dead_letters::show(conn, id)?, show),
        Command::Replay(choice) => close(conn, &choice, true),
        Command::Discard(choice) => close(conn, &choice, false),
    }
}

fn summary(groups: &[Group]) -> String {
    let rows = groups.iter().map(|g| {
        [
            g.count.to_string(),
            g.held.to_string(),
            g.reason.clone(),
            g.name.clone(),
            output::since(g.last),
            g.error.clone(),
        ]
    });
    let advice = |sagas, command| {
        if groups
            .iter()
            .any(|group| (group.reason == "saga_stuck") == sagas)
        {
            format!("\n  {command}")
        } else {
            String::new()
        }
    };
    let partial = groups.iter().map(|group| group.count).sum::<i64>() >= COUNT_LIMIT;
    format!(
        "{}\n\n{}Mend the cause, then:{}{}",
        table(["COUNT", "HELD", "REASON", "NAME", "LAST", "ERROR"], rows),
        if partial {
            format!("These are the newest {COUNT_LIMIT}. ")
        } else {
            String::new()
        },
        advice(
            false,
            "outbox-relay dead replay --reason REASON --name NAME"
        ),
        advice(
            true,
            "outbox-relay saga retry --all, or see outbox-relay saga list --state stuck"
        )
    )
}

fn list(letters: &[DeadLetter]) -> String {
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
    table(["ID", "DIED", "NAME", "REASON", "TRIES", "ERROR"], rows)
}

fn show(
    Whole {
        letter,
        contents,
        payload,
    }: &Whole,
) -> String {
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
    let body = payload
        .clone()
        .unwrap_or_else(|| format!("(base64) {}", contents.payload_base64));
    let fields = table(
        ["", ""],
        fields
            .into_iter()
            .filter_map(|(label, value)| Some([label.into(), clipped(&value?, 2000)])),
    );
    format!(
        "{fields}\n\npayload, {} bytes:\n{}",
        contents.bytes.len(),
        output::printable(&clipped(&body, 10_000))
    )
}

fn close(
    conn: &mut PgConnection,
    Choice { ids, bulk, filters }: &Choice,
    replay: bool,
) -> Result<()> {
    let chooses = bulk.chooses(!ids.is_empty(), &filters.filter())?;
    dead_letters::check(conn, ids)?;
    let ids = if chooses {
        dead_letters::choose(conn, &filters.filter(), bulk.limit)?
    } else {
        ids.clone()
    };
    let (verb, done) = if replay {
        ("replay", "Replayed")
    } else {
        ("discard, for good,", "Discarded")
    };
    let what = format!("{verb} {} dead letter(s)", ids.len());
    if let Some(closed) = bulk.run(&what, chooses || !replay, &ids, |batch, person| {
        Ok(dead_letters::close(conn, batch, replay, person)?)
    })? {
        say(&format!("{done} {closed} dead letter(s)."))?;
    }
    if chooses && status::status(conn)?.is_some_and(|status| status.sagas_stuck > 0) {
        say("Those of stuck sagas close when their sagas move: \
             see `outbox-relay saga list --state stuck`.")?;
    }
    Ok(())
}
