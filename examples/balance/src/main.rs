use diesel::prelude::*;
use outbox_lib::prelude::*;
use serde::{Deserialize, Serialize};

diesel::table! { users { id -> BigInt, balance -> BigInt, version -> BigInt } }
versioned!(users::table, users::version);

#[derive(Serialize, Deserialize)]
struct BalanceChanged {
    id: i64,
    balance: i64,
}

impl Message for BalanceChanged {
    const NAME: &str = "balance.changed";
}

fn main() -> Result<(), outbox_lib::BoxError> {
    let conn = &mut PgConnection::establish(&std::env::var("DATABASE_URL")?)?;
    let (id, _, version): (i64, i64, i64) = users::table.find(1).first(conn)?;
    conn.transaction(|conn| {
        // Fails with `Conflict` if someone else has changed the row since it was read.
        let (_, balance, _): (i64, i64, i64) = users::table
            .find(id)
            .at_version(version)
            .update(conn, users::balance.eq(users::balance + 100))?;
        let changed = BalanceChanged { id, balance };
        changed.ordered_by(format!("user:{id}")).enqueue(conn)
    })?;
    Ok(())
}
