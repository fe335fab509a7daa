//! Rare turns of sagas with blocks and children. No driver has a part in them, so they run on one.

mod changes;
mod children;
mod operators;
mod signals;
mod steps;
mod sweep;

use diesel::{PgConnection, connection::SimpleConnection};
use outbox_lib::{Failure, Message};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Go;

impl Message for Go {
    const NAME: &str = "go";
}

fn run(conn: &mut PgConnection, sql: &str) -> Result<(), Failure> {
    Ok(conn.batch_execute(sql)?)
}
