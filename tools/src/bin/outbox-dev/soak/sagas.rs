//! Orders across the shop's three services, and payouts through a provider, while all of it is killed.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use diesel::{RunQueryDsl, dsl::sql, sql_types::BigInt};
use outbox_dev::{
    Sandbox, http,
    process::{free_port, program},
    shop::Orders,
};
use serde_json::json;

use super::{
    Args, StopOnDrop,
    chaos::{CRASHES, Fault, Rig, keep_at},
    finish_sagas, verdict,
};

const START: i64 = 1_000_000;
const MOST_RUNNING: i64 = 300;

pub fn run(args: &Args) -> bool {
    let mut rig = Rig::start(args, 1);
    let orders = rig.sandbox("orders", None);
    let [stock, billing, payout, provider] =
        ["stock", "billing", "payout", "provider"].map(|name| rig.sandbox(name, Some(&orders)));
    [&orders, &stock, &billing, &payout]
        .iter()
        .for_each(|service| rig.add_relays(service, &[("OUTBOX_RETRY_BASE", "100ms")]));
    let shop = Orders::new("3s");
    let [payout_http, provider_http] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let command = |name| {
        let mut command = program(name);
        command.envs([
            ("SHOP_HTTP", &shop.address),
            ("SHOP_STEP_TIMEOUT", &shop.timeout),
            ("PAYOUT_STEP_TIMEOUT", &shop.timeout),
        ]);
        command
            .envs([("PAYOUT_HTTP", &payout_http), ("PROVIDER_HTTP", &provider_http)])
            .env("DATABASE_URL", &provider.database_url);
        command
    };
    for (service, name) in
        [(&stock, "shop-stock"), (&billing, "shop-billing"), (&orders, "shop-orders"), (&payout, "payout")]
    {
        rig.add_service(service, command(name)).wait_for_log("ready");
    }
    rig.add("provider", command("payout-provider"));

    let (placed, transfers, running, stop) =
        (&AtomicI64::new(0), &AtomicI64::new(0), &AtomicI64::new(0), &AtomicBool::new(false));
    // A request is repeated until it is accepted, as a client with no answer would.
    let insist = |accepted: &dyn Fn() -> bool| {
        while !accepted() && !stop.load(SeqCst) {
            thread::sleep(Duration::from_millis(50));
        }
    };
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        for client in 0..4 {
            let (shop, payout_http, mut random) = (&shop, &payout_http, fastrand::Rng::with_seed(args.seed + client));
            scope.spawn(move || {
                while !stop.load(SeqCst) {
                    let (customer, cents) =
                        (random.i64(1..=100), if random.u8(..20) == 0 { 2 * START } else { random.i64(1..200) });
                    if client == 0 {
                        let body = json!({"id": transfers.fetch_add(1, SeqCst), "account": customer, "cents": cents})
                            .to_string();
                        let url = format!("http://{payout_http}/transfers");
                        insist(&|| {
                            http::request("POST", &url, &body)
                                .is_ok_and(|(status, _)| [200, 202, 402].contains(&status))
                        });
                    } else {
                        insist(&|| running.load(SeqCst) < MOST_RUNNING);
                        let (id, sku) = (
                            placed.fetch_add(1, SeqCst),
                            ["tea", "coffee", "tea", "coffee", "piano"][random.usize(..5)],
                        );
                        insist(&|| shop.post(id, customer, sku, cents) == 202);
                    }
                }
            });
        }
        scope.spawn(|| {
            keep_at(
                &orders.database_url,
                || stop.load(SeqCst),
                |conn| {
                    let count =
                        sql::<BigInt>("(SELECT count(*) FROM outbox.saga WHERE state IN ('running', 'compensating'))");
                    running.store(diesel::select(count).get_result(conn)?, SeqCst);
                    thread::sleep(Duration::from_millis(50));
                    Ok(())
                },
            );
        });
        let own: [Fault; 2] =
            [("kill the provider", &|rig| rig.kill("provider")), ("stall the provider", &|rig| rig.pause("provider"))];
        rig.strike(args, &[&CRASHES[..], &own].concat(), || placed.load(SeqCst).unsigned_abs());
    });
    let unfinished = finish_sagas(&mut rig, &[&orders, &stock, &billing, &payout]);
    check(unfinished, [&orders, &stock, &billing, &payout, &provider])
}

fn check(unfinished: i64, [orders, stock, billing, payout, provider]: [&Sandbox; 5]) -> bool {
    let ids = |sandbox: &Sandbox, query: &str| -> std::collections::BTreeSet<i64> {
        serde_json::from_value(sandbox.column(query)).expect("ids")
    };
    let number = |sandbox: &Sandbox, query: &str| sandbox.value(query).as_i64().unwrap_or_default();
    let completed = "SELECT key::bigint FROM outbox.saga WHERE state = 'completed'";
    let approved = ids(orders, completed);
    let differing = |sandbox, query| ids(sandbox, query).symmetric_difference(&approved).count() as i64;
    for (name, service) in [("orders", orders), ("transfers", payout)] {
        let endings = "SELECT jsonb_object_agg(why, n) FROM (
            SELECT coalesce(substring(progress ->> 'undoing' FROM '[a-z_]+'), state) AS why, count(*) AS n FROM outbox.saga GROUP BY 1) t";
        println!("{:>9} {name}: {}", service.count("outbox.saga"), service.value(endings));
    }
    let spent = number(orders, "SELECT sum(cents) FROM orders WHERE status = 'approved'");
    let paid = number(provider, "SELECT sum(cents) FROM payments WHERE paid");
    verdict(&[
        ("sagas have not ended", unfinished),
        ("orders disagree with their sagas", differing(orders, "SELECT id FROM orders WHERE status <> 'rejected'")),
        (
            "orders were approved that must be refused",
            orders.count(&format!("orders WHERE status = 'approved' AND (sku = 'piano' OR cents > {START})")),
        ),
        (
            "orders were refused that must not be",
            orders.count(&format!("orders WHERE note LIKE '%refused%' AND sku <> 'piano' AND cents < {START}")),
        ),
        (
            "reservations are wrong",
            differing(stock, "SELECT order_id FROM reservations") + stock.count("reservations WHERE NOT shipped"),
        ),
        (
            "charges are wrong",
            differing(billing, "SELECT order_id FROM charges") + billing.count("charges WHERE invoices <> 1"),
        ),
        (
            "items are missing or extra",
            3 * START - number(stock, "SELECT sum(available) FROM items") - approved.len() as i64,
        ),
        (
            "cents are missing or extra in billing",
            100 * START - number(billing, "SELECT sum(cents) FROM balances") - spent,
        ),
        ("transfers were paid twice", provider.count("(SELECT FROM payments GROUP BY transfer HAVING count(*) > 1) t")),
        (
            "transfers disagree with the provider",
            ids(payout, completed)
                .symmetric_difference(&ids(provider, "SELECT transfer FROM payments WHERE paid"))
                .count() as i64,
        ),
        (
            "cents are missing or extra in payouts",
            100 * START - number(payout, "SELECT sum(cents) FROM accounts") - paid,
        ),
        (
            "dead letters",
            [orders, stock, billing, payout].iter().map(|service| service.count("outbox.dead_letter")).sum(),
        ),
    ])
}
