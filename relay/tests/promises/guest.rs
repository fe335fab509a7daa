//! P13: the schema lives with its owner's replication, dumps, test cleaners and poolers.

use diesel::connection::SimpleConnection;
use outbox_dev::{
    Sandbox,
    process::{free_port, output},
    servers::{Addresses, Postgres, pgbouncer, postgres_program},
    wait_until,
};
use outbox_lib::Worker;
use serde_json::json;

use crate::{formats::formats, record, send, start, texts, ticking, wait_until_sent};

outbox_dev::on_each_transport!(retention_works_under_a_publication_of_all_tables);

fn retention_works_under_a_publication_of_all_tables() {
    let sandbox = ticking();
    let unidentified = "SELECT relname FROM pg_class
        WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'r' AND relreplident <> 'f'
          AND oid NOT IN (SELECT indrelid FROM pg_index WHERE indisprimary)";
    assert_eq!(sandbox.column(unidentified), json!([]));
    sandbox.run(
        "CREATE PUBLICATION everything FOR ALL TABLES;
         INSERT INTO outbox.audit (at, command, who, action, targets)
         VALUES ('2000-01-01', 1, 'a', 'replay', '{}')",
    );
    let _relay = sandbox.relay();
    sandbox.wait_for_count("outbox.audit", 0);
}

fn truncate_everything(sandbox: &Sandbox) {
    let tables = "SELECT string_agg('outbox.' || tablename, ',') FROM pg_tables
        WHERE schemaname = 'outbox'";
    let truncate = format!(
        "TRUNCATE {} RESTART IDENTITY",
        sandbox.value(tables).as_str().unwrap()
    );
    // It may deadlock with a relay that is running.
    wait_until("the truncation", || sandbox.try_run(&truncate).is_ok());
}

fn delivers(sandbox: &Sandbox, text: &str) {
    let client = sandbox.client();
    client.queue(text);
    send(sandbox, text, text, "");
    assert_eq!(client.get(text).text(), text);
}

#[test]
fn a_schema_only_dump_works_after_migrate_or_run_or_the_script() {
    outbox_dev::needs_a_broker();
    let original = ticking();
    let dump = output(postgres_program("pg_dump").args(["--schema-only", &original.database_url]));
    // These lines are for psql.
    let dump = Vec::from_iter(dump.lines().filter(|line| !line.starts_with('\\'))).join("\n");
    for way in ["migrate", "run", "script"] {
        let copy = Sandbox::empty(Addresses::shared(), "clock");
        copy.connect().batch_execute(&dump).unwrap();
        assert!(copy.cli_error(&["status"]).contains("lost its own rows"));
        match way {
            "migrate" => drop(copy.cli(&["migrate"])),
            "script" => copy.run(&copy.cli(&["migrate", "--print-sql"])),
            _ => drop(copy.relay_with(&[("OUTBOX_NO_MIGRATE", "true")])),
        }
        assert_eq!(copy.schema_version(), original.schema_version());
        let _worker = start(Worker::new(copy.pool()).event(record));
        let _relay = copy.relay();
        delivers(&copy, way);
    }
}

#[test]
fn a_test_cleaner_may_truncate_every_table_even_of_the_first_release() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::empty(Addresses::shared(), "orders");
    let first_release = std::fs::read_to_string(formats().join("9/database.sql")).unwrap();
    sandbox.connect().batch_execute(&first_release).unwrap();
    truncate_everything(&sandbox);
    let _relay = sandbox.relay();
    delivers(&sandbox, "before");
    truncate_everything(&sandbox);
    delivers(&sandbox, "after");
    assert_eq!(sandbox.value("SELECT name FROM outbox.service"), "orders");
}

#[test]
fn a_truncated_schema_says_what_to_do_and_remembers_its_services_name() {
    let sandbox = Sandbox::new("orders");
    truncate_everything(&sandbox);
    let saga = outbox_lib::Saga::<Vec<i64>>::named("s").step("a", crate::suite::sagas::says("a"));
    let error = sandbox
        .with_conn(|conn| saga.start(conn, 1, &vec![]))
        .unwrap_err();
    assert!(error.to_string().contains("call migrate"), "{error}");
    let name = sandbox.with_conn(|conn| outbox_lib::migrate(conn, None));
    name.unwrap();
    assert_eq!(sandbox.value("SELECT name FROM outbox.service"), "orders");
}

#[test]
fn sequences_that_a_move_has_left_behind_are_raised_and_order_holds() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let client = sandbox.client();
    let mut relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    send(&sandbox, "nowhere", "dead", "");
    send(&sandbox, "outbox.clock", "waiting", "");
    sandbox.wait_for_count("outbox.dead_letter", 1);
    sandbox.wait_for_count("outbox.inbox", 1);
    relay.stop();
    client.queue("q");
    let keyed = ", ordering_key => 'k'";
    send(&sandbox, "q", "before the move", keyed);
    let restart = "SELECT string_agg(format('ALTER SEQUENCE outbox.%I RESTART', sequencename), ';')
        FROM pg_sequences WHERE schemaname = 'outbox'";
    sandbox.run(sandbox.value(restart).as_str().unwrap());
    send(&sandbox, "nowhere", "dead too", "");
    let mut writer = sandbox.hold(&format!(
        "BEGIN; SELECT outbox.enqueue('q', 'after it', ''{keyed})"
    ));
    sandbox.cli(&["migrate"]);
    writer.batch_execute("COMMIT").unwrap();

    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    send(&sandbox, "outbox.clock", "new", "");
    sandbox.wait_for_count("outbox.dead_letter", 2);
    sandbox.wait_for_count("outbox.inbox", 2);
    wait_until_sent(&sandbox);
    assert_eq!(client.depth("q"), 2);
    assert_eq!(texts(client.take("q", 2)), ["before the move", "after it"]);
}

#[test]
fn the_relay_follows_a_failover_behind_pgbouncer() {
    outbox_dev::needs_a_broker();
    let mut primary = Postgres::start();
    let mut sandbox = Sandbox::on(Addresses::shared().on(&primary), "orders");
    let standby = primary.standby(free_port());
    let on_standby = sandbox.database_url.replace(
        &format!(":{}/", primary.port),
        &format!(":{}/", standby.port),
    );
    let (Some((_first, first)), Some((_second, second))) =
        (pgbouncer(&sandbox.database_url), pgbouncer(&on_standby))
    else {
        return;
    };
    let host = |url: &str| url.split(['@', '/']).nth(3).unwrap().to_owned();
    let both = first.replace(
        &host(&first),
        &format!("{},{}", host(&first), host(&second)),
    );
    // The manual of 0.1.0 advised this setting.
    let both = format!("{both}?target_session_attrs=read-write");
    let _relay = sandbox.relay_with(&[("DATABASE_URL", &both)]);
    delivers(&sandbox, "before");

    primary.crash();
    standby.promote();
    sandbox.database_url = on_standby;
    delivers(&sandbox, "after");
    output(sandbox.command(&["status"]).env("DATABASE_URL", &second));
}

#[test]
fn commands_read_from_a_standby_that_the_url_asks_for_and_the_relay_never_uses_it() {
    outbox_dev::needs_a_broker();
    let primary = Postgres::start();
    let sandbox = Sandbox::on(Addresses::shared().on(&primary), "orders");
    send(&sandbox, "q", "waiting", "");
    let standby = primary.standby(free_port());
    let [primary_host, standby_host] =
        [&primary, &standby].map(|s| format!("127.0.0.1:{}", s.port));
    let url =
        |hosts: &str, settings: &str| sandbox.database_url.replace(&primary_host, hosts) + settings;
    let error = sandbox.cli_error(&["status", "--database-url", &url(&standby_host, "")]);
    assert!(error.contains("add target_session_attrs=any"), "{error}");

    let chosen = url(&standby_host, "?target_session_attrs=any");
    let status = sandbox.cli_json(&["status", "--database-url", &chosen]);
    assert_eq!(status["pending"], 1, "{status}");
    for command in [["dead", "list"], ["saga", "list"], ["topology", "print"]] {
        sandbox.cli(&[&command[..], &["--database-url", &chosen]].concat());
    }

    let both = format!("{standby_host},{primary_host}");
    let both = url(&both, "?target_session_attrs=prefer-standby");
    let _relay = sandbox.relay_with(&[("DATABASE_URL", &both)]);
    delivers(&sandbox, "through the primary");
}

#[test]
fn a_deleted_command_exchange_is_bound_again() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let (relay, client) = (sandbox.relay(), sandbox.client());
    relay.wait_for_log("consuming");
    let exchange = format!("exchanges/{}/outbox.commands", sandbox.host.name);
    sandbox.host.manage("DELETE", &exchange, json!({}));
    // As another service's relay would.
    client.exchange("outbox.commands", lapin::ExchangeKind::Direct);
    wait_until("the binding", || {
        client.publish("outbox.commands", "clock", Default::default(), b"1")
    });
}

#[test]
fn the_tools_are_right_under_a_proxy_a_certificate_login_and_topic_permissions() {
    let sandbox = ticking();
    let address = format!("127.0.0.1:{}", free_port());
    let _relay = sandbox.relay_with(&[("OUTBOX_HTTP", &address)]);
    let proxy = outbox_dev::proxy::Proxy::to(&sandbox.database_url);
    proxy.cut();
    let mut probe = sandbox.command(&["probe", "--http", &address]);
    probe.env("HTTPS_PROXY", format!("http://127.0.0.1:{}", proxy.port));
    output(probe.env_remove("NO_PROXY").env_remove("no_proxy"));

    let by_certificate = "amqps://broker.invalid?auth_mechanism=external";
    let print = ["topology", "print", "--amqp-url", by_certificate];
    assert!(sandbox.cli_error(&print).contains("--user"));
    assert!(
        !sandbox
            .cli(&[&print[..], &["--user", "CN=clock"]].concat())
            .contains("guest")
    );

    let (host, user) = (&sandbox.host, &sandbox.host.name);
    let url = host.add_user();
    host.permit_everything(user);
    let own_events = json!({"exchange": "outbox.events", "write": "^tick$", "read": ".*"});
    host.manage(
        "PUT",
        &format!("topic-permissions/{user}/{user}"),
        own_events,
    );
    sandbox.cli(&["doctor", "--amqp-url", &url]);
}
