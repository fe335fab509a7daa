//! The kit on sqlx and diesel-async.

use std::{fmt, time::Duration};

use outbox_core::{
    saga::progress::State,
    simulation::{self, Sent},
};

use super::{simulator::Simulator, sweep::Broken};
use crate::{
    AsyncLink, BoxError, Command, Error, Message, Worker, drivers::AsyncBackend, messages::reply,
};

/// Stands in for the relay, the broker and the clock, on sqlx or diesel-async.
///
/// ```no_run
/// # use outbox_lib::{Message, Sqlx, Worker};
/// # #[derive(serde::Serialize, serde::Deserialize)] struct OrderPlaced;
/// # impl Message for OrderPlaced { const NAME: &str = "order.placed"; }
/// # fn handlers(worker: Worker<Sqlx>) -> Worker<Sqlx> { worker }
/// use outbox_lib::testing::AsyncKit;
///
/// async fn an_order_is_handled(pool: sqlx::PgPool) -> anyhow::Result<()> {
///     let mut tx = pool.begin().await?;
///     let mut kit = AsyncKit::new(&mut tx, handlers(Worker::sqlx(pool))).await?;
///     OrderPlaced.enqueue_async(kit.conn()).await?;
///     kit.run().await?;
///     assert_eq!(kit.errors().await?, [""; 0]);
///     Ok(())
/// }
/// ```
pub struct AsyncKit<'a, D: AsyncBackend> {
    conn: &'a mut D::Connection,
    simulator: Simulator<'a>,
}

impl<'a, D: AsyncBackend> AsyncKit<'a, D> {
    /// Runs the worker's handlers, sagas and middleware on `conn`. The worker's pool is not used.
    ///
    /// It makes the `outbox` schema if that is missing. Call this first in the test's transaction:
    /// tests that share a database take turns from here on.
    pub async fn new<Via, AppState>(
        conn: &'a mut impl AsyncLink<Via, Connection = D::Connection>,
        worker: Worker<D, AppState>,
    ) -> Result<Self, Error> {
        let conn = conn.as_connection();
        let simulator = Simulator::new(&mut *D::driver(conn), worker.setup.registry).await?;
        Ok(Self { conn, simulator })
    }

    /// The test's connection.
    pub fn conn(&mut self) -> &mut D::Connection {
        self.conn
    }

    /// Calls `act` whenever the handlers have gone quiet. It plays the outside world, such as a
    /// provider that calls a webhook.
    pub fn when_quiet<E: Into<BoxError> + 'a>(
        &mut self,
        act: impl AsyncFnMut(&mut D::Connection) -> Result<(), E> + 'a,
    ) {
        self.simulator.when_quiet(act);
    }

    /// Every event and command that has been sent so far, in order.
    pub async fn all_sent(&mut self) -> Result<&[Sent], Error> {
        self.simulator.publish(&mut *D::driver(self.conn)).await?;
        Ok(&self.simulator.sent)
    }

    /// The messages of one type that have been sent so far.
    pub async fn sent<M: Message>(&mut self) -> Result<Vec<M>, Error> {
        self.simulator
            .sent_of_type(&mut *D::driver(self.conn))
            .await
    }

    /// Delivers messages to the handlers, and runs them, until nothing more can happen now.
    ///
    /// It fails if a handler panics. A handler's error is retried, and shows in
    /// [`errors`](Self::errors).
    pub async fn run(&mut self) -> Result<(), Error> {
        self.simulator.run(&mut *D::driver(self.conn)).await
    }

    /// Answers the last command of this type that a saga sent, and runs. Of several items that wait
    /// for one, it answers the first.
    pub async fn reply<C: Command>(&mut self, reply: &C::Reply) -> Result<(), Error> {
        self.simulator
            .answer(
                &mut *D::driver(self.conn),
                C::NAME,
                "ok",
                &reply::encode(reply)?,
            )
            .await
    }

    /// Refuses the last command of this type that a saga sent, and runs.
    pub async fn refuse<C: Command>(&mut self, reason: &str) -> Result<(), Error> {
        self.simulator
            .answer(
                &mut *D::driver(self.conn),
                C::NAME,
                "refused",
                reason.as_bytes(),
            )
            .await
    }

    /// Lets time pass. Retries, delays, sleeps and steps' timeouts happen in their order.
    pub async fn advance(&mut self, time: Duration) -> Result<(), Error> {
        self.simulator
            .advance(&mut *D::driver(self.conn), time)
            .await
    }

    /// The errors of handlers that have failed and not yet succeeded, and of all dead letters.
    pub async fn errors(&mut self) -> Result<Vec<String>, Error> {
        Ok(simulation::errors(&mut *D::driver(self.conn)).await?)
    }

    /// Runs a saga to its end again and again: with no fault; with each step in turn refused,
    /// failed, dropped, duplicated and delayed; and with the same done to each undo that follows.
    ///
    /// `start` starts the saga and returns its id. `invariant` gets the state that it ended in, and
    /// may panic or return an error. Each run is rolled back. A saga that gets stuck is retried
    /// with the fault gone. Every command needs its handler in the kit.
    ///
    /// Each item of a loop gets its own faults, and so do the steps of child sagas. It fails if a
    /// branch is never taken: see [`try_faults_with`](Self::try_faults_with).
    ///
    /// Returns the number of runs.
    pub async fn try_faults<E: Into<BoxError>>(
        &mut self,
        mut start: impl AsyncFnMut(&mut D::Connection) -> Result<String, E>,
        mut invariant: impl AsyncFnMut(&mut D::Connection, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        let start = async |conn: &mut _, (): &()| start(conn).await;
        let invariant = async |conn: &mut _, (): &(), state| invariant(conn, state).await;
        self.try_faults_with(&[()], start, invariant).await
    }

    /// [`try_faults`](Self::try_faults) for each of the cases, which both closures get.
    ///
    /// Together, the cases must take every branch of a `choose`, and give every signal of a
    /// `first_of`.
    pub async fn try_faults_with<Case, E: Into<BoxError>>(
        &mut self,
        cases: &[Case],
        start: impl AsyncFnMut(&mut D::Connection, &Case) -> Result<String, E>,
        invariant: impl AsyncFnMut(&mut D::Connection, &Case, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        self.simulator
            .try_faults(&mut *D::driver(self.conn), cases, start, invariant)
            .await
    }
}

impl<D: AsyncBackend> fmt::Debug for AsyncKit<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncKit")
            .field("handlers", &self.simulator.names.all)
            .finish_non_exhaustive()
    }
}
