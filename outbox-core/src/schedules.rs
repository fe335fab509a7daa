//! Recurring messages: when their ticks are, and firing those. See `sql/schedules.sql`.

use chrono::{DateTime, TimeDelta, Utc};
use chrono_tz::Tz;
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};

use crate::{
    Error,
    database::{self, Driver, Transaction, storable},
    outbox::NewMessage,
    row,
};

/// Each takes a savepoint, and more than 64 in one transaction would slow the server.
const BATCH: i32 = 50;

struct Times {
    cron: Cron,
    zone: Tz,
}

impl Times {
    fn parse(cron: &str, time_zone: &str) -> Result<Self, String> {
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            // By default, a list of times would fire twice on the day that the clocks go back.
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser.parse(cron.trim()).map_err(|error| {
            format!("its cron expression is not valid ({error}): give five fields, minute first")
        })?;
        let zone = time_zone.trim().parse().map_err(|_| {
            format!(
                "{time_zone:?} is no time zone: give an IANA name, such as Europe/Warsaw or UTC"
            )
        })?;
        Ok(Self { cron, zone })
    }

    fn tick_after(&self, time: DateTime<Utc>) -> Result<DateTime<Utc>, String> {
        let local = time.with_timezone(&self.zone);
        match self.cron.find_next_occurrence(&local, false) {
            Ok(tick) => Ok(tick.to_utc()),
            Err(_) => Err("its cron expression matches no date: check its day and month".into()),
        }
    }
}

pub async fn save(
    conn: &mut dyn Driver,
    name: &str,
    cron: &str,
    time_zone: &str,
    m: NewMessage,
) -> Result<(), Error> {
    m.check_text()?;
    Times::parse(cron, time_zone)
        .and_then(|times| times.tick_after(Utc::now()))
        .map_err(|problem| Error::Invalid(format!("the schedule {name:?}: {problem}")))?;
    database::run(
        conn,
        "SELECT outbox.put_schedule($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
        &[
            &storable(name),
            &cron,
            &time_zone,
            &m.routing_key,
            &m.payload,
            &m.content_type,
            &m.exchange,
            &m.ordering_key,
            &serde_json::Value::Object(m.headers),
            &serde_json::Value::Object(m.properties),
            &m.mandatory,
        ],
    )
    .await
}

pub async fn remove(conn: &mut dyn Driver, name: &str) -> Result<bool, Error> {
    database::one(conn, "SELECT outbox.unschedule($1)", &[&storable(name)]).await
}

/// Seconds until a schedule must be looked at, if there is any.
pub async fn next_look(conn: &mut dyn Driver) -> Result<Option<f64>, Error> {
    let next = "SELECT extract(epoch FROM outbox.next_schedule_look() - clock_timestamp())::float8";
    database::one(conn, next, &[]).await
}

row! {
    struct Due {
        name: String,
        cron: String,
        time_zone: String,
        since: DateTime<Utc>,
        now: DateTime<Utc>,
    }
}

/// Fires some of the schedules that are due, and returns whether more may be.
///
/// It goes by the database's clock, up to `not_after`. The test kit's clock is `ahead` of that.
pub async fn fire_due(
    conn: &mut dyn Driver,
    not_after: Option<DateTime<Utc>>,
    ahead: TimeDelta,
) -> Result<bool, Error> {
    let transaction = Transaction::join_or_begin(conn).await?;
    let work = async {
        let lock = "SELECT name, cron, time_zone, since, moment
            FROM least(clock_timestamp(), $1) moment, outbox.lock_due_schedules(moment, $2)";
        let all_due: Vec<Due> = database::all(conn, lock, &[&not_after, &BATCH]).await?;
        for due in &all_due {
            advance(conn, due, ahead).await?;
        }
        Ok(all_due.len() == BATCH as usize)
    };
    let result = work.await;
    transaction.end(conn, result).await
}

/// Fires the first tick that is owed. The next is then the first after now, so that ticks which
/// were missed collapse into one.
async fn advance(conn: &mut dyn Driver, due: &Due, ahead: TimeDelta) -> Result<(), Error> {
    let ticks = Times::parse(&due.cron, &due.time_zone).and_then(|times| {
        let now = due.now + ahead;
        match times.tick_after(due.since + ahead)? {
            tick if tick <= now => Ok((Some(tick), times.tick_after(now)?)),
            tick => Ok((None, tick)),
        }
    });
    match ticks {
        Ok((owed, next)) => {
            let advance = "SELECT outbox.advance_schedule($1, $2, $3, $4)";
            database::run(
                conn,
                advance,
                &[&due.name, &owed, &due.now, &(next - ahead)],
            )
            .await
        }
        Err(problem) => {
            let fail = "SELECT outbox.fail_schedule($1, $2)";
            database::run(conn, fail, &[&due.name, &problem]).await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The UTC times of the next ticks in Warsaw. Each is found from a moment after the last one.
    fn ticks(cron: &str, from: &str, count: usize) -> Vec<String> {
        let times = Times::parse(cron, "Europe/Warsaw").unwrap();
        let mut time = from.parse().unwrap();
        let next = || {
            time = times
                .tick_after(time + TimeDelta::milliseconds(1300))
                .unwrap();
            time.format("%d %H:%M").to_string()
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    #[test]
    fn a_time_of_day_fires_once_on_the_days_that_lack_it_or_have_it_twice() {
        let spring = ticks("30 2 * * *", "2027-03-27T00:00:00Z", 3);
        assert_eq!(spring, ["27 01:30", "28 01:00", "29 00:30"]);
        let autumn = ticks("30 2 * * *", "2027-10-30T00:00:00Z", 3);
        assert_eq!(autumn, ["30 00:30", "31 00:30", "01 01:30"]);
        let twice_a_day = ticks("30 2,14 * * *", "2027-10-31T00:00:00Z", 2);
        assert_eq!(twice_a_day, ["31 00:30", "31 13:30"]);
        let twice_a_day = ticks("30 2,14 * * *", "2027-03-28T00:00:00Z", 2);
        assert_eq!(twice_a_day, ["28 01:00", "28 12:30"]);
        // The schedule may be looked at again between the two, as when a process saves it.
        for from in ["00:45", "01:10"] {
            let from = format!("2027-10-31T{from}:00Z");
            assert_eq!(ticks("30 2 * * *", &from, 1), ["01 01:30"], "{from}");
        }
    }

    #[test]
    fn an_interval_keeps_its_pace_when_the_clocks_change() {
        for day in ["2027-03-28", "2027-10-31"] {
            let expected = ["00:30", "01:00", "01:30", "02:00", "02:30"];
            assert_eq!(
                ticks("*/30 * * * *", &format!("{day}T00:00:00Z"), 5),
                expected.map(|time| format!("{} {time}", &day[8..]))
            );
        }
    }
}
