//! P13: the schema does not break the owner's backups.

use std::{fs, path::Path, process::Command};

use outbox_dev::{
    Sandbox,
    process::{Folder, output},
    sandbox::with_path,
    servers::{Addresses, Postgres, postgres_program},
};
use outbox_lib::{Saga, Worker, saga::State};
use serde_json::json;

use crate::{send, start, suite::sagas::Do, texts};

fn purchase() -> Saga<i64> {
    Saga::<i64>::named("purchase")
        .step("pay", |_| Do("pay".into()))
        .finish()
}

/// The owner's table, with a row that a running saga has locked, and a message that has yet to
/// leave.
fn fill(sandbox: &Sandbox) {
    sandbox.run(
        "CREATE TABLE accounts (id int PRIMARY KEY, cents int, version int NOT NULL DEFAULT 0);
         INSERT INTO accounts VALUES (1, 100), (2, 200); SELECT outbox.protect('accounts')",
    );
    let lock = |conn: &mut diesel::PgConnection| {
        diesel::connection::SimpleConnection::batch_execute(
            conn,
            "SELECT outbox.lock_row(a) FROM accounts a WHERE id = 1",
        )
        .map_err(outbox_lib::Error::from)
    };
    sandbox
        .with_conn(|conn| purchase().start_with(conn, 1, &0, lock))
        .unwrap();
    send(sandbox, "q", "before", ", ordering_key => 'k'");
}

#[track_caller]
fn is_whole_and_goes_on(restored: &Sandbox) {
    assert_eq!(
        restored.column("SELECT cents FROM accounts ORDER BY id"),
        json!([100, 200])
    );
    assert!(
        restored
            .try_run("DELETE FROM accounts WHERE id = 1")
            .unwrap_err()
            .contains("is locked")
    );
    let client = restored.client();
    client
        .queue("q")
        .queue("plain")
        .exchange("outbox.commands", lapin::ExchangeKind::Direct);
    client.bind("plain", "outbox.commands", "plain");
    send(restored, "q", "after", ", ordering_key => 'k'");
    let (_relay, _worker) = (
        restored.relay(),
        start(Worker::new(restored.pool()).saga(&purchase())),
    );
    assert_eq!(texts(client.take("q", 2)), ["before", "after"]);
    client.reply(&client.get("plain"), "ok", "0");
    assert_eq!(
        purchase()
            .wait(&restored.pool(), 1, std::time::Duration::from_secs(60))
            .unwrap()
            .state,
        State::Completed
    );
    restored.run("DELETE FROM accounts WHERE id = 1");
}

/// As people run it: it goes on after an error, and exits with 0.
fn psql(url: &str, script: &Path) {
    let ran = postgres_program("psql")
        .args(["--no-psqlrc", "--quiet", url, "--file"])
        .arg(script)
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&ran.stderr);
    let unexpected = errors
        .lines()
        .filter(|line| !line.contains("role \"postgres\" already exists"));
    assert_eq!(Vec::from_iter(unexpected.take(3)), [""; 0]);
}

#[test]
fn a_dump_in_every_format_restores_whole() {
    outbox_dev::needs_a_broker();
    let (original, folder) = (Sandbox::new("orders"), Folder::create());
    fill(&original);
    // In another cluster, the stored transaction ids would lie in the future.
    original.run("UPDATE outbox.message SET xact = '900000000000'");
    for (number, options) in [
        &["--format=plain"][..],
        &["--format=plain", "--inserts", "--clean", "--if-exists"],
        &["--format=custom"],
        &["--format=directory", "--jobs=2"],
        &["--format=tar"],
    ]
    .into_iter()
    .enumerate()
    {
        let (dump, restored) = (
            folder.path().join(number.to_string()),
            Sandbox::empty(Addresses::shared(), "orders"),
        );
        output(
            postgres_program("pg_dump")
                .args(options)
                .args([&original.database_url, "--file"])
                .arg(&dump),
        );
        if options[0] == "--format=plain" {
            psql(&restored.database_url, &dump);
        } else {
            let mut restore = postgres_program("pg_restore");
            output(
                restore
                    .args(&options[1..])
                    .args(["--exit-on-error", "--dbname", &restored.database_url])
                    .arg(&dump),
            );
        }
        is_whole_and_goes_on(&restored);
    }
}

/// The same service, on the server that its database has moved to.
fn moved_to(server: &Postgres, original: &Sandbox) -> Sandbox {
    let mut moved = Sandbox::empty(Addresses::shared().on(server), "orders");
    moved.database_url = with_path(&server.url(), &original.database);
    moved
}

#[test]
fn a_whole_cluster_restores_from_pg_dumpall() {
    outbox_dev::needs_a_broker();
    let (old, new, folder) = (Postgres::start(), Postgres::start(), Folder::create());
    let original = Sandbox::on(Addresses::shared().on(&old), "orders");
    fill(&original);
    let (url, mut dump_all) = (
        url::Url::parse(&old.url()).unwrap(),
        postgres_program("pg_dumpall"),
    );
    dump_all.env("PGPASSWORD", url.password().unwrap());
    let dump = output(dump_all.args(["--no-role-passwords", "--dbname", url.as_str()]));
    psql(&new.url(), &folder.write("all.sql", dump));
    is_whole_and_goes_on(&moved_to(&new, &original));
}

#[test]
fn a_cluster_goes_through_pg_upgrade() {
    outbox_dev::needs_a_broker();
    let mut old = Postgres::start();
    let original = Sandbox::on(Addresses::shared().on(&old), "orders");
    fill(&original);
    is_whole_and_goes_on(&moved_to(&old.upgrade(), &original));
}

#[test]
fn a_plain_dump_of_the_first_release_restores_as_the_changelog_says() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let changelog = fs::read_to_string(root.join("CHANGELOG.md")).unwrap();
    let (sed, _) = changelog
        .lines()
        .find(|line| line.starts_with("sed "))
        .unwrap()
        .split_once(" | ")
        .unwrap();
    let (folder, restored) = (
        Folder::create(),
        Sandbox::empty(Addresses::shared(), "orders"),
    );
    fs::copy(
        root.join("relay/tests/formats/9/database.sql"),
        folder.path().join("dump.sql"),
    )
    .unwrap();
    let mended = output(
        Command::new("sh")
            .args(["-c", sed])
            .current_dir(folder.path()),
    );
    psql(&restored.database_url, &folder.write("mended.sql", mended));
    assert_eq!(
        [restored.count("ticks"), restored.count("outbox.saga")],
        [2, 3]
    );
}
