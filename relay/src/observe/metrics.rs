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

use crate::admin::status::Status;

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
    pub dead_queue_depth: Gauge,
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

    /// With no `status`, the database could not be asked.
    pub fn render(
        &self,
        service: Option<&str>,
        status: Option<&Status>,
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
            registry.register(
                "dead_queue_depth",
                "Announcements in the queue outbox.dead",
                self.dead_queue_depth.clone(),
            );
        }
        let mut gauge = |name, help, value: f64| {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        };
        gauge(
            "database_up",
            "Whether the database answered this scrape",
            status.is_some().into(),
        );
        if let Some(status) = status {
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
                "How long the oldest one that could run has waited",
                status.oldest_inbox_seconds,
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
