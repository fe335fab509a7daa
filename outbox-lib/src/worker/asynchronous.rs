//! A worker's API on sqlx and diesel-async.

use std::sync::Arc;

use serde::Serialize;

use super::builder::Worker;
use crate::{
    Answer, Command, Error, Message, Next,
    drivers::AsyncBackend,
    handler::{
        AsyncMiddleware, BatchHandler, ExternalHandler, IntoAnswer, TransactionalHandler,
        erased::{AppState, Handler, decode, decode_all, encode, lend},
    },
};

#[cfg(feature = "sqlx")]
impl Worker<crate::Sqlx> {
    /// A worker on the service's own sqlx pool, with no handlers yet.
    pub fn sqlx(pool: sqlx::PgPool) -> Self {
        Self::on(pool, crate::drivers::runtime::Runtime::Tokio)
    }
}

#[cfg(feature = "diesel-async")]
impl Worker<crate::DieselAsync> {
    /// A worker on the service's own deadpool or bb8 pool, with no handlers yet.
    pub fn diesel_async(pool: impl crate::drivers::AsyncPool<crate::DieselAsync>) -> Self {
        Self::on(pool, crate::drivers::runtime::Runtime::Tokio)
    }
}

impl<D: AsyncBackend> Worker<D> {
    /// What handlers, middleware, hooks and sagas' own steps get as their last argument. Call it
    /// before adding those that take it.
    pub fn state<State: Send + Sync + 'static>(mut self, state: State) -> Worker<D, State> {
        self.setup.registry.state = AppState::new(state);
        self.with_types()
    }
}

impl<D: AsyncBackend, State: Send + Sync + 'static> Worker<D, State> {
    /// How many transactional handlers run at once. Each uses a connection, and the worker keeps
    /// one more.
    ///
    /// By default the worker uses half of the pool, and up to 32 connections for handlers.
    pub fn transactions(mut self, transactions: usize) -> Self {
        self.setup.slots = Some(transactions);
        self
    }

    /// Tells, before a deploy, whether this code could go on with every unfinished saga that has
    /// the name of one of its own. Returns how many it has checked. It only reads.
    ///
    /// It fails with [`Error::IncompatibleSagas`] if the worker lacks a saga's version, if that
    /// version's steps have changed, or if its data or one of its items does not decode.
    pub async fn check_sagas_async(&self) -> Result<usize, Error> {
        self.setup.check_sagas().await
    }

    /// Subscribes to an event, and handles it in a transaction.
    pub fn event<M: Message, Signature>(
        self,
        handler: impl TransactionalHandler<D::Connection, M, State, Signature, Output = ()>,
    ) -> Self {
        self.with(Self::transactional::<M, (), _>(handler).subscribed::<M>())
    }

    /// Handles a command in a transaction, and replies.
    pub fn command<C: Command, Signature>(
        self,
        handler: impl TransactionalHandler<
            D::Connection,
            C,
            State,
            Signature,
            Output: IntoAnswer<C::Reply>,
        >,
    ) -> Self {
        self.with(Self::transactional::<C, C::Reply, _>(handler).answering())
    }

    /// Subscribes to an event whose handler calls the outside world. It holds no connection while
    /// it waits, so hundreds can wait at once.
    ///
    /// It may run more than once: pass
    /// [`Context::idempotency_key`](crate::Context::idempotency_key) on.
    pub fn external_event<M: Message, Signature>(
        self,
        handler: impl ExternalHandler<M, State, Signature, Output = ()>,
    ) -> Self {
        self.with(Self::external::<M, (), _>(handler).subscribed::<M>())
    }

    /// Like [`external_event`](Self::external_event), for a command. It replies.
    pub fn external_command<C: Command, Signature>(
        self,
        handler: impl ExternalHandler<C, State, Signature, Output: IntoAnswer<C::Reply>>,
    ) -> Self {
        self.with(Self::external::<C, C::Reply, _>(handler).answering())
    }

    /// Like [`event`](Self::event), with a copy of each event for this listener alone. It has its
    /// own retries, order and dead letters, under its `name`.
    ///
    /// The type's `NAME` may be a pattern, such as `order.*`. One listener may be added several
    /// times, for different events.
    pub fn listener<M: Message, Signature>(
        self,
        name: &str,
        handler: impl TransactionalHandler<D::Connection, M, State, Signature, Output = ()>,
    ) -> Self {
        self.with(Self::transactional::<M, (), _>(handler).listening::<M>(name))
    }

    /// Like [`listener`](Self::listener), with an [external](Self::external_event) handler.
    pub fn external_listener<M: Message, Signature>(
        self,
        name: &str,
        handler: impl ExternalHandler<M, State, Signature, Output = ()>,
    ) -> Self {
        self.with(Self::external::<M, (), _>(handler).listening::<M>(name))
    }

    /// Like [`event`](Self::event), with up to `size` events in one transaction. Each takes effect
    /// once, and each key's come in order.
    ///
    /// If the handler fails, the batch is split until the event at fault is alone. Only that one
    /// uses an attempt. A process runs one batch at a time, unless
    /// [`concurrency`](Self::concurrency) allows more.
    pub fn event_batch<M: Message, Signature>(
        self,
        size: usize,
        handler: impl BatchHandler<D::Connection, M, State, Signature>,
    ) -> Self {
        self.with(Self::batched(size, handler).subscribed::<M>())
    }

    /// Like [`listener`](Self::listener), with a [batch](Self::event_batch) handler.
    pub fn listener_batch<M: Message, Signature>(
        self,
        name: &str,
        size: usize,
        handler: impl BatchHandler<D::Connection, M, State, Signature>,
    ) -> Self {
        self.with(Self::batched(size, handler).listening::<M>(name))
    }

    /// Runs around every handler, and sees each of its failures: see [`Next`]. The first that is
    /// added is the outermost.
    pub fn middleware<Signature>(
        mut self,
        middleware: impl AsyncMiddleware<D, State, Signature>,
    ) -> Self {
        self.setup
            .registry
            .middleware
            .push(Arc::new(move |rest, cx, state| match state.get() {
                Ok(state) => middleware.wrap(Next::new(rest), cx, state),
                Err(failure) => Box::pin(async { Err(failure) }),
            }));
        self
    }

    fn transactional<M: Message, Reply: Serialize, Signature>(
        handler: impl TransactionalHandler<
            D::Connection,
            M,
            State,
            Signature,
            Output: IntoAnswer<Reply>,
        >,
    ) -> Handler {
        let handler = Arc::new(handler);
        Handler::transactional(M::NAME, move |conn, cx, state| {
            let handler = handler.clone();
            Box::pin(async move {
                let handling = handler.handle(lend(conn)?, decode(cx)?, cx, state.get()?);
                encode(handling.await?.into_answer())
            })
        })
    }

    fn batched<M: Message, Signature>(
        size: usize,
        handler: impl BatchHandler<D::Connection, M, State, Signature>,
    ) -> Handler {
        let handler = Arc::new(handler);
        Handler::batched(M::NAME, size, move |conn, batch, state| {
            let handler = handler.clone();
            Box::pin(async move {
                let handling = handler.handle(lend(conn)?, decode_all(batch)?, batch, state.get()?);
                encode(Answer::Now(handling.await?))
            })
        })
    }

    fn external<M: Message, Reply: Serialize, Signature>(
        handler: impl ExternalHandler<M, State, Signature, Output: IntoAnswer<Reply>>,
    ) -> Handler {
        let handler = Arc::new(handler);
        Handler::external(M::NAME, move |cx, state| {
            let handler = handler.clone();
            Box::pin(async move {
                let handling = handler.handle(decode(cx)?, cx, state.get()?);
                encode(handling.await?.into_answer())
            })
        })
    }
}
