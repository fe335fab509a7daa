//! From the outbox to the broker. Reading, publishing and deleting overlap.
//!
//! Database calls are made one at a time, each writing the ledger and then reading. So a read
//! never shows a row in a state that this relay knows to be over.

mod ledger;
mod reader;
mod row;
mod stream;
mod window;

use std::time::Duration;

use anyhow::Result;
use futures_util::{
    FutureExt, StreamExt,
    future::{Fuse, FusedFuture},
    stream::FuturesUnordered,
};
use outbox_core::policy::pace::Pace;
use reader::Reader;
use row::Row;
use tokio::{
    select,
    time::{Instant, sleep_until, timeout},
};
use window::Window;

use crate::{database::Database, lease, term::Term, transport::amqp::Outcome};

/// Batches in flight, each on a channel of its own.
const FLIGHTS: usize = 8;
const IDLE_POLL: Duration = Duration::from_millis(20);

pub async fn run(term: &Term) -> Result<()> {
    let connected = select! {
        connected = term.publisher.connect() => connected,
        () = term.stopped() => return Ok(()),
    };
    lease::report_broker(
        &term.chores,
        term.fence,
        connected.as_ref().err().map(|error| format!("{error:#}")),
    )
    .await?;
    connected?;
    if !term.wait_for_ownership(&[]).await {
        return Ok(());
    }
    // The service may listen to its own events.
    drop(
        timeout(
            Duration::from_secs(1),
            term.subscribed.subscribe().wait_for(|bound| *bound),
        )
        .await,
    );

    let database = Database::new(&term.relay.address);
    database.call(|_| Ok(())).await?;
    tracing::info!("publishing");
    let (mut window, mut reader) = (Window::default(), Reader::new());
    let mut flights = FuturesUnordered::new();
    let mut call = std::pin::pin!(Fuse::terminated());
    let (mut pace, mut next_read) = (Pace::new(IDLE_POLL), Instant::now());
    // After the link fails, what was confirmed is still recorded, so that it is not sent again.
    let mut outage = Ok(());
    loop {
        let winding_down = term.is_stopping() || outage.is_err();
        while !winding_down
            && flights.len() < FLIGHTS
            && let Some(batch) = window.next_batch()
        {
            flights.push(fly(term, batch));
        }
        let may_read = !winding_down && window.room().is_some();
        // Deletes go with the next read, unless something waits for them.
        let is_time = Instant::now() >= next_read;
        if call.is_terminated()
            && (may_read && is_time
                || window.has_results() && (!may_read || window.results_are_urgent()))
        {
            let (fence, ledger) = (term.fence, window.take_ledger());
            let plan = (!winding_down)
                .then(|| reader.plan(&window, ledger.moves_parked()))
                .filter(|plan| !plan.is_empty());
            let doze = window.is_empty().then_some(pace);
            call.set(
                database
                    .call(move |conn| {
                        ledger.write(conn, fence)?;
                        plan.map_or(Ok(Vec::new()), |plan| plan.fetch(conn, fence, doze))
                    })
                    .fuse(),
            );
        }
        if winding_down && flights.is_empty() && call.is_terminated() {
            return outage;
        }
        select! {
            biased;
            fetched = &mut call, if !call.is_terminated() => {
                let before = window.admitted;
                let more = reader.absorb(&mut window, fetched?);
                let found = window.admitted - before;
                let pause = pace.after(found.max(usize::from(!window.is_empty())));
                // A doze waits on its own thread, which is cheaper and more exact than a timer.
                let at_once = more || window.is_empty() && reader.is_quiet();
                next_read = Instant::now() + if at_once { Duration::ZERO } else { pause };
            }
            Some(landed) = flights.next() => match landed {
                Ok((batch, outcomes)) => {
                    for (row, outcome) in batch.into_iter().zip(outcomes) {
                        window.land(row, outcome);
                    }
                }
                Err(error) => outage = Err(error),
            },
            () = sleep_until(next_read), if may_read && call.is_terminated() => {}
            () = term.stopped(), if !term.is_stopping() => {}
        }
    }
}

async fn fly(term: &Term, mut batch: Vec<Row>) -> Result<(Vec<Row>, Vec<Outcome>)> {
    batch.iter_mut().for_each(Row::put_off_expiry);
    let outcomes = term
        .publisher
        .send(&Vec::from_iter(batch.iter().map(|row| &*row.envelope)))
        .await?;
    // A blocked broker may have held a command for long.
    batch.iter_mut().for_each(Row::put_off_expiry);
    let metrics = &term.relay.metrics;
    for (row, outcome) in batch.iter().zip(&outcomes) {
        match outcome {
            Outcome::Sent => {
                metrics.published.inc();
                metrics.publish_seconds.observe(row.age().as_seconds_f64());
            }
            Outcome::Failed { reason, .. } => {
                _ = metrics
                    .publish_failures
                    .get_or_create(&[("reason", (*reason).into())])
                    .inc()
            }
        }
    }
    Ok((batch, outcomes))
}
