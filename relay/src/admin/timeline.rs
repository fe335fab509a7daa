//! A saga's steps and undos with their state and times, as a person wants to see them.

use chrono::{DateTime, Utc};
use outbox_core::saga::{
    plan::{Action, Kind, Plan},
    progress::{Phase, Progress},
    requests::HistoryLine,
};
use serde::Serialize;

#[derive(Serialize)]
pub struct StepView {
    pub name: String,
    /// Steps of one stage run side by side.
    pub stage: usize,
    pub is_pivot: bool,
    /// The command, the signal, or `sleep`.
    pub action: String,
    pub step: Leg,
    pub undo: Option<Leg>,
}

/// A step, or its undo.
#[derive(Serialize)]
pub struct Leg {
    /// `ahead`, `waiting`, `stuck`, `done`, `skipped`, `refused` or `unknown`.
    pub state: &'static str,
    pub began: Option<DateTime<Utc>>,
    pub ended: Option<DateTime<Utc>>,
    pub sends: usize,
}

/// `is_stuck` is the saga's own state. After a failed closure it is stuck, although no step is.
pub(super) fn steps(
    plan: &Plan,
    progress: &Progress,
    history: &[HistoryLine],
    is_stuck: bool,
) -> Vec<StepView> {
    let views = plan.steps.iter().zip(&progress.steps).map(|(step, phase)| {
        let lines = Vec::from_iter(
            history
                .iter()
                .filter(|line| line.step.as_ref() == Some(&step.name)),
        );
        let (doing, undoing) = lines.split_at(
            lines
                .iter()
                .position(|line| line.event == "undo began")
                .unwrap_or(lines.len()),
        );
        let past = if doing.iter().any(|line| line.event == "ok") {
            "done"
        } else {
            "unknown"
        };
        let (state, undo_state) = match phase {
            Phase::Open(attempt) => {
                let open = if attempt.stuck.is_some() || is_stuck && progress.stuck().is_none() {
                    "stuck"
                } else {
                    "waiting"
                };
                if attempt.undo {
                    (past, open)
                } else {
                    (open, "ahead")
                }
            }
            Phase::Undone => (past, "done"),
            Phase::Ahead => ("ahead", "ahead"),
            Phase::Done => ("done", "ahead"),
            Phase::Skipped => ("skipped", "ahead"),
            Phase::Refused => ("refused", "ahead"),
            Phase::Unknown => ("unknown", "ahead"),
        };
        StepView {
            name: step.name.clone(),
            stage: step.stage,
            is_pivot: step.kind == Kind::Pivot,
            action: match &step.action {
                Action::Command(name) | Action::Signal(name) => name.clone(),
                Action::Sleep => "sleep".into(),
            },
            step: leg(state, doing),
            undo: step.has_undo.then(|| leg(undo_state, undoing)),
        }
    });
    views.collect()
}

fn leg(state: &'static str, lines: &[&HistoryLine]) -> Leg {
    Leg {
        state,
        began: lines.first().map(|line| line.at),
        ended: lines
            .last()
            .map(|line| line.at)
            .filter(|_| state != "waiting"),
        sends: lines
            .iter()
            .filter(|line| {
                ["began", "undo began", "sent again", "retried"].contains(&line.event.as_str())
            })
            .count(),
    }
}
