//! Handlers and links that hang.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use diesel::connection::SimpleConnection;
use outbox_dev::{
    WAITING_FOR_A_LOCK,
    drivers::{AnyPool, AnyWorker, Driver},
    proxy::Proxy,
    wait_until, wait_up_to,
};
use outbox_lib::{Unhealthy, Worker};
use serde_json::json;

use crate::{Tick, deliver_ticks, record, recorded, silence::Watched, start, ticking};

#[test]
fn a_blocking_transactional_handler_has_its_session_ended_at_its_timeout() {
    let sandbox = ticking();
    let gate = Arc::new(Mutex::new(()));
    let (closed, inner_gate) = (gate.lock().unwrap(), gate.clone());
    let worker = Worker::new(sandbox.pool())
        .threads(1)
        .event(move |conn, tick: Tick, cx| {
            let n = tick.0;
            record(conn, tick, cx)?;
            match n {
                1 => conn.batch_execute("SELECT pg_sleep(600)")?,
                2 => drop(inner_gate.lock()),
                _ => {}
            }
            Ok(())
        })
        .max_attempts(1)
        .timeout(Duration::from_secs(2));
    let _worker = start(worker);
    deliver_ticks(&sandbox, 3, "NULL");
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE error LIKE '%its timeout of 2s'",
        2,
    );
    sandbox.wait_for_count("ticks", 1);
    sandbox.run("BEGIN; SET LOCAL lock_timeout = '10s'; LOCK ticks; COMMIT");
    drop(closed);
    assert_eq!(recorded(&sandbox), json!([3]));
}

#[test]
fn a_blocking_external_handler_that_is_overdue_keeps_its_claim_and_is_reported() {
    let sandbox = ticking();
    let watched = Watched::start(&sandbox, &[("OUTBOX_ALERT_AGE", "1h")]);
    let (gate, calls) = (Arc::new(Mutex::new(())), Arc::new(Mutex::new(Vec::new())));
    let closed = gate.lock().unwrap();
    let (inner_gate, inner_calls) = (gate.clone(), calls.clone());
    let worker = Worker::new(sandbox.pool())
        .threads(1)
        .external_event(move |Tick(n), _| {
            inner_calls.lock().unwrap().push(n);
            if n == 1 {
                drop(inner_gate.lock());
            }
            Ok(())
        })
        .timeout(Duration::from_millis(500));
    let health = worker.health();
    let _worker = start(worker);
    deliver_ticks(&sandbox, 2, "NULL");
    watched.expect(&sandbox, "handler_overdue", "tick");
    assert_eq!(health.check(), Err(Unhealthy::Overdue));
    sandbox.wait_for_count("outbox.inbox", 1);
    assert_eq!(
        sandbox.count("outbox.inbox WHERE claim IS NOT NULL AND attempts = 0"),
        1
    );

    drop(closed);
    sandbox.wait_for_count("outbox.inbox", 0);
    wait_until("the worker to be healthy", || health.check().is_ok());
    assert_eq!(*calls.lock().unwrap(), [1, 2]);
}

fn a_handler_that_commits_by_itself_and_then_hangs_is_not_run_again() {
    async fn commit_and_hang(tx: &mut sqlx::PgConnection, _: Tick) -> sqlx::Result<()> {
        let sql = "INSERT INTO ticks (n) VALUES (1); COMMIT; SELECT pg_sleep(20)";
        sqlx::raw_sql(sql).execute(tx).await.map(drop)
    }
    let sandbox = ticking();
    let worker = match sandbox.worker() {
        AnyWorker::Sqlx(worker) => AnyWorker::Sqlx(worker.event(commit_and_hang)),
        worker => worker.event(|conn, _: Tick, _| {
            conn.run("INSERT INTO ticks (n) VALUES (1); COMMIT")?;
            conn.run("SELECT pg_sleep(20)")?;
            Ok(())
        }),
    };
    let _worker = start(worker.timeout(Duration::from_secs(5)));
    deliver_ticks(&sandbox, 1, "NULL");
    sandbox.wait_for_count(
        "outbox.dead_letter WHERE error LIKE '%its own transaction%'",
        1,
    );
    assert_eq!(recorded(&sandbox), json!([1]));
}

#[test]
fn blocking_and_async_handlers_that_commit_and_hang() {
    std::thread::scope(|scope| {
        for driver in [Driver::Diesel, Driver::Sqlx] {
            scope.spawn(move || {
                driver.make_current();
                a_handler_that_commits_by_itself_and_then_hangs_is_not_run_again();
            });
        }
    });
}

#[test]
fn a_thread_whose_answer_comes_after_it_was_replaced_does_not_call_its_handler() {
    let sandbox = ticking();
    let link = Proxy::to(&sandbox.database_url);
    link.hold_answer_to(&[b"begin_handling", b"COMMIT"]);
    let calls = Arc::new(Mutex::new(Vec::new()));
    let inner_calls = calls.clone();
    let pool = outbox_dev::sandbox::pool(&link.url, 6);
    let _worker = start(Worker::new(pool.clone()).external_event(move |Tick(n), _| {
        inner_calls.lock().unwrap().push(n);
        Ok(())
    }));
    deliver_ticks(&sandbox, 2, "'k'");
    sandbox.wait_for_count("outbox.inbox", 0);
    link.mend();
    // A thread gives its connection back just before it would call the handler.
    wait_until("the old thread to go on", || {
        pool.state().connections - pool.state().idle_connections == 1
    });
    deliver_ticks(&sandbox, 1, "'k'");
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(*calls.lock().unwrap(), [1, 2, 1]);
}

/// The drivers run side by side, since each mostly waits.
#[test]
fn a_worker_whose_links_freeze_under_a_handler_goes_on_with_new_ones() {
    std::thread::scope(|scope| {
        for driver in Driver::ALL {
            scope.spawn(move || goes_on_after_a_freeze(driver));
        }
    });
}

fn goes_on_after_a_freeze(driver: Driver) {
    let sandbox = ticking();
    let link = Arc::new(Proxy::to(&sandbox.database_url));
    let (inner_link, has_frozen) = (link.clone(), AtomicBool::new(false));
    let pool = match driver {
        // r2d2 logs in on three threads, and opens no more connections if the freeze catches all of
        // them. So this pool opens none in the background, and has the worker's ready beforehand.
        Driver::Diesel => {
            let pool = outbox_lib::Pool::builder().min_idle(Some(0));
            let pool = pool.build_unchecked(diesel::r2d2::ConnectionManager::new(&link.url));
            drop([(); 3].map(|()| pool.get().unwrap()));
            AnyPool::Diesel(pool)
        }
        _ => AnyPool::new(driver, &link.url, 10),
    };
    let worker = AnyWorker::new(pool)
        .slots(1)
        .event(move |conn, Tick(n), _| {
            conn.run(&format!("INSERT INTO ticks (n) VALUES ({n})"))?;
            if !has_frozen.swap(true, SeqCst) {
                inner_link.freeze();
            }
            Ok(())
        })
        .max_attempts(1);
    let _worker = start(worker);
    deliver_ticks(&sandbox, 2, "'k'");
    wait_up_to(Duration::from_secs(120), driver.name(), || {
        (sandbox.count("ticks") == 2).then_some(())
    });
    link.mend();
    assert_eq!(recorded(&sandbox), json!([1, 2]));
}

fn a_name_whose_handlers_all_wait_does_not_hold_up_another() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Other(i64);

    impl outbox_lib::Message for Other {
        const NAME: &str = "other";
    }

    let sandbox = ticking();
    let mut lock = sandbox.hold("BEGIN; LOCK ticks");
    let worker = AnyWorker::new(AnyPool::new(Driver::current(), &sandbox.database_url, 10))
        .event(|conn, Tick(n), _| {
            conn.run(&format!("INSERT INTO ticks (n) VALUES ({n})"))?;
            Ok(())
        })
        .event(|_, _: Other, _| Ok(()));
    let _worker = start(worker);
    deliver_ticks(&sandbox, 20, "NULL");
    sandbox.wait_for_count(WAITING_FOR_A_LOCK, 4);
    for _ in 0..3 {
        sandbox
            .run("SELECT outbox.receive('s', NULL, 'other', '', '', NULL, NULL, NULL, NULL, '1')");
        sandbox.wait_for_count("outbox.inbox WHERE name = 'other'", 0);
    }
    assert_eq!(sandbox.count(WAITING_FOR_A_LOCK), 4);
    lock.batch_execute("COMMIT").unwrap();
    sandbox.wait_for_count("ticks", 20);
}

outbox_dev::on_each_driver!(a_name_whose_handlers_all_wait_does_not_hold_up_another);
