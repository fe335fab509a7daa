//! The faults that a saga is tried under, and the order of the tries.

use std::fmt;

use outbox_core::{
    database::Driver,
    inbox::{self, Claimed, RetryPolicy},
    saga::plan::Step,
    simulation,
};

use super::simulator::Runs;
use crate::Error;

/// A child's parent never gives up on silence, so a fault that silences it must end by itself.
const STRIKES_ON_A_CHILD: usize = 3;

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
    NoSignal,
    CancelFollows,
    CalledTwice,
}

/// What kind of thing a fault can hit.
#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Command,
    /// A command whose handler calls the outside world.
    External,
    /// A local step that commits with its saga's move. It has no command and no reply to lose.
    Direct,
    /// A `first_of` that has a timer.
    Race,
}

impl Sort {
    fn faults(self) -> Vec<Fault> {
        use Fault::*;
        let of_any_step = [Refused, FailsOnce, FailsAlways, Duplicated];
        let of_messages = [CommandDropped, ReplyDropped, RepliesDropped, Delayed];
        match self {
            Self::Command => [of_any_step, of_messages].concat(),
            Self::External => [&of_any_step[..], &of_messages, &[CalledTwice]].concat(),
            // No other fault makes it run its own undo.
            Self::Direct => [&of_any_step[..], &[CancelFollows]].concat(),
            Self::Race => vec![NoSignal],
        }
    }
}

/// One run of a step, or its undo.
#[derive(Clone, PartialEq)]
pub struct Target {
    /// Inside a child, it begins with the parent's step, as in `pay/charge`.
    pub path: String,
    pub is_undo: bool,
    pub sort: Sort,
}

/// One fault on one target.
#[derive(Clone)]
pub struct Injection {
    target: Target,
    fault: Fault,
    strikes: usize,
}

impl fmt::Display for Injection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let undo = if self.target.is_undo {
            "the undo of "
        } else {
            ""
        };
        let what = match self.fault {
            Fault::Refused => "is refused",
            Fault::FailsOnce => "fails once",
            Fault::FailsAlways => "fails on every try",
            Fault::CommandDropped => "is dropped once",
            Fault::ReplyDropped => "has its first reply dropped",
            Fault::RepliesDropped => "has every reply dropped",
            Fault::Duplicated => "arrives twice",
            Fault::Delayed => "arrives only after the saga has given up on it",
            Fault::NoSignal => "gets no signal",
            Fault::CalledTwice => "loses its worker after the call, and runs again",
            Fault::CancelFollows => "succeeds just before the saga is cancelled",
        };
        write!(f, "{undo}{} {what}", self.target.path)
    }
}

impl Injection {
    /// Whether it is over once a person has mended the cause of a stuck saga.
    pub fn has_struck(&self) -> bool {
        self.strikes > 0
    }

    pub fn hits(&self, target: &Target, step: &Step, is_reply: bool) -> bool {
        let (hits_replies, most_strikes) = match self.fault {
            Fault::RepliesDropped if step.is_patient => (true, STRIKES_ON_A_CHILD),
            Fault::Delayed if step.is_patient => (false, STRIKES_ON_A_CHILD),
            Fault::RepliesDropped | Fault::NoSignal => (true, usize::MAX),
            Fault::FailsAlways | Fault::Delayed => (false, usize::MAX),
            Fault::ReplyDropped => (true, 1),
            Fault::Refused
            | Fault::FailsOnce
            | Fault::CommandDropped
            | Fault::Duplicated
            | Fault::CancelFollows
            | Fault::CalledTwice => (false, 1),
        };
        (&self.target.path, self.target.is_undo) == (&target.path, target.is_undo)
            && hits_replies == is_reply
            && self.strikes < most_strikes
    }

    pub async fn strike(&mut self, conn: &mut dyn Driver, job: &Claimed) -> Result<Runs, Error> {
        self.strikes += 1;
        match self.fault {
            Fault::Refused => inbox::refuse(conn, job, "the test kit refuses it").await?,
            Fault::FailsOnce | Fault::FailsAlways => {
                let error = "the test kit fails it";
                inbox::fail(conn, job, "handler_failed", error, RetryPolicy::NO_RETRY).await?;
            }
            Fault::CommandDropped
            | Fault::ReplyDropped
            | Fault::RepliesDropped
            | Fault::NoSignal => {
                simulation::drop_message(conn, job).await?;
            }
            Fault::Delayed => simulation::delay_message(conn, job).await?,
            Fault::Duplicated => simulation::duplicate_message(conn, job).await?,
            Fault::CancelFollows | Fault::CalledTwice => {}
        }
        Ok(match self.fault {
            Fault::Duplicated | Fault::CancelFollows => Runs::Once,
            Fault::CalledTwice => Runs::Twice,
            _ => Runs::Never,
        })
    }

    pub fn wants_cancel(&self) -> bool {
        self.fault == Fault::CancelFollows
    }
}

/// The faults of one run.
#[derive(Default)]
pub struct Schedule {
    pub injections: Vec<Injection>,
    /// What has had its faults in other schedules.
    tried: Vec<Target>,
}

impl Schedule {
    /// Whether every step succeeds under it.
    pub fn is_harmless(&self) -> bool {
        self.injections
            .iter()
            .all(|injection| injection.fault == Fault::NoSignal)
    }

    /// The schedules that add a fault on one of the targets that this one's run has reached.
    ///
    /// First a step gets a fault, and then an undo that follows. A race with no signal takes the
    /// saga down another branch, whose steps and undos then get theirs.
    pub fn next(&self, reached: &[Target]) -> Vec<Self> {
        let is_failure = |injection: &&Injection| injection.fault != Fault::NoSignal;
        let failures = Vec::from_iter(self.injections.iter().filter(is_failure));
        let comes_next = |target: &&Target| match failures[..] {
            [] => !self.tried.contains(target),
            [first] => !first.target.is_undo && target.is_undo,
            _ => false,
        };
        let mut schedules = Vec::new();
        for target in reached.iter().filter(comes_next) {
            // A timer changes what the later steps find, so they get their faults again. Later
            // races do not, since their combinations would be too many.
            let earlier = reached.iter().take_while(|other| *other != target);
            let races = reached.iter().filter(|other| other.sort == Sort::Race);
            let tried = Vec::from_iter(earlier.chain(races).cloned());
            let is_possible = |fault: &Fault| !(target.is_undo && *fault == Fault::CancelFollows);
            for fault in target.sort.faults().into_iter().filter(is_possible) {
                let injection = Injection {
                    target: target.clone(),
                    fault,
                    strikes: 0,
                };
                schedules.push(Self {
                    injections: [&self.injections[..], &[injection]].concat(),
                    tried: tried.clone(),
                });
            }
        }
        schedules
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Vec::from_iter(self.injections.iter().map(Injection::to_string)) {
            faults if faults.is_empty() => f.write_str("no fault"),
            faults => f.write_str(&faults.join(", and ")),
        }
    }
}
