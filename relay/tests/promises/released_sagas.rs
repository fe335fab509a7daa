//! Sagas that release 0.1.0 has begun, and its participants under today's sagas.

use std::{fs, time::Duration};

use diesel::{PgConnection, QueryResult, connection::SimpleConnection};
use outbox_dev::{Sandbox, wait_until};
use outbox_lib::{Failure, Saga, Worker, saga::State};
use serde_json::{Value, json};

use crate::{
    Tick,
    formats::formats,
    start,
    suite::{children::Pay, sagas::Do},
    upgrades::with_no_work,
};

const LIFETIME: Duration = Duration::from_secs(20 * 365 * 86_400);
const SLEEPS: i64 = 3;

fn note(conn: &mut PgConnection, data: &[i64], what: &str) -> QueryResult<()> {
    conn.batch_execute(&format!(
        "INSERT INTO effects (n, what) VALUES ({}, '{what}')",
        data[0]
    ))
}

/// Release 0.1.0 ran this very definition when it wrote `formats/9-sagas.sql`.
fn trip() -> Saga<Vec<i64>> {
    Saga::<Vec<i64>>::named("trip")
        .local("note", |conn, data| {
            Ok(note(conn, data, "note").map(|()| 1)?)
        })
        .on_reply(|data, reply| data.push(reply))
        .undo_local(|conn, data| Ok(note(conn, data, "undo note")?))
        .timeout(LIFETIME)
        .step("a", |_| Do("a".into()))
        .on_reply(|data, reply| data.push(reply))
        .undo(|_| Do("undo a".into()))
        .timeout(LIFETIME)
        .alongside("b", |_| Do("b".into()))
        .undo(|_| Do("undo b".into()))
        .timeout(LIFETIME)
        .sleep("nap", LIFETIME)
        .only_if(|data| data[0] == SLEEPS)
        .wait_for::<Tick>("tick")
        .on_reply(|data, tick| data.push(tick.0))
        .timeout(LIFETIME)
        .pivot("go", |_| Do("go".into()))
        .timeout(LIFETIME)
        .local("last", |conn, data| {
            note(conn, data, "last").map_err(|_| Failure::refused("the shop is closed"))
        })
        .on_completed(|conn, data| note(conn, data, "completed"))
        .on_compensated(|conn, data, _| note(conn, data, "compensated"))
}

#[test]
fn sagas_that_the_first_release_began_finish_from_every_state() {
    outbox_dev::needs_a_broker();
    let sandbox = with_no_work();
    sandbox.run(
        "TRUNCATE outbox.saga, outbox.saga_history, outbox.saga_call, outbox.barrier, outbox.lock",
    );
    sandbox
        .connect()
        .batch_execute(&fs::read_to_string(formats().join("9-sagas.sql")).unwrap())
        .unwrap();
    let client = sandbox.client();
    sandbox.cli(&["migrate"]);
    client.exchange("outbox.commands", lapin::ExchangeKind::Direct);
    client
        .queue("plain")
        .bind("plain", "outbox.commands", "plain");
    let _relay = sandbox.relay_with(&[("OUTBOX_KEEP_STEPS", "99years")]);
    let (saga, conn) = (trip(), &mut sandbox.connect());
    let _worker = start(Worker::new(sandbox.pool()).saga(&saga));
    sandbox.cli(&["saga", "retry", "--all", "--yes"]);
    sandbox.run("UPDATE outbox.saga_call SET deadline = now() WHERE step = 'nap'");
    for key in [
        "local step unread",
        "local reply unread",
        "running",
        "sleeping",
        "waiting",
    ] {
        saga.signal(conn, key, &Tick(9)).unwrap();
    }
    wait_until("all to end", || {
        client
            .try_get("plain")
            .inspect(|command| client.reply(command, "ok", "7"));
        sandbox.count("outbox.saga WHERE ended_at IS NULL") == 0
    });

    let mut end = |key: &str| {
        let saga = saga.get(conn, key).unwrap();
        let effects = sandbox.column(&format!(
            "SELECT what FROM effects WHERE n = {} ORDER BY seq",
            saga.data[0]
        ));
        (saga.state, saga.data[1..].to_vec(), effects)
    };
    let completed = (
        State::Completed,
        vec![1, 7, 9],
        json!(["note", "last", "completed"]),
    );
    for key in [
        "local step unread",
        "local reply unread",
        "running",
        "sleeping",
        "waiting",
        "signalled early",
        "stuck in a local step",
    ] {
        assert_eq!(end(key), completed, "{key}");
    }
    let undone = json!(["note", "undo note", "compensated"]);
    for key in ["compensating", "stuck in an undo"] {
        assert_eq!(
            end(key),
            (State::Compensated, vec![1, 7], undone.clone()),
            "{key}"
        );
    }
    // Its step and its undo race, so only the barrier knows whether there is something to undo.
    let (state, _, effects) = end("cancelled before its local step");
    assert!(
        state == State::Compensated && [undone, json!(["compensated"])].contains(&effects),
        "{effects}"
    );
}

/// Takes the outbox's messages, as a relay would.
fn take_sent(from: &Sandbox, count: i64) -> Vec<Value> {
    from.wait_for_count("outbox.message", count);
    let sent = from.column("SELECT m FROM outbox.message m ORDER BY payload, position");
    from.run("DELETE FROM outbox.message");
    serde_json::from_value(sent).unwrap()
}

fn deliver(to: &Sandbox, sender: &str, message: &Value) {
    to.run(&format!(
        "SELECT outbox.receive('{sender}', NULL, name, exchange, routing_key, NULL, content_type,
             headers,
             properties - 'saga_command', payload)
         FROM jsonb_populate_record(NULL::outbox.message, $json${message}$json$)"
    ));
}

#[test]
fn a_participant_of_the_first_release_keeps_its_barrier_and_frees_its_locks_under_a_childs_items() {
    let (orchestrator, old) = (Sandbox::new("bank"), with_no_work());
    old.run("DELETE FROM outbox.lock; CREATE TABLE effects (seq serial, what text)");
    let child = Saga::<i64>::named("payment").started_by(|Pay(n)| n, |n| *n);
    let child = child.for_each(
        "lines",
        |_| vec![0, 1, 2],
        |each| {
            each.choose("way", |by| {
                by.otherwise("only", |then| {
                    then.step("take", |_, n| Do(format!("{n}")))
                        .undo(|_, n| Do(format!("undo {n}")))
                })
            })
        },
    );
    let parent = Saga::<i64>::named("purchase")
        .child("pay", |n| Pay(*n))
        .finish();
    let _worker = start(Worker::new(orchestrator.pool()).saga(&parent).saga(&child));
    orchestrator
        .with_conn(|conn| parent.start(conn, 1, &0))
        .unwrap();

    // It refuses item 2, and takes a lock for each other command.
    let handle = |command: &Value| {
        deliver(&old, "bank", command);
        old.run(
            r#"DO $$ DECLARE m outbox.claimed; BEGIN
                FOR m IN SELECT * FROM outbox.claim('{do}') LOOP
                    CONTINUE WHEN NOT outbox.begin(m.id, m.claim);
                    IF m.payload = '"2"' THEN
                        PERFORM outbox.refuse(m.id, m.claim, 'sold out');
                    ELSE
                        INSERT INTO effects (what)
                        VALUES (convert_from(m.payload, 'UTF8')::json #>> '{}');
                        PERFORM outbox.take_lock('shelf'), outbox.complete(m.id, m.claim, '0');
                    END IF;
                END LOOP;
            END $$"#,
        );
    };
    let reply = |count| {
        take_sent(&old, count)
            .iter()
            .for_each(|reply| deliver(&orchestrator, "orders", reply))
    };
    let steps = take_sent(&orchestrator, 3);
    [0, 0, 2].iter().for_each(|item| handle(&steps[*item]));
    reply(3);
    let undos = take_sent(&orchestrator, 2);
    [&undos[0], &undos[1], &undos[0], &steps[1], &steps[0]]
        .into_iter()
        .for_each(handle);
    reply(5);
    assert_eq!(
        old.column("SELECT what FROM effects ORDER BY seq"),
        json!(["0", "undo 0"])
    );

    orchestrator.wait_for_count("outbox.saga WHERE state = 'compensated'", 2);
    orchestrator.wait_for_count("outbox.inbox", 0);
    assert_eq!(old.count("outbox.lock"), 1);
    let releases = orchestrator.count("outbox.message");
    take_sent(&orchestrator, releases)
        .iter()
        .for_each(|release| deliver(&old, "bank", release));
    assert_eq!(old.count("outbox.lock"), 0);
}
