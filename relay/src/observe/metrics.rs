//! The Prometheus metrics. No label holds a user's text, so their number is bounded.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    admin::status::{Status, Trouble},
    failures::{DUTY_FAILING, Failure},
};

/// The depth of a queue that could not be looked at.
const UNKNOWN: i64 = -1;

/// What the database said to a scrape.
pub struct Reading {
    pub troubles: Vec<Trouble>,
    pub status: Option<Status>,
}

type ByReason = Family<[(&'static str, String); 1], Counter>;

/// What this process has seen.
#[derive(Clone)]
pub struct Metrics {
    pub active: Gauge,
    pub published: Counter,
    pub publish_seconds: Histogram,
    pub publish_failures: ByReason,
    pub received: Counter,
    pub dropped: ByReason,
    pub alerts: ByReason,
    dead_queue_depth: Gauge,
    pub webhook_failing: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            active: Gauge::default(),
            published: Counter::default(),
            publish_seconds: Histogram::new(exponential_buckets(0.001, 2.0, 20)),
            publish_failures: Family::default(),
            received: Counter::default(),
            dropped: Family::default(),
            alerts: Family::default(),
            dead_queue_depth: Gauge::default(),
            webhook_failing: Gauge::default(),
        }
    }

    pub fn set_dead_queue_depth(&self, depth: Option<u32>) {
        self.dead_queue_depth.set(depth.map_or(UNKNOWN, Into::into));
    }

    /// With no `reading`, the database could not be asked.
    pub fn render(
        &self,
        service: Option<&str>,
        reading: Option<&Reading>,
        failures: &[Failure],
    ) -> Result<String, std::fmt::Error> {
        let service = service.map(|service| ("outbox_service".into(), service.to_owned().into()));
        let mut registry = Registry::with_prefix_and_labels("outbox", service.into_iter());
        registry.register(
            "relay_active",
            "Whether this relay holds the lease",
            self.active.clone(),
        );
        registry.register(
            "published",
            "Messages that the broker has confirmed",
            self.published.clone(),
        );
        registry.register(
            "publish_seconds",
            "From enqueueing, or falling due, to the broker's confirm",
            self.publish_seconds.clone(),
        );
        registry.register(
            "publish_failures",
            "Tries that failed",
            self.publish_failures.clone(),
        );
        registry.register("received", "Deliveries stored", self.received.clone());
        registry.register(
            "dropped",
            "Duplicates, and replies that nobody waits for",
            self.dropped.clone(),
        );
        registry.register("alerts", "Alerts raised", self.alerts.clone());
        if self.active.get() == 1 {
            registry.register(
                "webhook_failing",
                "Whether the last post of alerts failed",
                self.webhook_failing.clone(),
            );
        }
        if self.active.get() == 1 && self.dead_queue_depth.get() != UNKNOWN {
            registry.register(
                "dead_queue_depth",
                "Announcements in the queue outbox.dead",
                self.dead_queue_depth.clone(),
            );
        }
        let failing = Family::<[(&str, &str); 1], Gauge>::default();
        for failure in failures
            .iter()
            .filter(|failure| failure.reason == DUTY_FAILING)
        {
            let seconds = failure.since.elapsed().as_secs().cast_signed();
            failing
                .get_or_create(&[("duty", failure.name)])
                .set(seconds);
        }
        registry.register(
            "duty_failing_seconds",
            "How long a duty of this process has kept failing",
            failing,
        );
        let troubles = Family::<[(&str, String); 1], Gauge>::default();
        for trouble in reading.iter().flat_map(|reading| &reading.troubles) {
            troubles
                .get_or_create(&[("reason", trouble.reason.clone())])
                .inc();
        }
        registry.register("troubles", "What `status` finds wrong now", troubles);
        let mut gauge = |name, help, value: f64| {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        };
        gauge(
            "database_up",
            "Whether the database answered this scrape",
            reading.is_some().into(),
        );
        if let Some(status) = reading.and_then(|reading| reading.status.as_ref()) {
            gauge(
                "broker_up",
                "Whether the active relay reaches the broker",
                (status.relay_active && status.broker_error.is_none()).into(),
            );
            gauge(
                "name_in_use",
                "Whether another database has this service's name",
                status.name_in_use.into(),
            );
            gauge(
                "pending_messages",
                "Messages to publish",
                status.pending as f64,
            );
            gauge(
                "pending_oldest_seconds",
                "How long the oldest due one has waited",
                status.oldest_pending_seconds,
            );
            gauge(
                "inbox_messages",
                "Messages received and not yet handled",
                status.inbox as f64,
            );
            gauge(
                "inbox_oldest_seconds",
                "How long the oldest one has been due",
                status.oldest_inbox_seconds,
            );
            gauge(
                "scheduled_messages",
                "Delayed messages that are not due",
                status.scheduled as f64,
            );
            gauge(
                "dead_letters",
                "Dead letters, those of stuck sagas included",
                status.dead as f64,
            );
            gauge(
                "blocked_keys",
                "Ordering keys behind a failed message",
                status.blocked_keys as f64,
            );
            gauge("locks", "Locks that sagas hold", status.locks as f64);
            let sagas = Family::<[(&str, &str); 1], Gauge>::default();
            let running = status.sagas_running - status.sagas_compensating;
            for (state, count) in [
                ("running", running),
                ("compensating", status.sagas_compensating),
                ("stuck", status.sagas_stuck),
            ] {
                sagas.get_or_create(&[("state", state)]).set(count);
            }
            registry.register("sagas", "Sagas that have not ended", sagas);
        }
        let mut page = String::new();
        text::encode(&mut page, &registry).map(|()| page)
    }
}
