//! Recurring messages.

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use outbox_core::{Error, row};
use serde::Serialize;

use crate::database::sql;

row! {
    #[derive(Serialize)]
    pub struct Schedule {
        pub name: String,
        pub cron: String,
        pub time_zone: String,
        pub message: String,
        /// `None` while it fails, and until a relay has worked it out.
        pub next_tick: Option<DateTime<Utc>>,
        pub error: Option<String>,
    }
}

pub fn list(conn: &mut PgConnection, limit: i64) -> Result<Vec<Schedule>, Error> {
    let list = "SELECT name, cron, time_zone, coalesce(properties ->> 'type', routing_key),
            CASE WHEN error IS NULL AND look_at = date_trunc('second', look_at) THEN look_at END,
            error
        FROM outbox.recurring ORDER BY name LIMIT $1";
    sql::all(conn, list, &[&limit])
}
