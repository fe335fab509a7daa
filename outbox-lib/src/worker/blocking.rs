//! A worker's API on blocking diesel.

use std::{fmt, future::ready, sync::Arc, time::Duration};

use diesel::PgConnection;
use futures_lite::future::block_on;
use serde::Serialize;

use super::{builder::Worker, queue::Queue};
use crate::{
    Answer, Command, Context, Done, Error, Failure, Message, Next, Pool,
    drivers::{Diesel, runtime::Runtime},
    handler::{
        IntoAnswer,
        erased::{Handler, decode, decode_all, encode, lend},
    },
};

impl Worker<Diesel> {
    /// A worker on blocking diesel, with no handlers yet. It keeps one connection, and each busy
    /// thread takes another.
    ///
    /// ```no_run
    /// # #[derive(serde::Serialize, serde::Deserialize)] struct OrderPlaced;
    /// # impl outbox_lib::Message for OrderPlaced { const NAME: &str = "order.placed"; }
    /// use diesel::prelude::*;
    /// use outbox_lib::{Context, Failure, Worker};
    ///
    /// fn count(conn: &mut PgConnection, _: OrderPlaced, _: &Context) -> Result<(), Failure> {
    ///     diesel::sql_query("UPDATE totals SET orders = orders + 1").execute(conn)?;
    ///     Ok(())
    /// }
    ///
    /// # fn example(pool: outbox_lib::Pool) -> Result<(), outbox_lib::Error> {
    /// Worker::new(pool).event(count).start()?.wait()
    /// # }
    /// ```
    pub fn new(pool: Pool) -> Self {
        Self::on(pool, Runtime::Threads)
    }

    /// How many handlers run at once. The default is 4, or fewer if the pool is small.
    pub fn threads(mut self, threads: usize) -> Self {
        self.setup.slots = Some(threads);
        self
    }

    /// Subscribes to an event, and handles it in a transaction.
    pub fn event<M: Message>(
        self,
        handler: impl Fn(&mut PgConnection, M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.with(transactional::<M, (), _>(handler).subscribed::<M>())
    }

    /// Handles a command in a transaction, and replies.
    pub fn command<C: Command, A: IntoAnswer<C::Reply>>(
        self,
        handler: impl Fn(&mut PgConnection, C, &Context) -> Result<A, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.with(transactional::<C, C::Reply, _>(handler).answering())
    }

    /// Subscribes to an event whose handler calls the outside world, with no transaction open.
    ///
    /// It may run more than once: pass [`Context::idempotency_key`] on.
    pub fn external_event<M: Message>(
        self,
        handler: impl Fn(M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.with(external::<M, (), _>(handler).subscribed::<M>())
    }

    /// Like [`external_event`](Self::external_event), for a command. It replies.
    pub fn external_command<C: Command, A: IntoAnswer<C::Reply>>(
        self,
        handler: impl Fn(C, &Context) -> Result<A, Failure> + Send + Sync + 'static,
    ) -> Self {
        self.with(external::<C, C::Reply, _>(handler).answering())
    }

    /// Like [`event`](Self::event), with a copy of each event for this listener alone. It has its
    /// own retries, order and dead letters, under its `name`.
    ///
    /// The type's `NAME` may be a pattern, such as `order.*`. One listener may be added several
    /// times, for different events.
    pub fn listener<M: Message>(
        self,
        name: &str,
        handler: impl Fn(&mut PgConnection, M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.with(transactional::<M, (), _>(handler).listening::<M>(name))
    }

    /// Like [`listener`](Self::listener), with an [external](Self::external_event) handler.
    pub fn external_listener<M: Message>(
        self,
        name: &str,
        handler: impl Fn(M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.with(external::<M, (), _>(handler).listening::<M>(name))
    }

    /// Like [`event`](Self::event), with up to `size` events in one transaction. Each takes effect
    /// once, and each key's come in order.
    ///
    /// If the handler fails, the batch is split until the event at fault is alone. Only that one
    /// uses an attempt. A process runs one batch at a time, unless
    /// [`concurrency`](Self::concurrency) allows more.
    pub fn event_batch<M: Message>(
        self,
        size: usize,
        handler: impl Fn(&mut PgConnection, Vec<M>, &[&Context]) -> Result<(), Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.with(batched(size, handler).subscribed::<M>())
    }

    /// Like [`listener`](Self::listener), with a [batch](Self::event_batch) handler.
    pub fn listener_batch<M: Message>(
        self,
        name: &str,
        size: usize,
        handler: impl Fn(&mut PgConnection, Vec<M>, &[&Context]) -> Result<(), Failure>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.with(batched(size, handler).listening::<M>(name))
    }

    /// Runs around every handler, and sees each of its failures: see [`Next`]. The first that is
    /// added is the outermost.
    pub fn middleware(
        mut self,
        middleware: impl Fn(Next<'_>, &Context) -> Result<Done, Failure> + Send + Sync + 'static,
    ) -> Self {
        let layers = &mut self.setup.registry.middleware;
        layers.push(Arc::new(move |rest, cx, _| {
            Box::pin(ready(middleware(Next::new(rest), cx)))
        }));
        self
    }

    /// [`check_sagas_async`](Worker::check_sagas_async), but it blocks.
    pub fn check_sagas(&self) -> Result<usize, Error> {
        block_on(self.setup.check_sagas())
    }

    /// Checks the schema and the sagas' plans, subscribes, and starts the threads. It needs no
    /// async runtime.
    pub fn start(self) -> Result<Running, Error> {
        let queue = self.setup.queue.clone();
        block_on(self.setup.launch())?;
        Ok(Running { queue })
    }
}

fn transactional<M: Message, Reply: Serialize, A: IntoAnswer<Reply>>(
    handler: impl Fn(&mut PgConnection, M, &Context) -> Result<A, Failure> + Send + Sync + 'static,
) -> Handler {
    Handler::transactional(M::NAME, move |conn, cx, _| {
        let reply =
            lend(conn).and_then(|conn| encode(handler(conn, decode(cx)?, cx)?.into_answer()));
        Box::pin(ready(reply))
    })
}

fn batched<M: Message>(
    size: usize,
    handler: impl Fn(&mut PgConnection, Vec<M>, &[&Context]) -> Result<(), Failure>
    + Send
    + Sync
    + 'static,
) -> Handler {
    Handler::batched(M::NAME, size, move |conn, batch, _| {
        let handled = lend(conn).and_then(|conn| handler(conn, decode_all(batch)?, batch));
        Box::pin(ready(handled.and_then(|()| encode(Answer::Now(())))))
    })
}

fn external<M: Message, Reply: Serialize, A: IntoAnswer<Reply>>(
    handler: impl Fn(M, &Context) -> Result<A, Failure> + Send + Sync + 'static,
) -> Handler {
    Handler::external(M::NAME, move |cx, _| {
        let reply = decode(cx).and_then(|message| encode(handler(message, cx)?.into_answer()));
        Box::pin(ready(reply))
    })
}

/// A started worker on blocking diesel. It keeps running if this is dropped.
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
        block_on(self.queue.ends_within(deadline))
    }

    /// Blocks this thread for good, in a program that has nothing else to do.
    ///
    /// The worker stops by itself when a newer release migrates the schema, and that no longer
    /// serves this program. Then this prints why, and ends the process with the status 1.
    pub fn wait(self) -> ! {
        if let Err(error) = block_on(self.queue.result()) {
            eprintln!("error: {error}");
        }
        std::process::exit(1)
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Running").finish_non_exhaustive()
    }
}
