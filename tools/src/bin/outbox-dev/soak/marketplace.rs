//! The marketplace's orders, and its payments through a provider, while all of it is killed.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    thread,
};

use outbox_dev::{Sandbox, marketplace::Marketplace};

use super::{
    Args, StopOnDrop,
    chaos::{CRASHES, Fault, Rig},
    finish_sagas,
    orders::{START, Throttle, ids, number, print_endings, random_order},
};

pub fn run(args: &Args) -> bool {
    let mut rig = Rig::start(args, 1);
    let orders = rig.sandbox("orders", None);
    let [warehouse, provider] =
        ["warehouse", "provider"].map(|name| rig.sandbox(name, Some(&orders)));
    let market = &Marketplace::new("3s");
    for service in [&orders, &warehouse] {
        rig.add_relays(service, &[("OUTBOX_RETRY_BASE", "100ms")]);
        rig.add_service(service, market.command(&service.service))
            .wait_for_log("ready");
    }
    let mut command = market.command("provider");
    command.env("DATABASE_URL", rig.service_url(&provider));
    rig.add("provider", command);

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
                    throttle
                        .insist(|| [200, 201].contains(&market.place(id, customer, sku, cents)));
                    if random.u8(..10) == 0 {
                        market.request(
                            "DELETE",
                            &format!("/orders/{}", random.i64(id - 20..=id)),
                            "",
                        );
                    }
                }
            });
        }
        scope.spawn(|| throttle.watch(&orders));
        let own: [Fault; 2] = [
            ("kill the provider", &|rig| rig.kill("provider")),
            ("stall the provider", &|rig| rig.pause("provider")),
        ];
        rig.strike(args, &[&CRASHES[..], &own].concat(), || {
            placed.load(SeqCst).unsigned_abs()
        });
    });
    let unfinished = finish_sagas(&mut rig, &[&orders, &warehouse]);
    check(&rig, unfinished, [&orders, &warehouse, &provider])
}

fn check(rig: &Rig, unfinished: i64, [orders, warehouse, provider]: [&Sandbox; 3]) -> bool {
    let approved = ids(
        orders,
        "SELECT key::bigint FROM outbox.saga WHERE state = 'completed'",
    );
    let differing =
        |sandbox, query| ids(sandbox, query).symmetric_difference(&approved).count() as i64;
    print_endings(orders);
    let paid = number(provider, "SELECT sum(cents) FROM payments WHERE paid");
    let hopeless = format!("(sku = 'piano' OR cents > {START} OR cents % 100 = 13)");
    rig.verdict(&[
        ("sagas have not ended", unfinished),
        ("runs approved no order", i64::from(approved.is_empty())),
        (
            "orders disagree with their sagas",
            differing(orders, "SELECT id FROM orders WHERE status <> 'rejected'"),
        ),
        (
            "orders were approved that must be refused",
            orders.count(&format!("orders WHERE status = 'approved' AND {hopeless}")),
        ),
        (
            "orders were refused that must not be",
            orders.count(&format!(
                "orders WHERE note LIKE '%refused%' AND NOT {hopeless}"
            )),
        ),
        (
            "reservations are wrong",
            differing(warehouse, "SELECT order_id FROM reservations")
                + warehouse.count("reservations WHERE NOT shipped"),
        ),
        (
            "tracking numbers are wrong",
            differing(orders, "SELECT id FROM orders WHERE tracking = 't-' || id"),
        ),
        (
            "items are missing or extra",
            2 * START
                - number(warehouse, "SELECT sum(available) FROM items")
                - approved.len() as i64,
        ),
        (
            "orders were paid twice",
            provider.count("(SELECT FROM payments GROUP BY order_id HAVING count(*) > 1) t"),
        ),
        (
            "orders disagree with the provider",
            differing(provider, "SELECT order_id FROM payments WHERE paid"),
        ),
        (
            "cents are missing or extra",
            100 * START - number(orders, "SELECT sum(cents) FROM wallets") - paid,
        ),
        (
            "dead letters",
            orders.count("outbox.dead_letter") + warehouse.count("outbox.dead_letter"),
        ),
    ])
}
