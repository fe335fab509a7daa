//! The cost of an item in a long `for_each`, against that in a short one.

use std::{thread, time::Instant};

use outbox_dev::drivers::{Conn, DefineEachOnAny, Driver, SagaOnAny};
use outbox_lib::{Command, Message, Saga, saga::State};
use serde::{Deserialize, Serialize};

use super::{
    Bench,
    report::{Report, Series},
    service::{PATIENCE, pool, worker},
};

/// Each runs one saga after another, so both sizes have as many items in flight.
const CLIENTS: usize = 4;
const SIZES: [usize; 2] = [10, 1000];

#[derive(Serialize, Deserialize)]
struct Cart {
    lines: Vec<Line>,
    is_refused: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Line {
    text: String,
    reply: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct Measure(String);

impl Message for Measure {
    const NAME: &str = "measure";
}

impl Command for Measure {
    const SERVICE: &str = "other";
    type Reply = usize;
}

fn saga(is_local: bool) -> Saga<Cart> {
    let lines = Saga::<Cart>::named("cart").for_each(
        "lines",
        |cart| cart.lines.clone(),
        |each| {
            let measure = |_: &Cart, line: &Line| Measure(line.text.clone());
            let step = if is_local {
                each.local_any("measure", |_, _, line| Ok(line.text.len()))
                    .undo_local_any(|_, _, _| Ok(()))
            } else {
                each.step("measure", measure).undo(measure)
            };
            step.on_reply(|line, length| line.reply = Some(length))
        },
    );
    lines
        .on_reply(|cart, lines| cart.lines = lines)
        .refuse("no")
        .only_if(|cart| cart.is_refused)
        .finish()
}

/// Microseconds an item, for each of the sizes.
fn costs(bench: &Bench, driver: Driver, is_local: bool, is_refused: bool) -> [f64; 2] {
    driver.make_current();
    let (saga, orders) = (&saga(is_local), bench.sandbox("orders"));
    let other = orders.neighbour("other");
    let _relays = [&orders, &other].map(|service| bench.relay(service));
    let participant =
        worker(driver, &other.database_url).command(|_, Measure(text), _| Ok(text.len()));
    let _workers = [worker(driver, &orders.database_url).saga(saga), participant]
        .map(|worker| worker.start().expect("a worker"));
    let (url, pool) = (
        &orders.database_url,
        &pool(driver, &orders.database_url, CLIENTS),
    );
    let run = |label: &str, size: usize, count: usize| {
        let lines = (0..size).map(|n| Line {
            text: format!("{n:>200}"),
            reply: None,
        });
        let cart = &Cart {
            lines: lines.collect(),
            is_refused,
        };
        let client = |client| {
            let conn = &mut Conn::open(driver, url);
            for key in (0..count).map(|n| format!("{label} {size} {client} {n}")) {
                saga.start_on(conn, &key, cart).expect("a start");
                let ended = saga.wait_on(pool, &key, PATIENCE).expect("the saga");
                assert_eq!(
                    ended.state,
                    if is_refused {
                        State::Compensated
                    } else {
                        State::Completed
                    }
                );
                assert!(ended.data.lines.iter().all(|line| line.reply == Some(200)));
            }
        };
        let start = Instant::now();
        thread::scope(|scope| (0..CLIENTS).for_each(|n| _ = scope.spawn(move || client(n))));
        start.elapsed().as_secs_f64() * 1e6 / (CLIENTS * count * size) as f64
    };
    run("warm-up", SIZES[0], 5);
    SIZES.map(|size| run("timed", size, SIZES[1] / size))
}

pub fn run(bench: &Bench, report: &mut Report) {
    for (driver, is_local) in [
        (Driver::Diesel, false),
        (Driver::Sqlx, false),
        (Driver::Diesel, true),
        (Driver::Sqlx, true),
    ] {
        for is_refused in [false, true] {
            let kind = if is_local {
                "a local step"
            } else {
                "a command"
            };
            let end = if is_refused {
                "compensated"
            } else {
                "completed"
            };
            let label = format!("{kind} on {}, {end}", driver.name());
            let rounds = Vec::from_iter(
                (0..bench.rounds).map(|_| costs(bench, driver, is_local, is_refused)),
            );
            let [short, long] = [0, 1].map(|size| {
                Series::from_iter(rounds.iter().map(|round| round[size]))
                    .show(&format!("{label}, of {}", SIZES[size]), "µs")
            });
            report.at_most(
                &format!("{label}: an item of 1,000, × one of 10"),
                long / short,
                1.5,
            );
        }
    }
    Driver::Diesel.make_current();
}
