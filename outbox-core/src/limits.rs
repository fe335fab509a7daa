//! Pauses and limits for one name, across all processes. See `sql/limits.sql`.

use std::time::Duration;

use crate::{
    Error,
    database::{self, Driver, seconds, storable},
};

#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// So many starts in so much time.
    pub rate: Option<(u32, Duration)>,
    pub concurrency: Option<u32>,
}

impl Limits {
    fn columns(self) -> (Option<i32>, Option<f64>, Option<i32>) {
        let number = |number| i32::try_from(number).unwrap_or(i32::MAX);
        let (count, period) = self.rate.unzip();
        (
            count.map(number),
            period.map(seconds),
            self.concurrency.map(number),
        )
    }
}

/// Who acts and why, for the audit log. With no `who`, it is the database's user.
#[derive(Clone, Copy)]
pub struct Signature<'a> {
    pub who: Option<&'a str>,
    pub why: Option<&'a str>,
}

impl Signature<'_> {
    fn columns(self) -> [Option<String>; 2] {
        [self.why.map(storable), self.who.map(storable)]
    }
}

/// Records what a worker's code says for each of its names.
pub async fn record_from_code(
    conn: &mut dyn Driver,
    limits: Vec<(String, Limits)>,
) -> Result<(), Error> {
    let columns = limits.into_iter().map(|(name, limits)| {
        let (rate, period, concurrency) = limits.columns();
        (name, rate, period, concurrency)
    });
    let (names, rates, periods, concurrencies): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
        columns.collect();
    let record = "SELECT outbox.record_code_limits($1, $2, $3, $4)";
    database::run(conn, record, &[&names, &rates, &periods, &concurrencies]).await
}

/// Sets a person's limits, in place of the code's.
pub async fn set(
    conn: &mut dyn Driver,
    name: &str,
    limits: Limits,
    signature: Signature<'_>,
) -> Result<(), Error> {
    let ((rate, period, concurrency), [why, who]) = (limits.columns(), signature.columns());
    let set = "SELECT outbox.set_limit($1, $2, make_interval(secs => $3), $4, $5, $6)";
    database::run(
        conn,
        set,
        &[&name, &rate, &period, &concurrency, &why, &who],
    )
    .await
}

/// Returns whether that has changed anything.
pub async fn set_paused(
    conn: &mut dyn Driver,
    name: &str,
    is_paused: bool,
    signature: Signature<'_>,
) -> Result<bool, Error> {
    let statement = match is_paused {
        true => "SELECT outbox.pause($1, $2, $3)",
        false => "SELECT outbox.resume($1, $2, $3)",
    };
    let [why, who] = signature.columns();
    database::one(conn, statement, &[&storable(name), &why, &who]).await
}
