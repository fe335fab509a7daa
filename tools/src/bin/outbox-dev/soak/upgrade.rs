//! The shop on release 0.1.0, under load, upgraded one service at a time: first its relay, later
//! its code.
//!
//! Stock is the Python worker. Orders is upgraded between the two participants, so each release
//! orchestrates the other. Nothing fails on purpose, so any attempt that is used is the upgrade's
//! doing.

use std::{
    collections::BTreeSet,
    process::Command,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use diesel::connection::SimpleConnection;
use outbox_dev::{
    Sandbox,
    process::{Process, program},
    python,
    release::Release,
    servers::Servers,
    shop::Orders,
    wait_until, wait_up_to,
};

use super::{Args, StopOnDrop, verdict};

const STOCK_SCRIPT: &str = "examples/python/stock_in_sql.py";
const BALANCE: i64 = 1_000_000;
const STUCK_ORDERS: i64 = 3;
/// Whatever shows that a message has paid for something.
const COSTS: [&str; 4] = [
    "outbox.inbox WHERE attempts > 0 AND error !~ 'the row is at version'",
    "outbox.message WHERE headers ->> 'outbox-outcome' = 'failed'",
    "outbox.saga_history h WHERE h::text ~ '\\mfailed\\M'",
    "outbox.dead_letter",
];

/// One service's code, which a supervisor starts again whenever it exits.
struct Code {
    command: Command,
    process: Process,
}

struct Service<'a> {
    sandbox: &'a Sandbox,
    relay: Process,
    code: Code,
    /// What the old code has printed, in all its runs.
    old_log: String,
}

struct Shop<'a> {
    old: &'a Release,
    orders: &'a Orders,
}

impl Shop<'_> {
    fn code(&self, sandbox: &Sandbox, is_old: bool) -> Code {
        let name = format!("shop-{}", sandbox.service);
        let mut command = match (sandbox.service.as_str(), is_old) {
            ("stock", true) => self.old.script(STOCK_SCRIPT),
            ("stock", false) => python::script(STOCK_SCRIPT),
            (_, true) => self.old.program(&name),
            (_, false) => program(&name),
        };
        command
            .env("DATABASE_URL", &sandbox.database_url)
            .env("SHOP_HTTP", &self.orders.address);
        Code {
            process: Process::spawn(&mut command),
            command,
        }
    }

    fn open<'s>(&self, sandbox: &'s Sandbox) -> Service<'s> {
        let settings = sandbox.command(&[]);
        let settings = settings
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?)));
        let mut relay = self.old.program("outbox-relay");
        let relay = Process::spawn(
            relay
                .arg("run")
                .envs(settings)
                .env("OUTBOX_RETRY_BASE", "5ms"),
        );
        relay.wait_for_log("publishing");
        Service {
            sandbox,
            relay,
            code: self.code(sandbox, true),
            old_log: String::new(),
        }
    }

    /// Returns the counts of what went wrong between the two steps.
    fn upgrade(&self, service: &mut Service, pause: Duration) -> [i64; 2] {
        let sandbox = service.sandbox;
        println!("upgrading the relay of {}", sandbox.service);
        // An open snapshot holds the migration at its index builds, so the old programs work on
        // that schema too.
        let mut report = sandbox.connect();
        report
            .batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            .expect("a snapshot");
        let mut new_relay = sandbox.spawn_relay(&[]);
        sandbox.wait_for_count("outbox.migration WHERE version = 10", 1);
        thread::sleep(pause / 2);
        drop(report);
        new_relay.wait_for_log("publishing");
        // The old relay only stands by while another has the lease. So free the lease, and see that
        // it is refused.
        new_relay.stop();
        service.relay.wait_for_log("upgrade it");
        std::mem::replace(&mut service.relay, sandbox.relay()).stop();

        let first_waiting = "SELECT min(id) FROM outbox.inbox WHERE NOT dead AND name <> 'note'";
        wait_until("messages to wait", || {
            !sandbox.value(first_waiting).is_null()
        });
        let (first, received) = (sandbox.value(first_waiting), sandbox.count("outbox.inbox"));
        for _ in 0..10 {
            thread::sleep(pause / 10);
            if service.code.process.exit_status().is_some() {
                service.old_log += &service.code.process.log();
                service.code.process = Process::spawn(&mut service.code.command);
            }
        }
        let old_code_handled =
            sandbox.value(first_waiting) != first || sandbox.count("outbox.inbox") < received;

        println!(
            "upgrading the code of {}, with {} messages waiting",
            sandbox.service,
            sandbox.count("outbox.inbox")
        );
        service.old_log += &service.code.process.log();
        service.code.process.stop();
        service.code = self.code(sandbox, false);
        thread::sleep(pause);
        [
            old_code_handled.into(),
            (!service.old_log.contains("upgrade")).into(),
        ]
    }
}

/// Leaves stuck sagas, a lock, dead letters in both directions and delayed messages.
fn leave_old_work(shop: &Orders, [orders, billing]: [&Sandbox; 2], delay: Duration) {
    billing.run("UPDATE printers SET jammed = true");
    (1..=STUCK_ORDERS).for_each(|id| wait_until("an order", || shop.post(-id, 1, "tea", 1) == 202));
    orders.wait_for_count("outbox.saga WHERE state = 'stuck'", STUCK_ORDERS);
    billing.run("UPDATE printers SET jammed = false");
    orders.run(&format!(
        "CREATE TABLE users (id bigint PRIMARY KEY, balance bigint NOT NULL,
         version bigint NOT NULL);
         INSERT INTO users VALUES (1, 0, 0), (2, 0, 0); SELECT outbox.protect('users');
         SELECT outbox.act_for('saga:' || id || ':-:do:0') FROM outbox.saga WHERE key = '-1';
         SELECT outbox.lock_row(u) FROM users u WHERE id = 2;
         SELECT outbox.enqueue('unbound', n::text, '', ordering_key => 'held')
             FROM generate_series(1, 3) n;
         SELECT outbox.enqueue('delayed', n::text, '',
             deliver_at => now() + n * interval '{} ms') FROM generate_series(1, 4) n",
        delay.as_millis() / 4
    ));
    billing.run(
        r#"ALTER TABLE charges ADD CONSTRAINT not_free CHECK (cents > 0);
           SELECT outbox.enqueue('billing', '{"order": -99, "customer": 1, "cents": 0}',
               'outbox.commands',
               properties => '{"type": "billing.charge"}')"#,
    );
    orders.wait_for_count("outbox.dead_letter", STUCK_ORDERS + 1);
    billing.wait_for_count("outbox.dead_letter", 1);
    billing.run("ALTER TABLE charges DROP CONSTRAINT not_free");
}

/// What the load has done so far.
#[derive(Default)]
struct Load {
    stop: AtomicBool,
    orders: AtomicI64,
    refused_starts: AtomicI64,
    sent_by_old_library: AtomicI64,
    sent_from_sql: AtomicI64,
    failed_sends: Mutex<Vec<String>>,
}

impl Load {
    fn repeat(&self, pause: Duration, mut work: impl FnMut()) {
        while !self.stop.load(SeqCst) {
            work();
            thread::sleep(pause);
        }
    }

    fn sent(&self, count: &AtomicI64, result: Result<(), String>) {
        match result {
            Ok(()) => _ = count.fetch_add(1, SeqCst),
            Err(error) => self.failed_sends.lock().expect("the errors").push(error),
        }
    }

    fn place_orders(&self, shop: &Orders, mut random: fastrand::Rng) {
        self.repeat(Duration::from_millis(20), || {
            let (id, customer) = (self.orders.fetch_add(1, SeqCst), random.i64(1..=100));
            let cents = if random.u8(..20) == 0 {
                2 * BALANCE
            } else {
                random.i64(1..200)
            };
            let sku = if random.u8(..5) == 0 { "piano" } else { "tea" };
            // There is no answer while the service restarts.
            wait_until("an order to be accepted", || {
                let status = shop.post(id, customer, sku, cents);
                self.refused_starts
                    .fetch_add((![0, 202].contains(&status)).into(), SeqCst);
                status == 202
            });
        });
    }

    /// Through both ways in: the outbox, and a command to the service itself, which no worker
    /// takes.
    fn send_from_sql(&self, sandbox: &Sandbox) {
        let (conn, mut number) = (&mut sandbox.connect(), 0);
        self.repeat(Duration::from_millis(5), || {
            number += 1;
            let send = format!(
                r#"SELECT outbox.enqueue('sql', '{number}', '', ordering_key => 'k',
                 headers => '{{"n": 1}}');
                   SELECT outbox.enqueue('{}', '', 'outbox.commands',
                       properties => '{{"type": "note"}}',
                       message_id => '{number}', deliver_at => '2100-01-01')"#,
                sandbox.service
            );
            self.sent(
                &self.sent_from_sql,
                conn.batch_execute(&send).map_err(|error| error.to_string()),
            );
        });
    }

    /// The README's program, which stays on the old release to the end. It writes a protected row.
    fn send_by_old_library(&self, old: &Release, sandbox: &Sandbox) {
        self.repeat(Duration::from_millis(50), || {
            let ran = old
                .program("balance")
                .env("DATABASE_URL", &sandbox.database_url)
                .output()
                .expect("to run it");
            let result = if ran.status.success() {
                Ok(())
            } else {
                Err(String::from_utf8_lossy(&ran.stderr).into())
            };
            self.sent(&self.sent_by_old_library, result);
        });
    }
}

pub fn run(args: &Args) -> bool {
    let (old, servers, http) = (Release::first(), Servers::start(), Orders::new("30min"));
    let orders = Sandbox::empty(servers.addresses.clone(), "orders");
    let [stock, billing] = ["stock", "billing"].map(|name| orders.empty_neighbour(name));
    let (shop, all) = (
        Shop {
            old: &old,
            orders: &http,
        },
        [&orders, &stock, &billing],
    );
    let mut services = [&stock, &orders, &billing].map(|sandbox| shop.open(sandbox));
    services[1..]
        .iter()
        .for_each(|service| service.code.process.wait_for_log("ready"));
    if fastrand::Rng::with_seed(args.seed).bool() {
        services.reverse();
    }
    let client = orders.client();
    client
        .queue("sql")
        .queue("delayed")
        .listen("balances", "balance.changed");
    leave_old_work(
        &http,
        [&orders, &billing],
        Duration::from_secs(args.seconds),
    );
    let costs = || COSTS.map(|from| all.iter().map(|sandbox| sandbox.count(from)).sum::<i64>());

    let (load, costs_before, most_costs) = (&Load::default(), costs(), Mutex::new(0));
    let pause = Duration::from_secs(args.seconds) / 9;
    let [old_code_handled, old_code_was_not_told] = thread::scope(|scope| {
        let _stop = StopOnDrop(&load.stop);
        for client in 0..2 {
            let (http, random) = (&http, fastrand::Rng::with_seed(args.seed + client));
            scope.spawn(move || load.place_orders(http, random));
        }
        all.into_iter()
            .for_each(|sandbox| drop(scope.spawn(move || load.send_from_sql(sandbox))));
        scope.spawn(|| load.send_by_old_library(&old, &orders));
        scope.spawn(|| {
            load.repeat(Duration::from_millis(100), || {
                let added = costs()
                    .iter()
                    .zip(costs_before)
                    .map(|(now, before)| (now - before).abs())
                    .sum();
                let mut most = most_costs.lock().expect("the count");
                *most = i64::max(*most, added);
            })
        });
        thread::sleep(pause);
        services
            .iter_mut()
            .map(|service| shop.upgrade(service, pause))
            .fold([0, 0], |a, b| [a[0] + b[0], a[1] + b[1]])
    });

    let lock_held = orders
        .try_run("DELETE FROM users WHERE id = 2")
        .is_err_and(|error| error.contains("is locked"));
    client.queue("unbound");
    orders.cli(&["saga", "retry", "--all", "--yes"]);
    [&orders, &billing]
        .iter()
        .for_each(|sandbox| drop(sandbox.cli(&["dead", "replay", "--all", "--yes"])));
    let unfinished = [
        "outbox.saga WHERE ended_at IS NULL",
        "outbox.message",
        "outbox.parked",
        "outbox.inbox WHERE name <> 'note'",
    ];
    let is_quiet = || {
        all.iter()
            .all(|sandbox| unfinished.iter().all(|from| sandbox.count(from) == 0))
    };
    wait_up_to(Duration::from_secs(600), "all work to end", || {
        is_quiet().then_some(())
    });

    let failed_sends = load.failed_sends.lock().expect("the errors");
    failed_sends
        .iter()
        .take(5)
        .for_each(|error| println!("a send failed: {error}"));
    let (from_sql, by_library) = (
        load.sent_from_sql.load(SeqCst),
        load.sent_by_old_library.load(SeqCst),
    );
    println!(
        "{} orders, {from_sql} sends from SQL, {by_library} by the old library",
        orders.count("orders")
    );
    // Each sender's bodies, in the order that they first arrived.
    let arrived = |queue: &str| {
        let messages = Vec::from_iter(client.stream(queue, Duration::from_secs(2)));
        let mut known = BTreeSet::new();
        let bodies = messages.iter().map(|message| {
            (
                format!("{:?}", message.0.properties.app_id()),
                message.json(),
            )
        });
        Vec::from_iter(bodies.filter(|(sender, body)| known.insert(format!("{sender} {body}"))))
    };
    let through_sql = arrived("sql");
    let mut last = std::collections::HashMap::new();
    let is_next = |(sender, n): &&(String, serde_json::Value)| {
        last.insert(sender.clone(), n.as_i64())
            .flatten()
            .unwrap_or(0)
            + 1
            == *n
    };
    let in_order = through_sql.iter().filter(is_next).count() as i64;
    let numbers = |queue| {
        Vec::from_iter(
            arrived(queue)
                .into_iter()
                .filter_map(|(_, body)| body.as_i64()),
        )
    };
    let notes: i64 = all
        .iter()
        .map(|sandbox| sandbox.count("outbox.inbox"))
        .sum();

    let upgrade = [
        ("sends failed", failed_sends.len() as i64),
        ("saga starts failed", load.refused_starts.load(SeqCst)),
        (
            "messages from SQL are missing or out of order",
            (from_sql - in_order).abs() + (from_sql - notes).abs(),
        ),
        (
            "messages of the old library are missing",
            by_library - arrived("balances").len() as i64,
        ),
        (
            "attempts, failed replies and dead letters were added",
            most_costs.into_inner().expect("the count"),
        ),
        (
            "services' old code handled messages after the upgrade of their relay",
            old_code_handled,
        ),
        (
            "services' old code did not say to upgrade",
            old_code_was_not_told,
        ),
        (
            "old locks were lost, or never freed",
            i64::from(!lock_held) + orders.count("outbox.lock"),
        ),
        (
            "old dead letters did not replay",
            i64::from(numbers("unbound") != [1, 2, 3]) + 1
                - billing.count("charges WHERE cents = 0"),
        ),
        (
            "old delayed messages are wrong",
            (numbers("delayed") != [1, 2, 3, 4]).into(),
        ),
    ];
    verdict(
        &[
            &upgrade[..],
            &check_orders(all, load.orders.load(SeqCst) + STUCK_ORDERS),
        ]
        .concat(),
    )
}

fn check_orders([orders, stock, billing]: [&Sandbox; 3], placed: i64) -> [(&'static str, i64); 5] {
    let ids = |sandbox: &Sandbox, query: &str| -> BTreeSet<i64> {
        serde_json::from_value(sandbox.column(query)).expect("ids")
    };
    let number = |sandbox: &Sandbox, query: &str| sandbox.value(query).as_i64().unwrap_or_default();
    let payable = ids(
        orders,
        &format!("SELECT id FROM orders WHERE sku <> 'piano' AND cents < {BALANCE}"),
    );
    let differing =
        |sandbox, query| ids(sandbox, query).symmetric_difference(&payable).count() as i64;
    let spent = number(
        orders,
        "SELECT sum(cents) FROM orders WHERE status = 'approved'",
    );
    [
        (
            "orders have not ended",
            placed - orders.count("orders WHERE status <> 'pending'"),
        ),
        (
            "orders ended wrongly",
            differing(orders, "SELECT id FROM orders WHERE status = 'approved'"),
        ),
        (
            "reservations are wrong",
            differing(stock, "SELECT order_id FROM reservations"),
        ),
        (
            "charges are wrong",
            differing(billing, "SELECT order_id FROM charges WHERE invoices = 1")
                + billing.count("charges WHERE invoices <> 1 AND cents > 0"),
        ),
        (
            "cents are missing or extra",
            100 * BALANCE - number(billing, "SELECT sum(cents) FROM balances") - spent,
        ),
    ]
}
