//! A call whose future is dropped, as at a timeout or when a web client hangs up, happens whole or
//! not at all. It leaves the connection as it was.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use diesel_async::{AsyncConnection, AsyncPgConnection};
use outbox_dev::{Sandbox, client::block_on};
use outbox_lib::{AsyncLink, Saga};
use sqlx::{Connection, PgConnection};

use crate::{async_handlers::Sql, ticking};

/// Drops `work` when it has waited this often. Returns whether it ended before that.
async fn ends_within(mut waits: usize, work: impl Future) -> bool {
    let mut work = pin!(work);
    poll_fn(|cx| match (work.as_mut().poll(cx), waits.checked_sub(1)) {
        (Poll::Ready(_), _) => Poll::Ready(true),
        (Poll::Pending, None) => Poll::Ready(false),
        (Poll::Pending, Some(left)) => {
            waits = left;
            Poll::Pending
        }
    })
    .await
}

/// Drops a saga's start at each of its waits in turn, between two writes of -1. Returns how many
/// such writes it made.
async fn drop_at_each_wait<D, C>(conn: &mut C, first_key: usize) -> i64
where
    C: AsyncLink<D, Connection = C> + Sql,
{
    let saga = Saga::<i64>::named("trip")
        .sleep("nap", Duration::from_secs(600))
        .finish();
    let write = |n: i64| format!("INSERT INTO ticks (n) VALUES ({n})");
    let mut waits = 0;
    loop {
        conn.run(write(-1)).await.unwrap();
        let writes = async |tx: &mut C| tx.run(write(1)).await;
        let start = saga.start_with_async(conn, first_key + waits, &0, writes);
        let has_ended = ends_within(waits, start).await;
        conn.run(write(-1)).await.unwrap();
        waits += 1;
        if has_ended {
            return 2 * waits as i64;
        }
    }
}

fn check(sandbox: &Sandbox, writes: i64) {
    assert!(writes > 8, "{writes}");
    assert_eq!(sandbox.count("ticks WHERE n = -1"), writes);
    assert_eq!(
        sandbox.count("ticks WHERE n = 1"),
        sandbox.count("outbox.saga")
    );
    assert!(sandbox.count("outbox.saga") >= 2);
}

#[test]
fn on_sqlx() {
    let sandbox = ticking();
    let mut conn = block_on(PgConnection::connect(&sandbox.database_url)).unwrap();
    let writes = block_on(async {
        let mut writes = drop_at_each_wait(&mut conn, 0).await;
        // How often a call waits depends on timing, so one sweep may miss a wait.
        for round in 1..=20 {
            let mut tx = conn.begin().await.unwrap();
            // This leaves a savepoint's name behind.
            tx.begin().await.unwrap().rollback().await.unwrap();
            writes += drop_at_each_wait(&mut *tx, round * 1000).await;
            tx.commit().await.unwrap();
        }
        writes
    });
    check(&sandbox, writes);
}

#[test]
fn on_diesel_async() {
    let sandbox = ticking();
    let mut conn = block_on(AsyncPgConnection::establish(&sandbox.database_url)).unwrap();
    let writes = block_on(async {
        let alone = drop_at_each_wait(&mut conn, 0).await;
        let nested = conn.transaction(async |tx| anyhow::Ok(drop_at_each_wait(tx, 1000).await));
        alone + nested.await.unwrap()
    });
    check(&sandbox, writes);
}
