//! Checks P11 and P12 all through a soak.
//!
//! Twice a second, each service sends itself a message through the broker, and starts a saga with
//! a step in another service. They share the relays and the databases with the load, and nothing
//! else. So they must stay prompt unless all is down, and a long wait must come with an alert.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use diesel::{Connection, PgConnection, connection::SimpleConnection};
use outbox_dev::{
    drivers::{AnyWorker, Working},
    http::Webhook,
    sandbox::pool,
};
use outbox_lib::{BoxError, Command, Message, Saga, Worker};
use serde::{Deserialize, Serialize};

use super::chaos::keep_at;

/// The service that answers the sagas' step.
pub const SERVICE: &str = "canary";
pub const ALERT_AGE: Duration = Duration::from_secs(20);
/// After a relay's freeze, intake waits 15 s for the broker, and then has a backlog.
pub const PROMPT: Duration = Duration::from_secs(30);
/// Links and leaders are back this long after an outage.
const RECOVERY: Duration = Duration::from_secs(10);
/// Posts are grouped, down to one a minute.
pub const POSTED_WITHIN: Duration = Duration::from_secs(75);
const EVERY: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Ping(i64);

impl Message for Ping {
    const NAME: &str = "canary.ping";
}

#[derive(Serialize, Deserialize)]
struct Echo {
    service: String,
}

impl Message for Echo {
    const NAME: &str = "canary.echo";
}

impl Command for Echo {
    const SERVICE: &str = SERVICE;
    type Reply = ();

    fn destination(&self) -> String {
        self.service.clone()
    }
}

/// One message or saga.
struct Flight {
    began: Instant,
    ended: Option<Instant>,
}

#[derive(Default)]
struct Flights {
    by_id: Mutex<HashMap<i64, Flight>>,
    next_id: AtomicI64,
    are_held: AtomicBool,
    are_over: AtomicBool,
}

impl Flights {
    fn lock(&self) -> MutexGuard<'_, HashMap<i64, Flight>> {
        self.by_id.lock().expect("the flights")
    }

    /// One whose commit fails may or may not exist, so it is not followed.
    fn begin(&self, send: impl FnOnce(i64) -> Result<(), BoxError>) -> Result<(), BoxError> {
        let (id, began) = (self.next_id.fetch_add(1, SeqCst), Instant::now());
        self.lock().insert(id, Flight { began, ended: None });
        send(id).inspect_err(|_| _ = self.lock().remove(&id))
    }

    fn end(&self, id: i64) {
        if let Some(flight) = self.lock().get_mut(&id) {
            flight.ended.get_or_insert_with(Instant::now);
        }
    }
}

pub struct Canary {
    pub webhook: Webhook,
    flights: Arc<Flights>,
    /// When nothing could move, in order.
    outages: Vec<Range<Instant>>,
    /// Each fault's start and name, in order.
    faults: Vec<(Instant, &'static str)>,
    urls: Vec<String>,
    senders: Vec<JoinHandle<()>>,
    workers: Vec<Working>,
}

impl Canary {
    pub fn new() -> Self {
        Self {
            webhook: Webhook::start(),
            flights: Arc::default(),
            outages: Vec::new(),
            faults: Vec::new(),
            urls: Vec::new(),
            senders: Vec::new(),
            workers: Vec::new(),
        }
    }

    fn start_worker(&mut self, worker: Worker) {
        let worker = AnyWorker::from(worker.threads(1));
        self.workers
            .push(worker.start().expect("the canary's worker"));
    }

    /// Answers the sagas' step, in the database of [`SERVICE`].
    pub fn answer_at(&mut self, url: &str) {
        self.start_worker(Worker::new(pool(url, 2)).command(|_, _: Echo, _| Ok(())));
    }

    /// `answerer` is the service that gets the sagas' step.
    pub fn fly_from(&mut self, service: &str, url: &str, answerer: &str) {
        let answerer = answerer.to_owned();
        let [for_saga, for_ping, flights] = [(); 3].map(|()| self.flights.clone());
        let saga = Saga::<i64>::named("canary")
            .sleep("nap", Duration::from_millis(50))
            .pivot("echo", move |_| Echo {
                service: answerer.clone(),
            })
            .timeout(Duration::from_secs(10))
            .retries(100)
            .on_completed(move |_, id| {
                for_saga.end(*id);
                Ok::<_, BoxError>(())
            });
        let worker = Worker::new(pool(url, 2))
            .saga(&saga)
            .command(|_, _: Echo, _| Ok(()))
            .event(move |_, Ping(id), _| {
                for_ping.end(id);
                Ok(())
            });
        self.start_worker(worker);
        self.urls.push(url.into());
        let (service, url) = (service.to_owned(), url.to_owned());
        let fly = move |conn: &mut PgConnection, flights: &Flights| {
            thread::sleep(EVERY);
            if flights.are_held.load(SeqCst) {
                return Ok(());
            }
            // A command to the service itself takes the broker if it has a key.
            flights.begin(|id| {
                Ok(conn.batch_execute(&format!(
                    "SELECT outbox.enqueue('{service}', '{id}', 'outbox.commands', 'canary',
                     properties => jsonb_build_object('type', '{}'))",
                    Ping::NAME
                ))?)
            })?;
            flights.begin(|id| Ok(saga.start(conn, id, &id).map(drop)?))
        };
        self.senders.push(thread::spawn(move || {
            keep_at(
                &url,
                || flights.are_over.load(SeqCst),
                |conn| fly(conn, &flights),
            );
        }));
    }

    pub fn hold(&self, is_held: bool) {
        self.flights.are_held.store(is_held, SeqCst);
    }

    pub fn have_all_landed(&self) -> bool {
        self.flights
            .lock()
            .values()
            .all(|flight| flight.ended.is_some())
    }

    pub fn note_fault(&mut self, name: &'static str) {
        self.faults.push((Instant::now(), name));
    }

    /// Nothing could move from then until now.
    pub fn note_outage(&mut self, began: Instant) {
        let after_the_last = self
            .outages
            .last()
            .map_or(began, |last| last.end.max(began));
        self.outages.push(after_the_last..Instant::now() + RECOVERY);
    }

    pub fn is_recovering(&self) -> bool {
        self.outages
            .last()
            .is_some_and(|last| last.end > Instant::now())
    }

    /// Call it once all have landed, or never will. Returns the counts of what went wrong.
    pub fn finish(&mut self) -> Vec<(&'static str, i64)> {
        self.flights.are_over.store(true, SeqCst);
        for sender in self.senders.drain(..) {
            sender.join().expect("the canary's sender");
        }
        self.workers.clear();
        // The soak's own checks count every saga and every message.
        let forget = "DELETE FROM outbox.saga WHERE name = 'canary';
            DELETE FROM outbox.inbox WHERE name LIKE '%canary%'";
        for url in &self.urls {
            outbox_dev::wait_until("the canary's rows to go", || {
                PgConnection::establish(url)
                    .is_ok_and(|mut conn| conn.batch_execute(forget).is_ok())
            });
        }
        let now = Instant::now();
        let flights = self.flights.lock();
        let spans = flights
            .values()
            .map(|flight| flight.began..flight.ended.unwrap_or(now));
        let waits = Vec::from_iter(spans.clone().map(|span| self.outside_outages(&span)));
        println!(
            "{:>9} canaries; the slowest took {:.1} s, outages aside",
            waits.len(),
            waits
                .iter()
                .max()
                .copied()
                .unwrap_or_default()
                .as_secs_f64()
        );
        self.show_slow_ones(spans.clone().map(|span| span.start).zip(waits.clone()));
        let posts = self.webhook.times();
        let was_silent = |span: &Range<Instant>| {
            span.end - span.start > ALERT_AGE + PROMPT
                && !posts
                    .iter()
                    .any(|time| (span.start..span.end + POSTED_WITHIN).contains(time))
        };
        let lost = flights
            .values()
            .filter(|flight| flight.ended.is_none())
            .count();
        let late = waits.iter().filter(|wait| **wait > PROMPT).count();
        vec![
            ("canaries never arrived", lost as i64),
            ("canaries were held up by other work", late as i64),
            (
                "canaries waited long with no alert",
                spans.filter(was_silent).count() as i64,
            ),
        ]
    }

    /// Prints the longest wait among the canaries that began under each fault, if that was long.
    fn show_slow_ones(&self, waits: impl Iterator<Item = (Instant, Duration)>) {
        let mut longest = vec![Duration::ZERO; self.faults.len()];
        for (began, wait) in waits {
            if let Some(index) = self.faults.iter().rposition(|(start, _)| *start <= began) {
                longest[index] = longest[index].max(wait);
            }
        }
        for ((_, fault), wait) in self.faults.iter().zip(longest) {
            if wait > PROMPT / 3 {
                println!("{:>9.1} s under: {fault}", wait.as_secs_f64());
            }
        }
    }

    fn outside_outages(&self, span: &Range<Instant>) -> Duration {
        let overlap = |outage: &Range<Instant>| {
            (span.end.min(outage.end)).saturating_duration_since(span.start.max(outage.start))
        };
        (span.end - span.start).saturating_sub(self.outages.iter().map(overlap).sum())
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        self.flights.are_over.store(true, SeqCst);
    }
}
