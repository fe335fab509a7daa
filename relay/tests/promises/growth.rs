//! P10: cost does not grow with the backlog or the history, and no table grows for ever.

use diesel::connection::SimpleConnection;
use outbox_dev::{Sandbox, wait_until};
use outbox_lib::Worker;

use crate::{record, start, ticking};

/// Rows and index entries that the statement read in our tables.
fn rows_read(sandbox: &Sandbox, statement: &str) -> i64 {
    let read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
         WHERE relnamespace = 'outbox'::regnamespace";
    sandbox.run("BEGIN");
    let before = sandbox.value(read).as_i64().unwrap();
    sandbox.run(statement);
    let after = sandbox.value(read).as_i64().unwrap();
    sandbox.run("ROLLBACK");
    after - before
}

#[test]
fn plans_made_while_the_tables_were_empty_stay_cheap_when_they_are_full() {
    let sandbox = Sandbox::new("orders");
    let saga = "'00000000-0000-0000-0000-000000000001'";
    let id = saga.replace('\'', "\"");
    let call = "saga:00000000-0000-0000-0000-000000000001:s:do:0";
    let statements = [
        "SELECT count(*) FROM outbox.read_page('{-infinity,2020-01-01}', '{10000,0}', '{10,10}',
         9999, pg_current_snapshot(), now())",
        "SELECT count(*) FROM outbox.read_page('{-infinity,2020-01-01}', '{10000,0}', '{10,10}',
         9999, pg_current_snapshot(), now(), skip_keys => '{k}')",
        "SELECT outbox.put_off_parked(0, '{109000}', '{2020-01-01}', 'e')",
        "SELECT outbox.oldest_in_inbox(), outbox.link_lines(0, 0)",
        "SELECT count(*) FROM outbox.read_parked('{}', 10, 9999)",
        "SELECT outbox.remove_sent(0, '{-infinity}', '{9000}', '{2020-01-01}')",
        "SELECT outbox.park(0, '{-infinity}', '{9000}', '{2020-01-01}')",
        "SELECT outbox.remove_parked(0, '{109000}', '{2020-01-01}')",
        "SELECT outbox.fail_parked(0, '{109000}', '{2020-01-01}', '{nacked}', '{e}')",
        "SELECT outbox.receive('s', 'new', 'n', '', '', 'k9000', NULL, NULL, NULL, '')",
        "SELECT outbox.heartbeat('{n}'), outbox.count_inbox(0, 10)",
        "SELECT outbox.renew(ARRAY[id], ARRAY[claim]), outbox.complete(id, claim)
         FROM outbox.claim('{n}', 5, protocol => 2)",
        "SELECT outbox.fail(id, claim, 'e', max_attempts => 1)
         FROM outbox.claim('{n}', 5, protocol => 2)",
        &format!(
            r#"SELECT outbox.save_moves('{{"sends": [{{"saga": {id}, "step": "s", "call": "{call}", "seconds": 1, "sends_left": 1, "name": "c", "headers": {{}}}}]}}', '{{""}}');
             SELECT outbox.complete(id, claim) FROM outbox.claim('{{c}}', protocol => 2)
                 WHERE outbox.begin_handling(id, claim)"#
        ),
        &format!(
            "SELECT outbox.lock_saga({saga}), outbox.lock_free_sagas(ARRAY[{saga}::uuid]),
             outbox.last_move({saga}), outbox.take_deadline({saga}, 's', now()),
             outbox.sent_late('{{{call}}}', '{{1}}')"
        ),
        &format!(
            r#"SELECT outbox.save_moves('{{"sagas": [{{"id": {id}, "state": "completed", "progress": {{}}}}], "closed": [{{"saga": {id}, "step": "s"}}], "ended": [{{"saga": {id}, "kept_steps": []}}], "releases": [{{"saga": {id}, "step": "s"}}]}}', '{{}}'),
             outbox.forget_saga({saga})"#
        ),
        &format!(
            r#"SELECT outbox.receive('s', NULL, 'r', '', '', NULL, NULL, NULL,
             '{{"correlation_id": "{call}"}}', '')"#
        ),
        "SELECT outbox.remove_all_from_inbox(array_agg(id), array_agg(claim))
         FROM outbox.claim('{n}', 5, protocol => 2)",
        "SELECT outbox.next_read_at(pg_current_snapshot(), '-infinity', 9223372036854775807)",
        "SELECT outbox.start_saga(gen_random_uuid(), 'p', 1, '', '{}', '9000', NULL, '{}', '',
         '{}', '{}', '{}'), outbox.signal('p', '9000', 's', '')",
        &format!(
            "SELECT outbox.mark_stuck({saga}, 's', 1, 'e'), outbox.clear_stuck({saga}, 'running')"
        ),
        "SELECT count(*) FROM outbox.find_saga('p', '9000')",
        &format!(
            "SELECT outbox.read_items({saga}, 's', 0, 20), outbox.history({saga}),
             outbox.release({saga}), outbox.answer_parent('{call}', true, 'ok', ''),
             outbox.wait_call({saga}, 's', NULL, '1 day', '{{\"s\": \"s\"}}', NULL)"
        ),
        &format!(
            r#"SELECT outbox.save_moves('{{
                 "items": [{{"saga": {id}, "step": "s", "number": 0}}],
                 "verdicts": [{{"saga": {id}, "step": "other", "name": "v"}}],
                 "local_steps": [{{"call": "{call}", "name": "l"}}]}}', '{{}}');
             SELECT outbox.begin_local_step(id, claim), outbox.note_local_failure(id, claim, '1 day')
             FROM outbox.claim('{{l}}', protocol => 2)"#
        ),
        &format!(
            r#"SELECT outbox.save_moves('{{"sends": [{{"saga": {id}, "step": "s", "call": "{call}", "seconds": 9, "sends_left": 1, "name": "c", "headers": {{}}}}]}}', '{{""}}');
             SELECT outbox.complete_own_calls(outbox.begin_calls(ARRAY[id], ARRAY[claim]), ARRAY[claim], '{{""}}')
             FROM outbox.claim('{{c}}', protocol => 2)"#
        ),
        "SELECT outbox.followers(ARRAY[id], 'n', 5), outbox.doubt_follower(id + 1, 'e')
         FROM outbox.claim('{n}', protocol => 2)",
        &format!(
            "SELECT outbox.save_if_unchanged(s.id, updated_at, 'running', 's', '{{}}', '', 's', 'ok',
                 NULL, NULL, 's', NULL, '{{}}', c.id, claim, '{call}', 'l', NULL, '1 day')
             FROM outbox.read_saga({saga}) s, outbox.claim('{{n}}', protocol => 2) c"
        ),
        "SELECT count(*) FROM outbox.due_calls(10)",
        "SELECT outbox.prune('1 day', '1 day', '1 day', 10), outbox.give_up_unhandled(10)",
    ];
    let fill = |from: i32, to: i32| {
        sandbox.run(&format!(
            "CREATE TEMP TABLE n AS SELECT n, lpad(to_hex(n), 32, '0')::uuid AS id
             FROM generate_series({from}, {to}) n;
             INSERT INTO outbox.message (created_at, exchange, routing_key, ordering_key,
                 payload) SELECT '2020-01-01', '', '', 'k' || n, '' FROM n;
             INSERT INTO outbox.parked (due, position, xact, created_at, mandatory, message_id,
                 exchange, routing_key, ordering_key, payload, turn, retry_at)
             SELECT '-infinity', 100000 + n, '1', '2020-01-01', true, n, '', '', 'p' || n, '', n,
                 now() FROM n;
             INSERT INTO outbox.blocked_key SELECT 'p' || n FROM n;
             INSERT INTO outbox.inbox (run_at, sender, message_id, name, exchange, routing_key,
                 ordering_key, payload)
             SELECT now(), '', n, 'n', '', '', 'k' || n, '' FROM n;
             INSERT INTO outbox.seen (sender, message_id, name) SELECT 's', n, 'n' FROM n;
             INSERT INTO outbox.barrier (step, direction, state) SELECT n, 'do', 'ok' FROM n;
             INSERT INTO outbox.saga (id, version, name, key, state, progress, input, data)
                 SELECT id, 1, 'p', n, 'running', '{{}}', '', '' FROM n;
             INSERT INTO outbox.saga_history (saga_id, event) SELECT id, '' FROM n;
             INSERT INTO outbox.saga_item SELECT id, 0, 's' FROM n;
             INSERT INTO outbox.saga_signal SELECT id, now(), false, '{{}}', 's', '', '' FROM n;
             INSERT INTO outbox.held_release SELECT id, id, '2020-01-01', 's' FROM n;
             INSERT INTO outbox.saga_call (saga_id, step, deadline) SELECT id, 's', now() FROM n;
             INSERT INTO outbox.dead_letter (origin, attempts, reason, error, message_id, name,
                 exchange, routing_key, payload, saga_id)
             SELECT 'saga', 1, '', '', '', '', '', '', '', id FROM n;
             DROP TABLE n"
        ));
    };
    let tables = sandbox.value(
        "SELECT string_agg('outbox.' || tablename, ',') FROM pg_tables WHERE schemaname = 'outbox'",
    );
    for table in tables.as_str().unwrap().split(',') {
        sandbox.run(&format!(
            "ALTER TABLE {table} SET (autovacuum_enabled = false)"
        ));
    }
    sandbox.run(&format!("VACUUM ANALYZE {}", tables.as_str().unwrap()));
    fill(1, 1);
    (0..7).for_each(|_| {
        statements
            .iter()
            .for_each(|statement| _ = rows_read(&sandbox, statement))
    });
    fill(2, 20_000);
    let costly = Vec::from_iter(
        statements
            .iter()
            .map(|statement| (rows_read(&sandbox, statement), statement))
            .filter(|(rows, _)| *rows > 500),
    );
    assert!(costly.is_empty(), "{costly:#?}");
}

#[test]
fn reading_on_does_not_wade_through_rows_that_an_old_snapshot_keeps() {
    let sandbox = Sandbox::new("orders");
    sandbox.run(
        "INSERT INTO outbox.message (exchange, routing_key, payload) SELECT '', '', ''
         FROM generate_series(1, 20000)",
    );
    sandbox.run(
        "SELECT outbox.receive('', NULL, 'n', '', '', NULL, NULL, NULL, NULL, '')
             FROM generate_series(1, 2000)",
    );
    let mut report = sandbox.connect();
    report
        .batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        .unwrap();
    sandbox.run(
        "DELETE FROM outbox.message; DELETE FROM outbox.inbox; SELECT outbox.heartbeat('{n}')",
    );
    assert!(
        rows_read(
            &sandbox,
            "SELECT count(*) FROM outbox.claim('{n}', alone => false, since => now(),
             protocol => 2)"
        ) < 50
    );
    assert!(
        rows_read(
            &sandbox,
            "SELECT count(*) FROM outbox.read_page('{-infinity,2020-01-01}', '{20000,0}',
             '{10,10}', 9999, pg_current_snapshot(), now())"
        ) < 50
    );
}

#[test]
#[ignore = "part of --long"]
fn a_busy_keys_backlog_is_passed_over_once_and_not_on_every_read() {
    outbox_dev::needs_a_broker();
    for due in ["'-infinity'", "now()"] {
        let sandbox = Sandbox::new("orders");
        let client = sandbox.client();
        client.queue("q").queue("late");
        let mut slow = sandbox.connect();
        slow.batch_execute(&format!(
            "BEGIN; INSERT INTO outbox.message (due, exchange, routing_key, payload)
             VALUES ({due}, '', 'late', 'late')"
        ))
        .unwrap();
        sandbox.run(&format!(
            "INSERT INTO outbox.message (due, exchange, routing_key, ordering_key, payload)
             SELECT {due}, '', 'q', 'busy', '' FROM generate_series(1, 50000)"
        ));
        let mut relay = sandbox.relay();
        // Each message of one key waits for the broker's disk, so only a stall may fail this.
        for hundreds in 1..=20 {
            wait_until("more to arrive", || client.depth("q") > hundreds * 100);
        }
        slow.batch_execute("COMMIT").unwrap();
        assert_eq!(client.get("late").text(), "late");
        assert!(client.depth("q") < 50_000);
        relay.stop();
        // A session reports its counts as it ends.
        sandbox.wait_for_count(
            "pg_stat_activity WHERE datname = current_database()
             AND application_name LIKE 'outbox-relay%'",
            0,
        );
        let read = sandbox
            .value("SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'message'");
        assert!(
            (50_000..500_000).contains(&read.as_i64().unwrap()),
            "{read} index entries were read"
        );
    }
}

outbox_dev::on_each_transport!(retention_empties_what_is_old_and_ends_the_deduplication_window);

fn retention_empties_what_is_old_and_ends_the_deduplication_window() {
    let sandbox = ticking();
    let _worker = start(Worker::new(sandbox.pool()).event(record));
    let tick = "SELECT outbox.enqueue('clock', '1', 'outbox.commands',
         properties => '{\"type\": \"tick\"}', message_id => 'same')";
    sandbox.run(&format!("{tick}; {tick}"));
    sandbox.wait_for_count("outbox.inbox", 0);
    sandbox.run(
        "UPDATE outbox.seen SET seen_at = now() - interval '8 days';
         INSERT INTO outbox.seen SELECT now() - interval '8 days', 'old', n, 'n'
             FROM generate_series(1, 2500) n;
         INSERT INTO outbox.seen VALUES (now() - interval '6 days', 'young', '1', 'n');
         INSERT INTO outbox.barrier (touched_at, step, direction, state) VALUES
             ('2000-01-01', 'old', 'do', 'ok'), ('2000-01-01', 'old', 'undo', 'ok'),
                 ('2000-01-01', 'owed', 'do', 'deferred'), (now(), 'young', 'do', 'ok');
         INSERT INTO outbox.saga (updated_at, ended_at, version, name, key, state, progress,
             input, data)
         SELECT '2000-01-01', CASE WHEN state <> 'stuck'
             THEN date '2000-01-01' END, 1, 'p', state, state, '{}', '', ''
             FROM unnest('{completed,compensated,stuck}'::text[]) state;
         INSERT INTO outbox.saga_history (saga_id, event) SELECT id, state FROM outbox.saga",
    );
    let _relay = sandbox.relay();
    let left = "SELECT sender FROM outbox.seen UNION ALL SELECT step FROM outbox.barrier UNION ALL
         SELECT event FROM outbox.saga_history ORDER BY 1";
    wait_until("old records to go", || {
        sandbox.column(left) == serde_json::json!(["owed", "stuck", "young", "young"])
    });
    sandbox.run(tick);
    sandbox.wait_for_count("ticks", 2);
}

#[test]
#[cfg(target_os = "linux")]
fn large_messages_pass_both_ways_in_bounded_memory() {
    let sandbox = ticking();
    let relay = sandbox.relay();
    sandbox.run(
        "SELECT count(outbox.enqueue('tick', repeat('x', 1 << 20), ordering_key => nullif(n % 3,
         0)::text)) FROM generate_series(1, 250) n",
    );
    sandbox.wait_for_count("outbox.inbox", 250);
    assert!(
        relay.peak_memory().unwrap() < 150.0,
        "{:?} MiB",
        relay.peak_memory()
    );
}
