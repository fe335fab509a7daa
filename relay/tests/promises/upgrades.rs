//! Upgrading a schema that is in use. The recorded format 9 stands in for release 0.1.0, since it
//! has that release's functions. `./dev soak upgrade` runs the real programs.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use diesel::{Connection, connection::SimpleConnection};
use outbox_core::schema;
use outbox_dev::{
    Sandbox,
    process::{Folder, Process, output},
    sandbox::{unique_name, with_login},
    servers::{Addresses, pgbouncer, postgres_program},
    wait_for, wait_until,
};
use outbox_lib::{Saga, Worker, saga::State};
use serde_json::json;

use crate::{
    Tick,
    formats::{carry_on, definitions, formats},
    record, recorded, start, ticking,
};

const STEP: &str = "saga:00000000-0000-0000-0000-000000000001";

fn at_version_9() -> Sandbox {
    let sandbox = Sandbox::empty(Addresses::shared(), "orders");
    sandbox
        .connect()
        .batch_execute(&fs::read_to_string(formats().join("9/database.sql")).unwrap())
        .unwrap();
    sandbox
}

pub fn with_no_work() -> Sandbox {
    let sandbox = at_version_9();
    sandbox.run(
        "TRUNCATE ticks, outbox.inbox, outbox.message, outbox.parked, outbox.dead_letter, \
         outbox.alert",
    );
    sandbox
}

fn version(sandbox: &Sandbox) -> usize {
    sandbox.schema_version()
}

/// As the relay of either version stores it.
fn deliver(sandbox: &Sandbox, sender: &str, id: &str, name: &str, key: &str, body: &str) {
    sandbox.run(&format!(
        "SELECT outbox.receive('{sender}', '{id}', '{name}', 'x', '', nullif('{key}', ''), NULL,
         NULL, NULL, '{body}')"
    ));
}

fn command_arrives(sandbox: &Sandbox, call: &str) {
    sandbox.run(&format!(
        r#"SELECT outbox.receive('other', NULL, 'c', '', '', NULL, NULL, '{{"outbox-saga-id": ""}}',
            '{{"correlation_id": "{STEP}:{call}", "reply_to": "q"}}', '{call}')"#
    ));
}

#[test]
fn the_released_migrations_make_the_recorded_format_and_sql_has_every_function() {
    let (sandbox, root) = (
        Sandbox::empty(Addresses::shared(), "orders"),
        formats().join("../../.."),
    );
    let script = schema::script(0, "orders").unwrap();
    let (released, _) = script
        .split_once("INSERT INTO outbox.migration (version) VALUES (10)")
        .unwrap();
    sandbox.run(&format!("{released} COMMIT"));
    assert!(definitions(&sandbox) == definitions(&at_version_9()));

    let files = fs::read_dir(root.join("sql"))
        .unwrap()
        .filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok());
    let sql = String::from_iter(files);
    let mut defined = Vec::from_iter(
        sql.split("FUNCTION @schema@.")
            .skip(1)
            .filter_map(|rest| rest.split('(').next()),
    );
    defined.push("installed_version");
    defined.sort();
    // Triggers name their functions too.
    defined.dedup();
    let present = "SELECT DISTINCT proname FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace
         ORDER BY 1";
    assert_eq!(Sandbox::new("orders").column(present), json!(defined));
}

#[test]
fn the_printed_script_and_several_processes_behind_a_pooler_reach_the_same_schema() {
    outbox_dev::needs_a_broker();
    let (fresh, folder) = (definitions(&Sandbox::new("orders")), Folder::create());
    let run_printed = |sandbox: &Sandbox| {
        let script = folder.write("script.sql", sandbox.cli(&["migrate", "--print-sql"]));
        output(
            postgres_program("psql")
                .args(["-Xq", "-v", "ON_ERROR_STOP=1", &sandbox.database_url, "-f"])
                .arg(script),
        );
    };
    let (new, scripted) = (
        Sandbox::empty(Addresses::shared(), "orders"),
        at_version_9(),
    );
    for sandbox in [&new, &scripted, &scripted] {
        run_printed(sandbox);
        assert!(definitions(sandbox) == fresh);
    }
    carry_on(
        &scripted,
        serde_json::from_str(&fs::read_to_string(formats().join("9/queue.json")).unwrap()).unwrap(),
    );

    let crowded = at_version_9();
    let pooler = pgbouncer(&crowded.database_url);
    let url = pooler
        .as_ref()
        .map_or(&crowded.database_url, |(_, url)| url);
    thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| crowded.cli(&["migrate", "--database-url", url]))))
    });
    assert!(definitions(&crowded) == fresh);

    let written = "SELECT string_agg(xmin::text, ' ' ORDER BY oid) FROM pg_proc
         WHERE pronamespace = 'outbox'::regnamespace";
    let before = crowded.value(written);
    crowded.cli(&["migrate"]);
    assert_eq!(
        crowded.value(written),
        before,
        "a schema that is up to date gets no DDL"
    );
}

#[test]
fn another_services_database_and_an_open_transaction_are_not_upgraded() {
    let sandbox = at_version_9();
    assert!(
        sandbox
            .cli_error(&["migrate", "--service", "billing"])
            .contains("belongs to the service")
    );
    let refusal = sandbox
        .connect()
        .transaction(|conn| outbox_lib::migrate(conn, None))
        .unwrap_err();
    assert!(refusal.to_string().contains("outside yours"));
    sandbox.connect().test_transaction(|conn| {
        outbox_lib::testing::Kit::new(conn, outbox_lib::testing::worker().event(record))?.run()
    });
    assert_eq!(version(&sandbox), 9);
}

#[test]
fn a_long_transaction_delays_the_migration_but_no_writer_and_an_interrupted_one_resumes() {
    let sandbox = with_no_work();
    let waits_for = |what: &str| {
        sandbox.wait_for_count(
            &format!("pg_stat_activity WHERE datname = current_database() AND {what}"),
            1,
        );
    };
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (conn, mut sent) = (&mut sandbox.connect(), 0);
            conn.batch_execute("SET lock_timeout = '2s'").unwrap();
            while !is_done.load(SeqCst) {
                sent += 1;
                let send = format!(
                    "SELECT outbox.enqueue('orders', '', 'outbox.commands', message_id => '{sent}')"
                );
                conn.batch_execute(&format!("{send}; {send}; SELECT pg_sleep(0.002)"))
                    .unwrap();
            }
            sent
        });
        let _stop = scopeguard::guard((), |()| is_done.store(true, SeqCst));
        let (mut backup, mut report) = (sandbox.connect(), sandbox.connect());
        backup
            .batch_execute("BEGIN; LOCK outbox.seen IN ACCESS SHARE MODE")
            .unwrap();
        report
            .batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            .unwrap();
        let migration = Process::spawn(&mut sandbox.command(&["migrate"]));
        waits_for("wait_event = 'PgSleep' AND application_name = 'outbox-relay'");
        assert_eq!(version(&sandbox), 9);
        backup.batch_execute("COMMIT").unwrap();

        // An index build waits for the report's snapshot. Ending it there leaves an invalid index.
        waits_for("wait_event = 'virtualxid' AND query LIKE '%CONCURRENTLY%'");
        sandbox.wait_for_count("pg_index WHERE NOT indisvalid", 1);
        migration.wait_for_log("waits for older transactions");
        drop(migration);
        sandbox.run(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
             WHERE datname = current_database() AND application_name = 'outbox-relay'",
        );
        assert_eq!(
            sandbox.value("SELECT max(coalesce(serves, version)) FROM outbox.migration"),
            9
        );
        report.batch_execute("COMMIT").unwrap();
        sandbox.cli(&["migrate"]);
        is_done.store(true, SeqCst);
        assert_eq!(writer.join().unwrap(), sandbox.count("outbox.inbox"));
    });
    assert!(definitions(&sandbox) == definitions(&Sandbox::new("orders")));
}

#[test]
fn an_index_that_another_process_is_just_finishing_is_not_dropped() {
    let sandbox = at_version_9();
    let script = sandbox.cli(&["migrate", "--print-sql"]);
    sandbox.run(&script[..script.find("\nCOMMIT;\n").unwrap() + "\nCOMMIT;\n".len()]);
    assert_eq!(version(&sandbox), 10);
    sandbox.run("CREATE UNIQUE INDEX seen_identity ON outbox.seen (sender, message_id, name)");
    let index = || sandbox.value("SELECT 'outbox.seen_identity'::regclass::oid");
    let built = index();

    // This is the last transaction of a concurrent build, which has let go of the table's lock
    // already.
    let mark = |valid| {
        format!(
            "UPDATE pg_index SET indisvalid = {valid} WHERE indexrelid = {}",
            built.as_str().unwrap()
        )
    };
    sandbox.run(&mark(false));
    let mut builder = sandbox.connect();
    builder
        .batch_execute(&format!("BEGIN; {}", mark(true)))
        .unwrap();
    thread::scope(|scope| {
        scope.spawn(|| sandbox.cli(&["migrate"]));
        sandbox.wait_for_count(
            "pg_stat_activity WHERE datname = current_database()
             AND wait_event IN ('PgSleep', 'transactionid')",
            1,
        );
        builder.batch_execute("COMMIT").unwrap();
    });
    assert_eq!(index(), built);
}

#[test]
fn old_workers_and_relays_are_fenced_out_at_no_cost_to_their_messages() {
    let sandbox = with_no_work();
    (1..=3).for_each(|n| deliver(&sandbox, "s", &n.to_string(), "tick", "", &n.to_string()));
    command_arrives(&sandbox, "a:do:0");
    sandbox.run(
        "CREATE TABLE held AS SELECT id, claim FROM outbox.claim('{tick,c}', 4);
         UPDATE outbox.inbox SET suspect = true",
    );
    sandbox.cli(&["migrate"]);

    let old_lease =
        "UPDATE outbox.lease SET fence = fence + 1 WHERE expires_at < clock_timestamp()";
    for refused in ["SELECT outbox.claim('{tick}')", old_lease] {
        assert!(
            sandbox.try_run(refused).unwrap_err().contains("upgrade it"),
            "{refused}"
        );
    }
    for call in [
        "begin(id, claim)",
        "complete(id, claim)",
        "refuse(id, claim, 'no')",
        "wait_for_lock(id, claim, 'r')",
    ] {
        assert!(
            sandbox
                .try_run(&format!("SELECT outbox.{call} FROM held"))
                .is_err(),
            "{call}"
        );
    }
    sandbox.run("SELECT outbox.fail(id, claim, 'outbox.begin does not exist') FROM held");

    // The service's other workers are upgraded hours before the one that has `c`.
    sandbox.run("UPDATE outbox.inbox SET run_at = now() - interval '2 hours'");
    let _worker = start(Worker::new(sandbox.pool()).event(record));
    sandbox.wait_for_count("ticks", 3);
    sandbox.run(
        "UPDATE outbox.inbox SET claim = NULL; UPDATE outbox.handler
         SET since = now() - interval '3 hours'",
    );
    sandbox.run("UPDATE outbox.handler SET seen_at = since WHERE name = 'c'");
    assert_eq!(sandbox.value("SELECT outbox.give_up_unhandled(10)"), 0);
    assert!(sandbox.cli(&["status"]).contains("no longer serves: c"));
    let costs = [
        "outbox.inbox WHERE attempts > 0",
        "outbox.message",
        "outbox.dead_letter",
    ]
    .map(|from| sandbox.count(from));
    assert_eq!(costs, [0; 3]);
}

#[test]
fn old_ids_match_any_name_old_rows_keep_their_keys_and_old_lines_keep_their_order() {
    let sandbox = with_no_work();
    for (sender, n) in [("a", "1"), ("b", "11"), ("a", "2"), ("b", "12")] {
        deliver(&sandbox, sender, n, "tick", "k", n);
    }
    deliver(&sandbox, "", "e1", "", "", "nameless");
    sandbox.run("SELECT outbox.fail(id, claim, 'e') FROM outbox.claim('{tick}')");
    sandbox.cli(&["migrate"]);
    deliver(&sandbox, "a", "1", "another name", "", "a duplicate");
    sandbox.run(
        r#"SELECT outbox.receive('/source', 'e1', 'n', '', '', NULL, NULL, NULL,
         '{"sender_is_source": true}', '')"#,
    );
    deliver(&sandbox, "a", "3", "tick", "k", "3");
    deliver(&sandbox, "b", "13", "tick", "k", "13");
    assert_eq!(
        sandbox.column("SELECT name FROM outbox.inbox WHERE name <> 'tick'"),
        json!(["x"])
    );

    let (keys, seen) = std::sync::mpsc::channel();
    let _worker = start(
        Worker::new(sandbox.pool()).event(move |conn, tick: Tick, context| {
            keys.send(context.idempotency_key().to_owned())?;
            record(conn, tick, context)
        }),
    );
    sandbox.wait_for_count("ticks", 3);
    sandbox.cli(&["dead", "replay", "--all", "--yes"]);
    sandbox.wait_for_count("ticks", 6);
    assert_eq!(recorded(&sandbox), json!([11, 12, 13, 1, 2, 3]));
    assert_eq!(
        Vec::from_iter(seen.try_iter()),
        ["b:11", "b:12", "b:tick:13", "a:1", "a:2", "a:tick:3"]
    );
}

#[test]
fn commands_that_were_waiting_deferred_or_undone_go_on() {
    let sandbox = with_no_work();
    let old_worker = |ending: &str| {
        sandbox.run(&format!(
            "SELECT outbox.{ending} FROM outbox.claim('{{c}}') WHERE outbox.begin(id, claim)"
        ));
    };
    for (call, ending) in [
        ("a:do:0", "defer"),
        ("b:do:0", "defer"),
        ("b:undo:0", "complete"),
    ] {
        command_arrives(&sandbox, call);
        old_worker(&format!("{ending}(id, claim)"));
    }
    command_arrives(&sandbox, "waiting:do:0");
    sandbox.run("DELETE FROM outbox.message");
    sandbox.cli(&["migrate"]);

    sandbox.run(&format!(
        "SELECT outbox.reply('{STEP}:a:do:0'), outbox.reply('{STEP}:b:do:0')"
    ));
    let handled = sandbox.column(
        "SELECT concat_ws(' ', substr(idempotency_key, 43), encode(payload, 'escape'))
         FROM outbox.claim('{c}', 9, protocol => 2)
         WHERE outbox.begin_handling(id, claim) ORDER BY 1",
    );
    assert_eq!(
        handled,
        json!(["b:undo-again:0 b:undo:0", "waiting:do:0 waiting:do:0"])
    );
    let replies = "SELECT routing_key || ' ' || substr(properties ->> 'correlation_id', 43)
         FROM outbox.message ORDER BY 1";
    assert_eq!(
        sandbox.column(replies),
        json!(["other a:do:0", "other b:do:0"])
    );
}

#[test]
fn events_that_no_worker_had_read_move_their_sagas_and_the_first_signal_still_wins() {
    let sandbox = with_no_work();
    let saga = Saga::<i64>::named("approval")
        .wait_for::<Tick>("tick")
        .on_reply(|n, tick| *n = tick.0)
        .finish();
    let too_early = sandbox.with_conn(|conn| saga.start(conn, "early", &0));
    assert!(matches!(too_early, Err(outbox_lib::Error::Schema(_))));
    // For this saga, a start is otherwise the same in both releases.
    sandbox.run("CREATE FUNCTION outbox.has_saga_trees() RETURNS boolean LANGUAGE sql RETURN true");
    ["signalled", "resolved", "replied", "done"]
        .iter()
        .for_each(|key| drop(sandbox.with_conn(|conn| saga.start(conn, key, &0)).unwrap()));
    sandbox.run(
        r#"SELECT outbox.signal('approval', 'signalled', 'tick', n::text::bytea)
         FROM generate_series(1, 9) n;
           UPDATE outbox.saga SET progress = '{"steps": ["done"], "ended": true}'
               WHERE key = 'done';
           SELECT outbox.post_to_saga(id,
               '{"news": "resolve", "call": {"step": 0, "undo": false, "generation": 0}}', NULL,
               '5')
           FROM outbox.saga WHERE key = 'resolved';
           SELECT outbox.tell_saga(format('saga:%s:tick:do:0', id), 'refused', NULL, 'no')
               FROM outbox.saga WHERE key = 'replied'"#,
    );
    let signal = |key: &str| {
        sandbox.value(&format!(
            "SELECT outbox.signal('approval', '{key}', 'tick', '2')"
        ))
    };
    let script = schema::script(9, "orders").unwrap();
    sandbox.run(&script[..script.find("\nCOMMIT;").unwrap() + 8]);
    assert_eq!((version(&sandbox), signal("signalled")), (10, json!("ok")));
    sandbox.cli(&["migrate"]);
    assert_eq!(
        [signal("signalled"), signal("done")],
        ["already signalled", "ok"]
    );
    let _worker = start(Worker::new(sandbox.pool()).saga(&saga));
    let ends = ["signalled", "resolved", "replied"].map(|key| {
        saga.wait(&sandbox.pool(), key, Duration::from_secs(60))
            .unwrap()
    });
    assert_eq!(
        ends.map(|end| (end.state, end.data)),
        [
            (State::Completed, 1),
            (State::Completed, 5),
            (State::Compensated, 0)
        ]
    );
}

#[test]
fn grants_ownership_and_protected_tables_survive() {
    let (sandbox, prefix) = (with_no_work(), unique_name());
    let [owner, service, sender] =
        ["owner", "service", "sender"].map(|role| format!("{prefix}_{role}"));
    sandbox.run(&format!(
        "CREATE ROLE {owner}; CREATE ROLE {service} LOGIN PASSWORD 'pw'; CREATE ROLE {sender};
         ALTER SCHEMA outbox OWNER TO {owner};
         DO $$ DECLARE object text; BEGIN
             FOR object IN SELECT 'TABLE outbox.' || tablename FROM pg_tables
                 WHERE schemaname = 'outbox'
                 UNION ALL SELECT 'TYPE ' || reltype::regtype FROM pg_class
                     WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'c'
                 UNION ALL SELECT 'FUNCTION ' || oid::regprocedure FROM pg_proc
                     WHERE pronamespace = 'outbox'::regnamespace
             LOOP EXECUTE format('ALTER %s OWNER TO {owner}', object); END LOOP;
         END $$;
         REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA outbox FROM PUBLIC;
         GRANT USAGE ON SCHEMA outbox TO {service}, {sender};
         GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA outbox TO {service}, {sender};
         REVOKE EXECUTE ON FUNCTION outbox.claim FROM {sender};
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA outbox, public TO {service};
         GRANT USAGE ON ALL SEQUENCES IN SCHEMA outbox, public TO {service};
         CREATE TABLE ours (id int PRIMARY KEY, version int NOT NULL);
             ALTER TABLE ours OWNER TO {owner};
         CREATE TABLE theirs (LIKE ours INCLUDING ALL);
             SELECT outbox.protect('ours'), outbox.protect('theirs')"
    ));
    sandbox.cli(&["migrate"]);
    let url = with_login(&sandbox.database_url, &service, "pw");
    {
        let pool = outbox_dev::sandbox::pool(&url, 3);
        let _worker = start(Worker::new(pool.clone()).event(record));
        for _ in 0..2 {
            outbox_lib::Message::outgoing(&Tick(1))
                .id("same")
                .to_service("orders")
                .enqueue(&mut pool.get().unwrap())
                .unwrap();
        }
        sandbox.wait_for_count("ticks", 1);
    }
    let doctor = sandbox
        .command(&["doctor", "--database-url", &url])
        .output()
        .unwrap()
        .stdout;
    assert!(
        String::from_utf8(doctor)
            .unwrap()
            .contains("may use every table, sequence and function")
    );
    let ours = "pg_proc WHERE pronamespace = 'outbox'::regnamespace";
    let strays = [
        format!("{ours} AND has_function_privilege('public', oid, 'EXECUTE')"),
        format!(
            "{ours} AND proname = 'claim' AND has_function_privilege('{sender}', oid, 'EXECUTE')"
        ),
        format!("{ours} AND proowner <> '{owner}'::regrole"),
        format!(
            "pg_class WHERE relnamespace = 'outbox'::regnamespace
             AND relowner <> '{owner}'::regrole"
        ),
    ]
    .map(|from| sandbox.count(&from));
    let guarded = sandbox.count("pg_trigger WHERE tgname = 'outbox_guard_truncate'");
    sandbox.run(&format!(
        "DROP OWNED BY {owner}, {service}, {sender} CASCADE; DROP ROLE {owner}, {service}, {sender}"
    ));
    assert_eq!((strays, guarded), ([0; 4], 2));
}

#[test]
fn a_running_worker_and_relay_stop_when_the_schema_no_longer_serves_them() {
    let sandbox = ticking();
    let worker = Worker::new(sandbox.pool()).event(record);
    let (health, running) = (worker.health(), worker.start().unwrap());
    let relays = [sandbox.relay(), sandbox.spawn_relay(&[])];
    relays[1].wait_for_log("standing by");
    sandbox.run(
        "INSERT INTO outbox.migration (version) SELECT max(version) + 1 FROM outbox.migration",
    );
    crate::suite::handlers::receive(&sandbox, "tick", 1..=1);

    for mut relay in relays {
        assert!(!wait_for("the relay to exit", || relay.exit_status()).success());
        assert!(
            relay.log().contains("upgrade this program"),
            "{}",
            relay.log()
        );
    }
    wait_until("the worker to stop", || {
        health.check() == Err(outbox_lib::Unhealthy::Outdated)
    });
    assert!(running.stop(Duration::from_secs(60)));
    assert_eq!(
        sandbox.count("outbox.inbox WHERE claim IS NULL AND attempts = 0"),
        1
    );
}
