//! P8: a versioned update never overwrites a change that it has not seen.

use diesel::prelude::*;
use outbox_dev::Sandbox;
use outbox_lib::{Error, prelude::*};

diesel::table! { users { id -> BigInt, balance -> BigInt, version -> BigInt } }
versioned!(users::table, users::version);

type User = (i64, i64, i64);

#[test]
fn a_conflict_is_told_from_a_missing_row() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE TABLE users AS SELECT 1::bigint AS id, 0::bigint AS balance, 0::bigint AS version",
    );
    let conn = &mut sandbox.connect();
    let mut add = |id, version| {
        users::table
            .find(id)
            .at_version(version)
            .update::<User, _>(conn, users::balance.eq(users::balance + 5))
    };
    assert_eq!(add(1, 0).unwrap(), (1, 5, 1));
    assert!(matches!(
        add(1, 0),
        Err(Error::Conflict {
            expected: 0,
            actual: 1
        })
    ));
    assert!(matches!(add(2, 0), Err(Error::NotFound)));
    assert_eq!(sandbox.value("SELECT balance FROM users"), 5);
}

diesel::table! {
    shelf.lines (basket, number) {
        basket -> Uuid,
        number -> Integer,
        note -> Nullable<Text>,
        revision -> Integer,
    }
}
versioned!(lines::table, lines::revision);

#[derive(AsChangeset)]
#[diesel(table_name = lines)]
struct Note<'a> {
    note: Option<&'a str>,
}

type Line = (uuid::Uuid, i32, Option<String>, i32);

#[test]
fn any_key_any_column_a_changeset_and_a_delete() {
    let (sandbox, basket) = (Sandbox::new("bank"), uuid::Uuid::from_u128(7));
    sandbox.run(&format!(
        "CREATE SCHEMA shelf; CREATE TABLE shelf.lines (basket uuid, number int, note text,
         revision int NOT NULL, PRIMARY KEY (basket, number));
         INSERT INTO shelf.lines VALUES ('{basket}', 1, NULL, 0), ('{basket}', 2, NULL, 0);
             SELECT outbox.protect('shelf.lines', 'revision')"
    ));
    let (conn, line) = (&mut sandbox.connect(), lines::table.find((basket, 1)));
    assert_eq!(
        line.at_version(0)
            .update::<Line, _>(conn, &Note { note: Some("gift") })
            .unwrap(),
        (basket, 1, Some("gift".into()), 1)
    );
    assert_eq!(
        line.at_version(1)
            .update::<Line, _>(conn, &Note { note: None })
            .unwrap()
            .3,
        2
    );
    sandbox.run("UPDATE shelf.lines SET note = 'by plain SQL', revision = 0");
    assert_eq!(line.read_checked::<Line>(conn).unwrap().3, 3);
    assert!(matches!(
        line.at_version(2).delete(conn),
        Err(Error::Conflict {
            expected: 2,
            actual: 3
        })
    ));
    line.at_version(3).delete(conn).unwrap();
    assert!(matches!(
        line.at_version(3).delete(conn),
        Err(Error::NotFound)
    ));
    assert_eq!(sandbox.count("shelf.lines"), 1);
}

#[test]
fn with_64_writers_on_one_row_every_increment_lands_at_every_isolation_level() {
    let sandbox = Sandbox::new("bank");
    sandbox.run(
        "CREATE TABLE users AS SELECT 1::bigint AS id, 0::bigint AS balance, 0::bigint AS version",
    );
    let mut connections = Vec::from_iter((0..64).map(|_| sandbox.connect()));
    for (round, level) in (1..).zip(["read committed", "repeatable read", "serializable"]) {
        std::thread::scope(|scope| {
            for conn in &mut connections {
                scope.spawn(move || {
                    diesel::sql_query(format!("SET default_transaction_isolation = '{level}'"))
                        .execute(conn)
                        .unwrap();
                    for _ in 0..5 {
                        let increment = |conn: &mut _| {
                            let (_, balance, version): User = users::table.find(1).first(conn)?;
                            users::table
                                .find(1)
                                .at_version(version)
                                .update::<User, _>(conn, users::balance.eq(balance + 1))
                        };
                        outbox_lib::retry_on_conflict(conn, 1000, increment).unwrap();
                    }
                });
            }
        });
        assert_eq!(
            sandbox.value("SELECT balance FROM users"),
            round * 64 * 5,
            "{level}"
        );
    }
    let mut tries = 0;
    let hopeless = outbox_lib::retry_on_conflict(&mut connections[0], 3, |conn| {
        tries += 1;
        users::table.find(1).at_version(0).delete(conn)
    });
    assert!(hopeless.unwrap_err().is_conflict() && tries == 3);
}
