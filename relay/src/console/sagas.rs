//! The pages of sagas.

use axum::{
    Extension, Form,
    extract::{Path, Query},
    http::StatusCode,
    response::Redirect,
};
use chrono::{DateTime, Utc};
use maud::{Html, html};
use outbox_core::saga::{
    operate::{Operation, Resolution},
    requests::HistoryLine,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Console, PAGE, PER_CLICK, Problem, Shared, done,
    guard::Visitor,
    layout::{self, action, badge, table, when},
    link,
};
use crate::{
    admin::{
        Filter,
        audit::Person,
        sagas::{self, STATES, Summary, Whole},
        timeline::{Leg, StepView},
    },
    cli::output::{age, clipped},
    database::sql,
};

const RETRY: &str = "The stuck step is sent again, with a fresh budget of retries. \
     A step that has taken effect never runs twice.";

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verb {
    Retry,
    Ok,
    Refused,
    Cancel,
}

#[derive(Deserialize)]
pub struct Order {
    action: Verb,
    why: Option<String>,
    reply: Option<String>,
    force: Option<String>,
    /// The saga's last move, as the page showed it.
    seen: Option<i64>,
    /// When a list was read, by the database's clock.
    listed_at: Option<DateTime<Utc>>,
}

pub fn rows(sagas: &[Summary]) -> Html {
    let rows = sagas.iter().map(|saga| {
        html! {
            td { a href={ "/sagas/" (saga.id) } { (saga.name) " " (clipped(&saga.key, 60)) } }
            td { (badge(&saga.state)) }
            td { (saga.step.as_deref().unwrap_or_default()) }
            td { (when(saga.created_at)) }
            td { (when(saga.updated_at)) }
        }
    });
    table(
        &["Saga", "State", "Step", "Started", "Last moved"],
        "No sagas were found.",
        rows,
    )
}

pub async fn list(console: Shared, Query(filter): Query<Filter>) -> Result<Html, Problem> {
    let wanted = filter.clone();
    let list = move |conn: &mut _| {
        Ok((
            sql::one::<DateTime<Utc>>(conn, "SELECT now()", &[])?,
            sagas::list(conn, &wanted, PAGE)?,
        ))
    };
    let (listed_at, found) = console.ask(list).await?;
    let listed_at = html! { input type="hidden" name="listed_at" value=(listed_at.to_rfc3339()); };
    let [name, step, key] =
        [&filter.name, &filter.step, &filter.key].map(|value| value.as_deref().unwrap_or_default());
    let with_state = |path, state| {
        link(
            path,
            &[
                ("state", state),
                ("name", name),
                ("step", step),
                ("key", key),
            ],
        )
    };
    let content = html! {
        .split {
            h1.wrap {
                "Sagas" @if !name.is_empty() { ": " (name) }
                @if !step.is_empty() { " at " (step) }
            }
            .actions {
                @if found.iter().any(|saga| saga.state == "stuck") {
                    (action(
                        &console,
                        &with_state("/sagas/retry", ""),
                        "retry",
                        "Retry all that are stuck",
                        RETRY,
                        listed_at,
                    ))
                }
            }
        }
        section.card {
            nav.spans {
                a.here[filter.state.is_none()] href=(with_state("/sagas", "")) { "all" }
                @for state in STATES {
                    a.here[filter.state.as_deref() == Some(state)] href=(with_state("/sagas", state)) { (state) }
                }
            }
            (rows(&found))
            @if found.len() as i64 == PAGE {
                p.quiet { "These are the first " (PAGE) ". Search for a key to find another." }
            }
        }
    };
    Ok(layout::page(&console, "/sagas", "Sagas", content))
}

pub async fn page(console: Shared, Path(id): Path<String>) -> Result<Html, Problem> {
    let saga = console
        .ask(move |conn| sagas::show(conn, &id.replace('\0', "")))
        .await?;
    let summary = &saga.summary;
    let row = |line: &HistoryLine| {
        html! {
            td.count { "+" (span(summary.created_at, line.at)) }
            td { (line.step.as_deref().unwrap_or_default()) }
            td { (line.event) }
            td.error { (line.detail.as_deref().unwrap_or_default()) }
        }
    };
    let (first, between, last) = saga.abridged_history();
    let gap = html! { td.quiet colspan="4" { (between) " more lines are left out." } };
    let lines = first
        .iter()
        .map(row)
        .chain((between > 0).then_some(gap))
        .chain(last.iter().map(row));
    // A column has one stage of the top level, with all that is inside it.
    let columns = saga
        .steps
        .chunk_by(|a, b| b.depth > 0 || a.stage == b.stage);
    let content = html! {
        .split {
            h1.wrap { (summary.name) " " span.quiet { (summary.key) } " " (badge(&summary.state)) }
            .actions { (actions(&console, &saga)) }
        }
        p.quiet {
            "Version " (summary.version) ", started " (when(summary.created_at)) ". " code { (summary.id) }
            @if let Some(parent) = &saga.parent { " It is a child of " code { (parent) } "." }
        }
        @if let Some(problem) = &saga.problem { section.verdict.bad { p.wrap { (problem) } } }
        section.card {
            ol.flow {
                @for column in columns {
                    li {
                        @for step in column {
                            @if step.depth == 0 || step.step.state != "skipped" { (draw(step)) }
                        }
                    }
                }
            }
        }
        .columns {
            section.card {
                h2 { "Timeline" }
                (table(&["Time", "Step", "Event", "Detail"], "", Vec::from_iter(lines).into_iter()))
            }
            section.card { h2 { "Data" } (layout::json(saga.data.as_ref().unwrap_or(&Value::Null))) }
        }
    };
    Ok(layout::page(&console, "/sagas", &summary.name, content))
}

/// Only what the saga allows now.
fn actions(console: &Console, whole: &Whole) -> Html {
    let saga = &whole.summary;
    let here = format!("/sagas/{}", saga.id);
    let seen = html! { input type="hidden" name="seen" value=(saga.last_move); };
    let force = html! {
        (seen) label.check {
            input type="checkbox" name="force";
            "Even if its command may still start"
        }
    };
    let reply = html! {
        label { "Its reply, as JSON, if the saga reads one" textarea name="reply" rows="2" {} }
        (force)
    };
    html! {
        @if saga.state == "stuck" {
            (action(console, &here, "retry", "Retry", RETRY, seen.clone()))
            (action(
                console,
                &here,
                "ok",
                "Resolve as done",
                "You state that the step took effect. The saga goes on from there.",
                reply,
            ))
            (action(
                console,
                &here,
                "refused",
                "Resolve as refused",
                "You state that the step had no effect, and will have none.",
                force,
            ))
        }
        @if whole.may_cancel {
            (action(console, &here, "cancel", "Cancel", "Every step so far is undone.", seen))
        }
    }
}

fn draw(view: &StepView) -> Html {
    let facts = |leg: &Leg| {
        html! {
            small {
                (leg.state)
                @if let Some(began) = leg.began {
                    " · " (span(began, leg.ended.unwrap_or_else(Utc::now)))
                }
                @if leg.sends > 1 { " · " (leg.sends) " sends" }
            }
        }
    };
    let depth = format!("depth{}", view.depth.min(4));
    html! {
        .step.(view.step.state).(depth) {
            strong {
                (view.label) @if view.is_pivot {
                    " " span.badge title="The point of no return" { "pivot" }
                }
            }
            code { (view.action) }
            (facts(&view.step))
        }
        @if let Some(undo) = &view.undo {
            .step.undo.(undo.state).(depth) {
                strong { "↩ undo" }
                @if undo.state != "ahead" { (facts(undo)) }
            }
        }
    }
}

fn span(from: DateTime<Utc>, to: DateTime<Utc>) -> String {
    match (to - from).as_seconds_f64() {
        seconds if seconds < 1.0 => format!("{:.0} ms", seconds.max(0.0) * 1000.0),
        seconds if seconds < 60.0 => format!("{seconds:.1} s"),
        seconds => age(seconds),
    }
}

/// No saga is at this move, so a form that does not name the move it saw is refused.
const NO_MOVE: i64 = -1;

pub async fn act(
    console: Shared,
    Extension(Visitor(who)): Extension<Visitor>,
    Path(id): Path<String>,
    Form(order): Form<Order>,
) -> Result<Redirect, Problem> {
    let reply = order
        .reply
        .as_deref()
        .map(str::trim)
        .filter(|reply| !reply.is_empty())
        .map(serde_json::from_str)
        .transpose();
    let reply = reply.map_err(|error| {
        Problem(
            StatusCode::UNPROCESSABLE_ENTITY,
            format!("The reply is not JSON: {error}"),
        )
    })?;
    let force = order.force.is_some();
    let action = match order.action {
        Verb::Retry => Operation::Retry,
        Verb::Cancel => Operation::Cancel,
        Verb::Ok => Operation::Resolve {
            resolution: Resolution::Ok(reply),
            force,
            step: None,
        },
        Verb::Refused => Operation::Resolve {
            resolution: Resolution::Refused,
            force,
            step: None,
        },
    };
    let act = move |conn: &mut _| {
        let saga = sagas::as_seen(conn, &id.replace('\0', ""), order.seen.or(Some(NO_MOVE)))?;
        sagas::act_and_watch(conn, &saga, action, &Person::new(who, order.why)).map(|_| saga.id)
    };
    Ok(Redirect::to(&format!("/sagas/{}", console.ask(act).await?)))
}

pub async fn retry_many(
    console: Shared,
    Extension(Visitor(who)): Extension<Visitor>,
    Query(filter): Query<Filter>,
    Form(order): Form<Order>,
) -> Result<Redirect, Problem> {
    let retry = move |conn: &mut _| {
        let mut stuck = sagas::list(
            conn,
            &Filter {
                state: Some("stuck".into()),
                ..filter
            },
            PER_CLICK / 5,
        )?;
        // The person has not seen the moves that came after the page was drawn.
        stuck.retain(|saga| Some(saga.updated_at) <= order.listed_at);
        sagas::act_on_each(
            conn,
            &stuck,
            &Operation::Retry,
            &Person::new(who, order.why),
        )
    };
    console.ask(retry).await.map(done)
}
