//! The frame of every page, and the pieces that pages share. maud escapes all that is spliced in.

use chrono::{DateTime, Utc};
use maud::{DOCTYPE, Html, html};

use super::Console;
use crate::cli::output;

fn document(title: &str, body: Html) -> Html {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="/style.css";
            }
            body { (body) }
        }
    }
}

pub fn page(console: &Console, section: &str, title: &str, content: Html) -> Html {
    let sections = [
        ("/", "Overview"),
        ("/dead", "Dead letters"),
        ("/sagas", "Sagas"),
        ("/audit", "Audit"),
    ];
    let body = html! {
        header {
            a.brand href="/" { span.mark {} "outbox" span.service { (console.service) } }
            nav { @for (path, name) in sections { a.here[path == section] href=(path) { (name) } } }
            @if console.read_only { span.badge { "read-only" } }
            form.search action="/search" role="search" {
                input type="search" name="q" placeholder="Search keys, ids, names, errors" aria-label="Search";
            }
        }
        main { (content) }
    };
    document(&format!("{title} · {}", console.service), body)
}

pub fn problem(text: &str) -> Html {
    document(
        "That did not work",
        html! {
            main {
                section.card {
                    h1 { "That did not work" }
                    p.wrap { (text) }
                    p { a href="/" { "To the overview" } }
                }
            }
        },
    )
}

/// Thousands apart.
pub fn number(value: i64) -> String {
    let digits = value.to_string();
    let groups = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

pub fn when(time: DateTime<Utc>) -> Html {
    html! { time datetime=(time.to_rfc3339()) title=(output::time(time)) { (output::since(time)) } }
}

/// `state` is one of ours, never a user's text.
pub fn badge(state: &str) -> Html {
    html! { span.badge.(state) { (state.replace('_', " ")) } }
}

pub fn table(header: &[&str], empty: &str, rows: impl ExactSizeIterator<Item = Html>) -> Html {
    html! {
        @if rows.len() == 0 {
            p.empty { (empty) }
        } @else {
            .scroll {
                table {
                    thead { tr { @for title in header { th { (title) } } } }
                    tbody { @for row in rows { tr { (row) } } }
                }
            }
        }
    }
}

pub fn facts<const N: usize>(facts: [(&str, Option<Html>); N]) -> Html {
    html! {
        dl {
            @for (label, value) in facts {
                @if let Some(value) = value { dt { (label) } dd { (value) } }
            }
        }
    }
}

pub fn json(value: &serde_json::Value) -> Html {
    let text = value
        .as_str()
        .map_or_else(|| format!("{value:#}"), Into::into);
    html! { pre { (output::clipped(&text, 65_536)) } }
}

/// A button that unfolds to say what it will do, and to ask why. Nothing in read-only mode.
pub fn action(
    console: &Console,
    path: &str,
    name: &str,
    label: &str,
    consequence: &str,
    fields: Html,
) -> Html {
    let is_final = ["discard", "cancel", "refused"].contains(&name);
    html! {
        @if !console.read_only {
            details.action.danger[is_final] name="action" id=(name) {
                summary { (label) }
                form method="post" action=(path) {
                    p { (consequence) }
                    input type="hidden" name="action" value=(name);
                    (fields)
                    label { "Why? This goes in the audit log." input name="why" maxlength="2000"; }
                    button { "Yes, " (label.to_lowercase()) }
                }
            }
        }
    }
}
