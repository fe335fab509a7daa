//! Publishes the outbox to the broker.
//!
//! A message must reach the broker at least once, and in its key's order. Sending one at a time
//! would do that, but would wait for a round trip to each server for every message. So reading,
//! publishing and deleting overlap:
//!
//! ```text
//!  outbox --> reader --> window --> batches in flight --> ledger --> outbox
//!             what to    what may   each waits for its    what to delete,
//!             read next  go now     confirms              or to park
//! ```
//!
//! Three rules keep that safe:
//!
//! 1. A row is deleted only after the broker has confirmed it. A crash can only send it again.
//! 2. At most one message of a key is in flight. If the broker nacked one and acked the next, they
//!    would change places.
//! 3. Database calls are made one at a time, and each writes the ledger before it reads. So a read
//!    never shows a row in a state that this relay knows to be over.
//!
//! For example, the keys `a` and `b` have the rows `a1`, `a2` and `b1`. `a1` and `b1` go out
//! together. The broker confirms `b1` and returns `a1`. The next database call deletes `b1`, and
//! moves `a1` and `a2` to the table `parked`. `a2` waits there until a retry of `a1` succeeds.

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

/// Each batch in flight has a channel of its own.
const MOST_IN_FLIGHT: usize = 8;
const IDLE_POLL: Duration = Duration::from_millis(20);

pub async fn run(term: &Term) -> Result<()> {
    let connected = select! {
        connected = term.publisher.connect() => connected,
        () = term.stopped() => return Ok(()),
    };
    lease::report_broker(
        &term.database,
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
    let mut in_flight = FuturesUnordered::new();
    let mut call = std::pin::pin!(Fuse::terminated());
    let (mut pace, mut next_read) = (Pace::new(IDLE_POLL), Instant::now());
    // After the link fails, what was confirmed is still recorded, so that it is not sent again.
    let mut outage = Ok(());
    loop {
        let winding_down = term.is_stopping() || outage.is_err();
        while !winding_down
            && in_flight.len() < MOST_IN_FLIGHT
            && let Some(batch) = window.next_batch()
        {
            in_flight.push(send(term, batch));
        }
        let may_read = !winding_down && window.room().is_some();
        let should_read = may_read && Instant::now() >= next_read;
        // Deletes go with the next read, unless none will come or something waits for them.
        let should_write = window.has_results() && (!may_read || window.results_are_urgent());
        if call.is_terminated() && (should_read || should_write) {
            let (fence, ledger) = (term.fence, window.take_ledger());
            let reads = (!winding_down)
                .then(|| reader.next_reads(&window, ledger.moves_parked()))
                .filter(|reads| !reads.is_empty());
            let idle_pace = window.is_empty().then_some(pace);
            call.set(
                database
                    .call(move |conn| {
                        ledger.write(conn, fence)?;
                        reads.map_or(Ok(Vec::new()), |reads| reads.fetch(conn, fence, idle_pace))
                    })
                    .fuse(),
            );
        }
        if winding_down && in_flight.is_empty() && call.is_terminated() {
            return outage;
        }
        select! {
            biased;
            fetched = &mut call, if !call.is_terminated() => {
                let before = window.admitted;
                let more = reader.absorb(&mut window, fetched?);
                let found = window.admitted - before;
                let pause = pace.after(found.max(usize::from(!window.is_empty())));
                // An idle read pauses on the database's thread, which is cheaper than a timer here.
                let at_once = more || window.is_empty() && reader.is_quiet();
                next_read = Instant::now() + if at_once { Duration::ZERO } else { pause };
            }
            Some(sent) = in_flight.next() => match sent {
                Ok((batch, outcomes)) => {
                    for (row, outcome) in batch.into_iter().zip(outcomes) {
                        window.settle(row, outcome);
                    }
                }
                Err(error) => outage = Err(error),
            },
            () = sleep_until(next_read), if may_read && call.is_terminated() => {}
            () = term.stopped(), if !term.is_stopping() => {}
        }
    }
}

async fn send(term: &Term, mut batch: Vec<Row>) -> Result<(Vec<Row>, Vec<Outcome>)> {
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
