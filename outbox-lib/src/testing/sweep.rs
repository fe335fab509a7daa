//! Tries a saga under one schedule of faults after another.

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    fmt,
    panic::AssertUnwindSafe,
};

use futures_lite::FutureExt;
use outbox_core::{
    database::{Driver, Transaction},
    inbox::Claimed,
    saga::{
        operate::{self, Operation},
        plan::{Action, Plan},
        progress::State,
        requests::{self, HistoryLine},
    },
    simulation::{self, Member},
};

use super::{
    faults::{Injection, Schedule, Sort, Target},
    simulator::{Runs, Simulator},
};
use crate::{BoxError, Error, Failure, drivers::lend};

/// A stuck saga is retried this often, as a person would.
const RETRIES_BY_HAND: usize = 3;
/// More timers than fire between two moves of a saga that has an end.
const MOST_TIMERS: usize = 1000;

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

/// One run of one saga.
struct Run {
    saga: String,
    /// The saga and its children, as they were last read.
    family: Vec<Member>,
    injections: Vec<Injection>,
    reached: Vec<Target>,
    is_cancel_due: bool,
}

/// For each branch of the sagas that were started, by its name: whether a run has taken it.
#[derive(Default)]
struct Branches(BTreeMap<String, bool>);

impl Simulator<'_> {
    pub async fn try_faults<Connection: Any, Case, E: Into<BoxError>>(
        &mut self,
        conn: &mut dyn Driver,
        cases: &[Case],
        mut start: impl AsyncFnMut(&mut Connection, &Case) -> Result<String, E>,
        mut invariant: impl AsyncFnMut(&mut Connection, &Case, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        if cases.is_empty() {
            return Err(Broken("there is no case to try: give at least one".into()));
        }
        let mut schedules =
            VecDeque::from_iter((0..cases.len()).map(|case| (case, Schedule::default())));
        let (mut runs, mut branches) = (0, Branches::default());
        while let Some((case, schedule)) = schedules.pop_front() {
            if !schedule.is_harmless() {
                branches.check()?;
            }
            runs += 1;
            let transaction = Transaction::begin_as_user(conn).await?;
            let sent_before = self.sent.len();
            let tried = async {
                let started = start(lend(conn)?, &cases[case]).await;
                let saga = started
                    .map_err(|error| Broken(format!("`start` failed: {}", Failure::from(error))))?;
                let check =
                    async |conn: &mut Connection, state| invariant(conn, &cases[case], state).await;
                self.try_schedule(conn, saga, &schedule, &mut branches, check)
                    .await
            };
            let reached = tried.await;
            self.sent.truncate(sent_before);
            transaction.roll_back(conn).await;
            let reached = reached.map_err(|Broken(report)| match cases.len() {
                1 => Broken(report),
                _ => Broken(format!("with the case at index {case}, {report}")),
            })?;
            // The harmless ones find the branches, so they go first, and a missing case is soon
            // named.
            for next in schedule.next(&reached) {
                match next.is_harmless() {
                    true => schedules.push_front((case, next)),
                    false => schedules.push_back((case, next)),
                }
            }
        }
        branches.check().map(|()| runs)
    }

    /// Returns what the run has reached.
    async fn try_schedule<Connection: Any>(
        &mut self,
        conn: &mut dyn Driver,
        saga: String,
        schedule: &Schedule,
        branches: &mut Branches,
        invariant: impl AsyncFnOnce(&mut Connection, State) -> Result<(), BoxError>,
    ) -> Result<Vec<Target>, Broken> {
        let injections = schedule.injections.clone();
        let mut run = Run {
            saga,
            family: Vec::new(),
            injections,
            reached: Vec::new(),
            is_cancel_due: false,
        };
        let ended = self.run_to_the_end(conn, &mut run).await;
        // Read first, since a failing invariant may abort the transaction.
        let mut histories = Vec::new();
        for member in &run.family {
            histories.push((
                member,
                requests::history(conn, &member.id)
                    .await
                    .unwrap_or_default(),
            ));
        }
        let report = |problem: String| report(&problem, schedule, &histories);
        ended.map_err(|error| report(error.to_string()))?;
        if let Some(problem) = self.problem_of(&run.family, schedule) {
            return Err(report(problem));
        }
        let Some((root, history)) = histories.first() else {
            return Err(Broken(
                "`start` must return the id of the saga that it has started".into(),
            ));
        };
        branches.note(&root.plan, history);
        match AssertUnwindSafe(invariant(lend(conn)?, root.state))
            .catch_unwind()
            .await
        {
            Ok(Ok(())) => Ok(run.reached),
            Ok(Err(error)) => Err(report(format!("the invariant is broken: {error}"))),
            Err(panic) => Err(report(format!("the invariant {}", Failure::panic(&*panic)))),
        }
    }

    fn problem_of(&self, family: &[Member], schedule: &Schedule) -> Option<String> {
        let is_unhandled = |sent: &&simulation::Sent| {
            simulation::call_of(sent).is_some() && !self.names.all.contains(&sent.name)
        };
        if let Some(sent) = self.sent.iter().find(is_unhandled) {
            return Some(format!("the kit has no handler for {}", sent.name));
        } else if schedule.injections.is_empty() && family.iter().any(|member| member.has_given_up)
        {
            let problem = "with no fault, the saga gives up on a step: \
                look for a failing handler, or a signal that `start` does not give";
            return Some(problem.into());
        }
        let Member { prefix, state, .. } =
            family.iter().rfind(|member| !member.state.is_finished())?;
        Some(match prefix.strip_suffix('/') {
            Some(step) => format!("the child saga of {step} never ends: it is {state}"),
            None => format!("the saga never ends: it is {state}"),
        })
    }

    async fn run_to_the_end(&mut self, conn: &mut dyn Driver, run: &mut Run) -> Result<(), Error> {
        self.settle(conn, run).await?;
        // What was delayed arrives now. Then a person mends the cause, and retries.
        simulation::release_delayed(conn).await?;
        for _ in 0..RETRIES_BY_HAND {
            let is_stuck = run.stuck().next().is_some();
            run.injections
                .retain(|injection| is_stuck && !injection.has_struck());
            self.settle(conn, run).await?;
            if run.stuck().next().is_none() {
                break;
            }
            for member in run.stuck() {
                operate::perform(conn, &member.id, None, Operation::Retry, None).await?;
            }
        }
        Ok(())
    }

    /// Runs and lets time pass until the saga can go no further.
    async fn settle(&mut self, conn: &mut dyn Driver, run: &mut Run) -> Result<(), Error> {
        let (mut timers, mut last_move) = (0, None);
        while timers < MOST_TIMERS {
            self.run_with(conn, async |conn, job, is_external| {
                run.intercept(conn, job, is_external).await
            })
            .await?;
            if run.cancel_if_due(conn).await? {
                continue;
            }
            run.family = simulation::family(conn, &run.saga).await?;
            let moved = run.family.iter().map(|member| member.last_move).max();
            timers = if std::mem::replace(&mut last_move, moved) == moved {
                timers + 1
            } else {
                0
            };
            // The parent of a stuck child would ask it again for ever.
            let has_stuck_child = run.stuck().any(|member| member.id != run.saga);
            match simulation::next_timer(conn, &self.names.all).await? {
                Some(wait) if !has_stuck_child => simulation::shift_time(conn, wait).await?,
                _ => break,
            }
        }
        Ok(())
    }
}

impl Run {
    fn stuck(&self) -> impl Iterator<Item = &Member> {
        self.family
            .iter()
            .filter(|member| member.state == State::Stuck)
    }

    /// Returns whether it has cancelled the saga.
    async fn cancel_if_due(&mut self, conn: &mut dyn Driver) -> Result<bool, Error> {
        if !std::mem::take(&mut self.is_cancel_due) {
            return Ok(false);
        }
        match operate::perform(conn, &self.saga, None, Operation::Cancel, None).await {
            Err(outbox_core::Error::NotAllowed { .. }) => Ok(false),
            cancelled => Ok(cancelled.map(|()| true)?),
        }
    }

    async fn intercept(
        &mut self,
        conn: &mut dyn Driver,
        job: &Claimed,
        is_external: bool,
    ) -> Result<Runs, Error> {
        self.cancel_if_due(conn).await?;
        let is_reply = job.event.is_some();
        let call = match &job.event {
            Some(event) => event.call.as_ref().filter(|_| event.kind == "reply"),
            None => job.awaited.as_ref().map(|awaited| &awaited.call),
        };
        let Some(call) = call.filter(|call| call.direction != "undo-again") else {
            return Ok(Runs::Once);
        };
        if !self.family.iter().any(|member| member.id == call.id) {
            self.family = simulation::family(conn, &self.saga).await?;
        }
        let member = self.family.iter().find(|member| member.id == call.id);
        let Some((Member { prefix, plan, .. }, id)) =
            member.and_then(|member| Some((member, member.plan.parse_path(&call.step)?)))
        else {
            return Ok(Runs::Once);
        };
        let has_timer = |race: &usize| {
            plan.children(*race)
                .any(|arm| plan.steps[arm].action == Action::Sleep)
        };
        let (id, sort) = match plan.race_of(id.step).filter(has_timer) {
            _ if plan.steps[id.step].action == Action::Sleep => return Ok(Runs::Once),
            Some(race) => (id.at(race), Sort::Race),
            None if job.is_direct() => (id, Sort::Direct),
            None if is_external => (id, Sort::External),
            None => (id, Sort::Command),
        };
        let target = Target {
            path: format!("{prefix}{}", plan.path(id)),
            is_undo: call.direction == "undo",
            sort,
        };
        if (!is_reply || sort == Sort::Race) && !self.reached.contains(&target) {
            self.reached.push(target.clone());
        }
        let mut injections = self.injections.iter_mut();
        match injections.find(|injection| injection.hits(&target, &plan.steps[id.step], is_reply)) {
            Some(injection) => {
                self.is_cancel_due = injection.wants_cancel();
                injection.strike(conn, job).await
            }
            None => Ok(Runs::Once),
        }
    }
}

impl Branches {
    fn note(&mut self, plan: &Plan, history: &[HistoryLine]) {
        let is_branch = |step: &usize| {
            let parent = plan.steps[*step]
                .parent
                .map(|parent| (parent, &plan.steps[parent].action));
            match parent {
                Some((_, Action::Choose | Action::FirstOf)) => true,
                // With no item, a loop's steps would go untried.
                Some((parent, Action::ForEach)) => *step == parent + 1,
                _ => false,
            }
        };
        let lines = history
            .iter()
            .filter_map(|line| plan.parse_path(line.step.as_ref()?));
        let ran = Vec::from_iter(lines.map(|id| id.step));
        for branch in (0..plan.steps.len()).filter(is_branch) {
            let is_taken = ran
                .iter()
                .any(|step| *step == branch || plan.inside(branch).contains(step));
            *self.0.entry(plan.steps[branch].name.clone()).or_default() |= is_taken;
        }
    }

    fn check(&self) -> Result<(), Broken> {
        let untried = self.0.iter().filter(|(_, is_taken)| !**is_taken);
        match Vec::from_iter(untried.map(|(name, _)| name.as_str())).join(", ") {
            untried if untried.is_empty() => Ok(()),
            untried => Err(Broken(format!(
                "no run has reached {untried}: \
                 give `try_faults_with` a case whose data or signals lead there"
            ))),
        }
    }
}

fn report(problem: &str, schedule: &Schedule, histories: &[(&Member, Vec<HistoryLine>)]) -> Broken {
    let mut report = format!("{problem}\nschedule: {schedule}");
    for (member, history) in histories {
        report += &match member.prefix.strip_suffix('/') {
            Some(step) => format!("\nhistory of the child saga of {step}:"),
            None => "\nhistory:".into(),
        };
        for line in history {
            let parts = [
                line.step.as_deref(),
                Some(&line.event),
                line.detail.as_deref(),
            ];
            report += &format!(
                "\n  {}",
                Vec::from_iter(parts.into_iter().flatten()).join(": ")
            );
        }
    }
    Broken(report)
}
