//! A saga's steps and undos with their state and times, as a person wants to see them.
//!
//! The tree is given as a list, in which each block comes just before what is inside it.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Utc};
use outbox_core::saga::{
    path::{ItemId, StepId},
    plan::{Action, Kind, Plan},
    progress::{Loop, Phase, Progress},
    requests::HistoryLine,
};
use serde::Serialize;

/// Of one loop. The others are only counted.
const ITEMS_SHOWN: usize = 10;
/// The states of items, from the most telling to the least.
const ITEM_STATES: [&str; 8] = [
    "stuck", "refused", "waiting", "unknown", "undone", "stopped", "done", "ahead",
];

#[derive(Serialize)]
pub struct StepView {
    /// Its path, such as `lines[3].reserve`.
    pub name: String,
    /// Its own part of that path.
    pub label: String,
    /// How many blocks, branches and items it is inside.
    pub depth: usize,
    /// Steps of one stage run side by side.
    pub stage: usize,
    pub is_pivot: bool,
    /// The command, the signal, or the kind of step.
    pub action: String,
    pub step: Leg,
    pub undo: Option<Leg>,
}

/// A step, or its undo.
#[derive(Serialize)]
pub struct Leg {
    /// `ahead`, `waiting`, `stuck`, `done`, `skipped`, `refused` or `unknown`. What is no
    /// command may also be `stopped`, and an item `undone`.
    pub state: &'static str,
    pub began: Option<DateTime<Utc>>,
    pub ended: Option<DateTime<Utc>>,
    pub sends: usize,
}

/// The phases of the items that are not in flight, by their loop's path and their number.
pub(super) type Retired = HashMap<(String, u32), Vec<Phase>>;

pub(super) fn steps(
    plan: &Plan,
    progress: &Progress,
    retired: &Retired,
    history: &[HistoryLine],
) -> Vec<StepView> {
    let mut lines = HashMap::<_, Vec<_>>::new();
    for line in history {
        lines
            .entry(line.step.as_deref().unwrap_or_default())
            .or_default()
            .push(line);
    }
    let mut tree = Tree {
        plan,
        retired,
        lines,
        is_undoing: progress.undoing.is_some(),
        views: Vec::new(),
    };
    tree.add_sequence(StepId::FIRST, &progress.steps);
    tree.views
}

struct Tree<'a> {
    plan: &'a Plan,
    retired: &'a Retired,
    /// By the step's path.
    lines: HashMap<&'a str, Vec<&'a HistoryLine>>,
    is_undoing: bool,
    views: Vec<StepView>,
}

impl<'a> Tree<'a> {
    /// `phases` are those of the steps from `first` on.
    fn add_sequence(&mut self, first: StepId, phases: &'a [Phase]) {
        let mut step = first.step;
        while let Some(phase) = phases
            .get(step - first.step)
            .filter(|_| step < self.plan.steps.len())
        {
            let id = first.at(step);
            self.views.push(self.view(id, phase));
            step += 1;
            if let Phase::Loop(state) = phase {
                self.add_items(id, state);
                step = self.plan.inside(id.step).end;
            }
        }
    }

    fn add_items(&mut self, of_loop: StepId, state: &'a Loop) {
        let path = self.plan.path(of_loop);
        let mut items = Vec::from_iter((0..state.count).map(|index| {
            let phases = state
                .live
                .get(&index)
                .or_else(|| self.retired.get(&(path.clone(), index)));
            let phases = phases.map_or(&[][..], Vec::as_slice);
            (index, self.item_state(phases), phases)
        }));
        // A `repeat`'s latest iterations say the most.
        if self.plan.steps[of_loop.step].action == Action::Repeat {
            items.reverse();
        }
        items.sort_by_key(|(_, state, _)| ITEM_STATES.iter().position(|other| other == state));
        let others = items.split_off(items.len().min(ITEMS_SHOWN));
        items.sort_by_key(|(index, ..)| *index);
        for (index, state, phases) in items {
            self.views
                .push(self.item_view(of_loop, &index.to_string(), state, String::new()));
            self.add_sequence(ItemId { of_loop, index }.step(of_loop.step + 1), phases);
        }
        let mut counts = BTreeMap::<_, usize>::new();
        others
            .iter()
            .for_each(|(_, state, _)| *counts.entry(*state).or_default() += 1);
        for (state, count) in counts {
            self.views
                .push(self.item_view(of_loop, "…", state, format!("{count} more")));
        }
    }

    fn item_state(&self, phases: &[Phase]) -> &'static str {
        // The steps inside a nested loop stay ahead here, so they cannot tell.
        let is_unfinished = |phase: &Phase| match phase {
            Phase::Loop(state) => Some(!state.is_done),
            Phase::Ahead => Some(true),
            _ => None,
        };
        let is_cut_short = self.is_undoing && phases.iter().find_map(is_unfinished) == Some(true);
        let states = phases.iter().filter_map(|phase| match phase {
            Phase::Ahead | Phase::Skipped => None,
            Phase::Open(attempt) if attempt.stuck.is_some() => Some("stuck"),
            Phase::Open(_) => Some("waiting"),
            Phase::Loop(state) => {
                let live = state.live.values().map(|phases| self.item_state(phases));
                most_telling(live.chain([if state.reopened > 0 { "undone" } else { "done" }]))
            }
            Phase::Done => Some("done"),
            Phase::Refused => Some("refused"),
            Phase::Unknown => Some("unknown"),
            Phase::Undone => Some("undone"),
        });
        let has_begun = phases.iter().any(|phase| *phase != Phase::Ahead);
        match most_telling(states) {
            None | Some("done") if has_begun && is_cut_short => "stopped",
            None if has_begun => "done",
            state => state.unwrap_or("ahead"),
        }
    }

    fn depth(&self, id: StepId) -> usize {
        self.plan.around(id.step).count() + id.indexes.len()
    }

    fn item_view(
        &self,
        of_loop: StepId,
        number: &str,
        state: &'static str,
        action: String,
    ) -> StepView {
        StepView {
            name: format!("{}[{number}]", self.plan.path(of_loop)),
            label: format!("[{number}]"),
            depth: self.depth(of_loop) + 1,
            stage: self.plan.steps[of_loop.step].stage,
            is_pivot: false,
            action,
            step: leg(state, &[]),
            undo: None,
        }
    }

    fn view(&self, id: StepId, phase: &Phase) -> StepView {
        let step = &self.plan.steps[id.step];
        let name = self.plan.path(id);
        let lines = self.lines.get(name.as_str()).map_or(&[][..], Vec::as_slice);
        let undo_began = lines.iter().position(|line| line.event == "undo began");
        let (doing, undoing) = lines.split_at(undo_began.unwrap_or(lines.len()));
        let past = if doing.iter().any(|line| line.event == "ok") {
            "done"
        } else {
            "unknown"
        };
        let open = self.item_state(std::slice::from_ref(phase));
        let (state, undo_state) = match phase {
            Phase::Open(attempt) if attempt.undo => (past, open),
            Phase::Undone => (past, "done"),
            Phase::Unknown if !step.action.is_command() => ("stopped", "ahead"),
            Phase::Skipped => ("skipped", "ahead"),
            Phase::Loop(state) if state.is_done => ("done", "ahead"),
            Phase::Loop(_) if self.is_undoing => ("stopped", "ahead"),
            Phase::Loop(_) if open != "stuck" => ("waiting", "ahead"),
            _ => (open, "ahead"),
        };
        let outer = step
            .parent
            .map_or("", |parent| &self.plan.steps[parent].name);
        let label = step.name.strip_prefix(outer).filter(|_| !outer.is_empty());
        let label = label.and_then(|rest| rest.trim_start_matches("[]").strip_prefix('.'));
        StepView {
            label: label.unwrap_or(&step.name).into(),
            name,
            depth: self.depth(id),
            stage: step.stage,
            is_pivot: step.kind == Kind::Pivot,
            action: describe(&step.action, phase),
            step: leg(state, doing),
            undo: (step.has_undo && step.action.is_command()).then(|| leg(undo_state, undoing)),
        }
    }
}

fn most_telling(states: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    states.min_by_key(|state| ITEM_STATES.iter().position(|other| other == state))
}

fn describe(action: &Action, phase: &Phase) -> String {
    match (action, phase) {
        (Action::Command(name) | Action::Signal(name), _) => name.clone(),
        (Action::Child(name), _) => format!("child saga, by {name}"),
        (Action::ForEach, Phase::Loop(state)) => format!("for each of {}", state.count),
        (Action::ForEach, _) => "for each".into(),
        (Action::Repeat, _) => "repeat".into(),
        (Action::Sleep, _) => "sleep".into(),
        (Action::Choose, _) => "choose".into(),
        (Action::FirstOf, _) => "first of".into(),
        (Action::Branch | Action::Refuse | Action::Until, _) => String::new(),
    }
}

fn leg(state: &'static str, lines: &[&HistoryLine]) -> Leg {
    let is_send = |event: &str| ["began", "undo began", "sent again", "retried"].contains(&event);
    Leg {
        state,
        began: lines.first().map(|line| line.at),
        ended: lines
            .last()
            .map(|line| line.at)
            .filter(|_| state != "waiting"),
        sends: lines.iter().filter(|line| is_send(&line.event)).count(),
    }
}
