//! Orders across the shop's three services, while all of it is killed.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    thread,
};

use outbox_dev::{Sandbox, drivers::Driver, process::program, shop::Orders};

use super::{
    Args, StopOnDrop,
    chaos::{CRASHES, Rig},
    finish_sagas,
    orders::{START, Throttle, ids, number, print_endings, random_order},
};

pub fn run(args: &Args) -> bool {
    let mut rig = Rig::start(args, 1);
    let orders = rig.sandbox("orders", None);
    let [stock, billing] = ["stock", "billing"].map(|name| rig.sandbox(name, Some(&orders)));
    let shop = &Orders::new("3s");
    for service in [&stock, &billing, &orders] {
        rig.add_relays(service, &[("OUTBOX_RETRY_BASE", "100ms")]);
        let mut command = program(&format!("shop-{}", service.service));
        if args.driver == Driver::Sqlx {
            command = program("outbox-dev");
            command.args(["shop-on-sqlx", &service.service]);
        }
        command
            .env("SHOP_HTTP", &shop.address)
            .env("SHOP_STEP_TIMEOUT", &shop.timeout);
        rig.add_service(service, command).wait_for_log("ready");
    }

    let (placed, stop) = (&AtomicI64::new(0), &AtomicBool::new(false));
    let throttle = &Throttle::new(stop);
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        for client in 0..3 {
            let mut random = fastrand::Rng::with_seed(args.seed + client);
            scope.spawn(move || {
                while throttle.wait_for_room() {
                    let id = placed.fetch_add(1, SeqCst);
                    let (customer, sku, cents) = random_order(&mut random);
                    throttle.insist(|| shop.post(id, customer, sku, cents) == 202);
                }
            });
        }
        scope.spawn(|| throttle.watch(&orders));
        rig.strike(args, &CRASHES, || placed.load(SeqCst).unsigned_abs());
    });
    let unfinished = finish_sagas(&mut rig, &[&orders, &stock, &billing]);
    check(&rig, unfinished, [&orders, &stock, &billing])
}

fn check(rig: &Rig, unfinished: i64, [orders, stock, billing]: [&Sandbox; 3]) -> bool {
    let approved = ids(
        orders,
        "SELECT key::bigint FROM outbox.saga WHERE state = 'completed'",
    );
    let differing =
        |sandbox, query| ids(sandbox, query).symmetric_difference(&approved).count() as i64;
    print_endings(orders);
    let spent = number(
        orders,
        "SELECT sum(cents) FROM orders WHERE status = 'approved'",
    );
    rig.verdict(&[
        ("sagas have not ended", unfinished),
        ("runs approved no order", i64::from(approved.is_empty())),
        (
            "orders disagree with their sagas",
            differing(orders, "SELECT id FROM orders WHERE status <> 'rejected'"),
        ),
        (
            "orders were approved that must be refused",
            orders.count(&format!(
                "orders WHERE status = 'approved' AND (sku = 'piano' OR cents > {START})"
            )),
        ),
        (
            "orders were refused that must not be",
            orders.count(&format!(
                "orders WHERE note LIKE '%refused%' AND sku <> 'piano' AND cents < {START}"
            )),
        ),
        (
            "reservations are wrong",
            differing(stock, "SELECT order_id FROM reservations")
                + stock.count("reservations WHERE NOT shipped"),
        ),
        (
            "charges are wrong",
            differing(billing, "SELECT order_id FROM charges")
                + billing.count("charges WHERE invoices <> 1"),
        ),
        (
            "items are missing or extra",
            3 * START - number(stock, "SELECT sum(available) FROM items") - approved.len() as i64,
        ),
        (
            "cents are missing or extra in billing",
            100 * START - number(billing, "SELECT sum(cents) FROM balances") - spent,
        ),
        (
            "dead letters",
            [orders, stock, billing]
                .iter()
                .map(|service| service.count("outbox.dead_letter"))
                .sum(),
        ),
    ])
}
