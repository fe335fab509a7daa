//! Turns an event into the rows that must be written. It calls the saga's closures, and no
//! database.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use serde::Serialize;
use serde_json::{Map, Value};

use super::{
    code::{Code, CommandBuilder},
    plan::{Action, Kind, Plan},
    progress::{Call, Phase, Progress, State, Stuck},
    transition::{Effect, Event, transition},
};
use crate::{
    Error, Objection,
    database::{seconds, storable},
};

const REVERSE_BY_HAND: &str = "the step was resolved by hand, \
    so its participant has undone only what it did itself, \
    which may be nothing. Check the step's effect, reverse whatever is left of it, and then \
    resolve this undo as ok";

/// One saga, as its row has it.
pub struct Record {
    pub id: String,
    pub key: String,
    pub plan: Arc<Plan>,
    pub progress: Progress,
    /// Whether its row says `stuck`. That is also so when a closure failed, which `progress` knows
    /// nothing of.
    pub is_marked_stuck: bool,
    pub data: String,
    pub trace: Map<String, Value>,
}

/// What some sagas' moves write: the argument of `outbox.save_moves`. A saga is in it once at most.
#[derive(Default, Serialize)]
pub struct Moves {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sagas: Vec<Saved>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    lines: Vec<Line>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ended: Vec<Ended>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    releases: Vec<Release>,
    /// Steps that no longer have a deadline.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    closed: Vec<StepOf>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    sends: Vec<Send>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    waits: Vec<Wait>,
    /// Sagas whose next move needs a worker that has their closures.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub for_worker: Vec<String>,
    /// One for each of `sends`.
    #[serde(skip)]
    pub payloads: Vec<Vec<u8>>,
    #[serde(skip)]
    pub side_effects: Vec<(String, SideEffect)>,
}

#[derive(Serialize)]
pub struct Saved {
    id: String,
    state: State,
    pub step: Option<String>,
    progress: Progress,
    data: Option<String>,
}

#[derive(Serialize)]
struct Line {
    saga: String,
    step: Option<String>,
    event: &'static str,
    detail: Option<String>,
}

#[derive(Serialize)]
struct Ended {
    saga: String,
    /// The steps whose rows in `saga_call` outlast the saga.
    kept_steps: Vec<String>,
}

#[derive(Serialize)]
struct Release {
    saga: String,
    step: String,
    service: Option<&'static str>,
}

#[derive(Serialize)]
struct StepOf {
    saga: String,
    step: String,
}

#[derive(Serialize)]
struct Send {
    saga: String,
    step: String,
    call: String,
    seconds: f64,
    sends_left: u32,
    service: Option<&'static str>,
    /// With none, the stored command is sent again.
    name: Option<String>,
    content_type: Option<&'static str>,
    headers: Map<String, Value>,
}

#[derive(Serialize)]
struct Wait {
    saga: String,
    step: String,
    call: Option<String>,
    seconds: f64,
}

/// A write that is rare enough to have a statement of its own.
pub enum SideEffect {
    Hasten {
        step: String,
        failures: u32,
        backoff: Option<Duration>,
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
}

impl Moves {
    pub fn append(&mut self, other: Self) {
        let Self {
            sagas,
            lines,
            ended,
            releases,
            closed,
            sends,
            waits,
            for_worker,
            payloads,
            side_effects,
        } = other;
        self.sagas.extend(sagas);
        self.lines.extend(lines);
        self.ended.extend(ended);
        self.releases.extend(releases);
        self.closed.extend(closed);
        self.sends.extend(sends);
        self.waits.extend(waits);
        self.for_worker.extend(for_worker);
        self.payloads.extend(payloads);
        self.side_effects.extend(side_effects);
    }

    /// Only a line of history.
    pub fn note(saga: &str, event: &'static str, detail: &str) -> Self {
        let line = Line {
            saga: saga.into(),
            step: None,
            event,
            detail: Some(storable(detail)),
        };
        Self {
            lines: vec![line],
            ..Self::default()
        }
    }

    /// Whether a saga ends with these.
    pub fn ends(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn wait(&mut self, saga: &str, step: &str, call: Option<String>, timeout: Duration) {
        self.waits.push(Wait {
            saga: saga.into(),
            step: step.into(),
            call,
            seconds: seconds(timeout),
        });
    }
}

/// One saga, in the middle of a move.
struct Moving<'a> {
    saga: &'a mut Record,
    code: Option<&'a Code>,
    body: &'a [u8],
    moves: Moves,
    has_new_data: bool,
}

impl Record {
    /// `body` is the reply that came with the events. Without `code`, whatever needs a closure is
    /// left to a worker.
    pub fn decide(
        &mut self,
        code: Option<&Code>,
        events: Vec<Event>,
        body: &[u8],
    ) -> Result<Moves, Error> {
        let before = self.progress.clone();
        let mut moving = Moving {
            saga: self,
            code,
            body,
            moves: Moves::default(),
            has_new_data: false,
        };
        let mut events = VecDeque::from(events);
        while let Some(event) = events.pop_front() {
            let saga = &mut *moving.saga;
            let (progress, effects) = transition(&saga.plan, &saga.progress, event)
                .map_err(|reason| saga.objects(reason))?;
            saga.progress = progress;
            for effect in effects {
                events.extend(moving.perform(effect)?);
            }
        }
        Ok(moving.finish(&before))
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
            moves.side_effects.push((
                self.id.clone(),
                SideEffect::ClearStuck {
                    state: self.progress.state(),
                },
            ));
        }
        let Some((step, attempt)) = self.progress.stuck() else {
            return;
        };
        let step = &self.plan.steps[step];
        let what = match (attempt.stuck, &step.action) {
            (Some(Stuck::Refused), _) => "was refused",
            (Some(Stuck::ResolvedByHand), _) => "needs a person",
            (_, Action::Command(_)) => "ran out of retries",
            _ => "got no signal",
        };
        let no_error = if attempt.stuck == Some(Stuck::ResolvedByHand) {
            REVERSE_BY_HAND
        } else {
            "nobody answered"
        };
        let error = format!(
            "{}{} of {} {what}: {}",
            if attempt.undo {
                "the undo of "
            } else {
                "the step "
            },
            step.name,
            self.plan.name,
            attempt.error.as_deref().unwrap_or(no_error),
        );
        self.is_marked_stuck = true;
        moves.side_effects.push((
            self.id.clone(),
            SideEffect::MarkStuck {
                step: step.name.clone(),
                sends: attempt.sends,
                error,
            },
        ));
    }
}

impl<'a> Moving<'a> {
    fn closures(&self) -> Result<&'a Code, Error> {
        self.code.ok_or_else(|| {
            Error::Invalid("only a worker that has the saga's plan can do this".into())
        })
    }

    fn side_effect(&mut self, side_effect: SideEffect) {
        self.moves
            .side_effects
            .push((self.saga.id.clone(), side_effect));
    }

    /// Returns the event that follows from the effect, if one does.
    fn perform(&mut self, effect: Effect) -> Result<Option<Event>, Error> {
        let (plan, saga) = (self.saga.plan.clone(), self.saga.id.clone());
        let name = |step: usize| plan.steps[step].name.clone();
        match effect {
            Effect::Advance if self.code.is_some() => return Ok(Some(Event::Advance)),
            Effect::Advance => self.moves.for_worker = vec![saga],
            Effect::Begin(call) => {
                let step = &self.closures()?.steps[call.step];
                if let Some(condition) = step.condition.as_ref().filter(|_| !call.undo)
                    && !condition(&self.saga.data)?
                {
                    return Ok(Some(Event::Skip(call.step)));
                }
                let builder = if call.undo { &step.undo } else { &step.command };
                self.send(
                    call,
                    1 + u32::from(plan.steps[call.step].retries),
                    builder.as_ref(),
                )?;
                self.moves
                    .closed
                    .retain(|closed| closed.step != plan.steps[call.step].name);
            }
            Effect::Repeat { call, sends_left } => self.send(call, sends_left, None)?,
            Effect::Hasten { step, failures } => {
                self.side_effect(SideEffect::Hasten {
                    step: name(step),
                    failures,
                    backoff: plan.steps[step].backoff,
                });
            }
            Effect::Close(step) => self.moves.closed.push(StepOf {
                saga,
                step: name(step),
            }),
            Effect::Absorb(step) => {
                if let Some(absorb) = &self.closures()?.steps[step].absorb {
                    self.saga.data = absorb(&self.saga.data, self.body)?;
                    self.has_new_data = true;
                }
            }
            Effect::Finish => {
                // A later signal is compared with the first. A step that was given up may yet
                // report locks, and their release must go where the step went.
                let is_kept = |step: &usize| {
                    matches!(plan.steps[*step].action, Action::Signal(_))
                        || self.saga.progress.steps[*step] == Phase::Unknown
                };
                let kept_steps = Vec::from_iter((0..plan.steps.len()).filter(is_kept).map(name));
                self.moves
                    .closed
                    .retain(|closed| kept_steps.contains(&closed.step));
                self.moves.ended.push(Ended { saga, kept_steps });
            }
            Effect::Release(steps) => {
                for step in steps {
                    if let Some(command) = &self.closures()?.steps[step].command {
                        self.moves.releases.push(Release {
                            saga: saga.clone(),
                            step: name(step),
                            service: command.service,
                        });
                    }
                }
            }
            Effect::Contradiction(_) => self.side_effect(SideEffect::AlertContradiction {
                plan: plan.name.clone(),
            }),
            Effect::Note {
                step,
                event,
                detail,
            } => {
                self.moves.lines.push(Line {
                    saga,
                    step: step.map(name),
                    event,
                    detail,
                });
            }
        }
        Ok(None)
    }

    /// With no `builder`, sends the stored command again.
    fn send(
        &mut self,
        call: Call,
        sends_left: u32,
        builder: Option<&CommandBuilder>,
    ) -> Result<(), Error> {
        let Record {
            id,
            plan,
            data,
            trace,
            ..
        } = &*self.saga;
        let step = &plan.steps[call.step];
        let correlation_id = call.correlation_id(id, plan);
        if !matches!(step.action, Action::Command(_)) {
            self.moves
                .wait(id, &step.name, Some(correlation_id), step.timeout);
            return Ok(());
        }
        let mut headers = trace.clone();
        headers.extend([
            ("outbox-saga".into(), plan.name.as_str().into()),
            ("outbox-saga-id".into(), id.as_str().into()),
            ("outbox-step".into(), step.name.as_str().into()),
            (
                "outbox-lock-wait".into(),
                ((seconds(step.lock_wait()) * 1000.0) as u64).into(),
            ),
            (
                "outbox-refusable".into(),
                (!call.undo && step.kind != Kind::Forward).into(),
            ),
        ]);
        self.moves
            .payloads
            .push(builder.map_or(Ok(Vec::new()), |builder| (builder.payload)(data))?);
        self.moves.sends.push(Send {
            saga: id.clone(),
            step: step.name.clone(),
            call: correlation_id,
            seconds: seconds(step.timeout),
            sends_left,
            service: builder.and_then(|builder| builder.service),
            name: builder.map(|builder| builder.name.clone()),
            content_type: builder.map(|builder| builder.content_type),
            headers,
        });
        Ok(())
    }

    fn finish(self, before: &Progress) -> Moves {
        let Self {
            saga,
            mut moves,
            has_new_data,
            ..
        } = self;
        let now = &saga.progress;
        if now == before && moves.closed.is_empty() && moves.lines.is_empty() {
            return moves;
        }
        let has_moved =
            (&now.steps, &now.undoing, now.ended) != (&before.steps, &before.undoing, before.ended);
        // A branch that stays stuck while another moves keeps its dead letter too.
        let stays_stuck = saga.is_marked_stuck
            && (!has_moved || now.stuck().is_some() && now.stuck() == before.stuck());
        moves.sagas.push(Saved {
            id: saga.id.clone(),
            state: if stays_stuck {
                State::Stuck
            } else {
                now.state()
            },
            step: now
                .current()
                .map(|(step, _)| saga.plan.steps[step].name.clone()),
            progress: now.clone(),
            data: has_new_data.then(|| saga.data.clone()),
        });
        if !stays_stuck {
            saga.update_stuck_mark(&mut moves);
        }
        moves
    }
}
