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
//!    never shows a row in a state that this relay knows to be over. If the ledger cannot be
//!    written, nothing is read until it can.
//!
//! For example, the keys `a` and `b` have the rows `a1`, `a2` and `b1`. `a1` and `b1` go out
//! together. The broker confirms `b1` and returns `a1`. The next database call deletes `b1`, and
//! moves `a1` and `a2` to the table `parked`. `a2` waits there until a retry of `a1` succeeds.

mod doubts;
mod ledger;
#[cfg(test)]
mod properties;
mod reader;
mod row;
mod stream;
mod window;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use futures_util::{
    FutureExt, StreamExt,
    future::{Fuse, FusedFuture, OptionFuture},
    stream::FuturesUnordered,
};
use ledger::Ledger;
use outbox_core::{ErrorClass, policy::pace::Pace};
use reader::{Fetched, Reader, Reads};
use row::{Action, Row};
use stream::Authority;
use tokio::{
    select,
    sync::Semaphore,
    time::{Instant, sleep, sleep_until, timeout},
};
use window::{Batch, Window};

use crate::{
    database::{Database, class_of, is_refusal, sql},
    duties::repairs,
    failures::DUTY_FAILING,
    lease,
    retry::Retry,
    term::Term,
    transport::amqp::Outcome,
};

pub const NAME: &str = "publish";
/// Each batch in flight has a channel of its own.
const MOST_IN_FLIGHT: usize = 8;
const IDLE_POLL: Duration = Duration::from_millis(20);
const REPORT_EVERY: Duration = Duration::from_secs(1);

pub async fn run(term: &Term) -> Result<()> {
    let connected = select! {
        connected = term.transport.connect() => connected,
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

    let database = Database::new(&term.relay.address).preparing();
    // The new connection may lead to a moved database, whose positions would be out of order.
    repairs::sequences(&database).await?;
    tracing::info!("publishing");
    publish(term, &database).await
}

async fn publish(term: &Term, database: &Database) -> Result<()> {
    let (mut window, mut reader) = (Window::default(), Reader::new());
    let large_turn = Semaphore::new(1);
    let (mut in_flight, mut trials) = (FuturesUnordered::new(), FuturesUnordered::new());
    let mut call = std::pin::pin!(Fuse::terminated());
    let (mut pace, mut next_read) = (Pace::new(IDLE_POLL), Instant::now());
    let mut next_report = Instant::now();
    // After the link fails, what was confirmed is still recorded, so that it is not sent again.
    let mut outage = Ok(());
    loop {
        let winding_down = term.is_stopping() || outage.is_err();
        if !winding_down {
            while in_flight.len() < MOST_IN_FLIGHT
                && let Some(batch) = window.next_batch()
            {
                in_flight.push(send(term, batch, Some(&large_turn)));
            }
            trials.extend(
                std::iter::from_fn(|| window.next_trial()).map(|batch| send(term, batch, None)),
            );
            window.make_room();
        }
        if Instant::now() >= next_report {
            next_report = Instant::now() + REPORT_EVERY;
            report_stall(term, &mut window);
        }
        let may_read = !winding_down && window.room().is_some();
        let should_read = may_read && Instant::now() >= next_read;
        // Deletes go with the next read, unless none will come or something waits for them.
        let should_write = window.has_results() && (!may_read || window.results_are_urgent());
        if call.is_terminated() && (should_read || should_write) {
            let ledger = window.take_ledger();
            let reads = (!winding_down).then(|| reader.next_reads(&window, ledger.moves_parked()));
            let idle_pace = window.is_empty().then_some(pace);
            call.set(record_and_read(term, database, ledger, reads, idle_pace).fuse());
        }
        if winding_down && in_flight.is_empty() && call.is_terminated() {
            return outage;
        }
        let sent = select! {
            biased;
            fetched = &mut call, if !call.is_terminated() => {
                let before = window.admitted;
                let more = reader.absorb(&mut window, fetched?);
                let found = window.admitted - before;
                let pause = pace.after(found.max(usize::from(!in_flight.is_empty())));
                // An idle read pauses on the database's thread, which is cheaper than a timer here.
                let at_once = more || window.is_empty() && reader.is_quiet();
                next_read = Instant::now() + if at_once { Duration::ZERO } else { pause };
                if window.is_empty() && outage.is_ok() {
                    term.succeeded(NAME);
                }
                continue;
            }
            Some(sent) = in_flight.next() => sent,
            Some(sent) = trials.next() => sent,
            () = sleep_until(next_read), if may_read && call.is_terminated() => continue,
            () = term.stopped(), if !term.is_stopping() => continue,
        };
        match sent {
            Ok((batch, outcomes)) => window.settle(batch, outcomes),
            Err(error) => outage = Err(error),
        }
    }
}

fn report_stall(term: &Term, window: &mut Window) {
    // With no broker, the transport itself says which inbox it cannot write.
    let stalled = window
        .stalled_route()
        .filter(|_| term.relay.broker.is_some());
    let error = stalled.map(|(exchange, routing_key)| {
        format!(
            "the broker confirms nothing for {routing_key:?} on the exchange {exchange:?}: \
             one of its queues may be down"
        )
    });
    term.relay.failures.set(DUTY_FAILING, "confirm", error);
}

/// Writes the ledger, and then reads.
///
/// If the database refuses, as when it is full, this waits and tries again. Starting afresh would
/// forget what has been sent, and so send it again after every failure.
async fn record_and_read(
    term: &Term,
    database: &Database,
    ledger: Ledger,
    reads: Option<Reads>,
    idle_pace: Option<Pace>,
) -> Result<Vec<Fetched>> {
    fn lock(ledger: &Mutex<Ledger>) -> MutexGuard<'_, Ledger> {
        ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
    let (has_results, ledger) = (!ledger.is_empty(), Arc::new(Mutex::new(ledger)));
    let reads = reads.filter(|reads| !reads.is_empty()).map(Arc::new);
    let mut retry = Retry::new(NAME);
    loop {
        let authority = Authority {
            fence: term.fence,
            not_after: term.relay.clock.not_after(),
        };
        let unwritten = ledger.clone();
        let reads = reads.clone().filter(|_| !term.is_stopping());
        let fetched = database.call_as_it_is(move |conn, isolation| {
            lock(&unwritten).write(conn, isolation, authority.fence)?;
            let Some(reads) = reads else {
                return Ok(Vec::new());
            };
            sql::at_read_committed(conn, isolation, |conn| {
                reads.fetch(conn, authority, idle_pace)
            })
        });
        match fetched.await {
            Err(error) if is_refusal(&error) && class_of(&error) != Some(ErrorClass::Fenced) => {
                term.relay.failures.note(NAME, &error);
                sleep(retry.after(&error)).await;
            }
            Ok(fetched) if has_results => {
                term.succeeded(NAME);
                return Ok(fetched);
            }
            fetched => return fetched,
        }
    }
}

/// On its way, a payload is in memory several times over. So large ones take turns, and are loaded
/// only then. A trial can take long, so it has no `large_turn`, but a limit of its own.
async fn send(
    term: &Term,
    mut batch: Batch,
    large_turn: Option<&Semaphore>,
) -> Result<(Batch, Vec<Outcome>)> {
    let place = match &batch.rows[..] {
        [row] if row.action == Action::SendLarge => row.place,
        _ => return publish_batch(term, batch).await,
    };
    let _turn = OptionFuture::from(large_turn.map(Semaphore::acquire)).await;
    batch.rows[0].envelope.payload = term
        .database
        .call(move |conn| place.read_payload(conn))
        .await?;
    let (mut batch, outcomes) = publish_batch(term, batch).await?;
    batch.rows[0].envelope.payload = Vec::new();
    Ok((batch, outcomes))
}

async fn publish_batch(term: &Term, mut batch: Batch) -> Result<(Batch, Vec<Outcome>)> {
    batch.rows.iter_mut().for_each(Row::put_off_expiry);
    let messages = Vec::from_iter(batch.rows.iter().map(|row| &*row.envelope));
    let times = batch.failed_trials.unwrap_or(0);
    let outcomes = term.transport.send(times, &messages).await?;
    // A blocked broker may have held a command for long.
    batch.rows.iter_mut().for_each(Row::put_off_expiry);
    let metrics = &term.relay.metrics;
    for (row, outcome) in batch.rows.iter().zip(&outcomes) {
        let reason = match outcome {
            Outcome::Sent => {
                metrics.published.inc();
                metrics.publish_seconds.observe(row.age().as_seconds_f64());
                continue;
            }
            Outcome::Unconfirmed => "unconfirmed",
            Outcome::Failed { reason, .. } => reason,
        };
        let label = [("reason", reason.into())];
        metrics.publish_failures.get_or_create(&label).inc();
    }
    Ok((batch, outcomes))
}
