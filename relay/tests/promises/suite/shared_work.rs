//! What a busy worker does in fewer transactions and round trips keeps the same promises.

use std::{sync::Mutex, time::Duration};

use outbox_dev::{
    drivers::{Conn, DefineOnAny, Driver, SagaOnAny},
    on_each_driver,
};
use outbox_lib::{Failure, Saga};
use serde_json::json;

use super::record;
use crate::{Tick, deliver_ticks, start, ticking};

on_each_driver!(a_handler_that_commits_by_itself_is_found_behind_a_backlog_too);
on_each_driver!(
    in_turn: external_steps_move_their_sagas_and_one_that_panics_harms_no_other,
    a_result_that_cannot_be_recorded_holds_up_no_other,
    a_local_step_that_follows_at_once_acts_for_its_saga_and_nothing_else_does,
);

fn a_handler_that_commits_by_itself_is_found_behind_a_backlog_too() {
    let sandbox = ticking();
    sandbox.run("ALTER TABLE ticks ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED");
    deliver_ticks(&sandbox, 400, "NULL");
    let worker = sandbox.worker().event(|conn, Tick(n), cx| {
        record(conn, Tick(n), cx)?;
        match n % 40 {
            10 => Ok(conn.run("COMMIT")?),
            20 => Ok(conn.run("COMMIT; BEGIN")?),
            30 if cx.attempt() == 1 => record(conn, Tick(n), cx),
            _ => Ok(()),
        }
    });
    let _worker = start(worker.slots(1));
    sandbox.wait_for_count("outbox.inbox WHERE NOT dead", 0);
    assert_eq!(sandbox.count("ticks"), 400);
    let ended = "outbox.dead_letter WHERE attempts = 1 AND error LIKE '%may have committed%'";
    assert_eq!(
        [ended, "outbox.dead_letter"].map(|from| sandbox.count(from)),
        [20, 20]
    );
}

fn external_steps_move_their_sagas_and_one_that_panics_harms_no_other() {
    let sandbox = ticking();
    let saga = Saga::<i64>::named("calls")
        .external_any("first", |n, _| Ok(*n + 1000))
        .on_reply(|n, reply| {
            assert_ne!(*n, 13);
            *n = reply;
        })
        .external_any("second", |n, _| Ok(*n + 1000))
        .on_reply(|n, reply| *n = reply)
        .finish();
    let conn = &mut sandbox.conn();
    for n in 0..100 {
        saga.start_on(conn, n, &n).unwrap();
    }
    let _worker = start(sandbox.worker().saga(&saga));
    sandbox.wait_for_count(
        "outbox.saga WHERE state = 'completed' AND data::int = key::int + 2000",
        99,
    );
    sandbox.wait_for_count("outbox.saga WHERE state = 'stuck' AND key = '13'", 1);
    assert_eq!(
        sandbox.count("outbox.barrier WHERE state = 'ok' AND reply <> ''"),
        199
    );
}

fn a_result_that_cannot_be_recorded_holds_up_no_other() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 300, "NULL");
    let (url, locks) = (sandbox.database_url.clone(), Mutex::new(Vec::new()));
    let _worker = start(sandbox.worker().external_event(move |Tick(n), _| {
        if n == 150 {
            let mut conn = Conn::open(Driver::Diesel, &url);
            conn.run("BEGIN; SELECT FROM outbox.inbox WHERE id = 150 FOR UPDATE")?;
            locks.lock().unwrap().push(conn);
        }
        Ok(())
    }));
    sandbox.wait_for_count("outbox.inbox", 1);
    sandbox.run(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE datname = current_database() AND query LIKE 'BEGIN; SELECT FROM%'",
    );
    sandbox.wait_for_count("outbox.inbox", 0);
}

fn a_local_step_that_follows_at_once_acts_for_its_saga_and_nothing_else_does() {
    let sandbox = ticking();
    sandbox.run("CREATE TABLE actors (key bigint, saga uuid)");
    fn note(conn: &mut Conn, key: &i64) -> Result<(), Failure> {
        conn.run(&format!(
            "INSERT INTO actors VALUES ({key}, outbox.acting_saga()::uuid)"
        ))?;
        Ok(())
    }
    let saga = Saga::<i64>::named("local")
        .local_any("first", note)
        .local_any("second", note)
        .local_any("third", note)
        .finish();
    deliver_ticks(&sandbox, 50, "NULL");
    let conn = &mut sandbox.conn();
    for n in 1..=50 {
        saga.start_on(conn, n, &n).unwrap();
    }
    let worker = sandbox
        .worker()
        .saga(&saga)
        .event(|conn, Tick(n), _| note(conn, &-n));
    let _worker = start(worker.slots(1));
    sandbox.wait_for_count("outbox.inbox", 0);
    let right = "actors a JOIN outbox.saga s ON (s.id, s.key) = (a.saga, a.key::text)";
    assert_eq!(sandbox.count(right), 150);
    assert_eq!(sandbox.count("actors WHERE key < 0 AND saga IS NULL"), 50);
}

#[test]
fn idle_workers_with_the_same_handlers_take_turns_and_none_needs_the_others() {
    let sandbox = ticking();
    let mut workers = Vec::from_iter((0..3).map(|_| start(sandbox.worker().event(record))));
    sandbox.wait_for_count("outbox.poller", 3);
    let join = |names| {
        sandbox.value(&format!(
            "SELECT pollers FROM outbox.join_pollers(gen_random_uuid(), '{names}')"
        ))
    };
    assert_eq!(
        [join("{tick}"), join("{tick,other}"), join("{other,tick}")],
        [4, 1, 2]
    );
    workers.truncate(1);
    assert_eq!(sandbox.count("outbox.poller"), 4);
    deliver_ticks(&sandbox, 1, "NULL");
    sandbox.wait_for_count("ticks", 1);
    // Those that have died are forgotten.
    sandbox.run("UPDATE outbox.poller SET seen_at = seen_at - interval '1 minute'");
    sandbox.wait_for_count("outbox.poller", 1);
}

#[test]
fn a_time_in_a_header_may_have_an_offset_and_anything_else_is_no_time() {
    let sandbox = ticking();
    let is_before = sandbox.column(
        "SELECT outbox.is_before(header, '2027-01-02 12:00Z') FROM unnest(ARRAY[
            '2027-01-02T11:59:59.999999Z', '2027-01-02T13:00:00+02:00', '2027-01-02t11:00:00.5z',
            '2027-01-02T12:00:00.000000Z', '2027-01-02T11:00:00-02:00', '2020-13-45T00:00:00Z',
            '2020-01-01T00:00:00+99:00', 'yesterday', NULL]) header",
    );
    assert_eq!(
        is_before,
        json!([true, true, true, false, false, false, false, false, false])
    );
}

#[test]
fn a_state_that_does_not_exist_cannot_be_stored() {
    let sandbox = ticking();
    for insert in [
        "INSERT INTO outbox.barrier (step, direction, state) VALUES ('s', 'do', 'done')",
        "INSERT INTO outbox.saga (version, name, key, state, progress, input, data)
         VALUES (1, 'p', 'k', 'done', '{}', '', '')",
    ] {
        assert!(sandbox.try_run(insert).unwrap_err().contains("state_check"));
    }
}

#[test]
fn an_overdue_call_that_succeeds_while_its_worker_stops_is_recorded() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 1, "NULL");
    let (lock, url) = (
        sandbox.hold("SELECT pg_advisory_lock(1)"),
        sandbox.database_url.clone(),
    );
    let worker = sandbox.worker().external_event(move |_: Tick, _| {
        Ok(Conn::open(Driver::Diesel, &url).run("SELECT pg_advisory_lock(1)")?)
    });
    let mut worker = start(worker.timeout(Duration::from_millis(100)));
    sandbox.wait_for_count("outbox.failure WHERE reason = 'handler_overdue'", 1);
    assert!(!worker.stop(Duration::from_millis(100)));
    drop(lock);
    sandbox.wait_for_count("outbox.inbox", 0);
}
