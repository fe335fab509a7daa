//! One saga, as a move sees it.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde_json::{Map, Value};

use super::{
    code::{Code, Input},
    data::Stored,
    items::Items,
    moves::{Moves, SideEffect},
    path::{ItemId, StepId},
    plan::{Action, Plan},
    progress::{Attempt, Progress, Stuck},
};
use crate::{
    Error, Objection,
    database::{self, Driver},
};

/// What a child saga's `step` is while it waits for its parent to end.
const PARENT: &str = "(parent)";

const REVERSE_BY_HAND: &str = "the step was resolved by hand, \
    so its participant has undone only what it did itself, \
    which may be nothing. Check the step's effect, reverse whatever is left of it, and then \
    resolve this undo as ok";

#[derive(Clone)]
pub struct Record {
    pub id: String,
    pub key: String,
    pub plan: Arc<Plan>,
    pub progress: Progress,
    /// Whether its row says `stuck`. That is also so when a closure failed, which `progress` knows
    /// nothing of.
    pub is_marked_stuck: bool,
    /// The step that its row names.
    pub named_step: Option<String>,
    /// Large data is read only when a closure needs it.
    pub data: Option<Arc<Stored>>,
    pub is_data_from_cache: bool,
    pub data_changed_at: Option<DateTime<Utc>>,
    pub items: Items,
    /// Each of its commands has these: its trace, and for a child, its root saga.
    pub headers: Map<String, Value>,
    /// When its row was last written, as of this reading.
    pub updated_at: DateTime<Utc>,
}

impl Record {
    pub async fn data(&mut self, conn: &mut dyn Driver, code: &Code) -> Result<Arc<Stored>, Error> {
        if self.data.is_none() {
            self.data = code.cache.get(&(self.id.clone(), self.data_changed_at));
            self.is_data_from_cache = self.data.is_some();
        }
        match self.data.clone() {
            Some(data) => Ok(data),
            None => self.read_data(conn, code).await,
        }
    }

    /// For data that is about to be written back. A repair by hand would not show in the cache.
    pub async fn fresh_data(
        &mut self,
        conn: &mut dyn Driver,
        code: &Code,
    ) -> Result<Arc<Stored>, Error> {
        match self.data.clone().filter(|_| !self.is_data_from_cache) {
            Some(data) => Ok(data),
            None => self.read_data(conn, code).await,
        }
    }

    async fn read_data(
        &mut self,
        conn: &mut dyn Driver,
        code: &Code,
    ) -> Result<Arc<Stored>, Error> {
        let read = "SELECT data, data_changed_at FROM outbox.read_saga($1::uuid)";
        let (text, changed_at) = database::one(conn, read, &[&self.id]).await?;
        let data = Stored::new(text);
        if self.progress.items > 0 {
            code.cache.put((self.id.clone(), changed_at), data.clone());
        }
        self.is_data_from_cache = false;
        Ok(self.data.insert(data).clone())
    }

    /// The item that a step's closures get, if it is inside a `for_each`.
    pub fn item_of(&self, id: StepId) -> Option<ItemId> {
        let mut items = self.plan.items_around(id).into_iter();
        items.rfind(|item| self.plan.steps[item.of_loop.step].action == Action::ForEach)
    }

    pub async fn input(
        &mut self,
        conn: &mut dyn Driver,
        code: &Code,
        id: StepId,
    ) -> Result<Input, Error> {
        let item = match self.item_of(id) {
            Some(item) => Some(self.items.value(conn, &self.plan, item).await?),
            None => None,
        };
        let data = self.data(conn, code).await?;
        Ok(Input { data, item })
    }

    /// The step that a person would ask about.
    pub fn current(&self) -> Option<(StepId, &Attempt)> {
        let blamed = self.named_step.as_deref().filter(|_| self.is_marked_stuck);
        self.progress.current(&self.plan, blamed)
    }

    /// The step that it waits for, as lists show it.
    pub fn current_step(&self) -> Option<String> {
        let open = self.current().map(|(id, _)| self.plan.path(id));
        open.or_else(|| self.progress.waits_for_parent().then(|| PARENT.into()))
    }

    pub fn objects(&self, reason: Objection) -> Error {
        Error::NotAllowed {
            saga: self.plan.name.clone(),
            key: self.key.clone(),
            reason,
        }
    }

    /// Closes the saga's dead letter, and writes a new one if a step is stuck.
    pub fn update_stuck_mark(&mut self, moves: &mut Moves) {
        if std::mem::take(&mut self.is_marked_stuck) {
            let state = self.progress.state();
            moves.add_side_effect(&self.id, SideEffect::ClearStuck { state });
        }
        let Some((id, attempt)) = self.progress.stuck() else {
            return;
        };
        let (what, no_error) = match (attempt.stuck, &self.plan.steps[id.step].action) {
            (Some(Stuck::Refused), _) => ("was refused", ""),
            (Some(Stuck::ResolvedByHand | Stuck::OutcomeUnknown), _) => {
                ("needs a person", REVERSE_BY_HAND)
            }
            (_, Action::Until) => ("ran out of iterations", ""),
            (_, action) if action.is_command() => ("ran out of retries", "nobody answered"),
            _ => ("got no signal", "nobody answered"),
        };
        let step = self.plan.path(id);
        let error = format!(
            "the {} {step} of {} {what}: {}",
            if attempt.undo { "undo of" } else { "step" },
            self.plan.name,
            attempt.error.as_deref().unwrap_or(no_error),
        );
        self.is_marked_stuck = true;
        let sends = attempt.sends;
        moves.add_side_effect(&self.id, SideEffect::MarkStuck { step, sends, error });
    }
}
