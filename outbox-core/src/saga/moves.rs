//! The rows that sagas' moves write: the argument of `outbox.save_moves`.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::{
    plan::is_default,
    progress::{Call, Phase, Progress, State},
};
use crate::database::seconds;

/// Declares [`Moves`], which is only lists, and its `append`.
macro_rules! moves {
    ($($(#[$meta:meta])* $list:ident: $row:ty,)*) => {
        /// A saga is in it once at most.
        #[derive(Default, Serialize)]
        pub struct Moves {
            $($(#[$meta])* #[serde(skip_serializing_if = "Vec::is_empty")] pub $list: Vec<$row>,)*
        }

        impl Moves {
            pub fn append(&mut self, other: Self) {
                $(self.$list.extend(other.$list);)*
            }
        }
    };
}

moves! {
    sagas: Saved,
    items: SavedItem,
    lines: HistoryRow,
    sends: Send,
    local_steps: LocalStep,
    waits: Wait,
    /// Steps that no longer have a deadline, even if they were sent in this same move.
    closed: StepOf,
    /// Sagas whose next move needs a worker that has their closures.
    for_worker: String,
    verdicts: Verdict,
    releases: Release,
    ended: Ended,
    /// One for each of `sends`.
    #[serde(skip)]
    payloads: Vec<u8>,
    #[serde(skip)]
    side_effects: (String, SideEffect),
}

#[derive(Serialize)]
pub struct Saved {
    pub id: String,
    pub state: State,
    pub step: Option<String>,
    pub progress: Progress,
    pub data: Option<String>,
}

/// What is `None` stays as it is.
#[derive(Serialize)]
pub struct SavedItem {
    pub saga: String,
    /// The loop's path.
    pub step: String,
    pub number: u32,
    pub value: Option<String>,
    pub phases: Option<Vec<Phase>>,
}

/// All lines of one move.
#[derive(Serialize)]
pub struct HistoryRow {
    pub saga: String,
    #[serde(flatten)]
    pub first: Line,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub more: Vec<Line>,
}

#[derive(Serialize)]
pub struct Line {
    #[serde(skip_serializing_if = "is_default")]
    pub step: Option<String>,
    pub event: &'static str,
    #[serde(skip_serializing_if = "is_default")]
    pub detail: Option<String>,
}

#[derive(Serialize)]
pub struct Send {
    pub saga: String,
    pub step: String,
    pub call: String,
    pub seconds: f64,
    pub sends_left: u32,
    pub service: Option<String>,
    /// With none, the stored command is sent again.
    pub name: Option<String>,
    pub content_type: Option<&'static str>,
    pub headers: Map<String, Value>,
}

/// A direct step, for the inbox.
#[derive(Clone, Serialize)]
pub struct LocalStep {
    pub call: String,
    pub name: String,
    pub headers: Map<String, Value>,
    #[serde(skip)]
    pub typed_call: Call,
}

#[derive(Serialize)]
pub struct Wait {
    pub saga: String,
    pub step: String,
    pub call: Option<String>,
    pub seconds: f64,
    /// For the name of each signal that it takes, the path of the step that gets it.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub signals: Map<String, Value>,
    /// The numbers of the `for_each` items that it is in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<u32>,
}

#[derive(Serialize)]
pub struct StepOf {
    pub saga: String,
    pub step: String,
}

/// Tells each child saga that a step has started how their parent ended.
#[derive(Serialize)]
pub struct Verdict {
    pub saga: String,
    /// The step's name in the plan.
    pub step: String,
    /// The message's name.
    pub name: String,
    pub is_completed: bool,
}

#[derive(Serialize)]
pub struct Release {
    pub saga: String,
    /// The step's name in the plan.
    pub step: String,
    pub service: Option<&'static str>,
    /// For a child. Its locks are its root saga's, and last until that ends.
    #[serde(skip_serializing_if = "is_default")]
    pub root: Option<String>,
}

#[derive(Serialize)]
pub struct Ended {
    pub saga: String,
    /// The names in the plan of the steps whose rows in `saga_call` outlast the saga.
    pub kept_steps: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub root: Option<String>,
}

/// A write that is rare enough to have a statement of its own.
pub enum SideEffect {
    Hasten {
        step: String,
        failures: u32,
        backoff: Option<Duration>,
    },
    PostOk {
        call: String,
    },
    AlertContradiction {
        plan: String,
    },
    ClearStuck {
        state: State,
    },
    MarkStuck {
        step: String,
        sends: u32,
        error: String,
    },
    AnswerParent {
        /// The call that started the child.
        call: String,
        /// Whether this answers that call's undo.
        undo: bool,
        outcome: &'static str,
        body: Vec<u8>,
    },
}

impl Moves {
    /// Whether a saga ends with these.
    pub fn ends(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn add_history(&mut self, saga: &str, mut lines: Vec<Line>) {
        if !lines.is_empty() {
            let (saga, first) = (saga.into(), lines.remove(0));
            self.lines.push(HistoryRow {
                saga,
                first,
                more: lines,
            });
        }
    }

    pub fn add_side_effect(&mut self, saga: &str, side_effect: SideEffect) {
        self.side_effects.push((saga.into(), side_effect));
    }
}

impl Wait {
    /// A deadline that takes no signal.
    pub fn new(saga: &str, step: &str, call: Option<String>, timeout: Duration) -> Self {
        Self {
            saga: saga.into(),
            step: step.into(),
            call,
            seconds: seconds(timeout),
            signals: Map::new(),
            items: Vec::new(),
        }
    }
}
