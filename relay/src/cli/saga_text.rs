//! Sagas, as text for a terminal.

use outbox_core::saga::requests::HistoryLine;

use super::output::{self, clipped, printable, table};
use crate::admin::{
    sagas::{Summary, Whole},
    timeline::StepView,
};

pub fn standing(saga: &Summary) -> String {
    saga.step.as_ref().map_or(saga.state.clone(), |step| {
        format!("{} at {step}", saga.state)
    })
}

pub fn list(sagas: &[Summary]) -> String {
    let rows = sagas.iter().map(|s| {
        [
            s.id.clone(),
            s.name.clone(),
            s.version.to_string(),
            s.key.clone(),
            s.state.clone(),
            s.step.clone().unwrap_or_default(),
            output::time(s.created_at),
        ]
    });
    table(
        ["ID", "NAME", "VERSION", "KEY", "STATE", "STEP", "STARTED"],
        rows,
    )
}

pub fn show(saga: &Whole) -> String {
    let Summary {
        name, key, version, ..
    } = &saga.summary;
    let title = format!(
        "{name} {key:?} (version {version}) is {}.",
        standing(&saga.summary)
    );
    format!(
        "{}\n{}\n\n{}\n\n{}",
        printable(&title),
        facts(saga),
        tree(&saga.steps),
        history(saga)
    )
}

fn facts(saga: &Whole) -> String {
    let in_its_service = |command: String| format!("in its service: outbox-relay saga {command}");
    let facts = [
        ("started", Some(output::time(saga.summary.created_at))),
        ("last move", Some(saga.summary.last_move.to_string())),
        (
            "parent",
            saga.parent
                .as_ref()
                .map(|id| in_its_service(format!("show {id}"))),
        ),
        (
            "child",
            saga.child_key
                .as_ref()
                .map(|key| in_its_service(format!("list --key '{key}'"))),
        ),
        (
            "data",
            saga.data
                .as_ref()
                .map(|data| clipped(&data.to_string(), 2000)),
        ),
        (
            "unread signals",
            Some(clipped(&saga.unread_signals.join(", "), 2000)).filter(|text| !text.is_empty()),
        ),
        ("problem", saga.problem.clone()),
        ("next", saga.problem.as_ref().map(|_| next_step(saga))),
    ];
    table(
        ["", ""],
        facts
            .into_iter()
            .filter_map(|(label, value)| Some([label.into(), value?])),
    )
}

fn next_step(saga: &Whole) -> String {
    let Summary { id, last_move, .. } = &saga.summary;
    if saga.needs_reversal() {
        format!("reverse the step, then: outbox-relay saga resolve {id} --ok --at-move {last_move}")
    } else {
        format!("mend the cause, then: outbox-relay saga retry {id}")
    }
}

fn tree(steps: &[StepView]) -> String {
    let rows = steps
        .iter()
        .filter(|view| view.step.state != "skipped")
        .map(|view| {
            let undo = view.undo.as_ref().filter(|undo| undo.state != "ahead");
            let undo = undo
                .map(|undo| format!(", undo {}", undo.state))
                .unwrap_or_default();
            let pivot = if view.is_pivot { " (pivot)" } else { "" };
            [
                format!("{}{}{pivot}", "  ".repeat(view.depth), view.label),
                format!("{}{undo}", view.step.state),
                view.action.clone(),
            ]
        });
    table(["STEP", "STATE", "WHAT"], rows)
}

fn history(saga: &Whole) -> String {
    let row = |line: &HistoryLine| {
        (line.event != "skipped").then(|| {
            [
                format!(
                    "+{:.3}s",
                    (line.at - saga.summary.created_at).as_seconds_f64()
                ),
                line.step.clone().unwrap_or_default(),
                line.event.clone(),
                clipped(line.detail.as_deref().unwrap_or_default(), 200),
            ]
        })
    };
    let (first, between, last) = saga.abridged_history();
    let gap = [
        "…",
        "",
        "",
        &format!("{between} more lines: --json has them"),
    ]
    .map(String::from);
    let rows = first
        .iter()
        .filter_map(row)
        .chain((between > 0).then_some(gap));
    table(
        ["TIME", "STEP", "EVENT", "DETAIL"],
        rows.chain(last.iter().filter_map(row)),
    )
}
