//! Recurring messages.

use std::{thread, time::Duration};

use diesel::Connection;
use outbox_dev::{Sandbox, process::Signal, wait_until};
use outbox_lib::{
    Message,
    testing::{self, Kit},
};
use serde_json::json;

use crate::{Tick, record, ticking};

/// The seconds of the ticks in the inbox, in order.
fn ticks(sandbox: &Sandbox) -> Vec<i64> {
    let ticks = "SELECT extract(epoch FROM (headers ->> 'outbox-tick')::timestamptz)::bigint
        FROM outbox.inbox ORDER BY 1";
    serde_json::from_value(sandbox.column(ticks)).unwrap()
}

#[test]
fn three_relays_that_are_killed_at_random_fire_each_tick_once() {
    let sandbox = ticking();
    // Intake would hide a tick that fired twice, so count at the source.
    sandbox.run(
        "CREATE TABLE fired (id text, tick timestamptz, at timestamptz DEFAULT clock_timestamp());
         CREATE FUNCTION count_tick() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO fired VALUES (NEW.message_id, (NEW.headers ->> 'outbox-tick')::timestamptz);
             RETURN NULL; END $$;
         CREATE TRIGGER count_tick AFTER INSERT ON outbox.message
             FOR EACH ROW EXECUTE FUNCTION count_tick()",
    );
    let save = "SELECT outbox.schedule('beat', '*/3 * * * * *', 'UTC', 'tick', '1')";
    let mut relays = [
        sandbox.relay(),
        sandbox.spawn_relay(&[]),
        sandbox.spawn_relay(&[]),
    ];
    let (mut random, mut kills) = (fastrand::Rng::with_seed(16), 0);
    while sandbox.count("fired") < 5 {
        sandbox.run(save);
        thread::sleep(Duration::from_millis(random.u64(300..2000)));
        let relay = &mut relays[random.usize(..3)];
        relay.signal(Signal::SIGKILL);
        *relay = sandbox.spawn_relay(&[]);
        kills += 1;
        assert!(kills < 100, "no tick fires");
    }
    sandbox.run("SELECT outbox.unschedule('beat')");
    let fired = sandbox.count("fired");
    sandbox.wait_for_count("outbox.inbox", fired);
    // A tick may be missing only if it had passed before the last one fired.
    let wrong = "(SELECT tick, lag(tick) OVER by_tick AS last, lag(at) OVER by_tick AS last_at
            FROM fired WINDOW by_tick AS (ORDER BY tick)) t
        WHERE tick = last OR tick - interval '3 s' > last_at";
    assert_eq!(sandbox.count(wrong), 0);
    assert!(ticks(&sandbox).iter().all(|second| second % 3 == 0));
}

#[test]
fn missed_ticks_collapse_into_one_and_saving_again_loses_none() {
    let sandbox = ticking();
    let save = "SELECT outbox.schedule('yearly', '@yearly', 'Asia/Tokyo', 'tick', '1')";
    sandbox.run(&format!(
        "{save}; UPDATE outbox.recurring SET since = '2020-06-01', look_at = '2020-12-31'; {save}"
    ));
    let _relay = sandbox.relay();
    sandbox.wait_for_count("outbox.recurring WHERE look_at > now()", 1);
    crate::wait_until_sent(&sandbox);
    sandbox.wait_for_count("outbox.inbox", 1);
    let id = sandbox.value("SELECT message_id FROM outbox.inbox");
    assert_eq!(id, "yearly@2020-12-31T15:00:00Z");
    let next = sandbox.cli_json(&["schedules"])[0]["next_tick"].to_string();
    assert!(next.contains("-12-31T15:00:00"), "{next}");
}

#[test]
fn a_schedule_that_cannot_fire_is_refused_or_raises_an_alert_and_stops_no_other() {
    let sandbox = ticking();
    for (cron, zone, words) in [
        ("61 * * * *", "UTC", "cron expression"),
        ("0 0 30 2 *", "UTC", "matches no date"),
        ("@daily", "Mars/Olympus", "no time zone"),
    ] {
        let saved = Tick(1)
            .outgoing()
            .schedule(&mut sandbox.connect(), "s", cron, zone);
        let error = saved.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    let save = |name: &str, cron: &str, more: &str| {
        sandbox.try_run(&format!(
            "SELECT outbox.schedule('{name}', '{cron}', 'UTC', 'tick'{more})"
        ))
    };
    assert!(save("s", "daily", "").unwrap_err().contains("five fields"));
    assert!(
        save("s", "@daily", ", headers => '1'")
            .unwrap_err()
            .contains("JSON object")
    );

    save("bad", "61 * * * *", "").unwrap();
    save("good", "* * * * * *", "").unwrap();
    let _relay = sandbox.relay();
    sandbox.wait_for_trouble("failing_schedule", "bad: its cron expression");
    wait_until("the other's ticks", || ticks(&sandbox).len() > 1);
    save("bad", "@daily", "").unwrap();
    sandbox.wait_for_count("outbox.recurring WHERE error IS NOT NULL", 0);
}

#[test]
fn the_kit_fires_a_year_of_ticks_through_both_changes_of_the_clocks() {
    let sandbox = ticking();
    let conn = &mut sandbox.connect();
    conn.begin_test_transaction().unwrap();
    let mut kit = Kit::new(conn, testing::worker().event(record)).unwrap();
    // The clocks change on Sundays, at this time.
    let weekly = Tick(1).outgoing();
    weekly
        .schedule(kit.conn(), "weekly", "30 2 * * SUN", "Europe/Warsaw")
        .unwrap();
    kit.advance(Duration::from_hours(24 * 364)).unwrap();
    let times = Vec::from_iter(kit.all_sent().unwrap().iter().map(|sent| &sent.id[18..23]));
    assert!((51..=53).contains(&times.len()), "{times:?}");
    let at = |time| times.iter().filter(|sent| **sent == time).count();
    assert_eq!(at("00:30") + at("01:30") + at("01:00"), times.len());
    assert!(at("00:30") > 25 && at("01:30") > 15, "{}", json!(times));
}
