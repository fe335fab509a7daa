//! Tries a saga under one fault after another.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use diesel::{PgConnection, connection::SimpleConnection};

use super::Kit;
use crate::{
    BoxError, Context, Error, Failure, inbox,
    saga::{State, instance, operate, store::from_stored},
    sql,
};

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
    (Fault::Delayed, "arrives only after the saga has given up on it"),
];

const GAVE_UP: &str =
    "SELECT coalesce(progress -> 'undoing' ?| '{gave_up,deadline}', false) FROM outbox.saga WHERE id = $1::uuid";

/// A step's name, and `do` or `undo`.
type Target = (String, String);

#[derive(Clone)]
struct Strike {
    target: Target,
    fault: (Fault, &'static str),
    spent: bool,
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

impl Kit<'_> {
    /// Runs a saga to its end again and again: with no fault; with each step in turn refused,
    /// failed, dropped, duplicated and delayed; and with the same done to each undo that follows.
    ///
    /// `start` starts the saga and returns its id. `invariant` gets the state that it ended in, and
    /// may panic or return an error. Each run is rolled back. A saga that gets stuck is retried
    /// with the fault gone. Every command needs its handler in the kit.
    ///
    /// Returns the number of runs.
    pub fn try_faults(
        &mut self,
        mut start: impl FnMut(&mut PgConnection) -> Result<String, Error>,
        mut invariant: impl FnMut(&mut PgConnection, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        let mut schedules = std::collections::VecDeque::from([Vec::<Strike>::new()]);
        let mut runs = 0;
        while let Some(schedule) = schedules.pop_front() {
            runs += 1;
            self.conn.batch_execute("SAVEPOINT outbox_schedule").map_err(Error::from)?;
            let sent = self.sent.len();
            let tried = self.try_schedule(&schedule, &mut start, &mut invariant);
            self.sent.truncate(sent);
            self.conn.batch_execute("ROLLBACK TO outbox_schedule; RELEASE outbox_schedule").map_err(Error::from)?;
            for target in tried? {
                let comes_next = match schedule.as_slice() {
                    [] => true,
                    [first] => first.target.1 == "do" && target.1 == "undo",
                    _ => false,
                };
                let strikes = FAULTS.map(|fault| Strike { target: target.clone(), fault, spent: false });
                schedules.extend(
                    strikes.into_iter().filter(|_| comes_next).map(|strike| [schedule.clone(), vec![strike]].concat()),
                );
            }
        }
        Ok(runs)
    }

    /// Returns the steps and undos that were sent.
    fn try_schedule(
        &mut self,
        schedule: &[Strike],
        start: &mut dyn FnMut(&mut PgConnection) -> Result<String, Error>,
        invariant: &mut dyn FnMut(&mut PgConnection, State) -> Result<(), BoxError>,
    ) -> Result<Vec<Target>, Broken> {
        let saga = start(self.conn)?;
        let (mut strikes, mut targets) = (schedule.to_vec(), Vec::new());
        let mut state = self.settle(&saga, &mut strikes, &mut targets)?;
        // What was delayed arrives now. Then a person mends the cause, and retries.
        sql::run(self.conn, "UPDATE outbox.inbox SET run_at = clock_timestamp() WHERE run_at = 'infinity'", &[])?;
        for _ in 0..3 {
            strikes.retain(|strike| state == State::Stuck && !strike.spent);
            state = self.settle(&saga, &mut strikes, &mut targets)?;
            if state == State::Stuck {
                operate::on_saga(self.conn, &saga, None, operate::retry)?;
            }
        }
        let history = instance::history(self.conn, &saga)?;
        let unanswered = self.sent.iter().find(|sent| sent.call.is_some() && !self.names.all.contains(&sent.name));
        let problem = match unanswered {
            Some(sent) => format!("the kit has no handler for {}", sent.name),
            None if schedule.is_empty() && sql::one(self.conn, GAVE_UP, &[&saga])? => {
                "with no fault, the saga gives up on a step: look for a failing handler, or a signal that `start` does not give".into()
            }
            None if !state.is_finished() => format!("the saga never ends: it is {}", state.as_str()),
            None => match catch_unwind(AssertUnwindSafe(|| invariant(self.conn, state))) {
                Ok(Ok(())) => return Ok(targets),
                Ok(Err(error)) => format!("the invariant is broken: {error}"),
                Err(panic) => format!("the invariant {:?}", Failure::panic(&*panic)),
            },
        };
        let faults = Vec::from_iter(schedule.iter().map(|Strike { target: (step, direction), fault, .. }| {
            format!("{}{step} {}", if direction == "undo" { "the undo of " } else { "" }, fault.1)
        }));
        let mut report = format!(
            "{problem}\nschedule: {}\nhistory:",
            if faults.is_empty() { "no fault".into() } else { faults.join(", and ") }
        );
        for line in history {
            report += &format!(
                "\n  {}",
                Vec::from_iter([line.step, Some(line.event), line.detail].into_iter().flatten()).join(": ")
            );
        }
        Err(Broken(report))
    }

    /// Runs and lets time pass until the saga can go no further.
    fn settle(&mut self, saga: &str, strikes: &mut [Strike], targets: &mut Vec<Target>) -> Result<State, Error> {
        for _ in 0..1000 {
            self.run_with(&mut |conn, job| meddle(conn, job, saga, strikes, targets))?;
            match self.next_timer()? {
                Some(wait) => self.shift(wait)?,
                None => break,
            }
        }
        from_stored(sql::one(self.conn, "SELECT to_jsonb(state) FROM outbox.saga WHERE id = $1::uuid", &[&saga])?)
    }
}

/// Returns whether the message's handler should still run.
fn meddle(
    conn: &mut PgConnection,
    job: &Context,
    saga: &str,
    strikes: &mut [Strike],
    targets: &mut Vec<Target>,
) -> Result<bool, Error> {
    let is_reply = job.event.is_some();
    let call = match &job.event {
        Some(event) => event.call.as_ref().filter(|_| event.kind == "reply"),
        None => job.awaited.as_ref().map(|awaited| &awaited.call),
    };
    let Some(call) = call.filter(|call| call.id == saga && call.direction != "undo-again") else { return Ok(true) };
    let target = (call.step.clone(), call.direction.clone());
    if !is_reply && !targets.contains(&target) {
        targets.push(target.clone());
    }
    let applies = |fault| is_reply == matches!(fault, Fault::ReplyDropped | Fault::RepliesDropped);
    let lasts = |fault| matches!(fault, Fault::FailsAlways | Fault::RepliesDropped | Fault::Delayed);
    let Some(strike) =
        strikes.iter_mut().find(|s| s.target == target && applies(s.fault.0) && (!s.spent || lasts(s.fault.0)))
    else {
        return Ok(true);
    };
    strike.spent = true;
    match strike.fault.0 {
        Fault::Refused => inbox::refuse_now(conn, job, "the test kit refuses it")?,
        Fault::FailsOnce | Fault::FailsAlways => {
            inbox::fail(
                conn,
                job,
                "handler_failed",
                "the test kit fails it",
                inbox::Policy { max_attempts: Some(1), retry_base: None },
            )?;
        }
        Fault::CommandDropped | Fault::ReplyDropped | Fault::RepliesDropped => {
            _ = sql::run(conn, "SELECT outbox.remove_from_inbox($1)", &[&job.id])?
        }
        Fault::Delayed => {
            let hold = "UPDATE outbox.inbox SET claim = NULL, run_at = 'infinity', headers = headers - 'outbox-expires' WHERE id = $1";
            sql::run(conn, hold, &[&job.id])?;
        }
        Fault::Duplicated => {
            let copy = "INSERT INTO outbox.inbox (run_at, call, sender, message_id, name, exchange, routing_key, content_type, headers, properties, payload)
                SELECT clock_timestamp(), call, sender, gen_random_uuid(), name, exchange, routing_key, content_type, headers, properties, payload
                FROM outbox.inbox WHERE id = $1";
            return sql::run(conn, copy, &[&job.id]).map(|_| true);
        }
    }
    Ok(false)
}
