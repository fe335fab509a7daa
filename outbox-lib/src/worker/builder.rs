//! The part of a worker's API that is the same on every driver.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use outbox_core::database::Backend;

use super::{health::Health, lifecycle::Setup, queue::Queue, registry::Registry, sagas};
use crate::{
    Error, Saga,
    drivers::{ConnectionPool, Diesel, runtime::Runtime},
    handler::erased::{Handler, RuntimeType},
};

/// Handles this service's commands, events and sagas. Any number of processes may run one.
///
/// A handler's writes, the messages it sends and the mark "done" commit together, so they happen
/// once, however often the message arrives.
///
/// `D` is the driver, and `State` is what async handlers share.
///
/// ```no_run
/// use outbox_lib::{Message, Worker};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct OrderPlaced {
///     id: i64,
/// }
///
/// impl Message for OrderPlaced {
///     const NAME: &str = "order.placed";
/// }
///
/// async fn confirm(tx: &mut sqlx::PgConnection, order: OrderPlaced) -> anyhow::Result<()> {
///     let confirm = sqlx::query("UPDATE orders SET confirmed = true WHERE id = $1");
///     confirm.bind(order.id).execute(tx).await?;
///     Ok(())
/// }
///
/// # use tokio_util::sync::CancellationToken;
/// # async fn example(pool: sqlx::PgPool, token: CancellationToken) -> anyhow::Result<()> {
/// Worker::sqlx(pool).event(confirm).run_until(token.cancelled()).await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing runs until `run_until` or `start` is called"]
pub struct Worker<D = Diesel, State = ()> {
    pub(crate) setup: Setup,
    /// The handlers that `max_attempts` and the like tune: one, or a saga's.
    last_added: Vec<String>,
    types: PhantomData<fn() -> (D, State)>,
}

impl<D: Backend, State> Worker<D, State> {
    pub(super) fn on(pool: impl ConnectionPool, runtime: Runtime) -> Self {
        let setup = Setup {
            pool: Arc::new(pool),
            registry: Registry::new(runtime, RuntimeType::of::<D::Connection>()),
            queue: Arc::new(Queue::new(runtime)),
            slots: None,
            waits_for_schema: false,
            shutdown_timeout: Duration::from_secs(20),
        };
        Self {
            setup,
            last_added: Vec::new(),
            types: PhantomData,
        }
    }
}

impl<D, State> Worker<D, State> {
    /// Moves the sagas of this name and version. Call it once for each version still in use.
    ///
    /// It also handles the command that the saga is [`started_by`](Saga::started_by), with its
    /// newest version.
    pub fn saga<Data, At>(mut self, saga: &Saga<Data, At>) -> Self {
        self.last_added = sagas::register(&mut self.setup.registry, &saga.definition);
        self
    }

    /// How many tries the handler added last gets, in place of `OUTBOX_MAX_ATTEMPTS`. After `saga`,
    /// this and the next methods tune its moves, and each of its local and external steps.
    pub fn max_attempts(self, attempts: u16) -> Self {
        self.tune("max_attempts", attempts == 0, |last| {
            last.retries.max_attempts = Some(attempts.into())
        })
    }

    /// The first retry delay of the handler added last, in place of `OUTBOX_RETRY_BASE`.
    pub fn retry_base(self, delay: Duration) -> Self {
        self.tune("retry_base", delay.is_zero(), |last| {
            last.retries.retry_base = Some(delay)
        })
    }

    /// Retries the handler added last for this long, in place of a number of tries. Its tries and
    /// the waits between them count. A pause, an outage or a backlog does not.
    pub fn retry_for(self, time: Duration) -> Self {
        self.tune("retry_for", time.is_zero(), |last| {
            last.retries.retry_for = Some(time)
        })
    }

    /// How many messages the handler added last may begin in any `period`, across all processes.
    /// They are evenly spaced. The others wait, and use no attempts.
    pub fn rate_limit(mut self, messages: u32, period: Duration) -> Self {
        if !(Duration::from_secs(1)..=Duration::from_hours(365 * 24)).contains(&period) {
            self.setup.registry.note_mistake(format!(
                "the `rate_limit` of {:?} has a period of {period:?}: \
                 give one from a second to a year",
                self.last_added.join(", ")
            ));
        }
        self.tune("rate_limit", messages == 0, |last| {
            last.limits.rate = Some((messages, period))
        })
    }

    /// How many messages the handler added last may have at once, across all processes.
    pub fn global_concurrency(self, most: u32) -> Self {
        self.tune("global_concurrency", most == 0, |last| {
            last.limits.concurrency = Some(most)
        })
    }

    /// Says that the listener added last takes the place of its event's plain handler.
    ///
    /// While old and new code run together, each event then goes to one of the two. The listener
    /// also gets the events that still wait for the handler.
    pub fn replaces_handler(mut self) -> Self {
        let registry = &mut self.setup.registry;
        let last = self.last_added.first();
        let last = last.and_then(|name| registry.handlers.get_mut(name));
        let listener = last.filter(|handler| handler.is_listener);
        match listener.and_then(|listener| listener.routes.last_mut()) {
            Some(route) => route.replaces_handler = true,
            None => registry.note_mistake("`replaces_handler` is for a listener: put it after one"),
        }
        self
    }

    /// How many messages the handler added last may have at once, in this process. For a batch
    /// handler, it is how many batches.
    pub fn concurrency(self, most: usize) -> Self {
        self.tune("concurrency", most == 0, |last| {
            last.concurrency = Some(most)
        })
    }

    /// How long the handler added last may run; 15 minutes by default. After `saga`, it limits that
    /// saga's hooks, and its local and external steps.
    ///
    /// An async handler is then cancelled, and a blocking one has its transaction ended. Either
    /// counts as an attempt. Nothing can stop a blocking external handler, so it keeps its message,
    /// raises an alert, and fails the [health check](Self::health).
    pub fn timeout(self, limit: Duration) -> Self {
        self.tune("timeout", limit.is_zero(), |last| last.timeout = limit)
    }

    /// Waits at the start while the database is out of reach, or its schema is missing or old.
    ///
    /// Use it where the relay migrates the schema, and may start a moment after the service.
    pub fn wait_for_schema(mut self) -> Self {
        self.setup.waits_for_schema = true;
        self
    }

    /// How long [`run_until`](Self::run_until) waits for running handlers at the end; 20 s by
    /// default.
    pub fn shutdown_timeout(mut self, limit: Duration) -> Self {
        self.setup.shutdown_timeout = limit;
        self
    }

    /// A handle for the service's own probe.
    pub fn health(&self) -> Health {
        Health::of(self.setup.queue.clone())
    }

    /// Runs the worker until `shutdown` resolves. For a `CancellationToken`, pass its
    /// `cancelled()`.
    ///
    /// It then takes no more messages, hands back those not begun, and waits for the running
    /// handlers. At the [`shutdown_timeout`](Self::shutdown_timeout) it cancels the async ones,
    /// and returns. Their transactions roll back, and another worker takes their messages.
    /// Dropping this future stops the worker in the same way, in the background.
    ///
    /// It fails if the worker cannot start. It also fails, with [`Error::Schema`], when a newer
    /// release migrates the schema and that no longer serves this program.
    pub async fn run_until(self, shutdown: impl Future) -> Result<(), Error> {
        self.setup.run_until(shutdown).await
    }

    pub(super) fn with(mut self, handler: Handler) -> Self {
        self.last_added = vec![handler.name.clone()];
        self.setup.registry.add(handler);
        self
    }

    pub(super) fn with_types<NewState>(self) -> Worker<D, NewState> {
        Worker {
            setup: self.setup,
            last_added: self.last_added,
            types: PhantomData,
        }
    }

    /// Changes the handler added last, or all those of a saga.
    fn tune(mut self, method: &str, is_zero: bool, change: impl Fn(&mut Handler)) -> Self {
        let registry = &mut self.setup.registry;
        if self.last_added.is_empty() {
            registry.note_mistake(format!("`{method}` tunes a handler: put it after one"));
        } else if is_zero {
            registry.note_mistake(format!("`{method}` must be above zero"));
        }
        for name in &self.last_added {
            registry
                .handlers
                .get_mut(name)
                .into_iter()
                .for_each(&change);
        }
        self
    }
}

impl<D, State> fmt::Debug for Worker<D, State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("handlers", &self.setup.registry.handlers.keys())
            .finish_non_exhaustive()
    }
}
