//! The same handlers and sagas on each driver, with and without a delay on the links.

use std::time::Duration;

use outbox_dev::drivers::Driver;

use super::{
    Bench,
    handling::{Inbox, Sagas},
    report::{Report, Series},
};

const LABELS: [(&str, &str); 6] = [
    ("handlers", "/s"),
    ("external handlers", "/s"),
    ("sagas across two services", "/s"),
    ("    one at a time", "ms"),
    ("sagas within one service", "/s"),
    ("    one at a time", "ms"),
];

pub fn run(bench: &Bench, _: &mut Report) {
    for delay in [Duration::ZERO, Duration::from_millis(1)] {
        // The drivers take turns within each round, so that a slow minute hits all of them.
        let rounds = Vec::from_iter(
            (0..bench.rounds).map(|_| Driver::ALL.map(|driver| measure(bench, driver, delay))),
        );
        for (column, driver) in Driver::ALL.into_iter().enumerate() {
            println!("{}, {} ms each way", driver.name(), delay.as_millis());
            for (row, (label, unit)) in LABELS.into_iter().enumerate() {
                Series::from_iter(rounds.iter().map(|round| round[column][row]))
                    .show(&format!("  {label}"), unit);
            }
        }
    }
}

/// One figure for each label.
fn measure(bench: &Bench, driver: Driver, delay: Duration) -> Vec<f64> {
    let (messages, sagas) = if delay.is_zero() {
        (10_000, 1500)
    } else {
        (1500, 300)
    };
    let inbox = |is_external| {
        Inbox {
            driver,
            delay,
            is_external,
            ..Inbox::default()
        }
        .rate(bench, messages)
    };
    let both = |services: Sagas| {
        let alone = services.alone();
        [services.rate(sagas), alone]
    };
    let handlers = [inbox(false), inbox(true)];
    let remote = both(Sagas::on::<true>(bench, driver, 3, delay));
    let local = both(Sagas::on::<false>(bench, driver, 3, delay));
    [handlers, remote, local].concat()
}
