//! The shop's story.

use std::{sync::Barrier, thread};

use diesel::prelude::*;
use outbox_dev::{
    Sandbox,
    http::Webhook,
    process::{Process, free_port},
    servers::Servers,
    shop::Orders,
};
use outbox_lib::{AtVersion, Error};
use serde_json::json;
use shop::billing::{Balance, balances};

use super::story::story;

pub fn run(stay: bool) -> bool {
    println!("Starting PostgreSQL, RabbitMQ, and three services with a database and a relay each.");
    let servers = Servers::start();
    let orders = Sandbox::on(servers.addresses.clone(), "orders");
    let (stock, billing) = (orders.neighbour("stock"), orders.neighbour("billing"));
    let (webhook, shop) = (Webhook::start(), Orders::new("10s"));
    let _relays = [&orders, &stock, &billing].map(|service| {
        service.relay_with(&[
            ("OUTBOX_RETRY_BASE", "200ms"),
            ("OUTBOX_ALERT_URL", &webhook.url),
        ])
    });
    let participants = [
        stock.start("shop-stock", &[]),
        billing.start("shop-billing", &[]),
    ];
    participants
        .iter()
        .for_each(|process| process.wait_for_log("ready"));
    let _orchestrator = shop.start(&orders);
    let balance = || {
        billing
            .value("SELECT cents FROM balances WHERE customer = 1")
            .as_i64()
            .unwrap_or_default()
    };
    let available = |sku| {
        stock
            .value(&format!("SELECT available FROM items WHERE sku = '{sku}'"))
            .as_i64()
            .unwrap_or_default()
    };
    let (money, tea, pianos) = (balance(), available("tea"), available("piano"));

    println!("\n1. An order completes.");
    assert_eq!(shop.post(1, 1, "tea", 500), 202);
    shop.wait_for(1, "completed");
    println!("   {}", story(&orders, 1));
    assert_eq!((balance(), available("tea")), (money - 500, tea - 1));
    println!("   The customer has paid 500 cents, and one tea has left the shelf.");

    println!("\n2. An order is refused, and undone.");
    assert_eq!(shop.post(2, 1, "piano", 90_000), 202);
    let refused = shop.wait_for(2, "compensated");
    println!("   {}", story(&orders, 2));
    assert_eq!((balance(), available("piano")), (money - 500, pianos));
    println!(
        "   Why: {}. The money and the piano are back.",
        refused["why"].as_str().unwrap_or_default()
    );

    println!("\n3. Two writers read the same balance, and each adds 100 cents.");
    race(&billing);
    assert_eq!(balance(), money - 300);
    println!("   The balance is 200 cents higher: neither update was lost.");

    println!("\n4. The invoice printer jams, after the pivot, where there is no way back.");
    billing.run("UPDATE printers SET jammed = true");
    assert_eq!(shop.post(3, 1, "tea", 500), 202);
    shop.wait_for(3, "stuck");
    println!("   {}", story(&orders, 3));
    assert_eq!(orders.count_in_history("'sent again'"), 3);
    let letter = orders.client().get("outbox.dead");
    assert_eq!(letter.header_text("outbox-reason"), "saga_stuck");
    println!("   In outbox.dead: {}", letter.header_text("outbox-error"));
    println!(
        "   Alert: {}",
        webhook
            .wait_for("saga_stuck")
            .lines()
            .last()
            .unwrap_or_default()
    );
    billing.run("UPDATE printers SET jammed = false");
    let id = orders.cli_json(&["saga", "list"])[0]["id"]
        .as_str()
        .unwrap_or_default()
        .to_owned();
    println!("   Someone mends the printer, and runs: outbox-relay saga retry {id}");
    orders.cli(&["saga", "retry", &id]);
    shop.wait_for(3, "completed");
    assert_eq!(
        billing.column("SELECT invoices FROM charges ORDER BY order_id"),
        json!([1, 1])
    );
    assert_eq!(
        (balance(), &orders.cli_json(&["status"])["dead"]),
        (money - 800, &json!(0))
    );
    println!("   The order completes, charged once and invoiced once. Its dead letter is gone.");

    if stay {
        keep_trading(&orders, &billing, &shop);
    }
    println!("\nAll as expected. Try next:");
    println!("  ./dev demo --stay              the same, and then the web console");
    println!("  ./dev demo marketplace         async handlers on sqlx, beside diesel");
    println!("  examples/balance/src/main.rs   the smallest whole program");
    println!("  examples/shop/src/orders.rs    the saga that just ran");
    println!("  ./dev test, ./dev bench        the promises, and the speed");
    true
}

fn keep_trading(orders: &Sandbox, billing: &Sandbox, shop: &Orders) -> ! {
    let address = format!("127.0.0.1:{}", free_port());
    let console = Process::spawn(&mut orders.command(&["console", "--listen", &address]));
    console.wait_for_log("the console is at");
    println!(
        "\nAll as expected. The shop stays open until Ctrl-C. Now and then, its printer jams."
    );
    println!("  The console: http://{address}/?span=10+min");
    println!(
        "  The CLI:     DATABASE_URL={} target/debug/outbox-relay status",
        orders.database_url
    );
    let mut id = 100;
    loop {
        id += 1;
        billing.run(&format!("UPDATE printers SET jammed = {}", id % 120 < 5));
        shop.post(
            id,
            fastrand::i64(1..=100),
            if id % 9 == 0 { "piano" } else { "tea" },
            fastrand::i64(100..900),
        );
        if id % 50 == 5 {
            orders.run(&format!(
                "SELECT outbox.enqueue('order.exported', jsonb_build_object('order', {id}))"
            ));
        }
        thread::sleep(std::time::Duration::from_millis(fastrand::u64(200..1500)));
    }
}

fn race(billing: &Sandbox) {
    let both_have_read = Barrier::new(2);
    let writer = || {
        let conn = &mut billing.connect();
        let mut seen: Balance = balances::table.find(1).first(conn).expect("the balance");
        both_have_read.wait();
        let mut conflicts = 0;
        while let Err(error) = balances::table
            .find(1)
            .at_version(seen.version)
            .update::<Balance, _>(conn, balances::cents.eq(seen.cents + 100))
        {
            assert!(matches!(error, Error::Conflict { .. }), "{error}");
            println!("   The slower one is told: {error}.");
            seen = balances::table.find(1).first(conn).expect("the balance");
            conflicts += 1;
        }
        conflicts
    };
    let conflicts = thread::scope(|scope| {
        [scope.spawn(writer), scope.spawn(writer)].map(|writer| writer.join().expect("a writer"))
    });
    assert_eq!(conflicts.iter().sum::<i32>(), 1);
}
