//! What the duties share.

use std::{cell::Cell, rc::Rc, time::Duration};

use chrono::{DateTime, Utc};
use tokio::{
    select,
    sync::{Notify, watch},
    time::timeout,
};

use crate::{
    alert::Alerter,
    clock::Clock,
    database::{Address, Database},
    failures::Failures,
    health::{self, Health},
    observe::Metrics,
    settings,
    transport::{
        Transport,
        amqp::{Broker, Topology},
    },
};

/// What stays the same for the life of the process.
pub struct Shared {
    pub settings: settings::Run,
    pub address: Address,
    pub topology: Topology,
    /// `None` under `--no-broker`.
    pub broker: Option<Rc<Broker>>,
    pub alerter: Rc<Alerter>,
    pub metrics: Metrics,
    pub health: Health,
    pub failures: Failures,
    pub clock: Rc<Clock>,
    /// This process has seen its database take the service's name, and has not seen it give way.
    pub has_name: Cell<bool>,
}

/// One spell of holding the lease: what the duties share.
pub struct Term {
    pub relay: Rc<Shared>,
    pub fence: i64,
    pub transport: Transport,
    /// One connection, shared by the duties that have little to do.
    pub database: Database,
    pub ownership: watch::Sender<Ownership>,
    pub intake: Cell<Intake>,
    pub inbox_is_full: watch::Sender<bool>,
    /// Intake has stored a row that it could not link into its key's line.
    pub has_unlinked_rows: Notify,
    /// A message to the service's own queue has been returned.
    pub queue_is_gone: Notify,
    /// Whatever had reached this service's queue by this time has been stored.
    pub heard_until: watch::Sender<DateTime<Utc>>,
    /// Whether the subscriptions have been bound once.
    pub subscribed: watch::Sender<bool>,
    pub stopping: watch::Sender<bool>,
}

impl Term {
    /// Says that a duty has done its work, which ends its failure if it had one.
    pub fn succeeded(&self, duty: &'static str) {
        self.relay.failures.clear(duty);
    }

    pub fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    pub async fn stopped(&self) {
        drop(
            self.stopping
                .subscribe()
                .wait_for(|stopping| *stopping)
                .await,
        );
    }

    /// Waits until this database has the service's name, or for any other state that is `enough`.
    /// Returns whether to go on.
    pub async fn wait_for_ownership(&self, enough: &[Ownership]) -> bool {
        let mut ownership = self.ownership.subscribe();
        let is_enough =
            |ownership: &Ownership| *ownership == Ownership::Ours || enough.contains(ownership);
        while !self.is_stopping() {
            health::beat();
            select! {
                _ = ownership.wait_for(is_enough) => return true,
                _ = self.rest(Duration::from_secs(10)) => {}
            }
        }
        false
    }

    /// Sleeps, and returns whether to go on.
    pub async fn rest(&self, time: Duration) -> bool {
        health::beat();
        timeout(time, self.stopped()).await.is_err()
    }
}

/// Whether this database has the service's name.
#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    /// Not yet known, or another has it.
    Waiting,
    /// The broker cannot be asked, and no other had the name when it last could.
    BrokerUnreachable,
    Ours,
}

/// What this relay's own consumer is doing.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Intake {
    #[default]
    Closed,
    /// The queue may be empty, or may be giving its messages to another consumer.
    Subscribed,
    Receiving,
}
