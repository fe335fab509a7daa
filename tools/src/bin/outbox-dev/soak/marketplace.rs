//! The marketplace's orders with random carts, reviews and cancellations, while all of it is
//! killed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    thread,
};

use outbox_dev::{
    Sandbox,
    marketplace::{Marketplace, START, order},
};
use serde_json::Value;

use super::{
    Args, StopOnDrop,
    chaos::{CRASHES, Fault, INFRASTRUCTURE, Rig},
    finish_sagas,
    orders::{Throttle, ids, number, print_endings},
};

/// Each waits up to 2 s for its order's result.
const CLIENTS: u64 = 16;
const LARGE: i64 = 100_000;

/// The orders that the clients have been told each thing of.
#[derive(Default)]
struct Told(Mutex<BTreeMap<String, BTreeSet<i64>>>);

impl Told {
    fn note(&self, what: &str, id: i64) {
        let mut told = self.0.lock().expect("the notes");
        told.entry(what.into()).or_default().insert(id);
    }

    fn of(&self, what: &str) -> BTreeSet<i64> {
        let told = self.0.lock().expect("the notes");
        told.get(what).cloned().unwrap_or_default()
    }
}

pub fn run(args: &Args) -> bool {
    let mut rig = Rig::start(args, 1);
    let orders = rig.sandbox("orders", None);
    let warehouse = match args.one_database || args.no_broker {
        true => orders.in_same_database("warehouse"),
        false => rig.sandbox("warehouse", Some(&orders)),
    };
    let provider = rig.sandbox("provider", Some(&orders));
    let market = &Marketplace::new("3s", "4s");
    for service in [&orders, &warehouse] {
        rig.add_relays(service, &[("OUTBOX_RETRY_BASE", "100ms")]);
        rig.add_service(service, market.command(&service.service))
            .wait_for_log("ready");
    }
    let mut command = market.command("provider");
    command.env("DATABASE_URL", rig.service_url(&provider));
    rig.add("provider", command);

    let (placed, stop, told) = (
        &AtomicI64::new(0),
        &AtomicBool::new(false),
        &Told::default(),
    );
    let throttle = &Throttle::new(stop);
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        for client in 0..CLIENTS {
            let mut random = fastrand::Rng::with_seed(args.seed + client);
            scope.spawn(move || {
                while throttle.wait_for_room() {
                    shop(
                        market,
                        throttle,
                        placed.fetch_add(1, SeqCst),
                        &mut random,
                        told,
                    );
                }
            });
        }
        scope.spawn(|| throttle.watch(&orders));
        let own: [Fault; 2] = [
            ("kill the provider", &|rig| rig.kill("provider")),
            ("stall the provider", &|rig| rig.pause("provider")),
        ];
        let mut faults = [&CRASHES[..], &INFRASTRUCTURE[..2], &own].concat();
        let is_of_broker = |name: &str| name.contains("broker") || name.contains("RabbitMQ");
        faults.retain(|(name, _)| !(args.no_broker && is_of_broker(name)));
        rig.strike(args, &faults, || placed.load(SeqCst).unsigned_abs());
    });
    let unfinished = finish_sagas(&mut rig, &[&orders, &warehouse]);
    // The last releases may still be in the broker.
    for _ in 0..20 {
        if warehouse.count("outbox.lock") > 0 {
            rig.linger(1);
        }
    }
    check(&rig, unfinished, told, [&orders, &warehouse, &provider])
}

/// Places one order, reviews it if it waits, and sometimes cancels another client's.
fn shop(
    market: &Marketplace,
    throttle: &Throttle,
    id: i64,
    random: &mut fastrand::Rng,
    told: &Told,
) {
    let order = random_order(id, random);
    throttle.insist(|| {
        let (status, standing) = market.place(&order);
        told.note(standing["status"].as_str().unwrap_or("nothing"), id);
        [200, 202].contains(&status)
    });
    let is_large = order["lines"][0]["quantity"].as_i64() > Some(100);
    let mut verdicts = ["approval", "approval", "rejection"];
    random.shuffle(&mut verdicts);
    for verdict in verdicts
        .iter()
        .take(if is_large { random.usize(..3) } else { 0 })
    {
        // With no answer, it may have been taken.
        match market
            .request("POST", &format!("/orders/{id}/{verdict}"), "")
            .0
        {
            202 => told.note(verdict, id),
            409 => {}
            _ => told.note(&format!("unanswered {verdict}"), id),
        }
    }
    let other = random.i64(id - 5..=id + CLIENTS.cast_signed());
    if random.u8(..5) == 0 && market.request("DELETE", &format!("/orders/{other}"), "").0 == 202 {
        told.note("cancelled", other);
    }
}

/// Some have a piano, which is sold out, or a portrait, which takes a lock. Some cannot be paid.
fn random_order(id: i64, random: &mut fastrand::Rng) -> Value {
    let lines = if random.u8(..100) == 0 {
        random.usize(11..=40)
    } else {
        random.usize(1..=4)
    };
    let mut cart = Vec::from_iter((0..lines).map(|_| {
        let sku = match random.u8(..100) {
            0 => "portrait",
            1..=3 => "piano",
            other => ["tea", "coffee", "honey"][usize::from(other) % 3],
        };
        (sku, random.i32(1..=3))
    }));
    if random.u8(..25) == 0 {
        cart[0] = ("tea", 400);
    }
    let card = match random.u8(..20) {
        0 => Some("declined"),
        1..10 => Some("good"),
        _ => None,
    };
    order(id, random.i64(0..=100), &cart, card)
}

/// How many keys differ between two queries' pairs of a key and a number.
fn mismatches(one: (&Sandbox, &str), other: (&Sandbox, &str)) -> i64 {
    let [one, other] = [one, other].map(|(sandbox, query)| {
        let pairs = sandbox.column(&format!("SELECT key || ' ' || n FROM ({query}) t (key, n)"));
        serde_json::from_value::<BTreeSet<String>>(pairs).expect("pairs")
    });
    one.symmetric_difference(&other).count() as i64
}

fn check(
    rig: &Rig,
    unfinished: i64,
    told: &Told,
    [orders, warehouse, provider]: [&Sandbox; 3],
) -> bool {
    print_endings(orders);
    let with = |condition: &str| ids(orders, &format!("SELECT id FROM orders WHERE {condition}"));
    let (approved, rejected) = (with("status = 'approved'"), with("status = 'rejected'"));
    let reviewed = with(&format!("cents >= {LARGE}"));
    let count = |ids: BTreeSet<i64>| ids.len() as i64;
    let refunds = number(
        provider,
        "SELECT count(*) FROM payments WHERE paid AND refunded",
    );
    println!(
        "{:>9} results came with their request",
        told.of("approved").len() + told.of("rejected").len()
    );
    println!(
        "{:>9} large orders were approved, {refunds} charges refunded, and {} locks released",
        reviewed.len(),
        warehouse.count("outbox.released")
    );

    let completed = ids(
        orders,
        "SELECT key::bigint FROM outbox.saga WHERE state = 'completed'",
    );
    let hopeless = r#"(lines @> '[{"sku": "piano"}]'
        OR card = 'declined' OR card IS NULL AND customer = 0) IS TRUE"#;
    let bought = "SELECT concat_ws(' ', id, ordinality - 1, value ->> 'sku'), value ->> 'quantity'
        FROM orders, jsonb_array_elements(lines) WITH ORDINALITY WHERE status = 'approved'";
    let shipped = "SELECT concat_ws(' ', order_id, line, sku),
        CASE WHEN shipped THEN quantity ELSE 0 END FROM reservations";
    let priced = "SELECT order_id, sum(cents * quantity)
        FROM reservations JOIN items USING (sku) GROUP BY 1";
    let gone = format!(
        "items i
         WHERE available + coalesce((SELECT sum(quantity) FROM reservations WHERE sku = i.sku), 0)
         <> CASE sku WHEN 'piano' THEN 0 ELSE {START} END"
    );
    let spent = format!(
        "wallets w WHERE cents + coalesce((SELECT sum(cents) FROM orders
         WHERE customer = w.customer AND card IS NULL), 0) <> sign(customer) * {START}"
    );
    let total = |from: &str| orders.count(from) + warehouse.count(from);
    rig.verdict(&[
        ("sagas have not ended", unfinished),
        ("runs approved no order", i64::from(approved.is_empty())),
        (
            "orders disagree with their sagas",
            count(&approved ^ &completed) + count(with("status = 'pending'")),
        ),
        (
            "requests were told a wrong result",
            count(&told.of("approved") - &approved) + count(&told.of("rejected") - &rejected),
        ),
        (
            "orders were approved that must be refused",
            count(&approved & &with(hopeless)),
        ),
        (
            "orders were refused that must not be",
            count(with(&format!(
                "note ~ 'refused: (out of|not enough|the provider)' AND NOT {hopeless}"
            ))),
        ),
        (
            "cancelled or rejected orders were approved",
            count(&approved & &(&told.of("cancelled") | &told.of("rejection"))),
        ),
        (
            "large orders had no approval",
            count(&reviewed - &(&told.of("approval") | &told.of("unanswered approval"))),
        ),
        (
            "reserved lines are wrong",
            mismatches((orders, bought), (warehouse, shipped)),
        ),
        (
            "prices are wrong",
            mismatches(
                (
                    orders,
                    "SELECT id, cents FROM orders WHERE status = 'approved'",
                ),
                (warehouse, priced),
            ),
        ),
        (
            "tracking numbers are wrong",
            count(&approved ^ &with("tracking = 't-' || id")),
        ),
        (
            "shelves have items missing or extra",
            warehouse.count(&gone),
        ),
        ("wallets have cents missing or extra", orders.count(&spent)),
        (
            "orders were charged twice",
            provider
                .count("(SELECT FROM payments WHERE paid GROUP BY order_id HAVING count(*) > 1) t"),
        ),
        (
            "charges disagree with their orders",
            mismatches(
                (
                    orders,
                    "SELECT id, cents FROM orders WHERE status = 'approved' AND card IS NOT NULL",
                ),
                (
                    provider,
                    "SELECT order_id, cents FROM payments WHERE paid AND NOT refunded",
                ),
            ),
        ),
        (
            "orders did not get one confirmation, with their request's id",
            mismatches(
                (orders, "SELECT id || ' request-' || id, 1 FROM orders"),
                (
                    orders,
                    "SELECT order_id || ' ' || request_id, count(*) FROM emails
                     WHERE subject = 'confirmation' GROUP BY 1",
                ),
            ),
        ),
        (
            "reminders were sent though withdrawn",
            orders.count("emails WHERE subject = 'reminder'"),
        ),
        (
            "customers have wrong loyalty points",
            mismatches(
                (orders, "SELECT customer, count(*) FROM orders GROUP BY 1"),
                (orders, "SELECT customer, points FROM loyalty"),
            ),
        ),
        ("locks are left", total("outbox.lock")),
        ("dead letters", total("outbox.dead_letter")),
    ])
}
