//! Names that are paused or limited.

use std::time::Duration;

use chrono::{DateTime, Utc};
use diesel::PgConnection;
use outbox_core::{
    Error,
    limits::{self, Limits},
    row,
};
use serde::Serialize;

use super::{audit::Person, status::unless_locked};
use crate::database::sql;

row! {
    #[derive(Serialize)]
    pub struct Control {
        pub name: String,
        pub paused_at: Option<DateTime<Utc>>,
        pub rate: Option<i32>,
        pub period_seconds: Option<f64>,
        pub concurrency: Option<i32>,
        /// A person has set a limit in place of the code's.
        pub is_overridden: bool,
    }
}

impl Control {
    pub fn describe_limits(&self) -> String {
        let rate = self.rate.zip(self.period_seconds).map(|(rate, seconds)| {
            let period = Duration::try_from_secs_f64(seconds).unwrap_or_default();
            format!("{rate}/{}", humantime::format_duration(period))
        });
        let concurrency = self.concurrency.map(|most| format!("{most} at once"));
        let source = self.is_overridden.then(|| "set by a person".into());
        Vec::from_iter([rate, concurrency, source].into_iter().flatten()).join(", ")
    }
}

/// Those that are paused come first. It is empty while their table is locked.
pub fn list(conn: &mut PgConnection) -> Result<Vec<Control>, Error> {
    let list = "SELECT name, paused_at, coalesce(set_rate, code_rate),
            extract(epoch FROM coalesce(set_period, code_period))::float8,
            coalesce(set_concurrency, code_concurrency), num_nonnulls(set_rate, set_concurrency) > 0
        FROM outbox.control ORDER BY paused_at, name";
    unless_locked(conn, |conn| sql::all(conn, list, &[])).map(Option::unwrap_or_default)
}

/// The names that workers have, or that a listener or a limit has.
pub fn known_names(conn: &mut PgConnection) -> Result<Vec<String>, Error> {
    let names = "SELECT name FROM outbox.handler UNION SELECT name FROM outbox.control
        UNION SELECT name FROM outbox.ready_names()
        UNION SELECT listener FROM outbox.subscription WHERE listener <> '' ORDER BY 1";
    sql::all(conn, names, &[])
}

/// The listeners that get copies of the event with this name.
pub fn listeners_of(conn: &mut PgConnection, event: &str) -> Result<Vec<String>, Error> {
    let listeners = "SELECT DISTINCT listener FROM outbox.subscription
        WHERE listener <> '' AND wanted AND outbox.topic_matches(pattern, matcher, $1) ORDER BY 1";
    sql::all(conn, listeners, &[&event])
}

/// Returns whether that has changed anything.
pub fn set_paused(
    conn: &mut PgConnection,
    name: &str,
    is_paused: bool,
    person: &Person,
) -> Result<bool, Error> {
    sql::on(conn, async |conn| {
        limits::set_paused(conn, name, is_paused, person.signature()).await
    })
}

row! {
    struct Overrides {
        rate: Option<(i32, f64)>,
        concurrency: Option<i32>,
    }
}

/// A limit that is not given stays as it is. With neither, the code's limits count again.
pub fn change(
    conn: &mut PgConnection,
    name: &str,
    mut wanted: Limits,
    person: &Person,
) -> Result<(), Error> {
    sql::atomically(conn, |conn| {
        let is_reset = wanted.rate.is_none() && wanted.concurrency.is_none();
        sql::run(conn, "SELECT outbox.lock_controls($1)", &[&name])?;
        let read = "SELECT set_rate, extract(epoch FROM set_period)::float8, set_concurrency
            FROM outbox.control WHERE name = $1 FOR UPDATE";
        let before = sql::all::<Overrides>(conn, read, &[&name])?.pop();
        if let Some(Overrides { rate, concurrency }) = before.filter(|_| !is_reset) {
            let period = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
            let rate = rate.map(|(count, seconds)| (count.unsigned_abs(), period(seconds)));
            wanted.rate = wanted.rate.or(rate);
            wanted.concurrency = wanted.concurrency.or(concurrency.map(i32::unsigned_abs));
        }
        sql::on(conn, async |conn| {
            limits::set(conn, name, wanted, person.signature()).await
        })
    })
}
