//! Handlers of each kind, on the work that graphile-worker gets.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Instant,
};

use diesel::{
    ExpressionMethods,
    sql_types::{Array, BigInt},
};
use outbox_dev::{
    Sandbox,
    drivers::{AnyWorker, Driver},
    on_worker,
};
use outbox_lib::{Failure, Message};
use serde::{Deserialize, Serialize};

use super::{
    Bench,
    counts::Counts,
    drain::{self, Backlog},
    network::{Links, Network},
    peers,
    report::{Report, Rounds},
    service::{self, DRIVERS, poll_until},
};

/// The size of graphile-worker's smaller local queue.
const BATCH_SIZE: usize = 500;

diesel::table! {
    effect (number) {
        number -> BigInt,
    }
}

#[derive(Serialize, Deserialize)]
struct Job {
    text: String,
}

impl Message for Job {
    const NAME: &str = "job";
}

/// The job numbered `n`, in 256 bytes.
const PAYLOAD: &str = r#"convert_to(format('{"text":"%s"}', rpad(n::text, 245)), 'UTF8')"#;
const INSERT_ALL: &str = "INSERT INTO effect SELECT unnest($1)";

static HANDLED: AtomicU32 = AtomicU32::new(0);

fn number(job: Job) -> i64 {
    HANDLED.fetch_add(1, SeqCst);
    job.text.trim_end().parse().expect("a number")
}

/// The same two statements, in each driver's own way.
trait Inserts: Send {
    fn one(&mut self, job: Job) -> impl Future<Output = Result<(), Failure>> + Send;
    fn all(&mut self, jobs: Vec<Job>) -> impl Future<Output = Result<(), Failure>> + Send;
}

macro_rules! insert {
    (one $job:expr) => {
        diesel::insert_into(effect::table).values(effect::number.eq(number($job)))
    };
    (all $jobs:expr) => {
        diesel::sql_query(INSERT_ALL)
            .bind::<Array<BigInt>, _>(Vec::from_iter($jobs.into_iter().map(number)))
    };
}

impl Inserts for diesel_async::AsyncPgConnection {
    async fn one(&mut self, job: Job) -> Result<(), Failure> {
        diesel_async::RunQueryDsl::execute(insert!(one job), self).await?;
        Ok(())
    }

    async fn all(&mut self, jobs: Vec<Job>) -> Result<(), Failure> {
        diesel_async::RunQueryDsl::execute(insert!(all jobs), self).await?;
        Ok(())
    }
}

impl Inserts for sqlx::PgConnection {
    async fn one(&mut self, job: Job) -> Result<(), Failure> {
        let insert = sqlx::query("INSERT INTO effect VALUES ($1)");
        insert.bind(number(job)).execute(self).await?;
        Ok(())
    }

    async fn all(&mut self, jobs: Vec<Job>) -> Result<(), Failure> {
        let numbers = Vec::from_iter(jobs.into_iter().map(number));
        sqlx::query(INSERT_ALL).bind(numbers).execute(self).await?;
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// One row for each message, in its transaction.
    Insert,
    /// The same rows, from a batch handler.
    Batch,
    /// Nothing, with no transaction.
    External,
}

impl Work {
    pub const ALL: [Self; 3] = [Self::Insert, Self::Batch, Self::External];

    pub fn add_to(self, worker: AnyWorker) -> AnyWorker {
        use diesel::RunQueryDsl;
        async fn one<C: Inserts>(conn: &mut C, job: Job) -> Result<(), Failure> {
            conn.one(job).await
        }
        async fn all<C: Inserts>(conn: &mut C, jobs: Vec<Job>) -> Result<(), Failure> {
            conn.all(jobs).await
        }
        fn nothing(job: Job) -> Result<(), Failure> {
            number(job);
            Ok(())
        }
        match self {
            Self::Insert => on_worker!(
                worker,
                |w| w.event(|conn, job, _| Ok(insert!(one job).execute(conn).map(drop)?)),
                w.event(one::<Own>)
            ),
            Self::Batch => on_worker!(
                worker,
                |w| w.event_batch(BATCH_SIZE, |conn, jobs: Vec<Job>, _| {
                    Ok(insert!(all jobs).execute(conn).map(drop)?)
                }),
                w.event_batch(BATCH_SIZE, all::<Own>)
            ),
            Self::External => on_worker!(
                worker,
                |w| w.external_event(|job, _| nothing(job)),
                w.external_event(async |job: Job| nothing(job))
            ),
        }
    }
}

/// Where the messages wait when the clock starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Inbox,
    /// Another service's, so that they go through the broker.
    Outbox,
}

#[derive(Clone, Copy)]
pub struct Handlers {
    pub driver: Driver,
    pub work: Work,
    pub source: Source,
    pub network: Network,
    /// How many ordering keys the messages have. 0 for none.
    pub keys: u32,
    /// With none, the default.
    pub slots: Option<usize>,
}

impl Handlers {
    pub fn new(driver: Driver, work: Work) -> Self {
        Self {
            driver,
            work,
            source: Source::Inbox,
            network: Network::Direct,
            keys: 0,
            slots: None,
        }
    }

    pub fn label(self) -> String {
        let work = match self.work {
            Work::Insert => "a handler",
            Work::Batch => "a batch handler",
            Work::External => "an external handler",
        };
        let source = match self.source {
            Source::Inbox => "",
            Source::Outbox => " through RabbitMQ",
        };
        format!("{work}{source} on {}", self.driver.name())
    }

    /// Messages a second, up to the last one's commit.
    pub fn rate(self, bench: &Bench, count: u32) -> f64 {
        self.handle(bench, &self.fill(bench, count), count)
    }

    /// The counts before and after that work.
    pub fn count(self, bench: &Bench, count: u32) -> [Counts; 2] {
        let services = self.fill(bench, count);
        let before = Counts::of(&services.each_ref());
        self.handle(bench, &services, count);
        [before, Counts::of(&services.each_ref())]
    }

    fn fill(self, bench: &Bench, count: u32) -> [Sandbox; 2] {
        let receiver = bench.sandbox("orders");
        let sender = receiver.neighbour("sender");
        receiver.run(
            "CREATE TABLE effect (number bigint PRIMARY KEY);
             SELECT outbox.subscribe(pattern => 'job')",
        );
        let key = format!("(n % nullif({}, 0))::text", self.keys);
        match self.source {
            Source::Inbox => receiver.run(&format!(
                "SELECT outbox.receive_all(array_agg(('sender', gen_random_uuid(), 'job',
                     'outbox.events', 'job', {key}, 'application/json', NULL, NULL, {PAYLOAD}
                 )::outbox.delivery), NULL, NULL)
                 FROM generate_series(1, {count}) n GROUP BY n / 1000 ORDER BY n / 1000;
                 ANALYZE outbox.inbox"
            )),
            Source::Outbox => sender.run(&format!(
                "SELECT count(outbox.enqueue('job', {PAYLOAD}, ordering_key => {key}))
                 FROM generate_series(1, {count}) n;
                 ANALYZE outbox.message"
            )),
        }
        [receiver, sender]
    }

    fn handle(self, bench: &Bench, services: &[Sandbox; 2], count: u32) -> f64 {
        let ([receiver, sender], Self { driver, .. }) = (services, self);
        let links = services.each_ref().map(|s| Links::new(s, self.network));
        let _relay = bench.relay_over(receiver, &links[0]);
        let worker = self.work.add_to(match self.slots {
            Some(slots) => service::worker_with_slots(driver, &links[0].database_url, slots),
            None => service::worker(driver, &links[0].database_url),
        });
        HANDLED.store(0, SeqCst);
        let mut start = Instant::now();
        let _running = worker.start().expect("a worker");
        let _publisher = (self.source == Source::Outbox).then(|| {
            let publisher = bench.relay_over(sender, &links[1]);
            start = Instant::now();
            publisher
        });
        poll_until("the handlers", || {
            HANDLED.load(SeqCst) >= count && receiver.count("outbox.inbox") == 0
        });
        let rate = f64::from(count) / start.elapsed().as_secs_f64();
        assert_eq!(HANDLED.load(SeqCst), count);
        let rows = if self.work == Work::External {
            0
        } else {
            count
        };
        assert_eq!(receiver.count("effect"), i64::from(rows));
        rate
    }
}

pub fn against_peers(bench: &Bench, report: &mut Report) {
    for (work, count, peer, arguments, goal) in [
        (
            Work::Insert,
            20_000,
            "at its defaults",
            ["default", "insert"],
            2.0,
        ),
        (Work::Batch, 100_000, "batched", ["batched", "insert"], 2.0),
        (
            Work::External,
            100_000,
            "batched, doing nothing",
            ["batched", "nothing"],
            0.5,
        ),
    ] {
        let peer = format!("graphile-worker {peer}");
        let ours = DRIVERS.map(|driver| Handlers::new(driver, work));
        let mut rounds = Rounds::default();
        for _ in 0..bench.rounds {
            let timed = peers::graphile(&bench.sandbox("peer"), count, arguments);
            rounds.add(&peer, "/s", timed.get("per_second"));
            for handlers in ours {
                rounds.add(&handlers.label(), "/s", handlers.rate(bench, count));
            }
        }
        rounds.show();
        for label in ours.map(Handlers::label) {
            let ratio = rounds.ratio(&label, &peer, "/s");
            report.at_least(&format!("{label}, × {peer}"), ratio, goal);
        }
        if work == Work::Batch {
            report.chart.panel(
                "Messages a second, each of which inserts a row",
                &rounds.bars("/s"),
            );
        }
    }
}

pub fn through_the_broker(bench: &Bench, report: &mut Report) {
    const DRAIN: &str = "the drain to a queue";
    let backlog = Backlog {
        keys: 0,
        ..Backlog::USUAL
    };
    let ours = DRIVERS.map(|driver| Handlers {
        source: Source::Outbox,
        ..Handlers::new(driver, Work::Batch)
    });
    let mut rounds = Rounds::default();
    for _ in 0..bench.rounds {
        rounds.add(DRAIN, "/s", drain::drain(bench, backlog).per_second);
        for handlers in ours {
            rounds.add(&handlers.label(), "/s", handlers.rate(bench, backlog.count));
        }
    }
    rounds.show();
    for label in ours.map(Handlers::label) {
        let ratio = rounds.ratio(&label, DRAIN, "/s");
        report.at_least(&format!("{label}, × the drain"), ratio, 0.4);
    }
}
