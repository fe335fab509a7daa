//! Each call of `everyday/`, on every driver.

use chrono::{TimeDelta, Utc};
use outbox_dev::{drivers::Conn, on_conn, on_each_driver};
use outbox_lib::{Context, Error, Message, Outgoing};
use serde_json::json;

use crate::{
    everyday::{AnyOrderEvent, Placed, note_of, noting},
    start,
};

on_each_driver!(listeners_context_pauses_schedules_and_withdrawals_work);

/// Calls a function of the library, or its async twin.
macro_rules! call {
    ($conn:expr, $blocking:ident, $async:ident, $($argument:expr),*) => {
        on_conn!(
            $conn,
            |c| outbox_lib::$blocking(c, $($argument),*),
            outbox_lib::$async(c, $($argument),*)
        )
        .unwrap()
    };
}

fn listeners_context_pauses_schedules_and_withdrawals_work() {
    let mut sandbox = noting();
    sandbox.has_broker = false;
    let (url, driver) = (
        sandbox.database_url.clone(),
        outbox_dev::drivers::Driver::current(),
    );
    let pass_on = move |Placed(n), _: &Context| {
        Conn::open(driver, &url).enqueue(Outgoing::new("order.mailed", n.to_string()))?;
        Ok(())
    };
    let note = |conn: &mut Conn, AnyOrderEvent(n), cx: &Context| {
        assert_eq!(cx.header("tenant"), Some(&json!("acme")));
        Ok(conn.run(&note_of(n, cx))?)
    };
    let _worker = start(
        sandbox
            .worker()
            .external_listener("email", pass_on)
            .listener("search", note),
    );
    let _relay = sandbox.relay();

    let conn = &mut sandbox.conn();
    assert!(call!(&mut *conn, pause, pause_async, "email", "a test"));
    let send = |conn: &mut Conn| {
        call!(&mut *conn, set_context, set_context_async, "tenant", "acme");
        conn.enqueue(
            Placed(1)
                .outgoing()
                .id("later")
                .deliver_at(Utc::now() + TimeDelta::days(1)),
        )?;
        let tick = Placed(2).outgoing();
        on_conn!(
            conn,
            |c| tick.schedule(c, "beat", "* * * * * *", "UTC"),
            tick.schedule_async(c, "beat", "* * * * * *", "UTC")
        )?;
        Ok::<_, Error>(())
    };
    conn.transaction(send).unwrap();
    assert!(call!(&mut *conn, withdraw, withdraw_async, "later"));
    outbox_dev::wait_until("a tick", || sandbox.count("notes") > 0);
    assert!(call!(&mut *conn, unschedule, unschedule_async, "beat"));
    assert_eq!(sandbox.count("notes WHERE what = 'order.mailed'"), 0);
    assert!(call!(&mut *conn, resume, resume_async, "email", "a test"));
    outbox_dev::wait_until("an email", || {
        sandbox.count("notes WHERE what = 'order.mailed'") > 0
    });
    assert_eq!(sandbox.count("notes WHERE n <> 2"), 0);
}
