//! Listeners, withdrawals, schedules, limits and context, and several services in one database.
//!
//! They are made of SQL, so these tests run on one driver. `suite/everyday.rs` makes each call on
//! every driver.

mod context;
mod limits;
mod listeners;
mod one_database;
mod schedules;
mod withdrawals;

use diesel::{PgConnection, connection::SimpleConnection};
use outbox_dev::Sandbox;
use outbox_lib::{Context, Failure, Message};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Placed(pub i64);

impl Message for Placed {
    const NAME: &str = "order.placed";
}

#[derive(Serialize, Deserialize)]
pub struct AnyOrderEvent(pub i64);

impl Message for AnyOrderEvent {
    const NAME: &str = "order.*";
}

/// A service with a table in which handlers note what they have got.
pub fn noting() -> Sandbox {
    let sandbox = Sandbox::new("orders");
    sandbox.run("CREATE TABLE notes (seq bigserial, who text, what text, n bigint, key text)");
    sandbox
}

pub fn note_of(n: i64, cx: &Context) -> String {
    format!(
        "INSERT INTO notes (who, what, n, key) VALUES ('{}', '{}', {n}, '{}')",
        cx.listener().unwrap_or("handler"),
        cx.name(),
        cx.idempotency_key()
    )
}

fn note(conn: &mut PgConnection, Placed(n): Placed, cx: &Context) -> Result<(), Failure> {
    Ok(conn.batch_execute(&note_of(n, cx))?)
}

/// How many notes came after one with a higher number, of the same handler and key.
fn out_of_order(sandbox: &Sandbox, keys: i64) -> i64 {
    sandbox.count(&format!(
        "(SELECT n <= lag(n) OVER (PARTITION BY who, n % {keys} ORDER BY seq) AS is_late FROM notes) t
         WHERE is_late"
    ))
}

/// Stores events as the relay's intake would, spread over so many keys.
fn deliver(sandbox: &Sandbox, name: &str, numbers: std::ops::RangeInclusive<i64>, keys: i64) {
    sandbox.run(&format!(
        "SELECT outbox.receive_all(ARRAY(
            SELECT ('shop', n, '{name}', 'outbox.events', '{name}', n % nullif({keys}, 0), NULL,
                NULL, NULL, n::text::bytea)::outbox.delivery
            FROM generate_series({}, {}) n), NULL, NULL)",
        numbers.start(),
        numbers.end()
    ));
}

fn start_error(worker: outbox_lib::Worker) -> String {
    worker.start().expect_err("a mistake").to_string()
}
