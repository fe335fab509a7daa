//! diesel-async and sqlx do what the blocking API does, inside their own transactions.

use diesel::{ExpressionMethods, QueryDsl};
use diesel_async::{AsyncConnection, AsyncPgConnection};
use outbox_dev::{Sandbox, client::block_on, servers::Addresses, wait_for};
use outbox_lib::{Answer, AsyncLink, Error, Outgoing, Saga, Worker, prelude::*, saga::State};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::Connection;

use crate::{Tick, start};

#[derive(Serialize, Deserialize)]
struct Ask;

impl Message for Ask {
    const NAME: &str = "ask";
}

impl Command for Ask {
    const SERVICE: &str = "orders";
    type Reply = i64;
}

fn trip() -> Saga<Vec<i64>> {
    let saga = Saga::<Vec<i64>>::named("trip").step("ask", |_| Ask).on_reply(|data, reply| data.push(reply));
    saga.wait_for::<Tick>("approval").on_reply(|data, tick| data.push(tick.0)).finish()
}

/// As a web framework does, which needs the future to be `Send`.
fn spawned<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    block_on(async { tokio::spawn(work).await.unwrap() })
}

async fn write<D>(conn: &mut impl AsyncLink<D>, key: i64) -> Result<(), Error> {
    Tick(key).enqueue_async(conn).await?;
    let later = "2100-01-01T00:00:00Z".parse().unwrap();
    Outgoing::new("raw", [0, 255]).ordered_by(key).header("a", 1).deliver_at(later).enqueue_async(conn).await?;
    let id = trip().start_async(conn, key, &vec![]).await?;
    assert_eq!(trip().start_async(conn, key, &vec![]).await?, id);
    assert!(matches!(trip().start_async(conn, key, &vec![0]).await, Err(Error::KeyTaken { .. })));
    trip().signal_async(conn, key, &Tick(9)).await
}

/// The transactions of the keys 1 and 2 have committed, and that of 3 has not.
fn follow_through<D>(sandbox: &Sandbox, mut conn: impl AsyncLink<D>) {
    let messages = "SELECT concat_ws(' ', routing_key, ordering_key, headers, payload, due > now()) FROM outbox.message ORDER BY position";
    assert_eq!(
        sandbox.column(messages),
        json!([r"tick \x31 f", r#"raw 1 {"a": 1} \x00ff t"#, r"tick \x32 f", r#"raw 2 {"a": 1} \x00ff t"#])
    );
    let saga = trip();
    let _worker = start(Worker::new(sandbox.pool()).saga(&saga).command(|_, Ask, _| Ok(Answer::<i64>::Deferred)));
    sandbox.wait_for_count("outbox.inbox", 0);
    let token =
        |key| sandbox.value(&format!("SELECT 'saga:' || id || ':ask:do:0' FROM outbox.saga WHERE key = '{key}'"));
    let [one, two] = [1, 2].map(|key| token(key).as_str().unwrap().to_owned());
    assert!(block_on(outbox_lib::reply_async(&mut conn, &one, &7)).unwrap());
    assert!(!block_on(outbox_lib::reply_async(&mut conn, &one, &8)).unwrap());
    assert!(block_on(outbox_lib::refuse_async(&mut conn, &two, "no")).unwrap());
    let [one, two] = [1, 2].map(|key| {
        wait_for("the end", || {
            Some(block_on(saga.get_async(&mut conn, key)).unwrap()).filter(|s| s.state.is_finished())
        })
    });
    assert_eq!((one.state, one.data, two.state), (State::Completed, vec![7, 9], State::Compensated));
    assert!(matches!(block_on(saga.get_async(&mut conn, 3)), Err(Error::NotFound)));
    let too_long = block_on(Tick(0).ordered_by("k".repeat(256)).enqueue_async(&mut conn));
    assert!(matches!(too_long, Err(Error::Invalid(text)) if text.contains("ordering_key")));
}

#[test]
fn sqlx_shares_its_transaction() {
    let sandbox = Sandbox::new("orders");
    let url = sandbox.database_url.clone();
    let conn = spawned(async move {
        let mut conn = sqlx::PgConnection::connect(&url).await.unwrap();
        for key in 1..=3 {
            let mut transaction = conn.begin().await.unwrap();
            write(&mut transaction, key).await.unwrap();
            if key < 3 { transaction.commit().await } else { transaction.rollback().await }.unwrap();
        }
        conn
    });
    follow_through(&sandbox, conn);

    let empty = Sandbox::empty(Addresses::shared(), "orders");
    let mut conn = block_on(sqlx::PgConnection::connect(&empty.database_url)).unwrap();
    assert!(matches!(block_on(Ask.send_async(&mut conn)), Err(Error::Schema(_))));
}

#[test]
fn diesel_async_shares_its_transaction() {
    let sandbox = Sandbox::new("orders");
    let url = sandbox.database_url.clone();
    let conn = spawned(async move {
        let mut conn = AsyncPgConnection::establish(&url).await.unwrap();
        for key in 1..=3 {
            let work = conn.transaction(async |conn| {
                write(conn, key).await?;
                if key < 3 { Ok(()) } else { Err(Error::NotFound) }
            });
            assert_eq!(work.await.is_ok(), key < 3);
        }
        conn
    });
    follow_through(&sandbox, conn);
}

diesel::table! { accounts { id -> BigInt, cents -> BigInt, version -> Integer } }
versioned!(accounts::table, accounts::version);

#[test]
fn an_async_versioned_write_tells_done_stale_and_missing_apart() {
    let sandbox = Sandbox::new("bank");
    sandbox.run("CREATE TABLE accounts (id bigint PRIMARY KEY, cents bigint, version integer); INSERT INTO accounts VALUES (1, 0, 0)");
    let url = sandbox.database_url.clone();
    spawned(async move {
        let conn = &mut AsyncPgConnection::establish(&url).await.unwrap();
        let (row, pay) = (accounts::table.find(1_i64), accounts::cents.eq(accounts::cents + 5));
        let paid: (i64, i64, i32) =
            conn.transaction(async |conn| row.at_version(0).update_async(conn, pay).await).await.unwrap();
        assert_eq!(paid, (1, 5, 1));
        let stale: Result<(i64, i64, i32), _> = row.at_version(0).update_async(conn, pay).await;
        assert!(matches!(stale, Err(Error::Conflict { expected: 0, actual: 1 })));
        assert!(matches!(row.at_version(0).delete_async(conn).await, Err(Error::Conflict { .. })));
        row.at_version(1).delete_async(conn).await.unwrap();
        assert!(matches!(row.at_version(1).delete_async(conn).await, Err(Error::NotFound)));
    });
}
