//! The first page, the search, and the audit log.

use axum::{
    extract::Query,
    response::{IntoResponse, Redirect, Response},
};
use maud::{Html, html};
use serde::Deserialize;

use super::{
    PAGE, Problem, Shared, dead,
    layout::{self, number, table, when},
    link,
};
use crate::{
    admin::{
        Filter, audit, dead_letters, limits,
        sagas::{self, StuckGroup},
        status::{self, COUNT_LIMIT, Slice, Status},
    },
    cli::output::{age, clipped},
};

const SLICES: i32 = 60;
const SPANS: [(&str, f64); 4] = [
    ("10 min", 600.0),
    ("1 hour", 3600.0),
    ("1 day", 86_400.0),
    ("7 days", 604_800.0),
];

#[derive(Deserialize)]
pub struct View {
    span: Option<String>,
    done: Option<i64>,
}

pub async fn page(console: Shared, Query(view): Query<View>) -> Result<Html, Problem> {
    let (span, seconds) = SPANS
        .into_iter()
        .find(|(name, _)| view.span.as_deref() == Some(name))
        .unwrap_or(SPANS[1]);
    let ((status, troubles, retrying, stuck, limits), (groups, activity)) = tokio::try_join!(
        console.ask(|conn| Ok((
            status::status(conn)?,
            status::troubles(conn)?,
            status::retrying(conn)?,
            status::unless_locked(conn, sagas::stuck_summary)?.unwrap_or_default(),
            limits::list(conn)?
        ))),
        console.ask(move |conn| {
            let read = status::unless_locked(conn, |conn| {
                let groups = dead_letters::summary(conn, &Filter::default(), 20)?;
                Ok((
                    groups,
                    status::activity(conn, seconds / f64::from(SLICES), SLICES)?,
                ))
            });
            read.map(Option::unwrap_or_default)
        }),
    )?;
    let groups = Vec::from_iter(
        groups
            .into_iter()
            .filter(|group| group.reason != "saga_stuck"),
    );
    let content = html! {
        @if let Some(done) = view.done { p.notice role="status" { "Done for " (number(done)) "." } }
        section.verdict.bad[!troubles.is_empty()] {
            h1 { @if troubles.is_empty() { "All is well" } @else { "This needs a person" } }
            @for trouble in &troubles {
                p.wrap { (trouble.text()) ". " span.quiet { "Next: " (trouble.next()) } }
            }
        }
        @if let Some(status) = &status { (tiles(status)) }
        @if !groups.is_empty() { section.card { h2 { "Dead letters" } (dead::groups(&groups)) } }
        @if !stuck.is_empty() { section.card { h2 { "Stuck sagas" } (stuck_groups(&stuck)) } }
        @if !limits.is_empty() {
            section.card {
                h2 { "Paused and limited" }
                (table(&["Name", "Paused", "Limits"], "", limits.iter().map(|control| html! {
                    td { (control.name) }
                    td { @if let Some(time) = control.paused_at { (when(time)) } }
                    td { (control.describe_limits()) }
                })))
            }
        }
        @if !retrying.is_empty() {
            section.card {
                h2 { "Being retried" }
                (table(&["Count", "Name", "Error"], "", retrying.iter().map(|r| html! {
                    td.count { (number(r.count)) }
                    td { (r.name) }
                    td.error { (clipped(&r.error, 200)) }
                })))
            }
        }
        section.card {
            .split {
                h2 { "Activity" }
                nav.spans {
                    @for (name, _) in SPANS {
                        a.here[name == span] href=(link("/", &[("span", name)])) { (name) }
                    }
                }
            }
            .charts {
                (chart("Messages received", "received", span, &activity, |slice| slice.received))
                (chart("Sagas started", "started", span, &activity, |slice| slice.sagas_started))
                (chart(
                    "Dead letters still here",
                    "died",
                    span,
                    &activity,
                    |slice| slice.dead_letters,
                ))
            }
        }
    };
    Ok(layout::page(&console, "/", "Overview", content))
}

fn tiles(status: &Status) -> Html {
    let oldest = |seconds: f64| {
        if seconds >= 1.0 {
            format!("oldest {}", age(seconds))
        } else {
            "none overdue".into()
        }
    };
    let dead = (status.dead - status.sagas_stuck).max(0);
    let tiles = [
        (
            "To publish",
            status.pending,
            oldest(status.oldest_pending_seconds),
            None,
            false,
        ),
        (
            "To handle",
            status.inbox,
            oldest(status.oldest_inbox_seconds),
            None,
            false,
        ),
        (
            "Dead letters",
            dead,
            format!("{} keys blocked", number(status.blocked_keys)),
            Some("/dead"),
            dead > 0,
        ),
        (
            "Sagas running",
            status.sagas_running,
            format!("{} locks held", number(status.locks)),
            Some("/sagas?state=running"),
            false,
        ),
        (
            "Sagas stuck",
            status.sagas_stuck,
            "waiting for a person".into(),
            Some("/sagas?state=stuck"),
            status.sagas_stuck > 0,
        ),
    ];
    html! {
        .tiles {
            @for (label, count, note, path, bad) in tiles {
                a.tile.bad[bad] href=[path] {
                    span { (label) }
                    strong { @if count >= COUNT_LIMIT { "≈" } (number(count)) }
                    small { (note) }
                }
            }
        }
    }
}

fn stuck_groups(groups: &[StuckGroup]) -> Html {
    let rows = groups.iter().map(|group| {
        let step = group.step.as_deref().unwrap_or_default();
        html! {
            td.count { (number(group.count)) }
            td {
                a href=(link(
                    "/sagas",
                    &[("state", "stuck"), ("name", &group.name), ("step", step)],
                )) { (group.name) }
            }
            td { (step) }
            td { (when(group.since)) }
        }
    });
    table(&["Count", "Saga", "Stuck at", "Since"], "", rows)
}

fn chart(title: &str, class: &str, span: &str, slices: &[Slice], value: fn(&Slice) -> i64) -> Html {
    let (total, most) = (
        slices.iter().map(value).sum::<i64>(),
        slices.iter().map(value).max().unwrap_or(0).max(1),
    );
    html! {
        figure.(class) {
            figcaption { (title) strong { (number(total)) @if total >= COUNT_LIMIT { "+" } } }
            svg viewBox={
                "0 0 " (slices.len() * 5) " 60"
            } preserveAspectRatio="none" role="img" aria-label=(title) {
                @for (index, count) in slices.iter().map(value).enumerate() {
                    @let height = if count == 0 { 1 } else { 3 + 57 * count / most };
                    rect.zero[count == 0] x=(index * 5) y=(60 - height) width="4" height=(height) {
                        title { (number(count)) }
                    }
                }
            }
            .split.quiet { small { (span) " ago" } small { "now" } }
        }
    }
}

#[derive(Deserialize)]
pub struct Search {
    q: String,
}

pub async fn search(
    console: Shared,
    Query(Search { q }): Query<Search>,
) -> Result<Response, Problem> {
    let text = q.trim().replace('\0', "");
    if text.is_empty() {
        return Ok(Redirect::to("/").into_response());
    }
    let wanted = text.clone();
    let (by_id, found, letters) = console
        .ask(move |conn| {
            let mut found = sagas::list(
                conn,
                &Filter {
                    key: Some(wanted.clone()),
                    ..Filter::default()
                },
                PAGE,
            )?;
            if found.is_empty() && sagas::has_plan(conn, &wanted)? {
                found = sagas::list(
                    conn,
                    &Filter {
                        name: Some(wanted.clone()),
                        ..Filter::default()
                    },
                    PAGE,
                )?;
            }
            let letters = dead_letters::list(
                conn,
                &Filter {
                    search: Some(wanted.clone()),
                    ..Filter::default()
                },
                0,
                PAGE,
            )?;
            Ok((sagas::find(conn, &wanted).ok(), found, letters))
        })
        .await?;
    if let Some(saga) = by_id {
        return Ok(Redirect::to(&format!("/sagas/{}", saga.id)).into_response());
    }
    let content = html! {
        h1.wrap { "Search: " (text) }
        section.card { h2 { "Sagas" } (super::sagas::rows(&found)) }
        section.card { h2 { "Dead letters" } (dead::rows(&letters)) }
    };
    Ok(layout::page(&console, "", "Search", content).into_response())
}

pub async fn audit(console: Shared) -> Result<Html, Problem> {
    let entries = console.ask(|conn| audit::list(conn, 200)).await?;
    let rows = entries.iter().map(|entry| {
        html! {
            td { (when(entry.at)) }
            td { (entry.who) }
            td { code { (entry.action) } }
            td.wrap {
                @if entry.count > 1 {
                    (number(entry.count)) " of them"
                } @else { (entry.targets.join(" ")) }
            }
            td.wrap { (entry.why.as_deref().unwrap_or_default()) }
        }
    });
    let content = html! {
        h1 { "What people have done" }
        section.card {
            (table(&["When", "Who", "What", "To", "Why"], "Nobody has had to act yet.", rows))
        }
    };
    Ok(layout::page(&console, "/audit", "Audit", content))
}
