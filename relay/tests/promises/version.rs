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
    sandbox.run("CREATE TABLE users AS SELECT 1::bigint AS id, 0::bigint AS balance, 0::bigint AS version");
    let conn = &mut sandbox.connect();
    let mut add = |id, version| {
        users::table.find(id).at_version(version).update::<User, _>(conn, users::balance.eq(users::balance + 5))
    };
    assert_eq!(add(1, 0).unwrap(), (1, 5, 1));
    assert!(matches!(add(1, 0), Err(Error::Conflict { expected: 0, actual: 1 })));
    assert!(matches!(add(2, 0), Err(Error::NotFound)));
    assert_eq!(sandbox.value("SELECT balance FROM users"), 5);
}
