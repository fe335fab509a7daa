//! The orchestrator, with stock and billing played by the programs in `examples/python`.

use outbox_dev::{
    Sandbox,
    process::{Folder, Process},
    python,
    shop::Orders,
};
use serde_json::json;

#[test]
fn python_takes_part_through_sql_and_through_amqp() {
    let (orders, shop, folder) = (
        Sandbox::new("orders"),
        Orders::new("1min"),
        Folder::create(),
    );
    let (stock, client) = (orders.neighbour("stock"), orders.client());
    let _relays = [orders.relay(), stock.relay()];
    client.listen("shipped", "order.shipped");
    let billing = Process::spawn(
        python::script("examples/python/billing_on_amqp.py")
            .env("AMQP_URL", &orders.amqp_url)
            .current_dir(folder.path()),
    );
    billing.wait_for_log("ready");
    let _orders = shop.start(&orders);

    // Stock is down for so long that its first command comes twice.
    assert_eq!(shop.post(1, 1, "tea", 500), 202);
    stock.wait_for_count("outbox.inbox", 1);
    orders.run("UPDATE outbox.saga_call SET deadline = now()");
    stock.wait_for_count("outbox.inbox", 2);
    let _stock = Process::spawn(
        python::script("examples/python/stock_in_sql.py").env("DATABASE_URL", &stock.database_url),
    );
    assert_eq!(shop.wait_for(1, "completed")["receipt"], "r-1");
    assert_eq!(client.get("shipped").json(), json!({"order": 1}));

    assert_eq!(
        [
            shop.post(2, 1, "piano", 500),
            shop.post(3, 1, "tea", 200_000)
        ],
        [202; 2]
    );
    assert_eq!(
        shop.wait_for(2, "compensated")["why"],
        "ship was refused: no courier takes a piano"
    );
    assert_eq!(
        shop.wait_for(3, "compensated")["why"],
        "charge was refused: over the limit"
    );
    assert_eq!(
        (
            stock.column("SELECT order_id FROM reservations"),
            stock.count("outbox.inbox")
        ),
        (json!([1]), 0)
    );
}
