//! The kit on blocking diesel.

use std::{fmt, time::Duration};

use diesel::{PgConnection, r2d2::ConnectionManager};
use outbox_core::{
    saga::progress::State,
    simulation::{self, Sent},
};

use super::{simulator::Simulator, sweep::Broken};
use crate::{BoxError, Command, Error, Message, Pool, Worker, drivers::blocking, messages::reply};

/// A worker with no database of its own, to give handlers and sagas to.
pub fn worker() -> Worker {
    Worker::new(
        Pool::builder()
            .min_idle(Some(0))
            .build_unchecked(ConnectionManager::new("")),
    )
}

/// Stands in for the relay, the broker and the clock, on blocking diesel. Each method does what
/// that of [`AsyncKit`](super::AsyncKit) does.
///
/// ```no_run
/// # #[derive(serde::Serialize, serde::Deserialize)] struct OrderPlaced;
/// # impl Message for OrderPlaced { const NAME: &str = "order.placed"; }
/// use diesel::{Connection, PgConnection};
/// use outbox_lib::{Error, Message, testing::{self, Kit}};
///
/// fn an_order_is_announced(conn: &mut PgConnection) {
///     conn.test_transaction::<_, Error, _>(|conn| {
///         let mut kit = Kit::new(conn, testing::worker())?;
///         OrderPlaced.enqueue(kit.conn())?;
///         assert_eq!(kit.sent::<OrderPlaced>()?.len(), 1);
///         Ok(())
///     });
/// }
/// ```
pub struct Kit<'a> {
    conn: &'a mut PgConnection,
    simulator: Simulator<'a>,
}

impl<'a> Kit<'a> {
    /// Makes the `outbox` schema if it is missing. Call this first in the test's transaction.
    pub fn new(conn: &'a mut PgConnection, worker: Worker) -> Result<Self, Error> {
        let simulator = blocking(conn, async |conn| {
            Simulator::new(conn, worker.setup.registry).await
        })?;
        Ok(Self { conn, simulator })
    }

    /// The test's connection.
    pub fn conn(&mut self) -> &mut PgConnection {
        self.conn
    }

    /// Calls `act` whenever the handlers have gone quiet.
    pub fn when_quiet(&mut self, mut act: impl FnMut(&mut PgConnection) -> Result<(), Error> + 'a) {
        self.simulator.when_quiet(async move |conn| act(conn));
    }

    /// Every event and command that has been sent so far, in order.
    pub fn all_sent(&mut self) -> Result<&[Sent], Error> {
        blocking(self.conn, async |conn| self.simulator.publish(conn).await)?;
        Ok(&self.simulator.sent)
    }

    /// The messages of one type that have been sent so far.
    pub fn sent<M: Message>(&mut self) -> Result<Vec<M>, Error> {
        blocking(self.conn, async |conn| {
            self.simulator.sent_of_type(conn).await
        })
    }

    /// Runs the handlers until nothing more can happen now. It fails if one of them panics.
    pub fn run(&mut self) -> Result<(), Error> {
        blocking(self.conn, async |conn| self.simulator.run(conn).await)
    }

    /// Answers the last command of this type that a saga sent, and runs.
    pub fn reply<C: Command>(&mut self, reply: &C::Reply) -> Result<(), Error> {
        blocking(self.conn, async |conn| {
            self.simulator
                .answer(conn, C::NAME, "ok", &reply::encode(reply)?)
                .await
        })
    }

    /// Refuses the last command of this type that a saga sent, and runs.
    pub fn refuse<C: Command>(&mut self, reason: &str) -> Result<(), Error> {
        blocking(self.conn, async |conn| {
            self.simulator
                .answer(conn, C::NAME, "refused", reason.as_bytes())
                .await
        })
    }

    /// Lets time pass.
    pub fn advance(&mut self, time: Duration) -> Result<(), Error> {
        blocking(self.conn, async |conn| {
            self.simulator.advance(conn, time).await
        })
    }

    /// The errors of handlers that have failed and not yet succeeded, and of all dead letters.
    pub fn errors(&mut self) -> Result<Vec<String>, Error> {
        Ok(blocking(self.conn, async |conn| {
            simulation::errors(conn).await
        })?)
    }

    /// Runs a saga under one fault after another: see
    /// [`AsyncKit::try_faults`](super::AsyncKit::try_faults).
    pub fn try_faults(
        &mut self,
        mut start: impl FnMut(&mut PgConnection) -> Result<String, Error>,
        mut invariant: impl FnMut(&mut PgConnection, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        self.try_faults_with(
            &[()],
            |conn, ()| start(conn),
            |conn, (), state| invariant(conn, state),
        )
    }

    /// The same for each of the cases: see
    /// [`AsyncKit::try_faults_with`](super::AsyncKit::try_faults_with).
    pub fn try_faults_with<Case>(
        &mut self,
        cases: &[Case],
        mut start: impl FnMut(&mut PgConnection, &Case) -> Result<String, Error>,
        mut invariant: impl FnMut(&mut PgConnection, &Case, State) -> Result<(), BoxError>,
    ) -> Result<usize, Broken> {
        let start = async |conn: &mut _, case: &Case| start(conn, case);
        let invariant = async |conn: &mut _, case: &Case, state| invariant(conn, case, state);
        blocking(self.conn, async |conn| {
            self.simulator
                .try_faults(conn, cases, start, invariant)
                .await
        })
    }
}

impl fmt::Debug for Kit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kit")
            .field("handlers", &self.simulator.names.all)
            .finish_non_exhaustive()
    }
}
