//! What the writer's own transaction pays.

use std::time::{Duration, Instant};

use diesel::{connection::SimpleConnection, prelude::*};
use outbox_lib::prelude::*;

use super::{
    Bench,
    report::{Report, Series},
};

diesel::table! { users { id -> BigInt, balance -> BigInt, version -> BigInt } }
versioned!(users::table, users::version);

type User = (i64, i64, i64);

const USERS: &str = "CREATE TABLE users (id bigint PRIMARY KEY, balance bigint NOT NULL, version bigint NOT NULL);
    INSERT INTO users SELECT generate_series(0, 9999), 0, 0";

pub fn versioned_update(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("bank");
    sandbox.run(USERS);
    let conn = &mut sandbox.connect();
    // Waiting for the disk would hide any difference.
    conn.batch_execute("SET synchronous_commit = off").expect("a setting");
    let mut versions = vec![0; 10_000];
    let mut rate = |update: &dyn Fn(&mut PgConnection, i64, i64) -> User| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(100) {
            let id = count % versions.len();
            versions[id] = update(conn, id as i64, versions[id]).2;
            count += 1;
        }
        count as f64 / start.elapsed().as_secs_f64()
    };
    let add = users::balance.eq(users::balance + 1);
    let pairs = Vec::from_iter((0..15 * bench.rounds).map(|_| {
        let by_hand = rate(&|conn, id, version| {
            let row = users::table.find(id).filter(users::version.eq(version));
            diesel::update(row).set((add, users::version.eq(users::version + 1))).get_result(conn).expect("an update")
        });
        (
            by_hand,
            rate(&|conn, id, version| users::table.find(id).at_version(version).update(conn, add).expect("an update")),
        )
    }));
    Series::from_iter(pairs.iter().map(|pair| pair.0)).show("UPDATE … WHERE version = $1, by hand", "/s");
    Series::from_iter(pairs.iter().map(|pair| pair.1)).show("the versioned update", "/s");
    report.at_least(
        "versioned update, × by hand",
        Series::from_iter(pairs.iter().map(|(by_hand, ours)| ours / by_hand)).median(),
        0.95,
    );
}
