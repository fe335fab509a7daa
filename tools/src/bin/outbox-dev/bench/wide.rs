//! Other shapes of work. They have no goals, and are here to show the worst gaps.

use std::time::Instant;

use diesel::Connection;
use lapin::types::FieldTable;
use outbox_dev::client::{table, text};
use outbox_dev::drivers::Driver;
use outbox_lib::Outgoing;

use super::{
    Bench,
    drain::{self, Backlog},
    handlers::{Handlers, Work},
    latency::{every, probe},
    network::{Links, Network},
    report::{Report, Series},
    sagas::{Sagas, Steps},
};

pub fn run(bench: &Bench, _: &mut Report) {
    for (label, count, bytes, keys) in [
        ("drain, 100 B", 100_000, 100, 10_000),
        ("drain, 10 KiB", 20_000, 10 << 10, 10_000),
        ("drain, 1 MiB", 300, 1 << 20, 10_000),
        ("drain, one key", 5000, 256, 1),
        ("drain, 100 keys", 100_000, 256, 100),
        ("drain, a million keys", 1_000_000, 256, 1_000_000),
    ] {
        drain::show(
            label,
            &[drain::drain(bench, Backlog { count, bytes, keys })],
        );
    }
    let shaped = |label, backlog: Backlog, prepare: &str, queue: FieldTable, network| {
        let sandbox = bench.sandbox("orders");
        backlog.enqueue(&sandbox);
        sandbox.run(prepare);
        let links = Links::new(&sandbox, network);
        drain::show(
            label,
            &[drain::time(
                bench,
                &sandbox,
                backlog.count,
                queue,
                &links.settings(),
            )],
        );
        drain::check_arrivals(&sandbox, backlog);
        if network == Network::Far {
            let _relay = sandbox.relay_with(&links.settings());
            probe(&sandbox, 200, every(5)).show("    commit to consumer", "ms");
        }
    };
    let (classic, direct, cloud) = (FieldTable::default, Network::Direct, Network::Far);
    shaped(
        "drain, to a quorum queue",
        Backlog::USUAL,
        "SELECT",
        table([("x-queue-type", text("quorum"))]),
        direct,
    );
    shaped(
        "drain, a million delayed that fall due",
        Backlog {
            count: 1_000_000,
            ..Backlog::USUAL
        },
        "UPDATE outbox.message SET due = now()",
        classic(),
        direct,
    );
    let tomorrow = "INSERT INTO outbox.message (due, exchange, routing_key, payload)
         SELECT now() + '1 day', '', '', '' FROM generate_series(1, 1000000)";
    shaped(
        "drain, beside 1 million delayed",
        Backlog::USUAL,
        tomorrow,
        classic(),
        direct,
    );
    shaped(
        "drain, 1 ms each way on both links",
        Backlog::USUAL,
        "SELECT",
        classic(),
        cloud,
    );

    let show = |label: &str, rate: f64| Series::from_iter([rate]).show(label, "/s");
    let (sandbox, start) = (bench.sandbox("orders"), Instant::now());
    let many = |conn: &mut _| {
        (0..20_000).try_for_each(|_| Outgoing::new("drain", [b' '; 256]).enqueue(conn).map(drop))
    };
    sandbox.connect().transaction(many).expect("to enqueue");
    show(
        "enqueue from Rust, 20,000 in one transaction",
        20_000.0 / start.elapsed().as_secs_f64(),
    );
    let start = Instant::now();
    let many = (0..100_000).map(|_| Outgoing::new("drain", [b' '; 256]));
    Outgoing::enqueue_all(&mut sandbox.connect(), many).expect("to enqueue");
    show(
        "the same with enqueue_all, 100,000",
        100_000.0 / start.elapsed().as_secs_f64(),
    );
    assert_eq!(sandbox.count("outbox.message"), 120_000);

    for (links, network) in [("", direct), (", 1 ms each way", cloud)] {
        for threads in [1, 8, 64] {
            let count = if network == direct {
                10_000
            } else {
                (300 * threads).min(10_000) as u32
            };
            let handlers = Handlers {
                slots: Some(threads),
                network,
                ..Handlers::new(Driver::Diesel, Work::Insert)
            };
            show(
                &format!("a handler on {threads} threads{links}"),
                handlers.rate(bench, count),
            );
        }
    }
    for work in Work::ALL {
        for keys in [1, 100, 10_000] {
            let count = if keys == 1 && work != Work::Batch {
                2000
            } else {
                20_000
            };
            let handlers = Handlers {
                keys,
                ..Handlers::new(Driver::Sqlx, work)
            };
            show(
                &format!("{}, ordering keys: {keys}", handlers.label()),
                handlers.rate(bench, count),
            );
        }
    }
    for steps in Steps::ALL {
        for (length, count) in [(1, 2000), (20, 200), (100, 40)] {
            let sagas = Sagas {
                length,
                ..Sagas::new(Driver::Sqlx, steps)
            };
            show(&sagas.label(), sagas.start(bench).rate(count));
        }
    }
}
