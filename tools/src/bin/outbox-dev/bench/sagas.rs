//! Sagas whose steps do nothing but count, as the peers' workflows do.

use std::{
    sync::atomic::{AtomicI64, AtomicU32, Ordering::SeqCst},
    thread,
    time::Instant,
};

use diesel::Connection as _;
use diesel_async::{AsyncConnection, AsyncPgConnection};
use futures_util::future::join_all;
use outbox_dev::{
    Sandbox,
    drivers::{AnyWorker, Conn, Driver, SagaOnAny, Working},
    on_worker,
    process::Process,
};
use outbox_lib::{AsyncLink, Command, Context, Failure, Message, Saga, saga::State};
use serde::{Deserialize, Serialize};
use sqlx::Connection as _;

use super::{
    Bench,
    counts::Counts,
    network::{Links, Network},
    peers,
    report::{Report, Rounds, Series},
    service::{self, DRIVERS, PATIENCE, poll_until},
};

/// How many connections start sagas at once.
const CLIENTS: u32 = 8;

static STEPS_RUN: AtomicI64 = AtomicI64::new(0);

fn increment(number: i64) -> Result<i64, Failure> {
    STEPS_RUN.fetch_add(1, SeqCst);
    Ok(number + 1)
}

#[derive(Serialize, Deserialize)]
struct Increment(i64);

impl Message for Increment {
    const NAME: &str = "increment";
}

impl Command for Increment {
    const SERVICE: &str = "other";
    type Reply = i64;
}

fn participant(worker: AnyWorker) -> AnyWorker {
    async fn handle<C>(_: &mut C, command: Increment) -> Result<i64, Failure> {
        increment(command.0)
    }
    on_worker!(
        worker,
        |w| w.command(|_, Increment(number), _| increment(number)),
        w.command(handle::<Own>)
    )
}

#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    External,
    Local,
    /// Commands to another service, through the broker.
    Remote,
}

impl Steps {
    pub const ALL: [Self; 3] = [Self::External, Self::Local, Self::Remote];
}

#[derive(Clone, Copy)]
pub struct Sagas {
    pub driver: Driver,
    pub steps: Steps,
    pub length: i64,
    pub network: Network,
}

impl Sagas {
    pub fn new(driver: Driver, steps: Steps) -> Self {
        Self {
            driver,
            steps,
            length: 3,
            network: Network::Direct,
        }
    }

    pub fn label(self) -> String {
        let steps = match self.steps {
            Steps::External => "external steps",
            Steps::Local => "local steps",
            Steps::Remote => "steps across two services",
        };
        let far = if self.network == Network::Far {
            ", far,"
        } else {
            ""
        };
        format!("{} {steps}{far} on {}", self.length, self.driver.name())
    }

    fn define(self) -> Saga<i64> {
        async fn local<C>(_: &mut C, number: &i64) -> Result<i64, Failure> {
            increment(*number)
        }
        async fn external(number: &i64, _: &Context) -> Result<i64, Failure> {
            increment(*number)
        }
        // A builder has another type before its first step.
        macro_rules! add_step {
            ($saga:expr, $name:expr) => {
                match (self.steps, self.driver) {
                    (Steps::Remote, _) => $saga.step($name, |number| Increment(*number)),
                    (Steps::Local, Driver::Diesel) => $saga.local($name, |_, n| increment(*n)),
                    (Steps::Local, Driver::DieselAsync) => {
                        $saga.local_async($name, local::<AsyncPgConnection>)
                    }
                    (Steps::Local, Driver::Sqlx) => {
                        $saga.local_async($name, local::<sqlx::PgConnection>)
                    }
                    (Steps::External, Driver::Diesel) => {
                        $saga.external($name, |n, _| increment(*n))
                    }
                    (Steps::External, _) => $saga.external_async($name, external),
                }
                .on_reply(|number, reply| *number = reply)
            };
        }
        let first = add_step!(Saga::<i64>::named("count"), "0");
        let all = (1..self.length).fold(first, |saga, name| add_step!(saga, &name.to_string()));
        all.finish()
    }

    pub fn start(self, bench: &Bench) -> Services {
        let orders = bench.sandbox("orders");
        let other = orders.neighbour("other");
        Services {
            running: Running::new(self, bench, [&orders, &other]),
            orders,
            _other: other,
        }
    }

    /// Adds the rate, and the time of one saga alone.
    pub fn measure(self, bench: &Bench, count: u32, rounds: &mut Rounds) {
        let Services {
            running, orders, ..
        } = &self.start(bench);
        // As in the peers' programs, the connections have been used before anything is timed.
        running.rate(orders, 200);
        rounds.add(&self.label(), "ms alone", running.alone());
        rounds.add(&self.label(), "/s", running.rate(orders, count));
    }

    /// The counts before and after this many sagas.
    pub fn count(self, bench: &Bench, count: u32) -> [Counts; 2] {
        let orders = bench.sandbox("orders");
        let services = [&orders, &orders.neighbour("other")];
        let before = Counts::of(&services);
        Running::new(self, bench, services).rate(&orders, count);
        [before, Counts::of(&services)]
    }
}

/// Services that run the sagas, with their databases.
pub struct Services {
    running: Running,
    pub orders: Sandbox,
    _other: Sandbox,
}

impl Services {
    pub fn rate(&self, count: u32) -> f64 {
        self.running.rate(&self.orders, count)
    }
}

struct Running {
    _workers: Vec<Working>,
    _relays: Vec<Process>,
    links: [Links; 2],
    shape: Sagas,
    saga: Saga<i64>,
    started: AtomicU32,
}

impl Running {
    fn new(shape: Sagas, bench: &Bench, services: [&Sandbox; 2]) -> Self {
        let saga = shape.define();
        let links = services.map(|service| Links::new(service, shape.network));
        let worker = |service: usize| service::worker(shape.driver, &links[service].database_url);
        let mut workers = vec![worker(0).saga(&saga)];
        workers.extend((shape.steps == Steps::Remote).then(|| participant(worker(1))));
        STEPS_RUN.store(0, SeqCst);
        Self {
            _relays: (0..workers.len())
                .map(|service| bench.relay_over(services[service], &links[service]))
                .collect(),
            _workers: workers
                .into_iter()
                .map(|worker| worker.start().expect("a worker"))
                .collect(),
            links,
            shape,
            saga,
            started: AtomicU32::new(0),
        }
    }

    fn next_key(&self) -> u32 {
        self.started.fetch_add(1, SeqCst)
    }

    /// Sagas a second, from the first start to the last end.
    fn rate(&self, orders: &Sandbox, count: u32) -> f64 {
        let (url, each) = (&self.links[0].database_url, count / CLIENTS);
        let start = match self.shape.driver {
            Driver::Diesel => self.start_on_threads(url, each),
            Driver::DieselAsync => self.start_in_tasks(each, async || {
                AsyncPgConnection::establish(url)
                    .await
                    .expect("a connection")
            }),
            Driver::Sqlx => self.start_in_tasks(each, async || {
                sqlx::PgConnection::connect(url)
                    .await
                    .expect("a connection")
            }),
        };
        let (started, length) = (i64::from(self.started.load(SeqCst)), self.shape.length);
        let unfinished =
            "outbox.saga WHERE name = 'count' AND state NOT IN ('completed', 'compensated')";
        poll_until("the sagas", || {
            STEPS_RUN.load(SeqCst) >= started * length && orders.count(unfinished) == 0
        });
        let rate = f64::from(each * CLIENTS) / start.elapsed().as_secs_f64();
        let right = format!(
            "outbox.saga WHERE name = 'count' AND state = 'completed' AND data = '{length}'"
        );
        assert_eq!(orders.count(&right), started);
        rate
    }

    /// Each client starts `each` sagas. Returns when they began to.
    fn start_on_threads(&self, url: &str, each: u32) -> Instant {
        let connect = |_| diesel::PgConnection::establish(url).expect("a connection");
        let (mut connections, start) = (Vec::from_iter((0..CLIENTS).map(connect)), Instant::now());
        thread::scope(|scope| {
            for conn in &mut connections {
                scope.spawn(|| {
                    for _ in 0..each {
                        self.saga.start(conn, self.next_key(), &0).expect("a start");
                    }
                });
            }
        });
        start
    }

    fn start_in_tasks<D, C: AsyncLink<D>>(
        &self,
        each: u32,
        connect: impl AsyncFn() -> C,
    ) -> Instant {
        let client = async |conn: &mut C| {
            for _ in 0..each {
                let start = self.saga.start_async(conn, self.next_key(), &0);
                start.await.expect("a start");
            }
        };
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_all()
            .build()
            .expect("a runtime")
            .block_on(async {
                let mut connections = join_all((0..CLIENTS).map(|_| connect())).await;
                let start = Instant::now();
                join_all(connections.iter_mut().map(&client)).await;
                start
            })
    }

    /// The median milliseconds of one saga at a time.
    fn alone(&self) -> f64 {
        let (driver, url) = (self.shape.driver, &self.links[0].database_url);
        let (conn, pool) = (&mut Conn::open(driver, url), service::pool(driver, url, 1));
        let waits = (0..100).map(|_| {
            let (key, start) = (self.next_key(), Instant::now());
            self.saga.start_on(conn, key, &0).expect("a start");
            let ended = self.saga.wait_on(&pool, key, PATIENCE).expect("the saga");
            assert_eq!(ended.state, State::Completed);
            start.elapsed().as_secs_f64() * 1000.0
        });
        Series::from_iter(waits).median()
    }
}

const DBOS: &str = "the dbos crate";
const RESTATE: &str = "Restate's ctx.run, tuned";
const RESTATE_CALLS: &str = "Restate's calls, tuned";

fn add_peer(rounds: &mut Rounds, label: &str, timed: peers::Timed) {
    rounds.add(label, "ms alone", timed.get("alone_median_ms"));
    rounds.add(label, "/s", timed.get("per_second"));
}

pub fn in_one_process(bench: &Bench, report: &mut Report) {
    const COUNT: u32 = 5000;
    let ours = [Steps::External, Steps::Local]
        .map(|steps| DRIVERS.map(|driver| Sagas::new(driver, steps)));
    let mut rounds = Rounds::default();
    for _ in 0..bench.rounds {
        add_peer(
            &mut rounds,
            DBOS,
            peers::dbos(&bench.sandbox("peer"), COUNT),
        );
        add_peer(&mut rounds, RESTATE, peers::restate(COUNT, "run"));
        for sagas in ours.as_flattened() {
            sagas.measure(bench, COUNT, &mut rounds);
        }
    }
    rounds.show();
    report.chart.panel(
        "Three-step sagas a second, in one process",
        &rounds.bars("/s"),
    );
    let [external, local] = ours.map(|each| each.map(Sagas::label));
    for (labels, peer, goal) in [
        (&external, DBOS, 2.0),
        (&external, RESTATE, 1.0),
        (&local, DBOS, 1.5),
    ] {
        for label in labels {
            let ratio = rounds.ratio(label, peer, "/s");
            report.at_least(&format!("{label}, × {peer}"), ratio, goal);
        }
    }
    for label in &local {
        let ratio = rounds.ratio(label, DBOS, "ms alone");
        report.at_most(&format!("{label}: alone, × the time of {DBOS}"), ratio, 1.5);
    }
}

pub fn across_services(bench: &Bench, report: &mut Report) {
    const COUNT: u32 = 3000;
    let near = DRIVERS.map(|driver| Sagas::new(driver, Steps::Remote));
    let far = near.map(|sagas| Sagas {
        network: Network::Far,
        ..sagas
    });
    let mut rounds = Rounds::default();
    for _ in 0..bench.rounds {
        add_peer(&mut rounds, RESTATE_CALLS, peers::restate(COUNT, "call"));
        for sagas in near.iter().chain(&far) {
            sagas.measure(bench, COUNT, &mut rounds);
        }
    }
    rounds.show();
    report.chart.panel(
        "Three-step sagas a second, across two services",
        &rounds.bars("/s"),
    );
    for (near, far) in near.iter().zip(far) {
        let (label, far_label) = (near.label(), far.label());
        let ratio = rounds.ratio(&label, RESTATE_CALLS, "/s");
        report.at_least(&format!("{label}, × {RESTATE_CALLS}"), ratio, 1.5);
        let ratio = rounds.ratio(&label, RESTATE_CALLS, "ms alone");
        report.at_most(
            &format!("{label}: alone, × the time of {RESTATE_CALLS}"),
            ratio,
            1.25,
        );
        if far.driver == Driver::Sqlx {
            let ratio = rounds.ratio(&far_label, &label, "/s");
            report.at_least(
                &format!("{far_label}, × the rate with no delay"),
                ratio,
                0.6,
            );
        }
        let alone = rounds.median(&far_label, "ms alone");
        report.at_most(&format!("{far_label}: alone, ms"), alone, 90.0);
    }
}
