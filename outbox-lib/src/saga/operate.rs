//! Signalling, cancelling, retrying, resolving and forgetting one saga.

use std::{fmt, sync::Arc};

use outbox_core::{
    database::Driver,
    saga::{
        data::SagaData,
        operate::{self, Operation, Resolution},
        requests,
    },
};

use super::{builder::Saga, definition::Definition, signal::AsSignal};
#[cfg(feature = "diesel")]
use crate::drivers::blocking;
use crate::{AsyncLink, Error};

/// Each of these fails with [`Error::SagaNotFound`] if there is no saga with the key, and with
/// [`Error::NotAllowed`] if its state does not allow the action.
impl<Data: SagaData, At> Saga<Data, At> {
    /// Gives a saga the signal that one of its steps waits for, or will.
    ///
    /// A wait takes the first signal. Repeating that is fine. One that loses, or comes too late, is
    /// not allowed. To give it an id, or to address an item, pass a [`Signal`](super::Signal).
    pub async fn signal_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
        signal: &impl AsSignal,
    ) -> Result<(), Error> {
        self.at_any_move(key)
            .signal(&mut *conn.driver(), signal)
            .await
    }

    /// Undoes a saga. It is not allowed once the pivot has been sent, or the saga has ended.
    pub async fn cancel_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
    ) -> Result<(), Error> {
        self.at_any_move(key).cancel_async(conn).await
    }

    /// Gives a stuck saga a fresh budget of retries.
    pub async fn retry_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
    ) -> Result<(), Error> {
        self.at_any_move(key).retry_async(conn).await
    }

    /// States what really happened to the step that a saga waits for.
    ///
    /// It is not allowed while a command that nobody has answered may still start.
    pub async fn resolve_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
        resolution: Resolution,
    ) -> Result<(), Error> {
        self.at_any_move(key).resolve_async(conn, resolution).await
    }

    /// Deletes a finished saga now, with its data and history. Its key can then start a new one.
    pub async fn forget_async<D>(
        &self,
        conn: &mut impl AsyncLink<D>,
        key: impl ToString,
    ) -> Result<(), Error> {
        self.at_any_move(key)
            .perform(&mut *conn.driver(), Operation::Forget)
            .await
    }

    /// For an action that a person has decided on. `last_move` is the
    /// [`Instance::last_move`](super::Instance::last_move) that they saw.
    ///
    /// A late reply can move a saga while they think, and their decision would then hit another
    /// step.
    pub fn at_move(&self, key: impl ToString, last_move: i64) -> AtMove {
        AtMove {
            seen_move: Some(last_move),
            ..self.at_any_move(key)
        }
    }

    fn at_any_move(&self, key: impl ToString) -> AtMove {
        AtMove {
            saga: self.definition.clone(),
            key: key.to_string(),
            seen_move: None,
        }
    }
}

#[cfg(feature = "diesel")]
impl<Data: SagaData, At> Saga<Data, At> {
    /// [`signal_async`](Self::signal_async), on a blocking connection.
    pub fn signal<Signal: AsSignal>(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
        signal: &Signal,
    ) -> Result<(), Error> {
        blocking(conn, async |conn| {
            self.at_any_move(key).signal(conn, signal).await
        })
    }

    /// [`cancel_async`](Self::cancel_async), on a blocking connection.
    pub fn cancel(&self, conn: &mut diesel::PgConnection, key: impl ToString) -> Result<(), Error> {
        self.at_any_move(key).cancel(conn)
    }

    /// [`retry_async`](Self::retry_async), on a blocking connection.
    pub fn retry(&self, conn: &mut diesel::PgConnection, key: impl ToString) -> Result<(), Error> {
        self.at_any_move(key).retry(conn)
    }

    /// [`resolve_async`](Self::resolve_async), on a blocking connection.
    pub fn resolve(
        &self,
        conn: &mut diesel::PgConnection,
        key: impl ToString,
        resolution: Resolution,
    ) -> Result<(), Error> {
        self.at_any_move(key).resolve(conn, resolution)
    }

    /// [`forget_async`](Self::forget_async), on a blocking connection.
    pub fn forget(&self, conn: &mut diesel::PgConnection, key: impl ToString) -> Result<(), Error> {
        blocking(conn, async |conn| {
            self.at_any_move(key).perform(conn, Operation::Forget).await
        })
    }
}

/// A saga, and the move at which a person saw it. If the saga has moved since, each action fails
/// with [`Objection::Moved`](super::Objection::Moved).
#[must_use = "nothing happens until an action is called"]
pub struct AtMove {
    saga: Arc<Definition>,
    key: String,
    /// `None` acts on the saga wherever it stands.
    seen_move: Option<i64>,
}

impl AtMove {
    /// Like [`Saga::cancel_async`].
    pub async fn cancel_async<D>(self, conn: &mut impl AsyncLink<D>) -> Result<(), Error> {
        self.perform(&mut *conn.driver(), Operation::Cancel).await
    }

    /// Like [`Saga::retry_async`].
    pub async fn retry_async<D>(self, conn: &mut impl AsyncLink<D>) -> Result<(), Error> {
        self.perform(&mut *conn.driver(), Operation::Retry).await
    }

    /// Like [`Saga::resolve_async`].
    pub async fn resolve_async<D>(
        self,
        conn: &mut impl AsyncLink<D>,
        resolution: Resolution,
    ) -> Result<(), Error> {
        self.perform(
            &mut *conn.driver(),
            Operation::Resolve {
                resolution,
                force: false,
                step: None,
            },
        )
        .await
    }

    async fn perform(self, conn: &mut dyn Driver, operation: Operation) -> Result<(), Error> {
        let Self {
            saga,
            key,
            seen_move,
        } = self;
        let id = requests::find_id(conn, saga.name(), &key)
            .await
            .map_err(saga.naming(&key))?;
        let performed =
            operate::perform(conn, &id, seen_move, operation, Some(&saga.code.plan)).await;
        performed.map_err(saga.naming(&key))
    }

    async fn signal(self, conn: &mut dyn Driver, signal: &impl AsSignal) -> Result<(), Error> {
        let Self { saga, key, .. } = self;
        requests::signal(conn, saga.name(), &key, &signal.to_encoded_signal()?)
            .await
            .map_err(saga.naming(&key))
    }
}

#[cfg(feature = "diesel")]
impl AtMove {
    /// Like [`Saga::cancel`].
    pub fn cancel(self, conn: &mut diesel::PgConnection) -> Result<(), Error> {
        blocking(conn, async |conn| {
            self.perform(conn, Operation::Cancel).await
        })
    }

    /// Like [`Saga::retry`].
    pub fn retry(self, conn: &mut diesel::PgConnection) -> Result<(), Error> {
        blocking(conn, async |conn| {
            self.perform(conn, Operation::Retry).await
        })
    }

    /// Like [`Saga::resolve`].
    pub fn resolve(
        self,
        conn: &mut diesel::PgConnection,
        resolution: Resolution,
    ) -> Result<(), Error> {
        blocking(conn, async |conn| {
            self.perform(
                conn,
                Operation::Resolve {
                    resolution,
                    force: false,
                    step: None,
                },
            )
            .await
        })
    }
}

impl fmt::Debug for AtMove {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AtMove")
            .field("saga", &self.saga.name())
            .field("key", &self.key)
            .field("last_move", &self.seen_move)
            .finish()
    }
}
