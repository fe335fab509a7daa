//! The orchestrator, with stock and billing played by a plain AMQP client.

use outbox_dev::{Sandbox, shop::Orders};
use serde_json::json;

#[test]
fn plain_clients_can_play_stock_and_billing() {
    let (sandbox, shop) = (Sandbox::new("orders"), Orders::new("1min"));
    let (_relay, _orders, client) = (sandbox.relay(), shop.start(&sandbox), sandbox.client());
    for service in ["stock", "billing"] {
        client
            .queue(service)
            .bind(service, "outbox.commands", service);
    }
    let play = |order: i64, script: &[(&str, &str, &str)]| {
        for (name, outcome, body) in script {
            let command = client.get(name.split('.').next().unwrap());
            assert_eq!(
                (command.name(), &command.json()["order"]),
                (*name, &json!(order))
            );
            client.reply(&command, outcome, body);
        }
    };
    let charged = [
        ("stock.reserve", "ok", "null"),
        ("billing.charge", "ok", r#"{"receipt": "r-1"}"#),
    ];

    assert_eq!(
        [
            shop.post(1, 1, "tea", 500),
            shop.post(1, 1, "tea", 500),
            shop.post(1, 1, "tea", 9),
            shop.post(3, 1, "tea", -1)
        ],
        [202, 202, 409, 422]
    );
    assert_eq!([shop.get(1).0, shop.get(3).0], [202, 404]);
    play(1, &charged);
    play(
        1,
        &[
            ("stock.ship", "ok", "null"),
            ("billing.invoice", "ok", "null"),
        ],
    );
    assert_eq!(shop.wait_for(1, "completed")["receipt"], "r-1");

    assert_eq!(shop.post(2, 1, "tea", 500), 202);
    play(2, &charged);
    play(
        2,
        &[
            ("stock.ship", "refused", ""),
            ("billing.refund", "ok", "null"),
            ("stock.release", "ok", "null"),
        ],
    );
    shop.wait_for(2, "compensated");
    assert_eq!(
        (
            shop.get(2).0,
            sandbox.column("SELECT status FROM orders ORDER BY id")
        ),
        (200, json!(["approved", "rejected"]))
    );
}
