//! Tells sagas that their commands wait for a paused or limited name. See `sql/waiting_calls.sql`.
//!
//! Such a name may have a backlog of millions. So most looks cover only its newest rows. A look at
//! all of them finds those that committed late, and comes less often the longer it takes.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use chrono::{DateTime, Utc};
use tokio::time::Instant;

use crate::{database::sql, term::Term};

pub const NAME: &str = "notices";
const POLL: Duration = Duration::from_millis(200);
const IDLE_POLL: Duration = Duration::from_millis(500);
/// A command that starts sooner than this needs no notice.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
/// A look at the newest rows goes back this far before the end of the last look.
const OVERLAP: Duration = Duration::from_millis(500);
/// Looks at all rows take no more than one part in this many of the time.
const FULL_LOOK_SHARE: u32 = 100;

struct Look {
    until: DateTime<Utc>,
    next_full: Instant,
}

pub async fn run(term: &Term) -> Result<()> {
    let mut looks = HashMap::<String, Look>::new();
    loop {
        let state = "SELECT now(), ARRAY(SELECT name FROM outbox.control)";
        let (now, names): (DateTime<Utc>, Vec<String>) = term
            .database
            .call(|conn| sql::one(conn, state, &[]))
            .await?;
        looks.retain(|name, _| names.contains(name));
        for name in names {
            let look = look_at(term, &name, looks.get(&name), now - SHORTEST_WAIT).await?;
            looks.insert(name, look);
        }
        send(term).await?;
        term.succeeded(NAME);
        let rest = if looks.is_empty() { IDLE_POLL } else { POLL };
        if !term.rest(rest).await {
            return Ok(());
        }
    }
}

async fn look_at(
    term: &Term,
    name: &str,
    last: Option<&Look>,
    until: DateTime<Utc>,
) -> Result<Look> {
    let began = Instant::now();
    let recent = last.filter(|last| began < last.next_full);
    let since = recent.map_or(DateTime::UNIX_EPOCH, |last| last.until - OVERLAP);
    let mut cursor = Some((since, 0_i64));
    while let Some((time, id)) = cursor.filter(|_| !term.is_stopping()) {
        let find = "SELECT * FROM outbox.find_waiting_calls($1, $2, $3, $4)";
        let name = name.to_owned();
        cursor = term
            .database
            .call(move |conn| sql::one(conn, find, &[&name, &time, &id, &until]))
            .await?;
        if cursor.is_some() {
            // Other sagas' notices must not wait for the end of a long look.
            send(term).await?;
        }
    }
    let next_full = recent.map_or(began + began.elapsed() * FULL_LOOK_SHARE, |last| {
        last.next_full
    });
    Ok(Look { until, next_full })
}

async fn send(term: &Term) -> Result<()> {
    let send = "SELECT outbox.send_waiting_notices()";
    while !term.is_stopping() && term.database.call(|conn| sql::one(conn, send, &[])).await? {}
    Ok(())
}
