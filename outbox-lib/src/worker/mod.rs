//! Workers: threads of the service that handle the inbox.

pub(crate) mod cause;
mod dispatch;
pub(crate) mod failure;
pub(crate) mod handler;
mod link;
mod queue;
pub(crate) mod run;

use std::{collections::HashMap, sync::Arc, thread, time::Duration};

use diesel::{PgConnection, r2d2};
use failure::IntoAnswer;
pub use failure::{Answer, Failure};
use handler::{Handler, decode, encode};
use queue::Queue;

use crate::{Command, Context, Error, Message, Saga, inbox, saga, schema, sql};

/// The r2d2 pool that workers take their connections from.
pub type Pool = r2d2::Pool<r2d2::ConnectionManager<PgConnection>>;

const DEFAULT_THREADS: usize = 4;

/// Handles this service's commands, events and sagas. Any number of processes may run one.
///
/// A handler's writes, the messages it sends and the mark "done" commit together, so they happen
/// once, however often the message arrives.
#[must_use = "nothing runs until `start` is called"]
pub struct Worker {
    pool: Pool,
    threads: Option<usize>,
    handlers: Vec<Handler>,
    sagas: Vec<Arc<saga::Code>>,
    mistake: Option<&'static str>,
}

impl Worker {
    /// A worker with no handlers yet. It keeps one connection, and each busy thread takes another.
    pub fn new(pool: Pool) -> Self {
        Self { pool, threads: None, handlers: Vec::new(), sagas: Vec::new(), mistake: None }
    }

    /// How many handlers run at once. The default is 4, or fewer if the pool is small.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Subscribes to an event, and handles it in a transaction.
    pub fn event<M: Message>(
        self,
        handler: impl Fn(&mut PgConnection, M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        let body = move |conn: &mut _, job: &_| encode(Answer::Now(handler(conn, decode(job)?, job)?));
        self.with(Handler::in_transaction(M::NAME, body).subscribed::<M>())
    }

    /// Handles a command in a transaction, and replies.
    pub fn command<C: Command, A: IntoAnswer<C::Reply>>(
        self,
        handler: impl Fn(&mut PgConnection, C, &Context) -> Result<A, Failure> + Send + Sync + 'static,
    ) -> Self {
        let body = move |conn: &mut _, job: &_| encode(handler(conn, decode(job)?, job)?.into_answer());
        self.with(Handler::in_transaction(C::NAME, body).answering())
    }

    /// Subscribes to an event whose handler calls the outside world, with no transaction open.
    ///
    /// It may run more than once: pass [`Context::idempotency_key`] on.
    pub fn external_event<M: Message>(
        self,
        handler: impl Fn(M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        let body = move |job: &_| encode(Answer::Now(handler(decode(job)?, job)?));
        self.with(Handler::external(M::NAME, body).subscribed::<M>())
    }

    /// Handles a command by calling the outside world, with no transaction open, and replies.
    ///
    /// It may run more than once: pass [`Context::idempotency_key`] on.
    pub fn external_command<C: Command, A: IntoAnswer<C::Reply>>(
        self,
        handler: impl Fn(C, &Context) -> Result<A, Failure> + Send + Sync + 'static,
    ) -> Self {
        let body = move |job: &_| encode(handler(decode(job)?, job)?.into_answer());
        self.with(Handler::external(C::NAME, body).answering())
    }

    /// Moves the sagas of this name and version. Call it once for each version still in use.
    pub fn saga<Data, At>(mut self, saga: &Saga<Data, At>) -> Self {
        let code = saga.code();
        self.handlers.extend(code.local_handlers.iter().cloned());
        self.sagas.push(code.clone());
        self.with(saga::events::handler(code))
    }

    /// How many tries the handler added last gets, in place of `OUTBOX_MAX_ATTEMPTS`.
    pub fn max_attempts(self, attempts: u16) -> Self {
        self.tune(attempts == 0, |last| last.policy.max_attempts = Some(attempts.into()))
    }

    /// The first retry delay of the handler added last, in place of `OUTBOX_RETRY_BASE`.
    pub fn retry_base(self, delay: Duration) -> Self {
        self.tune(delay.is_zero(), |last| last.policy.retry_base = Some(delay))
    }

    /// How many of this process's threads the handler added last may take.
    pub fn concurrency(self, threads: usize) -> Self {
        self.tune(threads == 0, |last| last.concurrency = Some(threads))
    }

    fn with(mut self, handler: Handler) -> Self {
        self.handlers.push(handler);
        self
    }

    fn tune(mut self, is_zero: bool, change: impl FnOnce(&mut Handler)) -> Self {
        match self.handlers.last_mut() {
            None => {
                self.mistake = Some("`max_attempts`, `retry_base` and `concurrency` tune a handler: put them after one")
            }
            Some(_) if is_zero => {
                self.mistake = Some("`max_attempts`, `retry_base` and `concurrency` must be above zero")
            }
            Some(last) => change(last),
        }
        self
    }

    /// Checks the schema and the sagas' plans, subscribes, and starts the threads.
    pub fn start(self) -> Result<Running, Error> {
        let connections = self.pool.max_size() as usize;
        let threads = self.threads.unwrap_or(DEFAULT_THREADS.min(connections - 1));
        if threads == 0 || connections < 2 {
            return Err(Error::Invalid(
                "a worker needs at least 1 thread, and a pool of at least 2 connections".into(),
            ));
        }
        let handlers = Arc::new(self.register(&mut *self.pool.get()?)?);
        let queue = Arc::new(Queue::default());
        let running = Running { queue: queue.clone() };
        let spawn = |body: Box<dyn FnOnce() + Send>| {
            thread::Builder::new().name("outbox-worker".into()).spawn(body).map_err(|error| {
                running.queue.stop();
                Error::Invalid(format!("cannot start {threads} worker threads: {error}"))
            })
        };
        for _ in 0..threads {
            let (pool, queue, handlers) = (self.pool.clone(), queue.clone(), handlers.clone());
            spawn(Box::new(move || run::work(&pool, &queue, &handlers)))?;
        }
        spawn(Box::new(move || dispatch::dispatch(&self.pool, &queue, &handlers, &self.sagas, threads)))?;
        Ok(running)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.handlers.is_empty()
    }

    /// Records subscriptions and plans, and returns the handlers by name.
    pub(crate) fn register(&self, conn: &mut PgConnection) -> Result<Handlers, Error> {
        let mut handlers = Handlers::new();
        for handler in &self.handlers {
            if handlers.insert(handler.name.clone(), handler.clone()).is_some() {
                return Err(Error::Invalid(format!(
                    "{:?} has two handlers: one name has one, so remove the other",
                    handler.name
                )));
            }
        }
        if let Some(mistake) = self.mistake.or(handlers.is_empty().then_some("this worker has no handlers: add one")) {
            return Err(Error::Invalid(mistake.into()));
        }
        schema::check(conn, None)?;
        for code in &self.sagas {
            sql::transaction(conn, link::IDLE_LIMIT, |conn| saga::store::register(conn, code))?;
        }
        for handler in &self.handlers {
            if let Some(exchange) = handler.exchange {
                sql::transaction(conn, link::IDLE_LIMIT, |conn| inbox::subscribe(conn, exchange, &handler.name))?;
            }
        }
        Ok(handlers)
    }
}

pub(crate) type Handlers = HashMap<String, Handler>;

/// A started worker. It keeps running if this is dropped.
pub struct Running {
    queue: Arc<Queue>,
}

impl Running {
    /// Takes no more messages, hands back those not begun, and waits for the running handlers.
    ///
    /// Returns `false` if some were still running at the deadline. It is safe to exit then: their
    /// transactions roll back, and another worker takes their messages.
    pub fn stop(self, deadline: Duration) -> bool {
        self.queue.stop();
        self.queue.wait_until_ended(deadline)
    }

    /// Fails with [`Error::Schema`] if the worker has stopped by itself. It does so when a newer release
    /// migrates the schema, and that no longer serves this program.
    pub fn check(&self) -> Result<(), Error> {
        self.queue.lock().stopped_by.clone().map_or(Ok(()), |reason| Err(Error::Schema(reason)))
    }

    /// Blocks this thread for good, in a program that has nothing else to do.
    ///
    /// If the worker [stops by itself](Self::check), this prints why, and ends the process with the status 1.
    pub fn wait(self) -> ! {
        while !self.queue.wait_until_ended(Duration::from_secs(3600)) {}
        if let Err(error) = self.check() {
            eprintln!("error: {error}");
        }
        std::process::exit(1)
    }
}
