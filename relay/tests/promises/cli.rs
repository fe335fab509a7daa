//! The commands, and what they must never print.

use std::thread;

use outbox_dev::{
    Sandbox,
    process::{Folder, Process, free_port},
    sandbox::with_login,
    servers::Addresses,
    wait_until,
};
use outbox_lib::{Message, Worker};
use serde_json::json;

use crate::{Tick, record, start, ticking};

#[test]
fn migrating_is_safe_twice_and_at_once_and_records_the_name() {
    let sandbox = Sandbox::empty(Addresses::shared(), "orders");
    assert!(
        sandbox
            .cli_error(&["status"])
            .contains("outbox-relay migrate")
    );
    assert!(
        sandbox
            .cli_error(&["run", "--no-migrate"])
            .contains("outbox-relay migrate")
    );
    assert!(
        sandbox
            .cli_error(&["migrate", "--service", "it's"])
            .contains("OUTBOX_SERVICE")
    );
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| sandbox.cli(&["migrate"])))));
    assert_eq!(
        sandbox.count("pg_class WHERE relnamespace = 'public'::regnamespace"),
        0
    );
    assert_eq!(sandbox.cli_json(&["status"])["service"], "orders");
    for command in ["migrate", "run", "status"] {
        assert!(
            sandbox
                .cli_error(&[command, "--service", "billing"])
                .contains("belongs to the service \"orders\"")
        );
    }
    assert!(
        sandbox
            .cli_error(&["run", "--retry-base", "5"])
            .contains("OUTBOX_RETRY_BASE")
    );
}

#[test]
fn programs_one_schema_version_apart_work_together_or_say_which_to_upgrade() {
    let sandbox = ticking();
    let worker = || Worker::new(sandbox.pool()).event(record);
    let refusal = || worker().start().err().unwrap().to_string();
    sandbox.run(
        "INSERT INTO outbox.migration SELECT max(version) + 1, max(version) FROM outbox.migration",
    );
    {
        let (_worker, _relay) = (start(worker()), sandbox.relay());
        sandbox.with_conn(|conn| Tick(1).enqueue(conn)).unwrap();
        sandbox.wait_for_count("ticks", 1);
    }
    sandbox.run("UPDATE outbox.migration SET serves = NULL");
    assert!(sandbox.cli_error(&["run"]).contains("upgrade this program"));
    assert!(refusal().contains("upgrade this program"));

    sandbox.run(
        "DELETE FROM outbox.migration WHERE version > (SELECT max(version) - 2
         FROM outbox.migration)",
    );
    assert!(refusal().contains("upgrade the relay"));
    sandbox.run("ALTER FUNCTION outbox.put RENAME TO older");
    assert!(
        sandbox
            .with_conn(|conn| Tick(2).enqueue(conn))
            .unwrap_err()
            .to_string()
            .contains("outbox-relay migrate")
    );
}

outbox_dev::on_each_transport!(dead_letters_are_shown_as_text_and_discarded_only_when_asked);

fn dead_letters_are_shown_as_text_and_discarded_only_when_asked() {
    let sandbox = Sandbox::new("orders");
    let relay = sandbox.relay_with(&[("OUTBOX_MAX_ATTEMPTS", "1")]);
    sandbox.run(
        "SELECT outbox.enqueue(E'evil\\x1b[2J\\nforged', E'\\x1b]0;title', E'no\\nforged') FROM \
         generate_series(1, 3)",
    );
    sandbox.wait_for_count("outbox.dead_letter", 3);
    relay.wait_for_log("ALERT");
    for text in [
        sandbox.cli(&["dead", "list"]),
        sandbox.cli(&["dead", "show", "1"]),
        sandbox.cli(&["dead", "show", "1", "--json"]),
        relay.log(),
    ] {
        assert!(
            text.contains("evil") && !text.contains('\x1b') && !text.contains("\nforged"),
            "{text}"
        );
    }
    let odd = r#"{"n":12345678901234567890123,"a":1.10,"a":2}"#;
    sandbox.run(&format!(
        "UPDATE outbox.dead_letter SET payload = '{odd}' WHERE id = 2"
    ));
    assert!(sandbox.cli(&["dead", "show", "2"]).contains(odd));
    assert_eq!(
        sandbox
            .cli_json(&["dead", "list", "--limit", "2"])
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert!(
        sandbox
            .cli_error(&["dead", "discard", "--all"])
            .contains("--yes")
    );
    assert!(
        sandbox
            .cli_error(&["dead", "discard", "1", "77", "--yes"])
            .contains("no dead letter 77")
    );
    assert!(
        sandbox
            .cli_error(&["saga", "show", "7"])
            .contains("no saga")
    );
    assert_eq!(sandbox.count("outbox.dead_letter"), 3);
    sandbox.cli(&["dead", "discard", "--all", "--yes"]);
    assert_eq!(sandbox.cli_json(&["dead", "list"]), json!([]));
    sandbox.wait_for_count("outbox.parked", 0);
}

#[test]
fn no_password_appears_in_any_output() {
    outbox_dev::needs_a_broker();
    let (sandbox, folder, closed) = (Sandbox::new("orders"), Folder::create(), free_port());
    let mut outputs = Vec::new();
    let mut watch = |mut relay: Process| {
        wait_until("a complaint", || {
            relay.exit_status().is_some() || relay.log().contains("trying again")
        });
        outputs.push(relay.log());
        relay.stop();
    };
    let passwords = [
        "hunter2",
        "hunter2%zz",
        "hunter2@hunter3",
        "hunter2/hunter3",
        "12/hunter2?hunter3",
        "hunter2#hunter3",
        "hunter2 hunter3",
        "hunter2\"hunter3%",
    ];
    for password in passwords {
        for (variable, value) in [
            (
                "DATABASE_URL",
                format!("postgres://u:{password}@127.0.0.1:{closed}/db"),
            ),
            (
                "DATABASE_URL",
                format!("postgres://127.0.0.1:{closed}/db?password={password}"),
            ),
            (
                "DATABASE_URL",
                format!("host=127.0.0.1 port={closed} password={password}"),
            ),
            (
                "DATABASE_URL",
                format!("mysql://u:{password}@127.0.0.1:{closed}/db"),
            ),
            (
                "AMQP_URL",
                format!("amqp://u:{password}@127.0.0.1:{closed}"),
            ),
            ("AMQP_URL", format!("u:{password}@127.0.0.1:{closed}")),
        ] {
            watch(sandbox.spawn_relay(&[(variable, &value), ("OUTBOX_LOG", "trace")]));
        }
    }
    watch(sandbox.spawn_relay(&[
        ("AMQP_URL", &with_login(&sandbox.amqp_url, "u", "hunter2")),
        ("OUTBOX_LOG", "trace"),
    ]));
    watch(sandbox.spawn_relay(&[(
        "DATABASE_URL",
        &with_login(&sandbox.database_url, "u", "hunter2"),
    )]));
    watch(sandbox.spawn_relay(&[("OUTBOX_ALERT_URL", "hunter2")]));
    watch(Process::spawn(
        &mut sandbox.command(&["run", "postgres://u:hunter2@localhost/db"]),
    ));
    folder.write(".env", "DATABASE_URL=postgres://u:hunter2 '@localhost/db");
    watch(Process::spawn(
        sandbox.command(&["status"]).current_dir(folder.path()),
    ));
    let secrets = ["DATABASE_URL", "AMQP_URL", "OUTBOX_ALERT_URL"]
        .map(|name| (name, "x://u:hunter2@localhost"));
    watch(Process::spawn(
        sandbox.command(&["run", "--help"]).envs(secrets),
    ));

    let relay = sandbox.relay_with(&[("OUTBOX_LOG", "trace"), ("RUST_LOG", "trace")]);
    for url in [&sandbox.amqp_url, &sandbox.database_url] {
        assert!(
            !relay
                .log()
                .contains(url::Url::parse(url).unwrap().password().unwrap())
        );
    }
    outputs
        .iter()
        .for_each(|output| assert!(!output.is_empty() && !output.contains("hunter"), "{output}"));
}
