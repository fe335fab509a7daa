//! `outbox-relay schedules`.

use anyhow::Result;
use diesel::PgConnection;

use super::output::{Listing, table, time};
use crate::admin::schedules::{self, Schedule};

pub fn run(conn: &mut PgConnection, listing: &Listing) -> Result<()> {
    listing.print(schedules::list(conn, listing.limit)?, "schedules", list)
}

fn list(schedules: &[Schedule]) -> String {
    let rows = schedules.iter().map(|schedule| {
        let next = schedule.next_tick.map(time).or(schedule.error.clone());
        [
            schedule.name.clone(),
            schedule.cron.clone(),
            schedule.time_zone.clone(),
            schedule.message.clone(),
            next.unwrap_or("not worked out yet".into()),
        ]
    });
    table(["NAME", "CRON", "TIME ZONE", "MESSAGE", "NEXT TICK"], rows)
}
