//! Runs one claimed message through its handler, and records how that went.
//!
//! A transactional handler has one transaction: the barrier's check, the handler's writes, and the
//! mark "done". An external handler has three parts, and holds no connection during the second:
//! [`begin_call`], [`call`] and [`record_call`].
//!
//! In each function, `Err` means that nothing could be recorded, so the message is still claimed.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_lite::FutureExt;
use outbox_core::{
    Error, ErrorClass, context,
    database::Driver,
    inbox::{self, Claimed, RetryPolicy, TransactionState},
    locks,
};
use tracing::Instrument;

use super::{
    activity::Wait,
    registry::Registry,
    sagas::{children, steps},
    session::Session,
};
use crate::{
    Context, Done, Failure, FailureKind,
    handler::{
        cause,
        erased::{Body, Handler, Reply},
        failure::Kind,
        middleware::{Innermost, Rest, Running},
    },
    messages::inherited,
    noted::Notes,
    saga::definition::{Definition, OwnStep},
    trace,
};

/// Tries at once after a version conflict or a deadlock, before an attempt is counted.
const FREE_TRIES: u32 = 5;
/// How soon a message is tried again after it gave way to another transaction.
const BUSY_DELAY: Duration = Duration::from_millis(50);
const OUTAGE_DELAY: Duration = Duration::from_secs(1);
const RECORD_AGAIN_AFTER: Duration = Duration::from_millis(250);
/// Middleware gets this much longer than its handler, so that it can report a timeout.
pub const MIDDLEWARE_GRACE: Duration = Duration::from_secs(5);

/// One message, and the code that handles it.
#[derive(Clone, Copy)]
pub struct Handling<'a> {
    pub registry: &'a Registry,
    pub handler: &'a Handler,
    pub cx: &'a Context,
    /// If it is the first of several that share a transaction, all of them. Otherwise none.
    pub batch: &'a [&'a Context],
}

/// A failure, and the conflict, lock or outage behind it.
pub struct Failed {
    pub failure: Failure,
    pub cause: Option<ErrorClass>,
}

impl Failed {
    /// Whether the handler's writes may have committed.
    pub fn has_ended_transaction(&self) -> bool {
        matches!(self.failure.0, Kind::Never(_)) && self.failure.to_string() == ENDED
    }
}

pub type CallResult = Result<Reply, Failed>;

impl Handling<'_> {
    /// Handles the message from start to end. Returns its failure, if one was recorded.
    pub async fn run(self, session: &mut Session<'_>) -> Result<Option<Failure>, Error> {
        if !self.handler.is_external() {
            let result = self.in_transaction(session).await?;
            return self.record(session, result).await;
        }
        if !self.begin_call(session, false).await? {
            return Ok(None);
        }
        let result = self.call().await;
        self.record_call(session, result).await
    }

    pub async fn in_transaction(
        self,
        session: &mut Session<'_>,
    ) -> Result<Result<(), Failed>, Error> {
        let mut free_tries = FREE_TRIES;
        loop {
            let conn = session.begin().await?;
            let gives_way = match self.ask_barrier(conn).await {
                Ok(Some(gives_way)) => gives_way,
                // That is said of the first message alone, whose claim is lost. So split the batch.
                Ok(None) if !self.batch.is_empty() => {
                    session.roll_back().await;
                    let (failure, cause) = ("a claim is lost".into(), Some(ErrorClass::ClaimLost));
                    return Ok(Err(Failed { failure, cause }));
                }
                Ok(None) => return session.commit(true).await.map(Ok),
                Err(error) => {
                    session.roll_back().await;
                    let cause = error.class();
                    match cause {
                        Some(ErrorClass::Contention) if free_tries > 0 => free_tries -= 1,
                        _ => {
                            return Ok(Err(Failed {
                                failure: Failure::of_ours(error),
                                cause,
                            }));
                        }
                    }
                    continue;
                }
            };
            let activity = session.activity.clone();
            let waiting = activity.waiting(Wait::Transaction);
            let mut attempt = InTransaction {
                handling: self,
                session,
                stage: Stage::NotRun,
                was_lost: false,
                was_ended: false,
            };
            let result = self.through_middleware(&mut attempt).await;
            drop(waiting);
            let Err(failed) = result else {
                return Ok(Ok(()));
            };
            let Some(failed) = attempt.end(failed).await? else {
                return Ok(Ok(()));
            };
            match failed.cause {
                // It did not wait for its lock as long as it might have, so this is not its fault.
                Some(ErrorClass::Contention) if gives_way => {
                    return Ok(Err(Failed {
                        cause: Some(ErrorClass::SagaBusy),
                        ..failed
                    }));
                }
                Some(ErrorClass::Contention) if free_tries > 0 => free_tries -= 1,
                _ => return Ok(Err(failed)),
            }
        }
    }

    /// `None` if the barrier has dealt with the message. Otherwise, whether the handler's waits
    /// for locks have been cut short.
    async fn ask_barrier(self, conn: &mut dyn Driver) -> Result<Option<bool>, Error> {
        let job = &self.cx.0;
        match self.own_step() {
            Some((saga, _)) if job.is_direct() => {
                return Ok(steps::begin(conn, saga, self.cx).await?.then_some(false));
            }
            _ => self.prepare_step(conn).await?,
        }
        // It also gives the transaction the message's context.
        let must_begin = job.awaited.is_some() || context::headers_of(job).is_some();
        if must_begin && !inbox::begin_handling(conn, job, false).await? {
            return Ok(None);
        }
        inbox::give_way_to_answer(conn, job).await.map(Some)
    }

    fn own_step(&self) -> Option<&(Arc<Definition>, OwnStep)> {
        self.registry.own_steps.get(self.cx.handler_name())
    }

    /// If the message is a saga's own step, this finds its input.
    pub async fn prepare_step(self, conn: &mut dyn Driver) -> Result<(), Error> {
        match self.own_step() {
            Some((saga, own)) => steps::prepare(conn, saga, own, self.cx).await,
            None => Ok(()),
        }
    }

    /// Records that an external handler is about to run. Returns whether it should.
    pub async fn begin_call(
        self,
        session: &mut Session<'_>,
        keeps_connection: bool,
    ) -> Result<bool, Error> {
        let conn = session.begin().await?;
        let begin = async {
            self.prepare_step(conn).await?;
            inbox::begin_handling(conn, &self.cx.0, true).await
        };
        let should_run = begin.await;
        match should_run {
            Ok(_) => session.commit(keeps_connection).await?,
            Err(_) => session.roll_back().await,
        }
        match should_run {
            Err(error @ Error::Decode { .. }) => {
                let (failure, cause) = (Failure::of_ours(error), None);
                self.record(session, Err(Failed { failure, cause }))
                    .await
                    .map(|_| false)
            }
            other => other,
        }
    }

    pub async fn call(self) -> CallResult {
        let mut attempt = ExternalCall {
            handling: self,
            reply: None,
        };
        let headers = context::headers_of(&self.cx.0);
        let result = inherited::during(headers, self.through_middleware(&mut attempt)).await;
        // The outside world has changed, whatever a middleware says afterwards.
        attempt.reply.map_or_else(|| result.map(|_| None), Ok)
    }

    /// The outside world has changed, so this waits out an outage, and outlives its claim.
    pub async fn record_call(
        self,
        session: &mut Session<'_>,
        result: CallResult,
    ) -> Result<Option<Failure>, Error> {
        let reply = match result {
            Ok(reply) => reply,
            Err(failed) => return self.record(session, Err(failed)).await,
        };
        loop {
            let Err(error) = self.record_reply(session, reply.as_deref()).await else {
                return Ok(None);
            };
            let cause = error.class();
            if !matches!(cause, Some(ErrorClass::Outage | ErrorClass::Contention)) {
                return self
                    .record(
                        session,
                        Err(Failed {
                            failure: Failure::of_ours(error),
                            cause,
                        }),
                    )
                    .await;
            }
            session.release().await;
            self.registry.runtime.sleep(RECORD_AGAIN_AFTER).await;
        }
    }

    async fn record_reply(
        self,
        session: &mut Session<'_>,
        reply: Option<&[u8]>,
    ) -> Result<(), Error> {
        let job = &self.cx.0;
        let completed = inbox::complete(session.begin().await?, job, reply).await;
        match (session.end(completed).await, reply) {
            (Err(error), Some(reply))
                if error.class() == Some(ErrorClass::ClaimLost) && job.awaited.is_some() =>
            {
                let replied =
                    inbox::reply_later(session.begin().await?, &job.idempotency_key, reply).await;
                session.end(replied).await.map(drop)
            }
            (completed, _) => completed,
        }
    }

    async fn through_middleware(self, attempt: &mut dyn Innermost) -> Result<Done, Failed> {
        let Self {
            registry,
            handler,
            cx,
            ..
        } = self;
        let rest = Rest {
            layers: &registry.middleware,
            attempt,
            cx,
            state: &registry.state,
        };
        let layers = self.guarded(handler.timeout.saturating_add(MIDDLEWARE_GRACE), async {
            rest.run().await
        });
        let mut notes = Notes::default();
        let result = notes
            .during(layers)
            .instrument(trace::handling(&cx.0))
            .await;
        result.map_err(|failure| Failed {
            cause: cause::of(&failure, &notes),
            failure,
        })
    }

    /// Turns a panic or a timeout into a failure.
    async fn guarded<T>(
        self,
        limit: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let work = self.registry.runtime.timeout(limit, work);
        match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Some(result)) => result,
            Ok(None) => Err(Failure(Kind::Timeout(limit))),
            Err(panic) => Err(Failure::panic(&*panic)),
        }
    }

    /// Call it after the handler's own transaction has ended.
    pub async fn record(
        self,
        session: &mut Session<'_>,
        result: Result<(), Failed>,
    ) -> Result<Option<Failure>, Error> {
        let Err(failed) = result else { return Ok(None) };
        let recorded = self.record_failure(session.begin().await?, &failed).await;
        session.end(recorded).await?;
        Ok(Some(failed.failure))
    }

    async fn record_failure(
        self,
        conn: &mut dyn Driver,
        Failed { failure, cause }: &Failed,
    ) -> Result<(), Error> {
        let (job, retries) = (&self.cx.0, self.handler.retries);
        let blames_saga = match self.own_step() {
            // Neither of these is the step's fault, so its time does not run.
            _ if matches!(cause, Some(ErrorClass::Outage | ErrorClass::SagaBusy)) => false,
            Some((saga, own)) => {
                steps::note_failure(conn, saga, own.step, self.cx, failure).await?
            }
            None => job.event.is_some(),
        };
        match cause {
            Some(ErrorClass::Locked(resource)) => {
                return inbox::wait_for_lock(conn, job, resource).await;
            }
            Some(ErrorClass::ClaimLost) => return Ok(()),
            Some(ErrorClass::SagaBusy) => return inbox::put_back(conn, job, BUSY_DELAY).await,
            Some(ErrorClass::Outage) if !self.handler.is_external() => {
                // The outage may be another database's, so it must show like any other failure.
                if inbox::wait_out(conn, job, OUTAGE_DELAY, &failure.to_string()).await? {
                    tracing::warn!(
                        name = job.name,
                        id = job.message_id,
                        "a message waits out an outage; `outbox-relay status` shows the error"
                    );
                }
                return Ok(());
            }
            _ => {}
        }
        if let Some((resource, saga)) = cause::quoted_lock(failure)
            && locks::is_held(conn, &resource, &saga).await?
        {
            return inbox::wait_for_lock(conn, job, &resource).await;
        }
        let (reason, retries) = match &failure.0 {
            Kind::Refused(reason) => return inbox::refuse(conn, job, reason).await,
            Kind::Later(delay) => return inbox::postpone(conn, job, *delay).await,
            Kind::Error(error)
                if matches!(error.downcast_ref(), Some(crate::Error::Decode { .. })) =>
            {
                ("undecodable", retries)
            }
            Kind::Never(_) => ("handler_failed", RetryPolicy::NO_RETRY),
            // A saga's closures only compute, so they would panic again.
            Kind::Panic(_) if blames_saga => ("handler_failed", RetryPolicy::NO_RETRY),
            Kind::Error(_) | Kind::Panic(_) | Kind::Timeout(_) => ("handler_failed", retries),
        };
        count_attempt(conn, job, reason, &failure.to_string(), retries).await
    }

    /// The handler alone. `conn` is its transaction, if it has one.
    async fn run_handler(self, conn: Option<&mut dyn Driver>) -> Result<Reply, Failure> {
        let Self {
            registry,
            handler,
            cx,
            batch,
        } = self;
        children::refuse_unless_child(registry, cx)?;
        let body = async {
            match (handler.body_for(&cx.0)?, conn) {
                (Body::Transactional(body), Some(conn)) => body(conn, cx, &registry.state).await,
                (Body::Batched(body, _), Some(conn)) => {
                    for other in batch {
                        handler.body_for(&other.0)?;
                    }
                    let alone = [cx];
                    body(
                        conn,
                        if batch.is_empty() { &alone } else { batch },
                        &registry.state,
                    )
                    .await
                }
                (Body::External(body), _) => body(cx, &registry.state).await,
                (_, None) => Err("the handler has no connection".into()),
            }
        };
        self.guarded(handler.timeout, body).await
    }
}

/// Records and logs a failure that uses an attempt.
pub async fn count_attempt(
    conn: &mut dyn Driver,
    job: &Claimed,
    reason: &str,
    error: &str,
    retries: RetryPolicy,
) -> Result<(), Error> {
    // The error's text may quote the payload, so it goes to the database and not to the log.
    tracing::warn!(
        name = job.name,
        id = job.message_id,
        attempt = job.attempt,
        reason,
        "a message failed; `outbox-relay status` shows the error"
    );
    inbox::fail(conn, job, reason, error, retries).await
}

pub const ENDED: &str = "the handler ended its own transaction, so its writes may have committed: \
    check them before it runs again, and replace its COMMIT or ROLLBACK with the driver's own \
    nested transaction";

/// How far a transactional handler has got.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    NotRun,
    /// If it stays here, it was cancelled, perhaps in the middle of a statement.
    Running,
    /// It has been rolled back from this state.
    Failed(TransactionState),
    /// No middleware can turn this into a failure.
    Committed,
}

struct InTransaction<'a, 's> {
    handling: Handling<'a>,
    session: &'a mut Session<'s>,
    stage: Stage,
    /// Its transaction was found to be gone while the handler still ran.
    was_lost: bool,
    /// The same was found at its commit.
    was_ended: bool,
}

impl InTransaction<'_, '_> {
    async fn handle_and_commit(&mut self) -> Result<Done, Failure> {
        let reply = self.handling.run_handler(self.session.connection()).await?;
        self.commit(reply).await.map_err(Failure::of_ours)?;
        Ok(Done(()))
    }

    async fn commit(&mut self, reply: Reply) -> Result<(), Error> {
        let (is_completed, next_setup) = {
            let mut step = self.handling.cx.step();
            let at_once = step.next.as_ref().and_then(|next| next.at_once.as_ref());
            let next_setup = at_once.map(|(_, setup)| setup.clone());
            (std::mem::take(&mut step.is_completed), next_setup)
        };
        if !is_completed
            && self.handling.batch.is_empty()
            && self.session.goes_on()
            && let Some(completion) = inbox::completion(&self.handling.cx.0)
        {
            let committed = self.session.commit_after(&completion).await;
            self.was_ended = committed
                .as_ref()
                .is_err_and(|error| error.sqlstate() == Some(inbox::UNMARKED));
            return committed;
        }
        let conn = self.session.begin().await?;
        // This also fails if the handler swallowed an SQL error, which has aborted the transaction.
        match self.handling.batch {
            _ if is_completed => {}
            [] => inbox::complete(conn, &self.handling.cx.0, reply.as_deref()).await?,
            batch => {
                inbox::complete_all(conn, &Vec::from_iter(batch.iter().map(|cx| &cx.0))).await?;
            }
        }
        self.session.check_as_at_commit().await?;
        match next_setup {
            Some(setup) => self.session.commit_and_go_on(&setup).await,
            None => self.session.commit(true).await,
        }
    }

    async fn roll_back(&mut self, failure: &Failure) -> TransactionState {
        if failure.kind() == FailureKind::Timeout {
            self.session.abort().await;
            return if self.was_lost {
                TransactionState::Ended
            } else {
                TransactionState::Open
            };
        }
        let state = match self.session.open_transaction() {
            Some(conn) => inbox::transaction_state(conn).await,
            None if self.was_ended => TransactionState::Ended,
            // The commit has failed.
            None => TransactionState::Aborted,
        };
        self.session.roll_back().await;
        state
    }

    /// Ends the transaction after the outermost middleware has failed. Returns the failure to
    /// record, if the handler has not committed.
    async fn end(self, mut failed: Failed) -> Result<Option<Failed>, Error> {
        match self.stage {
            Stage::Committed => return Ok(None),
            Stage::Running => self.session.abort().await,
            Stage::NotRun if failed.failure.kind() == FailureKind::Timeout => {
                self.session.abort().await;
            }
            Stage::NotRun => self.session.roll_back().await,
            Stage::Failed(TransactionState::Open) => {}
            Stage::Failed(TransactionState::Aborted) => {
                failed.cause = failed
                    .cause
                    .or_else(|| cause::after_sql_error(&failed.failure));
            }
            Stage::Failed(TransactionState::Ended) => {
                // The dispatcher marks a batch's messages.
                if self.handling.batch.is_empty() {
                    let conn = self.session.begin().await?;
                    let marked = inbox::mark_unknown(conn, &self.handling.cx.0, ENDED).await;
                    self.session.end(marked).await?;
                }
                failed = Failed {
                    failure: Failure::never(ENDED),
                    cause: None,
                };
            }
        }
        Ok(Some(failed))
    }
}

impl Innermost for InTransaction<'_, '_> {
    fn connection(&mut self) -> Option<&mut dyn Driver> {
        self.session.connection()
    }

    fn run(&mut self) -> Running<'_> {
        Box::pin(async {
            self.stage = Stage::Running;
            let result = self.handle_and_commit().await;
            self.was_lost = self.session.activity.has_lost_transaction();
            self.session.activity.leave_handler();
            // Middleware that reports a failure must not hold the handler's locks meanwhile.
            self.stage = match &result {
                Ok(_) => Stage::Committed,
                Err(failure) => Stage::Failed(self.roll_back(failure).await),
            };
            match self.stage {
                Stage::Failed(TransactionState::Ended) => Err(Failure::never(ENDED)),
                _ => result,
            }
        })
    }
}

struct ExternalCall<'a> {
    handling: Handling<'a>,
    reply: Option<Reply>,
}

impl Innermost for ExternalCall<'_> {
    fn connection(&mut self) -> Option<&mut dyn Driver> {
        None
    }

    fn run(&mut self) -> Running<'_> {
        Box::pin(async {
            self.reply = Some(self.handling.run_handler(None).await?);
            Ok(Done(()))
        })
    }
}
