use outbox_dev::{
    Sandbox,
    process::{output, program},
};

#[test]
fn the_owner_of_the_exchange_gets_the_exact_bytes() {
    let sandbox = Sandbox::new("cashier");
    let client = sandbox.client();
    client
        .exchange("payments", lapin::ExchangeKind::Topic)
        .queue("ledger")
        .bind("ledger", "payments", "payment.*");
    let _relay = sandbox.relay_with(&[("OUTBOX_PUBLISH_ONLY", "true")]);
    output(program("protobuf-example").env("DATABASE_URL", &sandbox.database_url));
    let message = client.get("ledger");
    assert_eq!(
        (&message.0.data[..], message.name()),
        (&b"\x08\x07\x12\x03EUR"[..], "payments.v1.PaymentSettled")
    );
    assert_eq!(
        message
            .0
            .properties
            .content_type()
            .as_ref()
            .unwrap()
            .as_str(),
        "application/x-protobuf"
    );
}
