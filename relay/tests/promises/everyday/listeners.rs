//! Several listeners for one event.

use std::time::Duration;

use diesel::{PgConnection, connection::SimpleConnection};
use outbox_core::subscriptions::topic_matches;
use outbox_dev::{Sandbox, on_each_transport, wait_until};
use outbox_lib::{Context, Failure, Worker};
use serde_json::json;

use super::{AnyOrderEvent, Placed, deliver, note, note_of, noting, out_of_order, start_error};
use crate::start;

on_each_transport!(one_that_fails_neither_repeats_nor_blocks_the_others_and_catches_up_in_order);

fn note_any(conn: &mut PgConnection, event: AnyOrderEvent, cx: &Context) -> Result<(), Failure> {
    Ok(conn.batch_execute(&note_of(event.0, cx))?)
}

fn one_that_fails_neither_repeats_nor_blocks_the_others_and_catches_up_in_order() {
    let sandbox = noting();
    sandbox.run("ALTER TABLE notes ADD CONSTRAINT down CHECK (who <> 'search')");
    let _worker = start(
        Worker::new(sandbox.pool())
            .listener("email", note)
            .listener("loyalty", note)
            .listener("search", note_any)
            .max_attempts(2),
    );
    let _relay = sandbox.relay();
    // The last hundred are duplicates.
    sandbox.run(
        "SELECT count(outbox.enqueue('order.placed', n::text, ordering_key => (n % 10)::text,
             message_id => n::text))
         FROM (SELECT generate_series(1, 1000) UNION ALL SELECT generate_series(1, 100)) t (n)",
    );
    sandbox.wait_for_count("notes WHERE who <> 'search'", 2000);
    sandbox.wait_for_count("outbox.dead_letter WHERE name = 'search'", 10);
    let group = &sandbox.cli_json(&["dead", "summary"])[0];
    assert_eq!(json!([group["count"], group["held"]]), json!([10, 990]));

    sandbox.run("ALTER TABLE notes DROP CONSTRAINT down");
    sandbox.cli(&["dead", "replay", "--name", "search", "--yes"]);
    crate::wait_until_sent(&sandbox);
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(
        sandbox.column(
            "SELECT concat_ws(' ', who, what, count(*)) FROM notes GROUP BY who, what ORDER BY 1"
        ),
        json!([
            "email order.placed 1000",
            "loyalty order.placed 1000",
            "search order.placed 1000"
        ])
    );
    assert_eq!(out_of_order(&sandbox, 10), 0);
    assert_eq!(sandbox.count("(SELECT DISTINCT key FROM notes) keys"), 3000);
}

/// The relay remembers where a key's lines end. An event for one listener must not make it forget
/// the end of another's.
#[test]
fn a_listener_that_gets_only_some_of_a_keys_events_keeps_their_order() {
    let sandbox = noting();
    sandbox.run(
        "SELECT outbox.subscribe(pattern => 'order.placed', listener => 'email'),
             outbox.subscribe(pattern => 'order.*', listener => 'search')",
    );
    let _relay = sandbox.relay();
    for (name, rows) in [("placed", 2), ("paid", 3), ("paid", 4), ("placed", 6)] {
        sandbox.run(&format!(
            "SELECT outbox.enqueue('order.{name}', '1', ordering_key => 'k')"
        ));
        sandbox.wait_for_count("outbox.inbox", rows);
    }
    let ready = "SELECT name FROM outbox.inbox WHERE run_at IS NOT NULL ORDER BY 1";
    assert_eq!(sandbox.column(ready), json!(["email", "search"]));
}

#[test]
fn commands_are_never_copied_and_a_plain_handler_keeps_its_own_copy() {
    let sandbox = noting();
    sandbox.run(
        "SELECT outbox.subscribe(pattern => '#', listener => 'audit'),
             outbox.subscribe(pattern => 'order.placed'),
             outbox.enqueue('orders', '1', 'outbox.commands', properties => '{\"type\": \"do\"}')",
    );
    deliver(&sandbox, "order.placed", 1..=1, 0);
    deliver(&sandbox, "order.paid", 2..=2, 0);
    let claimed = "SELECT name || ' ' || message_name
        FROM outbox.claim('{do,audit,order.placed,order.paid}', 10, protocol => 2) ORDER BY 1";
    assert_eq!(
        sandbox.column(claimed),
        json!([
            "audit order.paid",
            "audit order.placed",
            "do do",
            "order.placed order.placed"
        ])
    );
}

#[test]
fn turning_a_handler_into_a_listener_loses_repeats_and_reorders_nothing() {
    let sandbox = noting();
    let old_code = || start(Worker::new(sandbox.pool()).event(note));
    let new_code = || {
        Worker::new(sandbox.pool())
            .listener("search", note)
            .listener("email", note)
    };
    let handled = |count| sandbox.wait_for_count("notes WHERE who <> 'search'", count);
    let old = old_code();
    assert!(start_error(new_code()).contains("`.replaces_handler()`"));
    assert_eq!(sandbox.count("outbox.subscription"), 1);

    let new = start(new_code().replaces_handler());
    deliver(&sandbox, "order.placed", 1..=200, 5);
    handled(200);
    // A rollback, and then a backlog that only the new code is left to handle.
    drop(new);
    deliver(&sandbox, "order.placed", 201..=210, 5);
    handled(210);
    drop(old);
    deliver(&sandbox, "order.placed", 211..=300, 5);
    sandbox.run("UPDATE outbox.handler SET seen_at = now() - interval '1 minute'");
    deliver(&sandbox, "order.placed", 301..=400, 5);
    let _new = start(new_code());
    handled(400);
    sandbox.wait_for_count("outbox.inbox", 0);
    assert_eq!(sandbox.count("notes WHERE who = 'search'"), 400);
    sandbox.run("UPDATE notes SET who = 'email' WHERE who = 'handler'");
    assert_eq!(
        (sandbox.count("notes"), out_of_order(&sandbox, 5)),
        (800, 0)
    );

    let both = start_error(new_code().event(note));
    assert!(both.contains("make this handler a listener too"), "{both}");
}

fn claim_all(sandbox: &Sandbox, names: &str) -> serde_json::Value {
    sandbox.column(&format!(
        "SELECT name || ' ' || message_name FROM outbox.claim('{{{names}}}', 10, protocol => 2)
         ORDER BY 1"
    ))
}

#[test]
fn a_listener_shares_the_plain_line_only_for_keys_with_an_earlier_event_there() {
    let sandbox = noting();
    sandbox.run("SELECT outbox.subscribe(pattern => 'placed')");
    deliver(&sandbox, "placed", 1..=1, 2);
    sandbox.run(
        "SELECT outbox.set_limit('placed', concurrency => 9),
             outbox.subscribe(pattern => 'placed', listener => 'email', replaces_handler => true),
             outbox.subscribe(pattern => 'paid', listener => 'email')",
    );
    assert_eq!(sandbox.count("outbox.control WHERE set_concurrency = 9"), 2);
    sandbox.run("SELECT outbox.set_limit('email')");
    // The key 1 has the handler's event waiting. The key 0 has only another handler's.
    deliver(&sandbox, "created", 2..=2, 2);
    deliver(&sandbox, "placed", 4..=4, 2);
    deliver(&sandbox, "paid", 5..=6, 2);
    let first = json!(["created created", "email placed", "email placed"]);
    assert_eq!(claim_all(&sandbox, "email,created"), first);
}

#[test]
fn a_listener_that_is_subscribed_again_follows_its_old_backlog() {
    let sandbox = noting();
    sandbox.run("SELECT outbox.subscribe(pattern => 'e')");
    let _relay = sandbox.relay();
    for (action, rows) in [("subscribe", 2), ("unsubscribe", 3), ("subscribe", 5)] {
        sandbox.run(&format!(
            "SELECT outbox.{action}(pattern => 'e', listener => 'a'),
                 outbox.enqueue('e', '', ordering_key => 'k')"
        ));
        sandbox.wait_for_count("outbox.inbox", rows);
    }
    assert_eq!(claim_all(&sandbox, "a"), json!(["a e"]));
}

#[test]
fn a_second_handler_for_an_event_is_refused_and_pointed_to_listeners() {
    let sandbox = noting();
    let worker = || Worker::new(sandbox.pool());
    let other = |_: &mut PgConnection, _: Placed, _: &Context| Ok(());
    assert!(start_error(worker().event(note).event(other)).contains("`listener`"));
    assert!(start_error(worker().listener("a", note).listener("a", other)).contains("one event"));
    assert!(start_error(worker().listener("a b", note)).contains("letters, digits"));

    sandbox.run("SELECT outbox.subscribe(pattern => 'e', listener => 'tick')");
    assert!(start_error(worker().event(crate::record)).contains("name of the listener"));
    assert!(start_error(worker().listener("e", note)).contains("name of the event"));

    let replicas = [(); 2].map(|()| start(worker().event(note)));
    let error = start_error(worker().event(other));
    assert!(
        error.contains("in this process") && error.contains("`listener`"),
        "{error}"
    );
    drop(replicas);
    assert!(
        worker()
            .event(other)
            .start()
            .unwrap()
            .stop(Duration::from_secs(60))
    );
}

#[test]
fn an_event_that_a_listeners_code_does_not_know_is_not_decoded_as_another() {
    let sandbox = noting();
    sandbox.run("SELECT outbox.subscribe(pattern => 'order.paid', listener => 'email')");
    let _worker = start(Worker::new(sandbox.pool()).listener("email", note));
    deliver(&sandbox, "order.paid", 1..=1, 0);
    sandbox.wait_for_count("outbox.inbox WHERE error LIKE '%has no handler for%'", 1);
    assert_eq!(sandbox.count("notes"), 0);
}

#[test]
fn a_binding_stays_until_its_last_listener_has_gone() {
    outbox_dev::needs_a_broker();
    let sandbox = noting();
    let change = |action: &str, listener: &str| {
        sandbox.run(&format!(
            "SELECT outbox.{action}(pattern => 'e', listener => '{listener}')"
        ));
    };
    change("subscribe", "a");
    change("subscribe", "b");
    change("unsubscribe", "a");
    let _relay = sandbox.relay();
    sandbox.run("SELECT outbox.enqueue('e', '')");
    wait_until("the one copy", || {
        sandbox.column("SELECT name FROM outbox.inbox") == json!(["b"])
    });
    change("unsubscribe", "b");
    sandbox.wait_for_count("outbox.subscription", 0);
}

#[test]
fn sql_and_rust_match_topics_as_the_broker_does() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let (client, mut random) = (sandbox.client(), fastrand::Rng::with_seed(16));
    let mut text = |words: &[&str]| {
        let chosen = (0..random.usize(..4)).map(|_| words[random.usize(..words.len())]);
        Vec::from_iter(chosen).join(".")
    };
    let keys = Vec::from_iter((0..40).map(|_| text(&["a", "a", "b+", "bb", "(ż", ""])));
    client.exchange("topics", lapin::ExchangeKind::Topic);
    let mut matches = 0;
    for queue in (0..25).map(|n| format!("q{n}")) {
        let pattern = text(&["a", "b+", "(ż", "*", "*", "#", "#", "b*"]);
        client.queue(&queue).bind(&queue, "topics", &pattern);
        let in_rust = Vec::from_iter(keys.iter().filter(|key| topic_matches(&pattern, key)));
        let in_sql = sandbox.column(&format!(
            "SELECT key FROM jsonb_array_elements_text('{}') key
             WHERE outbox.topic_matches('{pattern}', outbox.topic_matcher('{pattern}'), key)",
            json!(keys)
        ));
        assert_eq!(in_sql, json!(in_rust), "{pattern}");
        matches += in_rust.len() as u32;
    }
    for key in &keys {
        client.publish("topics", key, Default::default(), b"");
    }
    assert!((100..900).contains(&matches), "{matches}");
    assert_eq!(
        (0..25).map(|n| client.depth(&format!("q{n}"))).sum::<u32>(),
        matches
    );
}
