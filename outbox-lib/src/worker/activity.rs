//! What one of a worker's loops is doing, for the watchdog to see.

use std::{
    any::Any,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use event_listener::Event;
use outbox_core::{
    Error,
    database::{BoxFuture, Driver, Param, Value},
    inbox::TransactionTag,
};

use super::queue::{Batch, Job, Replies};
use crate::drivers::ConnectionPool;

pub struct Activity {
    /// Marks each of a slot's transactions.
    pub tag: TransactionTag,
    /// This slot works only while slow handlers have all the others.
    pub is_spare: bool,
    doing: Mutex<Doing>,
    on_abandon: Event,
}

#[derive(Default)]
pub struct Doing {
    pub work: Option<Work>,
    /// What it waits for, and since when.
    pub wait: Option<(Wait, Instant)>,
    /// Another loop has taken its place, so it must end.
    pub is_abandoned: bool,
}

/// The message that a slot has.
pub struct Work {
    pub job: Job,
    pub since: Instant,
    /// How many outages the dispatcher had seen when it began.
    pub outages: u64,
    /// For a batch handler, all of its messages.
    pub batch: Option<Batch>,
    /// What external handlers have returned. That must not be lost with the slot.
    pub replies: Replies,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Pool,
    /// One of the worker's own statements.
    Statement,
    /// A transactional handler with its middleware, up to the end of its commit.
    Transaction,
    /// The same, and the database is about to end that transaction for idling.
    IdleTransaction,
    /// The database has ended it.
    EndedTransaction,
    /// It has ended with no sign that the database did that. So the handler may have committed it.
    LostTransaction,
    /// Middleware whose handler's transaction is over.
    Middleware,
    /// The transaction that records many external handlers' results, and may run sagas' closures.
    SharedRecord,
    /// A blocking external handler.
    Call,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        Self::of_slot(false)
    }

    pub fn of_slot(is_spare: bool) -> Arc<Self> {
        Arc::new(Self {
            is_spare,
            tag: TransactionTag::random(),
            doing: Mutex::default(),
            on_abandon: Event::new(),
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, Doing> {
        self.doing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes a wait until the guard is dropped. A wait inside another counts as part of that one.
    pub fn waiting(&self, wait: Wait) -> Waiting<'_> {
        let mut doing = self.lock();
        let is_outermost = doing.wait.is_none();
        if is_outermost {
            doing.wait = Some((wait, Instant::now()));
        }
        Waiting(is_outermost.then_some(self))
    }

    /// The handler is done, and only its middleware is left.
    pub fn leave_handler(&self) {
        if let Some((wait, _)) = &mut self.lock().wait {
            *wait = Wait::Middleware;
        }
    }

    pub fn has_lost_transaction(&self) -> bool {
        matches!(self.lock().wait, Some((Wait::LostTransaction, _)))
    }

    pub fn abandon(&self) {
        self.lock().is_abandoned = true;
        self.on_abandon.notify(usize::MAX);
    }

    pub fn is_abandoned(&self) -> bool {
        self.lock().is_abandoned
    }

    pub async fn abandoned(&self) {
        let listener = self.on_abandon.listen();
        if !self.is_abandoned() {
            listener.await;
        }
    }

    pub async fn connect(self: &Arc<Self>, pool: &dyn ConnectionPool) -> Result<Watched, Error> {
        let _waiting = self.waiting(Wait::Pool);
        Ok(Watched {
            conn: pool.connect(Some(Duration::from_secs(2))).await?,
            activity: self.clone(),
            is_unanswered: false,
        })
    }
}

pub struct Waiting<'a>(Option<&'a Activity>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(activity) = self.0 {
            activity.lock().wait = None;
        }
    }
}

/// A connection that notes each statement as a wait.
pub struct Watched {
    conn: Box<dyn Driver>,
    activity: Arc<Activity>,
    /// Set from the start of a statement until its answer. So it stays set if none came.
    is_unanswered: bool,
}

impl Watched {
    fn watch<'a, T: Send>(
        &'a mut self,
        statement: impl FnOnce(&'a mut dyn Driver) -> BoxFuture<'a, Result<T, Error>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T, Error>> {
        Box::pin(async move {
            let _waiting = self.activity.waiting(Wait::Statement);
            self.is_unanswered = true;
            let result = statement(&mut *self.conn).await;
            self.is_unanswered = false;
            result
        })
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if self.is_unanswered {
            self.conn.discard();
        }
    }
}

impl Driver for Watched {
    fn query<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Vec<Value>>, Error>> {
        self.watch(move |conn| conn.query(sql, params))
    }

    fn execute<'a>(
        &'a mut self,
        sql: &'static str,
        params: Vec<Param<'a>>,
    ) -> BoxFuture<'a, Result<u64, Error>> {
        self.watch(move |conn| conn.execute(sql, params))
    }

    fn batch<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        self.watch(move |conn| conn.batch(sql))
    }

    fn begin<'a>(&'a mut self, sql: Option<&'a str>) -> BoxFuture<'a, Result<(), Error>> {
        self.watch(move |conn| conn.begin(sql))
    }

    fn commit(&mut self) -> BoxFuture<'_, Result<(), Error>> {
        self.watch(|conn| conn.commit())
    }

    fn roll_back_to(&mut self, depth: usize) -> BoxFuture<'_, Result<(), Error>> {
        self.watch(move |conn| conn.roll_back_to(depth))
    }

    fn depth(&mut self) -> usize {
        self.conn.depth()
    }

    fn discard(&mut self) {
        self.conn.discard();
    }

    fn sleep(&self, time: Duration) -> BoxFuture<'static, ()> {
        self.conn.sleep(time)
    }

    fn connection(&mut self) -> &mut dyn Any {
        self.conn.connection()
    }
}
