//! Tries a saga under one fault after another.

use std::{any::Any, collections::VecDeque, fmt, panic::AssertUnwindSafe};

use futures_lite::FutureExt;
use outbox_core::{
    database::{Driver, Transaction},
    inbox::{self, Claimed, RetryPolicy},
    saga::{
        operate::{self, Operation},
        progress::State,
        requests::{self, HistoryLine},
    },
    simulation,
};

use super::simulator::Simulator;
use crate::{BoxError, Error, Failure, drivers::lend};

/// A stuck saga is retried this often, as a person would.
const RETRIES_BY_HAND: usize = 3;
/// More timers than a saga with an end has.
const MOST_TIMERS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Refused,
    FailsOnce,
    FailsAlways,
    CommandDropped,
    ReplyDropped,
    RepliesDropped,
    Duplicated,
    Delayed,
}

const FAULTS: [(Fault, &str); 8] = [
    (Fault::Refused, "is refused"),
    (Fault::FailsOnce, "fails once"),
    (Fault::FailsAlways, "fails on every try"),
    (Fault::CommandDropped, "is dropped once"),
    (Fault::ReplyDropped, "has its first reply dropped"),
    (Fault::RepliesDropped, "has every reply dropped"),
    (Fault::Duplicated, "arrives twice"),
    (
        Fault::Delayed,
        "arrives only after the saga has given up on it",
    ),
];

impl Fault {
    fn hits_replies(self) -> bool {
        matches!(self, Self::ReplyDropped | Self::RepliesDropped)
    }

    fn hits_every_try(self) -> bool {
        matches!(
            self,
            Self::FailsAlways | Self::RepliesDropped | Self::Delayed
        )
    }
}

/// A step, or its undo.
#[derive(Clone, PartialEq)]
struct Target {
    step: String,
    is_undo: bool,
}

/// One fault on one target.
#[derive(Clone)]
struct Injection {
    target: Target,
    fault: Fault,
    description: &'static str,
    has_struck: bool,
}

/// One run of one saga.
struct Run {
    saga: String,
    injections: Vec<Injection>,
    /// The steps and undos that it has sent.
    targets: Vec<Target>,
}

/// The first schedule of faults under which a saga went wrong, with the saga's history.
pub struct Broken(String);

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Broken {}

impl From<Error> for Broken {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

#[doc(hidden)]
impl From<outbox_core::Error> for Broken {
    fn from(error: outbox_core::Error) -> Self {
        Self(error.to_string())
    }
}

impl Simulator<'_> {
    pub async fn try_faults<Connection: Any, E: Into<BoxError>>(
        &mut self,
        conn: &mut dyn Driver,
        mut start: impl AsyncFnMut(&mut Connection) -> Result<String, E>,
        mut invariant: impl AsyncFnMut(&mut Connection, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        let mut schedules = VecDeque::from([Vec::<Injection>::new()]);
        let mut runs = 0;
        while let Some(schedule) = schedules.pop_front() {
            runs += 1;
            let transaction = Transaction::begin_as_user(conn).await?;
            let sent_before = self.sent.len();
            let tried = async {
                let started = start(lend(conn)?).await;
                let saga = started
                    .map_err(|error| Broken(format!("`start` failed: {}", Failure::from(error))))?;
                self.try_schedule(conn, saga, &schedule, &mut invariant)
                    .await
            };
            let targets = tried.await;
            self.sent.truncate(sent_before);
            transaction.roll_back(conn).await;
            schedules.extend(next_schedules(&schedule, targets?));
        }
        Ok(runs)
    }

    /// Returns the steps and undos that were sent.
    async fn try_schedule<Connection: Any>(
        &mut self,
        conn: &mut dyn Driver,
        saga: String,
        schedule: &[Injection],
        invariant: &mut impl AsyncFnMut(&mut Connection, State) -> Result<(), BoxError>,
    ) -> Result<Vec<Target>, Broken> {
        let mut run = Run {
            saga,
            injections: schedule.to_vec(),
            targets: Vec::new(),
        };
        let ended = self.run_to_the_end(conn, &mut run).await;
        // Read first, since a failing invariant may abort the transaction.
        let history = requests::history(conn, &run.saga).await.unwrap_or_default();
        let is_unhandled = |sent: &&simulation::Sent| {
            simulation::call_of(sent).is_some() && !self.names.all.contains(&sent.name)
        };
        let problem = match (ended, self.sent.iter().find(is_unhandled)) {
            (Err(error), _) => error.to_string(),
            (_, Some(sent)) => format!("the kit has no handler for {}", sent.name),
            (Ok((_, true)), None) if schedule.is_empty() => {
                "with no fault, the saga gives up on a step: \
                look for a failing handler, or a signal that `start` does not give"
                    .into()
            }
            (Ok((state, _)), None) if !state.is_finished() => {
                format!("the saga never ends: it is {}", state.as_str())
            }
            (Ok((state, _)), None) => {
                let own = lend(conn)?;
                match AssertUnwindSafe(async { invariant(own, state).await })
                    .catch_unwind()
                    .await
                {
                    Ok(Ok(())) => return Ok(run.targets),
                    Ok(Err(error)) => format!("the invariant is broken: {error}"),
                    Err(panic) => format!("the invariant {}", Failure::panic(&*panic)),
                }
            }
        };
        Err(report(&problem, schedule, history))
    }

    /// Returns the saga's state, and whether it gave up on a step.
    async fn run_to_the_end(
        &mut self,
        conn: &mut dyn Driver,
        run: &mut Run,
    ) -> Result<(State, bool), Error> {
        let mut ended = self.settle(conn, run).await?;
        // What was delayed arrives now. Then a person mends the cause, and retries.
        simulation::release_delayed(conn).await?;
        for _ in 0..RETRIES_BY_HAND {
            run.injections
                .retain(|injection| ended.0 == State::Stuck && !injection.has_struck);
            ended = self.settle(conn, run).await?;
            if ended.0 == State::Stuck {
                operate::perform(conn, &run.saga, None, Operation::Retry, None).await?;
            }
        }
        Ok(ended)
    }

    /// Runs and lets time pass until the saga can go no further.
    async fn settle(
        &mut self,
        conn: &mut dyn Driver,
        run: &mut Run,
    ) -> Result<(State, bool), Error> {
        for _ in 0..MOST_TIMERS {
            self.run_with(conn, async |conn, job| run.intercept(conn, job).await)
                .await?;
            match simulation::next_timer(conn, &self.names.all).await? {
                Some(wait) => simulation::shift_time(conn, wait).await?,
                None => break,
            }
        }
        Ok(simulation::saga_state(conn, &run.saga).await?)
    }
}

/// After the run with no fault come those with one. After a fault in a step come those with a
/// second one, in an undo.
fn next_schedules(schedule: &[Injection], targets: Vec<Target>) -> Vec<Vec<Injection>> {
    let comes_next = |target: &Target| match schedule {
        [] => true,
        [first] => !first.target.is_undo && target.is_undo,
        _ => false,
    };
    let mut schedules = Vec::new();
    for target in targets.into_iter().filter(comes_next) {
        for (fault, description) in FAULTS {
            let injection = Injection {
                target: target.clone(),
                fault,
                description,
                has_struck: false,
            };
            schedules.push([schedule, &[injection]].concat());
        }
    }
    schedules
}

fn report(problem: &str, schedule: &[Injection], history: Vec<HistoryLine>) -> Broken {
    let faults = Vec::from_iter(schedule.iter().map(
        |Injection {
             target,
             description,
             ..
         }| {
            let undo = if target.is_undo { "the undo of " } else { "" };
            format!("{undo}{} {description}", target.step)
        },
    ));
    let faults = if faults.is_empty() {
        "no fault".into()
    } else {
        faults.join(", and ")
    };
    let mut report = format!("{problem}\nschedule: {faults}\nhistory:");
    for line in history {
        let parts = [line.step, Some(line.event), line.detail];
        report += &format!(
            "\n  {}",
            Vec::from_iter(parts.into_iter().flatten()).join(": ")
        );
    }
    Broken(report)
}

impl Run {
    /// Returns whether the message's handler should still run.
    async fn intercept(&mut self, conn: &mut dyn Driver, job: &Claimed) -> Result<bool, Error> {
        let is_reply = job.event.is_some();
        let call = match &job.event {
            Some(event) => event.call.as_ref().filter(|_| event.kind == "reply"),
            None => job.awaited.as_ref().map(|awaited| &awaited.call),
        };
        let Some(call) = call.filter(|call| call.id == self.saga && call.direction != "undo-again")
        else {
            return Ok(true);
        };
        let target = Target {
            step: call.step.clone(),
            is_undo: call.direction == "undo",
        };
        if !is_reply && !self.targets.contains(&target) {
            self.targets.push(target.clone());
        }
        let Some(injection) = self.injections.iter_mut().find(|injection| {
            injection.target == target
                && injection.fault.hits_replies() == is_reply
                && (!injection.has_struck || injection.fault.hits_every_try())
        }) else {
            return Ok(true);
        };
        injection.has_struck = true;
        match injection.fault {
            Fault::Refused => inbox::refuse(conn, job, "the test kit refuses it").await?,
            Fault::FailsOnce | Fault::FailsAlways => {
                inbox::fail(
                    conn,
                    job,
                    "handler_failed",
                    "the test kit fails it",
                    RetryPolicy::NO_RETRY,
                )
                .await?;
            }
            Fault::CommandDropped | Fault::ReplyDropped | Fault::RepliesDropped => {
                simulation::drop_message(conn, job).await?;
            }
            Fault::Delayed => simulation::delay_message(conn, job).await?,
            Fault::Duplicated => simulation::duplicate_message(conn, job).await?,
        }
        Ok(injection.fault == Fault::Duplicated)
    }
}
