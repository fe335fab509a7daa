//! Handlers and sagas.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use diesel::r2d2::ConnectionManager;
use outbox_dev::{
    Sandbox,
    drivers::{AnyPool, AnyWorker, Conn, Driver, SagaOnAny, Working},
    on_worker,
    process::Process,
    wait_up_to,
};
use outbox_lib::{Command, Failure, Message, Pool, Saga, saga::State};
use serde::{Deserialize, Serialize};

use super::{
    Bench, Links, peers,
    report::{Report, Series},
};

pub const SLOTS: usize = 4;
pub const PATIENCE: Duration = Duration::from_secs(600);

/// A step that does nothing but count, as the peer's does.
#[derive(Serialize, Deserialize)]
struct Increment<const REMOTE: bool>(i64);

impl<const REMOTE: bool> Message for Increment<REMOTE> {
    const NAME: &str = "increment";
}

impl<const REMOTE: bool> Command for Increment<REMOTE> {
    const SERVICE: &str = if REMOTE { "other" } else { "orders" };
    type Reply = i64;
}

/// r2d2 opens its connections now, as a running service has them. The others open theirs at once
/// when they are asked.
pub fn pool(driver: Driver, url: &str, size: usize) -> AnyPool {
    let size = size as u32;
    match driver {
        Driver::Diesel => AnyPool::Diesel(
            Pool::builder()
                .max_size(size)
                .build(ConnectionManager::new(url))
                .expect("a pool"),
        ),
        _ => AnyPool::new(driver, url, size),
    }
}

/// Every driver gets the same number of connections.
pub fn worker(driver: Driver, url: &str, slots: usize) -> AnyWorker {
    AnyWorker::new(pool(driver, url, slots + 1)).slots(slots)
}

static HANDLED: AtomicU64 = AtomicU64::new(0);

fn increment<const REMOTE: bool>(Increment(number): Increment<REMOTE>) -> Result<i64, Failure> {
    HANDLED.fetch_add(1, SeqCst);
    Ok(number + 1)
}

fn participant<const REMOTE: bool>(worker: AnyWorker) -> AnyWorker {
    async fn handle<Connection, const REMOTE: bool>(
        _: &mut Connection,
        command: Increment<REMOTE>,
    ) -> Result<i64, Failure> {
        increment(command)
    }
    on_worker!(
        worker,
        |w| w.command(|_, command, _| increment::<REMOTE>(command)),
        w.command(handle::<Own, REMOTE>)
    )
}

fn external_participant(worker: AnyWorker) -> AnyWorker {
    on_worker!(
        worker,
        |w| w.external_command(|command, _| increment::<false>(command)),
        w.external_command(async |command: Increment<false>| increment(command))
    )
}

/// A handler that does nothing, behind a full queue.
pub struct Inbox {
    pub driver: Driver,
    pub slots: usize,
    /// On each link, each way.
    pub delay: Duration,
    pub is_external: bool,
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            driver: Driver::Diesel,
            slots: SLOTS,
            delay: Duration::ZERO,
            is_external: false,
        }
    }
}

impl Inbox {
    /// From the queue to the handler's commit, in messages a second.
    pub fn rate(self, bench: &Bench, count: u32) -> f64 {
        let sandbox = bench.sandbox("orders");
        let links = Links::new(&sandbox, self.delay);
        let sender = sandbox.neighbour("sender");
        bench.relay(&sandbox).stop();
        sender.run(&format!(
            "SELECT count(outbox.enqueue('orders', rpad(n::text, 256), 'outbox.commands',
         properties => '{{\"type\": \"increment\"}}'))
         FROM generate_series(1, {count}) n"
        ));
        let publisher = bench.relay(&sender);
        wait_up_to(PATIENCE, "the queue to fill", || {
            (sender.count("outbox.message") == 0).then_some(())
        });
        drop(publisher);

        HANDLED.store(0, SeqCst);
        let worker = worker(self.driver, &links.database_url, self.slots);
        let worker = if self.is_external {
            external_participant(worker)
        } else {
            participant::<false>(worker)
        };
        let mut running = worker.start().expect("a worker");
        let (_relay, start) = (bench.relay_over(&sandbox, &links), Instant::now());
        wait_up_to(PATIENCE, "the handlers", || {
            (HANDLED.load(SeqCst) >= count.into() && sandbox.count("outbox.inbox") == 0)
                .then_some(())
        });
        let rate = f64::from(count) / start.elapsed().as_secs_f64();
        running.stop(PATIENCE);
        assert_eq!(sandbox.count("outbox.seen"), i64::from(count));
        rate
    }
}

pub fn inbox(bench: &Bench, report: &mut Report) {
    let rate = Series::from_iter((0..bench.rounds).map(|_| Inbox::default().rate(bench, 20_000)))
        .show("queue to inbox to handler committed", "/s");
    report.at_least("messages handled a second", rate, 5000.0);
}

/// Services that run sagas of counting steps.
pub struct Sagas {
    _workers: Vec<Working>,
    _relays: Vec<Process>,
    saga: Saga<i64>,
    steps: i64,
    started: AtomicU64,
    driver: Driver,
    pool: AnyPool,
    links: [Links; 2],
    pub orders: Sandbox,
    _other: Sandbox,
}

impl Sagas {
    pub fn new<const REMOTE: bool>(bench: &Bench, steps: i64) -> Self {
        Self::on::<REMOTE>(bench, Driver::Diesel, steps, Duration::ZERO)
    }

    pub fn on<const REMOTE: bool>(
        bench: &Bench,
        driver: Driver,
        steps: i64,
        delay: Duration,
    ) -> Self {
        let step = |number: &i64| Increment::<REMOTE>(*number);
        let first = Saga::<i64>::named("count")
            .step("0", step)
            .on_reply(|number, reply| *number = reply);
        let saga = (1..steps)
            .fold(first, |saga, name| {
                saga.step(&name.to_string(), step)
                    .on_reply(|number, reply| *number = reply)
            })
            .finish();
        let orders = bench.sandbox("orders");
        let other = orders.neighbour("other");
        let links = [&orders, &other].map(|service| Links::new(service, delay));
        let worker = |service: usize| worker(driver, &links[service].database_url, SLOTS);
        let participant = participant::<REMOTE>;
        let workers = if REMOTE {
            vec![worker(0).saga(&saga), participant(worker(1))]
        } else {
            vec![participant(worker(0).saga(&saga))]
        };
        Self {
            _workers: workers
                .into_iter()
                .map(|worker| worker.start().expect("a worker"))
                .collect(),
            _relays: [&orders, &other]
                .iter()
                .zip(&links)
                .take(1 + usize::from(REMOTE))
                .map(|(service, links)| bench.relay_over(service, links))
                .collect(),
            saga,
            steps,
            started: AtomicU64::new(0),
            driver,
            pool: pool(driver, &links[0].database_url, 1),
            links,
            orders,
            _other: other,
        }
    }

    fn connect(&self) -> Conn<'static> {
        Conn::open(self.driver, &self.links[0].database_url)
    }

    /// Sagas a second, from the first start to the last end.
    pub fn rate(&self, count: u64) -> f64 {
        let mut connections = [(); 4].map(|()| self.connect());
        let start = Instant::now();
        thread::scope(|scope| {
            for conn in &mut connections {
                scope.spawn(|| {
                    (0..count / 4).for_each(|_| {
                        drop(
                            self.saga
                                .start_on(conn, self.started.fetch_add(1, SeqCst), &0)
                                .expect("a start"),
                        )
                    })
                });
            }
        });
        let unfinished =
            "outbox.saga WHERE name = 'count' AND state NOT IN ('completed', 'compensated')";
        wait_up_to(PATIENCE, "the sagas", || {
            (self.orders.count(unfinished) == 0).then_some(())
        });
        let rate = count as f64 / start.elapsed().as_secs_f64();
        let right = format!(
            "outbox.saga WHERE name = 'count' AND state = 'completed' AND data = '{}'",
            self.steps
        );
        assert_eq!(
            self.orders.count(&right).unsigned_abs(),
            self.started.load(SeqCst)
        );
        rate
    }

    /// The median milliseconds of one saga at a time.
    pub fn alone(&self) -> f64 {
        let (conn, pool) = (&mut self.connect(), &self.pool);
        let waits = (0..50).map(|_| {
            let (key, start) = (self.started.fetch_add(1, SeqCst), Instant::now());
            self.saga.start_on(conn, key, &0).expect("a start");
            assert_eq!(
                self.saga
                    .wait_on(pool, key, PATIENCE)
                    .expect("the saga")
                    .state,
                State::Completed
            );
            start.elapsed().as_secs_f64() * 1000.0
        });
        Series::from_iter(waits).median()
    }
}

pub fn sagas(bench: &Bench, report: &mut Report) {
    let rounds = Vec::from_iter((0..bench.rounds).map(|_| {
        let dbos = peers::python(&bench.sandbox("peer"), "dbos_saga.py", &["600"]);
        // As in the peer's script, the connections have been used before the rate is taken.
        let both = |sagas: Sagas| {
            let alone = sagas.alone();
            [sagas.rate(3000), alone]
        };
        let dbos =
            ["per_second", "alone_median_ms"].map(|field| dbos[field].as_f64().unwrap_or(f64::NAN));
        [
            dbos,
            both(Sagas::new::<true>(bench, 3)),
            both(Sagas::new::<false>(bench, 3)),
        ]
    }));
    let [dbos, remote, local] = [
        (0, "DBOS, in one process"),
        (1, "sagas across two services"),
        (2, "sagas within one service"),
    ]
    .map(|(who, label)| {
        [(0, label, "/s"), (1, "    one at a time", "ms")].map(|(what, label, unit)| {
            Series::from_iter(rounds.iter().map(|round| round[who][what])).show(label, unit)
        })
    });
    let bars = [
        ("DBOS, in one process", dbos[0]),
        ("outbox, across two services", remote[0]),
        ("outbox, within one service", local[0]),
    ];
    report.chart.panel("Three-step sagas a second", &bars);
    report.at_least("sagas through the broker, × DBOS", remote[0] / dbos[0], 2.0);
    report.at_most("one saga through the broker, ms", remote[1], 30.0);
    report.at_least("sagas within one service, × DBOS", local[0] / dbos[0], 4.0);
}
