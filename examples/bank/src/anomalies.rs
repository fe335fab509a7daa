//! Three anomalies, each played step by step with the protection on or off.
//!
//! The test kit lets one database play both services. Each account starts with 1,000 cents.

use diesel::{connection::SimpleConnection, prelude::*};
use outbox_lib::{
    BoxError, Error,
    prelude::*,
    testing::{self, Kit},
};

use crate::{Account, Clear, TABLES, Transfer, accounts, bookkeeping, transfer};

pub struct Anomaly {
    pub title: &'static str,
    pub story: &'static str,
    /// What `play` measures, and its right value.
    pub measure: (&'static str, i64),
    play: fn(&mut Kit, bool) -> Result<i64, BoxError>,
}

pub const ANOMALIES: [Anomaly; 3] = [
    Anomaly {
        title: "A lost update",
        story: "Two tellers read the same balance of 1000, and each adds 100.",
        measure: ("the balance", 1200),
        play: lost_update,
    },
    Anomaly {
        title: "An undo overwrites a later change",
        story: "A transfer credits an account. Someone deposits 100. \
             The transfer is refused, and undone.",
        measure: ("the balance", 1100),
        play: overwriting_undo,
    },
    Anomaly {
        title: "A dirty read",
        story: "A transfer credits an account with 500. Its owner takes out all there is. \
             The transfer is refused, and undone.",
        measure: ("the cash paid out", 1000),
        play: dirty_read,
    },
];

impl Anomaly {
    /// Leaves the database as it was.
    pub fn play(&self, conn: &mut PgConnection, protected: bool) -> i64 {
        conn.test_transaction(|conn| {
            let mut kit = Kit::new(
                conn,
                bookkeeping::<true>(testing::worker(), protected).saga(&transfer::<true, false>()),
            )?;
            kit.conn().batch_execute(TABLES)?;
            (self.play)(&mut kit, protected)
        })
    }
}

fn read(conn: &mut PgConnection) -> QueryResult<Account> {
    accounts::table.find(2).first(conn)
}

fn lost_update(kit: &mut Kit, protected: bool) -> Result<i64, BoxError> {
    let conn = kit.conn();
    for mut seen in [read(conn)?, read(conn)?] {
        if !protected {
            diesel::update(accounts::table.find(2))
                .set(accounts::cents.eq(seen.cents + 100))
                .execute(conn)?;
            continue;
        }
        while let Err(Error::Conflict { .. }) =
            accounts::table
                .find(2)
                .at_version(seen.version)
                .update::<Account, _>(conn, accounts::cents.eq(seen.cents + 100))
        {
            seen = read(conn)?;
        }
    }
    Ok(read(conn)?.cents)
}

/// Tries `act` while a transfer that will be refused has credited the account, and again
/// afterwards if the account was locked.
fn during_a_doomed_transfer(
    kit: &mut Kit,
    act: impl Fn(&mut PgConnection) -> Result<i64, Error>,
) -> Result<i64, BoxError> {
    transfer::<true, false>().start(
        kit.conn(),
        1,
        &Transfer {
            id: 1,
            from: 1,
            to: 2,
            cents: 500,
            suspicious: true,
        },
    )?;
    kit.run()?;
    let meanwhile = kit.conn().transaction(&act);
    kit.refuse::<Clear<false>>("it looks like fraud")?;
    Ok(match meanwhile {
        Err(Error::Locked { .. }) => act(kit.conn())?,
        other => other?,
    })
}

fn overwriting_undo(kit: &mut Kit, _: bool) -> Result<i64, BoxError> {
    during_a_doomed_transfer(kit, |conn| {
        let seen = read(conn)?;
        let deposited: Account = accounts::table
            .find(2)
            .at_version(seen.version)
            .update(conn, accounts::cents.eq(seen.cents + 100))?;
        Ok(deposited.cents)
    })?;
    Ok(read(kit.conn())?.cents)
}

fn dirty_read(kit: &mut Kit, _: bool) -> Result<i64, BoxError> {
    during_a_doomed_transfer(kit, |conn| {
        let seen: Account = accounts::table.find(2).read_checked(conn)?;
        let _: Account = accounts::table
            .find(2)
            .at_version(seen.version)
            .update(conn, accounts::cents.eq(0))?;
        Ok(seen.cents)
    })
}
