//! What the writer's own transaction pays.

use std::time::{Duration, Instant};

use diesel::{connection::SimpleConnection, prelude::*};
use outbox_dev::{
    process::{Folder, output},
    servers::postgres_program,
};
use outbox_lib::prelude::*;

use super::{
    Bench,
    report::{Report, Series},
};

diesel::table! { users { id -> BigInt, balance -> BigInt, version -> BigInt } }
versioned!(users::table, users::version);

type User = (i64, i64, i64);

const USERS: &str =
    "CREATE TABLE users (id bigint PRIMARY KEY, balance bigint NOT NULL, version bigint NOT NULL);
    INSERT INTO users SELECT generate_series(0, 9999), 0, 0";

pub fn versioned_update(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("bank");
    sandbox.run(USERS);
    let conn = &mut sandbox.connect();
    // Waiting for the disk would hide any difference.
    conn.batch_execute("SET synchronous_commit = off")
        .expect("a setting");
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
            diesel::update(row)
                .set((add, users::version.eq(users::version + 1)))
                .get_result(conn)
                .expect("an update")
        });
        (
            by_hand,
            rate(&|conn, id, version| {
                users::table
                    .find(id)
                    .at_version(version)
                    .update(conn, add)
                    .expect("an update")
            }),
        )
    }));
    Series::from_iter(pairs.iter().map(|pair| pair.0))
        .show("UPDATE … WHERE version = $1, by hand", "/s");
    Series::from_iter(pairs.iter().map(|pair| pair.1)).show("the versioned update", "/s");
    report.at_least(
        "versioned update, × by hand",
        Series::from_iter(pairs.iter().map(|(by_hand, ours)| ours / by_hand)).median(),
        0.95,
    );
}

const PLAIN_OUTBOX: &str = "CREATE TABLE plain_outbox (
    id bigserial PRIMARY KEY, routing_key text NOT NULL, ordering_key text,
        payload bytea NOT NULL, created_at timestamptz NOT NULL DEFAULT now())";
const CLIENTS: i64 = 32;

diesel::table! {
    plain_outbox { id -> BigInt, routing_key -> Text, ordering_key -> Text, payload -> Binary }
}

/// One update and one message in each transaction, against a plain `INSERT` in the message's place.
pub fn transaction(bench: &Bench, report: &mut Report) {
    let sandbox = bench.sandbox("bank");
    sandbox.run(&format!("{USERS}; {PLAIN_OUTBOX}"));
    let mut connections = Vec::from_iter((0..CLIENTS).map(|_| sandbox.connect()));
    let mut in_rust = |ours: bool| {
        let start = Instant::now();
        let client = |conn: &mut PgConnection| {
            let mut count = 0.0;
            while start.elapsed() < Duration::from_secs(1) {
                let id = fastrand::i64(0..10_000);
                let write = |conn: &mut PgConnection| {
                    diesel::update(users::table.find(id))
                        .set((
                            users::balance.eq(users::balance + 1),
                            users::version.eq(users::version + 1),
                        ))
                        .execute(conn)?;
                    if ours {
                        return outbox_lib::Outgoing::new("balance.changed", [b' '; 256])
                            .ordered_by(id)
                            .enqueue(conn)
                            .map(drop);
                    }
                    let row = (
                        plain_outbox::routing_key.eq("balance.changed"),
                        plain_outbox::ordering_key.eq(id.to_string()),
                        plain_outbox::payload.eq(&[b' '; 256][..]),
                    );
                    Ok(diesel::insert_into(plain_outbox::table)
                        .values(row)
                        .execute(conn)
                        .map(drop)?)
                };
                conn.transaction(write).expect("a commit");
                count += 1.0;
            }
            count
        };
        let total: f64 = std::thread::scope(|scope| {
            let clients = Vec::from_iter(
                connections
                    .iter_mut()
                    .map(|conn| scope.spawn(|| client(conn))),
            );
            clients
                .into_iter()
                .map(|client| client.join().expect("a client"))
                .sum()
        });
        total / start.elapsed().as_secs_f64()
    };
    let folder = Folder::create();
    let mut in_sql = |ours: bool| {
        let body = format!("'\\x{}'::bytea", "20".repeat(256));
        let message = if ours {
            format!("SELECT outbox.enqueue('balance.changed', {body}, ordering_key => :id)")
        } else {
            format!(
                "INSERT INTO plain_outbox (routing_key, ordering_key, payload)
                 VALUES ('balance.changed', :id, {body})"
            )
        };
        let script = format!(
            "\\set id random(0, 9999)\nBEGIN;\nUPDATE users SET balance = balance + 1, version = \
             version + 1 WHERE id = :id;\n{message};\nCOMMIT;\n"
        );
        let options = [
            "--no-vacuum",
            "--protocol=prepared",
            "--time=2",
            &format!("--client={CLIENTS}"),
            "--file",
        ];
        let printed = output(
            postgres_program("pgbench")
                .args(options)
                .arg(folder.write("script", script))
                .arg(&sandbox.database_url),
        );
        printed
            .split("tps = ")
            .nth(1)
            .and_then(|rest| rest.split(' ').next()?.parse().ok())
            .expect("pgbench's rate")
    };
    for (language, rate) in [
        ("Rust", &mut in_rust as &mut dyn FnMut(bool) -> f64),
        ("SQL", &mut in_sql),
    ] {
        let pairs = Vec::from_iter((0..2 * bench.rounds).map(|_| (rate(false), rate(true))));
        Series::from_iter(pairs.iter().map(|pair| pair.0))
            .show(&format!("{language}, with a plain INSERT"), "/s");
        Series::from_iter(pairs.iter().map(|pair| pair.1))
            .show(&format!("{language}, with enqueue"), "/s");
        report.at_least(
            &format!("the writer in {language}, × a plain INSERT"),
            Series::from_iter(pairs.iter().map(|(plain, ours)| ours / plain)).median(),
            0.9,
        );
    }
}
