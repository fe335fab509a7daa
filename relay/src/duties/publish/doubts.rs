//! Keeps messages that may harm their batch away from the others.
//!
//! A route is an exchange and a routing key. A quorum queue that has lost its majority confirms
//! nothing, and blocks every channel that uses it. We cannot see queues, only routes. So:
//!
//! 1. The route of an unconfirmed message is doubted. Its messages wait.
//! 2. One of them goes on trial, alone on a channel. Any answer ends the doubt.
//! 3. With no answer, the route is stalled. Its messages are put off in the database, and one at a
//!    time goes on trial.
//!
//! Other routes may lead to the same queue. So while a route is suspect, another shares a batch
//! only once the broker has answered for it.
//!
//! A message that the broker refuses closes its channel, and its neighbours are then sent twice. So
//! a message also goes alone if it is larger than any that was taken, or if its route was refused.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hash},
    time::Duration,
};

use foldhash::{HashMap, HashSet, fast::FixedState};
use tokio::time::Instant;

use super::row::{Action, Row};
use crate::transport::amqp::Outcome;

const MOST_TRIALS: usize = 16;
/// One queue may be behind thousands of routes, and each of their trials takes long. So one
/// exchange leaves room for the others, and its unlikely routes for its likely ones.
const MOST_TRIALS_OF_EXCHANGE: usize = 12;
const MOST_UNLIKELY_TRIALS_OF_EXCHANGE: usize = 6;
const MOST_TRIAL_BYTES: usize = 16 << 20;
const MOST_REMEMBERED_ROUTES: usize = 10_000;
/// Longer than a message is put off for, so a route that is quiet this long has none left.
const FORGET_AFTER: Duration = Duration::from_secs(400);
/// No broker's limit is likely to be lower than this.
const SMALL: usize = 4096;

type Route = (String, String);

fn route_of(row: &Row) -> Route {
    let envelope = &row.envelope;
    (envelope.exchange.clone(), envelope.routing_key.clone())
}

struct Doubt {
    waiting: VecDeque<Row>,
    /// One of its messages went unconfirmed. Otherwise it is merely untried.
    is_suspect: bool,
    /// How many of its trials had no answer. With any, it is stalled.
    failed_trials: u32,
    /// The broker has confirmed it before, and it has failed no trial. So it is tried first.
    is_likely: bool,
    is_on_trial: bool,
    last_trial: Instant,
}

/// A doubted route's message, and how many earlier trials that route has failed.
pub type Trial = (Row, u32);

pub struct Doubts {
    doubted: HashMap<Route, Doubt>,
    /// How many of them are suspect. It is counted ahead, since every row asks.
    suspects: usize,
    /// The routes that have had an answer since the first suspect.
    proven: HashSet<Route>,
    /// The hashes of routes that the broker has confirmed lately.
    confirmed: HashSet<u64>,
    refused: HashSet<Route>,
    largest_sent: usize,
    /// The size of the messages on trial.
    pub trial_bytes: usize,
}

impl Default for Doubts {
    fn default() -> Self {
        Self {
            doubted: HashMap::default(),
            suspects: 0,
            proven: HashSet::default(),
            confirmed: HashSet::default(),
            refused: HashSet::default(),
            largest_sent: SMALL,
            trial_bytes: 0,
        }
    }
}

impl Doubts {
    /// Gives the row back if it may go now, and otherwise keeps it for a trial.
    pub fn screen(&mut self, row: Row) -> Option<Row> {
        if self.doubted.is_empty() {
            return Some(row);
        }
        let route = route_of(&row);
        if !self.doubted.contains_key(&route)
            && (self.suspects == 0 || self.proven.contains(&route))
        {
            return Some(row);
        }
        self.doubt(route).waiting.push_back(row);
        None
    }

    pub fn must_go_alone(&self, row: &Row) -> bool {
        row.action == Action::SendLarge
            || row.payload_size() > self.largest_sent
            || !self.refused.is_empty() && self.refused.contains(&route_of(row))
    }

    fn doubt(&mut self, route: Route) -> &mut Doubt {
        let is_likely = self.confirmed.contains(&hash(&route.0, &route.1));
        self.doubted.entry(route).or_insert_with(|| Doubt {
            is_likely,
            waiting: VecDeque::new(),
            is_suspect: false,
            failed_trials: 0,
            is_on_trial: false,
            last_trial: Instant::now(),
        })
    }

    /// Keeps a row that has gone unconfirmed.
    pub fn suspect(&mut self, row: Row) {
        let route = route_of(&row);
        self.proven.remove(&route);
        let doubt = self.doubt(route);
        doubt.waiting.push_back(row);
        self.suspects += usize::from(!std::mem::replace(&mut doubt.is_suspect, true));
    }

    /// Learns from an answer of the broker.
    pub fn learn(&mut self, row: &Row, outcome: &Outcome) {
        let size = row.payload_size();
        if let Outcome::Failed {
            is_culprit: true, ..
        } = outcome
        {
            remember(&mut self.refused, route_of(row));
            if size <= self.largest_sent {
                // The broker's limit may be lower than we thought.
                self.largest_sent = 0;
            }
        } else if let Outcome::Sent = outcome {
            self.largest_sent = self.largest_sent.max(size);
            remember(
                &mut self.confirmed,
                hash(&row.envelope.exchange, &row.envelope.routing_key),
            );
            if !self.refused.is_empty() {
                self.refused.remove(&route_of(row));
            }
        }
    }

    pub fn next_trial(&mut self) -> Option<Trial> {
        let mut running = HashMap::<&str, usize>::default();
        for ((exchange, _), _) in self.doubted.iter().filter(|(_, doubt)| doubt.is_on_trial) {
            *running.entry(exchange).or_default() += 1;
        }
        if running.values().sum::<usize>() >= MOST_TRIALS || self.trial_bytes >= MOST_TRIAL_BYTES {
            return None;
        }
        let has_room = |exchange: &str, doubt: &Doubt| {
            let most = if doubt.is_likely {
                MOST_TRIALS_OF_EXCHANGE
            } else {
                MOST_UNLIKELY_TRIALS_OF_EXCHANGE
            };
            running.get(exchange).is_none_or(|count| *count < most)
        };
        let (route, _) = self
            .doubted
            .iter()
            .filter(|(_, doubt)| !doubt.is_on_trial && !doubt.waiting.is_empty())
            .filter(|((exchange, _), doubt)| has_room(exchange, doubt))
            .min_by_key(|(_, doubt)| {
                (
                    !doubt.is_likely,
                    doubt.failed_trials > 0,
                    doubt.is_suspect,
                    doubt.last_trial,
                )
            })?;
        let doubt = self.doubt(route.clone());
        let row = doubt.waiting.pop_front()?;
        (doubt.is_on_trial, doubt.last_trial) = (true, Instant::now());
        let failed_trials = doubt.failed_trials;
        self.trial_bytes += row.size;
        Some((row, failed_trials))
    }

    /// Returns the rows that waited for this trial. They may go if it `was_answered`, and must be
    /// put off if not.
    pub fn end_trial(&mut self, row: &Row, was_answered: bool) -> VecDeque<Row> {
        self.trial_bytes -= row.size;
        let route = route_of(row);
        let doubt = self.doubt(route.clone());
        let waiting = std::mem::take(&mut doubt.waiting);
        doubt.is_on_trial = false;
        if was_answered {
            self.doubted.remove(&route);
            remember(&mut self.proven, route);
        } else {
            (doubt.is_suspect, doubt.failed_trials) = (true, doubt.failed_trials + 1);
            doubt.is_likely = false;
        }
        self.forget_idle_routes();
        waiting
    }

    /// Gives up the rows that are likely to wait long, to make room for others.
    pub fn evict(&mut self) -> Vec<Row> {
        if self.stalled_route().is_none() {
            return Vec::new();
        }
        self.doubted
            .values_mut()
            .filter(|doubt| doubt.failed_trials > 0 || !doubt.is_on_trial)
            .flat_map(|doubt| doubt.waiting.drain(..))
            .collect()
    }

    /// Ends the doubt of routes that have no more messages.
    pub fn forget_idle_routes(&mut self) {
        self.doubted.retain(|_, doubt| {
            let is_recent = doubt.failed_trials > 0 && doubt.last_trial.elapsed() < FORGET_AFTER;
            doubt.is_on_trial || !doubt.waiting.is_empty() || is_recent
        });
        self.suspects = self
            .doubted
            .values()
            .filter(|doubt| doubt.is_suspect)
            .count();
        if self.suspects == 0 {
            self.proven.clear();
        }
    }

    pub fn stalled_route(&self) -> Option<&Route> {
        let stalled = self
            .doubted
            .iter()
            .filter(|(_, doubt)| doubt.failed_trials > 0);
        stalled.map(|(route, _)| route).min()
    }
}

fn hash(exchange: &str, routing_key: &str) -> u64 {
    FixedState::default().hash_one((exchange, routing_key))
}

fn remember<T: Hash + Eq>(routes: &mut HashSet<T>, route: T) {
    if routes.len() >= MOST_REMEMBERED_ROUTES {
        routes.clear();
    }
    routes.insert(route);
}
