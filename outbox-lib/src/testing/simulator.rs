//! What both kits do: stand in for the relay, the broker and the clock.

use std::{any::Any, marker::PhantomData, mem, pin::Pin, time::Duration};

use chrono::TimeDelta;
use outbox_core::{
    database::{self, Driver},
    inbox::{self, Claimed, Names, Wanted},
    schedules, schema,
    simulation::{self, Sent, Settings},
};

use crate::{
    BoxError, Context, Error, FailureKind, Message, drivers,
    handler::erased::{self, Handler},
    worker::{attempt::Handling, registry::Registry, session::Session},
};

/// More rounds than any test needs, unless its messages keep causing each other.
const MOST_ROUNDS: usize = 100_000;

/// A test's closure that plays the outside world.
trait Outside {
    fn act<'a>(
        &'a mut self,
        conn: &'a mut dyn Driver,
    ) -> Pin<Box<dyn Future<Output = Result<(), BoxError>> + 'a>>;
}

impl<Connection: Any, F, E> Outside for (F, PhantomData<(Connection, E)>)
where
    F: AsyncFnMut(&mut Connection) -> Result<(), E>,
    E: Into<BoxError>,
{
    fn act<'a>(
        &'a mut self,
        conn: &'a mut dyn Driver,
    ) -> Pin<Box<dyn Future<Output = Result<(), BoxError>> + 'a>> {
        Box::pin(async { self.0(drivers::lend(conn)?).await.map_err(Into::into) })
    }
}

/// How often a claimed message's handler is to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Runs {
    Never,
    Once,
    /// For an external one. The result of its first call is lost.
    Twice,
}

pub struct Simulator<'a> {
    registry: Registry,
    pub names: Names,
    pub sent: Vec<Sent>,
    outside: Option<Box<dyn Outside + 'a>>,
    /// How much time `advance` has let pass. Schedules need the date that this makes.
    ahead: TimeDelta,
}

impl<'a> Simulator<'a> {
    pub async fn new(conn: &mut dyn Driver, registry: Registry) -> Result<Self, Error> {
        registry.check()?;
        let service = (schema::version(conn).await? == 0).then_some("test");
        schema::all_at_once(conn, service).await?;
        registry.record(conn).await?;
        let names = erased::names(registry.handlers.values());
        Ok(Self {
            registry,
            names,
            sent: Vec::new(),
            outside: None,
            ahead: TimeDelta::zero(),
        })
    }

    pub fn when_quiet<Connection: Any, E: Into<BoxError> + 'a>(
        &mut self,
        act: impl AsyncFnMut(&mut Connection) -> Result<(), E> + 'a,
    ) {
        self.outside = Some(Box::new((act, PhantomData)));
    }

    pub async fn publish(&mut self, conn: &mut dyn Driver) -> Result<(), Error> {
        Ok(simulation::publish(conn, &self.names.all, &mut self.sent).await?)
    }

    pub async fn sent_of_type<M: Message>(
        &mut self,
        conn: &mut dyn Driver,
    ) -> Result<Vec<M>, Error> {
        self.publish(conn).await?;
        let of_type = self.sent.iter().filter(|sent| sent.name == M::NAME);
        of_type
            .map(|sent| Ok(M::decode(&sent.payload).map_err(outbox_core::Error::decode(M::NAME))?))
            .collect()
    }

    /// Answers the last command of this name that a saga sent, and runs.
    pub async fn answer(
        &mut self,
        conn: &mut dyn Driver,
        name: &str,
        outcome: &str,
        body: &[u8],
    ) -> Result<(), Error> {
        self.run(conn).await?;
        let Some(call) = self
            .sent
            .iter()
            .rev()
            .filter(|sent| sent.name == name)
            .find_map(simulation::call_of)
        else {
            return Err(Error::Invalid(format!(
                "no saga has sent {name}, so there is nothing to answer"
            )));
        };
        simulation::answer(conn, call, outcome, body).await?;
        self.run(conn).await
    }

    pub async fn advance(&mut self, conn: &mut dyn Driver, time: Duration) -> Result<(), Error> {
        let mut left = database::seconds(time);
        loop {
            while schedules::fire_due(conn, None, self.ahead).await? {}
            self.run(conn).await?;
            let timers = [
                simulation::next_timer(conn, &self.names.all).await?,
                schedules::next_look(conn).await?,
            ];
            let wait = timers.into_iter().flatten().reduce(f64::min);
            let Some(wait) = wait.map(|wait| wait.max(0.0)).filter(|wait| *wait <= left) else {
                return self.shift_time(conn, left).await;
            };
            left -= wait;
            self.shift_time(conn, wait).await?;
        }
    }

    async fn shift_time(&mut self, conn: &mut dyn Driver, seconds: f64) -> Result<(), Error> {
        let time = TimeDelta::microseconds((seconds * 1e6) as i64);
        self.ahead += time;
        simulation::shift_schedules(conn, time).await?;
        Ok(simulation::shift_time(conn, seconds).await?)
    }

    pub async fn run(&mut self, conn: &mut dyn Driver) -> Result<(), Error> {
        self.run_with(conn, async |_, _, _| Ok(Runs::Once)).await
    }

    /// `intercept` sees each claimed message first, and whether its handler is external.
    pub async fn run_with(
        &mut self,
        conn: &mut dyn Driver,
        mut intercept: impl AsyncFnMut(&mut dyn Driver, &Claimed, bool) -> Result<Runs, Error>,
    ) -> Result<(), Error> {
        let (mut outside_has_acted, mut settings) = (false, None);
        for _ in 0..MOST_ROUNDS {
            self.publish(conn).await?;
            if let Some(job) = inbox::claim(
                conn,
                &self.names,
                Wanted::Batch {
                    most: 1,
                    since: None,
                },
            )
            .await?
            .pop()
            {
                outside_has_acted = false;
                let is_external = self
                    .registry
                    .handlers
                    .get(&job.name)
                    .is_some_and(Handler::is_external);
                let runs = intercept(conn, &job, is_external).await?;
                self.handle(conn, &Context::new(job), runs, &mut settings)
                    .await?;
            } else if simulation::fire_deadline(conn).await? {
                outside_has_acted = false;
            } else if let Some(outside) = &mut self.outside
                && !mem::replace(&mut outside_has_acted, true)
            {
                settings = None;
                outside
                    .act(conn)
                    .await
                    .map_err(|error| match error.downcast() {
                        Ok(ours) => *ours,
                        Err(other) => Error::Invalid(format!("`when_quiet` failed: {other:#}")),
                    })?;
            } else {
                return Ok(());
            }
        }
        Err(Error::Invalid(
            "the handlers never go quiet: look for messages that keep causing each other".into(),
        ))
    }

    /// A panic is most often a failed assertion, or a runtime that is misused. Retrying it quietly,
    /// as a worker does, would let the test pass.
    ///
    /// `settings` are the test's, unless its own code has run since the last handler.
    async fn handle(
        &self,
        conn: &mut dyn Driver,
        cx: &Context,
        runs: Runs,
        settings: &mut Option<Settings>,
    ) -> Result<(), Error> {
        let Some(handler) = self
            .registry
            .handlers
            .get(cx.handler_name())
            .filter(|_| runs != Runs::Never)
        else {
            return Ok(());
        };
        let handling = Handling {
            registry: &self.registry,
            handler,
            cx,
            batch: &[],
        };
        let settings = match settings {
            Some(known) => known,
            None => {
                let read = Settings::save(conn).await?;
                read.restore(conn).await?;
                settings.insert(read)
            }
        };
        if runs == Runs::Twice && handling.begin_call(&mut Session::on(conn), false).await? {
            drop(handling.call().await);
        }
        let failure = handling.run(&mut Session::on(conn)).await?;
        settings.restore(conn).await?;
        match failure.filter(|failure| failure.kind() == FailureKind::Panic) {
            Some(panic) => Err(Error::Invalid(format!(
                "the handler of {} {panic}",
                cx.handler_name()
            ))),
            None => Ok(()),
        }
    }
}
