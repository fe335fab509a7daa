//! What the soaks that place orders share.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use diesel::{RunQueryDsl, dsl::sql, sql_types::BigInt};
use outbox_dev::Sandbox;

use super::chaos::keep_at;

/// What each customer has, in cents, and how many there are of each item.
pub const START: i64 = 1_000_000;
const MOST_RUNNING: i64 = 300;
const POLL: Duration = Duration::from_millis(50);

/// Holds the clients back while many sagas are unfinished.
pub struct Throttle<'a> {
    running: AtomicI64,
    stop: &'a AtomicBool,
}

impl<'a> Throttle<'a> {
    pub fn new(stop: &'a AtomicBool) -> Self {
        Self {
            running: AtomicI64::new(0),
            stop,
        }
    }

    /// Counts the unfinished sagas until the stop.
    pub fn watch(&self, orders: &Sandbox) {
        let running =
            "(SELECT count(*) FROM outbox.saga WHERE state IN ('running', 'compensating'))";
        keep_at(
            &orders.database_url,
            || self.stop.load(SeqCst),
            |conn| {
                self.running.store(
                    diesel::select(sql::<BigInt>(running)).get_result(conn)?,
                    SeqCst,
                );
                thread::sleep(POLL);
                Ok(())
            },
        );
    }

    /// Returns whether to go on.
    pub fn wait_for_room(&self) -> bool {
        self.insist(|| self.running.load(SeqCst) < MOST_RUNNING);
        !self.stop.load(SeqCst)
    }

    /// Repeats a request until it is accepted, as a client with no answer would.
    pub fn insist(&self, is_accepted: impl Fn() -> bool) {
        while !is_accepted() && !self.stop.load(SeqCst) {
            thread::sleep(POLL);
        }
    }
}

/// A customer, an item and a price. Some ask for a piano, which is sold out, or cost too much.
pub fn random_order(random: &mut fastrand::Rng) -> (i64, &'static str, i64) {
    let customer = random.i64(1..=100);
    let sku = ["tea", "coffee", "tea", "coffee", "piano"][random.usize(..5)];
    let is_too_dear = random.u8(..20) == 0;
    let cents = if is_too_dear {
        2 * START
    } else {
        random.i64(1..200)
    };
    (customer, sku, cents)
}

pub fn ids(sandbox: &Sandbox, query: &str) -> BTreeSet<i64> {
    serde_json::from_value(sandbox.column(query)).expect("ids")
}

pub fn number(sandbox: &Sandbox, query: &str) -> i64 {
    sandbox.value(query).as_i64().unwrap_or_default()
}

pub fn print_endings(orders: &Sandbox) {
    let endings = "SELECT jsonb_object_agg(why, n) FROM (
        SELECT coalesce(substring(progress ->> 'undoing'
            FROM '[a-z_]+'), state) AS why, count(*) AS n
        FROM outbox.saga GROUP BY 1) t";
    println!(
        "{:>9} orders: {}",
        orders.count("outbox.saga"),
        orders.value(endings)
    );
}
