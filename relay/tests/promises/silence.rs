//! P11: work that has stopped raises an alert, fails `status --check`, and has its cause named.

use std::time::Duration;

use diesel::{Connection, PgConnection, connection::SimpleConnection};
use lapin::{BasicProperties, ExchangeKind};
use outbox_dev::{
    Sandbox, WAITING_FOR_A_LOCK,
    client::{table, text},
    http::{self, Webhook},
    process::{Process, free_port},
    proxy::Proxy,
    servers::Addresses,
    wait_until,
};
use outbox_lib::{Failure, Saga, Worker};

use crate::{Tick, deliver_ticks, formats::formats, record, send, start, ticking, wait_until_sent};

/// A relay that raises alerts after a second.
pub struct Watched {
    pub webhook: Webhook,
    pub relay: Process,
    address: String,
}

impl Watched {
    pub fn start(sandbox: &Sandbox, settings: &[(&str, &str)]) -> Self {
        let (webhook, address) = (Webhook::start(), format!("127.0.0.1:{}", free_port()));
        let own = [
            ("OUTBOX_ALERT_AGE", "1s"),
            ("OUTBOX_ALERT_URL", webhook.url.as_str()),
            ("OUTBOX_HTTP", &address),
        ];
        let relay = sandbox.relay_with(&[&own, settings].concat());
        Self {
            webhook,
            relay,
            address,
        }
    }

    pub fn metrics(&self) -> String {
        let url = format!("http://{}/metrics", self.address);
        http::request("GET", &url, "").unwrap().1
    }

    /// Waits until `status`, the webhook and the metrics all tell of this trouble.
    #[track_caller]
    pub fn expect(&self, sandbox: &Sandbox, reason: &str, words: &str) {
        sandbox.wait_for_trouble(reason, words);
        sandbox.cli_error(&["status", "--check"]);
        self.webhook.wait_for(&format!("{reason}:"));
        wait_until("the metrics to tell", || {
            let is_it = |line: &str| line.starts_with("outbox_troubles") && line.contains(reason);
            self.metrics().lines().any(is_it)
        });
    }
}

fn doctor(sandbox: &Sandbox) -> String {
    String::from_utf8(sandbox.command(&["doctor"]).output().unwrap().stdout).unwrap()
}

const BREAK_RETENTION: &str = "CREATE FUNCTION broken() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE ''an audit trigger is broken''; END';
    CREATE TRIGGER broken BEFORE DELETE ON outbox.seen EXECUTE FUNCTION broken()";

#[test]
fn any_duty_that_keeps_failing_is_named_with_its_error_until_it_works_again() {
    let sandbox = ticking();
    sandbox.run(BREAK_RETENTION);
    let watched = Watched::start(&sandbox, &[]);
    watched.expect(
        &sandbox,
        "duty_failing",
        "retention: an audit trigger is broken",
    );
    watched
        .webhook
        .wait_for("`retention`: `an audit trigger is broken`");
    assert!(watched.metrics().contains("duty=\"retention\""));
    assert!(doctor(&sandbox).contains("an audit trigger is broken"));

    let address = format!("127.0.0.1:{}", free_port());
    let console = Process::spawn(&mut sandbox.command(&["console", "--listen", &address]));
    console.wait_for_log("the console is at");
    let page = http::request("GET", &format!("http://{address}/"), "")
        .unwrap()
        .1;
    assert!(page.contains("an audit trigger is broken"), "{page}");

    sandbox.run("DROP TRIGGER broken ON outbox.seen");
    watched.webhook.wait_for("`duty_failing retention` is over");
    sandbox.wait_until_all_is_well();
}

#[test]
fn a_failing_duty_raises_its_alert_although_the_lease_is_lost_again_and_again() {
    let sandbox = ticking();
    sandbox.run(BREAK_RETENTION);
    let relay = sandbox.relay_with(&[("OUTBOX_ALERT_AGE", "10s")]);
    let mut terms = 1;
    let mut terms_with_alert = 0;
    wait_until("the alert, and one more term", || {
        // As if another relay had taken the lease, and died.
        sandbox.run(
            "UPDATE outbox.lease SET fence = fence + 1, checked_fence = fence + 1,
                 expires_at = now() + '1.7 seconds'",
        );
        terms += 1;
        wait_until("a new term", || {
            relay.log().matches("this relay is active").count() >= terms
        });
        sandbox.wait_for_count("outbox.failure WHERE name = 'retention'", 1);
        sandbox.wait_for_count(
            "outbox.lease WHERE steady_since < now() - interval '3.2 seconds'",
            1,
        );
        terms_with_alert += usize::from(relay.log().contains("ALERT duty_failing"));
        terms_with_alert == 2
    });
    assert!(!relay.log().contains("recovered"), "{}", relay.log());
}

#[test]
fn a_relay_with_no_database_posts_its_own_alert() {
    let sandbox = ticking();
    let link = Proxy::to(&sandbox.database_url);
    let watched = Watched::start(&sandbox, &[("DATABASE_URL", &link.url)]);
    link.cut();
    // The alert quotes one error. That may be from a statement that was cut off, or from a login.
    watched.webhook.wait_for("duty_failing");
    wait_until("the lease to stand for all duties", || {
        let metrics = watched.metrics();
        let is_duty = |line: &&str| line.starts_with("outbox_duty_failing_seconds{");
        matches!(Vec::from_iter(metrics.lines().filter(is_duty))[..], [line] if line.contains("lease"))
    });
    link.mend();
    watched.webhook.wait_for("is over");
    assert_eq!(sandbox.count("outbox.failure WHERE name <> 'lease'"), 0);
}

#[test]
fn a_relay_that_starts_with_no_database_posts_its_own_alert() {
    let sandbox = ticking();
    let (link, webhook) = (Proxy::to(&sandbox.database_url), Webhook::start());
    link.cut();
    let _relay = sandbox.spawn_relay(&[
        ("DATABASE_URL", &link.url),
        ("OUTBOX_ALERT_AGE", "1s"),
        ("OUTBOX_ALERT_URL", &webhook.url),
    ]);
    webhook.wait_for("cannot connect to DATABASE_URL");
    link.mend();
    webhook.wait_for("is over");
}

#[test]
fn messages_behind_a_busy_key_have_an_age_and_a_count() {
    let sandbox = ticking();
    deliver_ticks(&sandbox, 130_000, "'busy'");
    sandbox.run(
        "SELECT outbox.complete(id, claim) FROM outbox.claim('{tick}', protocol => 2);
         SELECT outbox.postpone(id, claim, '1 hour') FROM outbox.claim('{tick}', protocol => 2)",
    );
    let watched = Watched::start(&sandbox, &[]);
    watched.expect(
        &sandbox,
        "old_inbox",
        "tick: the oldest is behind an earlier message of its key",
    );
    wait_until("an estimate of the count", || {
        let status = sandbox.cli_json(&["status"]);
        status["inbox"].as_i64() > Some(125_000)
            && status["oldest_inbox_seconds"].as_f64() > Some(1.0)
    });
}

#[test]
fn a_message_ages_while_it_is_claimed_or_retried_but_not_for_a_delay_that_was_asked_for() {
    let sandbox = ticking();
    let age = || {
        sandbox.cli_json(&["status"])["oldest_inbox_seconds"]
            .as_f64()
            .unwrap()
    };
    let claim = "FROM outbox.claim('{tick}', protocol => 2)";
    deliver_ticks(&sandbox, 1, "NULL");
    sandbox.run("UPDATE outbox.inbox SET run_at = now() - interval '1 hour'");
    for statement in [
        format!("SELECT {claim}"),
        "SELECT outbox.postpone(id, claim) FROM outbox.inbox".into(),
        format!("SELECT outbox.wait_for_lock(id, claim, 'r') {claim}"),
        format!(
            "UPDATE outbox.inbox SET run_at = now(); SELECT outbox.fail(id, claim, 'e') {claim}"
        ),
    ] {
        sandbox.run(&statement);
        assert!(age() >= 3600.0, "{statement}");
    }
    sandbox.run("UPDATE outbox.inbox SET run_at = now()");
    let _worker = start(
        Worker::new(sandbox.pool())
            .event(|_, _: Tick, _| Err(Failure::later(Duration::from_secs(3600)))),
    );
    sandbox.wait_for_count("outbox.inbox WHERE run_at > now() + '50 minutes'", 1);
    assert_eq!(age(), 0.0);
}

#[test]
fn a_message_that_is_retried_or_parked_ages_in_the_outbox() {
    let sandbox = ticking();
    let watched = Watched::start(&sandbox, &[("OUTBOX_RETRY_BASE", "1h")]);
    send(&sandbox, "nowhere", "1", "");
    watched.expect(&sandbox, "old_outbox", "nowhere, is being retried");
}

#[test]
fn another_databases_read_only_error_is_shown_and_raises_an_alert() {
    let (sandbox, other) = (ticking(), ticking());
    let watched = Watched::start(&sandbox, &[]);
    let url = other.database_url.clone();
    let _worker = start(Worker::new(sandbox.pool()).event(move |_, _: Tick, _| {
        let conn = &mut PgConnection::establish(&url)?;
        Ok(conn.batch_execute("BEGIN READ ONLY; INSERT INTO ticks (n) VALUES (1)")?)
    }));
    deliver_ticks(&sandbox, 1, "NULL");
    watched.expect(&sandbox, "old_inbox", "tick");
    assert!(sandbox.cli(&["status"]).contains("read-only transaction"));

    // The worker logs a line whenever this says that the error is new.
    deliver_ticks(&other, 1, "NULL");
    let put_back = "SELECT outbox.put_back(id, claim, '0', 'read-only')
        FROM outbox.claim('{tick}', protocol => 2)";
    assert_eq!(
        [other.value(put_back), other.value(put_back)],
        [true, false]
    );
}

#[test]
fn saga_data_that_no_longer_decodes_is_reported_while_it_is_retried() {
    let sandbox = ticking();
    let watched = Watched::start(&sandbox, &[("OUTBOX_RETRY_BASE", "1h")]);
    let old = Saga::<i64>::named("order")
        .sleep("wait", Duration::from_millis(1))
        .on_completed(|_, _| Ok::<_, outbox_lib::Error>(()));
    let new = Saga::<String>::named("order")
        .sleep("wait", Duration::from_millis(1))
        .on_completed(|_, _| Ok::<_, outbox_lib::Error>(()));
    let _worker = start(Worker::new(sandbox.pool()).saga(&new));
    sandbox.with_conn(|conn| old.start(conn, 1, &7)).unwrap();
    watched.expect(
        &sandbox,
        "old_inbox",
        "outbox.saga:order:1: the oldest is being retried",
    );
    for report in [sandbox.cli(&["status"]), doctor(&sandbox)] {
        assert!(report.contains("cannot decode"), "{report}");
    }
}

#[test]
fn a_deleted_queue_and_a_missing_exchange_are_named_under_either_topology() {
    outbox_dev::needs_a_broker();
    for topology in ["declare", "existing"] {
        let sandbox = ticking();
        sandbox.relay().stop();
        let watched = Watched::start(&sandbox, &[("OUTBOX_TOPOLOGY", topology)]);
        sandbox.run("SELECT outbox.subscribe('mistyped', '#')");
        watched.expect(&sandbox, "duty_failing", "no exchange 'mistyped'");
        sandbox.client().exchange("mistyped", ExchangeKind::Topic);
        sandbox.wait_until_all_is_well();
        if topology == "existing" {
            sandbox.run("SELECT outbox.unsubscribe(pattern => 'tick')");
            watched.webhook.wait_for("may not unbind it: `tick`");
            sandbox.client().delete_queue("outbox.clock");
            watched.expect(&sandbox, "duty_failing", "no queue 'outbox.clock'");
        }
    }
}

#[test]
fn a_locked_table_is_named_and_leaves_no_sessions_behind_and_intake_goes_on() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let watched = Watched::start(&sandbox, &[]);
    watched.relay.wait_for_log("consuming");
    let mut vacuum = sandbox.hold("BEGIN; LOCK outbox.message");
    sandbox.wait_for_trouble("unchecked", "has locked the table outbox.message");
    watched.expect(&sandbox, "duty_failing", "publish");
    assert!(
        sandbox
            .client()
            .publish("outbox.events", "tick", Default::default(), b"1")
    );
    sandbox.wait_for_count("outbox.inbox", 1);
    let blocked = format!("{WAITING_FOR_A_LOCK} AND query_start < now() - interval '5 seconds'");
    assert_eq!(sandbox.count(&blocked), 0);
    vacuum.batch_execute("COMMIT").unwrap();
    send(&sandbox, "outbox.clock", "1", "");
    wait_until_sent(&sandbox);
    assert_eq!(
        watched.relay.log().matches("this relay is active").count(),
        1
    );
}

#[test]
fn status_and_the_doctor_name_a_lock_on_any_table() {
    let sandbox = ticking();
    let _vacuum = sandbox.hold("BEGIN; LOCK outbox.lease, outbox.migration");
    for report in [sandbox.cli_error(&["status", "--check"]), doctor(&sandbox)] {
        assert!(report.contains("has locked the table outbox."), "{report}");
    }
}

#[test]
fn an_old_message_that_is_known_hides_no_other_names() {
    let sandbox = ticking();
    let watched = Watched::start(&sandbox, &[]);
    deliver_ticks(&sandbox, 1, "NULL");
    watched
        .webhook
        .wait_for("`tick`: `the oldest has no live worker`");
    send(&sandbox, "outbox.clock", "1", "");
    watched
        .webhook
        .wait_for("`outbox.clock`: `the oldest has no live worker`");
}

#[test]
fn a_statement_that_the_relay_gives_up_on_is_ended() {
    let sandbox = ticking();
    sandbox.run(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_sleep(600); RETURN NULL; END';
         CREATE TRIGGER slow AFTER DELETE ON outbox.message EXECUTE FUNCTION slow()",
    );
    let _relay = sandbox.relay();
    send(&sandbox, "outbox.clock", "1", "");
    let sleeping = "SELECT min(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'PgSleep'";
    let pid = outbox_dev::wait_for("the delete", || sandbox.value(sleeping).as_i64());
    sandbox.wait_for_count(&format!("pg_stat_activity WHERE pid = {pid}"), 0);
}

#[test]
fn a_database_that_is_not_utf8_is_refused_and_an_old_one_keeps_taking_messages() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::empty(Addresses::shared(), "orders").with_encoding("LATIN1");
    let script = sandbox.cli(&["migrate", "--print-sql"]);
    let refusal = sandbox.connect().batch_execute(&script).unwrap_err();
    assert!(refusal.to_string().contains("use a UTF8 database"));

    let first_release = std::fs::read_to_string(formats().join("9/database.sql")).unwrap();
    sandbox.connect().batch_execute(&first_release).unwrap();
    let (watched, client) = (Watched::start(&sandbox, &[]), sandbox.client());
    for name in ["Łukasz", "Zoë"] {
        let headers = table([("name", text(name)), ("city", text("Köln"))]);
        let properties = BasicProperties::default().with_type("tick".into());
        assert!(client.publish("", "outbox.orders", properties.with_headers(headers), b"1"));
    }
    let named = "outbox.inbox WHERE headers ->> 'city' = 'Köln'";
    sandbox.wait_for_count(named, 2);
    assert_eq!(
        sandbox.column(&format!(
            "SELECT headers ->> 'name' FROM {named} ORDER BY id"
        )),
        serde_json::json!(["%C5%81ukasz", "Zoë"])
    );
    watched.webhook.wait_for("text_escaped");
    assert!(doctor(&sandbox).contains("the encoding LATIN1"));
}

#[test]
fn a_full_inbox_pauses_intake_and_says_so() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    // These are not due, so they do not count.
    sandbox.run(
        "SELECT count(outbox.enqueue('clock', '1', 'outbox.commands', deliver_at => '2999-01-01'))
         FROM generate_series(1, 100)",
    );
    let (watched, client) = (
        Watched::start(&sandbox, &[("OUTBOX_MAX_INBOX", "50")]),
        sandbox.client(),
    );
    let mut sent = 0;
    wait_until("intake to pause", || {
        sent += i64::from(client.publish(
            "",
            "outbox.clock",
            BasicProperties::default().with_type("tick".into()),
            b"1",
        ));
        sent > 50 && client.depth("outbox.clock") > 20
    });
    watched.expect(&sandbox, "inbox_full", "the limit is 50");
    let _worker = start(Worker::new(sandbox.pool()).event(record));
    sandbox.wait_for_count("ticks", sent);
    sandbox.wait_until_all_is_well();
}
