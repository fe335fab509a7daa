//! Several services in one database, and delivery with no broker.

use diesel::connection::SimpleConnection;
use outbox_dev::{
    Sandbox,
    process::{output, program},
    sandbox::{unique_name, with_login},
    servers::pgbouncer,
};
use serde_json::json;

use crate::wait_until_sent;

fn without_broker(service: &str) -> Sandbox {
    let mut sandbox = Sandbox::new(service);
    sandbox.has_broker = false;
    sandbox
}

#[test]
fn a_service_uses_only_its_own_schema_also_through_a_pooler() {
    let first = Sandbox::new("orders");
    // This name is a keyword.
    let second = first.in_same_database("order");
    first.run("DROP SCHEMA outbox CASCADE");
    second.run(include_str!("../../../../examples/balance/setup.sql"));
    let pooler = pgbouncer(&second.database_url);
    let url = pooler.as_ref().map_or(&second.database_url, |(_, url)| url);
    let _relay = second.relay_with(&[("DATABASE_URL", url)]);
    let mut service = program("balance");
    output(
        service
            .env("DATABASE_URL", &second.database_url)
            .env("OUTBOX_SCHEMA", " order\n"),
    );
    second.wait_for_count("outbox.inbox", 1);
    for command in [
        "status",
        "audit",
        "schedules",
        "dead summary",
        "saga list",
        "lock list",
    ] {
        second.cli(&Vec::from_iter(command.split(' ')));
    }
    let checks = second.cli(&["doctor"]);
    assert!(
        ["grants", "order", "bloat"]
            .iter()
            .all(|check| checks.contains(&format!("ok       {check}")))
    );

    first.run("CREATE SCHEMA taken; CREATE TABLE taken.accounts ()");
    for (schema, words) in [
        ("taken", "other things"),
        ("Orders", "small letters"),
        ("public", "may not"),
    ] {
        let error = first.cli_error(&["migrate", "--schema", schema]);
        assert!(error.contains(words), "{error}");
    }
    let too_late = outbox_lib::set_schema("other").unwrap_err();
    assert!(too_late.to_string().contains("already uses"));
}

#[test]
fn with_no_broker_messages_are_routed_as_the_broker_would() {
    let orders = without_broker("orders");
    let stock = orders.in_same_database("stock");
    orders.run("SELECT outbox.subscribe('outbox.dlx', 'dead.#')");
    stock.run("SELECT outbox.subscribe(pattern => 'order.*')");
    let _relay = orders.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "2")]);
    orders.run(
        "SELECT outbox.enqueue('order.placed', '', ordering_key => 'k', headers => '{\"a\": 1}'),
             outbox.enqueue('stock', '', 'outbox.commands', properties => '{\"type\": \"count\"}'),
             outbox.enqueue('nobody.listens', '', mandatory => false),
             outbox.enqueue('a-plain-queue', '', ''),
             outbox.enqueue('order.placed.late', '', ordering_key => 'blocked'),
             outbox.enqueue('order.paid', '', ordering_key => 'blocked')",
    );
    orders.wait_for_count("outbox.dead_letter WHERE reason = 'unroutable'", 2);
    orders.wait_for_count("outbox.inbox WHERE exchange = 'outbox.dlx'", 2);
    let received = "SELECT concat_ws(' ', sender, name, ordering_key, headers -> 'a')
        FROM outbox.inbox ORDER BY 1";
    assert_eq!(
        stock.column(received),
        json!(["orders count", "orders order.placed k 1"])
    );
    assert!(orders.cli(&["status"]).contains("through PostgreSQL"));

    let mut doctor = orders.command(&["doctor"]);
    assert!(output(doctor.env_remove("OUTBOX_NO_BROKER")).contains("none is used"));
    stock.run("UPDATE outbox.service SET has_broker = true");
    orders.wait_for_trouble("neighbour_unreachable", "uses a broker");

    let mut missing = orders.command(&["run"]);
    let error = missing
        .env_remove("OUTBOX_NO_BROKER")
        .output()
        .unwrap()
        .stderr;
    assert!(String::from_utf8_lossy(&error).contains("AMQP_URL is not set"));
}

#[test]
fn a_locked_inbox_holds_up_only_its_own_messages_and_uses_no_attempts() {
    let orders = without_broker("orders");
    let stock = orders.in_same_database("stock");
    orders.run("SELECT outbox.subscribe(pattern => '#')");
    stock.run("SELECT outbox.subscribe(pattern => 'shared')");
    let _relay = orders.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1"), ("OUTBOX_ALERT_AGE", "2s")]);
    let mut lock = orders.hold("BEGIN; LOCK stock.inbox");
    orders.run(
        "SELECT outbox.enqueue(name, n::text, ordering_key => name)
         FROM generate_series(1, 50) n, unnest('{shared,own}'::text[]) name ORDER BY n",
    );
    orders.wait_for_count("outbox.inbox WHERE name = 'own'", 50);
    orders.wait_for_trouble("duty_failing", "inbox of the schema stock");
    lock.batch_execute("COMMIT").unwrap();
    wait_until_sent(&orders);
    let numbers = "SELECT encode(payload, 'escape')::int FROM outbox.inbox
        WHERE name = 'shared' ORDER BY id";
    for service in [&orders, &stock] {
        assert_eq!(service.column(numbers), json!(Vec::from_iter(1..=50)));
    }
    outbox_dev::wait_until("the trouble to end", || {
        !orders.cli(&["status"]).contains("inbox of the schema")
    });
}

#[test]
fn services_with_their_own_roles_need_the_documented_grants_and_are_told_so() {
    let orders = without_broker("orders");
    let stock = orders.in_same_database("stock");
    let [sender, receiver] = [(); 2].map(|()| unique_name());
    let grant = |schema: &str, role: &str| {
        orders.run(&format!(
            "GRANT USAGE ON SCHEMA {schema} TO {role};
             GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role};
             GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {role};
             GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} TO {role}"
        ));
    };
    orders.run(&format!(
        "CREATE ROLE {sender} LOGIN PASSWORD 'pw'; CREATE ROLE {receiver};
         ALTER SCHEMA stock OWNER TO {receiver}"
    ));
    grant("outbox", &sender);
    orders.run("SELECT outbox.subscribe(pattern => 'e')");
    stock.run("SELECT outbox.subscribe(pattern => 'e')");
    let url = with_login(&orders.database_url, &sender, "pw");
    let relay = orders.relay_with(&[("DATABASE_URL", &url)]);
    orders.run("SELECT outbox.enqueue('e', '')");
    orders.wait_for_trouble(
        "neighbour_unreachable",
        "stock wait, since its owner has no right",
    );
    grant("outbox", &receiver);
    orders.wait_for_trouble(
        "neighbour_unreachable",
        "stock wait, since it cannot be read",
    );
    orders.wait_for_count("outbox.parked WHERE attempts = 0", 1);
    grant("stock", &sender);
    stock.wait_for_count("outbox.inbox", 1);
    assert_eq!(orders.count("outbox.inbox"), 1);
    drop(relay);
    orders.run(&format!(
        "DROP OWNED BY {sender}, {receiver} CASCADE; DROP ROLE {sender}, {receiver}"
    ));
}
