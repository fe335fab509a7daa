//! A worker on any driver.

use std::time::Duration;

use outbox_lib::{
    Command, Context, DieselAsync, Error, Failure, Health, Message, Running, Saga, Sqlx, Unhealthy,
    Worker, handler::IntoAnswer,
};
use tokio::{runtime::Runtime, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use super::{AnyPool, Conn, in_place, wait};
use crate::wait_until;

pub enum AnyWorker {
    Diesel(Worker),
    DieselAsync(Worker<DieselAsync>),
    Sqlx(Worker<Sqlx>),
}

/// Changes the worker inside, which both expressions see as `$w`. `$async` also sees the driver's
/// connection type as `Own`.
#[macro_export]
macro_rules! on_worker {
    ($worker:expr, |$w:ident| $same:expr) => {
        $crate::on_worker!($worker, |$w| $same, $same)
    };
    ($worker:expr, |$w:ident| $blocking:expr, $async:expr) => {
        match $worker {
            $crate::drivers::AnyWorker::Diesel($w) => $crate::drivers::AnyWorker::Diesel($blocking),
            $crate::drivers::AnyWorker::DieselAsync($w) => {
                #[allow(dead_code, reason = "not every change needs it")]
                type Own = diesel_async::AsyncPgConnection;
                $crate::drivers::AnyWorker::DieselAsync($async)
            }
            $crate::drivers::AnyWorker::Sqlx($w) => {
                #[allow(dead_code, reason = "not every change needs it")]
                type Own = sqlx::PgConnection;
                $crate::drivers::AnyWorker::Sqlx($async)
            }
        }
    };
}

impl From<Worker> for AnyWorker {
    fn from(worker: Worker) -> Self {
        Self::Diesel(worker)
    }
}

impl AnyWorker {
    pub fn new(pool: AnyPool) -> Self {
        match pool {
            AnyPool::Diesel(pool) => Self::Diesel(Worker::new(pool)),
            AnyPool::DieselAsync(pool) => Self::DieselAsync(Worker::diesel_async(pool)),
            AnyPool::Sqlx(pool) => Self::Sqlx(Worker::sqlx(pool)),
        }
    }

    pub fn event<M: Message + 'static>(
        self,
        handler: impl Fn(&mut Conn, M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.event(move |c, m, cx| handler(&mut c.into(), m, cx)),
            w.event(move |c: &mut Own, m: M, cx: &Context| in_place(|| handler(
                &mut c.into(),
                m,
                cx
            )))
        )
    }

    pub fn command<C: Command + 'static, A: IntoAnswer<C::Reply> + Send + 'static>(
        self,
        handler: impl Fn(&mut Conn, C, &Context) -> Result<A, Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.command(move |c, m, cx| handler(&mut c.into(), m, cx)),
            w.command(move |c: &mut Own, m: C, cx: &Context| in_place(|| handler(
                &mut c.into(),
                m,
                cx
            )))
        )
    }

    pub fn external_event<M: Message + 'static>(
        self,
        handler: impl Fn(M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.external_event(handler),
            w.external_event(move |m: M, cx: &Context| in_place(|| handler(m, cx)))
        )
    }

    pub fn external_command<C: Command + 'static, A: IntoAnswer<C::Reply> + Send + 'static>(
        self,
        handler: impl Fn(C, &Context) -> Result<A, Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.external_command(handler),
            w.external_command(move |m: C, cx: &Context| in_place(|| handler(m, cx)))
        )
    }

    pub fn listener<M: Message + 'static>(
        self,
        name: &str,
        handler: impl Fn(&mut Conn, M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.listener(name, move |c, m, cx| handler(&mut c.into(), m, cx)),
            w.listener(name, move |c: &mut Own, m: M, cx: &Context| in_place(
                || handler(&mut c.into(), m, cx)
            ))
        )
    }

    pub fn external_listener<M: Message + 'static>(
        self,
        name: &str,
        handler: impl Fn(M, &Context) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.external_listener(name, handler),
            w.external_listener(name, move |m: M, cx: &Context| in_place(|| handler(m, cx)))
        )
    }

    pub fn event_batch<M: Message + 'static>(
        self,
        size: usize,
        handler: impl Fn(&mut Conn, Vec<M>, &[&Context]) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        on_worker!(
            self,
            |w| w.event_batch(size, move |c, all, cxs| handler(&mut c.into(), all, cxs)),
            w.event_batch(size, move |c: &mut Own, all: Vec<M>, cxs: &[&Context]| {
                in_place(|| handler(&mut c.into(), all, cxs))
            })
        )
    }

    pub fn saga<Data, At>(self, saga: &Saga<Data, At>) -> Self {
        on_worker!(self, |w| w.saga(saga))
    }

    /// How many handlers have a connection at once.
    pub fn slots(self, slots: usize) -> Self {
        on_worker!(self, |w| w.threads(slots), w.transactions(slots))
    }

    pub fn max_attempts(self, attempts: u16) -> Self {
        on_worker!(self, |w| w.max_attempts(attempts))
    }

    pub fn retry_base(self, delay: Duration) -> Self {
        on_worker!(self, |w| w.retry_base(delay))
    }

    pub fn timeout(self, limit: Duration) -> Self {
        on_worker!(self, |w| w.timeout(limit))
    }

    pub fn concurrency(self, most: usize) -> Self {
        on_worker!(self, |w| w.concurrency(most))
    }

    pub fn check_sagas(&self) -> Result<usize, Error> {
        match self {
            Self::Diesel(worker) => worker.check_sagas(),
            Self::DieselAsync(worker) => wait(worker.check_sagas_async()),
            Self::Sqlx(worker) => wait(worker.check_sagas_async()),
        }
    }

    pub fn health(&self) -> Health {
        match self {
            Self::Diesel(worker) => worker.health(),
            Self::DieselAsync(worker) => worker.health(),
            Self::Sqlx(worker) => worker.health(),
        }
    }

    /// Returns once it has started. A blocking worker goes through `start`, with no runtime.
    pub fn start(self) -> Result<Working, Error> {
        let health = self.health();
        if let Self::Diesel(worker) = self {
            return Ok(Working {
                running: Some(worker.start()?),
                task: None,
            });
        }
        let mut working = self.spawn();
        wait_until("the worker to start", || {
            health.check() != Err(Unhealthy::Starting)
        });
        match health.check() {
            Ok(()) => Ok(working),
            Err(_) => working.result().map(|()| working),
        }
    }

    /// Runs `run_until` as a task, on a runtime of its own.
    pub fn spawn(self) -> Working {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build();
        let (runtime, shutdown) = (runtime.expect("a runtime"), CancellationToken::new());
        let stop = shutdown.clone().cancelled_owned();
        let handle = match self {
            Self::Diesel(worker) => runtime.spawn(worker.run_until(stop)),
            Self::DieselAsync(worker) => runtime.spawn(worker.run_until(stop)),
            Self::Sqlx(worker) => runtime.spawn(worker.run_until(stop)),
        };
        Working {
            running: None,
            task: Some(Task {
                runtime,
                shutdown,
                handle,
            }),
        }
    }
}

struct Task {
    runtime: Runtime,
    shutdown: CancellationToken,
    handle: JoinHandle<Result<(), Error>>,
}

/// A started worker. It stops when this is dropped.
pub struct Working {
    running: Option<Running>,
    task: Option<Task>,
}

impl Working {
    /// Returns whether its handlers ended within the deadline.
    pub fn stop(&mut self, deadline: Duration) -> bool {
        let Some(Task {
            runtime,
            shutdown,
            handle,
        }) = &mut self.task
        else {
            return self
                .running
                .take()
                .is_none_or(|running| running.stop(deadline));
        };
        shutdown.cancel();
        handle.is_finished()
            || runtime.block_on(async { tokio::time::timeout(deadline, handle).await.is_ok() })
    }

    /// Waits for what `run_until` returns.
    pub fn result(&mut self) -> Result<(), Error> {
        let Task {
            runtime, handle, ..
        } = self.task.as_mut().expect("a worker that was spawned");
        let ended =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), handle).await });
        ended.expect("the worker to end").expect("no panic")
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.stop(Duration::from_secs(5));
        self.task
            .take()
            .into_iter()
            .for_each(|task| task.runtime.shutdown_background());
    }
}
