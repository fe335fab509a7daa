//! Publishes protobuf to the exchange `payments`, which other programs own. Its relay needs nothing
//! of ours on the broker: run it with `OUTBOX_PUBLISH_ONLY=true`.

use diesel::prelude::*;
use outbox_lib::{BoxError, Outgoing};
use prost::Message;

/// `message PaymentSettled { int64 id = 1; string currency = 2; }`
#[derive(Message)]
struct PaymentSettled {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    currency: String,
}

fn main() -> Result<(), BoxError> {
    let conn = &mut PgConnection::establish(&std::env::var("DATABASE_URL")?)?;
    let event = PaymentSettled {
        id: 7,
        currency: "EUR".into(),
    };
    conn.transaction(|conn| {
        // The service's own writes go here.
        Outgoing::new("payment.settled", event.encode_to_vec())
            .exchange("payments")
            .content_type("application/x-protobuf")
            .property("type", "payments.v1.PaymentSettled")
            .ordered_by(event.id)
            .enqueue(conn)
    })?;
    Ok(())
}
