//! A worker inside an application: its start, its health and its end.

use std::{
    sync::{Mutex, mpsc},
    time::Duration,
};

use outbox_dev::{
    Sandbox,
    drivers::{AnyPool, AnyWorker, Driver, wait},
    on_each_driver, on_worker,
    proxy::Proxy,
    servers::Addresses,
    wait_until,
};
use outbox_lib::{Error, Unhealthy};

use super::{handlers::receive, record};
use crate::{Tick, ticking};

on_each_driver!(
    it_waits_for_the_schema_and_stops_when_that_is_too_new,
    a_shutdown_ends_the_wait_for_the_schema,
    its_health_shows_an_outage_and_the_recovery,
    a_shutdown_lets_a_running_external_handler_record_its_result,
    a_shutdown_does_not_wait_for_ever,
    its_health_shows_a_pool_that_has_nothing_to_give,
);

fn it_waits_for_the_schema_and_stops_when_that_is_too_new() {
    let sandbox = Sandbox::empty(Addresses::shared(), "clock");
    let mut impatient = sandbox.worker().event(record).spawn();
    assert!(matches!(impatient.result(), Err(Error::Schema(_))));

    let patient = || on_worker!(sandbox.worker().event(record), |w| w.wait_for_schema());
    let worker = patient();
    let (health, mut worker) = (worker.health(), worker.spawn());
    let has_looked =
        "pg_stat_activity WHERE datname = current_database() AND query LIKE '%pg_tables%'
        AND pid <> pg_backend_pid()";
    wait_until("it to look for the schema", || {
        sandbox.count(has_looked) > 0
    });
    assert_eq!(health.check(), Err(Unhealthy::Starting));
    sandbox.run("CREATE TABLE ticks (n bigint)");
    sandbox.conn().migrate(Some("clock")).unwrap();
    receive(&sandbox, "tick", 1..=1);
    sandbox.wait_for_count("ticks", 1);
    assert_eq!(health.check(), Ok(()));

    sandbox.run(
        "INSERT INTO outbox.migration (version) SELECT max(version) + 1 FROM outbox.migration",
    );
    assert!(
        matches!(worker.result(), Err(Error::Schema(text)) if text.contains("upgrade this program"))
    );
    assert_eq!(health.check(), Err(Unhealthy::Outdated));
    assert!(
        matches!(patient().spawn().result(), Err(Error::Schema(_))),
        "waiting cannot mend that"
    );
}

fn a_shutdown_ends_the_wait_for_the_schema() {
    let sandbox = Sandbox::empty(Addresses::shared(), "clock");
    let worker = on_worker!(sandbox.worker().event(record), |w| w.wait_for_schema());
    let (health, mut worker) = (worker.health(), worker.spawn());
    assert!(worker.stop(Duration::from_secs(15)));
    assert_eq!(health.check(), Err(Unhealthy::Stopped));
}

fn its_health_shows_an_outage_and_the_recovery() {
    let sandbox = ticking();
    let link = Proxy::to(&sandbox.database_url);
    let worker = AnyWorker::new(AnyPool::new(Driver::current(), &link.url, 4))
        .event(record)
        .max_attempts(1);
    let (health, _worker) = (worker.health(), worker.start().unwrap());
    link.cut();
    receive(&sandbox, "tick", 1..=3);
    wait_until("the outage to show", || {
        health.check() == Err(Unhealthy::Stalled)
    });
    link.mend();
    sandbox.wait_for_count("ticks", 3);
    assert_eq!(health.check(), Ok(()));
}

fn its_health_shows_a_pool_that_has_nothing_to_give() {
    let sandbox = ticking();
    let pool = AnyPool::new(Driver::current(), &sandbox.database_url, 2);
    let worker = AnyWorker::new(pool.clone()).event(record).slots(1);
    let (health, _worker) = (worker.health(), worker.start().unwrap());
    let taken: Box<dyn Send> = match &pool {
        AnyPool::Diesel(pool) => Box::new(pool.get().unwrap()),
        AnyPool::DieselAsync(pool) => Box::new(wait(pool.get()).unwrap()),
        AnyPool::Sqlx(pool) => Box::new(wait(pool.acquire()).unwrap()),
    };
    // sqlx needs a runtime to take a connection back.
    let taken = scopeguard::guard(taken, |taken| wait(async { drop(taken) }));
    receive(&sandbox, "tick", 1..=1);
    wait_until("it to show", || {
        health.check() == Err(Unhealthy::NoConnection)
    });
    drop(taken);
    sandbox.wait_for_count("ticks", 1);
    wait_until("the recovery", || health.check().is_ok());
}

/// Its one external handler waits until the sender is dropped.
fn waiting(sandbox: &Sandbox) -> (AnyWorker, mpsc::Sender<()>, mpsc::Receiver<()>) {
    let ((go_on, may_go_on), (began, has_begun)) = (mpsc::channel(), mpsc::channel());
    let may_go_on = Mutex::new(may_go_on);
    receive(sandbox, "tick", 1..=1);
    let worker = sandbox.worker().external_event(move |_: Tick, _| {
        began.send(())?;
        may_go_on.lock().unwrap().iter().for_each(drop);
        Ok(())
    });
    (worker, go_on, has_begun)
}

fn a_shutdown_lets_a_running_external_handler_record_its_result() {
    let sandbox = ticking();
    let (worker, go_on, has_begun) = waiting(&sandbox);
    let mut worker = worker.spawn();
    has_begun.recv().unwrap();
    assert!(!worker.stop(Duration::from_millis(100)));
    drop(go_on);
    worker.result().unwrap();
    assert_eq!(sandbox.count("outbox.inbox"), 0);
}

fn a_shutdown_does_not_wait_for_ever() {
    let sandbox = ticking();
    let (worker, _go_on, has_begun) = waiting(&sandbox);
    let mut worker = on_worker!(worker, |w| w.shutdown_timeout(Duration::from_millis(10))).spawn();
    has_begun.recv().unwrap();
    assert!(worker.stop(Duration::from_secs(15)));
    assert_eq!(
        sandbox.count("outbox.inbox"),
        1,
        "another worker will take it"
    );
}
