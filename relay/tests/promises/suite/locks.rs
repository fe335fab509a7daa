//! P8: nobody reads or changes what another saga has locked and may still undo.

use std::time::Duration;

use outbox_dev::{Sandbox, client::Client, http::Webhook, process::Process, wait_for};
use outbox_dev::{
    drivers::{Conn, HooksOnAny, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{
    Error, Saga,
    prelude::*,
    saga::{State, Why},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::accounts::{self, ACCOUNTS};
use crate::{Working, start, suite::sagas::Do};

on_each_driver!(
    in_turn:
    others_are_told_which_saga_and_steps_wait_their_turn_in_order,
    a_wait_ends_as_refused_before_the_pivot_and_as_failed_after_it,
    a_lock_taken_at_the_start_lasts_to_the_end_and_the_hook_passes_through_it,
);

/// Locks an account of the service `bank`, twice.
#[derive(Serialize, Deserialize)]
struct Hold(i64);

impl Message for Hold {
    const NAME: &str = "hold";
}

impl Command for Hold {
    const SERVICE: &str = "bank";
    type Reply = ();
}

struct Two {
    _workers: [Working; 2],
    _relays: [Process; 2],
    client: Client,
    webhook: Webhook,
    orders: Sandbox,
    bank: Sandbox,
}

/// Locks an account, and then waits for a plain participant.
fn holding(wait: Duration) -> Saga<i64> {
    Saga::<i64>::named("holding")
        .step("hold", |id| Hold(*id))
        .lock_wait(wait)
        .pivot("go", |_| Do("go".into()))
        .finish()
}

fn late_holding() -> Saga<i64> {
    let saga = Saga::<i64>::named("late").pivot("first", |_| Hold(2));
    saga.then("hold", |id| Hold(*id))
        .lock_wait(Duration::from_millis(20))
        .retries(0)
        .finish()
}

impl Two {
    fn new(saga: &Saga<i64>) -> Self {
        outbox_dev::needs_a_broker();
        let (orders, webhook) = (Sandbox::new("orders"), Webhook::start());
        let bank = orders.neighbour("bank");
        [&orders, &bank]
            .iter()
            .for_each(|service| service.run(ACCOUNTS));
        let relays = [
            orders.relay(),
            bank.relay_with(&[
                ("OUTBOX_ALERT_URL", &webhook.url),
                ("OUTBOX_MAX_ATTEMPTS", "1"),
            ]),
        ];
        let client = orders.client();
        client
            .queue("plain")
            .bind("plain", "outbox.commands", "plain");
        let hold = bank.worker().command(|conn, Hold(id), _| {
            accounts::lock(conn, id)?;
            accounts::lock(conn, id)?;
            Ok(())
        });
        Self {
            _workers: [
                start(orders.worker().saga(saga).saga(&late_holding())),
                start(hold),
            ],
            _relays: relays,
            client,
            webhook,
            orders,
            bank,
        }
    }

    fn start(&self, saga: &Saga<i64>, key: i64) -> String {
        saga.start_on(&mut self.orders.conn(), key, &1).unwrap()
    }
}

fn others_are_told_which_saga_and_steps_wait_their_turn_in_order() {
    let saga = holding(Duration::from_secs(600));
    let two = Two::new(&saga);
    let mut ids = vec![two.start(&saga, 0)];
    let mut go = two.client.get("plain");
    let conn = &mut two.bank.conn();
    let is_locked = |error| {
        matches!(error, Error::Locked { saga, saga_id, resource }
        if saga == "holding" && saga_id == ids[0] && resource == "public.accounts[1]")
    };
    assert!(is_locked(accounts::read_checked(conn, 1).unwrap_err()));
    assert!(is_locked(accounts::set_cents(conn, 1, 2, 1).unwrap_err()));
    assert!(is_locked(conn.run("DELETE FROM accounts").unwrap_err()));
    assert!(
        matches!(accounts::delete(conn, 1, 0), Err(Error::Conflict { .. })),
        "locking raised the version"
    );
    assert_eq!(accounts::read_checked(conn, 2).unwrap(), (2, 0, 0));

    for key in 1..5 {
        ids.push(two.start(&saga, key));
        two.bank.wait_for_count(
            "outbox.inbox WHERE waits_for IS NOT NULL AND attempts = 0",
            key,
        );
    }
    let listed = two.bank.cli_json(&["lock", "list"]);
    assert_eq!(
        (&listed[0]["saga_id"], &listed[0]["waiters"][3]["saga_id"]),
        (&json!(ids[0]), &json!(ids[4]))
    );
    for id in &ids[1..] {
        two.client.reply(&go, "ok", "");
        go = two.client.get("plain");
        assert_eq!(&go.header_text("outbox-saga-id"), id);
    }
    two.client.reply(&go, "refused", "");
    two.bank.wait_for_count("outbox.lock", 0);
    assert_eq!(
        two.client.depth("plain"),
        0,
        "a service that holds no lock gets no release"
    );
}

fn a_wait_ends_as_refused_before_the_pivot_and_as_failed_after_it() {
    let saga = holding(Duration::from_millis(20));
    let two = Two::new(&saga);
    two.start(&saga, 0);
    two.client.get("plain");
    two.start(&saga, 1);
    two.start(&late_holding(), 2);
    let (pool, long) = (two.orders.any_pool(), Duration::from_secs(60));
    assert_eq!(
        saga.wait_on(&pool, 1, long).unwrap().why,
        Some(Why::Refused {
            step: "hold".into(),
            reason: "it waited too long for a lock".into()
        })
    );
    assert_eq!(
        late_holding().wait_on(&pool, 2, long).unwrap().state,
        State::Stuck
    );
    assert_eq!(two.orders.count_in_history("'failed'"), 1);
    assert_eq!(
        two.bank.count("outbox.lock"),
        2,
        "a stuck saga keeps its locks"
    );

    two.bank
        .run("UPDATE outbox.lock SET since = now() - interval '1 hour'");
    two.webhook.wait_for("old_lock");
    assert!(
        two.bank
            .cli_error(&["lock", "break", "public.accounts[1]"])
            .contains("--yes")
    );
    two.bank
        .cli(&["lock", "break", "public.accounts[1]", "--yes"]);
    late_holding().retry_on(&mut two.orders.conn(), 2).unwrap();
    two.bank.wait_for_count("outbox.lock", 0);
}

fn a_lock_taken_at_the_start_lasts_to_the_end_and_the_hook_passes_through_it() {
    let pay = |conn: &mut Conn, id: &i64| {
        conn.run(&format!("UPDATE accounts SET cents = 5 WHERE id = {id}"))
    };
    let saga = Saga::<i64>::named("local")
        .pivot("go", |_| Do("go".into()))
        .on_completed_any(pay);
    let two = Two::new(&saga);
    let conn = &mut two.orders.conn();
    assert!(
        matches!(conn.lock("report"), Err(Error::Invalid(_))),
        "no saga"
    );
    let mut older = two.orders.conn();
    older
        .run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        .unwrap();
    let start = |conn: &mut Conn, key| {
        saga.start_with_on(conn, key, &1, |conn| {
            conn.lock("report")?;
            // Starting another saga on the way does not change whose the locks are.
            Saga::<i64>::named("child")
                .sleep("nap", Duration::from_secs(600))
                .start_on(conn, key, &0)?;
            assert_eq!(accounts::lock(conn, 1)?, (1, 0, 1));
            assert!(matches!(
                conn.transaction(|conn| accounts::delete(conn, 1, 1)),
                Err(Error::Invalid(_))
            ));
            Ok::<_, Error>(())
        })
    };
    start(conn, 1).unwrap();
    assert_eq!(
        two.orders
            .column("SELECT DISTINCT saga_name FROM outbox.lock"),
        json!(["local"])
    );
    assert!(matches!(start(conn, 2), Err(Error::Locked { resource, .. }) if resource == "report"));
    let repeat =
        conn.transaction(|conn| start(conn, 1).and_then(|_| accounts::read_checked(conn, 1)));
    assert!(
        matches!(repeat, Err(Error::Locked { .. })),
        "a repeated start is no way through the lock"
    );
    assert!(
        older
            .run("UPDATE accounts SET cents = 9")
            .unwrap_err()
            .is_conflict()
    );
    two.client.reply(&two.client.get("plain"), "ok", "");
    assert_eq!(
        wait_for("the lock to go", || accounts::read_checked(conn, 1).ok()).1,
        5
    );
    assert_eq!(two.orders.count("outbox.lock"), 0);
}

outbox_dev::on_each_transport!(
    a_release_stops_late_steps_and_frees_what_a_running_one_locked_meanwhile
);

fn a_release_stops_late_steps_and_frees_what_a_running_one_locked_meanwhile() {
    let (bank, saga) = (Sandbox::new("bank"), "00000000-0000-0000-0000-000000000001");
    let arrive = |step: &str| {
        bank.run(&format!(
            "SELECT outbox.receive('orders', NULL, 'c', '', '', NULL, NULL,
             '{{\"outbox-saga-id\": \"\"}}',
                '{{\"correlation_id\": \"saga:{saga}:{step}:do:0\", \"reply_to\": \"q\"}}', '')"
        ));
    };
    arrive("running");
    let mut slow = bank.conn();
    slow.run(
        "BEGIN; SELECT outbox.take_lock('r'), outbox.complete(id, claim)
         FROM outbox.claim('{c}', protocol => 2) WHERE outbox.begin_handling(id, claim)",
    )
    .unwrap();
    bank.run(&format!(
        "SELECT outbox.receive('orders', NULL, 'outbox.release', '', '', NULL, NULL,
         '{{\"outbox-saga-id\": \"{saga}\"}}', NULL, '')"
    ));
    slow.run("COMMIT").unwrap();
    arrive("late");
    assert_eq!(
        bank.value(
            "SELECT outbox.begin_handling(id, claim) FROM outbox.claim('{c}', protocol => 2)"
        ),
        false
    );
    assert_eq!(bank.count("outbox.lock"), 1);
    let _relay = bank.relay();
    bank.wait_for_count("outbox.lock", 0);
}

#[test]
fn a_table_must_be_protected_to_be_locked_and_fit_to_be_protected() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE TABLE bare (id int PRIMARY KEY, version int);
         CREATE TABLE keyless (version int NOT NULL); INSERT INTO bare VALUES (1, 0)",
    );
    for (sql, words) in [
        (
            "SELECT outbox.lock_row(b) FROM bare b",
            "outbox.protect('bare')",
        ),
        ("SELECT outbox.protect('bare')", "NOT NULL column version"),
        ("SELECT outbox.protect('keyless')", "no primary key"),
    ] {
        assert!(sandbox.try_run(sql).unwrap_err().contains(words), "{sql}");
    }
}

#[test]
fn a_rows_lock_holds_across_partitions_and_time_zones() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE TABLE slots (at timestamptz PRIMARY KEY,
         version int NOT NULL) PARTITION BY RANGE (at);
         CREATE TABLE all_slots PARTITION OF slots DEFAULT;
             INSERT INTO slots VALUES ('2030-01-01', 0); SELECT outbox.protect('slots');
         SELECT outbox.act_for(gen_random_uuid(), 'do'); SELECT outbox.lock_row(s) FROM slots s",
    );
    assert!(
        sandbox
            .try_run("SET LOCAL timezone = 'Asia/Tokyo'; UPDATE all_slots SET version = 5")
            .unwrap_err()
            .contains("is locked")
    );
}
