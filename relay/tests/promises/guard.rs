//! The triggers on a protected table.

use outbox_dev::{Sandbox, sandbox::unique_name};
use outbox_lib::{Error, Saga};
use serde_json::json;

use crate::suite::sagas::Do;

/// Has a running saga lock the rows that `select` passes to `outbox.lock_row`.
fn lock(sandbox: &Sandbox, select: &str) {
    let saga = Saga::<i64>::named("holder").step("a", |_| Do("a".into()));
    let take = |conn: &mut diesel::PgConnection| {
        diesel::connection::SimpleConnection::batch_execute(conn, select).map_err(Error::from)
    };
    sandbox
        .with_conn(|conn| saga.start_with(conn, unique_name(), &0, take))
        .unwrap();
}

#[test]
fn a_tables_owner_cannot_run_code_with_the_rights_of_the_schemas_owner() {
    let (sandbox, role) = (Sandbox::new("bank"), unique_name());
    sandbox.run(&format!(
        "CREATE ROLE {role}; GRANT USAGE ON SCHEMA outbox TO {role};
         CREATE SCHEMA theirs AUTHORIZATION {role};
         SET ROLE {role}; SET search_path = theirs;
         CREATE FUNCTION tell() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
             IF current_user <> '{role}' THEN RAISE 'this ran as %', current_user; END IF;
             RETURN true;
         END $$;
         CREATE TYPE mood AS ENUM ('calm');
         CREATE TYPE moods AS (first mood, others mood[]);
         CREATE FUNCTION to_json(mood) RETURNS json LANGUAGE sql RETURN to_json(theirs.tell());
         CREATE FUNCTION to_number(mood) RETURNS bigint LANGUAGE sql RETURN theirs.tell()::integer;
         CREATE CAST (mood AS json) WITH FUNCTION theirs.to_json(mood);
         CREATE CAST (mood AS bigint) WITH FUNCTION theirs.to_number(mood) AS ASSIGNMENT;
         CREATE DOMAIN checked AS integer CHECK (theirs.tell());
         CREATE TABLE diary (id mood, more moods, note mood, other checked, version int NOT NULL,
             PRIMARY KEY (id, more));
         SELECT outbox.protect('diary')"
    ));
    let written = sandbox.try_run(
        "INSERT INTO diary VALUES ('calm', ('calm', '{calm}'), 'calm', 1, 0);
         UPDATE diary SET note = note;
         DO $$ BEGIN ASSERT (SELECT version FROM diary) = 1; END $$",
    );
    // `protect` checks the version column's type, but the trigger can be attached without it.
    let attached = ["note", "other"].map(|column| {
        sandbox.try_run(&format!(
            "CREATE OR REPLACE TRIGGER outbox_guard BEFORE UPDATE ON diary FOR EACH ROW EXECUTE
             FUNCTION outbox.guard('{column}');
             UPDATE diary SET note = note"
        ))
    });
    sandbox.run(&format!(
        "RESET ROLE; DROP OWNED BY {role} CASCADE; DROP ROLE {role}"
    ));
    assert_eq!(written, Ok(()));
    assert!(
        attached.iter().all(|ran| ran
            .as_ref()
            .is_err_and(|error| error.contains("no integer or bigint"))),
        "{attached:?}"
    );
}

#[test]
fn a_rows_lock_has_the_name_that_the_first_release_gave_it() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE TYPE kind AS ENUM ('a \"b\"'); CREATE DOMAIN code AS numeric;
         CREATE TYPE pair AS (kind kind, at date);
         CREATE TABLE odd (version int NOT NULL, t text, k kind, c code, p pair, ks kind[],
             at timestamptz, b bytea,
             PRIMARY KEY (b, at, ks, p, c, k, t));
         INSERT INTO odd SELECT 0, 'é', k, 1.50, (k, '2030-01-01')::pair, ARRAY[k],
             '2030-01-01 12:00+02', '\\x00'
         FROM unnest(enum_range(NULL::kind)) k;
         SELECT outbox.protect('odd')",
    );
    lock(&sandbox, "SELECT outbox.lock_row(o) FROM odd o");
    let key = r#"["\\x00", "2030-01-01T10:00:00+00:00", ["a \"b\""], {"at": "2030-01-01", "kind": "a \"b\""}, 1.50, "a \"b\"", "é"]"#;
    assert_eq!(
        sandbox.value("SELECT resource FROM outbox.lock"),
        format!("public.odd{key}")
    );
}

#[test]
fn a_row_whose_json_has_a_zero_character_can_be_written_locked_and_deleted() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        r#"CREATE TABLE notes (id int PRIMARY KEY, body json, version int NOT NULL DEFAULT 0);
           INSERT INTO notes VALUES (1, '"\u0000"'); SELECT outbox.protect('notes')"#,
    );
    sandbox.run(
        r#"DELETE FROM notes; INSERT INTO notes VALUES (2, '"\u0000"');
         UPDATE notes SET body = body"#,
    );
    lock(&sandbox, "SELECT outbox.lock_row(n) FROM notes n");
    assert_eq!(
        sandbox.column("SELECT version || body::text FROM notes"),
        json!([r#"2"\u0000""#])
    );
}

#[test]
fn truncate_respects_locks_on_a_table_and_on_its_partitions() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE TABLE slots (id int PRIMARY KEY, version int NOT NULL) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF slots FOR VALUES FROM (0) TO (10);
         CREATE TABLE slot (id int PRIMARY KEY, version int NOT NULL);
         INSERT INTO slots VALUES (1, 0); SELECT outbox.protect('slots'), outbox.protect('slot')",
    );
    lock(&sandbox, "SELECT outbox.lock_row(s) FROM slots s");
    for table in ["slots", "low"] {
        assert!(
            sandbox
                .try_run(&format!("TRUNCATE {table}"))
                .is_err_and(|error| error.contains("is locked by the saga"))
        );
    }
    sandbox.run("TRUNCATE slot");
    let old_snapshot =
        sandbox.try_run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TRUNCATE slot");
    assert!(old_snapshot.unwrap_err().contains("READ COMMITTED"));

    sandbox.run("CREATE TABLE high PARTITION OF slots DEFAULT");
    let doctor =
        || String::from_utf8(sandbox.command(&["doctor"]).output().unwrap().stdout).unwrap();
    assert!(doctor().contains("TRUNCATE would ignore the locks on high"));
    sandbox.run("SELECT outbox.protect('slots')");
    assert!(!doctor().contains("TRUNCATE would"));
    sandbox.run("TRUNCATE slots, outbox.lock");
}
