//! The pages of dead letters.

use axum::{
    Extension, Form,
    extract::{Path, Query},
    response::Redirect,
};
use maud::{Html, html};
use serde::Deserialize;

use super::{
    PAGE, PER_CLICK, Problem, Shared, done,
    guard::Visitor,
    layout::{self, action, badge, facts, number, table, when},
    link,
};
use crate::{
    admin::{
        Filter,
        audit::Person,
        dead_letters::{self, DeadLetter, Group, Whole},
    },
    cli::output::clipped,
};

const REPLAY: &str = "Each goes back in its old place, with fresh attempts. \
     If the cause is still there, it dies again, and nothing is lost.";
const DISCARD: &str = "Each is deleted for good, and the messages behind it go on without it.";

#[derive(Deserialize)]
pub struct After {
    #[serde(default)]
    after: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verb {
    Replay,
    Discard,
}

#[derive(Deserialize)]
pub struct Order {
    action: Verb,
    why: Option<String>,
    /// The newest dead letter that the page knew of.
    up_to: Option<i64>,
}

pub fn groups(groups: &[Group]) -> Html {
    let rows = groups.iter().map(|group| {
        html! {
            td.count { (number(group.count)) }
            td {
                a href=(link(
                    "/dead",
                    &[("reason", &group.reason), ("name", &group.name), ("group", &group.error)],
                )) { (clipped(&group.name, 60)) }
            }
            td { (badge(&group.reason)) }
            td.error { (group.error) }
            td { @if group.held > 0 { (number(group.held)) " held" } }
            td { (when(group.last)) }
        }
    });
    table(
        &["Count", "Name", "Reason", "Error", "Behind them", "Last"],
        "",
        rows,
    )
}

pub fn rows(letters: &[DeadLetter]) -> Html {
    let rows = letters.iter().map(|letter| {
        html! {
            td { a href={ "/dead/" (letter.id) } { "#" (letter.id) } }
            td { (clipped(&letter.name, 60)) }
            td { (badge(&letter.reason)) }
            td.error { (clipped(&letter.error, 160)) }
            td { (clipped(letter.ordering_key.as_deref().unwrap_or_default(), 40)) }
            td { (when(letter.created_at)) }
        }
    });
    table(
        &["Letter", "Name", "Reason", "Error", "Key", "Died"],
        "No dead letters were found.",
        rows,
    )
}

fn query(filter: &Filter) -> Vec<(&str, &str)> {
    let fields = [
        ("reason", &filter.reason),
        ("name", &filter.name),
        ("error", &filter.error),
        ("group", &filter.group),
        ("key", &filter.key),
        ("search", &filter.search),
    ];
    fields
        .into_iter()
        .filter_map(|(name, value)| Some((name, value.as_deref()?)))
        .collect()
}

pub async fn list(
    console: Shared,
    Query(filter): Query<Filter>,
    Query(After { after }): Query<After>,
) -> Result<Html, Problem> {
    let wanted = filter.clone();
    let (summary, letters, newest) = console
        .ask(move |conn| {
            Ok((
                dead_letters::summary(conn, &wanted, 20)?,
                dead_letters::list(conn, &wanted, after, PAGE)?,
                dead_letters::newest(conn)?,
            ))
        })
        .await?;
    let count: i64 = summary
        .iter()
        .filter(|group| group.reason != "saga_stuck")
        .map(|group| group.count)
        .sum();
    let here = link("/dead", &query(&filter));
    let some = if count > PER_CLICK {
        format!("the oldest {}", number(PER_CLICK))
    } else if summary.len() == 20 {
        "all that match".into()
    } else {
        format!("all {}", number(count))
    };
    let bound = html! { input type="hidden" name="up_to" value=(newest); };
    let content = html! {
        .split {
            h1 { "Dead letters" }
            .actions {
                @if count > 0 {
                    (action(
                        &console,
                        &here,
                        "replay",
                        &format!("Replay {some}"),
                        REPLAY,
                        bound.clone(),
                    ))
                    (action(&console, &here, "discard", &format!("Discard {some}"), DISCARD, bound))
                }
            }
        }
        @if !filter.is_empty() {
            p.quiet { "Only those that match. " a href="/dead" { "Show all" } }
        }
        @if !summary.is_empty() { section.card { (groups(&summary)) } }
        section.card {
            (rows(&letters))
            @if let Some(last) = letters.get(PAGE as usize - 1) {
                p { a href={ (here) "&after=" (last.id) } { "Newer" } }
            }
        }
    };
    Ok(layout::page(&console, "/dead", "Dead letters", content))
}

pub async fn page(console: Shared, Path(id): Path<i64>) -> Result<Html, Problem> {
    let Whole {
        letter,
        contents,
        payload,
    } = console
        .ask(move |conn| dead_letters::show(conn, id))
        .await?;
    let (here, text) = (format!("/dead/{id}"), |text: Option<&str>| {
        text.filter(|text| !text.is_empty())
            .map(|text| html! { code { (text) } })
    });
    let content = html! {
        .split {
            h1.wrap { (letter.name) " " (badge(&letter.reason)) }
            .actions {
                @if let Some(saga) = &letter.saga_id {
                    a href={ "/sagas/" (saga) } { "Go to its stuck saga" }
                } @else {
                    (action(&console, &here, "replay", "Replay", REPLAY, html! {}))
                    (action(&console, &here, "discard", "Discard", DISCARD, html! {}))
                }
            }
        }
        section.verdict.bad { p.wrap { (letter.error) } }
        .columns {
            section.card {
                h2 { "Dead letter #" (id) }
                (facts([
                    ("Died", Some(when(letter.created_at))),
                    ("Attempts", Some(html! { (letter.attempts) })),
                    ("Message id", text(Some(&letter.message_id))),
                    ("Sender", text(contents.sender.as_deref())),
                    ("Exchange", text(Some(&contents.exchange))),
                    ("Routing key", text(Some(&contents.routing_key))),
                    ("Ordering key", text(letter.ordering_key.as_deref())),
                    ("Content type", text(contents.content_type.as_deref())),
                    ("Headers", contents.headers.as_ref().map(layout::json)),
                    ("Properties", contents.properties.as_ref().map(layout::json)),
                ]))
            }
            section.card {
                h2 {
                    "Payload, " (number(contents.bytes.len() as i64)) " bytes" @if payload.is_none() { ", in base64" }
                }
                (layout::json(&payload.unwrap_or(contents.payload_base64).into()))
            }
        }
    };
    Ok(layout::page(
        &console,
        "/dead",
        &format!("Dead letter {id}"),
        content,
    ))
}

pub async fn act(
    console: Shared,
    Extension(Visitor(who)): Extension<Visitor>,
    Path(id): Path<i64>,
    Form(order): Form<Order>,
) -> Result<Redirect, Problem> {
    let close = move |conn: &mut _| {
        dead_letters::check(conn, &[id])?;
        dead_letters::close(
            conn,
            &[id],
            matches!(order.action, Verb::Replay),
            &Person::new(who, order.why),
        )
    };
    console.ask(close).await.map(done)
}

pub async fn act_on_many(
    console: Shared,
    Extension(Visitor(who)): Extension<Visitor>,
    Query(filter): Query<Filter>,
    Form(order): Form<Order>,
) -> Result<Redirect, Problem> {
    let close = move |conn: &mut _| {
        let mut ids = dead_letters::choose(conn, &filter, Some(PER_CLICK))?;
        // The person has not seen those that died since the page was drawn.
        ids.retain(|id| *id <= order.up_to.unwrap_or(0));
        dead_letters::close(
            conn,
            &ids,
            matches!(order.action, Verb::Replay),
            &Person::new(who, order.why),
        )
    };
    console.ask(close).await.map(done)
}
