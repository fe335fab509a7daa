//! The marketplace's story.

use outbox_dev::{
    Sandbox, marketplace::Marketplace, process::Process, servers::Servers, wait_until,
};

use super::story::story;

const START: i64 = 1_000_000;

pub fn run() -> bool {
    println!(
        "Starting PostgreSQL, RabbitMQ, two services with a relay each, and a payment provider."
    );
    let servers = Servers::start();
    let orders = Sandbox::empty(servers.addresses.clone(), "orders");
    let [warehouse, provider] = ["warehouse", "provider"].map(|name| orders.empty_neighbour(name));
    let market = Marketplace::new("10s");
    let start = |service: &Sandbox| {
        Process::spawn(
            market
                .command(&service.service)
                .env("DATABASE_URL", &service.database_url),
        )
    };
    let _programs = [&orders, &provider].map(start);
    let ready = || market.request("GET", "/readyz", "");
    let balance = || orders.value("SELECT cents FROM wallets WHERE customer = 1");

    println!("\n1. The orders service starts before its relay has made the schema.");
    wait_until("the service to listen", || ready().0 == 503);
    println!("   Its probe says: {}.", ready().1);
    let _relays = [&orders, &warehouse].map(Sandbox::relay);
    wait_until("the service to be ready", || ready().0 == 200);
    println!("   The relay starts, and the probe says: {}.", ready().1);

    println!("\n2. An order is cancelled while the warehouse is still down.");
    assert_eq!(market.place(1, 1, "tea", 500), 201);
    assert_eq!(market.request("DELETE", "/orders/1", "").0, 202);
    let _warehouse = start(&warehouse);
    assert_eq!(market.wait_for(1)["status"], "rejected");
    println!("   {}", story(&orders, 1));

    println!("\n3. An order is placed twice, and completes once.");
    assert_eq!([(); 2].map(|()| market.place(2, 1, "tea", 500)), [201, 200]);
    let order = market.wait_for(2);
    println!("   {}", story(&orders, 2));
    provider.wait_for_count("payments WHERE paid AND notices = 2", 1);
    assert_eq!(
        (balance(), &order["note"]),
        ((START - 500).into(), &"p-2".into())
    );
    println!("   The provider called its webhook twice. The order is now {order}.");
    let (status, why) = market.request("DELETE", "/orders/2", "");
    assert_eq!(status, 409);
    println!("   Cancelling it now gives {status}: {why}.");

    println!("\n4. Three orders are refused, each by another step, and undone.");
    for (id, sku, cents) in [(3, "piano", 500), (4, "tea", 2 * START), (5, "tea", 113)] {
        assert_eq!(market.place(id, 1, sku, cents), 201);
        let order = market.wait_for(id);
        assert_eq!(order["status"], "rejected");
        println!(
            "   {}\n     Why: {}.",
            story(&orders, id),
            order["note"].as_str().unwrap_or_default()
        );
    }
    assert_eq!(balance(), START - 500);
    assert_eq!(
        warehouse.value("SELECT available FROM items WHERE sku = 'tea'"),
        START - 1
    );
    println!("   The customer has paid 500 cents in all, and one tea has left the shelf.");

    println!("\nAll as expected. Read next: examples/marketplace/README.md");
    true
}
