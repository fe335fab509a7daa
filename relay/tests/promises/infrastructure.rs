//! Other people's servers, roles and settings.

use outbox_dev::{
    Sandbox,
    client::Client,
    process::{Folder, Process, free_port, output},
    sandbox::{pool, unique_name, with_login},
    servers::{Addresses, Postgres, RabbitMq, certificates::Certificates, pgbouncer},
};
use outbox_lib::Worker;
use serde_json::{Value, json};

use crate::{record, send, start, ticking};

fn round_trip(sandbox: &Sandbox, count: i64) {
    sandbox.run(&format!(
        "SELECT count(outbox.enqueue('tick', n::text, ordering_key => (n % 5)::text))
         FROM generate_series(1, {count}) n"
    ));
    sandbox.wait_for_count("ticks", count);
    assert_eq!(sandbox.count("outbox.dead_letter"), 0);
}

#[test]
fn tls_is_verified_both_ways_on_both_links() {
    outbox_dev::needs_a_broker();
    let (certificates, strangers, port) = (
        Certificates::generate(),
        Certificates::generate(),
        free_port(),
    );
    let (postgres, rabbitmq) = (
        Postgres::start_with_tls(&certificates),
        RabbitMq::start_with_tls(&certificates, port),
    );
    let [ca, cert, key] =
        ["ca.pem", "client.pem", "client.key"].map(|name| certificates.path(name));
    let mut servers = Addresses::of(&postgres, &rabbitmq);
    servers.database = format!(
        "{}?sslmode=verify-full&sslrootcert={ca}&sslcert={cert}&sslkey={key}",
        servers.database.replace("127.0.0.1", "localhost")
    );
    let sandbox = Sandbox::on(servers, "clock");
    sandbox.run("SELECT outbox.subscribe(pattern => 'tick'); SELECT outbox.enqueue('tick', '1')");
    let secure = sandbox.amqp_url.replace("amqp:", "amqps:").replace(
        &format!("127.0.0.1:{}", rabbitmq.port),
        &format!("localhost:{port}"),
    );
    let good = format!("{secure}?cacertfile={ca}&certfile={cert}&keyfile={key}");

    for (variable, bad) in [
        ("AMQP_URL", good.replace(&ca, &strangers.path("ca.pem"))),
        ("AMQP_URL", good.replace("localhost", "127.0.0.1")),
        ("AMQP_URL", format!("{secure}?cacertfile={ca}")),
        (
            "DATABASE_URL",
            sandbox.database_url.replace(&ca, &strangers.path("ca.pem")),
        ),
    ] {
        let mut relay = sandbox.spawn_relay(&[(variable, &bad)]);
        relay.wait_for_log(&format!("cannot connect to {variable}"));
        relay.stop();
    }
    assert_eq!(sandbox.count("outbox.message"), 1);
    let _relay = sandbox.relay_with(&[("AMQP_URL", &good)]);
    sandbox.wait_for_count("outbox.inbox", 1);
}

outbox_dev::on_each_transport!(everything_works_through_pgbouncer_in_transaction_mode);

fn everything_works_through_pgbouncer_in_transaction_mode() {
    let sandbox = ticking();
    let Some((_pooler, url)) = pgbouncer(&sandbox.database_url) else {
        return;
    };
    #[derive(Debug)]
    struct Unnamed;
    impl diesel::r2d2::CustomizeConnection<diesel::PgConnection, diesel::r2d2::Error> for Unnamed {
        fn on_acquire(&self, conn: &mut diesel::PgConnection) -> Result<(), diesel::r2d2::Error> {
            diesel::Connection::set_prepared_statement_cache_size(
                conn,
                diesel::connection::CacheSize::Disabled,
            );
            Ok(())
        }
    }
    let pool = outbox_lib::Pool::builder()
        .connection_customizer(Box::new(Unnamed))
        .build(diesel::r2d2::ConnectionManager::new(&url))
        .unwrap();
    let (relay, _standby) = (
        sandbox.relay_with(&[("DATABASE_URL", &url)]),
        sandbox.spawn_relay(&[("DATABASE_URL", &url)]),
    );
    let _worker = start(Worker::new(pool).event(record));
    round_trip(&sandbox, 500);
    assert!(
        output(sandbox.command(&["doctor"]).env("DATABASE_URL", &url)).contains("through a pooler")
    );
    assert!(
        !relay.log().contains("prepared statement"),
        "{}",
        relay.log()
    );
}

outbox_dev::on_each_transport!(the_databases_own_defaults_do_not_matter);

fn the_databases_own_defaults_do_not_matter() {
    let sandbox = ticking();
    for setting in [
        "default_transaction_isolation = serializable",
        "timezone = 'Asia/Kathmandu'",
        "datestyle = 'SQL, DMY'",
        "search_path = public, outbox",
        "synchronous_commit = off",
    ] {
        sandbox.run(&format!(
            "ALTER DATABASE {} SET {setting}",
            sandbox.database
        ));
    }
    let _relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    let _workers = [(); 2].map(|()| start(Worker::new(sandbox.pool()).event(record)));
    round_trip(&sandbox, 500);
}

#[test]
fn the_documented_grants_are_enough_and_nobody_is_a_superuser() {
    let (sandbox, prefix) = (Sandbox::empty(Addresses::shared(), "clock"), unique_name());
    let [owner, service, relay] =
        ["owner", "service", "relay"].map(|role| format!("{prefix}_{role}"));
    let url = |role: &str| with_login(&sandbox.database_url, role, "pw");
    [&owner, &service, &relay]
        .iter()
        .for_each(|role| sandbox.run(&format!("CREATE ROLE {role} LOGIN PASSWORD 'pw'")));
    let manual = include_str!("../../../docs/operations.md");
    let block = |first_line: &str| {
        let sql = manual
            .split("```")
            .find(|block| block.contains(first_line))
            .unwrap()
            .trim_start_matches("sql");
        sql.replace("orders_db", &sandbox.database)
            .replace("orders_", &format!("{prefix}_"))
    };
    assert!(
        sandbox
            .cli_error(&["migrate", "--database-url", &url(&owner)])
            .contains("CREATE SCHEMA outbox AUTHORIZATION")
    );
    sandbox.run(&block("-- As an administrator"));
    sandbox.run(&format!(
        "ALTER DEFAULT PRIVILEGES FOR ROLE {owner} REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC"
    ));
    let script = output(
        sandbox
            .command(&["migrate", "--print-sql"])
            .env_remove("DATABASE_URL"),
    );
    let as_owner =
        &mut <diesel::PgConnection as diesel::Connection>::establish(&url(&owner)).unwrap();
    diesel::connection::SimpleConnection::batch_execute(
        as_owner,
        &(script + &block("-- As the owner")),
    )
    .unwrap();
    sandbox.run("CREATE TABLE ticks (n bigint); GRANT ALL ON ticks TO PUBLIC");
    {
        let _worker = start(Worker::new(pool(&url(&service), 3)).event(record));
        let _relay = sandbox.relay_with(&[("DATABASE_URL", &url(&relay))]);
        outbox_lib::Message::enqueue(&crate::Tick(1), &mut pool(&url(&service), 1).get().unwrap())
            .unwrap();
        sandbox.wait_for_count("ticks", 1);
        sandbox.cli(&["doctor", "--database-url", &url(&relay)]);
    }
    sandbox.run(&format!(
        "REVOKE EXECUTE ON FUNCTION outbox.store FROM {relay}"
    ));
    let report = sandbox
        .command(&["doctor", "--database-url", &url(&relay)])
        .output();
    let report = String::from_utf8(report.unwrap().stdout).unwrap();
    assert!(
        report.contains("lacks EXECUTE on 1 functions, such as store"),
        "{report}"
    );
    sandbox.run(&format!(
        "DROP OWNED BY {owner}, {service}, {relay} CASCADE; DROP ROLE {owner}, {service}, {relay}"
    ));
}

/// Applies what `topology print` says, and returns the URL of a user that may do no more.
fn restricted(sandbox: &Sandbox, arguments: &[&str]) -> String {
    let user = &sandbox.host.name;
    let definitions: Value = serde_json::from_str(
        &sandbox.cli(&[&["topology", "print", "--user", user], arguments].concat()),
    )
    .unwrap();
    let url = sandbox.host.add_user();
    sandbox.host.manage("POST", "definitions", definitions);
    url
}

#[test]
fn a_broker_user_that_may_not_configure_uses_what_is_there() {
    outbox_dev::needs_a_broker();
    let sandbox = ticking();
    let url = restricted(&sandbox, &[]);
    let mut confused = sandbox.spawn_relay(&[("AMQP_URL", &url)]);
    confused.wait_for_log("OUTBOX_TOPOLOGY=existing");
    confused.stop();
    let _relay = sandbox.relay_with(&[
        ("AMQP_URL", &url),
        ("OUTBOX_TOPOLOGY", "existing"),
        ("OUTBOX_MAX_ATTEMPTS", "1"),
    ]);
    let _worker = start(Worker::new(sandbox.pool()).event(record));
    round_trip(&sandbox, 10);
    sandbox.run("SELECT outbox.enqueue('k', '', 'amq.topic')");
    assert_eq!(
        sandbox
            .client()
            .get("outbox.dead")
            .header_text("outbox-reason"),
        "refused"
    );
}

#[test]
fn publishing_alone_needs_no_object_of_ours() {
    outbox_dev::needs_a_broker();
    let sandbox = Sandbox::new("orders");
    let url = restricted(&sandbox, &["--publish-only", "--publishes-to", "amq.topic"]);
    let client = sandbox.client();
    client.queue("q").bind("q", "amq.topic", "#");
    let _relay = sandbox.relay_with(&[("AMQP_URL", &url), ("OUTBOX_PUBLISH_ONLY", "true")]);
    sandbox.run("SELECT outbox.enqueue('k', 'hello', 'amq.topic')");
    assert_eq!(client.get("q").text(), "hello");
    assert!(
        !sandbox
            .host
            .manage(
                "GET",
                &format!("exchanges/{}", sandbox.host.name),
                json!({})
            )
            .to_string()
            .contains("outbox.")
    );
}

#[test]
fn a_queue_that_exists_is_consumed_as_it_is() {
    outbox_dev::needs_a_broker();
    for (queue, settings) in [
        ("legacy", &[("OUTBOX_QUEUE", "legacy")][..]),
        ("outbox.orders", &[]),
    ] {
        let sandbox = Sandbox::new("orders");
        let client = sandbox.client();
        assert!(
            client
                .queue(queue)
                .publish("", queue, Default::default(), b"old")
        );
        let _relay = sandbox.relay_with(settings);
        sandbox.wait_for_count("outbox.inbox WHERE payload = 'old'", 1);
    }
}

#[test]
fn settings_come_from_a_dotenv_file_and_secret_files_and_name_several_brokers() {
    outbox_dev::needs_a_broker();
    let (sandbox, folder) = (
        Sandbox::empty(Addresses::shared(), "orders"),
        Folder::create(),
    );
    let client = Client::connect(&sandbox.amqp_url);
    client.queue("q");
    let secret = folder.write(
        "amqp",
        format!("amqp://127.0.0.1:{}, {}\n", free_port(), sandbox.amqp_url),
    );
    let url = sandbox.database_url.replace("postgres://", "postgresql://");
    folder.write(
        ".env",
        format!(
            "\u{feff}# ours\r\nDATABASE_URL=\"{url}\"\r\nexport \
         AMQP_URL_FILE='{}'\r\nOUTBOX_RETRY_BASE=\"30 \
         sec\"\r\nOUTBOX_ALERT_URL=\r\nOUTBOX_MAX_ATTEMPTS=\r\n",
            secret.display()
        ),
    );
    let relay = Process::spawn(
        sandbox
            .command(&["run"])
            .env_remove("DATABASE_URL")
            .env_remove("AMQP_URL")
            .current_dir(folder.path()),
    );
    relay.wait_for_log("publishing");
    send(&sandbox, "q", "hello", "");
    assert_eq!(client.get("q").text(), "hello");
    assert_eq!(
        sandbox.value("SELECT retry_base FROM outbox.service"),
        "00:00:30"
    );

    folder.write(
        ".env",
        "# ours\r\nOUTBOX_LOG=info\r\nOUTBOX_RETRY_BASE=30 sec\r\n",
    );
    let complaint = sandbox
        .command(&["status"])
        .current_dir(folder.path())
        .output()
        .unwrap()
        .stderr;
    assert!(String::from_utf8(complaint).unwrap().contains("line 3 of"));
}
