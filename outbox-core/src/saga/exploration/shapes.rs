//! The plans that are explored, each written as a line of text.
//!
//! | Word | Is |
//! |---|---|
//! | `step`, `external`, `deferred`, `local`, `child` | a step with that kind of [`Participant`] |
//! | `aging` | a step whose commands may expire, and whose records may be pruned |
//! | `pivot`, `signal`, `sleep`, `refuse` | that kind of step |
//! | `noted_sleep` | a sleep with an `on_reply` |
//! | `each2/1(…)` | a `for_each` over no item or 2, with 1 at once |
//! | `choose(branch(…) …)`, `race(signal(…) sleep(…))`, `repeat(…)` | those blocks. A `repeat` runs twice at most |
//! | `&step`, `step?` | alongside the last step; with `only_if` |
//! | `deadline`, `as_child` | the saga has a deadline; it is a child that its parent may undo |

use std::time::Duration;

use crate::saga::plan::{Action, Kind, Plan, Step};

pub const SMALL: [&str; 20] = [
    "deferred pivot",
    "pivot deferred",
    "aging pivot",
    "pivot aging",
    "local local pivot local",
    "local? &step pivot",
    "child pivot child",
    "as_child deadline local step",
    "deadline step? signal sleep pivot",
    "step? &step? pivot signal",
    "each2/2(step)",
    "each2/1(step) refuse?",
    "each3/2(local)",
    "pivot each2/2(step)",
    "each2/1(each2/1(local))",
    "each2/2(choose(branch(local) branch(refuse)))",
    "step choose(branch(step) branch(local refuse) branch())? pivot",
    "deadline step race(signal(step) signal(refuse) noted_sleep()) pivot race(signal() signal())",
    "repeat(step noted_sleep) pivot",
    "pivot repeat(race(signal(step) sleep()))",
];

pub const LARGE: [&str; 13] = [
    "each2/2(step) pivot",
    "each2/1(step local)",
    "each2/1(each2/2(local)) refuse?",
    "step deferred pivot",
    "external &aging pivot",
    "each2/2(child) pivot",
    "each2/1(external)",
    "each3/2(step)",
    "each2/2(local sleep) pivot",
    "each2/2(repeat(race(signal() sleep(refuse?)))) pivot",
    "deadline each2/1(repeat(local)) pivot",
    "as_child each2/2(step)",
    "each2/1(step) race(signal() sleep(refuse))? choose(branch(deferred) branch(local)) pivot",
];

/// What handles a step's command.
#[derive(Clone, Copy, PartialEq)]
pub enum Participant {
    Transactional,
    Aging,
    External,
    Deferred,
    /// The orchestrator, in a direct step.
    Local,
    /// A saga. It does here what the shapes with `as_child` show that a child does.
    Child,
}

pub struct Choices {
    pub participant: Participant,
    pub may_skip: bool,
    pub items: u32,
}

pub struct Shape {
    pub text: String,
    pub plan: Plan,
    pub is_child: bool,
    /// One for each step of the plan.
    pub choices: Vec<Choices>,
}

impl Shape {
    pub fn parse(text: &str) -> Self {
        let plan = Plan {
            name: "p".into(),
            version: 1,
            steps: Vec::new(),
            deadline: None,
        };
        let mut shape = Self {
            text: text.into(),
            plan,
            is_child: false,
            choices: Vec::new(),
        };
        let (mut parent, mut last) = (None, 0);
        let spaced = text
            .replace('(', " ( ")
            .replace(')', " ) ")
            .replace('?', " ? ");
        for word in spaced.split_whitespace() {
            match word {
                "deadline" => shape.plan.deadline = Some(Duration::ZERO),
                "as_child" => shape.is_child = true,
                "?" => shape.choices[last].may_skip = true,
                "(" => parent = Some(last),
                ")" => {
                    last = parent.unwrap();
                    if shape.plan.steps[last].action == Action::Repeat {
                        shape.add("until", parent);
                    }
                    parent = shape.plan.steps[last].parent;
                }
                _ => last = shape.add(word, parent),
            }
        }
        shape
    }

    fn add(&mut self, word: &str, parent: Option<usize>) -> usize {
        let steps = &mut self.plan.steps;
        let index = steps.len();
        let (word, stage) = match word.strip_prefix('&') {
            Some(word) => (word, steps[index - 1].stage),
            None => (word, index),
        };
        let each = word
            .strip_prefix("each")
            .and_then(|counts| counts.split_once('/'));
        let (items, limit) = each.map_or((0, 2), |(items, limit)| {
            (items.parse().unwrap(), limit.parse().unwrap())
        });
        let action = match word {
            "step" | "pivot" | "aging" | "external" | "deferred" | "local" => {
                Action::Command("c".into())
            }
            "child" => Action::Child("c".into()),
            "signal" => Action::Signal("s".into()),
            "sleep" | "noted_sleep" => Action::Sleep,
            "refuse" => Action::Refuse,
            "choose" => Action::Choose,
            "branch" => Action::Branch,
            "race" => Action::FirstOf,
            "repeat" => Action::Repeat,
            "until" => Action::Until,
            _ if each.is_some() => Action::ForEach,
            _ => panic!("no such word: {word}"),
        };
        let participant = match word {
            "aging" => Participant::Aging,
            "external" => Participant::External,
            "deferred" => Participant::Deferred,
            "local" => Participant::Local,
            "child" => Participant::Child,
            _ => Participant::Transactional,
        };
        let kind = match steps.iter().any(|step| step.kind == Kind::Pivot) {
            true => Kind::Forward,
            false if word == "pivot" => Kind::Pivot,
            false => Kind::Undoable,
        };
        let has_undo = kind == Kind::Undoable && action.is_command();
        steps.push(Step {
            has_undo,
            reads_reply: word == "noted_sleep",
            retries: 1,
            parent,
            limit,
            is_local: participant == Participant::Local,
            is_patient: participant == Participant::Child,
            ..Step::new(&index.to_string(), stage, kind, action)
        });
        for around in self.plan.loops_around(index) {
            self.plan.steps[around].has_undo |= has_undo;
        }
        self.choices.push(Choices {
            participant,
            may_skip: false,
            items,
        });
        index
    }
}

/// Every list of this many steps: with the pivot anywhere or nowhere, with no group or any one run
/// of steps as a group, and with a first step that is transactional or external. Among four steps,
/// a group has two.
pub fn lists(length: usize) -> Vec<String> {
    let groups = (0..length).flat_map(|first| (first + 1..length).map(move |last| first..last + 1));
    let groups = groups.filter(|group| length < 4 || group.len() == 2);
    let mut lists = Vec::new();
    for group in groups.chain(std::iter::once(length..length)) {
        for pivot in (0..=length).filter(|pivot| !group.contains(pivot)) {
            let words = (0..length).map(|index| match index {
                _ if index == pivot => "pivot",
                _ if index > group.start && group.contains(&index) => "&step",
                _ => "step",
            });
            let list = Vec::from_iter(words).join(" ");
            lists.extend(
                list.strip_prefix("step")
                    .map(|rest| format!("external{rest}")),
            );
            lists.push(list);
        }
    }
    lists
}
