//! Headers that follow the work.

use diesel::{
    Connection, PgConnection, RunQueryDsl,
    connection::SimpleConnection,
    sql_types::{Nullable, Text},
};
use outbox_dev::{Sandbox, on_each_transport};
use outbox_lib::{Context, Done, Error, Failure, Message, Next, Outgoing, Saga, Worker};
use serde_json::json;

use super::{Placed, note, noting};
use crate::{Tick, start, suite::sagas::says};

on_each_transport!(it_follows_each_message_and_saga_and_never_reaches_another);

fn as_tenant(conn: &mut PgConnection, tenant: Option<&str>, work: impl FnOnce(&mut PgConnection)) {
    let done = conn.transaction(|conn| {
        tenant.map_or(Ok(()), |tenant| {
            outbox_lib::set_context(conn, "tenant", tenant)
        })?;
        work(conn);
        Ok::<_, Error>(())
    });
    done.unwrap();
}

/// Keeps each message's tenant for the handler's own SQL, as row-level security would need.
fn set_tenant(mut next: Next<'_>, cx: &Context) -> Result<Done, Failure> {
    let tenant = cx.header("tenant").and_then(|tenant| tenant.as_str());
    if let Some(conn) = next.connection() {
        let set = diesel::sql_query("SELECT set_config('app.tenant', $1, true)");
        set.bind::<Nullable<Text>, _>(tenant).execute(conn)?;
    }
    next.run()
}

fn it_follows_each_message_and_saga_and_never_reaches_another() {
    let sandbox = noting();
    sandbox.run("ALTER TABLE notes ADD tenant text DEFAULT current_setting('app.tenant', true)");
    let saga = Saga::<i64>::named("follow")
        .local("first", |conn, n| Ok(Placed(*n).enqueue(conn).map(drop)?))
        .local("second", |conn, n| {
            Ok(Placed(*n).enqueue(conn).map(drop)?)
        })
        .on_completed(|conn, n| Placed(*n).enqueue(conn));
    let (starter, pool) = (saga.clone(), sandbox.pool());
    let in_transaction = move |conn: &mut PgConnection, Tick(n), _: &Context| {
        conn.batch_execute(&format!("SELECT outbox.enqueue('order.placed', '{n}')"))?;
        Ok(starter.start(conn, n, &n).map(drop)?)
    };
    let outside = move |Tick(n), _: &Context| Ok(Placed(n).enqueue(&mut *pool.get()?).map(drop)?);
    let worker = Worker::new(sandbox.pool())
        .middleware(set_tenant)
        .saga(&saga)
        .event(note);
    let _worker = start(
        worker
            .listener("a", in_transaction)
            .external_listener("b", outside),
    );
    let _relay = sandbox.relay();

    let conn = &mut sandbox.connect();
    for n in 0..60 {
        let tenant = (n % 3 > 0).then(|| n.to_string());
        as_tenant(conn, tenant.as_deref(), |conn| {
            Tick(n)
                .outgoing()
                .header("unchosen", 1)
                .enqueue(conn)
                .unwrap();
        });
    }
    sandbox.wait_for_count("notes", 60 * 5);
    let wrong = "notes WHERE tenant IS DISTINCT FROM CASE WHEN n % 3 > 0 THEN n::text ELSE '' END";
    assert_eq!(sandbox.count(wrong), 0);
    assert_eq!(sandbox.count("outbox.saga WHERE trace ? 'unchosen'"), 0);
}

#[test]
fn a_sagas_commands_and_their_replies_have_the_context_of_its_start() {
    let orders = Sandbox::new("orders");
    let saga = Saga::<Vec<i64>>::named("trip")
        .step("a", says("a"))
        .undo(says("undo"))
        .finish();
    let conn = &mut orders.connect();
    as_tenant(conn, Some("acme"), |conn| {
        drop(saga.start(conn, 1, &vec![]).unwrap())
    });
    let _worker = start(Worker::new(orders.pool()).saga(&saga));
    as_tenant(conn, Some("other"), |conn| saga.cancel(conn, 1).unwrap());
    orders.wait_for_count("outbox.message", 2);
    let tenants = "SELECT concat_ws(' ', headers ->> 'outbox-context', headers ->> 'tenant')
        FROM outbox.message";
    assert_eq!(
        orders.column(tenants),
        json!(["tenant acme", "tenant acme"])
    );

    // The participant answers later, in a transaction with another context.
    let plain = orders.neighbour("plain");
    let command = orders.value("SELECT m FROM outbox.message m ORDER BY position LIMIT 1");
    plain.run(&format!(
        "SELECT outbox.receive('orders', '1', 'do', 'outbox.commands', 'plain', NULL, NULL,
             '{}', '{}', '');
         CREATE TABLE taken AS SELECT id, claim, reply_token FROM outbox.claim('{{do}}', protocol => 2);
         SELECT outbox.defer(id, claim) FROM taken WHERE outbox.begin_handling(id, claim)",
        command["headers"], command["properties"]
    ));
    plain.run("SELECT outbox.set_context('tenant', 'other'), outbox.reply(reply_token) FROM taken");
    assert_eq!(plain.column(tenants), json!(["tenant acme"]));
}

#[test]
fn what_cannot_be_context_is_refused_or_left_out() {
    let sandbox = Sandbox::new("orders");
    let conn = &mut sandbox.connect();
    let outside = outbox_lib::set_context(conn, "tenant", "acme").unwrap_err();
    assert!(outside.to_string().contains("none is open"));
    for (name, value, words) in [("CC", "q", "may not"), ("big", &"x".repeat(5000), "4 KiB")] {
        let set = conn.transaction(|conn| outbox_lib::set_context(conn, name, value));
        assert!(set.unwrap_err().to_string().contains(words));
    }
    as_tenant(conn, Some("acme"), |conn| {
        Outgoing::new("e", "")
            .header("tenant", "own")
            .enqueue(conn)
            .unwrap();
    });
    assert_eq!(
        sandbox.value("SELECT headers -> 'tenant' FROM outbox.message"),
        "own"
    );
    let foreign = json!({
        "outbox-context": "tenant, CC,outbox-expires,missing",
        "tenant": 7, "CC": ["q"], "outbox-expires": "now",
    });
    let context = sandbox.value(&format!("SELECT outbox.context_of('{foreign}')"));
    assert_eq!(context, json!({"tenant": 7}));
}
