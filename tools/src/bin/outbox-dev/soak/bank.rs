//! Many transfers at once between few accounts, in both directions, while all of it is killed.

use std::{
    collections::HashSet,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use bank::{Account, Transfer, accounts, transfer};
use diesel::{dsl::sql, prelude::*, sql_types::BigInt};
use outbox_dev::process::program;
use outbox_lib::{Error, Lockable};

use super::{
    Args, StopOnDrop,
    chaos::{CRASHES, Rig, keep_at},
    finish_sagas,
};

const ACCOUNTS: i64 = 4;
const MOST_RUNNING: i64 = 4;

/// Notes every negative balance, however brief.
const WITNESS: &str = "
    CREATE TABLE negatives (cents bigint);
    CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO negatives VALUES (NEW.cents); RETURN NULL; END';
    CREATE TRIGGER witness AFTER UPDATE ON accounts FOR EACH ROW WHEN (NEW.cents < 0) EXECUTE
        FUNCTION witness()";

pub fn run(args: &Args) -> bool {
    let mut rig = Rig::start(args, 1);
    let east = rig.sandbox("east", None);
    let west = rig.sandbox("west", Some(&east));
    for service in [&east, &west] {
        rig.add_relays(service, &[("OUTBOX_RETRY_BASE", "100ms")]);
        for _ in 0..2 {
            let mut command = program("bank");
            command.arg(&service.service);
            rig.add_service(service, command).wait_for_log("ready");
        }
        service.run(WITNESS);
    }
    let (made, turned_away, stop, seen) = (
        &AtomicI64::new(0),
        &AtomicI64::new(0),
        &AtomicBool::new(false),
        &Mutex::new(HashSet::new()),
    );
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        for (seed, (service, saga)) in (args.seed..).zip([
            (&east, transfer::<true, false>()),
            (&west, transfer::<false, true>()),
        ]) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut readers_random = random.fork();
            scope.spawn(move || {
                keep_at(
                    &service.database_url,
                    || stop.load(SeqCst),
                    |conn| {
                        let running = sql::<BigInt>(
                            "(SELECT count(*) FROM outbox.saga
                             WHERE state IN ('running', 'compensating'))",
                        );
                        for _ in diesel::select(running).get_result(conn)?..MOST_RUNNING {
                            let (id, from, to) = (
                                made.fetch_add(1, SeqCst) + 1,
                                random.i64(1..=ACCOUNTS),
                                random.i64(1..=ACCOUNTS),
                            );
                            saga.start(
                                conn,
                                id,
                                &Transfer {
                                    id,
                                    from,
                                    to,
                                    cents: random.i64(1..700),
                                    suspicious: random.u8(..4) == 0,
                                },
                            )?;
                        }
                        thread::sleep(Duration::from_millis(5));
                        Ok(())
                    },
                );
            });
            scope.spawn(move || {
                keep_at(
                    &service.database_url,
                    || stop.load(SeqCst),
                    |conn| {
                        match accounts::table
                            .find(readers_random.i64(1..=ACCOUNTS))
                            .read_checked::<Account>(conn)
                        {
                            Err(Error::Locked { .. }) => _ = turned_away.fetch_add(1, SeqCst),
                            read => _ = seen.lock().expect("the reads").insert(read?.last_transfer),
                        }
                        thread::sleep(Duration::from_millis(1));
                        Ok(())
                    },
                );
            });
        }
        rig.strike(args, &CRASHES, || made.load(SeqCst).unsigned_abs());
    });
    let unfinished = finish_sagas(&mut rig, &[&east, &west]);

    let total = |query: &str| {
        [&east, &west]
            .iter()
            .map(|service| service.value(query).as_i64().unwrap_or_default())
            .sum::<i64>()
    };
    let count = |from: &str| total(&format!("SELECT count(*) FROM {from}"));
    let seen = Vec::from_iter(seen.lock().expect("the reads").iter().copied());
    println!(
        "{:>9} transfers: {} completed",
        count("outbox.saga"),
        count("outbox.saga WHERE state = 'completed'")
    );
    println!(
        "{:>9} gave up waiting for a lock, which is how deadlocks end",
        count("outbox.saga WHERE progress::text LIKE '%for a lock%'")
    );
    println!(
        "{:>9} transfers were seen by checked reads, and {} reads were turned away",
        seen.len(),
        turned_away.load(SeqCst)
    );
    rig.verdict(&[
        ("sagas have not ended", unfinished),
        (
            "cents are missing or extra",
            2 * ACCOUNTS * 1000 - total("SELECT sum(cents) FROM accounts"),
        ),
        ("balances were negative", count("negatives")),
        (
            "checked reads saw what was later undone",
            count(&format!(
                "outbox.saga WHERE state <> 'completed'
                 AND key::bigint = ANY (ARRAY{seen:?}::bigint[])"
            )),
        ),
        ("locks are left", count("outbox.lock")),
        ("dead letters", count("outbox.dead_letter")),
    ])
}
