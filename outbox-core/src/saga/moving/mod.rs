//! Turns events into the rows that must be written. It calls the saga's closures, and writes
//! nothing.
//!
//! One move may take several events. It applies them all, and only then begins what comes next.

mod beginning;
mod ending;

use std::collections::{BTreeSet, VecDeque};

use super::{
    code::{Code, Input},
    data::Stored,
    moves::{Line, Moves, Saved, SideEffect, StepOf},
    path::StepId,
    progress::{Progress, State},
    record::Record,
    transition::{Decision, Effect, Event, transition},
};
use crate::{Error, database::Driver};

/// One saga, in the middle of a move.
pub struct Moving<'a> {
    /// For reading the saga's items, and its data if that is large.
    conn: &'a mut dyn Driver,
    saga: &'a mut Record,
    code: Option<&'a Code>,
    before: Progress,
    moves: Moves,
    lines: Vec<Line>,
    closed: BTreeSet<StepId>,
    /// The steps that this move has sent, or has begun to wait for.
    opened: BTreeSet<StepId>,
    has_new_data: bool,
    must_advance: bool,
    /// Otherwise a later move of a worker begins what comes next.
    may_advance: bool,
    /// This move inserts the saga, so a mistake can be told to its caller.
    is_start: bool,
}

impl<'a> Moving<'a> {
    /// Without `code`, whatever needs a closure is left to a worker.
    pub fn new(conn: &'a mut dyn Driver, saga: &'a mut Record, code: Option<&'a Code>) -> Self {
        Self {
            before: saga.progress.clone(),
            conn,
            saga,
            code,
            moves: Moves::default(),
            lines: Vec::new(),
            closed: BTreeSet::new(),
            opened: BTreeSet::new(),
            has_new_data: false,
            must_advance: false,
            may_advance: code.is_some(),
            is_start: false,
        }
    }

    pub fn as_start(self) -> Self {
        Self {
            is_start: true,
            ..self
        }
    }

    pub fn without_advancing(self) -> Self {
        Self {
            may_advance: false,
            ..self
        }
    }

    /// The moves that follow from this one event.
    pub async fn only(mut self, event: Event, body: &[u8]) -> Result<Moves, Error> {
        self.apply(event, body).await?;
        self.finish().await
    }

    /// `body` is the reply that came with the event.
    pub async fn apply(&mut self, event: Event, body: &[u8]) -> Result<(), Error> {
        if matches!(event, Event::Advance) {
            self.must_advance = true;
            return Ok(());
        }
        self.run(event, body).await
    }

    pub async fn finish(mut self) -> Result<Moves, Error> {
        while self.may_advance && std::mem::take(&mut self.must_advance) {
            self.run(Event::Advance, &[]).await?;
        }
        if self.must_advance {
            self.moves.for_worker.push(self.saga.id.clone());
        }
        Ok(self.into_moves())
    }

    async fn run(&mut self, event: Event, body: &[u8]) -> Result<(), Error> {
        let mut events = VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            let saga = &mut *self.saga;
            let effects = transition(&saga.plan, &mut saga.progress, event);
            for effect in effects.map_err(|reason| saga.objects(reason))? {
                // Turning back gives up every open step, so those that are to be skipped go first.
                let rank = |event: &Event| match event {
                    Event::Decided(_, Decision::Skip) => 0,
                    Event::Reply(..) => 2,
                    _ => 1,
                };
                if let Some(next) = self.perform(effect, body).await? {
                    events.insert(
                        events.partition_point(|other| rank(other) <= rank(&next)),
                        next,
                    );
                }
            }
        }
        Ok(())
    }

    /// Returns the event that follows from the effect, if one does.
    async fn perform(&mut self, effect: Effect, body: &[u8]) -> Result<Option<Event>, Error> {
        let plan = self.saga.plan.clone();
        match effect {
            Effect::Advance => self.must_advance = true,
            Effect::Begin(call) => return self.begin(call).await,
            Effect::Repeat { call, sends_left } => self.open(call, sends_left, None)?,
            Effect::Hasten { id, failures } => self.side_effect(SideEffect::Hasten {
                step: plan.path(id),
                failures,
                backoff: plan.steps[id.step].backoff,
            }),
            Effect::Close(id) => self.close(id),
            Effect::Absorb(id) => self.absorb(id, body).await?,
            Effect::Elapsed(call) => {
                let call = call.correlation_id(&self.saga.id, &plan);
                self.side_effect(SideEffect::PostOk { call });
            }
            Effect::Fold(id, count) => {
                let items = self
                    .saga
                    .items
                    .all_values(self.conn, &plan, id, count)
                    .await?;
                self.absorb(id, items.as_bytes()).await?;
            }
            Effect::Retire(item, phases) => self.saga.items.set_phases(item, phases),
            Effect::Reopen(item) => {
                let phases = self.saga.items.phases(self.conn, &plan, item).await?;
                return Ok(Some(Event::Reopened(item, phases)));
            }
            Effect::Answer(answer) => self.answer_parent(answer).await?,
            Effect::Finish => self.end(),
            Effect::Release(steps) => self.release(steps)?,
            Effect::Contradiction => {
                let plan = plan.name.clone();
                self.side_effect(SideEffect::AlertContradiction { plan });
            }
            Effect::Note { id, event, detail } => {
                let step = id.map(|id| plan.path(id));
                self.lines.push(Line {
                    step,
                    event,
                    detail,
                });
            }
        }
        Ok(None)
    }

    fn closures(&self) -> Result<&'a Code, Error> {
        self.code.ok_or_else(|| {
            Error::Invalid("only a worker that has the saga's plan can do this".into())
        })
    }

    async fn input(&mut self, id: StepId) -> Result<Input, Error> {
        let code = self.closures()?;
        self.saga.input(self.conn, code, id).await
    }

    fn side_effect(&mut self, side_effect: SideEffect) {
        self.moves.add_side_effect(&self.saga.id, side_effect);
    }

    fn close(&mut self, id: StepId) {
        self.closed.insert(id);
        // A step's row holds one command. Its undo must follow in another move.
        self.may_advance &= !self.opened.contains(&id);
        if !self.moves.side_effects.is_empty() {
            let path = self.saga.plan.path(id);
            self.moves.side_effects.retain(
                |(_, other)| !matches!(other, SideEffect::Hasten { step, .. } if *step == path),
            );
        }
    }

    async fn absorb(&mut self, id: StepId, reply: &[u8]) -> Result<(), Error> {
        let code = self.closures()?;
        let Some(absorb) = &code.steps[id.step].absorb else {
            return Ok(());
        };
        match self.saga.item_of(id) {
            Some(item) => {
                let value = self
                    .saga
                    .items
                    .value(self.conn, &self.saga.plan, item)
                    .await?;
                self.saga.items.set_value(item, absorb(&value, reply)?);
            }
            None => {
                let data = self.saga.fresh_data(self.conn, code).await?;
                self.saga.data = Some(Stored::new(absorb(data.text(), reply)?));
                self.has_new_data = true;
            }
        }
        Ok(())
    }

    fn into_moves(self) -> Moves {
        let Self {
            saga,
            before,
            mut moves,
            lines,
            closed,
            has_new_data,
            ..
        } = self;
        let (id, now) = (&saga.id, &saga.progress);
        if *now == before && closed.is_empty() && lines.is_empty() {
            return moves;
        }
        moves.add_history(id, lines);
        moves.items.extend(saga.items.take_changes(&saga.plan));
        moves.closed.extend(closed.into_iter().map(|step| StepOf {
            saga: id.clone(),
            step: saga.plan.path(step),
        }));
        let has_moved =
            (&now.steps, &now.undoing, now.ended) != (&before.steps, &before.undoing, before.ended);
        // A branch that stays stuck while another moves keeps its dead letter too.
        let stays_stuck = saga.is_marked_stuck
            && (!has_moved || now.stuck().is_some() && now.stuck() == before.stuck());
        if !stays_stuck {
            saga.named_step = None;
        }
        let new_data = saga.data.as_ref().filter(|_| has_new_data);
        moves.sagas.push(Saved {
            id: id.clone(),
            state: if stays_stuck {
                State::Stuck
            } else {
                now.state()
            },
            step: saga.current_step(),
            progress: now.clone(),
            data: new_data.map(|data| data.text().into()),
        });
        if !stays_stuck {
            saga.update_stuck_mark(&mut moves);
        }
        moves
    }
}
