//! Compares what committed with what arrived and what was handled.
//!
//! Each key has a counter that commits with its messages, so the key's messages are exactly 1 to
//! the counter. The checks read only the soak's own tables and a plain queue.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use diesel::{
    QueryResult, RunQueryDsl,
    connection::SimpleConnection,
    pg::Pg,
    query_builder::{BoxedSqlQuery, SqlQuery},
    sql_types::BigInt,
};
use diesel_async::AsyncPgConnection;
use futures_util::StreamExt;
use lapin::{options::*, types::AMQPValue};
use outbox_dev::{
    Sandbox,
    client::{Client, block_on, table, text},
    drivers::{AnyPool, AnyWorker, Driver},
    process::program,
    wait_until, wait_up_to,
};
use outbox_lib::Message;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Args, StopOnDrop,
    chaos::{CRASHES, Fault, INFRASTRUCTURE, Rig, keep_at},
    lasting::Lasting,
};

const KEYS: i64 = 2000;
/// Keys below this are sent with no ordering key, and some of them delayed.
const UNORDERED: i64 = 100;
const WRITERS: u64 = 8;
/// The canaries wait in the same queue, so the writers may not get further ahead than this.
const MOST_BEHIND: u64 = 10_000;

/// A key and a number. A transaction that rolls back sends the number 0.
#[derive(Serialize, Deserialize)]
struct Numbered(i64, i64);

impl Message for Numbered {
    const NAME: &str = "numbered";
}

/// The receiving service, as a process of its own.
pub fn worker(driver: Driver) -> ! {
    const INSERT: &str = "INSERT INTO handled (key, n) VALUES ($1, $2)";
    fn insert(Numbered(key, n): Numbered) -> BoxedSqlQuery<'static, Pg, SqlQuery> {
        diesel::sql_query(INSERT)
            .into_boxed()
            .bind::<BigInt, _>(key)
            .bind::<BigInt, _>(n)
    }
    async fn on_diesel_async(tx: &mut AsyncPgConnection, message: Numbered) -> QueryResult<()> {
        diesel_async::RunQueryDsl::execute(insert(message), tx)
            .await
            .map(drop)
    }
    async fn on_sqlx(tx: &mut sqlx::PgConnection, Numbered(key, n): Numbered) -> sqlx::Result<()> {
        sqlx::query(INSERT)
            .bind(key)
            .bind(n)
            .execute(tx)
            .await
            .map(drop)
    }
    let url = std::env::var("DATABASE_URL").expect("DATABASE_URL");
    let worker = match AnyWorker::new(AnyPool::new(driver, &url, 5)).slots(4) {
        AnyWorker::Diesel(w) => w
            .event(|conn, message, _| Ok(insert(message).execute(conn).map(drop)?))
            .into(),
        AnyWorker::DieselAsync(w) => AnyWorker::DieselAsync(w.event(on_diesel_async)),
        AnyWorker::Sqlx(w) => AnyWorker::Sqlx(w.event(on_sqlx)),
    };
    let _working = worker.start().expect("the worker to start");
    loop {
        thread::park();
    }
}

#[derive(Default)]
struct Arrivals {
    seen: HashMap<i64, Vec<bool>>,
    first: i64,
    duplicates: i64,
    early: i64,
}

impl Arrivals {
    fn note(&mut self, key: i64, n: usize, redelivered: bool) {
        let seen = self.seen.entry(key).or_default();
        seen.resize(seen.len().max(n + 1), false);
        if std::mem::replace(&mut seen[n], true) {
            // A redelivery is this consumer's own doing.
            self.duplicates += i64::from(!redelivered);
        } else {
            self.first += 1;
            self.early += i64::from(key >= UNORDERED && n > 1 && !seen[n - 1]);
        }
    }
}

#[derive(Default)]
struct Shared {
    written: AtomicU64,
    handled: AtomicU64,
    hold_writers: AtomicBool,
    hold_tap: AtomicBool,
    stop_writers: AtomicBool,
    stop_all: AtomicBool,
    arrivals: Mutex<Arrivals>,
}

pub fn run(args: &Args) -> bool {
    let mut rig = Rig::start(args, 3);
    let sender = rig.sandbox("sender", None);
    let receiver = rig.sandbox("receiver", Some(&sender));
    sender.run(&format!(
        "CREATE TABLE counters (key bigint PRIMARY KEY, n bigint);
         INSERT INTO counters SELECT generate_series(0, {KEYS}), 0"
    ));
    receiver.run(
        "CREATE TABLE handled (seq bigserial, key bigint, n bigint);
         SELECT outbox.subscribe(pattern => 'numbered')",
    );
    rig.add_relays(&receiver, &[]);
    rig.add_relays(&sender, &[]);
    for _ in 0..2 {
        let mut command = program("outbox-dev");
        command.args(["soak-worker", args.driver.name()]);
        rig.add_service(&receiver, command);
    }
    let tap = table([
        ("x-queue-type", text("quorum")),
        ("x-delivery-limit", AMQPValue::LongInt(1_000_000)),
        ("x-single-active-consumer", AMQPValue::Boolean(true)),
    ]);
    sender
        .client()
        .queue_with("tap", tap)
        .bind("tap", "outbox.events", "numbered");

    let shared = &Shared::default();
    let nodes = Vec::from_iter(
        rig.nodes
            .iter()
            .map(|node| format!("{}/{}", node.url(), sender.host.name)),
    );
    let committed = || {
        sender
            .value("SELECT sum(n) FROM counters")
            .as_i64()
            .unwrap_or_default()
    };
    let drained = || {
        let waiting = sender.count("outbox.message")
            + sender.count("outbox.parked WHERE state = 'pending'")
            + receiver.count("outbox.inbox WHERE NOT dead");
        waiting == 0 && receiver.count("handled") >= committed()
    };
    let fill_queue = |rig: &mut Rig| {
        let policy = format!("policies/{}/full", sender.host.name);
        sender.host.manage(
            "PUT",
            &policy,
            json!({
                "pattern": "^tap$",
                "definition": {"max-length": 10, "overflow": "reject-publish"}
            }),
        );
        shared.hold_tap.store(true, SeqCst);
        rig.linger(3);
        shared.hold_tap.store(false, SeqCst);
        sender.host.manage(
            "PUT",
            &policy,
            json!({
                "pattern": "^tap$",
                "definition": {"max-length": 100_000_000, "overflow": "reject-publish"}
            }),
        );
    };
    // Whatever a deleted queue holds is gone, by no fault of ours. So it is deleted while empty.
    let delete_queue = |rig: &mut Rig| {
        shared.hold_writers.store(true, SeqCst);
        rig.canary.hold(true);
        wait_up_to(Duration::from_secs(600), "a quiet moment", || {
            rig.revive();
            (sender.count(
                "pg_stat_activity WHERE datname = current_database()
                 AND query LIKE 'BEGIN; UPDATE counters%' AND state <> 'idle'",
            ) == 0
                && rig.canary.have_all_landed()
                && drained())
            .then_some(())
        });
        sender.client().delete_queue("outbox.receiver");
        let bindings = format!(
            "exchanges/{}/outbox.events/bindings/source",
            sender.host.name
        );
        wait_until("the queue to be bound again", || {
            sender
                .host
                .manage("GET", &bindings, json!({}))
                .to_string()
                .contains("outbox.receiver")
        });
        shared.hold_writers.store(false, SeqCst);
        rig.canary.hold(false);
    };
    let own: [Fault; 2] = [
        ("fill a queue", &fill_queue),
        ("delete a queue", &delete_queue),
    ];
    let lasting = Lasting {
        sender: &sender,
        receiver: &receiver,
    };
    let lasting: [Fault; 4] = [
        ("lose a queue's majority", &|rig| {
            lasting.lose_a_queues_majority(rig)
        }),
        ("pause a SQL worker", &|rig| lasting.pause_a_sql_worker(rig)),
        ("flood a slow handler", &|rig| {
            lasting.flood_a_slow_handler(rig)
        }),
        ("lose the broker for long", &|rig| {
            lasting.lose_the_broker(rig)
        }),
    ];
    // Each takes about a minute, and the first needs three nodes.
    let lasting = if args.seconds >= 60 && rig.nodes.len() >= 3 {
        &lasting[..]
    } else {
        &[]
    };

    thread::scope(|scope| {
        let _stop = (
            StopOnDrop(&shared.stop_writers),
            StopOnDrop(&shared.stop_all),
        );
        let writers = Vec::from_iter((0..WRITERS).map(|writer| {
            let sender = &sender;
            scope.spawn(move || write(sender, shared, args.seed + writer))
        }));
        scope.spawn(|| watch_progress(&receiver, shared));
        scope.spawn(|| {
            nodes
                .iter()
                .cycle()
                .take_while(|_| !shared.stop_all.load(SeqCst))
                .for_each(|url| drop(read_tap(url, shared)))
        });
        rig.strike(
            args,
            &[&CRASHES[..], &INFRASTRUCTURE, &own, lasting].concat(),
            || shared.written.load(SeqCst),
        );
        shared.stop_writers.store(true, SeqCst);
        writers
            .into_iter()
            .for_each(|writer| writer.join().expect("a writer"));
        // If something is lost, the checks below say what.
        for _ in 0..600 {
            rig.revive();
            if drained() && shared.arrivals.lock().expect("the arrivals").first >= committed() {
                break;
            }
            thread::sleep(Duration::from_millis(500));
        }
    });
    check(
        &rig,
        &sender,
        &receiver,
        &shared.arrivals.lock().expect("the arrivals"),
    )
}

fn write(sender: &Sandbox, shared: &Shared, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    keep_at(
        &sender.database_url,
        || shared.stop_writers.load(SeqCst),
        |conn| {
            if shared.hold_writers.load(SeqCst)
                || shared.written.load(SeqCst) > shared.handled.load(SeqCst) + MOST_BEHIND
            {
                thread::sleep(Duration::from_millis(20));
                return Ok(());
            }
            let key = random.i64(0..=KEYS);
            let count = if random.u16(..1000) == 0 {
                500
            } else {
                random.u64(1..20)
            };
            let commits = random.u8(..10) > 0;
            let (number, end) = if commits {
                ("i", "COMMIT")
            } else {
                ("0", "ROLLBACK")
            };
            let dawdle = if random.u8(..100) == 0 {
                random.f64()
            } else {
                0.0
            };
            let options = match key {
                0..10 => "deliver_at => now() + '1 second'",
                10..UNORDERED => "ordering_key => NULL",
                _ => "ordering_key => key::text",
            };
            conn.batch_execute(&format!(
                "BEGIN; UPDATE counters SET n = n + {count} WHERE key = {key};
             SELECT count(outbox.enqueue('numbered', jsonb_build_array(key, {number}), {options}))
             FROM counters, generate_series(n - {count} + 1, n) i WHERE key = {key};
             SELECT pg_sleep({dawdle}); {end}"
            ))?;
            shared
                .written
                .fetch_add(if commits { count } else { 0 }, SeqCst);
            Ok(())
        },
    );
}

fn watch_progress(receiver: &Sandbox, shared: &Shared) {
    keep_at(
        &receiver.database_url,
        || shared.stop_all.load(SeqCst),
        |conn| {
            let handled: i64 = diesel::select(diesel::dsl::sql::<BigInt>(
                "(SELECT last_value FROM handled_seq_seq)",
            ))
            .get_result(conn)?;
            shared.handled.store(handled.unsigned_abs(), SeqCst);
            thread::sleep(Duration::from_millis(100));
            Ok(())
        },
    );
}

/// Reads until the link fails, or is silent for a while.
fn read_tap(url: &str, shared: &Shared) -> Result<(), outbox_lib::BoxError> {
    thread::sleep(Duration::from_millis(200));
    let client = Client::try_connect(url)?;
    block_on(async {
        let patience = Duration::from_secs(5);
        tokio::time::timeout(
            patience,
            client.channel.basic_qos(1000, BasicQosOptions::default()),
        )
        .await??;
        let consume = client.channel.basic_consume(
            "tap".into(),
            "".into(),
            BasicConsumeOptions::default(),
            Default::default(),
        );
        let mut batches = tokio::time::timeout(patience, consume)
            .await??
            .ready_chunks(500);
        while let Some(batch) = tokio::time::timeout(patience, batches.next()).await? {
            let mut last = 0;
            for delivery in batch {
                let delivery = delivery?;
                let (key, n) = serde_json::from_slice(&delivery.data)?;
                shared
                    .arrivals
                    .lock()
                    .expect("the arrivals")
                    .note(key, n, delivery.redelivered);
                last = delivery.delivery_tag;
            }
            while shared.hold_tap.load(SeqCst) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            tokio::time::timeout(
                patience,
                client
                    .channel
                    .basic_ack(last, BasicAckOptions { multiple: true }),
            )
            .await??;
        }
        Ok(())
    })
}

fn check(rig: &Rig, sender: &Sandbox, receiver: &Sandbox, arrivals: &Arrivals) -> bool {
    let counters: Vec<usize> =
        serde_json::from_value(sender.column("SELECT n FROM counters ORDER BY key"))
            .expect("the counters");
    let committed = counters.iter().sum::<usize>() as i64;
    let arrived = arrivals
        .seen
        .iter()
        .map(|(key, seen)| {
            seen.iter()
                .skip(1)
                .take(counters[*key as usize])
                .filter(|seen| **seen)
                .count() as i64
        })
        .sum::<i64>();
    let was_committed = format!("n BETWEEN 1 AND (ARRAY{counters:?})[key + 1]");
    let distinct = receiver.count("(SELECT DISTINCT key, n FROM handled) t");
    let handled = receiver.count(&format!(
        "(SELECT DISTINCT key, n FROM handled WHERE {was_committed}) t"
    ));
    let misplaced = format!(
        "(SELECT n - lag(n, 1, 0::bigint) OVER (PARTITION BY key ORDER BY seq) AS step
         FROM handled WHERE key >= {UNORDERED}) t WHERE step <> 1"
    );
    println!(
        "{committed:>9} messages committed\n{:>9} duplicates seen at the broker",
        arrivals.duplicates
    );
    rig.verdict(&[
        ("never reached the queue", committed - arrived),
        ("reached it out of order", arrivals.early),
        ("reached it without a commit", arrivals.first - arrived),
        ("were never handled", committed - handled),
        ("were handled out of order", receiver.count(&misplaced)),
        ("were handled twice", receiver.count("handled") - distinct),
        ("were handled without a commit", distinct - handled),
        (
            "dead letters",
            sender.count("outbox.dead_letter") + receiver.count("outbox.dead_letter"),
        ),
    ])
}
